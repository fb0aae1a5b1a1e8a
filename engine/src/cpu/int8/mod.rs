//! Matrix products in eight bits: weights are rounded at load, and inputs before each product.

mod dot;
mod layout;
#[cfg(target_arch = "aarch64")]
pub mod neon;
mod product;
#[cfg(target_arch = "x86_64")]
pub mod x86;

use std::hint::black_box;

use anyhow::Result;
use candle_core::{DType, Tensor};
use half::{bf16, f16};

use super::linear::Output;
use super::matrix::Order;
use super::memory::{Arena, Buffer};
use super::pool::Pool;
use super::rows::Operand;
use super::simd::Simd;
use crate::precision::GROUP;
use dot::Dot;
pub use dot::Plain;
use layout::InputGroup;
pub use layout::{BytePanels, InputRoom};
use product::Product;

pub const MOST_TILE_ROWS: usize = 6;
/// Panels that a thread claims at once, and keeps in its cache while every tile passes over them.
const PANELS_AT_ONCE: usize = 2;
/// Rows whose rounding is worth handing to another thread.
const ROW_GRAIN: usize = 6;

/// The kernels of one [`Dot`], chosen at run time apart from the float instructions.
pub trait ByteKernels: Send + Sync {
    fn name(&self) -> &'static str;

    fn pack(
        &self,
        parts: &[Tensor],
        order: Order,
        arena: &mut Arena,
        pool: &mut Pool,
    ) -> Result<BytePanels>;

    /// # Safety
    /// Nothing else may use the output meanwhile.
    unsafe fn multiply(
        &self,
        pool: &mut Pool,
        input: &Operand,
        rounded: &mut Buffer<InputRoom>,
        matrix: &BytePanels,
        output: Output,
    );

    /// Runs nothing but byte products for a moment, and says how many operations that was.
    fn spin(&self) -> usize;
}

pub fn boxed<D: Dot>(dot: Option<D>) -> Option<Box<dyn ByteKernels>> {
    Some(Box::new(dot?))
}

impl<D: Dot> ByteKernels for D {
    fn name(&self) -> &'static str {
        D::NAME
    }

    fn pack(
        &self,
        parts: &[Tensor],
        order: Order,
        arena: &mut Arena,
        pool: &mut Pool,
    ) -> Result<BytePanels> {
        let pack = match parts[0].dtype() {
            DType::BF16 => BytePanels::pack::<D, bf16>,
            DType::F16 => BytePanels::pack::<D, f16>,
            _ => BytePanels::pack::<D, f32>,
        };
        pack(*self, parts, order, arena, pool)
    }

    unsafe fn multiply(
        &self,
        pool: &mut Pool,
        input: &Operand,
        rounded: &mut Buffer<InputRoom>,
        matrix: &BytePanels,
        output: Output,
    ) {
        let (dot, rows, groups) = (*self, input.rows, input.width.div_ceil(GROUP));
        let tile_rows = rows.div_ceil(rows.div_ceil(D::ROWS).max(1)).max(1);
        assert!(
            input.width == matrix.inputs
                && rows.next_multiple_of(tile_rows) * groups <= rounded.len()
        );
        output.assert_room::<D::S>(rows, matrix.count);
        let rounded = &*rounded;
        pool.for_each(rows, ROW_GRAIN, |_, claimed| {
            for row in claimed {
                let first = rounded.at(0).cast::<InputGroup<D::Input>>();
                let first = first.wrapping_add((row - row % tile_rows) * groups + row % tile_rows);
                // SAFETY: there is room, and the pool gives each row to one thread.
                dot.enter(
                    #[inline(always)]
                    || unsafe { layout::round_row(dot, input, row, first, tile_rows) },
                );
            }
        });
        let product = Product {
            dot,
            input: rounded,
            rows,
            tile_rows,
            matrix,
            output,
        };
        // SAFETY: there is room, and the pool gives each panel to one thread.
        pool.for_each(matrix.count, PANELS_AT_ONCE, |_, panels| unsafe {
            product.run(panels)
        });
    }

    fn spin(&self) -> usize {
        const LINKS: usize = 20_000;
        const CHAINS: usize = 12;
        let dot = *self;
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
                let (s, mut total) = (dot.simd(), dot.simd().splat(0.0));
                for sum in sums {
                    total = s.add(total, dot.to_floats(sum));
                }
                black_box(total);
            },
        );
        LINKS * CHAINS * D::S::LANES * D::DEPTH * 2
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::InstructionSet;
    use crate::cpu::rows::Rows;

    /// Whole numbers, with one at full size in every group, lose nothing to rounding.
    #[test]
    fn every_kernel_is_exact_where_nothing_is_rounded() {
        let (inputs, outputs, mut random) = (80, 37, fastrand::Rng::with_seed(8));
        let mut whole = |count: usize| -> Vec<f32> {
            let size = |index: usize, random: &mut fastrand::Rng| {
                if index % 16 < 4 { 127 } else { random.i8(0..) }
            };
            (0..count)
                .map(|index| {
                    f32::from(size(index, &mut random)) * if random.bool() { 1.0 } else { -1.0 }
                })
                .collect()
        };
        let (weights, mut values) = (whole(outputs * inputs), whole(14 * inputs));
        values[13 * inputs + 40] = f32::NAN;
        let tensor =
            [Tensor::from_slice(&weights, (outputs, inputs), &candle_core::Device::Cpu).unwrap()];
        let (mut arena, mut pool) = (Arena::default(), Pool::new(2).unwrap());
        for kernels in InstructionSet::available()
            .into_iter()
            .flat_map(InstructionSet::byte_kernels)
        {
            let matrix = kernels
                .pack(&tensor, Order::OneAfterAnother, &mut arena, &mut pool)
                .unwrap();
            for rows in 1..=14 {
                let mut input = Operand {
                    values: arena.zeroed(20 * inputs).unwrap(),
                    width: inputs,
                    rows: 0,
                    tile_rows: 1,
                };
                let output = Rows {
                    values: arena.zeroed(rows * 64).unwrap(),
                    width: outputs,
                    stride: 64,
                };
                input.reshape(rows, 5);
                // SAFETY: the indices are within the buffers, which are this test's own.
                unsafe {
                    (0..rows * inputs)
                        .for_each(|at| *input.row(at / inputs).at(at % inputs) = values[at]);
                    kernels.multiply(
                        &mut pool,
                        &input,
                        &mut arena.zeroed(60).unwrap(),
                        &matrix,
                        Output::Replace(&output),
                    );
                }
                for (row, values) in values.chunks(inputs).take(rows).enumerate() {
                    let expected = weights
                        .chunks(inputs)
                        .map(|weights| weights.iter().zip(values).map(|(a, b)| a * b).sum::<f32>());
                    let is_same = |(found, expected): (&f32, f32)| {
                        *found == expected || (found.is_nan() && expected.is_nan())
                    };
                    assert!(
                        output.row(row).iter().zip(expected).all(is_same),
                        "{}, row {row} of {rows}",
                        kernels.name()
                    );
                }
            }
        }
    }
}
