//! `brim compare`.

use std::process::ExitCode;

use anyhow::Result;
use brim_batcher::Policy;
use brim_loadtest::{Connection, Target, Valuation};
use tokio::sync::oneshot;

use crate::measure::RunFlags;
use crate::model::{self, ModelFlags};
use crate::serve::listen;
use crate::settings;
use crate::workload::WorkloadFlags;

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
}

impl Compare {
    pub async fn run(self) -> Result<ExitCode> {
        let config = self.model.config()?;
        let workload = self
            .workload
            .workload(self.run.sweep, Some(settings::targets(&config)))?;
        self.run.check()?;
        let mut model = model::load(&config).await?;
        let clients = workload.clients.unwrap_or(0);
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
            let mut settings = settings::settings(&config, model.engine.handshake())?;
            // The server is private to this command, so it needs no keys.
            settings.tenants.clear();
            settings.batching.policy = policy;
            settings.batching.max_queue = settings.batching.max_queue.max(clients);
            let listeners = listen("127.0.0.1:0", "127.0.0.1:0").await?;
            let connection = Connection::to(&listeners.http.local_addr()?.to_string());
            let (running, stop) = oneshot::channel::<()>();
            let server = brim_gateway::serve(
                model,
                settings,
                listeners,
                futures::stream::empty(),
                async { drop(stop.await) },
            );
            let load = async {
                let _running = running;
                let target =
                    Target::connect(policy.name(), &connection, Valuation::default()).await?;
                measurement.add(&[target]).await
            };
            let (served, measured) = tokio::join!(server, load);
            model = served?;
            measured?;
        }
        measurement.finish()
    }
}
