//! The current step, laid out by row for the CPU's operations.

use std::ops::Range;

use brim_step::{Adjustment, BLOCK_TOKENS, BlockId, ModelShape, Rules, Sampling, TokenId};

use super::attention::TILE_QUERIES;
use super::recurrence::Segment;
use crate::device::Setup;
use crate::draw::draw;
use crate::model::{Attention, Heads};
use crate::validate::ValidStep;

pub struct Row {
    pub token: TokenId,
    pub token_type: usize,
    pub position: usize,
    /// The last position that it attends to.
    pub last_seen: usize,
    /// That hold its position, in each pool.
    pub blocks: [BlockId; 2],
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
    /// A range of [`Tiling::blocks`], without those that lie before every query's window.
    pub table: Range<usize>,
    pub first_position: usize,
    pub first_of_chunk: bool,
}

/// Attention's tiles, for the layers with these heads.
pub struct Tiling {
    heads: Heads,
    pub groups: Vec<QueryGroup>,
    pub blocks: Vec<BlockId>,
    /// Positions that the rows attend to, in all.
    pub pairs: usize,
}

struct Turns {
    frequencies: Vec<f32>,
    amplitude: f32,
    /// For each row, the cosines and then the sines of its rotation.
    values: Vec<f32>,
}

pub struct Batch {
    pub rows: Vec<Row>,
    pub sampled: Vec<SampledRow>,
    pub adjustments: Vec<Adjustment>,
    pub masks: Vec<u32>,
    pub segments: Vec<Segment>,
    /// Each chunk's range of `segments`.
    pub chunks: Vec<Range<usize>>,
    shape: ModelShape,
    /// For each kind of layer, and each layer's kind.
    tilings: (Vec<Tiling>, Vec<usize>),
    turns: (Vec<Turns>, Vec<usize>),
}

impl Batch {
    pub fn new(
        Setup {
            model, capacity, ..
        }: &Setup,
    ) -> Self {
        let (tokens, sequences) = (capacity.step_tokens, capacity.step_sequences);
        let (layouts, layout_of) = model.kinds(Attention::layout);
        let tilings = layouts.into_iter().map(|heads| Tiling {
            heads,
            groups: Vec::with_capacity(
                tokens * heads.heads / TILE_QUERIES + sequences * heads.kv_heads,
            ),
            blocks: Vec::with_capacity(capacity.kv_blocks),
            pairs: 0,
        });
        let (rotaries, rotary_of) = model.kinds(|each| each.rotary.clone());
        let turns = rotaries.iter().map(|rotary| Turns {
            frequencies: rotary.frequencies(),
            amplitude: rotary.amplitude,
            values: Vec::with_capacity(tokens * rotary.dimensions),
        });
        Self {
            rows: Vec::with_capacity(tokens),
            sampled: Vec::with_capacity(sequences),
            adjustments: Vec::new(),
            masks: Vec::new(),
            segments: Vec::with_capacity(capacity.states),
            chunks: Vec::with_capacity(sequences),
            shape: model.shape,
            tilings: (tilings.collect(), layout_of),
            turns: (turns.collect(), rotary_of),
        }
    }

    pub fn tiling(&self, layer: usize) -> &Tiling {
        &self.tilings.0[self.tilings.1[layer]]
    }

    pub fn turn(&self, layer: usize, row: usize) -> &[f32] {
        let turns = &self.turns.0[self.turns.1[layer]];
        let len = 2 * turns.frequencies.len();
        &turns.values[row * len..][..len]
    }

    pub fn lay_out(&mut self, step: ValidStep) {
        self.rows.clear();
        self.sampled.clear();
        self.segments.clear();
        self.chunks.clear();
        self.adjustments.clone_from(&step.adjustments);
        self.masks.clone_from(&step.masks);
        for chunk in &step.chunks {
            let tables = [None, self.shape.window].map(|window| step.table(chunk, window));
            let tokens = (chunk.start..).zip(&step.tokens[chunk.tokens.clone()]);
            self.rows.extend(tokens.map(|(position, &token)| Row {
                token,
                token_type: chunk.token_type(position),
                position,
                last_seen: chunk.last_seen(position, &self.shape),
                blocks: tables.map(|table| table.block_of(position)),
            }));
            self.sampled
                .extend(chunk.sampled().map(|(row, position, sampling)| SampledRow {
                    row,
                    sampling,
                    rules: step.rules(chunk, row),
                    draw: draw(&sampling, position),
                }));
            let (mut from, mut row) =
                ((chunk.start > 0).then_some(chunk.state), chunk.tokens.start);
            let first = self.segments.len();
            for save in step.saves(chunk) {
                let (to, end) = (save.state, chunk.tokens.start + save.rows);
                self.segments.push(Segment {
                    rows: row..end,
                    from,
                    to,
                });
                (from, row) = (Some(to), end);
            }
            self.chunks.push(first..self.segments.len());
        }
        for turns in &mut self.turns.0 {
            turns.values.clear();
            for row in &self.rows {
                let angles = turns
                    .frequencies
                    .iter()
                    .map(|each| row.position as f32 * each);
                let waves = angles.clone().map(f32::cos).chain(angles.map(f32::sin));
                turns
                    .values
                    .extend(waves.map(|wave| turns.amplitude * wave));
            }
        }
        self.tilings
            .0
            .iter_mut()
            .for_each(|tiling| tiling.lay_out(step, &self.rows));
    }
}

impl Tiling {
    fn lay_out(&mut self, step: ValidStep, rows: &[Row]) {
        let Heads {
            heads,
            kv_heads,
            window,
            ..
        } = self.heads;
        let (sharing, reach) = (heads / kv_heads, window.unwrap_or(usize::MAX));
        self.pairs = rows.iter().map(|row| reach.min(row.last_seen + 1)).sum();
        self.blocks.clear();
        self.blocks.extend(
            step.chunks
                .iter()
                .flat_map(|chunk| step.table(chunk, window).blocks),
        );
        self.groups.clear();
        // Heads go outermost so that each thread's run of groups holds a like share of the work.
        for kv_head in 0..kv_heads {
            let mut offset = 0;
            for chunk in &step.chunks {
                let table = step.table(chunk, window);
                let (first, end) = (chunk.tokens.start * sharing, chunk.tokens.end * sharing);
                self.groups
                    .extend((first..end).step_by(TILE_QUERIES).map(|start| {
                        let skipped = (rows[start / sharing].position + 1).saturating_sub(reach)
                            / BLOCK_TOKENS;
                        QueryGroup {
                            kv_head,
                            queries: start..end.min(start + TILE_QUERIES),
                            table: offset + skipped - table.first..offset + table.blocks.len(),
                            first_position: skipped * BLOCK_TOKENS,
                            first_of_chunk: start == first,
                        }
                    }));
                offset += table.blocks.len();
            }
        }
    }
}
