//! The device that is written in candle's own operations. It defines what the engine computes: the
//! tuned kernels are held to it, and it serves wherever they can't.
//!
//! Activations are f32 on every back end. Products take the back end's own type.

mod attention;
mod batch;
mod experts;
mod matrix;
mod operations;
mod probe;
mod recurrence;

use std::sync::Arc;

use anyhow::Result;
use brim_step::{DeviceKind, ModelShape, Precision};
use candle_core::{DType, Device};
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::device::{Free, Platform, Setup};
use crate::weights::Scheme;
use operations::Candle;

ctor::declarative::ctor! {
    /// Unless this variable is set, candle reads `/proc/cpuinfo` before every product on a CPU.
    #[ctor(unsafe)]
    #[allow(unsafe_code)]
    fn count_cores_once() {
        const VARIABLE: &str = "RAYON_NUM_THREADS";
        if let (None, Ok(cores)) = (std::env::var_os(VARIABLE), std::thread::available_parallelism()) {
            // SAFETY: this runs before `main`, while the process has one thread.
            unsafe { std::env::set_var(VARIABLE, cores.to_string()) };
        }
    }
}

/// One of candle's devices.
#[derive(Clone)]
pub struct CandlePlatform {
    device: Device,
    /// Of a product's operands.
    dtype: DType,
    name: String,
    kind: DeviceKind,
    /// For a device with memory of its own.
    free_bytes: Option<usize>,
    /// candle's CPU operations run in the pool that calls them, and so does sampling.
    pool: Arc<ThreadPool>,
}

impl CandlePlatform {
    pub fn cpu(threads: usize) -> Result<Self> {
        let pool = ThreadPoolBuilder::new().num_threads(threads);
        Ok(Self {
            device: Device::Cpu,
            // candle has no bf16 product on a CPU.
            dtype: DType::F32,
            name: format!("CPU (candle, {threads} threads)"),
            kind: DeviceKind::Cpu { threads },
            free_bytes: None,
            pool: pool.thread_name(|_| "brim-candle".into()).build()?.into(),
        })
    }

    #[cfg(feature = "candle-cuda")]
    pub fn cuda(ordinal: usize, threads: usize) -> Result<Self> {
        crate::gpu::check_driver()?;
        let device = Device::new_cuda_with_stream(ordinal)?;
        let card = crate::gpu::Card::of(device.as_cuda_device()?.cuda_stream().context())?;
        Ok(Self {
            device,
            dtype: match card.capability {
                ..80 => DType::F16,
                _ => DType::BF16,
            },
            name: card.name,
            kind: DeviceKind::Gpu { uuid: card.uuid },
            free_bytes: Some(card.free_bytes),
            ..Self::cpu(threads)?
        })
    }

    #[cfg(feature = "metal")]
    pub fn metal(threads: usize) -> Result<Self> {
        Ok(Self {
            device: Device::new_metal(0)?,
            dtype: DType::BF16,
            name: "Apple GPU (Metal)".into(),
            kind: DeviceKind::Gpu {
                uuid: String::new(),
            },
            ..Self::cpu(threads)?
        })
    }
}

impl Platform for CandlePlatform {
    type Device = Candle;

    fn open(&self, setup: &Setup) -> Result<Candle> {
        Candle::new(self.clone(), setup)
    }

    /// Set by the f16 KV cache, or by a 16-bit product's inputs and outputs.
    fn tolerance(&self) -> f32 {
        match self.dtype {
            DType::F32 => 2e-3,
            _ => 4e-2,
        }
    }

    fn free_memory(&self, shape: &ModelShape) -> Free {
        match self.free_bytes {
            Some(free) => Free::Gpu(free.saturating_sub(attention::most_bytes(shape))),
            None => Free::on_host(),
        }
    }

    fn weight_bytes(&self, precision: Precision, _saved: usize) -> usize {
        match precision {
            Precision::Int8 => 1,
            _ => self.dtype.size_in_bytes(),
        }
    }

    fn has_f32_cache(&self) -> bool {
        self.dtype == DType::F32
    }

    /// Blocks are widened at load.
    fn block_bits(&self, _scheme: &Scheme) -> f64 {
        8.0 * self.dtype.size_in_bytes() as f64
    }
}
