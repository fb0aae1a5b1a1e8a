//! Models that give a vector for a whole prompt, and no tokens.

use std::ops::Range;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pooling {
    pub method: PoolingMethod,
    /// Whether a position also attends to those after it, as in an encoder.
    pub is_bidirectional: bool,
    /// Whether a classifier turns the pooled vector into one score, as in a reranker.
    pub has_classifier: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PoolingMethod {
    Cls,
    Mean,
    Last,
}

impl PoolingMethod {
    pub const ALL: [Self; 3] = [Self::Cls, Self::Mean, Self::Last];

    /// The step's rows that are averaged, for a prompt whose last token is in `row` and at `position`.
    pub fn rows(self, row: usize, position: usize) -> Range<usize> {
        match self {
            Self::Cls => row - position..row - position + 1,
            Self::Mean => row - position..row + 1,
            Self::Last => row..row + 1,
        }
    }
}

/// Scales a vector to length 1. Zeros stay as they are.
pub fn normalise(vector: &mut [f32]) {
    let length = vector.iter().map(|value| value * value).sum::<f32>().sqrt();
    vector
        .iter_mut()
        .for_each(|value| *value /= length.max(1e-12));
}
