//! The tuned CUDA device. Dense weights, the KV cache and what passes between kernels are bf16; the residual
//! stream and the logits are f32. Dense products go through cuBLAS, and the rest is brim's own (`kernels/`).
//!
//! Kernels index memory unchecked. Every launch rests on the same three facts: its step was validated,
//! its buffers were sized for the step capacity at load, and they live as long as the device.

#![allow(unsafe_code)]

mod attention;
mod batch;
#[cfg(test)]
mod block_tests;
mod blocks;
mod buffers;
mod card;
mod cublas;
mod cuda;
mod experts;
mod graphs;
mod heads;
mod matrix;
mod operations;
mod pooling;
mod probe;
mod product;
mod recurrence;
#[cfg(test)]
mod tests;
mod tiling;

use anyhow::Result;
use brim_step::{ModelShape, Precision};

use crate::device::{Free, Platform, Setup};
use crate::weights::Scheme;
use buffers::Gpu;
pub use card::find_card;
#[cfg(feature = "candle-cuda")]
pub use card::{Card, check_driver};
use cuda::Cuda;

pub struct CudaPlatform {
    ordinal: usize,
    /// Kept open, so that the card's context is made once and its memory is already counted.
    first: Cuda,
}

impl CudaPlatform {
    pub fn new(ordinal: usize) -> Result<Self> {
        let first = Cuda::open(ordinal)?;
        Ok(Self { ordinal, first })
    }
}

impl Platform for CudaPlatform {
    type Device = Gpu;

    fn open(&self, setup: &Setup) -> Result<Gpu> {
        Gpu::new(Cuda::open(self.ordinal)?, setup)
    }

    /// Set by bf16's eight bits, in each product's input and output and in the KV cache.
    fn tolerance(&self) -> f32 {
        3e-2
    }

    fn free_memory(&self, _shape: &ModelShape) -> Free {
        Free::Gpu(self.first.card.free_bytes)
    }

    fn weight_bytes(&self, precision: Precision, _saved: usize) -> usize {
        match precision {
            Precision::Exact | Precision::Bf16 | Precision::Int16 => 2,
            Precision::Int8 | Precision::Fp8 | Precision::Int4 => 1,
        }
    }

    fn block_bits(&self, scheme: &Scheme) -> f64 {
        blocks::bits_per_weight(scheme)
    }
}
