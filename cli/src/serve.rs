//! `brim serve`.

use std::path::PathBuf;

use anyhow::Result;
use brim_config::{Config, Policy, reload, server};
use brim_host::{ports::listen, signals};
use brim_server::Server;
use futures::StreamExt;

use crate::model::{self, ModelFlags};

/// Serves models over HTTP (OpenAI's API) and gRPC.
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  brim serve --model HuggingFaceTB/SmolLM2-360M-Instruct --config configs/brim.toml\n  brim serve --upstream http://127.0.0.1:8001"
)]
pub struct Serve {
    #[command(flatten)]
    model: ModelFlags,
    /// Another server runs the models: vLLM, SGLang, llama.cpp, Ollama or the like. Its key is in BRIM_UPSTREAM_KEY
    #[arg(
        long,
        env = "BRIM_UPSTREAM",
        hide_env_values = true,
        value_name = "URL"
    )]
    upstream: Option<String>,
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
        let mut config = self.model.config(self.upstream.as_deref())?;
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
        server::check(&config)?;
        let server = &config.server;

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
        let settings = model::server_settings(&config, None)?;
        let scheme = settings.gateway.tls.as_ref().map_or("http", |_| "https");
        let jobs = config.jobs.options(ledger.as_ref());
        let server = Server::start(settings, ledger).await?;
        if let Some(jobs) = jobs {
            server.take_jobs(jobs);
        }
        let reloads = configs.map(|new| model::server_settings(&config.reloaded(new?)?, None));
        let stop = signals::stops()?;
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
        server.serve(listeners, reloads, stop).await
    }
}
