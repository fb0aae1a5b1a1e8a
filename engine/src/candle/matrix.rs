//! A weight matrix at each precision, and its product with rows of f32.

use brim_step::Precision;
use candle_core::quantized::{GgmlDType, QMatMul, QTensor};
use candle_core::{DType, Device, Module, Result, Tensor};
use rayon::prelude::*;

const LARGEST_FP8: f64 = 448.0;
/// With more rows, candle shares a CPU's product among threads well enough itself.
const MOST_SHARED_ROWS: usize = 32;
/// Up to this many rows are quicker one at a time.
const MOST_VECTORS: usize = 3;
/// With fewer outputs, candle takes a slower kernel.
const LEAST_SLICE: usize = 257;

pub struct Matrix {
    weights: Stored,
    pub outputs: usize,
    pub inputs: usize,
}

/// `[outputs, inputs]`.
enum Stored {
    Exact(Tensor),
    /// Its inputs are padded with zeros to whole blocks.
    Int8(QMatMul),
    /// Rounded through FP8 and widened again, since candle has no FP8 product. It gives FP8's
    /// answers, and saves neither time nor memory.
    Fp8(Tensor),
    /// Rounded through bf16, as its inputs are.
    Bf16(Tensor),
}

impl Matrix {
    /// For int4, the weights come already rounded and widened.
    pub fn new(
        saved: &Tensor,
        precision: Precision,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let (outputs, inputs) = saved.dims2()?;
        let place = |weights: &Tensor| weights.to_dtype(dtype)?.to_device(device);
        let weights = match precision {
            Precision::Exact | Precision::Int4 | Precision::Int16 => Stored::Exact(place(saved)?),
            Precision::Bf16 => Stored::Bf16(place(&saved.to_dtype(DType::BF16)?)?),
            Precision::Int8 => Stored::Int8(QMatMul::from_qtensor(QTensor::quantize_onto(
                &in_whole_blocks(saved)?,
                GgmlDType::Q8_0,
                device,
            )?)?),
            Precision::Fp8 => Stored::Fp8(place(&through_fp8(saved)?)?),
        };
        Ok(Self {
            weights,
            outputs,
            inputs,
        })
    }

    pub fn multiply(&self, input: &Tensor) -> Result<Tensor> {
        let dense = |input: &Tensor, weights: &Tensor| {
            let input = input.to_dtype(weights.dtype())?;
            match input.device().is_cpu() && input.dim(0)? <= MOST_SHARED_ROWS {
                true => in_slices(&input, weights),
                false => input.matmul(&weights.t()?)?.to_dtype(DType::F32),
            }
        };
        match &self.weights {
            Stored::Exact(weights) => dense(input, weights),
            Stored::Int8(weights) => weights.forward(&in_whole_blocks(input)?),
            Stored::Bf16(weights) => dense(&input.to_dtype(DType::BF16)?, weights),
            Stored::Fp8(weights) => dense(&through_fp8(input)?, weights),
        }
    }

    /// The weights of these outputs.
    pub fn look_up(&self, outputs: &Tensor) -> Result<Tensor> {
        match &self.weights {
            Stored::Exact(table) => table.index_select(outputs, 0)?.to_dtype(DType::F32),
            _ => candle_core::bail!("an embedding must be exact"),
        }
    }
}

/// A product of a few rows on a CPU, where candle's own would use one core and repack the weights.
fn in_slices(input: &Tensor, weights: &Tensor) -> Result<Tensor> {
    let count = rayon::current_num_threads().min(weights.dim(0)? / LEAST_SLICE);
    // With the weights on the left, it is the input that is repacked.
    let columns = match input.dim(0)? {
        rows @ ..=MOST_VECTORS => input.chunk(rows, 0)?,
        _ => vec![input.clone()],
    };
    let columns = columns.iter().map(|rows| rows.t()?.contiguous());
    let columns = columns.collect::<Result<Vec<_>>>()?;
    let product = |slice: &Tensor| {
        let products = columns.iter().map(|column| slice.matmul(column)?.t());
        Tensor::cat(&products.collect::<Result<Vec<_>>>()?, 0)
    };
    let slices = weights.chunk(count.max(1), 0)?;
    let products: Result<Vec<_>> = slices.par_iter().map(product).collect();
    Tensor::cat(&products?, 1)?.contiguous()
}

fn in_whole_blocks(rows: &Tensor) -> Result<Tensor> {
    let width = rows.dim(1)?;
    let padded = width.next_multiple_of(GgmlDType::Q8_0.block_size());
    rows.pad_with_zeros(1, 0, padded - width)
}

/// Rounds each row from bf16 to E4M3, scaled so that its largest number just fits.
fn through_fp8(rows: &Tensor) -> Result<Tensor> {
    let rows = rows.to_dtype(DType::BF16)?.to_dtype(DType::F32)?;
    let scales = (rows.abs()?.max_keepdim(1)?.maximum(1e-30)? / LARGEST_FP8)?;
    let rounded = (rows.broadcast_mul(&scales.recip()?)?).to_dtype(DType::F8E4M3)?;
    rounded.to_dtype(DType::F32)?.broadcast_mul(&scales)
}

#[test]
fn bf16_rounds_weights_and_inputs_but_not_their_sum() {
    // bf16 has nothing between 1 and 1 + 1/128.
    let row = Tensor::new(&[[1.001_f32, 1.0 / 32.0]], &Device::Cpu).unwrap();
    let matrix = Matrix::new(&row, Precision::Bf16, DType::F32, &Device::Cpu).unwrap();
    let product = matrix.multiply(&row).unwrap().to_vec2::<f32>().unwrap();
    assert_eq!(product, [[1.0 + 1.0 / 1024.0]]);
}
