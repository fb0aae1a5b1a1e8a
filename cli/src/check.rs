//! `brim check`.

use std::io::Write;

use anyhow::{Result, ensure};
use brim_config::settings;

use crate::device::DeviceFlags;

/// Measures the device's ceilings, holds its kernels to the reference, and lists its counters.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  brim check --device cuda:1")]
pub struct Check {
    #[command(flatten)]
    device: DeviceFlags,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

impl Check {
    pub fn run(self) -> Result<()> {
        let config = self.device.config()?;
        let findings =
            brim_engine::check(settings::target(&config), config.engine.dcgm_url.as_deref())?;
        let report = if self.json {
            format!("{:#}", findings.json())
        } else {
            findings.table()
        };
        writeln!(std::io::stdout(), "{report}")?;
        ensure!(
            findings.kernels.iter().all(|check| check.passed()),
            "a kernel does not match the reference"
        );
        Ok(())
    }
}
