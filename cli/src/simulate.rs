//! `brim simulate`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use brim_config::{self as config, Amount, Card, Config, Sequences, StepTokens, prices, settings};
use brim_planner::{Device, Simulator};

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
    /// A Hugging Face name or a folder; only its config.json is read
    #[arg(long, value_name = "NAME_OR_FOLDER")]
    model: Option<String>,
    /// The device's price [default: the config's, the profile's, or an example]
    #[arg(long, value_name = "USD")]
    usd_per_hour: Option<Amount>,
    /// A TOML file, for its batching, targets and tenants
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
        let mut device = self.device().await?;
        device.prices = prices::over(&config, device.prices)?;
        if let Some(usd) = self.usd_per_hour {
            device.set_price(usd.into());
        }
        let tenants = brim_config::access::access(&config)?;
        let keys = workload
            .groups()
            .iter()
            .filter_map(|group| group.api_key.clone());
        let tenants = keys
            .filter_map(|key| Some((key.clone(), brim_runtime::tenant(tenants.account_of(&key)?))))
            .collect();
        let mut base = settings::batching(&config, device.is_gpu());
        base.max_queue = base.max_queue.max(workload.clients.unwrap_or(0));
        // The workload's targets are what is judged, so they are the server's too.
        base.targets = workload.groups()[0].targets;

        let simulator = Simulator {
            device,
            settings: base,
            tenants,
        };
        let mut targets = Vec::new();
        for (name, settings) in brim_planner::grid(
            base,
            &each(&self.policy),
            &each(&self.max_sequences),
            &each(&self.max_step_tokens),
        ) {
            settings::check_room(&settings, simulator.device.handshake.capacity)?;
            targets.push(
                Simulator {
                    settings,
                    ..simulator.clone()
                }
                .into_target(&name),
            );
        }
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

    async fn device(&self) -> Result<Device> {
        match (&self.profile, self.gpu, &self.model) {
            (None, Some(Card(card)), Some(model)) => {
                Device::roofline(&card.into(), model, model::shape(model).await?)
            }
            (profile, ..) => Device::read(&profile.clone().unwrap_or_default()),
        }
    }
}

fn each<T: Copy + Into<U>, U>(given: &[T]) -> Vec<U> {
    given.iter().map(|&value| value.into()).collect()
}
