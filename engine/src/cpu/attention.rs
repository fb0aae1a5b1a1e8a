//! Paged attention, the same code for prompts and decodes.
//!
//! A tile is a few queries that share one KV head, so each key and value is read once for all of
//! them. A score is one chain over dimensions; softmax sums lanes fixed by absolute position; an
//! output is one chain over positions, where a masked position adds an exact zero. None of these
//! orders depends on which queries share the tile.

use std::array::from_fn;

use brim_step::{BLOCK_TOKENS, BlockId};
use half::f16;

use super::kv::{Element, Format, KvHead};
use super::memory::CACHE_LINE;
use super::simd::Simd;
use crate::checkpoint::MAX_HEAD_SIZE;

pub const TILE_QUERIES: usize = 6;
/// How far ahead a cold tile asks for its blocks.
const BLOCKS_AHEAD: usize = 4;

/// One head of one row.
#[derive(Clone, Copy)]
pub struct Query<'a> {
    pub values: &'a [f32],
    /// The positions of the tile's table that it attends to.
    pub from: usize,
    pub reach: usize,
    /// A score that has no value. Minus infinity for none.
    pub sink: f32,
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
        // SAFETY: passed on to the caller.
        unsafe {
            match self.kv.format {
                Format::Int8 => self.attend_to::<S, i8>(s, count, query),
                Format::F16 => self.attend_to::<S, f16>(s, count, query),
                Format::F32 => self.attend_to::<S, f32>(s, count, query),
            }
        }
    }

    unsafe fn attend_to<'q, S: Simd, E: Element>(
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
                                    self.kernel::<S, E, $count, 4>(s, &queries)
                                } else {
                                    self.kernel::<S, E, $count, 2>(s, &queries)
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
    unsafe fn kernel<S: Simd, E: Element, const Q: usize, const WIDE: usize>(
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
                self.score::<S, E, Q, WIDE>(s, scaled, vector);
                vector += WIDE;
            }
            for vector in vector..vectors {
                self.score::<S, E, Q, 1>(s, scaled, vector);
            }

            let mut totals = [0.0; Q];
            for (index, total) in totals.iter_mut().enumerate() {
                *total = self.exponentiate::<S, E, Q>(s, index, &queries[index], vectors);
            }

            let mut dimension = 0;
            while dimension + WIDE * S::LANES <= size {
                self.blend::<S, E, Q, WIDE>(s, queries, &totals, dimension);
                dimension += WIDE * S::LANES;
            }
            for dimension in (dimension..size).step_by(S::LANES) {
                self.blend::<S, E, Q, 1>(s, queries, &totals, dimension);
            }
        }
    }

    /// The half block that is read some time after this one. A tile reads its keys, then its values,
    /// and then the next tile its keys, so memory is kept busy throughout.
    #[inline(always)]
    fn ahead<E>(&self, index: usize, of_values: bool) -> *mut E {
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
    unsafe fn score<S: Simd, E: Element, const Q: usize, const WIDE: usize>(
        &mut self,
        s: S,
        queries: *const f32,
        first: usize,
    ) {
        let keys_of = |vector: usize| {
            let position = vector * S::LANES;
            let block = self.table[(position / BLOCK_TOKENS).min(self.table.len() - 1)];
            self.kv
                .keys::<E>(block)
                .wrapping_add(position % BLOCK_TOKENS)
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
                    key[i] = E::load(s, keys[i].add(offset));
                }
                if self.cold && (offset * size_of::<E>()).is_multiple_of(CACHE_LINE) {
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
            for i in 0..if E::IS_SCALED { WIDE } else { 0 } {
                let slot = (first + i) * S::LANES % BLOCK_TOKENS;
                let scales = s.load(self.kv.scales(keys[i].sub(slot)).add(slot));
                s.prefetch(self.kv.scales(ahead[i]));
                if self.cold {
                    // They are needed before the values themselves.
                    let block = self.table[(first + i) * S::LANES / BLOCK_TOKENS];
                    s.prefetch(self.kv.scales(self.kv.values::<E>(block)));
                }
                for q in 0..Q {
                    sums[q][i] = s.mul(sums[q][i], scales);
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
    /// The weights take on the values' scales, and the total does not.
    #[inline(always)]
    unsafe fn exponentiate<S: Simd, E: Element, const Q: usize>(
        &mut self,
        s: S,
        query: usize,
        &Query {
            from, reach, sink, ..
        }: &Query,
        vectors: usize,
    ) -> f32 {
        let scores = self.scores.as_mut_ptr();
        let at = |vector: usize| scores.wrapping_add((vector * Q + query) * S::LANES);
        // SAFETY: passed on to the caller.
        unsafe {
            for position in (0..from).chain(reach..vectors * S::LANES) {
                *at(position / S::LANES).add(position % S::LANES) = f32::NEG_INFINITY;
            }
            let mut highest = s.splat(sink);
            for vector in 0..vectors {
                highest = s.max(highest, s.load(at(vector)));
            }
            let shift = s.splat(-s.max_lanes(highest));
            let mut total = s.splat(0.0);
            for vector in 0..vectors {
                let mut weights = s.exp(s.add(s.load(at(vector)), shift));
                total = s.add(total, weights);
                if E::IS_SCALED {
                    let position = vector * S::LANES;
                    let values = self.kv.values::<E>(self.table[position / BLOCK_TOKENS]);
                    let scales = self.kv.scales(values).add(position % BLOCK_TOKENS);
                    weights = s.mul(weights, s.load(scales));
                }
                s.store(at(vector), weights);
            }
            s.sum_lanes(total) + s.max_lanes(s.exp(s.add(s.splat(sink), shift)))
        }
    }

    /// Sums the weighted values over `WIDE` vectors of dimensions, and stores the outputs.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn blend<S: Simd, E: Element, const Q: usize, const WIDE: usize>(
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
                let block = self.kv.values::<E>(self.table[first / BLOCK_TOKENS]);
                let mut values = block.add(first % BLOCK_TOKENS * size + dimension);
                if self.cold && dimension == 0 {
                    let ahead = self.ahead::<E>(first / BLOCK_TOKENS, true);
                    let ahead = ahead.wrapping_add(first % BLOCK_TOKENS * size);
                    for offset in (0..S::LANES * size).step_by(CACHE_LINE / size_of::<E>()) {
                        s.prefetch(ahead.wrapping_add(offset));
                    }
                }
                for lane in 0..S::LANES.min(reach - first) {
                    let mut value = [s.splat(0.0); WIDE];
                    for i in 0..WIDE {
                        value[i] = E::load(s, values.add(i * S::LANES));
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
