//! Products with a matrix on the card, however it is stored.

use anyhow::{Result, ensure};
use brim_step::Precision;
use half::bf16;

use super::blocks::{BAND_OUTPUTS, Codes, Layout, TILE_INPUTS};
use super::buffers::{ALIGNED, FIXED_ROWS, Gpu, Operand, Rows};
use super::cublas::{Format, Gemm};
use super::cuda::{Address, Argument, Cuda, Launch};
use super::matrix::{Matrix, Storage};
use crate::device::{Select, Setup, Write};

/// These three are fixed in the kernels, which come in two sizes of block.
pub const BLOCK_ROWS: [usize; 2] = [8, 32];
const BLOCK_BANDS: [usize; 2] = [1, 2];
const THREADS: usize = 256;
/// With more rows a quantised product is bound by arithmetic, so it is worth widening the weights for cuBLAS.
const MOST_NARROW_ROWS: usize = 96;
/// Outputs that are widened at once.
const WIDENED_OUTPUTS: usize = 8192;

/// Room for a product's operands on their way to cuBLAS. What a model doesn't use is null.
#[derive(Default)]
pub struct Staging {
    /// Part of a matrix of blocks, in bf16.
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
        if setup.precision == Precision::Fp8 {
            staging.narrowed = cuda.allocate(rows * setup.model.widest_input())?;
            staging.row_scales = cuda.allocate(rows * size_of::<f32>())?;
            staging.unscaled = cuda.allocate(rows * shape.hidden * size_of::<f32>())?;
        }
        Ok(staging)
    }

    /// Called as each matrix of blocks is loaded, since a step may not allocate.
    pub fn allow_widening(&mut self, cuda: &mut Cuda, setup: &Setup) -> Result<()> {
        if self.widened == Address::default() {
            let weights = WIDENED_OUTPUTS * setup.model.widest_input();
            self.widened = cuda.allocate(weights * size_of::<bf16>())?;
        }
        Ok(())
    }
}

/// How a kernel writes its product. The numbers have twins in `kernels/output.cuh`.
pub fn mode(write: Write, format: Format) -> Argument {
    Argument::Int(match (format, write) {
        (Format::F32, Write::Replace) => 0,
        (Format::F32, Write::Add) => 1,
        (Format::Bf16, _) => 2,
    })
}

/// Runs brim's own product, with `count` blocks of this size down the rows. For experts, `routing` is
/// the groups, and the slots if the input has a row for each of the step's rows and not for each slot.
///
/// # Safety
/// `gemm` must lie inside its allocations, with bands of that layout for `a`.
pub unsafe fn launch_product(
    cuda: &mut Cuda,
    gemm: Gemm,
    layout: Layout,
    (size, count): (usize, usize),
    routing: [Address; 2],
    mode: Argument,
) -> Result<()> {
    let kernel = match layout.codes() {
        Codes::Bytes => ["multiply_bytes_8", "multiply_bytes_32"],
        Codes::Halves => ["multiply_halves_8", "multiply_halves_32"],
        Codes::Nibbles => ["multiply_nibbles_8", "multiply_nibbles_32"],
        Codes::Table => ["multiply_table_8", "multiply_table_32"],
    }[size];
    let bands = gemm.m / BAND_OUTPUTS;
    let arguments = [
        gemm.a.into(),
        layout.form(),
        gemm.k.into(),
        bands.into(),
        gemm.b.into(),
        gemm.n.into(),
        routing[0].into(),
        routing[1].into(),
        mode,
        gemm.c.into(),
        gemm.c_stride.into(),
    ];
    let grid = [bands.div_ceil(BLOCK_BANDS[size]), count];
    // SAFETY: passed on to the caller.
    unsafe { cuda.launch(Launch::new(kernel, grid, THREADS), &arguments) }
}

impl Gpu {
    /// # Safety
    /// The input, the output and the scales must hold so many rows of that width.
    pub unsafe fn quantise_rows(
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
            input.width == matrix.inputs
                && matrix.outputs <= output.width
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
        let (mode, mut next) = (mode(write, output.format), output.address);
        for part in &matrix.parts {
            // To cuBLAS a row-major matrix is its own transpose, so each of our rows is one of its columns.
            let whole = Gemm {
                m: part.outputs.next_multiple_of(ALIGNED),
                n: input.rows,
                k: input.width,
                a: part.address,
                b: input.address,
                c: next,
                c_stride: output.stride,
                c_format: output.format,
                adds: write == Write::Add,
            };
            next = next.skip::<u8>(whole.m * output.format.bytes());
            let per_row = 2 * matrix.inputs * part.outputs;
            // SAFETY: the widths were checked above, and rows are allocated in whole `FIXED_ROWS`. Only
            // the last part is padded, as far as the output's stride. An FP8 part is the only one.
            unsafe {
                match part.storage {
                    Storage::Bf16 => (self.pieces::<bf16>(whole, per_row))
                        .try_for_each(|(_, piece)| self.blas.gemm(&self.cuda, piece))?,
                    Storage::Blocks(layout) => self.multiply_blocks(whole, layout, mode)?,
                    Storage::Fp8 { scales } => self.multiply_fp8(whole, scales, per_row, mode)?,
                }
            }
        }
        Ok(())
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
    /// `whole` must lie inside its allocations, with bands of that layout for `a`.
    unsafe fn multiply_blocks(
        &mut self,
        whole: Gemm,
        layout: Layout,
        mode: Argument,
    ) -> Result<()> {
        if self.setup.deterministic || whole.n <= MOST_NARROW_ROWS {
            let size = usize::from(whole.n > BLOCK_ROWS[0]);
            let blocks = (size, whole.n.div_ceil(BLOCK_ROWS[size]));
            // SAFETY: passed on to the caller.
            return unsafe {
                launch_product(
                    &mut self.cuda,
                    whole,
                    layout,
                    blocks,
                    Default::default(),
                    mode,
                )
            };
        }
        let across = whole.k.div_ceil(TILE_INPUTS);
        for first in (0..whole.m).step_by(WIDENED_OUTPUTS) {
            let part = Gemm {
                m: WIDENED_OUTPUTS.min(whole.m - first),
                a: self.staging.widened,
                c: whole.c.skip::<u8>(first * whole.c_format.bytes()),
                ..whole
            };
            let grid = [part.m / BAND_OUTPUTS, (32 * across).div_ceil(THREADS)];
            let arguments = [
                whole.a.skip::<u8>(layout.bytes(first)).into(),
                layout.form(),
                whole.k.into(),
                part.a.into(),
            ];
            // SAFETY: passed on to the caller. `widened` holds that many outputs of the widest input.
            unsafe {
                (self.cuda).launch(Launch::new("widen_blocks", grid, THREADS), &arguments)?;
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
            let grid = [piece.n, piece.m.div_ceil(THREADS)];
            let arguments = [
                unscaled.c.into(),
                row_scales.into(),
                scales.into(),
                piece.m.into(),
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
