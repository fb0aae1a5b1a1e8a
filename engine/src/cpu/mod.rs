//! The CPU device: tuned kernels, in the widest vector instructions found at run time.

#![allow(unsafe_code)]

mod attention;
mod batch;
mod kv;
mod linear;
mod matrix;
mod memory;
mod operations;
mod pool;
mod probe;
mod rows;
mod sample;
mod simd;
mod starvation;

use anyhow::{Result, bail};

use crate::device::WithDevice;
use operations::Cpu;
#[cfg(target_arch = "x86_64")]
use simd::x86::{Avx2, Avx512};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

pub fn with_device<J: WithDevice>(
    set: InstructionSet,
    threads: usize,
    job: J,
) -> Result<J::Output> {
    #[cfg(target_arch = "x86_64")]
    match (set, Avx512::detect(), Avx2::detect()) {
        (InstructionSet::Avx512, Some(simd), _) => {
            return job.call(|setup| Cpu::new(simd, threads, setup), None);
        }
        (InstructionSet::Avx2, _, Some(simd)) => {
            return job.call(|setup| Cpu::new(simd, threads, setup), None);
        }
        _ => {}
    }
    match set {
        #[cfg(target_arch = "aarch64")]
        InstructionSet::Neon => job.call(|setup| Cpu::new(simd::neon::Neon, threads, setup), None),
        InstructionSet::Portable => job.call(
            |setup| Cpu::new(simd::portable::Portable, threads, setup),
            None,
        ),
        _ => bail!(
            "this CPU lacks {set:?}; it has {:?}",
            InstructionSet::available()
        ),
    }
}
