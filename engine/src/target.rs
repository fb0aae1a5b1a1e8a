//! Which device to run on.

use anyhow::Result;

use crate::cpu::{self, InstructionSet};
use crate::device::WithDevice;
#[cfg(any(feature = "cuda", feature = "emulator"))]
use crate::gpu;

/// A CPU's output never depends on the batch. `deterministic` makes that so on a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Target {
    Cpu {
        instruction_set: InstructionSet,
        threads: usize,
    },
    Cuda {
        ordinal: usize,
        deterministic: bool,
    },
    /// The GPU kernels on the CPU, for tests.
    #[cfg(feature = "emulator")]
    Emulator {
        deterministic: bool,
    },
}

impl Target {
    /// Whether there is a card to run on. If this build has CUDA and can't use it, says why.
    pub fn cuda_is_available() -> bool {
        #[cfg(feature = "cuda")]
        match gpu::cuda::count_cards() {
            Ok(count) if count > 0 => return true,
            Ok(_) => tracing::warn!("using the CPU: CUDA sees no card"),
            Err(error) => tracing::warn!("using the CPU: {error:#}"),
        }
        #[cfg(not(feature = "cuda"))]
        if std::path::Path::new("/dev/nvidiactl").exists() {
            tracing::warn!("using the CPU, though this machine has an NVIDIA driver: {NO_CUDA}");
        }
        false
    }

    pub(crate) fn with_device<J: WithDevice>(self, job: J) -> Result<J::Output> {
        match self {
            Self::Cpu {
                instruction_set,
                threads,
            } => cpu::with_device(instruction_set, threads, job),
            #[cfg(feature = "cuda")]
            Self::Cuda {
                ordinal,
                deterministic,
            } => gpu::with_device(
                || gpu::cuda::Cuda::open(ordinal, deterministic),
                deterministic,
                job,
            ),
            #[cfg(not(feature = "cuda"))]
            Self::Cuda { .. } => anyhow::bail!(NO_CUDA),
            #[cfg(feature = "emulator")]
            Self::Emulator { deterministic } => gpu::with_device(
                || Ok(gpu::emulator::Emulator::default()),
                deterministic,
                job,
            ),
        }
    }
}

#[cfg(not(feature = "cuda"))]
const NO_CUDA: &str = "this build has no CUDA; build brim with --features cuda";
