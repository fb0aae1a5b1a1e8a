//! A layer's experts. Rows are grouped by expert, so that each one's weights are read once.
//!
//! Each pick's output has a row of its own, and a row's picks are added in order. So a result
//! depends neither on the other rows nor on which thread took an expert.

use std::ops::Range;
use std::sync::Mutex;

use anyhow::Result;

use super::activation::Gating;
use super::linear::{Output, tile_rows};
use super::memory::Arena;
use super::pool::Pool;
use super::products::{Matrix, Products, Room};
use super::rows::{Operand, Rows, STRIP};
use super::simd::Simd;
use crate::device::{Setup, Write};
use crate::model::{self, Activation};
use crate::routing::{Pick, route};

/// Of one expert in one product. More would only push its inputs out of the cache.
const MOST_ROWS: usize = 96;
/// With this many groups for each thread, threads take whole groups, and never wait for each other.
const GROUPS_FOR_A_THREAD: usize = 2;

pub struct Expert {
    pub gate_up: Matrix,
    pub down: Matrix,
    pub inner_biases: Option<Vec<f32>>,
    pub output_biases: Option<Vec<f32>>,
    pub scale: f32,
}

/// What all layers' experts work in.
pub struct Mixture {
    sizes: model::Experts,
    activation: Activation,
    /// `[row][rank]`, as `outputs` is.
    picks: Vec<Pick>,
    outputs: Rows,
    /// Indexes into `picks`, sorted by expert.
    by_expert: Vec<usize>,
    /// Ranges of `by_expert`.
    groups: Vec<Range<usize>>,
    /// For each thread: a pool of itself alone, and its buffers.
    threads: Vec<Mutex<(Pool, Buffers)>>,
}

struct Buffers {
    room: Room,
    input: Operand,
    inner: Operand,
    output: Rows,
}

impl Mixture {
    pub fn new<S: Simd>(
        sizes: model::Experts,
        setup: &Setup,
        threads: usize,
        arena: &mut Arena,
    ) -> Result<Self> {
        let (hidden, picks) = (
            setup.model.shape.hidden,
            setup.capacity.step_tokens * sizes.active,
        );
        let buffers = (0..threads).map(|_| {
            let buffers = Buffers {
                room: Room::new(MOST_ROWS, hidden.max(sizes.inner), arena)?,
                input: Operand::new(MOST_ROWS, tile_rows::<S>(1), hidden, arena)?,
                inner: Operand::new(MOST_ROWS, tile_rows::<S>(1), sizes.inner, arena)?,
                output: Rows::new(MOST_ROWS, hidden, arena)?,
            };
            Ok(Mutex::new((Pool::new(1)?, buffers)))
        });
        Ok(Self {
            sizes,
            activation: setup.model.activation,
            threads: buffers.collect::<Result<_>>()?,
            picks: Vec::with_capacity(picks),
            outputs: Rows::new(picks, hidden, arena)?,
            by_expert: Vec::with_capacity(picks),
            groups: Vec::with_capacity(sizes.count + picks / MOST_ROWS),
        })
    }

    pub fn flops_per_row(&self) -> usize {
        6 * self.sizes.active * self.sizes.inner * self.outputs.width
    }

    /// Picks each row's experts, and gives how many have any row.
    pub fn route(&mut self, scores: &Rows, rows: usize) -> usize {
        let Self {
            sizes,
            picks,
            by_expert,
            groups,
            ..
        } = self;
        picks.resize(rows * sizes.active, Pick::default());
        for (row, picks) in picks.chunks_mut(sizes.active).enumerate() {
            route(sizes, scores.row(row), picks);
        }
        by_expert.clear();
        by_expert.extend(0..picks.len());
        by_expert.sort_unstable_by_key(|&pick| picks[pick].expert);
        groups.clear();
        let (mut first, mut used) = (0, 0);
        for own in by_expert.chunk_by(|&a, &b| picks[a].expert == picks[b].expert) {
            let pieces = own.len().div_ceil(MOST_ROWS);
            let edge = move |piece: usize| first + own.len() * piece / pieces;
            groups.extend((0..pieces).map(|piece| edge(piece)..edge(piece + 1)));
            (first, used) = (first + own.len(), used + 1);
        }
        used
    }

    /// For the rows that were last routed.
    ///
    /// # Safety
    /// `products` must have packed the experts.
    pub unsafe fn run<S: Simd>(
        &self,
        (products, pool): (&Products<S>, &mut Pool),
        input: &Operand,
        experts: &[Expert],
    ) {
        let run = |pool: &mut Pool, buffers: &mut Buffers, group: &Range<usize>| {
            let picks = &self.by_expert[group.clone()];
            let expert = &experts[self.picks[picks[0]].expert];
            // SAFETY: passed on to the caller, and each pick is in one group.
            unsafe { self.run_group(products, pool, buffers, input, expert, picks) };
        };
        let lock = |thread: usize| {
            self.threads[thread]
                .lock()
                .unwrap_or_else(|e| e.into_inner())
        };
        if self.groups.len() < GROUPS_FOR_A_THREAD * pool.threads() {
            return self
                .groups
                .iter()
                .for_each(|group| run(pool, &mut lock(0).1, group));
        }
        pool.for_each(self.groups.len(), 1, |thread, groups| {
            let (alone, buffers) = &mut *lock(thread);
            self.groups[groups]
                .iter()
                .for_each(|group| run(alone, buffers, group));
        });
    }

    unsafe fn run_group<S: Simd>(
        &self,
        products: &Products<S>,
        pool: &mut Pool,
        Buffers {
            room,
            input,
            inner,
            output,
        }: &mut Buffers,
        all_rows: &Operand,
        expert: &Expert,
        picks: &[usize],
    ) {
        input.reshape(picks.len(), tile_rows::<S>(picks.len()));
        inner.reshape(picks.len(), tile_rows::<S>(picks.len()));
        let gating = Gating {
            activation: self.activation,
            biases: expert.inner_biases.as_deref(),
        };
        // SAFETY: the buffers are borrowed uniquely, and the rest is the caller's.
        unsafe {
            for (row, pick) in picks.iter().enumerate() {
                let (from, to) = (all_rows.row(pick / self.sizes.active), input.row(row));
                for column in (0..input.width).step_by(STRIP) {
                    *to.strip(column) = *from.strip(column);
                }
            }
            products.multiply(
                pool,
                room,
                input,
                &expert.gate_up,
                Output::Gated(inner, &gating),
            );
            products.multiply(pool, room, inner, &expert.down, Output::Replace(output, 0));
            for (row, &pick) in picks.iter().enumerate() {
                self.outputs.padded_row_mut(pick)[..output.width].copy_from_slice(output.row(row));
            }
        }
    }

    /// Writes the weighted sum of a row's experts, once they have run.
    #[inline(always)]
    pub fn sum<S: Simd>(&self, s: S, experts: &[Expert], row: usize, write: Write, to: &mut [f32]) {
        let to = &mut to[..self.outputs.width];
        if write == Write::Replace {
            to.fill(0.0);
        }
        for index in row * self.sizes.active..(row + 1) * self.sizes.active {
            let (pick, output) = (self.picks[index], self.outputs.row(index));
            let expert = &experts[pick.expert];
            let weight = s.splat(pick.weight * expert.scale);
            for term in [Some(output), expert.output_biases.as_deref()]
                .into_iter()
                .flatten()
            {
                for (to, from) in to
                    .chunks_exact_mut(S::LANES)
                    .zip(term.chunks_exact(S::LANES))
                {
                    s.write(to, s.mul_add(weight, s.read(from), s.read(to)));
                }
            }
        }
    }
}
