//! `brim serve`.

use std::path::PathBuf;

use anyhow::Result;
use brim_config::{Config, Policy, reload, settings};
use brim_host::{ports::listen, signals};
use brim_meter::PriceSource;
use futures::StreamExt;

use crate::model::{self, ModelFlags};

/// Serves a model over HTTP (OpenAI's API) and gRPC.
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  brim serve --model HuggingFaceTB/SmolLM2-360M-Instruct --config configs/brim.toml"
)]
pub struct Serve {
    #[command(flatten)]
    model: ModelFlags,
    /// [default: 127.0.0.1:8000]
    #[arg(long, env = "BRIM_HTTP", value_name = "ADDR")]
    http: Option<String>,
    /// [default: 127.0.0.1:50051]
    #[arg(long, env = "BRIM_GRPC", value_name = "ADDR")]
    grpc: Option<String>,
    /// An address of their own for the dashboard and the metrics [default: that of --http]
    #[arg(long, env = "BRIM_ADMIN", value_name = "ADDR")]
    admin: Option<String>,
    /// The name that clients use [default: the value of --model]
    #[arg(long, env = "BRIM_SERVED_MODEL_NAME", value_name = "NAME")]
    served_model_name: Option<String>,
    /// adaptive, fixed or serial [default: adaptive]
    #[arg(long, env = "BRIM_POLICY")]
    policy: Option<Policy>,
    /// Where receipts are kept, or off [default: brim.db]
    #[arg(long, env = "BRIM_LEDGER", value_name = "FILE")]
    ledger: Option<PathBuf>,
    /// This server's name in the ledger [default: the name that it last had there on this port, or host:port]
    #[arg(long, env = "BRIM_REPLICA", value_name = "NAME")]
    replica: Option<String>,
}

impl Serve {
    /// The config file, with the flags laid over it.
    fn config(&self) -> Result<Config> {
        let mut config = self.model.config()?;
        let server = &mut config.server;
        server.served_model_name = self
            .served_model_name
            .clone()
            .or(server.served_model_name.take());
        config.batching.policy = self.policy.or(config.batching.policy);
        config.ledger.path = self.ledger.clone().or(config.ledger.path);
        config.ledger.replica = self.replica.clone().or(config.ledger.replica);
        Ok(config)
    }

    pub async fn run(self) -> Result<()> {
        let configs = reload::configs(self.model.device.config.clone(), || self.config())?;
        let config = self.config()?;
        let server = &config.server;
        settings::check(&config)?;

        // Before the model loads, so that a taken port is reported at once.
        let listeners = listen(
            self.http
                .as_deref()
                .or(server.http.as_deref())
                .unwrap_or("127.0.0.1:8000"),
            self.grpc
                .as_deref()
                .or(server.grpc.as_deref())
                .unwrap_or("127.0.0.1:50051"),
            self.admin.as_deref().or(server.admin.as_deref()),
        )?;
        let ledger = config.ledger.options(listeners.http.local_addr()?.port())?;
        let model = model::load(&config).await?;
        let engine = model.engine.handshake().clone();
        let mut settings = settings::settings(&config, &engine)?;
        let asked = config.server.revision.clone();
        settings.ledger = ledger.map(|ledger| ledger.with_revision(asked, model.commit.clone()));
        let reloads = configs.map(|new| settings::settings(&config.reloaded(new?), &engine));
        if settings.prices.source == PriceSource::Example {
            let price = settings.prices.usd_per_hour;
            tracing::info!(
                "costs use an example price of ${price:.2} an hour; set cost.usd_per_hour to yours"
            );
        }
        let stop = signals::stops()?;
        let scheme = if settings.tls.is_some() {
            "https"
        } else {
            "http"
        };
        if let Some(admin) = &listeners.admin {
            tracing::info!(
                "the dashboard and the metrics are at {scheme}://{}",
                admin.local_addr()?
            );
        }
        tracing::info!(
            "ready at {scheme}://{}/v1 and {}://{}",
            listeners.http.local_addr()?,
            scheme.replace("http", "grpc"),
            listeners.grpc.local_addr()?
        );
        brim::serve(model, settings, listeners, reloads, stop)
            .await
            .map(drop)
    }
}
