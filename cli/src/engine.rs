//! `brim engine`, and the proxy's ways to reach an engine.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use brim_config::{Config, Process, settings};
use brim_engine::Options;
use brim_link::{Remote, Source, TOKEN_VARIABLE};
use brim_step::{BLOCK_TOKENS, Handshake, ModelShape};
use serde::{Deserialize, Serialize};

use crate::logs;
use crate::model::{self, ModelFlags};
use crate::serve::bind;

const SHORTEST_TOKEN: usize = 16;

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
    folder: PathBuf,
    options: Options,
    step_timeout: Duration,
}

impl Orders {
    async fn of(config: &Config) -> Result<Self> {
        let (folder, options) = model::find(config).await?;
        Ok(Self {
            folder,
            options,
            step_timeout: settings::step_timeout(config),
        })
    }
}

impl Engine {
    pub async fn run(self) -> Result<()> {
        let (token, listener) = (token()?, bind(&self.listen, "--listen")?);
        let orders = match &self.orders {
            Some(orders) => {
                // The input closes when the parent ends, however it ends.
                std::thread::spawn(|| {
                    let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
                    std::process::exit(0)
                });
                serde_json::from_str(orders)?
            }
            None => Orders::of(&self.model.config()?).await?,
        };
        let engine = brim_engine::load(&orders.folder, &orders.options)?;
        println!("http://{}", listener.local_addr()?);
        brim_link::serve(engine, listener, &token, orders.step_timeout).await
    }
}

fn token() -> Result<String> {
    let token = std::env::var(TOKEN_VARIABLE)
        .unwrap_or_default()
        .trim()
        .to_owned();
    ensure!(
        token.len() >= SHORTEST_TOKEN,
        "set {TOKEN_VARIABLE} to a secret of {SHORTEST_TOKEN} characters or more, the same for the engine and its proxy; `brim key --bare` makes one"
    );
    Ok(token)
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
    let source = match process {
        Process::Auto | Process::Same => {
            return Ok((folder, brim_engine::load(&orders.folder, &orders.options)?));
        }
        Process::Url(url) => Source::Url {
            url,
            token: token()?,
        },
        Process::Child => Source::Child(Box::new(move |first| {
            // After an upgrade in place, only Linux's link still leads to this version.
            let program = std::env::current_exe().ok().filter(|path| path.exists());
            child(
                Command::new(program.unwrap_or("/proc/self/exe".into())),
                orders.clone(),
                first,
            )
        })),
    };
    let engine: Box<dyn brim_step::Engine> = Box::new(Remote::open(source, step_timeout)?);
    let (theirs, ours) = (engine.handshake().shape, brim_engine::read_shape(&folder)?);
    ensure!(
        theirs
            == ModelShape {
                weight_bytes: theirs.weight_bytes,
                ..ours
            },
        "the engine has another model than {}; give both the same --model",
        config.model()
    );
    ensure!(
        config
            .engine
            .precision
            .is_none_or(|asked| asked.0 == engine.handshake().device.execution.precision),
        "the engine has another precision; give --precision to `brim engine`"
    );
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
        let bytes = capacity.kv_blocks * BLOCK_TOKENS * shape.kv_bytes_per_position();
        orders.options.kv_cache_mib = Some(bytes.div_ceil(1 << 20));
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
