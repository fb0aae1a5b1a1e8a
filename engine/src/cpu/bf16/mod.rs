//! Matrix products in bf16, with f32 sums. Inputs are rounded before each.
//!
//! A panel holds two vectors of output columns as `[pair of inputs][column]`, which is the form that
//! AVX-512, AMX and Arm all take.

#[cfg(target_arch = "aarch64")]
pub mod neon;
mod pairs;
mod product;
#[cfg(target_arch = "x86_64")]
pub mod x86;

use std::hint::black_box;

use anyhow::Result;
use half::bf16;

use super::linear::Output;
use super::matrix::Order;
use super::memory::{Arena, Buffer};
use super::pool::Pool;
use super::rows::{Operand, STRIP};
use super::simd::Simd;
use super::tiles::{TILE_ROWS, Tiles};
use pairs::Pairs;
pub use pairs::Widened;
use product::Product;

/// In a row of a tile. Zeros fill weights and inputs to a multiple of it.
const TILE_PAIRS: usize = 16;
/// Of a band's inputs, which must stay in the L2 cache while every panel passes over them.
const BAND_BYTES: usize = 512 << 10;
/// Rows whose rounding is worth handing to another thread.
const ROW_GRAIN: usize = 8;

pub struct PairPanels {
    pairs: Buffer<u32>,
    /// Pairs in a column.
    depth: usize,
    count: usize,
    pub inputs: usize,
    pub outputs: usize,
}

fn depth(inputs: usize) -> usize {
    (inputs / 2).next_multiple_of(TILE_PAIRS)
}

/// Between rows of the input. It is padded, or they would all share a few sets of the cache.
fn stride(inputs: usize) -> usize {
    depth(inputs) + TILE_PAIRS
}

/// Words that the rounded input of a product can take.
pub fn input_room(rows: usize, width: usize) -> usize {
    rows.next_multiple_of(TILE_ROWS) * stride(width)
}

impl PairPanels {
    pub fn pack(
        rows: &[&[bf16]],
        order: Order,
        lanes: usize,
        arena: &mut Arena,
        pool: &mut Pool,
    ) -> Result<Self> {
        let (inputs, outputs, columns) = (rows[0].len(), rows.len(), 2 * lanes);
        let (count, panel_len) = (outputs.div_ceil(columns), columns * depth(inputs));
        let pairs = arena.zeroed::<u32>(count * panel_len)?;
        pool.for_each(count, 1, |_, panels| {
            for panel in panels {
                // SAFETY: the pool gives each panel to one thread.
                let packed = unsafe { pairs.part_mut(panel * panel_len, panel_len) };
                for column in 0..columns {
                    let Some(row) = rows.get(order.source(lanes, panel, column, outputs)) else {
                        break;
                    };
                    for (line, &pair) in packed.chunks_mut(columns).zip(row.as_chunks::<2>().0) {
                        line[column] = bytemuck::cast(pair);
                    }
                }
            }
        });
        Ok(Self {
            pairs,
            depth: depth(inputs),
            count,
            inputs,
            outputs,
        })
    }
}

/// The kernels of one [`Pairs`], chosen at run time apart from the float instructions.
pub trait Bf16Kernels: Send + Sync {
    fn name(&self) -> &'static str;
    fn lanes(&self) -> usize;

    /// # Safety
    /// The matrix must be packed for these lanes, and nothing else may use the output meanwhile.
    unsafe fn multiply(
        &self,
        pool: &mut Pool,
        input: &Operand,
        room: &mut Buffer<u32>,
        matrix: &PairPanels,
        output: Output,
    );

    /// Runs nothing but bf16 products for a moment, and says how many operations that was.
    fn spin(&self) -> usize;
}

pub fn boxed<P: Pairs, T: Tiles>(
    pairs: Option<P>,
    tiles: Option<T>,
) -> Option<Box<dyn Bf16Kernels>> {
    Some(Box::new((pairs?, tiles?)))
}

/// To the nearest, with ties to even. Unlike `half`'s, it has no branch, and so becomes vector code.
#[inline(always)]
fn round(value: f32) -> u16 {
    let bits = value.to_bits();
    let nearest = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    (if value.is_nan() { u32::MAX } else { nearest } >> 16) as u16
}

impl<P: Pairs, T: Tiles> Bf16Kernels for (P, T) {
    fn name(&self) -> &'static str {
        if T::IS_PRESENT { "AMX" } else { P::NAME }
    }

    fn lanes(&self) -> usize {
        P::S::LANES
    }

    unsafe fn multiply(
        &self,
        pool: &mut Pool,
        input: &Operand,
        room: &mut Buffer<u32>,
        matrix: &PairPanels,
        output: Output,
    ) {
        let ((pairs, tiles), rows, stride) = (*self, input.rows, stride(input.width));
        assert!(input.width == matrix.inputs && input.width.is_multiple_of(STRIP));
        output.assert_room::<P::S>(rows, matrix.count);
        pool.for_each(rows, ROW_GRAIN, |_, claimed| {
            for row in claimed {
                // SAFETY: the pool gives each row to one thread.
                let to = unsafe { room.part_mut(row * stride, matrix.depth) };
                let (to, padding) = bytemuck::cast_slice_mut(to).split_at_mut(input.width);
                padding.fill(0_u16);
                let from = input.row(row);
                pairs.enter(
                    #[inline(always)]
                    || {
                        for (strip, to) in to.as_chunks_mut::<STRIP>().0.iter_mut().enumerate() {
                            // SAFETY: the strip is within the row.
                            let values = unsafe { *from.at(strip * STRIP).cast::<[f32; STRIP]>() };
                            for (to, value) in to.iter_mut().zip(values) {
                                *to = round(value);
                            }
                        }
                    },
                );
            }
        });
        let product = Product {
            pairs,
            tiles,
            input: room.part(0, input_room(rows, input.width)),
            stride,
            matrix,
            output,
        };
        let band_rows = (BAND_BYTES / (4 * stride))
            .max(1)
            .next_multiple_of(2 * TILE_ROWS);
        // SAFETY: the output has room, and the pool gives each band of each panel to one thread.
        pool.for_each(
            rows.div_ceil(band_rows) * matrix.count,
            2,
            |_, items| unsafe {
                tiles.configure(P::S::LANES, 4 * TILE_PAIRS);
                for item in items {
                    let first = item / matrix.count * band_rows;
                    product.run(first..rows.min(first + band_rows), item % matrix.count);
                }
                tiles.release();
            },
        );
    }

    fn spin(&self) -> usize {
        const LINKS: usize = 20_000;
        const CHAINS: usize = 12;
        let (p, tiles) = *self;
        if T::IS_PRESENT {
            return tiles.spin(P::S::LANES, size_of::<bf16>());
        }
        p.enter(
            #[inline(always)]
            || {
                let (s, ones) = (p.simd(), p.splat(black_box(0x3f80_3f80)));
                let mut sums = [s.splat(0.0); CHAINS];
                for sum in &mut sums {
                    *sum = s.splat(black_box(0.0));
                }
                for _ in 0..LINKS {
                    for sum in &mut sums {
                        *sum = p.dot(*sum, ones, ones);
                    }
                }
                let mut total = s.splat(0.0);
                for sum in sums {
                    total = s.add(total, sum);
                }
                black_box(total);
            },
        );
        LINKS * CHAINS * P::S::LANES * 2 * 2
    }
}

#[test]
fn inputs_are_rounded_as_half_rounds_them() {
    let mut random = fastrand::Rng::with_seed(16);
    for bits in (0..5000).map(|_| random.u32(..)) {
        for value in [bits, bits & !0x7fff].map(f32::from_bits) {
            let (found, expected) = (bf16::from_bits(round(value)), bf16::from_f32(value));
            assert!(
                found == expected || (found.is_nan() && value.is_nan()),
                "{value}"
            );
        }
    }
}
