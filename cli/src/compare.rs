//! `brim compare`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use brim_batcher::Policy;
use brim_config::{self as config, Config, Precision, settings};
use brim_gateway::Stop;
use brim_host::ports::listen;
use brim_loadtest::{Connection, Target, Valuation};
use brim_runtime::Model;
use tokio::sync::oneshot;

use crate::measure::{Measurement, RunFlags};
use crate::model::{self, ModelFlags};
use crate::workload::WorkloadFlags;

const INT8: &str = "adaptive, int8";

/// Runs one workload through the gateway under each batching policy, and prints the gain.
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  brim compare --clients 16 --requests 32 --output-tokens 64 --html report.html"
)]
pub struct Compare {
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    workload: WorkloadFlags,
    #[command(flatten)]
    run: RunFlags,
    /// Also run adaptive batching in eight bits, and measure what that costs in quality
    #[arg(long, conflicts_with = "precision", help_heading = "Precision")]
    int8: bool,
    /// The text to measure that on [default: the Apache licence]
    #[arg(
        long,
        value_name = "FILE",
        requires = "int8",
        help_heading = "Precision"
    )]
    quality_text: Option<PathBuf>,
}

impl Compare {
    pub async fn run(self) -> Result<ExitCode> {
        let mut config = self.model.config()?;
        let text = self
            .quality_text
            .as_deref()
            .map_or(Ok(include_str!("../../LICENSE").into()), config::text)?;
        if self.int8 {
            config.engine.precision = None;
        }
        let workload = self
            .workload
            .workload(self.run.sweep, Some(settings::targets(&config)))?;
        self.run.check()?;
        let mut model = model::load(&config).await?;

        let mut measurement = self.run.begin("Batching policies compared", workload)?;
        let device = &model.engine.handshake().device;
        let (peaks, source) = device.peaks();
        measurement.report.device = Some(format!(
            "{}, whose peak is {:.0} GFLOP/s ({source})",
            device.name,
            peaks.flops_per_second / 1e9
        ));

        // One engine serves every policy, each time with an empty prefix cache.
        for policy in Policy::ALL {
            model = measure(policy.name(), policy, model, &config, &mut measurement).await?;
        }
        if self.int8 && !measurement.session.stopped() {
            let tokens = model.tokenizer.tokens_of(&text);
            drop(model);
            config.engine.precision = Some(Precision(brim_step::Precision::Int8));
            measure(
                INT8,
                Policy::Adaptive,
                model::load(&config).await?,
                &config,
                &mut measurement,
            )
            .await?;
            tracing::info!("measuring quality");
            let (folder, options) = model::find(&config).await?;
            match tokens.and_then(|tokens| brim_engine::quality(&folder, &options, &tokens)) {
                Ok(quality) => measurement.report.set_quality(
                    INT8,
                    quality.mean_kl_divergence,
                    quality.same_top_token,
                ),
                Err(error) => tracing::warn!("can't measure quality: {error:#}"),
            }
        }
        measurement.finish()
    }
}

/// Hands the model back.
async fn measure(
    name: &str,
    policy: Policy,
    model: Model,
    config: &Config,
    measurement: &mut Measurement<'_>,
) -> Result<Model> {
    let mut settings = settings::settings(config, model.engine.handshake())?;
    // The server is private to this command, so it needs no keys.
    (settings.access, settings.tls) = Default::default();
    settings.batching.policy = policy;
    settings.batching.max_queue = settings
        .batching
        .max_queue
        .max(measurement.session.workload.clients.unwrap_or(0));
    let listeners = listen("127.0.0.1:0", "127.0.0.1:0", None)?;
    let connection = Connection::to(&listeners.http.local_addr()?.to_string());
    let (running, stop) = oneshot::channel();
    let server = brim::serve(
        model,
        settings,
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
    served.and_then(|model| measured.map(|()| model))
}
