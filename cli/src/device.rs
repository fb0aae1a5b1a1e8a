//! The choice of device.

use std::path::PathBuf;

use anyhow::Result;
use brim_config::{Config, Device, Kernels, Threads};

#[derive(clap::Args)]
pub struct DeviceFlags {
    /// A TOML file; flags and BRIM_* variables override it
    #[arg(long, env = "BRIM_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// auto, cpu, cuda, cuda:N or metal [default: auto]
    #[arg(long, env = "BRIM_DEVICE")]
    device: Option<Device>,
    /// tuned (brim's own), candle, or auto: the first of those that works here [default: auto]
    #[arg(long, env = "BRIM_KERNELS")]
    kernels: Option<Kernels>,
    /// Kernel threads on a CPU [default: one for each core]
    #[arg(long, env = "BRIM_THREADS")]
    threads: Option<Threads>,
}

impl DeviceFlags {
    /// The config file, with these flags laid over it.
    pub fn config(&self) -> Result<Config> {
        let mut config = Config::read_or_default(self.config.as_deref())?;
        config.engine.device = self.device.or(config.engine.device);
        config.engine.kernels = self.kernels.or(config.engine.kernels);
        config.engine.threads = self.threads.or(config.engine.threads);
        Ok(config)
    }
}
