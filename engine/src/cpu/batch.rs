//! The current step, laid out by row for the CPU's operations.

use std::ops::Range;

use brim_step::{Adjustment, BLOCK_TOKENS, BlockId, Rules, Sampling, Step, TokenId};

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
    pub rules: Rules,
    pub draw: Option<f32>,
}

/// A tile of attention.
pub struct QueryGroup {
    pub kv_head: usize,
    /// Query `q` is row `q / heads_per_kv_head`, and the remainder picks its head.
    pub queries: Range<usize>,
    /// A range of [`Batch::blocks`], without those that lie before every query's window.
    pub table: Range<usize>,
    pub first_position: usize,
    pub first_of_chunk: bool,
}

pub struct Batch {
    pub rows: Vec<Row>,
    pub sampled: Vec<SampledRow>,
    pub groups: Vec<QueryGroup>,
    pub blocks: Vec<BlockId>,
    pub adjustments: Vec<Adjustment>,
    pub masks: Vec<u32>,
    /// The turn of a layer that is not rotated.
    pub no_turn: Vec<f32>,
    /// For each row, the cosines and then the sines of its rotation.
    pub turns: Vec<f32>,
    pub window: usize,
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
            adjustments: Vec::new(),
            masks: Vec::new(),
            no_turn: [1.0, 0.0]
                .map(|value| vec![value; shape.head_size / 2])
                .concat(),
            turns: Vec::with_capacity(capacity.step_tokens * shape.head_size),
            frequencies: model.rotary.frequencies(shape.head_size),
            window: shape.window.unwrap_or(usize::MAX),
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
        self.adjustments.clone_from(&step.adjustments);
        self.masks.clone_from(&step.masks);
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
                    rules: step.rules(chunk, row),
                    draw: draw(&sampling, position),
                }));
        }
        // Heads go outermost so that each thread's run of groups holds a like share of the work.
        for kv_head in 0..self.kv_heads {
            for chunk in &step.chunks {
                let first = chunk.tokens.start * self.heads_per_kv_head;
                let end = chunk.tokens.end * self.heads_per_kv_head;
                self.groups
                    .extend((first..end).step_by(TILE_QUERIES).map(|start| {
                        let reach = self.rows[start / self.heads_per_kv_head].position + 1;
                        let skipped = reach.saturating_sub(self.window) / BLOCK_TOKENS;
                        QueryGroup {
                            kv_head,
                            queries: start..end.min(start + TILE_QUERIES),
                            table: chunk.blocks.start + skipped..chunk.blocks.end,
                            first_position: skipped * BLOCK_TOKENS,
                            first_of_chunk: start == first,
                        }
                    }));
            }
        }
    }
}
