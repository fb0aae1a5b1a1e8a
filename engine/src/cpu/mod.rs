//! The CPU device: tuned kernels, in the widest vector instructions found at run time.

#![allow(unsafe_code)]

mod activation;
mod attention;
mod batch;
mod experts;
mod integer;
mod kv;
mod linear;
mod matrix;
mod memory;
mod norm;
mod operations;
mod pairs;
mod pool;
mod probe;
mod products;
mod recurrence;
mod rows;
mod sample;
mod simd;
mod starvation;
mod tiles;

use anyhow::{Result, bail};
use brim_step::{ModelShape, Precision};

use crate::device::{Free, Platform, Setup, WithPlatform};
use crate::weights::Scheme;
use operations::Cpu;
pub use products::faster_precision;
use simd::Simd;
#[cfg(target_arch = "x86_64")]
use simd::x86::{Avx2, Avx512};

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum InstructionSet {
    Avx512,
    Avx2,
    Neon,
    Portable,
}

impl InstructionSet {
    /// Those that this CPU has, widest first.
    pub fn available() -> Vec<Self> {
        let mut found = Vec::new();
        #[cfg(target_arch = "x86_64")]
        {
            found.extend(Avx512::detect().map(|_| Self::Avx512));
            found.extend(Avx2::detect().map(|_| Self::Avx2));
        }
        found.extend(cfg!(target_arch = "aarch64").then_some(Self::Neon));
        found.push(Self::Portable);
        found
    }

    pub fn widest() -> Self {
        Self::available()[0]
    }
}

/// Whether most of a model's products are the integer kernels'.
fn is_in_whole_numbers(precision: Precision, shape: &ModelShape) -> bool {
    matches!(precision, Precision::Int8 | Precision::Int4)
        || 2 * shape.layer_bytes() < 3 * shape.layer_weights()
}

/// The vector type, the set that it is of, and how many threads.
struct CpuPlatform<S>(S, InstructionSet, usize);

impl<S: Simd> Platform for CpuPlatform<S> {
    type Device = Cpu<S>;

    fn open(&self, setup: &Setup) -> Result<Cpu<S>> {
        Cpu::new(self.0, self.1, self.2, setup)
    }

    /// Set by the f16 KV cache, where a last-bit difference can round the other way.
    fn tolerance(&self) -> f32 {
        2e-3
    }

    fn free_memory(&self, _shape: &ModelShape) -> Free {
        Free::on_host()
    }

    fn weight_bytes(&self, precision: Precision, saved: usize) -> usize {
        match precision {
            Precision::Int8 | Precision::Int4 => 1,
            Precision::Bf16 => 2,
            Precision::Int16 if products::has_int16(self.1) => 2,
            Precision::Exact | Precision::Fp8 | Precision::Int16 => saved,
        }
    }

    fn has_f32_cache(&self) -> bool {
        true
    }

    fn block_bits(&self, scheme: &Scheme) -> f64 {
        integer::bits_per_weight(scheme)
    }
}

pub fn with_platform<J: WithPlatform>(
    set: InstructionSet,
    threads: usize,
    job: &J,
) -> Result<J::Output> {
    #[cfg(target_arch = "x86_64")]
    match (set, Avx512::detect(), Avx2::detect()) {
        (InstructionSet::Avx512, Some(simd), _) => {
            return job.call(&CpuPlatform(simd, set, threads));
        }
        (InstructionSet::Avx2, _, Some(simd)) => return job.call(&CpuPlatform(simd, set, threads)),
        _ => {}
    }
    match set {
        #[cfg(target_arch = "aarch64")]
        InstructionSet::Neon => job.call(&CpuPlatform(simd::neon::Neon, set, threads)),
        InstructionSet::Portable => job.call(&CpuPlatform(simd::portable::Portable, set, threads)),
        _ => bail!(
            "this CPU lacks {set:?}; it has {:?}",
            InstructionSet::available()
        ),
    }
}
