//! The choice of device.

use std::path::PathBuf;

use anyhow::Result;
use brim_engine::{InstructionSet, Target};

use crate::config::{Config, Device, Threads};

#[derive(clap::Args)]
pub struct DeviceFlags {
    /// A TOML file; flags and BRIM_* variables override it
    #[arg(long, env = "BRIM_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// auto, cpu, cuda or cuda:N [default: auto]
    #[arg(long, env = "BRIM_DEVICE")]
    device: Option<Device>,
    /// Kernel threads on a CPU [default: one for each core]
    #[arg(long, env = "BRIM_THREADS")]
    threads: Option<Threads>,
}

impl DeviceFlags {
    /// The config file, with these flags laid over it.
    pub fn config(&self) -> Result<Config> {
        let mut config = Config::read_or_default(self.config.as_deref())?;
        config.engine.device = self.device.or(config.engine.device);
        config.engine.threads = self.threads.or(config.engine.threads);
        Ok(config)
    }
}

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, Into::into)
}

pub fn target(Config { engine, .. }: &Config) -> Target {
    let deterministic = engine.deterministic.unwrap_or(false);
    match engine.device.unwrap_or(Device::Auto) {
        Device::Cuda(ordinal) => Target::Cuda {
            ordinal,
            deterministic,
        },
        Device::Auto if Target::cuda_is_available() => Target::Cuda {
            ordinal: 0,
            deterministic,
        },
        Device::Auto | Device::Cpu => Target::Cpu {
            instruction_set: engine
                .instructions
                .map_or_else(InstructionSet::widest, |set| set.0),
            threads: engine.threads.map_or_else(cores, Into::into),
        },
    }
}
