//! What a model's layers cost, as the engine reports it. Nothing outside the engine knows a family.

use serde::{Deserialize, Serialize};

/// Each is a sum over all layers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Costs {
    /// In the layers' matrices, with every expert.
    pub weights: usize,
    /// For each row, apart from attention. Only the experts that a row uses count.
    pub row_flops: usize,
    /// Of the layers that attend to every position.
    pub full: AttentionCosts,
    /// Of those that attend within [`crate::ModelShape::window`].
    pub windowed: AttentionCosts,
    pub experts: Option<ExpertCosts>,
    /// Of one sequence's recurrent state, which a step reads and writes once for each chunk.
    pub state_bytes: usize,
    /// In tables beside the embeddings. They take memory, but a row reads only its own token's part.
    pub table_weights: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AttentionCosts {
    /// For each position that a row attends to.
    pub pair_flops: usize,
    /// Numbers that the cache keeps for each position.
    pub cached: usize,
    /// The keys and values that those numbers make up. In 8 bits, each has a scale.
    pub vectors: usize,
    /// Numbers that are read for each position. It is more than `cached` where layers share a cache.
    pub read: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExpertCosts {
    /// That have experts.
    pub layers: usize,
    /// In each such layer.
    pub count: usize,
    /// Of those, how many each row uses.
    pub active: usize,
    /// In one expert.
    pub weights: usize,
}

impl Costs {
    /// The part of `weights` that is experts.
    pub fn expert_weights(&self) -> usize {
        (self.experts).map_or(0, |experts| {
            experts.layers * experts.count * experts.weights
        })
    }
}
