//! The product of rows of pairs and [`PairPanels`], in vectors or in tiles.
//!
//! Each output is one chain over its pairs in order, whatever the row count or the thread. Tiles round
//! in a way of their own, so a CPU that has them uses them for one row too.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::dot::{Floats, Pairs, Pass, Prefetch};
use super::{PairPanels, TILE_PAIRS};
use crate::cpu::linear::{Output, PREFETCH_BYTES};
use crate::cpu::memory::CACHE_LINE;
use crate::cpu::simd::Simd;
use crate::cpu::tiles::{TILE_ROWS, Tiles};

pub struct Product<'a, P, T> {
    pub pairs: P,
    pub tiles: T,
    /// It has whole tiles of rows, whatever the last ones hold.
    pub input: &'a [u32],
    pub stride: usize,
    pub matrix: &'a PairPanels,
    pub output: Output<'a>,
}

impl<P: Pairs, T: Tiles> Product<'_, P, T> {
    /// The most rows in one pass over a panel.
    const ROWS: usize = match (T::IS_PRESENT, P::S::ACCUMULATORS) {
        (true, _) => 2 * TILE_ROWS,
        (false, 16..) => 8,
        (false, _) => 4,
    };

    fn panel(&self, panel: usize) -> *const u32 {
        (self.matrix.pairs).at(panel * 2 * P::S::LANES * self.matrix.depth)
    }

    /// # Safety
    /// The output must have room, and nothing else may use these rows of this panel.
    pub unsafe fn run(&self, rows: Range<usize>, panel: usize) {
        // Several passes share the fetching of the next panel, so memory works while they all do.
        let passes = rows.len().div_ceil(Self::ROWS);
        let mut ahead = Prefetch {
            address: match passes {
                1 => self.panel(panel).wrapping_byte_add(PREFETCH_BYTES).cast(),
                _ => self.panel(panel + 1).cast(),
            },
            step: (8 * P::S::LANES).div_ceil(passes),
        };
        let mut row = rows.start;
        while row < rows.end {
            let left = Self::ROWS.min(rows.end - row);
            row += self.pairs.enter(
                #[inline(always)]
                // SAFETY: passed on to the caller.
                || unsafe {
                    match left {
                        _ if const { T::IS_PRESENT } => {
                            self.in_tiles(row..row + left, panel, ahead)
                        }
                        8 if const { Self::ROWS == 8 } => self.in_vectors::<8>(row, panel, ahead),
                        4.. => self.in_vectors::<4>(row, panel, ahead),
                        2.. => self.in_vectors::<2>(row, panel, ahead),
                        _ => self.in_vectors::<1>(row, panel, ahead),
                    }
                },
            );
            ahead.address = ahead.address.wrapping_add(ahead.step * self.matrix.depth);
        }
    }

    /// Says how many rows it took.
    #[inline(always)]
    unsafe fn in_vectors<const ROWS: usize>(
        &self,
        first_row: usize,
        panel: usize,
        ahead: Prefetch,
    ) -> usize {
        let pass = Pass {
            weights: self.panel(panel),
            inputs: self.input[first_row * self.stride..][..ROWS * self.stride].as_ptr(),
            stride: self.stride,
            depth: self.matrix.depth,
            ahead,
        };
        // SAFETY: the panel and each row have `depth` pairs; the output is the caller's.
        unsafe {
            let (s, mut sums) = (self.pairs.simd(), self.pairs.multiply::<ROWS>(pass));
            if P::IS_INT16 {
                let scales = self.matrix.scales.at(panel * 2 * P::S::LANES);
                for (row, sums) in (first_row..).zip(&mut sums) {
                    let own = s.splat(f32::from_bits(
                        self.input[row * self.stride + self.matrix.depth],
                    ));
                    for (side, sum) in sums.iter_mut().enumerate() {
                        let scale = s.mul(own, s.load(scales.add(side * P::S::LANES)));
                        *sum = s.mul(self.pairs.to_floats(*sum), scale);
                    }
                }
            }
            (self.output).store(s, first_row, panel, &sums);
        }
        ROWS
    }

    #[inline(always)]
    unsafe fn in_tiles(&self, rows: Range<usize>, panel: usize, mut ahead: Prefetch) -> usize {
        let (t, s, lanes) = (self.tiles, self.pairs.simd(), P::S::LANES);
        let (line, stride, has_two) = (8 * lanes, 4 * self.stride, rows.len() > TILE_ROWS);
        let held = rows.len().next_multiple_of(TILE_ROWS);
        let inputs = self.input[rows.start * self.stride..][..held * self.stride].as_ptr();
        let mut room = [const { MaybeUninit::<[Floats<P>; 2]>::uninit() }; 2 * TILE_ROWS];
        let sums = room.as_mut_ptr().cast::<Floats<P>>();
        // SAFETY: the caller configured the tiles. The panel and each row have `depth` pairs, and the
        // tiles write all of `room`.
        unsafe {
            t.zero::<0>();
            t.zero::<1>();
            t.zero::<2>();
            t.zero::<3>();
            for pair in (0..self.matrix.depth).step_by(TILE_PAIRS) {
                for offset in (0..TILE_PAIRS * ahead.step).step_by(CACHE_LINE) {
                    s.prefetch(ahead.address.wrapping_add(offset));
                }
                ahead.address = ahead.address.wrapping_add(TILE_PAIRS * ahead.step);
                let weights = self.panel(panel).add(pair * 2 * lanes);
                t.load::<4>(inputs.add(pair).cast(), stride);
                t.load::<6>(weights.cast(), line);
                t.dot_bf16::<0, 4, 6>();
                t.load::<7>(weights.add(lanes).cast(), line);
                t.dot_bf16::<1, 4, 7>();
                if has_two {
                    t.load::<5>(inputs.add(TILE_ROWS * self.stride + pair).cast(), stride);
                    t.dot_bf16::<2, 5, 6>();
                    t.dot_bf16::<3, 5, 7>();
                }
            }
            t.store::<0>(sums.cast(), line);
            t.store::<1>(sums.add(1).cast(), line);
            t.store::<2>(sums.add(2 * TILE_ROWS).cast(), line);
            t.store::<3>(sums.add(2 * TILE_ROWS + 1).cast(), line);
            (self.output).store(s, rows.start, panel, room[..rows.len()].assume_init_ref());
        }
        rows.len()
    }
}
