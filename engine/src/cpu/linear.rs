//! Matrix products: tiles of an [`Operand`] times [`Panels`] of weights.
//!
//! Vectors run along output columns and each input value is broadcast, so every output is one chain
//! of f32 multiply-adds in input order. That order doesn't depend on the tile's shape, the row
//! count or the thread, which is what makes answers independent of the batch.

use std::ops::Range;

use candle_core::DType;

use super::activation::{self, Gating};
use super::matrix::{Panels, Weight};
use super::memory::CACHE_LINE;
use super::pool::Pool;
use super::rows::{Operand, Rows, STRIP};
use super::simd::Simd;
use crate::device::Function;

/// How far ahead a lone tile asks for its weights. Of 0.5 to 16 KiB, this measured best.
pub const PREFETCH_BYTES: usize = 6 << 10;
/// Inputs in one turn of a kernel's loop. Its counting competes with the multiplies where a core is shared.
const UNROLLED: usize = 4;
/// Panels that a thread claims at once, and keeps in its L2 cache while every tile passes over them.
const PANELS_AT_ONCE: usize = 2;

/// The most rows in a tile, for a product of `rows` rows.
///
/// One tile takes all the rows if it can, so that weights stream through once. Past that, half as
/// many rows over two panels need fewer loads for each multiply, where there are registers for it.
pub const fn tile_rows<S: Simd>(rows: usize) -> usize {
    let most = S::ACCUMULATORS / 2;
    if rows > most && most >= 12 {
        most / 2
    } else {
        most
    }
}

#[derive(Clone, Copy)]
pub enum Output<'a> {
    /// From this column on. Zeros fill the last panel, so columns after it must be replaced later.
    Replace(&'a Rows, usize),
    Add(&'a Rows, usize),
    /// Stores the second vector of each panel, gated by the first.
    Gated(&'a Operand, &'a Gating<'a>),
    /// Adds these biases, and then applies the function.
    Activated(&'a Operand, &'a Vec<f32>, Function),
}

impl Output<'_> {
    /// For the part of a matrix that follows `columns` others.
    pub fn shifted(self, columns: usize) -> Self {
        match self {
            Self::Replace(rows, first) => Self::Replace(rows, first + columns),
            Self::Add(rows, first) => Self::Add(rows, first + columns),
            Self::Gated(..) | Self::Activated(..) => self,
        }
    }

    pub fn assert_room<S: Simd>(self, count: usize, panels: usize) {
        match self {
            Self::Replace(rows, first) | Self::Add(rows, first) => assert!(
                first + panels * 2 * S::LANES <= rows.stride
                    && count * rows.stride <= rows.values.len()
            ),
            Self::Gated(operand, _) => {
                assert!(panels * S::LANES == operand.width && count == operand.rows)
            }
            Self::Activated(operand, ..) => {
                assert!(panels == operand.width.div_ceil(2 * S::LANES) && count == operand.rows)
            }
        }
    }

    /// # Safety
    /// It must have room, and nothing else may use these rows of this panel.
    #[inline(always)]
    pub unsafe fn store<S: Simd>(self, s: S, first_row: usize, panel: usize, sums: &[[S::V; 2]]) {
        for (row, &[first, second]) in (first_row..).zip(sums) {
            let start = |rows: &Rows, column: usize| {
                (rows.values).at(row * rows.stride + column + panel * 2 * S::LANES)
            };
            // SAFETY: passed on to the caller.
            unsafe {
                match self {
                    Self::Replace(rows, column) => {
                        s.store(start(rows, column), first);
                        s.store(start(rows, column).add(S::LANES), second);
                    }
                    Self::Add(rows, column) => {
                        let (left, right) =
                            (start(rows, column), start(rows, column).add(S::LANES));
                        s.store(left, s.add(s.load(left), first));
                        s.store(right, s.add(s.load(right), second));
                    }
                    Self::Gated(operand, gating) => {
                        s.store(
                            operand.row(row).at(panel * S::LANES),
                            gating.apply(s, panel * S::LANES, first, second),
                        );
                    }
                    Self::Activated(operand, biases, function) => {
                        let (to, left) = (operand.row(row), 2 * panel * S::LANES);
                        for (column, sum) in [(left, first), (left + S::LANES, second)] {
                            if column < operand.width {
                                let biased = s.add(sum, s.read(&biases[column..]));
                                s.store(to.at(column), activation::apply(s, function, biased));
                            }
                        }
                    }
                }
            }
        }
    }
}

/// # Safety
/// Nothing else may use the output meanwhile.
pub unsafe fn multiply<S: Simd, W: Weight>(
    simd: S,
    pool: &mut Pool,
    input: &Operand,
    matrix: &Panels<W>,
    output: Output,
) {
    assert!(input.width == matrix.inputs && input.tile_rows <= tile_rows::<S>(input.rows));
    output.assert_room::<S>(input.rows, matrix.count);
    let product = Product {
        simd,
        input,
        matrix,
        output,
    };
    pool.for_each(matrix.count, PANELS_AT_ONCE, |_, panels| {
        product.run(panels)
    });
}

struct Product<'a, S, W> {
    simd: S,
    input: &'a Operand,
    matrix: &'a Panels<W>,
    output: Output<'a>,
}

/// Weights to ask for during a tile, and the bytes by which that address moves with each input.
#[derive(Clone, Copy)]
struct Prefetch {
    address: *const u8,
    step: usize,
}

impl<S: Simd, W: Weight> Product<'_, S, W> {
    fn panel_len(&self) -> usize {
        2 * S::LANES * self.matrix.inputs
    }

    fn panel(&self, panel: usize) -> *const W {
        self.matrix.weights.at(panel * self.panel_len())
    }

    fn run(&self, panels: Range<usize>) {
        let (input, tiles) = (self.input, self.input.tiles());
        // Several tiles share the fetching of the next panels, so memory works while they all do.
        let mut prefetch = Prefetch {
            address: match tiles {
                1 => self
                    .panel(panels.start)
                    .wrapping_byte_add(PREFETCH_BYTES)
                    .cast(),
                _ => self.panel(panels.end).cast(),
            },
            step: (2 * S::LANES * size_of::<W>()).div_ceil(tiles.max(1)),
        };
        for first_row in (0..input.rows).step_by(input.tile_rows) {
            let rows = input.tile_rows.min(input.rows - first_row);
            // A short tile over one panel has too few sums to hide a multiply's latency.
            let widest = if tiles > 1 && 4 * rows <= S::ACCUMULATORS {
                2
            } else {
                1
            };
            for panel in panels.clone().step_by(widest) {
                let width = widest.min(panels.end - panel);
                let ahead = Prefetch {
                    step: prefetch.step * width,
                    ..prefetch
                };
                macro_rules! shapes {
                    ($($panels:literal: $($rows:literal)*;)*) => {
                        match (width, rows) {
                            $($(($panels, $rows) if const { 2 * $panels * $rows <= S::ACCUMULATORS } => {
                                self.simd.enter(
                                    #[inline(always)]
                                    // SAFETY: the rows and panels exist, `multiply` checked that the
                                    // output has room, and the pool gives each panel to one thread.
                                    || unsafe { self.tile::<$rows, $panels>(first_row, panel, ahead) },
                                )
                            })*)*
                            shape => unreachable!("no kernel for {shape:?} panels and rows"),
                        }
                    };
                }
                shapes! {
                    1: 1 2 3 4 5 6 7 8 9 10 11 12;
                    2: 1 2 3 4 5 6;
                }
                prefetch.address = ahead.address.wrapping_add(ahead.step * self.matrix.inputs);
            }
        }
    }

    #[inline(always)]
    unsafe fn tile<const ROWS: usize, const PANELS: usize>(
        &self,
        first_row: usize,
        first_panel: usize,
        mut prefetch: Prefetch,
    ) {
        let (s, input, panel_len) = (self.simd, self.input.row(first_row), self.panel_len());
        let (mut strip, mut weights) = (input.start, self.panel(first_panel));
        let mut sums = [[[s.splat(0.0); 2]; ROWS]; PANELS];
        // SAFETY: passed on to the caller.
        unsafe {
            for _ in 0..self.matrix.inputs / STRIP {
                for first_column in (0..STRIP).step_by(UNROLLED) {
                    for offset in 0..UNROLLED {
                        let column = first_column + offset;
                        if (offset * 2 * S::LANES * size_of::<W>()).is_multiple_of(CACHE_LINE) {
                            s.prefetch(prefetch.address.wrapping_add(offset * prefetch.step));
                        }
                        let mut pairs = [[s.splat(0.0); 2]; PANELS];
                        for (panel, pair) in pairs.iter_mut().enumerate() {
                            *pair = W::load_pair(s, weights.add(panel * panel_len));
                        }
                        for row in 0..ROWS {
                            let value = s.splat(*strip.add(row * STRIP + column));
                            for (sums, [first, second]) in sums.iter_mut().zip(pairs) {
                                sums[row][0] = s.mul_add(value, first, sums[row][0]);
                                sums[row][1] = s.mul_add(value, second, sums[row][1]);
                                if W::DTYPE == DType::F16 {
                                    sums[row] =
                                        [s.in_order(sums[row][0]), s.in_order(sums[row][1])];
                                }
                            }
                        }
                        weights = weights.add(2 * S::LANES);
                    }
                    prefetch.address = prefetch.address.wrapping_add(UNROLLED * prefetch.step);
                }
                strip = strip.wrapping_add(input.strip_stride);
            }
            // A copy, so that the sums above need no address and stay in registers.
            let finished = sums;
            for (panel, sums) in (first_panel..).zip(&finished) {
                self.output.store(s, first_row, panel, sums);
            }
        }
    }
}
