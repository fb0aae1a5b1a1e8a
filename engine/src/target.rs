//! Which device and kernels to run on, and what to fall back to.

use std::fmt;

use anyhow::{Result, bail};
use brim_step::{DeviceInfo, DeviceKind, Execution, Kernels};
use serde::{Deserialize, Serialize};

use crate::candle::CandlePlatform;
use crate::cpu::{self, InstructionSet};
use crate::device::{Unusable, WithPlatform};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DeviceId {
    Cpu,
    Cuda(usize),
    Metal,
}

impl fmt::Display for DeviceId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Cpu => formatter.write_str("the CPU"),
            Self::Cuda(ordinal) => write!(formatter, "cuda:{ordinal}"),
            Self::Metal => formatter.write_str("Metal"),
        }
    }
}

impl DeviceId {
    /// Fails, saying why, if this build or this machine lacks it.
    fn find(self) -> Result<()> {
        match self {
            Self::Cpu => Ok(()),
            #[cfg(feature = "cuda")]
            Self::Cuda(ordinal) => crate::gpu::find_card(ordinal),
            #[cfg(not(feature = "cuda"))]
            Self::Cuda(_) => bail!("this build has no CUDA; build brim with --features cuda"),
            Self::Metal if cfg!(feature = "metal") => Ok(()),
            Self::Metal => bail!("this build has no Metal; build brim with --features metal"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Target {
    /// `None` is a GPU if one can be used, and else the CPU.
    pub device: Option<DeviceId>,
    /// `None` is the tuned kernels if they can serve, else candle's on the same device, else the CPU.
    pub kernels: Option<Kernels>,
    pub instruction_set: InstructionSet,
    pub threads: usize,
    /// Makes output independent of the batch. With the tuned kernels on a CPU it always is.
    pub deterministic: bool,
    pub graphs: bool,
}

impl Default for Target {
    fn default() -> Self {
        Self {
            device: None,
            kernels: None,
            instruction_set: InstructionSet::widest(),
            threads: std::thread::available_parallelism().map_or(1, Into::into),
            deterministic: false,
            graphs: true,
        }
    }
}

/// What was chosen, and why.
pub struct Choice {
    kernels: Kernels,
    reason: String,
    is_fallback: bool,
}

impl Choice {
    pub fn record(self, execution: &mut Execution) {
        // What the engine itself gave up comes last.
        let reasons = [self.reason, std::mem::take(&mut execution.reason)];
        execution.reason = reasons.join("; ").trim_end_matches("; ").into();
        execution.kernels = self.kernels;
        execution.is_fallback |= self.is_fallback;
    }
}

impl Target {
    /// The GPU that is asked for, or that this build or machine suggests.
    fn gpu(self) -> Option<DeviceId> {
        match self.device {
            Some(DeviceId::Cpu) => None,
            Some(gpu) => Some(gpu),
            None if cfg!(feature = "metal") => Some(DeviceId::Metal),
            None => (cfg!(feature = "cuda") || std::path::Path::new("/dev/nvidiactl").exists())
                .then_some(DeviceId::Cuda(0)),
        }
    }

    /// Whether a GPU is there, and will be tried first.
    pub fn has_gpu(self) -> bool {
        self.gpu().is_some_and(|gpu| gpu.find().is_ok())
    }

    /// The device that is named, or else the one that will be tried first.
    pub fn first_choice(self) -> DeviceId {
        let found = || self.gpu().filter(|gpu| gpu.find().is_ok());
        self.device.or_else(found).unwrap_or(DeviceId::Cpu)
    }

    /// The device and kernels that this target came to, and no fallback. An engine that replaces
    /// another must be like it: prices and the step-time model are that device's.
    pub fn settled_on(self, found: &DeviceInfo) -> Self {
        Self {
            device: match found.kind {
                DeviceKind::Cpu { .. } => Some(DeviceId::Cpu),
                DeviceKind::Gpu { .. } => self.gpu(),
            },
            kernels: Some(found.execution.kernels),
            ..self
        }
    }

    /// Does `job` with the first device and kernels that it doesn't find [`Unusable`].
    pub(crate) fn with_platform<J: WithPlatform>(self, job: &J) -> Result<(J::Output, Choice)> {
        let (mut devices, mut failures) = (Vec::new(), Vec::new());
        if let Some(gpu) = self.gpu() {
            match gpu.find() {
                Ok(()) => devices.push(gpu),
                Err(error) if self.device.is_some() => return Err(error),
                Err(error) => failures.push(format!("{error:#}")),
            }
        }
        if devices.is_empty() || self.device.is_none() || self.kernels.is_none() {
            devices.push(DeviceId::Cpu);
        }
        for device in devices {
            let wanted = Kernels::ALL
                .into_iter()
                .filter(|&kernels| match self.kernels {
                    Some(asked) => kernels == asked,
                    None => (device, kernels) != (DeviceId::Metal, Kernels::Tuned),
                });
            for kernels in wanted {
                match self.attempt(device, kernels, job) {
                    Ok(output) => return Ok((output, self.choice(kernels, &failures))),
                    Err(error) if error.is::<Unusable>() => failures.push(format!(
                        "the {} kernels can't run on {device} ({error:#})",
                        kernels.name()
                    )),
                    Err(error) if failures.is_empty() => return Err(error),
                    Err(error) => return Err(error.context(failures.join("; "))),
                }
            }
        }
        bail!(failures.join("; "))
    }

    fn choice(self, kernels: Kernels, failures: &[String]) -> Choice {
        Choice {
            kernels,
            reason: match (failures, self.kernels) {
                ([], Some(_)) => "engine.kernels asks for them".into(),
                ([], None) => "they are the fastest that this device has".into(),
                _ => failures.join("; "),
            },
            is_fallback: !failures.is_empty(),
        }
    }

    fn attempt<J: WithPlatform>(
        self,
        device: DeviceId,
        kernels: Kernels,
        job: &J,
    ) -> Result<J::Output> {
        match (device, kernels) {
            (DeviceId::Cpu, Kernels::Tuned) => {
                cpu::with_platform(self.instruction_set, self.threads, job)
            }
            (DeviceId::Cpu, Kernels::Candle) => job.call(&CandlePlatform::cpu(self.threads)?),
            #[cfg(feature = "cuda")]
            (DeviceId::Cuda(ordinal), Kernels::Tuned) => {
                job.call(&crate::gpu::CudaPlatform::new(ordinal).map_err(Unusable::from)?)
            }
            #[cfg(feature = "candle-cuda")]
            (DeviceId::Cuda(ordinal), Kernels::Candle) => {
                job.call(&CandlePlatform::cuda(ordinal, self.threads).map_err(Unusable::from)?)
            }
            #[cfg(not(feature = "candle-cuda"))]
            (DeviceId::Cuda(_), Kernels::Candle) => {
                bail!(Unusable(
                    "that needs a build with --features candle-cuda".into()
                ))
            }
            #[cfg(feature = "metal")]
            (DeviceId::Metal, Kernels::Candle) => {
                job.call(&CandlePlatform::metal(self.threads).map_err(Unusable::from)?)
            }
            _ => bail!(Unusable("brim has none for that device".into())),
        }
    }
}
