//! The product of rounded inputs, laid out as `[tile][group][row in tile]`, and [`BytePanels`].
//!
//! A group's sum is a whole number, so it is exact. Each output is then one chain of f32
//! multiply-adds over the groups in order, whatever the tile's shape, the row count or the thread.

use std::ops::Range;

use half::f16;

use super::dot::Dot;
use super::layout::{BytePanels, InputGroup, InputRoom, group_bytes};
use crate::cpu::linear::{Output, PREFETCH_BYTES};
use crate::cpu::memory::{Buffer, CACHE_LINE};
use crate::cpu::simd::Simd;
use crate::precision::GROUP;

pub struct Product<'a, D> {
    pub dot: D,
    pub input: &'a Buffer<InputRoom>,
    pub rows: usize,
    /// In each tile but perhaps the last.
    pub tile_rows: usize,
    pub matrix: &'a BytePanels,
    pub output: Output<'a>,
}

impl<D: Dot> Product<'_, D> {
    fn groups(&self) -> usize {
        self.matrix.inputs.div_ceil(GROUP)
    }

    fn panel(&self, panel: usize) -> *const u8 {
        self.matrix
            .bytes
            .at(panel * self.groups() * group_bytes::<D::S>())
    }

    /// # Safety
    /// The input and output must have room, and nothing else may use these panels' outputs.
    pub unsafe fn run(&self, panels: Range<usize>) {
        // Several tiles share the fetching of the next panels, so memory works while they all do.
        let tiles = self.rows.div_ceil(self.tile_rows);
        let mut ahead = if tiles == 1 {
            self.panel(panels.start).wrapping_add(PREFETCH_BYTES)
        } else {
            self.panel(panels.end)
        };
        let step = group_bytes::<D::S>().div_ceil(tiles.max(1));
        for first_row in (0..self.rows).step_by(self.tile_rows) {
            for panel in panels.clone() {
                macro_rules! shapes {
                    ($($rows:literal)*) => {
                        match self.tile_rows.min(self.rows - first_row) {
                            $($rows if const { $rows <= D::ROWS } => self.dot.enter(
                                #[inline(always)]
                                // SAFETY: passed on to the caller.
                                || unsafe { self.tile::<$rows>(first_row, panel, ahead, step) },
                            ),)*
                            rows => unreachable!("no kernel for {rows} rows"),
                        }
                    };
                }
                shapes!(1 2 3 4 5 6);
                ahead = ahead.wrapping_add(step * self.groups());
            }
        }
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn tile<const ROWS: usize>(
        &self,
        first_row: usize,
        panel: usize,
        mut ahead: *const u8,
        step: usize,
    ) {
        let (d, s, vector) = (self.dot, self.dot.simd(), D::DEPTH * D::S::LANES);
        let first = self.input.at(0).cast::<InputGroup<D::Input>>();
        let mut inputs = first.wrapping_add(first_row * self.groups());
        let mut weights = self.panel(panel);
        let mut sums = [[s.splat(0.0); 2]; ROWS];
        // SAFETY: passed on to the caller.
        unsafe {
            for _ in 0..self.groups() {
                let mut fetched = 0;
                while fetched < step {
                    s.prefetch(ahead.wrapping_add(fetched));
                    fetched += CACHE_LINE;
                }
                let mut whole = [[d.splat(0); 2]; ROWS];
                for row in 0..if D::BIAS > 0 { ROWS } else { 0 } {
                    whole[row] = [d.splat((*inputs.add(row)).offset); 2];
                }
                for word in 0..GROUP / D::DEPTH {
                    let pair = [d.load(weights), d.load(weights.add(vector))];
                    for row in 0..ROWS {
                        let input = d.splat(*inputs.add(row).cast::<i32>().add(word));
                        whole[row] = [
                            d.dot(whole[row][0], pair[0], input),
                            d.dot(whole[row][1], pair[1], input),
                        ];
                    }
                    weights = weights.add(2 * vector);
                }
                let scales = [
                    s.load_f16(weights.cast()),
                    s.load_f16(weights.cast::<f16>().add(D::S::LANES)),
                ];
                for row in 0..ROWS {
                    let scale = s.splat((*inputs.add(row)).scale);
                    for side in 0..2 {
                        sums[row][side] = s.mul_add(
                            s.mul(d.to_floats(whole[row][side]), scales[side]),
                            scale,
                            sums[row][side],
                        );
                    }
                }
                (inputs, weights, ahead) = (
                    inputs.wrapping_add(self.tile_rows),
                    weights.add(2 * D::S::LANES * size_of::<f16>()),
                    ahead.wrapping_add(step),
                );
            }
            // A copy, so that the sums above need no address and stay in registers.
            let finished = sums;
            self.output.store(s, first_row, panel, &finished);
        }
    }
}
