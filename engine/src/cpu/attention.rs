//! Paged causal attention, the same code for prompts and decodes.
//!
//! A tile is a few queries that share one KV head, so each key and value is read once for all of
//! them. A score is one chain over dimensions; softmax sums lanes fixed by absolute position; an
//! output is one chain over positions, where a masked position adds an exact zero. None of these
//! orders depends on which queries share the tile.

use std::array::from_fn;

use brim_step::{BLOCK_TOKENS, BlockId};
use half::f16;

use super::kv::KvHead;
use super::simd::Simd;
use crate::checkpoint::MAX_HEAD_SIZE;

pub const TILE_QUERIES: usize = 6;
/// How far ahead a cold tile asks for its blocks.
const BLOCKS_AHEAD: usize = 4;

/// One head of one row.
#[derive(Clone, Copy)]
pub struct Query<'a> {
    pub values: &'a [f32],
    /// The positions of the tile's table that it attends to. The last is its own.
    pub from: usize,
    pub reach: usize,
    pub output: super::rows::OperandRow,
    /// The column of the output at which the head starts.
    pub column: usize,
}

pub struct Tile<'a> {
    pub kv: KvHead,
    pub table: &'a [BlockId],
    /// Laid out as `[vector of positions][query][lane]`.
    pub scores: &'a mut [f32],
    /// Whether the blocks must come from memory, rather than from a tile just before.
    pub cold: bool,
    /// The blocks of the tile that this thread is likely to take next.
    pub next: (KvHead, &'a [BlockId]),
}

impl Tile<'_> {
    /// Runs `count` queries, in order of reach.
    ///
    /// # Safety
    /// The table's blocks must be in the pool, and nothing else may use the queries' outputs.
    pub unsafe fn attend<'q, S: Simd>(
        &mut self,
        s: S,
        count: usize,
        query: impl Fn(usize) -> Query<'q>,
    ) {
        macro_rules! shapes {
            ($($count:literal)*) => {
                match count {
                    $($count => {
                        let queries: [Query; $count] = from_fn(query);
                        s.enter(
                            #[inline(always)]
                            // SAFETY: passed on to the caller.
                            || unsafe {
                                if const { 4 * $count <= S::ACCUMULATORS } {
                                    self.kernel::<S, $count, 4>(s, &queries)
                                } else {
                                    self.kernel::<S, $count, 2>(s, &queries)
                                }
                            },
                        )
                    })*
                    _ => unreachable!("no kernel for {count} queries"),
                }
            };
        }
        shapes!(1 2 3 4 5 6)
    }

    #[inline(always)]
    unsafe fn kernel<S: Simd, const Q: usize, const WIDE: usize>(
        &mut self,
        s: S,
        queries: &[Query; Q],
    ) {
        let (size, reach) = (self.kv.head_size, queries[Q - 1].reach);
        let vectors = reach.div_ceil(S::LANES);
        assert!(reach <= self.table.len() * BLOCK_TOKENS);
        assert!(vectors * Q * S::LANES <= self.scores.len());

        // One array, so that the inner loop reaches every query from one register.
        let mut scaled = [[const { std::mem::MaybeUninit::<f32>::uninit() }; MAX_HEAD_SIZE]; Q];
        let scale = (size as f32).sqrt().recip();
        for (scaled, query) in scaled.iter_mut().zip(queries) {
            for (scaled, value) in scaled[..size].iter_mut().zip(&query.values[..size]) {
                scaled.write(value * scale);
            }
        }
        let scaled = scaled.as_ptr().cast::<f32>();

        // SAFETY: the asserts above bound the table and the scores; the rest is the caller's.
        unsafe {
            let mut vector = 0;
            while vector + WIDE <= vectors {
                self.score::<S, Q, WIDE>(s, scaled, vector);
                vector += WIDE;
            }
            for vector in vector..vectors {
                self.score::<S, Q, 1>(s, scaled, vector);
            }

            let mut totals = [0.0; Q];
            for (index, total) in totals.iter_mut().enumerate() {
                *total = self.exponentiate::<S, Q>(
                    s,
                    index,
                    queries[index].from..queries[index].reach,
                    vectors,
                );
            }

            let mut dimension = 0;
            while dimension + WIDE * S::LANES <= size {
                self.blend::<S, Q, WIDE>(s, queries, &totals, dimension);
                dimension += WIDE * S::LANES;
            }
            for dimension in (dimension..size).step_by(S::LANES) {
                self.blend::<S, Q, 1>(s, queries, &totals, dimension);
            }
        }
    }

    /// The half block that is read some time after this one. A tile reads its keys, then its values,
    /// and then the next tile its keys, so memory is kept busy throughout.
    #[inline(always)]
    fn ahead(&self, index: usize, of_values: bool) -> *const f16 {
        let ((next_kv, next_table), blocks) = (self.next, self.table.len());
        match (index + BLOCKS_AHEAD).checked_sub(blocks) {
            None if of_values => self.kv.values(self.table[index + BLOCKS_AHEAD]),
            None => self.kv.keys(self.table[index + BLOCKS_AHEAD]),
            Some(past) if of_values => next_kv.keys(next_table[past.min(next_table.len() - 1)]),
            Some(past) => self.kv.values(self.table[past.min(blocks - 1)]),
        }
    }

    /// Scores `WIDE` vectors of positions, from vector `first`.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn score<S: Simd, const Q: usize, const WIDE: usize>(
        &mut self,
        s: S,
        queries: *const f32,
        first: usize,
    ) {
        let keys_of = |vector: usize| {
            let position = vector * S::LANES;
            let block = self.table[(position / BLOCK_TOKENS).min(self.table.len() - 1)];
            self.kv.keys(block).wrapping_add(position % BLOCK_TOKENS)
        };
        let keys: [_; WIDE] = from_fn(|i| keys_of(first + i));
        let ahead: [_; WIDE] = from_fn(|i| match self.cold {
            true => self.ahead((first + i) * S::LANES / BLOCK_TOKENS, false),
            false => keys[i],
        });
        let mut sums = [[s.splat(0.0); WIDE]; Q];
        // SAFETY: passed on to the caller.
        unsafe {
            for dimension in 0..self.kv.head_size {
                let offset = dimension * BLOCK_TOKENS;
                let mut key = [s.splat(0.0); WIDE];
                for i in 0..WIDE {
                    key[i] = s.load_f16(keys[i].add(offset));
                }
                // A cache line holds two dimensions.
                if self.cold && dimension % 2 == 0 {
                    for i in (0..WIDE).step_by(BLOCK_TOKENS / S::LANES) {
                        s.prefetch(ahead[i].wrapping_add(offset));
                    }
                }
                for q in 0..Q {
                    let query = s.splat(*queries.add(q * MAX_HEAD_SIZE + dimension));
                    for i in 0..WIDE {
                        sums[q][i] = s.mul_add(query, key[i], sums[q][i]);
                    }
                }
            }
            let scores = self.scores.as_mut_ptr();
            for q in 0..Q {
                for i in 0..WIDE {
                    s.store(scores.add(((first + i) * Q + q) * S::LANES), sums[q][i]);
                }
            }
        }
    }

    /// Masks one query's scores, turns them into unnormalised weights, and gives their total.
    #[inline(always)]
    unsafe fn exponentiate<S: Simd, const Q: usize>(
        &mut self,
        s: S,
        query: usize,
        seen: std::ops::Range<usize>,
        vectors: usize,
    ) -> f32 {
        let scores = self.scores.as_mut_ptr();
        let at = |vector: usize| scores.wrapping_add((vector * Q + query) * S::LANES);
        // SAFETY: passed on to the caller.
        unsafe {
            for position in (0..seen.start).chain(seen.end..vectors * S::LANES) {
                *at(position / S::LANES).add(position % S::LANES) = f32::NEG_INFINITY;
            }
            let mut highest = s.splat(f32::NEG_INFINITY);
            for vector in 0..vectors {
                highest = s.max(highest, s.load(at(vector)));
            }
            let shift = s.splat(-s.max_lanes(highest));
            let mut total = s.splat(0.0);
            for vector in 0..vectors {
                let weights = s.exp(s.add(s.load(at(vector)), shift));
                s.store(at(vector), weights);
                total = s.add(total, weights);
            }
            s.sum_lanes(total)
        }
    }

    /// Sums the weighted values over `WIDE` vectors of dimensions, and stores the outputs.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn blend<S: Simd, const Q: usize, const WIDE: usize>(
        &self,
        s: S,
        queries: &[Query; Q],
        totals: &[f32; Q],
        dimension: usize,
    ) {
        let (size, reach) = (self.kv.head_size, queries[Q - 1].reach);
        let mut sums = [[s.splat(0.0); WIDE]; Q];
        // SAFETY: passed on to the caller.
        unsafe {
            for first in (0..reach).step_by(S::LANES) {
                let weights = self.scores.as_ptr().add(first * Q);
                let block = self.kv.values(self.table[first / BLOCK_TOKENS]);
                let mut values = block.add(first % BLOCK_TOKENS * size + dimension);
                if self.cold && dimension == 0 {
                    let ahead = self
                        .ahead(first / BLOCK_TOKENS, true)
                        .wrapping_add(first % BLOCK_TOKENS * size);
                    for offset in (0..S::LANES * size).step_by(32) {
                        s.prefetch(ahead.wrapping_add(offset));
                    }
                }
                for lane in 0..S::LANES.min(reach - first) {
                    let mut value = [s.splat(0.0); WIDE];
                    for i in 0..WIDE {
                        value[i] = s.load_f16(values.add(i * S::LANES));
                    }
                    for q in 0..Q {
                        let weight = s.splat(*weights.add(q * S::LANES + lane));
                        for i in 0..WIDE {
                            sums[q][i] = s.mul_add(weight, value[i], sums[q][i]);
                        }
                    }
                    values = values.wrapping_add(size);
                }
            }
            for q in 0..Q {
                let scale = s.splat(totals[q].recip());
                for i in 0..WIDE {
                    let column = queries[q].column + dimension + i * S::LANES;
                    s.store(queries[q].output.at(column), s.mul(sums[q][i], scale));
                }
            }
        }
    }
}
