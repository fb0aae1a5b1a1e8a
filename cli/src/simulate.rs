//! `brim simulate`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use brim_config::devices::simulated;
use brim_config::{self as config, Amount, Card, Config, Sequences, StepTokens, settings};
use brim_planner::Device;

use crate::measure::RunFlags;
use crate::model;
use crate::workload::WorkloadFlags;

const EXAMPLES: &str = "Example:
  brim simulate --profile cpu.json --workload configs/workloads/chat.toml --sweep
  brim simulate --gpu H100 --model configs/shapes/llama-3.1-8b --trace azure.csv
  brim simulate --profile cpu.json --policy fixed --max-sequences 8,16,32 --max-step-tokens 32,128 --sweep";

/// Runs a workload through the real batcher on a virtual clock, with no model and no device.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Simulate {
    /// What GET /profile gave on a server that has had some traffic
    #[arg(long, value_name = "FILE", required_unless_present = "gpu", conflicts_with_all = ["gpu", "model"])]
    profile: Option<PathBuf>,
    /// A roofline model of L4, L40S, A100, H100-PCIe, H100, H200 or B200
    #[arg(long, value_name = "NAME", requires = "model")]
    gpu: Option<Card>,
    /// A Hugging Face name, a folder or a .gguf file; no weights are read
    #[arg(long, value_name = "NAME_OR_FOLDER")]
    model: Option<String>,
    /// The device's price [default: the config's, the profile's, or an example]
    #[arg(long, value_name = "USD")]
    usd_per_hour: Option<Amount>,
    /// A TOML file, for its precision, KV pool, batching, targets, cost and tenants' weights
    #[arg(long, env = "BRIM_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The policies to try [default: serial,fixed,adaptive]
    #[arg(long, value_delimiter = ',')]
    policy: Vec<config::Policy>,
    /// Values to try, each with every --max-step-tokens
    #[arg(long, value_delimiter = ',', value_name = "COUNTS")]
    max_sequences: Vec<Sequences>,
    /// Values to try
    #[arg(long, value_delimiter = ',', value_name = "COUNTS")]
    max_step_tokens: Vec<StepTokens>,
    #[command(flatten)]
    workload: WorkloadFlags,
    #[command(flatten)]
    run: RunFlags,
}

impl Simulate {
    pub async fn run(self) -> Result<ExitCode> {
        let config = Config::read_or_default(self.config.as_deref())?;
        let workload = self
            .workload
            .workload(self.run.sweep, Some(settings::targets(&config)))?;
        self.run.check()?;
        let device = match (self.gpu, &self.model) {
            (Some(Card(card)), Some(model)) => {
                let shape = model::shape(model).await?;
                Device::loaded(&card.into(), model, shape, simulated::loading(&config))?
            }
            _ => Device::read(&self.profile.unwrap_or_default())?,
        };
        let simulator = simulated::simulator(&config, device, self.usd_per_hour, &workload)?;
        let (sequences, step_tokens) = (&self.max_sequences, &self.max_step_tokens);
        let targets = simulated::targets(&simulator, &self.policy, sequences, step_tokens)?;
        let mut measurement = self.run.begin("Simulated runs", workload)?;
        let device = &simulator.device;
        measurement.report.device = Some(format!(
            "{}, simulated from a {}",
            device.handshake.device.name,
            device.basis()
        ));
        measurement.add(&targets).await?;
        measurement.finish()
    }
}
