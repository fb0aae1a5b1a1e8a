//! Matrix products in whole numbers, for weights in blocks. Inputs are rounded to bytes before each.

mod block;
mod dot;
mod input;
mod layout;
#[cfg(target_arch = "aarch64")]
pub mod neon;
mod product;
mod unpack;
#[cfg(target_arch = "x86_64")]
pub mod x86;

use std::hint::black_box;

use anyhow::Result;

use super::linear::Output;
use super::matrix::Order;
use super::memory::{Arena, Buffer};
use super::pool::Pool;
use super::rows::Operand;
use super::simd::Simd;
use super::tiles::{TILE_ROWS, Tiles};
use crate::weights::Blocks;
use block::run_length;
use dot::Dot;
pub use dot::Plain;
use input::{CHUNK, InputChunk, Rounding};
use layout::BLOCK;
pub use layout::{BlockPanels, bits_per_weight};
use product::{MOST_ROWS, Product};

/// Of a band's rounded inputs, which must stay in the L2 cache while every panel passes over them.
const BAND_BYTES: usize = 672 << 10;
/// Weights times rows that a thread claims at once.
const GRAIN: usize = 1 << 16;
/// Rows whose rounding is worth handing to another thread.
const ROW_GRAIN: usize = 4;

/// Words that the rounded input of a product can take.
pub fn input_room(rows: usize, width: usize) -> usize {
    rows * width.div_ceil(CHUNK * BLOCK) * size_of::<InputChunk>() / size_of::<u32>()
}

/// The kernels of one [`Dot`], chosen at run time apart from the float instructions.
pub trait IntegerKernels: Send + Sync {
    fn name(&self) -> &'static str;

    /// The parts must share a scheme.
    fn pack(
        &self,
        parts: &[&dyn Blocks],
        order: Order,
        arena: &mut Arena,
        pool: &mut Pool,
    ) -> Result<BlockPanels>;

    /// # Safety
    /// These kernels must have packed the matrix, and nothing else may use the output meanwhile.
    unsafe fn multiply(
        &self,
        pool: &mut Pool,
        input: &Operand,
        room: &mut Buffer<u32>,
        matrix: &BlockPanels,
        output: Output,
    );

    /// Runs nothing but byte products for a moment, and says how many operations that was.
    fn spin(&self) -> usize;
}

pub fn boxed<D: Dot, T: Tiles>(
    dot: Option<D>,
    tiles: Option<T>,
) -> Option<Box<dyn IntegerKernels>> {
    Some(Box::new((dot?, tiles?)))
}

impl<D: Dot, T: Tiles> IntegerKernels for (D, T) {
    fn name(&self) -> &'static str {
        if T::IS_PRESENT { "AMX" } else { D::NAME }
    }

    fn pack(
        &self,
        parts: &[&dyn Blocks],
        order: Order,
        arena: &mut Arena,
        pool: &mut Pool,
    ) -> Result<BlockPanels> {
        // Tiles read weights as unsigned.
        const { assert!(!(T::IS_PRESENT && D::IS_SIGNED)) };
        BlockPanels::pack(parts, order, (D::S::LANES, D::IS_SIGNED), arena, pool)
    }

    unsafe fn multiply(
        &self,
        pool: &mut Pool,
        input: &Operand,
        room: &mut Buffer<u32>,
        matrix: &BlockPanels,
        output: Output,
    ) {
        let ((dot, tiles), rows) = (*self, input.rows);
        let chunks = input.width.div_ceil(CHUNK * BLOCK);
        assert!(input.width == matrix.inputs && input_room(rows, input.width) <= room.len());
        output.assert_room::<D::S>(rows, matrix.count);
        if rows == 0 {
            return;
        }
        let most = (BAND_BYTES / (chunks * size_of::<InputChunk>())).clamp(32, MOST_ROWS);
        let band_rows = match rows.div_ceil(most / TILE_ROWS * TILE_ROWS) {
            bands @ 2.. if T::IS_PRESENT => rows.div_ceil(bands).next_multiple_of(TILE_ROWS),
            bands => rows.div_ceil(bands),
        };
        let rounding = Rounding {
            bias: matrix.layout.codes.bias,
            has_halves: matrix.layout.scheme.group < BLOCK,
            bounds_pairs: run_length(matrix) == 1,
        };
        let rounded = || room.at(0).cast::<InputChunk>();
        pool.for_each(rows, ROW_GRAIN, |_, claimed| {
            for row in claimed {
                let (from, to) = ((input.row(row), input.width), rounded().wrapping_add(row));
                dot.enter(
                    #[inline(always)]
                    // SAFETY: there is room, and the pool gives each row to one thread.
                    || unsafe { rounding.round_row(dot, from, to, rows) },
                );
            }
        });
        let product = Product {
            dot,
            tiles,
            // SAFETY: there is room, it is no longer written, and any bits are an `InputChunk`.
            input: unsafe { std::slice::from_raw_parts(rounded(), chunks * rows) },
            rows,
            band_rows,
            matrix,
            output,
        };
        let grain = GRAIN.div_ceil(4 * D::S::LANES * input.width * band_rows);
        // SAFETY: there is room, and the pool gives each item to one thread.
        pool.for_each(product.items(), grain, |_, items| unsafe {
            product.run(items)
        });
    }

    fn spin(&self) -> usize {
        const LINKS: usize = 20_000;
        const CHAINS: usize = 12;
        let (dot, tiles) = *self;
        if T::IS_PRESENT {
            return tiles.spin(D::S::LANES, size_of::<i8>());
        }
        dot.enter(
            #[inline(always)]
            || {
                let (weights, mut sums) = (dot.splat(black_box(1)), [dot.splat(0); CHAINS]);
                for sum in &mut sums {
                    *sum = dot.splat(black_box(0));
                }
                for _ in 0..LINKS {
                    // A sum is its own input, so that no part can be worked out once.
                    for sum in &mut sums {
                        *sum = dot.dot(*sum, weights, *sum);
                    }
                }
                let mut total = weights;
                for sum in sums {
                    total = dot.add(total, sum);
                }
                black_box(total);
            },
        );
        LINKS * CHAINS * D::S::LANES * 4 * 2
    }
}
