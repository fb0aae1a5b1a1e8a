//! The current step, laid out by row for the CPU's operations.

use std::ops::Range;

use brim_step::{BLOCK_TOKENS, BlockId, Sampling, Step, TokenId};

use super::attention::TILE_QUERIES;
use crate::device::Setup;
use crate::draw::draw;

pub struct Row {
    pub token: TokenId,
    pub position: usize,
    /// A block, and a position in it.
    pub slot: (BlockId, usize),
}

pub struct SampledRow {
    pub row: usize,
    pub sampling: Sampling,
    pub draw: Option<f32>,
}

/// A tile of attention.
pub struct QueryGroup {
    pub kv_head: usize,
    /// Query `q` is row `q / heads_per_kv_head`, and the remainder picks its head.
    pub queries: Range<usize>,
    /// A range of [`Batch::blocks`].
    pub table: Range<usize>,
    pub first_of_chunk: bool,
}

pub struct Batch {
    pub rows: Vec<Row>,
    pub sampled: Vec<SampledRow>,
    pub groups: Vec<QueryGroup>,
    pub blocks: Vec<BlockId>,
    /// For each row, the cosines and then the sines of its rotation.
    pub turns: Vec<f32>,
    frequencies: Vec<f32>,
    kv_heads: usize,
    heads_per_kv_head: usize,
}

impl Batch {
    pub fn new(
        Setup {
            model, capacity, ..
        }: &Setup,
    ) -> Self {
        let shape = &model.shape;
        let most_groups = capacity.step_tokens * shape.heads / TILE_QUERIES
            + capacity.step_sequences * shape.kv_heads;
        Self {
            rows: Vec::with_capacity(capacity.step_tokens),
            sampled: Vec::with_capacity(capacity.step_sequences),
            groups: Vec::with_capacity(most_groups),
            blocks: Vec::with_capacity(capacity.kv_blocks),
            turns: Vec::with_capacity(capacity.step_tokens * shape.head_size),
            frequencies: model.rotary.frequencies(shape.head_size),
            kv_heads: shape.kv_heads,
            heads_per_kv_head: shape.heads / shape.kv_heads,
        }
    }

    pub fn lay_out(&mut self, step: &Step) {
        self.rows.clear();
        self.sampled.clear();
        self.groups.clear();
        self.turns.clear();
        self.blocks.clone_from(&step.blocks);
        for chunk in &step.chunks {
            let table = &step.blocks[chunk.blocks.clone()];
            for (position, &token) in (chunk.start..).zip(&step.tokens[chunk.tokens.clone()]) {
                self.rows.push(Row {
                    token,
                    position,
                    slot: (table[position / BLOCK_TOKENS], position % BLOCK_TOKENS),
                });
                let angles = self.frequencies.iter().map(|f| position as f32 * f);
                self.turns
                    .extend(angles.clone().map(f32::cos).chain(angles.map(f32::sin)));
            }
            self.sampled
                .extend(chunk.sampled().map(|(row, position, sampling)| SampledRow {
                    row,
                    sampling,
                    draw: draw(&sampling, position),
                }));
        }
        // Heads go outermost so that each thread's run of groups holds a like share of the work.
        for kv_head in 0..self.kv_heads {
            for chunk in &step.chunks {
                let first = chunk.tokens.start * self.heads_per_kv_head;
                let end = chunk.tokens.end * self.heads_per_kv_head;
                self.groups
                    .extend((first..end).step_by(TILE_QUERIES).map(|start| QueryGroup {
                        kv_head,
                        queries: start..end.min(start + TILE_QUERIES),
                        table: chunk.blocks.clone(),
                        first_of_chunk: start == first,
                    }));
            }
        }
    }
}
