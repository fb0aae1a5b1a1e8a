//! Matrix products in 16 bits: bf16 with f32 sums, or whole numbers with a scale for each row of inputs and of
//! weights. Inputs are rounded before each.
//!
//! A panel holds two vectors of output columns as `[pair of inputs][column]`, which is the form that
//! AVX-512, AMX and Arm all take.

mod dot;
#[cfg(target_arch = "aarch64")]
pub mod neon;
mod product;
mod round;
#[cfg(target_arch = "x86_64")]
pub mod x86;

use std::hint::black_box;

use anyhow::Result;
use candle_core::{DType, Tensor};
use half::{bf16, f16};

use super::linear::Output;
use super::matrix::{Order, Weight};
use super::memory::{Arena, Buffer};
use super::pool::Pool;
use super::rows::{Operand, STRIP};
use super::simd::Simd;
use super::tiles::{TILE_ROWS, Tiles};
use crate::device::with_values;
use dot::Pairs;
pub use dot::Widened;
use product::Product;

/// In a row of a tile. Zeros fill weights and inputs to a multiple of it.
const TILE_PAIRS: usize = 16;
/// Of a band's inputs, which must stay in the L2 cache while every panel passes over them.
const BAND_BYTES: usize = 512 << 10;
/// Rows whose rounding is worth handing to another thread.
const ROW_GRAIN: usize = 8;

pub struct PairPanels {
    pairs: Buffer<u32>,
    /// For each column of each panel.
    scales: Buffer<f32>,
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
/// The first word of that padding holds the row's scale.
fn stride(inputs: usize) -> usize {
    depth(inputs) + TILE_PAIRS
}

/// Words that the rounded input of a product can take.
pub fn input_room(rows: usize, width: usize) -> usize {
    rows.next_multiple_of(TILE_ROWS) * stride(width)
}

/// Gives the scale of whole numbers.
#[inline(always)]
fn round_row<P: Pairs>(p: P, strip: impl Fn(usize) -> [f32; STRIP], to: &mut [u16]) -> f32 {
    p.enter(
        #[inline(always)]
        || {
            if P::IS_INT16 {
                return round::to_int16(p.simd(), strip, to);
            }
            round::to_bf16(strip, to);
            1.0
        },
    )
}

impl PairPanels {
    fn pack<P: Pairs, W: Weight>(
        p: P,
        parts: &[Tensor],
        order: Order,
        arena: &mut Arena,
        pool: &mut Pool,
    ) -> Result<Self> {
        let (inputs, columns) = (parts[0].dim(1)?, 2 * P::S::LANES);
        let outputs = parts
            .iter()
            .map(|part| part.elem_count() / inputs)
            .sum::<usize>();
        let (count, panel_len) = (outputs.div_ceil(columns), columns * depth(inputs));
        let (pairs, scales) = (
            arena.zeroed::<u32>(count * panel_len)?,
            arena.zeroed(count * columns)?,
        );
        with_values(parts, |parts: &[&[W]]| {
            let rows = Vec::from_iter(parts.iter().flat_map(|part| part.chunks(inputs)));
            pool.for_each(count, 1, |_, panels| {
                let mut rounded = vec![0_u32; inputs / 2];
                for panel in panels {
                    // SAFETY: the pool gives each panel to one thread.
                    let (packed, scales) = unsafe {
                        (
                            pairs.part_mut(panel * panel_len, panel_len),
                            scales.part_mut(panel * columns, columns),
                        )
                    };
                    for (column, scale) in scales.iter_mut().enumerate() {
                        let Some(row) = rows.get(order.source(P::S::LANES, panel, column, outputs))
                        else {
                            break;
                        };
                        let strips = row.as_chunks::<STRIP>().0;
                        *scale = round_row(
                            p,
                            #[inline(always)]
                            |index| strips[index].map(Into::into),
                            bytemuck::cast_slice_mut(&mut rounded),
                        );
                        for (line, &pair) in packed.chunks_mut(columns).zip(&rounded) {
                            line[column] = pair;
                        }
                    }
                }
            });
            Ok(())
        })?;
        Ok(Self {
            pairs,
            scales,
            depth: depth(inputs),
            count,
            inputs,
            outputs,
        })
    }
}

/// The kernels of one [`Pairs`], chosen at run time apart from the float instructions.
pub trait PairKernels: Send + Sync {
    fn name(&self) -> &'static str;
    /// The parts have one type.
    fn pack(
        &self,
        parts: &[Tensor],
        order: Order,
        arena: &mut Arena,
        pool: &mut Pool,
    ) -> Result<PairPanels>;

    /// # Safety
    /// These kernels must have packed the matrix, and nothing else may use the output meanwhile.
    unsafe fn multiply(
        &self,
        pool: &mut Pool,
        input: &Operand,
        room: &mut Buffer<u32>,
        matrix: &PairPanels,
        output: Output,
    );

    /// Runs nothing but these products for a moment, and says how many operations that was.
    fn spin(&self) -> usize;
}

pub fn boxed<P: Pairs, T: Tiles>(
    pairs: Option<P>,
    tiles: Option<T>,
) -> Option<Box<dyn PairKernels>> {
    Some(Box::new((pairs?, tiles?)))
}

impl<P: Pairs, T: Tiles> PairKernels for (P, T) {
    fn name(&self) -> &'static str {
        if T::IS_PRESENT { "AMX" } else { P::NAME }
    }

    fn pack(
        &self,
        parts: &[Tensor],
        order: Order,
        arena: &mut Arena,
        pool: &mut Pool,
    ) -> Result<PairPanels> {
        match parts[0].dtype() {
            DType::BF16 => PairPanels::pack::<P, bf16>(self.0, parts, order, arena, pool),
            DType::F16 => PairPanels::pack::<P, f16>(self.0, parts, order, arena, pool),
            _ => PairPanels::pack::<P, f32>(self.0, parts, order, arena, pool),
        }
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
                let (to, after) =
                    unsafe { room.part_mut(row * stride, stride) }.split_at_mut(matrix.depth);
                let (to, padding) = bytemuck::cast_slice_mut(to).split_at_mut(input.width);
                padding.fill(0_u16);
                let from = input.row(row);
                // SAFETY: `to` is as wide as the row, so each strip is within it.
                let scale = round_row(
                    pairs,
                    #[inline(always)]
                    |index| unsafe { *from.strip(index * STRIP) },
                    to,
                );
                after[0] = scale.to_bits();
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
                        // Through the sum, or a compiler would work out a product of whole numbers once.
                        let inputs = match P::IS_INT16 {
                            // SAFETY: a vector of sums is as large as one of pairs.
                            true => unsafe { p.load((&raw const *sum).cast()) },
                            false => ones,
                        };
                        *sum = p.dot(*sum, ones, inputs);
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
