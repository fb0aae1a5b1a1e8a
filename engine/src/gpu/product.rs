//! Matrices on the card, and their products at each precision. `kernels/int8.cuh` and
//! `kernels/fp8.cuh` give the layouts of 8-bit ones.

use anyhow::{Result, ensure};
use brim_step::Precision;
use candle_core::{DType, Tensor};
use half::bf16;

use super::buffers::{ALIGNED, FIXED_ROWS, Gpu, Operand, Rows, upload_new};
use super::cublas::{Format, Gemm};
use super::cuda::{Address, Argument, Cuda, Launch};
use crate::device::{Select, Setup, Write, with_values};
use crate::precision::{GROUP, groups, quantise};

/// These three are fixed in the kernels.
const TILE_OUTPUTS: usize = 16;
const BLOCK_ROWS: usize = 32;
const THREADS: usize = 256;
/// With more rows an int8 product is bound by arithmetic, so it is worth widening the weights for cuBLAS.
const MOST_NARROW_ROWS: usize = 96;
/// Outputs that are widened at once.
const WIDENED_OUTPUTS: usize = 8192;

/// `[outputs, inputs]`, with zeros after the last output up to a multiple of [`ALIGNED`].
pub struct Matrix {
    pub address: Address,
    pub precision: Precision,
    /// Null if it is exact.
    scales: Address,
    pub outputs: usize,
    pub inputs: usize,
}

/// Room for an 8-bit product's operands on their way to cuBLAS. What a precision doesn't use is null.
#[derive(Default)]
pub struct Staging {
    /// Part of an int8 matrix, in bf16.
    widened: Address,
    /// The input in FP8, and each row's scale.
    narrowed: Address,
    row_scales: Address,
    /// An FP8 product before its scales, where it can't go straight to the output.
    unscaled: Address,
}

impl Staging {
    pub fn new(cuda: &mut Cuda, setup: &Setup) -> Result<Self> {
        let (shape, rows) = (
            &setup.model.shape,
            setup.capacity.step_tokens.next_multiple_of(FIXED_ROWS),
        );
        let mut staging = Self::default();
        match setup.precision {
            Precision::Exact => {}
            Precision::Int8 => {
                staging.widened =
                    cuda.allocate(WIDENED_OUTPUTS * shape.widest_input() * size_of::<bf16>())?;
            }
            Precision::Fp8 => {
                staging.narrowed = cuda.allocate(rows * shape.widest_input())?;
                staging.row_scales = cuda.allocate(rows * size_of::<f32>())?;
                staging.unscaled = cuda.allocate(rows * shape.hidden * size_of::<f32>())?;
            }
        }
        Ok(staging)
    }
}

/// How a kernel writes its product. The numbers have twins in `kernels/output.cuh`.
fn mode(write: Write, format: Format) -> Argument {
    Argument::Int(match (format, write) {
        (Format::F32, Write::Replace) => 0,
        (Format::F32, Write::Add) => 1,
        (Format::Bf16, _) => 2,
    })
}

impl Gpu {
    pub fn upload_matrix(&mut self, parts: &[Tensor], precision: Precision) -> Result<Matrix> {
        let inputs = parts[0].dim(1)?;
        let outputs = parts.iter().map(Tensor::elem_count).sum::<usize>() / inputs;
        let parts = parts.iter().map(|part| part.to_dtype(DType::BF16));
        let parts = parts.collect::<Result<Vec<_>, _>>()?;
        let (address, scales) = with_values(&parts, |parts: &[&[bf16]]| match precision {
            Precision::Exact => Ok((
                self.upload_exact(parts, outputs, inputs)?,
                Address::default(),
            )),
            Precision::Int8 => self.upload_int8(parts, inputs),
            Precision::Fp8 => self.upload_fp8(parts, outputs, inputs),
        })?;
        Ok(Matrix {
            address,
            precision,
            scales,
            outputs,
            inputs,
        })
    }

    fn upload_exact(
        &mut self,
        parts: &[&[bf16]],
        outputs: usize,
        inputs: usize,
    ) -> Result<Address> {
        let address =
            (self.cuda).allocate(outputs.next_multiple_of(ALIGNED) * inputs * size_of::<bf16>())?;
        let mut next = address;
        for part in parts {
            self.cuda.upload(next, bytemuck::cast_slice(part))?;
            next = next.skip::<bf16>(part.len());
        }
        Ok(address)
    }

    fn upload_int8(&mut self, parts: &[&[bf16]], inputs: usize) -> Result<(Address, Address)> {
        use rayon::prelude::*;

        let rows: Vec<_> = parts
            .iter()
            .flat_map(|part| part.chunks_exact(inputs))
            .collect();
        let (bands, across) = (rows.len().div_ceil(TILE_OUTPUTS), inputs.div_ceil(GROUP));
        let mut tiles = vec![[0; TILE_OUTPUTS * GROUP]; bands * across];
        let mut scales = vec![[bf16::ZERO; TILE_OUTPUTS]; bands * across];
        (rows
            .par_chunks(TILE_OUTPUTS)
            .zip(tiles.par_chunks_mut(across)))
        .zip(scales.par_chunks_mut(across))
        .for_each(|((rows, tiles), scales)| round_band(rows, tiles, scales));
        Ok((
            upload_new(&mut self.cuda, tiles.as_flattened())?,
            upload_new(&mut self.cuda, scales.as_flattened())?,
        ))
    }

    /// Rounded on the card, as inputs are.
    fn upload_fp8(
        &mut self,
        parts: &[&[bf16]],
        outputs: usize,
        inputs: usize,
    ) -> Result<(Address, Address)> {
        let (exact, rows) = (
            self.upload_exact(parts, outputs, inputs)?,
            outputs.next_multiple_of(ALIGNED),
        );
        let rounded = (
            self.cuda.allocate(rows * inputs)?,
            self.cuda.allocate(rows * size_of::<f32>())?,
        );
        // SAFETY: all three were just sized for these rows.
        unsafe { self.quantise_rows(exact, [rows, inputs], rounded)? };
        self.cuda.free(exact)?;
        Ok(rounded)
    }

    /// # Safety
    /// The input, the output and the scales must hold so many rows of that width.
    unsafe fn quantise_rows(
        &mut self,
        input: Address,
        [rows, width]: [usize; 2],
        (output, scales): (Address, Address),
    ) -> Result<()> {
        let threads = (width / 8).next_multiple_of(32).min(1024);
        let arguments = [input.into(), width.into(), output.into(), scales.into()];
        // SAFETY: passed on to the caller.
        unsafe { (self.cuda).launch(Launch::new("quantise_rows", [rows, 1], threads), &arguments) }
    }

    pub fn multiply(
        &mut self,
        input: &Operand,
        matrix: &Matrix,
        write: Write,
        output: Rows,
    ) -> Result<()> {
        let shape = &self.setup.model.shape;
        ensure!(
            (input.width, matrix.outputs) == (matrix.inputs, output.width)
                && input.width <= shape.widest_input()
                && (write == Write::Replace
                    || (output.format, output.width) == (Format::F32, shape.hidden)),
            "a product's operands don't fit one another"
        );
        let per_row = 2 * matrix.inputs * matrix.outputs;
        match self.selected {
            Select::All => self.flops.per_row += per_row,
            Select::Sampled => self.flops.per_sample += per_row,
        }
        if input.rows == 0 {
            return Ok(());
        }
        // To cuBLAS a row-major matrix is its own transpose, so each of our rows is one of its columns.
        let whole = Gemm {
            m: output.stride,
            n: input.rows,
            k: input.width,
            a: matrix.address,
            b: input.address,
            c: output.address,
            c_stride: output.stride,
            c_format: output.format,
            adds: write == Write::Add,
        };
        // SAFETY: the widths were checked above, and rows are allocated in whole `FIXED_ROWS`.
        unsafe {
            match matrix.precision {
                Precision::Exact => (self.pieces::<bf16>(whole, per_row))
                    .try_for_each(|(_, piece)| self.blas.gemm(&self.cuda, piece)),
                Precision::Int8 => {
                    self.multiply_int8(whole, matrix.scales, mode(write, output.format))
                }
                Precision::Fp8 => {
                    self.multiply_fp8(whole, matrix.scales, per_row, mode(write, output.format))
                }
            }
        }
    }

    /// The products that cuBLAS is given, each with its first row. `T` is a number of the input.
    fn pieces<T>(
        &mut self,
        whole: Gemm,
        flops_per_row: usize,
    ) -> impl Iterator<Item = (usize, Gemm)> + use<T> {
        let n = if self.setup.deterministic {
            FIXED_ROWS
        } else {
            whole.n
        };
        self.flops.filler += flops_per_row * (whole.n.next_multiple_of(n) - whole.n);
        (0..whole.n).step_by(n).map(move |first| {
            let b = whole.b.skip::<T>(first * whole.k);
            let c = whole
                .c
                .skip::<u8>(first * whole.c_stride * whole.c_format.bytes());
            (first, Gemm { n, b, c, ..whole })
        })
    }

    /// # Safety
    /// `whole` must lie inside its allocations, with an int8 matrix for `a`.
    unsafe fn multiply_int8(&mut self, whole: Gemm, scales: Address, mode: Argument) -> Result<()> {
        if self.setup.deterministic || whole.n <= MOST_NARROW_ROWS {
            let grid = [whole.m / TILE_OUTPUTS, whole.n.div_ceil(BLOCK_ROWS)];
            let arguments = [
                whole.a.into(),
                scales.into(),
                whole.b.into(),
                whole.k.into(),
                whole.n.into(),
                mode,
                whole.c.into(),
                whole.c_stride.into(),
            ];
            // SAFETY: passed on to the caller.
            return unsafe {
                (self.cuda).launch(Launch::new("multiply_bytes", grid, THREADS), &arguments)
            };
        }
        let across = whole.k.div_ceil(GROUP);
        for first in (0..whole.m).step_by(WIDENED_OUTPUTS) {
            let part = Gemm {
                m: WIDENED_OUTPUTS.min(whole.m - first),
                a: self.staging.widened,
                c: whole.c.skip::<u8>(first * whole.c_format.bytes()),
                ..whole
            };
            let grid = [part.m / TILE_OUTPUTS, (32 * across).div_ceil(THREADS)];
            let arguments = [
                whole.a.skip::<i8>(first * across * GROUP).into(),
                scales.skip::<bf16>(first * across).into(),
                whole.k.into(),
                part.a.into(),
            ];
            // SAFETY: passed on to the caller. `widened` holds that many outputs of the widest input.
            unsafe {
                (self.cuda).launch(Launch::new("widen_bytes", grid, THREADS), &arguments)?;
                self.blas.gemm(&self.cuda, part)?;
            }
        }
        Ok(())
    }

    /// # Safety
    /// `whole` must lie inside its allocations, with an FP8 matrix for `a`.
    unsafe fn multiply_fp8(
        &mut self,
        whole: Gemm,
        scales: Address,
        flops_per_row: usize,
        mode: Argument,
    ) -> Result<()> {
        let (narrowed, row_scales) = (self.staging.narrowed, self.staging.row_scales);
        // SAFETY: passed on to the caller. The staging holds a step's rows of the widest input.
        unsafe { self.quantise_rows(whole.b, [whole.n, whole.k], (narrowed, row_scales))? };
        for (first, piece) in self.pieces::<u8>(
            Gemm {
                b: narrowed,
                ..whole
            },
            flops_per_row,
        ) {
            let row_scales = row_scales.skip::<f32>(first);
            // SAFETY: as above.
            if unsafe { (self.blas).scaled_fp8_gemm(&self.cuda, piece, [scales, row_scales])? } {
                continue;
            }
            let unscaled = Gemm {
                c: if piece.adds {
                    self.staging.unscaled
                } else {
                    piece.c
                },
                adds: false,
                ..piece
            };
            let grid = [piece.n, piece.c_stride.div_ceil(THREADS)];
            let arguments = [
                unscaled.c.into(),
                row_scales.into(),
                scales.into(),
                piece.c_stride.into(),
                mode,
                piece.c.into(),
            ];
            // SAFETY: as above. Only the residual stream is added to, and `unscaled` is as large.
            unsafe {
                self.blas.fp8_gemm(&self.cuda, unscaled)?;
                (self.cuda).launch(Launch::new("scale_products", grid, THREADS), &arguments)?;
            }
        }
        Ok(())
    }
}

/// Up to [`TILE_OUTPUTS`] rows, into one tile for each group of inputs.
fn round_band(
    rows: &[&[bf16]],
    tiles: &mut [[i8; TILE_OUTPUTS * GROUP]],
    scales: &mut [[bf16; TILE_OUTPUTS]],
) {
    for (output, row) in rows.iter().enumerate() {
        let (g, side) = (output % 8, output / 8);
        for (tile, group) in groups(row).enumerate() {
            let (scale, whole) = quantise(&group, |scale| bf16::from_f32(scale).to_f32());
            scales[tile][2 * g + side] = bf16::from_f32(scale);
            for (t, eight) in whole.chunks_exact(8).enumerate() {
                tiles[tile][16 * (4 * g + t) + 8 * side..][..8].copy_from_slice(eight);
            }
        }
    }
}
