//! HTTP and gRPC in front of the batcher.
//!
//! Both APIs are thin over one call, [`service::Service::generate`]. A relay task for each request
//! turns tokens into text and settles the receipt, so the step thread never waits for either.

mod access;
mod answer;
mod body;
mod books;
mod dashboard;
mod error;
mod grpc;
mod health;
mod http;
mod labels;
mod limits;
mod listener;
mod prepare;
mod quota;
mod relay;
mod sampling;
mod service;
mod serving;
mod targets;
mod text;
mod ticket;
mod traces;

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use brim_batcher::Batcher;
use brim_meter::{Prices, StepTimeModel};
use brim_step::Engine;
use futures::{Stream, StreamExt, stream};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout, timeout_at};

pub use access::{Access, Account, KeyHash, Role, hash_key};
pub use limits::Limits;
pub use listener::Tls;
pub use quota::Quota;
pub use sampling::Knobs;
use service::Service;
use serving::Command;
pub use text::Text;

/// How long open connections get to take their last message when the server stops.
const FAREWELL: Duration = Duration::from_secs(2);
/// How long a server that is stopping waits for the step in hand.
const LAST_STEP: Duration = Duration::from_secs(5);
/// How long a dropped reader has to come back for its error, before its connection is closed.
const LAST_CHANCE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
pub struct Settings {
    pub model_name: String,
    pub batching: brim_batcher::Settings,
    pub prices: Prices,
    pub access: Access,
    pub limits: Limits,
    pub tls: Option<Tls>,
    pub ledger: Option<brim_ledger::Options>,
    /// Whether to refuse new requests while the ledger can't be written.
    pub needs_ledger: bool,
}

/// A model that is ready to serve.
pub struct Model {
    pub engine: Box<dyn Engine>,
    pub step_time: StepTimeModel,
    pub text: Arc<Text>,
    pub defaults: Knobs,
}

pub struct Listeners {
    pub http: TcpListener,
    pub grpc: TcpListener,
    /// If given, the dashboard and the metrics are only here.
    pub admin: Option<TcpListener>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// Takes no new request, and lets open ones end, until the deadline or another stop.
    Drain,
    Now,
}

/// Serves until it is told to stop and then hands the model back, or until the engine fails for good.
/// Each of `reloads` replaces the settings, all but the model's name and the ledger.
pub async fn serve(
    Model {
        mut engine,
        step_time,
        text,
        defaults,
    }: Model,
    settings: Settings,
    listeners: Listeners,
    reloads: impl Stream<Item = Result<Settings>>,
    stops: impl Stream<Item = Stop>,
) -> Result<Model> {
    let addresses = [listeners.http.local_addr()?, listeners.grpc.local_addr()?];
    let pages = listeners
        .admin
        .as_ref()
        .unwrap_or(&listeners.http)
        .local_addr()?;
    warn_if_open(&addresses, pages, &settings.access);
    let batcher = Batcher::new(
        engine.handshake().clone(),
        settings.batching,
        step_time.clone(),
    );
    let (commands, inbox) = mpsc::channel();
    let service = Arc::new(Service::new(
        settings,
        engine.handshake(),
        &batcher,
        (text.clone(), defaults),
        commands,
    )?);

    // The channel closes when the step thread ends, however it ends.
    let ((alive, ended), books) = (watch::channel(()), service.books.clone());
    let step_thread = std::thread::Builder::new()
        .name("brim-step".into())
        .spawn(move || {
            let _alive = alive;
            serving::run(&mut *engine, batcher, &inbox, &books).map(|()| engine)
        })?;
    let engine_ended = async || drop(ended.clone().changed().await);

    let (open, closed) = watch::channel(());
    let (grpc_routes, grpc_health) = grpc::routes(&service)?;
    let listen = |listener, routes| listener::serve(&service, listener, routes, closed.clone());
    let apis = async {
        let public = http::routes(&service, listeners.admin.is_none());
        let admin = listeners.admin.map(|admin| {
            listen(
                admin,
                http::admin_routes(&service, pages.ip().is_loopback()),
            )
        });
        tokio::join!(
            listen(listeners.http, public),
            listen(listeners.grpc, grpc_routes),
            futures::future::join_all(admin)
        )
    };
    let reloading = reloads.chain(stream::pending()).for_each(async |settings| {
        settings
            .iter()
            .for_each(|settings| warn_if_open(&addresses, pages, &settings.access));
        reload(&service, settings);
    });
    let mut has_ended = false;
    let life = async {
        let (mut stops, mut deadline) = (pin!(stops.chain(stream::pending())), Instant::now());
        tokio::select! {
            drained_by = until_stopped(&service, &mut stops) => deadline = drained_by,
            () = engine_ended() => {},
            () = reloading => {},
            () = grpc_health => {},
        }
        service.books.health.is_draining.store(true, Relaxed);
        let _ = service.commands.send(Command::Stop);
        has_ended = timeout(LAST_STEP, engine_ended()).await.is_ok();
        drop(open);
        if !has_ended {
            service.closing.send_replace(true);
        }
        sleep(FAREWELL).await;
        // A request has ended before a slow client has all of its answer.
        let _ = timeout_at(deadline, stops.next()).await;
    };
    tokio::select! { _ = apis => {}, () = life => {} }
    service.closing.send_replace(true);
    service.closing.closed().await;
    let closed = service.clone();
    tokio::task::spawn_blocking(move || closed.close()).await?;

    anyhow::ensure!(has_ended, "the engine did not finish its last step");
    let outcome = step_thread
        .join()
        .map_err(|_| anyhow!("the engine panicked"))?;
    let engine = outcome
        .map_err(|error| anyhow!(error))
        .context("the engine failed")?;
    Ok(Model {
        engine,
        step_time,
        text,
        defaults,
    })
}

/// Gives the time until which connections may go on sending.
async fn until_stopped(
    service: &Service,
    stops: &mut (impl Stream<Item = Stop> + Unpin),
) -> Instant {
    if stops.next().await == Some(Stop::Drain) {
        let drain = service.settings().limits.drain;
        let deadline = Instant::now() + drain;
        service.books.health.is_draining.store(true, Relaxed);
        tracing::info!(
            "draining {} requests, for up to {drain:?}",
            service.closing.receiver_count()
        );
        tokio::select! {
            () = service.closing.closed() => return deadline,
            _ = stops.next() => {},
            () = sleep(drain) => tracing::warn!("server.drain_ms has passed, so open requests are cut off"),
        }
    }
    Instant::now()
}

fn warn_if_open(addresses: &[SocketAddr], pages: SocketAddr, access: &Access) {
    if !pages.ip().is_loopback() && !access.has_admin() {
        tracing::warn!(
            "anyone who can reach {pages} can see the dashboard and the metrics; `brim key --admin` makes a key for them"
        );
    }
    for address in addresses
        .iter()
        .filter(|address| !address.ip().is_loopback() && access.accounts.is_empty())
    {
        tracing::warn!(
            "anyone who can reach {address} can use it with no key; `brim key --tenant NAME` makes one"
        );
    }
}

fn reload(service: &Service, settings: Result<Settings>) {
    match settings.and_then(|new| {
        service
            .settings()
            .access
            .check_successor(&new.access)
            .map(|()| new)
    }) {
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
