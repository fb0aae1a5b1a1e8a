//! The GPU device: bf16 weights and KV, an f32 residual stream, products through cuBLAS and
//! everything else in brim's own kernels (`kernels/`).

mod batch;
mod buffers;
#[cfg(feature = "cuda")]
pub mod cuda;
mod driver;
#[cfg(feature = "emulator")]
pub mod emulator;
mod graphs;
mod operations;
mod probe;
mod product;

use std::ffi::CStr;

use anyhow::Result;

use crate::device::WithDevice;
use buffers::Gpu;
use driver::Driver;

/// The head sizes that attention is compiled for, with their kernels.
const HEAD_SIZES: [(usize, &CStr); 6] = [
    (16, c"attend_16"),
    (32, c"attend_32"),
    (64, c"attend_64"),
    (80, c"attend_80"),
    (96, c"attend_96"),
    (128, c"attend_128"),
];

pub fn with_device<D: Driver, J: WithDevice>(
    open: impl Fn() -> Result<D>,
    deterministic: bool,
    job: J,
) -> Result<J::Output> {
    // Kept open, so that the card's context is made once and its memory is already counted.
    let mut first = open()?;
    let free_bytes = first.card()?.free_bytes;
    job.call(
        |setup| Gpu::new(open()?, setup, deterministic),
        Some(free_bytes),
    )
}
