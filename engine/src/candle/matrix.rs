//! A weight matrix at each precision, and its product with rows of f32.

use brim_step::Precision;
use candle_core::quantized::{GgmlDType, QMatMul, QTensor};
use candle_core::{DType, Device, Module, Result, Tensor};

const LARGEST_FP8: f64 = 448.0;

pub struct Matrix {
    weights: Weights,
    pub outputs: usize,
    pub inputs: usize,
}

/// `[outputs, inputs]`.
enum Weights {
    Exact(Tensor),
    /// Its inputs are padded with zeros to whole blocks.
    Int8(QMatMul),
    /// Rounded through FP8 and widened again, since candle has no FP8 product. It gives FP8's
    /// answers, and saves neither time nor memory.
    Fp8(Tensor),
}

impl Matrix {
    pub fn new(
        saved: &Tensor,
        precision: Precision,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let (outputs, inputs) = saved.dims2()?;
        let place = |weights: &Tensor| weights.to_dtype(dtype)?.to_device(device);
        let weights = match precision {
            Precision::Exact => Weights::Exact(place(saved)?),
            Precision::Int8 => Weights::Int8(QMatMul::from_qtensor(QTensor::quantize_onto(
                &in_whole_blocks(saved)?,
                GgmlDType::Q8_0,
                device,
            )?)?),
            Precision::Fp8 => Weights::Fp8(place(&through_fp8(saved)?)?),
        };
        Ok(Self {
            weights,
            outputs,
            inputs,
        })
    }

    pub fn multiply(&self, input: &Tensor) -> Result<Tensor> {
        let dense = |input: &Tensor, weights: &Tensor| {
            (input.to_dtype(weights.dtype())?.matmul(&weights.t()?)?).to_dtype(DType::F32)
        };
        match &self.weights {
            Weights::Exact(weights) => dense(input, weights),
            Weights::Int8(weights) => weights.forward(&in_whole_blocks(input)?),
            Weights::Fp8(weights) => dense(&through_fp8(input)?, weights),
        }
    }

    /// The weights of these outputs.
    pub fn look_up(&self, outputs: &Tensor) -> Result<Tensor> {
        match &self.weights {
            Weights::Exact(table) => table.index_select(outputs, 0)?.to_dtype(DType::F32),
            _ => candle_core::bail!("an embedding must be exact"),
        }
    }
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
