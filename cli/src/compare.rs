//! `brim compare`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Result, ensure};
use brim_batcher::Policy;
use brim_config::{self as config, Config, Precision, settings};
use brim_gateway::Stop;
use brim_host::ports::listen;
use brim_loadtest::{Connection, Target, Valuation};
use brim_runtime::Turn;
use brim_server::{Lent, Server};
use tokio::sync::oneshot;

use crate::measure::{Measurement, RunFlags};
use crate::model::{self, ModelFlags};
use crate::workload::WorkloadFlags;

/// Runs one workload through the gateway under each batching policy, and prints the gain.
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  brim compare --clients 16 --requests 32 --output-tokens 64 --html report.html"
)]
pub struct Compare {
    #[command(flatten)]
    model: ModelFlags,
    /// Compare the policies in front of this server, which runs the model
    #[arg(
        long,
        env = "BRIM_UPSTREAM",
        hide_env_values = true,
        value_name = "URL"
    )]
    upstream: Option<String>,
    #[command(flatten)]
    workload: WorkloadFlags,
    #[command(flatten)]
    run: RunFlags,
    /// Also run adaptive batching at these precisions, and measure what each costs in quality
    #[arg(long, value_name = "LIST", value_delimiter = ',', group = "lower")]
    #[arg(conflicts_with = "precision", help_heading = "Precision")]
    precisions: Vec<Precision>,
    /// The same as --precisions int8
    #[arg(
        long,
        group = "lower",
        conflicts_with = "precision",
        help_heading = "Precision"
    )]
    int8: bool,
    /// The text to measure quality on [default: the Apache licence]
    #[arg(
        long,
        value_name = "FILE",
        requires = "lower",
        help_heading = "Precision"
    )]
    quality_text: Option<PathBuf>,
}

impl Compare {
    pub async fn run(self) -> Result<ExitCode> {
        let mut config = self
            .model
            .config(self.upstream.as_deref())?
            .of_first_model()?;
        let text = self
            .quality_text
            .as_deref()
            .map_or(Ok(include_str!("../../LICENSE").into()), config::text)?;
        let mut precisions = self.precisions;
        precisions.extend(self.int8.then_some(Precision(brim_step::Precision::Int8)));
        if !precisions.is_empty() {
            config.engine.precision = None;
        }
        let workload = self
            .workload
            .workload(self.run.sweep, Some(settings::targets(&config)))?;
        self.run.check()?;
        if config.has_upstream() {
            ensure!(
                precisions.is_empty(),
                "--precisions and --int8 are for a model that brim runs itself"
            );
            let mut measurement = self.run.begin("Batching from outside compared", workload)?;
            for (name, policy) in ["serial", "straight through", "adaptive"]
                .into_iter()
                .zip(Policy::ALL)
            {
                measure(name, policy, None, &config, &mut measurement).await?;
            }
            measurement.report.compare_on_target();
            return measurement.finish();
        }
        let model = model::load(&config, Turn::default()).await?;

        let mut measurement = self.run.begin("Batching policies compared", workload)?;
        let device = &model.engine.handshake().device;
        let (peaks, source) = device.peaks();
        measurement.report.device = Some(format!(
            "{}, whose peak is {:.0} GFLOP/s ({source})",
            device.name,
            peaks.flops_per_second / 1e9
        ));

        // One engine serves every policy, each time with an empty prefix cache.
        let model = Lent::new(model);
        for policy in Policy::ALL {
            measure(
                policy.name(),
                policy,
                Some(model.clone()),
                &config,
                &mut measurement,
            )
            .await?;
        }
        if precisions.is_empty() || measurement.session.stopped() {
            return measurement.finish();
        }
        let tokenizer = model.take()?.tokenizer;
        for precision in precisions {
            if measurement.session.stopped() {
                break;
            }
            let name = format!("adaptive, {}", precision.0.name());
            config.engine.precision = Some(precision);
            measure(&name, Policy::Adaptive, None, &config, &mut measurement).await?;
            tracing::info!("measuring quality");
            let (path, options) = model::find(&config).await?;
            let tokens = tokenizer.tokens_of(&text);
            match tokens.and_then(|tokens| brim_engine::quality(&path, &options, &tokens)) {
                Ok(quality) => measurement.report.set_quality(
                    &name,
                    quality.mean_kl_divergence,
                    quality.same_top_token,
                ),
                Err(error) => tracing::warn!("can't measure quality: {error:#}"),
            }
        }
        measurement.finish()
    }
}

async fn measure(
    name: &str,
    policy: Policy,
    model: Option<Lent>,
    config: &Config,
    measurement: &mut Measurement<'_>,
) -> Result<()> {
    let config = config.for_comparing(policy, measurement.session.workload.clients.unwrap_or(0));
    let settings = model::server_settings(&config, model.map(|model| Arc::new(model) as _))?;
    let server = Server::start(settings, None).await?;
    let listeners = listen("127.0.0.1:0", "127.0.0.1:0", None)?;
    let connection = Connection::to(&listeners.http.local_addr()?.to_string());
    let (running, stop) = oneshot::channel();
    let server = server.serve(
        listeners,
        futures::stream::empty(),
        futures::stream::once(async { stop.await.unwrap_or(Stop::Now) }),
    );
    let load = async {
        let _running = running;
        let target = Target::connect(name, &connection, Valuation::default()).await?;
        measurement.add(&[target]).await
    };
    let (served, measured) = tokio::join!(server, load);
    served.and(measured)
}
