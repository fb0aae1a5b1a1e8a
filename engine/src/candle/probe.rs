//! Measures a device's two ceilings, as far as candle's own products reach them.

use anyhow::Result;
use brim_step::{Ceilings, Precision};
use candle_core::{DType, Device, Tensor};

use super::matrix::Matrix;
use crate::device::best_rate;

pub fn ceilings(device: &Device, dtype: DType) -> Result<Ceilings> {
    // The tall matrix is well above the last-level cache.
    let (side, copies) = if device.is_cpu() {
        (1024, 64)
    } else {
        (4096, 32)
    };
    // Zeros would draw less power, and let the device run faster than it does on real weights.
    let square = Tensor::rand(-0.5_f32, 0.5, (side, side), &Device::Cpu)?;
    let square = square.to_dtype(dtype)?.to_device(device)?;
    let (tall, row) = (square.repeat((copies, 1))?, square.narrow(0, 0, 1)?);
    let rate = |amount: usize, input: &Tensor, weights: &Tensor| {
        let weights = Matrix::new(weights, Precision::Exact, dtype, device)?;
        best_rate(amount, || {
            weights.multiply(input)?;
            Ok(device.synchronize()?)
        })
    };
    Ok(Ceilings {
        flops_per_second: rate(2 * side.pow(3), &square, &square)?,
        bytes_per_second: rate(tall.elem_count() * dtype.size_in_bytes(), &row, &tall)?,
    })
}
