//! The server's life: listen, drain, stop the backends, and close the accounts.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::future::{join_all, select_all};
use futures::{Stream, StreamExt, stream};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::access::Access;
use crate::gateway::Gateway;
use crate::openai::ResponseStore;
use crate::{grpc, http, listener};

/// How long open connections get to take their last message when the server stops.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a server that is stopping waits for its backends.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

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

/// Serves until it is told to stop, or until a backend stops by itself. If it gives `Ok`, every
/// backend has stopped.
pub async fn serve(
    gateway: &Arc<Gateway>,
    listeners: Listeners,
    stops: impl Stream<Item = Stop>,
) -> Result<()> {
    let addresses = [listeners.http.local_addr()?, listeners.grpc.local_addr()?];
    gateway
        .own_url
        .get_or_init(|| own_url(gateway, addresses[0]));
    let pages = listeners.admin.as_ref().unwrap_or(&listeners.http);
    let pages = pages.local_addr()?;
    let mut settings = gateway.settings.subscribe();
    warn_if_open(&addresses, pages, &gateway.settings().access);
    let warn_at_reloads = async {
        while settings.changed().await.is_ok() {
            warn_if_open(&addresses, pages, &gateway.settings().access);
        }
    };

    let (open, closed) = watch::channel(());
    let (grpc_routes, grpc_health) = grpc::routes(gateway)?;
    let listen = |listener, routes| listener::serve(gateway, listener, routes, closed.clone());
    let apis = async {
        let public = http::routes(gateway, listeners.admin.is_none());
        let admin_routes = || http::admin_routes(gateway, pages.ip().is_loopback());
        let admin = listeners.admin.map(|admin| listen(admin, admin_routes()));
        tokio::join!(
            listen(listeners.http, public),
            listen(listeners.grpc, grpc_routes),
            join_all(admin)
        )
    };

    let mut runner = JoinSet::new();
    if let Some(jobs) = gateway.jobs.get() {
        runner.spawn(jobs.clone().run(gateway.clone()));
    }

    let accounting = &gateway.accounting;
    let mut has_stopped = false;
    let life = async {
        let (mut stops, mut deadline) = (pin!(stops.chain(stream::pending())), Instant::now());
        tokio::select! {
            drained_by = until_stopped(gateway, &mut stops) => deadline = drained_by,
            () = until_a_backend_stops(gateway) => {},
            () = warn_at_reloads => {},
            () = grpc_health => {},
            () = ResponseStore::keep_expiring(gateway) => {},
        }
        gateway.begin_draining();
        let models = gateway.models();
        models.0.iter().for_each(|model| model.backend.stop());
        let stopped = models.0.iter().map(|model| model.backend.stopped());
        has_stopped = timeout(STOP_TIMEOUT, join_all(stopped)).await.is_ok();
        drop(open);
        if !has_stopped {
            accounting.abandon_requests();
        }
        sleep(CLOSE_TIMEOUT).await;
        // A slow client may still be reading the answer to a request that has ended.
        let _ = timeout_at(deadline, stops.next()).await;
    };
    tokio::select! { _ = apis => {}, () = life => {} }
    accounting.abandon_requests();
    // Jobs store their last answers first. A line that the runner left would be charged as cancelled.
    let _ = timeout(CLOSE_TIMEOUT, accounting.drained()).await;
    runner.shutdown().await;
    accounting.drained().await;
    let accounting = accounting.clone();
    tokio::task::spawn_blocking(move || accounting.close()).await?;
    anyhow::ensure!(has_stopped, "the engine did not finish its last step");
    Ok(())
}

fn own_url(gateway: &Gateway, address: SocketAddr) -> String {
    let scheme = if gateway.settings().tls.is_some() {
        "https"
    } else {
        "http"
    };
    match address.ip().is_unspecified() {
        true => format!("{scheme}://localhost:{}", address.port()),
        false => format!("{scheme}://{address}"),
    }
}

/// One that a reload has removed doesn't count.
async fn until_a_backend_stops(gateway: &Gateway) {
    let mut changes = gateway.models.subscribe();
    loop {
        let models = changes.borrow_and_update().clone();
        tokio::select! {
            biased;
            _ = changes.changed() => {}
            _ = select_all(models.0.iter().map(|model| model.backend.stopped())) => return,
        }
    }
}

/// Waits for a stop, and drains if it asks for that. Gives the time until which
/// connections may go on sending.
async fn until_stopped(
    gateway: &Gateway,
    stops: &mut (impl Stream<Item = Stop> + Unpin),
) -> Instant {
    if stops.next().await == Some(Stop::Drain) {
        let drain = gateway.settings().limits.drain;
        let deadline = Instant::now() + drain;
        gateway.begin_draining();
        tracing::info!(
            "draining {} requests, for up to {drain:?}",
            gateway.accounting.open_requests()
        );
        tokio::select! {
            () = gateway.accounting.drained() => return deadline,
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
