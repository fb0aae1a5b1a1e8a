//! Matrices on the card, and their products. `kernels/int8.cuh` gives the layout of 8-bit ones.

use anyhow::Result;
use candle_core::{DType, Tensor};
use half::bf16;

use super::buffers::{FIXED_ROWS, Gpu, Matrix, Operand, Rows, upload_new};
use super::driver::{Address, ColumnMajor, Driver, Gemm, Launch};
use crate::device::{Select, Write, with_values};
use crate::precision::{GROUP, groups, quantise};

/// These three are fixed in the kernels.
const TILE_OUTPUTS: usize = 16;
const BLOCK_ROWS: usize = 32;
const THREADS: usize = 256;
/// With more rows a product is bound by arithmetic, so it is worth widening the weights for cuBLAS.
const MOST_NARROW_ROWS: usize = 96;
/// Outputs that are widened at once.
pub const WIDENED_OUTPUTS: usize = 8192;

impl<D: Driver> Gpu<D> {
    pub fn upload_exact(&mut self, parts: &[Tensor]) -> Result<Matrix> {
        let inputs = parts[0].dim(1)?;
        let len: usize = parts.iter().map(Tensor::elem_count).sum();
        let address = self.driver.allocate(len * size_of::<bf16>())?;
        let mut next = address;
        for part in parts {
            with_values(&[part.to_dtype(DType::BF16)?], |values: &[&[bf16]]| {
                self.driver.upload(next, bytemuck::cast_slice(values[0]))
            })?;
            next = next.skip::<bf16>(part.elem_count());
        }
        Ok(Matrix {
            address,
            scales: None,
            outputs: len / inputs,
            inputs,
        })
    }

    pub fn upload_bytes(&mut self, parts: &[Tensor]) -> Result<Matrix> {
        let inputs = parts[0].dim(1)?;
        let parts = parts
            .iter()
            .map(|part| part.to_dtype(DType::BF16))
            .collect::<Result<Vec<_>, _>>()?;
        with_values(&parts, |parts: &[&[bf16]]| {
            let rows: Vec<_> = parts
                .iter()
                .flat_map(|part| part.chunks_exact(inputs))
                .collect();
            let (bands, across) = (rows.len().div_ceil(TILE_OUTPUTS), inputs.div_ceil(GROUP));
            let (mut tiles, mut scales) = (
                vec![[0; TILE_OUTPUTS * GROUP]; bands * across],
                vec![[bf16::ZERO; TILE_OUTPUTS]; bands * across],
            );
            let share = bands.div_ceil(std::thread::available_parallelism()?.get());
            std::thread::scope(|scope| {
                let shares = rows
                    .chunks(share * TILE_OUTPUTS)
                    .zip(tiles.chunks_mut(share * across))
                    .zip(scales.chunks_mut(share * across));
                for ((rows, tiles), scales) in shares {
                    scope.spawn(|| round(rows, tiles, scales));
                }
            });
            Ok(Matrix {
                address: upload_new(&mut self.driver, tiles.as_flattened())?,
                scales: Some(upload_new(&mut self.driver, scales.as_flattened())?),
                outputs: rows.len(),
                inputs,
            })
        })
    }

    pub fn multiply(
        &mut self,
        input: &Operand,
        matrix: &Matrix,
        write: Write,
        output: Rows,
    ) -> Result<()> {
        let per_row = 2 * matrix.inputs * matrix.outputs;
        match self.selected {
            Select::All => self.flops.per_row += per_row,
            Select::Sampled => self.flops.per_sample += per_row,
        }
        let Some(scales) = matrix.scales.filter(|_| input.rows > 0) else {
            return self.gemm(input, (matrix.address, matrix.outputs), write, output);
        };
        if self.deterministic || input.rows <= MOST_NARROW_ROWS {
            let grid = [
                matrix.outputs.div_ceil(TILE_OUTPUTS),
                input.rows.div_ceil(BLOCK_ROWS),
                1,
            ];
            let arguments = [
                matrix.address.into(),
                scales.into(),
                input.address.into(),
                matrix.inputs.into(),
                input.rows.into(),
                usize::from(write == Write::Add).into(),
                output.address.into(),
                output.stride.into(),
            ];
            return self.driver.launch(
                Launch {
                    kernel: c"multiply_bytes",
                    grid,
                    threads: THREADS,
                },
                &arguments,
            );
        }
        let across = matrix.inputs.div_ceil(GROUP);
        for first in (0..matrix.outputs).step_by(WIDENED_OUTPUTS) {
            let outputs = WIDENED_OUTPUTS.min(matrix.outputs - first);
            let grid = [
                outputs.div_ceil(TILE_OUTPUTS),
                (32 * across).div_ceil(THREADS),
                1,
            ];
            let (tiles, scales) = (
                matrix.address.skip::<i8>(first * across * GROUP),
                scales.skip::<bf16>(first * across),
            );
            let arguments = [
                tiles.into(),
                scales.into(),
                matrix.inputs.into(),
                self.widened.into(),
            ];
            self.driver.launch(
                Launch {
                    kernel: c"widen_bytes",
                    grid,
                    threads: THREADS,
                },
                &arguments,
            )?;
            self.gemm(
                input,
                (self.widened, outputs),
                write,
                Rows {
                    address: output.address.skip::<f32>(first),
                    ..output
                },
            )?;
        }
        Ok(())
    }

    fn gemm(
        &mut self,
        input: &Operand,
        (weights, outputs): (Address, usize),
        write: Write,
        output: Rows,
    ) -> Result<()> {
        let at_once = if self.deterministic {
            FIXED_ROWS
        } else {
            input.rows.max(1)
        };
        self.flops.filler +=
            2 * input.width * outputs * (input.rows.next_multiple_of(at_once) - input.rows);
        // To cuBLAS a row-major matrix is its own transpose, so each of our rows is one of its columns.
        for first in (0..input.rows).step_by(at_once) {
            self.driver.gemm(Gemm {
                m: outputs,
                n: at_once,
                k: input.width,
                a: ColumnMajor {
                    address: weights,
                    leading: input.width,
                },
                b: ColumnMajor {
                    address: input.address.skip::<bf16>(first * input.width),
                    leading: input.width,
                },
                beta: if write == Write::Add { 1.0 } else { 0.0 },
                c: ColumnMajor {
                    address: output.address.skip::<f32>(first * output.stride),
                    leading: output.stride,
                },
            })?;
        }
        Ok(())
    }
}

fn round(
    rows: &[&[bf16]],
    tiles: &mut [[i8; TILE_OUTPUTS * GROUP]],
    scales: &mut [[bf16; TILE_OUTPUTS]],
) {
    for (output, row) in rows.iter().enumerate() {
        let (first, g, side) = (
            output / TILE_OUTPUTS * row.len().div_ceil(GROUP),
            output % 8,
            output % TILE_OUTPUTS / 8,
        );
        for (tile, group) in (first..).zip(groups(row)) {
            let (scale, whole) = quantise(&group, |scale| bf16::from_f32(scale).to_f32());
            scales[tile][2 * g + side] = bf16::from_f32(scale);
            for (t, eight) in whole.chunks_exact(8).enumerate() {
                tiles[tile][16 * (4 * g + t) + 8 * side..][..8].copy_from_slice(eight);
            }
        }
    }
}
