//! `brim engine`, and the proxy's ways to reach an engine.

use std::io::Write;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use brim_config::{Config, Process, settings};
use brim_engine::Options;
use brim_host::{logs, ports::bind};
use brim_hub::Weights;
use brim_link::{Expected, Remote, Source};
use brim_step::Handshake;
use serde::{Deserialize, Serialize};

use crate::model::{self, ModelFlags};

/// Runs the engine alone, for a proxy whose engine.process is this one's URL.
///
/// Both need the same secret in BRIM_ENGINE_TOKEN. The device, the precision and the KV pool are set here.
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  export BRIM_ENGINE_TOKEN=$(brim key --bare)\n  brim engine &\n  brim serve --engine-process http://127.0.0.1:50052"
)]
pub struct Engine {
    #[command(flatten)]
    model: ModelFlags,
    #[arg(
        long,
        env = "BRIM_ENGINE_LISTEN",
        default_value = "127.0.0.1:50052",
        value_name = "ADDR"
    )]
    listen: String,
    /// A supervised child's orders, which no later change of the config can touch.
    #[arg(long, hide = true)]
    orders: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Orders {
    model: String,
    folder: PathBuf,
    options: Options,
    step_timeout: Duration,
}

impl Orders {
    async fn of(config: &Config) -> Result<Self> {
        let (folder, options) = model::find(config).await?;
        Ok(Self {
            model: config.model().into(),
            folder,
            options,
            step_timeout: settings::step_timeout(config),
        })
    }

    fn weights(&self) -> Result<Weights> {
        Weights::of(&self.model, &self.folder, self.options.random_weights)
    }
}

impl Engine {
    pub async fn run(self) -> Result<()> {
        let (token, listener) = (brim_link::token()?, bind(&self.listen, "--listen")?);
        let orders = match &self.orders {
            Some(orders) => {
                // The input closes when the parent ends, however it ends.
                std::thread::spawn(|| {
                    let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
                    std::process::exit(0)
                });
                serde_json::from_str(orders)?
            }
            None => Orders::of(&self.model.config(None)?.of_first_model()?).await?,
        };
        let weights = orders.weights()?;
        let engine = brim_engine::load(&orders.folder, &orders.options)?;
        // Only a parent needs it, so it serves on if nobody takes it.
        let _ = writeln!(std::io::stdout(), "http://{}", listener.local_addr()?);
        brim_link::serve(engine, weights, listener, &token, orders.step_timeout).await
    }
}

/// The model's folder, and its engine wherever `engine.process` puts it.
pub async fn open(config: &Config) -> Result<(PathBuf, Box<dyn brim_step::Engine>)> {
    let orders = Orders::of(config).await?;
    let (folder, step_timeout) = (orders.folder.clone(), orders.step_timeout);
    let process = match config.engine.process.clone() {
        // After a fault on a card, only a new process can use it again.
        None | Some(Process::Auto) if orders.options.target.has_gpu() => Process::Child,
        process => process.unwrap_or(Process::Auto),
    };
    let engine: Box<dyn brim_step::Engine> = match process {
        Process::Auto | Process::Same => brim_engine::load(&orders.folder, &orders.options)?,
        Process::Url(url) => {
            let shape = brim_engine::read_shape(&folder)?;
            let expected = Expected {
                weights: orders.weights()?,
                shape,
                end_tokens: brim_engine::read_end_tokens(&folder, shape.vocabulary)?,
                precision: config.engine.precision.map(|asked| asked.0),
            };
            Box::new(expected.connect(url, step_timeout).await?)
        }
        Process::Child => {
            let source = Source::Child(Box::new(move |first| {
                // After an upgrade in place, only Linux's link still leads to this version.
                let program = std::env::current_exe().ok().filter(|path| path.exists());
                child(
                    Command::new(program.unwrap_or("/proc/self/exe".into())),
                    orders.clone(),
                    first,
                )
            }));
            Box::new(Remote::open(source, step_timeout)?)
        }
    };
    Ok((folder, engine))
}

fn child(mut command: Command, mut orders: Orders, first: Option<&Handshake>) -> Result<Command> {
    // On a GPU the pool took what was free, which may since have changed.
    if let Some(Handshake {
        shape,
        capacity,
        device,
        ..
    }) = first
    {
        orders.options.kv_cache_mib = Some(capacity.pool_mib(shape));
        orders.options.target = orders.options.target.settled_on(device);
    }
    command.args([
        "engine",
        "--listen=127.0.0.1:0",
        "--orders",
        &serde_json::to_string(&orders)?,
    ]);
    command.env("BRIM_LOG_FORMAT", logs::format_in_use());
    Ok(command)
}
