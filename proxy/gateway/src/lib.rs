//! HTTP and gRPC in front of the batcher.
//!
//! Both APIs are thin over one call, [`service::Service::generate`]. A relay task for each request
//! turns tokens into text and settles the receipt, so the step thread never waits for either.

mod books;
mod caller;
mod dashboard;
mod error;
mod grpc;
mod http;
mod labels;
mod relay;
mod service;
mod serving;
mod text;
mod ticket;

use std::collections::HashMap;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use brim_batcher::{Batcher, Tenant};
use brim_meter::{Prices, StepTimeModel};
use brim_step::Engine;
use futures::{Stream, StreamExt};
use tokio::net::TcpListener;
use tokio::sync::watch;

use books::Books;
pub use caller::{KeyHash, hash_key};
use service::Service;
use serving::Command;
pub use text::Text;

/// How long open connections get to take their last message when the server stops.
const FAREWELL: Duration = Duration::from_secs(2);

/// Large requests that are parsed or tokenized at once.
const LARGE_JOBS: usize = 2;
/// How long a dropped reader has to come back for its error, before its connection is closed.
const LAST_CHANCE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
pub struct Settings {
    pub model_name: String,
    pub batching: brim_batcher::Settings,
    pub prices: Prices,
    /// With none, no key is needed.
    pub tenants: HashMap<KeyHash, Tenant>,
    /// A stream whose client takes nothing for this long is dropped.
    pub reader_timeout: Duration,
    pub ledger: Option<brim_ledger::Options>,
    /// Whether to refuse new requests while the ledger can't be written.
    pub needs_ledger: bool,
}

/// A model that is ready to serve.
pub struct Model {
    pub engine: Box<dyn Engine>,
    pub step_time: StepTimeModel,
    pub text: Arc<Text>,
}

pub struct Listeners {
    pub http: TcpListener,
    pub grpc: TcpListener,
}

/// Serves until `stop` resolves and then hands the model back, or until the engine fails.
/// Each of `reloads` replaces the settings, all but the model's name and the ledger.
pub async fn serve(
    model: Model,
    settings: Settings,
    listeners: Listeners,
    reloads: impl Stream<Item = Result<Settings>>,
    stop: impl Future<Output = ()>,
) -> Result<Model> {
    let Model {
        mut engine,
        step_time,
        text,
    } = model;
    let handshake = engine.handshake().clone();
    let batcher = Batcher::new(handshake.clone(), settings.batching, step_time.clone());
    let (commands, inbox) = mpsc::channel();
    let books = Arc::new(Books::new(&settings, &handshake, &batcher)?);
    let service = Arc::new(Service {
        model_name: settings.model_name.clone(),
        engine: handshake,
        text: text.clone(),
        books: books.clone(),
        commands: commands.clone(),
        next_id: Default::default(),
        closing: watch::Sender::new(false),
        turns: Arc::new(tokio::sync::Semaphore::new(LARGE_JOBS)),
        started: jiff::Timestamp::now(),
        settings: watch::Sender::new(Arc::new(settings)),
    });

    // The channel closes when the step thread ends, however it ends.
    let (alive, ended) = watch::channel(());
    let step_thread = std::thread::Builder::new()
        .name("brim-step".into())
        .spawn(move || {
            let _alive = alive;
            serving::run(&mut *engine, batcher, &inbox, &books).map(|()| engine)
        })?;
    let ended = || {
        let mut ended = ended.clone();
        async move { drop(ended.changed().await) }
    };

    let apis = async {
        tokio::try_join!(
            http::serve(service.clone(), listeners.http, ended()),
            grpc::serve(service.clone(), listeners.grpc, ended()),
        )
    };
    let reloading = reloads
        .chain(futures::stream::pending())
        .for_each(async |settings| reload(&service, settings));
    let farewell = async {
        tokio::select! { () = stop => {}, () = ended() => {}, () = reloading => {} }
        let _ = commands.send(Command::Stop);
        ended().await;
        tokio::time::sleep(FAREWELL).await;
    };
    let served = tokio::select! { served = apis => served.map(drop), () = farewell => Ok(()) };
    let _ = commands.send(Command::Stop);
    ended().await;
    service.closing.send_replace(true);
    service.closing.closed().await;
    tokio::task::spawn_blocking(move || service.books.close()).await?;
    let engine = (step_thread
        .join()
        .map_err(|_| anyhow!("the engine panicked"))?)
    .map_err(|error| anyhow!(error))
    .context("the engine failed")?;
    served.map(|()| Model {
        engine,
        step_time,
        text,
    })
}

fn reload(service: &Service, settings: Result<Settings>) {
    match settings {
        Ok(settings) => {
            let settings = Arc::new(settings);
            service.books.configure(&settings);
            let _ = service.commands.send(Command::Configure(settings.clone()));
            service.settings.send_replace(settings);
            tracing::info!("reloaded the config");
        }
        Err(error) => {
            service.books.reload_failed();
            tracing::error!("keeping the old config: {error:#}");
        }
    }
}
