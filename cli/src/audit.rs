//! `brim audit`.

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use brim_config::audited::{Audited, Peaks};
use brim_config::{Amount, Card, Config, Milliseconds, Positive, Within, settings};
use brim_engine::Monitor;
use brim_host::signals::stop_signal;
use brim_planner::Watch;
use brim_step::{Ceilings, RatedCard};
use indicatif::{ProgressBar, ProgressStyle};

use crate::model;

const EXAMPLES: &str = "Example:
  brim audit --url localhost:8000 --model meta-llama/Llama-3.1-8B --gpu H100 --usd-per-hour 2.5 --seconds 300";

/// Watches a vLLM, SGLang or llama.cpp server's metrics, and estimates its cost per token and headroom.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Audit {
    /// The server; only its /metrics is read
    #[arg(long)]
    url: String,
    /// Its model: a Hugging Face name, a folder or a .gguf file; no weights are read
    #[arg(long, value_name = "NAME_OR_FOLDER")]
    model: String,
    /// How long to watch; Ctrl-C ends it sooner
    #[arg(long, default_value = "60")]
    seconds: Positive,
    /// Between two readings
    #[arg(long, default_value = "250", value_name = "MS")]
    interval_ms: Milliseconds,
    #[arg(long, env = "BRIM_API_KEY", hide_env_values = true, value_name = "KEY")]
    api_key: Option<String>,
    /// Its device: L4, L40S, A100, H100-PCIe, H100, H200 or B200 [default for a local server: this machine's]
    #[arg(long, value_name = "NAME", group = "device")]
    gpu: Option<Card>,
    /// Or its device as GET /profile gave it, when brim ran the same model there
    #[arg(long, value_name = "FILE", group = "device")]
    profile: Option<PathBuf>,
    /// Or its device's dense arithmetic peak
    #[arg(long, value_name = "TFLOPS", group = "device", requires = "peak_gbps")]
    peak_tflops: Option<Positive>,
    /// With that, its memory bandwidth in GB/s
    #[arg(long, value_name = "GBPS", requires = "peak_tflops")]
    peak_gbps: Option<Positive>,
    /// How many such devices the server has in all [default: one for each data-parallel engine]
    #[arg(long, value_name = "COUNT", conflicts_with = "profile")]
    devices: Option<Within<1, 1024>>,
    /// For one device [default: the config's, or an example]
    #[arg(long, value_name = "USD")]
    usd_per_hour: Option<Amount>,
    /// The TPOT that a full batch must keep to [default: the config's, or 100]
    #[arg(long, value_name = "MS")]
    tpot_ms: Option<Milliseconds>,
    /// A TOML file, for its [cost] and [targets]
    #[arg(long, env = "BRIM_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// A dcgm-exporter on the server's machine, for power and occupancy
    #[arg(long, value_name = "URL")]
    dcgm_url: Option<String>,
    /// Which of that machine's GPUs to read
    #[arg(long, default_value = "0", value_name = "INDEX")]
    gpu_index: u32,
    /// Print JSON instead of tables
    #[arg(long)]
    json: bool,
}

impl Audit {
    pub async fn run(self) -> Result<()> {
        let config = Config::read_or_default(self.config.as_deref())?;
        let mut watch = Watch::new(&self.url, self.api_key.clone())?;
        let is_local = watch.is_on_this_machine();
        let card = is_local.then(|| Monitor::card(self.gpu_index)).flatten();
        // A local address may be a tunnel to a server on another card.
        let card = card.filter(|(name, _)| {
            self.gpu
                .is_none_or(|Card(given)| RatedCard::named(name) == Some(given))
        });
        ensure!(
            self.gpu_index == 0 || card.is_some() || self.dcgm_url.is_some(),
            "NVML has no such card as --gpu-index {} here; give --dcgm-url",
            self.gpu_index
        );
        watch.check().await?;
        let audited = Audited {
            model: (&self.model, model::shape(&self.model).await?),
            peaks: self.peaks(&config, is_local, card.as_ref().map(|(name, _)| &**name))?,
            devices: self.devices.map(Into::into),
            usd_per_hour: self.usd_per_hour,
            config: &config,
        };
        let is_gpu = audited.engine(1)?.is_gpu();
        let monitor = Monitor::beside(
            is_local && !is_gpu,
            card.map(|(_, uuid)| uuid),
            self.dcgm_url.as_deref().map(|url| (url, self.gpu_index)),
        )?;

        let seconds = Duration::from_secs_f64(self.seconds.into());
        let bar = ProgressBar::new(seconds.as_secs()).with_style(ProgressStyle::with_template(
            "watching {wide_bar} {pos}/{len} s",
        )?);
        tracing::info!("watching for {seconds:?}");
        let on_reading = |elapsed: Duration, failure: Option<&anyhow::Error>| {
            failure.inspect(|error| bar.suspend(|| tracing::warn!("{error:#}; trying again")));
            bar.set_position(elapsed.as_secs());
            monitor.read()
        };
        let watched = watch
            .run(
                [seconds, self.interval_ms.into()],
                stop_signal()?,
                on_reading,
            )
            .await;
        bar.finish_and_clear();
        let watched = watched?;
        let engines = watched.engines();
        let device = audited.engine(engines)?;
        let (counted, joules, occupancy) = watched.of_devices(audited.devices(engines));
        let mut settings = settings::batching(&config, is_gpu);
        settings.targets.tpot = self.tpot_ms.map_or(settings.targets.tpot, Into::into);
        let audit = brim_planner::Audit::new(counted, device, &settings, joules, occupancy)?;
        Ok(writeln!(
            std::io::stdout(),
            "{}",
            if self.json {
                format!("{:#}", audit.json())
            } else {
                audit.text()
            }
        )?)
    }

    fn peaks(
        &self,
        config: &Config,
        is_local: bool,
        local_card: Option<&str>,
    ) -> Result<Peaks<'_>> {
        let card = (self.gpu.map(|Card(card)| card)).or(local_card.and_then(RatedCard::named));
        Ok(
            match (&self.profile, self.peak_tflops.zip(self.peak_gbps), card) {
                (Some(path), ..) => Peaks::Profile(path),
                (_, Some((tflops, gbps)), _) => Peaks::Given(Ceilings {
                    flops_per_second: 1e12 * f64::from(tflops),
                    bytes_per_second: 1e9 * f64::from(gbps),
                }),
                (.., Some(card)) => Peaks::Rated(card),
                _ if is_local && local_card.is_none() => Peaks::local(config)?,
                _ => bail!(
                    "name the server's device with --gpu, --profile, or --peak-tflops and --peak-gbps"
                ),
            },
        )
    }
}
