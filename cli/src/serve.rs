//! `brim serve`.

use anyhow::{Context, Result};
use brim_gateway::Listeners;
use brim_meter::PriceSource;
use futures::StreamExt;
use tokio::net::TcpListener;

use crate::config::{Config, Policy};
use crate::model::{self, ModelFlags};
use crate::{reload, settings};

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
    /// The name that clients use [default: the value of --model]
    #[arg(long, env = "BRIM_SERVED_MODEL_NAME", value_name = "NAME")]
    served_model_name: Option<String>,
    /// adaptive, fixed or serial [default: adaptive]
    #[arg(long, env = "BRIM_POLICY")]
    policy: Option<Policy>,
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
        Ok(config)
    }

    pub async fn run(self) -> Result<()> {
        let triggers = reload::triggers(self.model.device.config.clone())?;
        let config = self.config()?;
        let server = &config.server;
        settings::tenants(&config)?;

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
        )
        .await?;
        let model = model::load(&config).await?;
        let engine = model.engine.handshake().clone();
        let settings = settings::settings(&config, &engine)?;
        let reloads = triggers.map(|()| {
            let new = self.config()?;
            if new.fixed_at_start() != config.fixed_at_start() {
                tracing::warn!("changes to [server] and [engine] take effect at the next start");
            }
            settings::settings(
                &Config {
                    server: config.server.clone(),
                    ..new
                },
                &engine,
            )
        });
        if settings.prices.source == PriceSource::Example {
            let price = settings.prices.usd_per_hour;
            tracing::info!(
                "costs use an example price of ${price:.2} an hour; set cost.usd_per_hour to yours"
            );
        }
        let stop = stop_signal()?;
        tracing::info!(
            "ready at http://{}/v1 and grpc://{}",
            listeners.http.local_addr()?,
            listeners.grpc.local_addr()?
        );
        brim_gateway::serve(model, settings, listeners, reloads, stop)
            .await
            .map(drop)
    }
}

pub async fn listen(http: &str, grpc: &str) -> Result<Listeners> {
    let bind = async |address: &str, flag: &str| {
        let listener = TcpListener::bind(address).await;
        listener.with_context(|| {
            format!("can't listen on {address}; give another host:port with {flag}")
        })
    };
    Ok(Listeners {
        http: bind(http, "--http").await?,
        grpc: bind(grpc, "--grpc").await?,
    })
}

#[cfg(unix)]
pub fn stop_signal() -> Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut interrupt, mut terminate) = (
        signal(SignalKind::interrupt())?,
        signal(SignalKind::terminate())?,
    );
    Ok(async move {
        tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
    })
}

#[cfg(not(unix))]
pub fn stop_signal() -> Result<impl Future<Output = ()>> {
    Ok(async { drop(tokio::signal::ctrl_c().await) })
}
