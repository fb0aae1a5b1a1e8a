//! Accepts one address's connections. It bounds their number and the wait for their headers, and does TLS.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::ConnectInfo;
use axum::middleware::from_fn_with_state;
use brim_backend::{Error, ErrorKind, LAST_EVENT_TIMEOUT};
use hyper::Version;
use hyper::service::Service as _;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};
use tokio_rustls::TlsAcceptor;

use crate::gateway::Gateway;
use crate::settings::{Limits, Settings};
use crate::wrong_keys;

const HEADER_BYTES: usize = 64 << 10;
/// Connections past the limit that are being told so. Any more are closed at once.
const MOST_TURNED_AWAY: usize = 1024;
const TURNING_AWAY: Duration = Duration::from_secs(2);
const STREAM_WINDOW: u32 = 128 << 10;
/// As large as it can be, or bodies that wait for memory would use up the window of those that have it.
const CONNECTION_WINDOW: u32 = i32::MAX as u32;

/// The answer to a connection past the limit.
pub fn too_many_connections(limit: usize) -> Error {
    let message =
        format!("the server is at its limit of {limit} connections, server.max_connections");
    Error::new(ErrorKind::TooManyConnections, message)
}

pub struct Routes {
    pub usual: Router,
    /// For a connection past the limit.
    pub over_limit: Router,
}

/// Once `stop` closes, it accepts no more connections, and ends when the open ones have.
pub async fn serve(
    gateway: &Gateway,
    listener: TcpListener,
    mut routes: Routes,
    stop: watch::Receiver<()>,
) {
    let log_wrong_keys = from_fn_with_state(gateway.wrong_keys.clone(), wrong_keys::log);
    routes.usual = routes.usual.layer(log_wrong_keys);
    let (mut open, mut turned_away, mut stopped) = (JoinSet::new(), JoinSet::new(), stop.clone());
    loop {
        let socket = tokio::select! {
            biased;
            _ = stopped.changed() => break,
            Some(_) = open.join_next() => continue,
            Some(_) = turned_away.join_next() => continue,
            accepted = listener.accept() => accepted,
        };
        let socket = match socket {
            Ok(socket_and_peer) => socket_and_peer,
            Err(error) => {
                tracing::warn!("can't take a connection: {error}");
                sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let settings = gateway.settings();
        if open.len() < settings.limits.connections {
            open.spawn(connect(
                socket,
                settings,
                routes.usual.clone(),
                stop.clone(),
            ));
        } else if turned_away.len() < MOST_TURNED_AWAY {
            turned_away.spawn(timeout(
                TURNING_AWAY,
                connect(socket, settings, routes.over_limit.clone(), stop.clone()),
            ));
        }
    }
    drop(listener);
    while open.join_next().await.is_some() {}
}

async fn connect(
    (socket, peer): (TcpStream, SocketAddr),
    settings: Arc<Settings>,
    routes: Router,
    stop: watch::Receiver<()>,
) {
    let (limits, deadline) = (
        &settings.limits,
        Instant::now() + settings.limits.header_timeout,
    );
    // A token must not wait for the next one to fill a packet.
    let _ = socket.set_nodelay(true);
    // The kernel closes a connection whose peer takes no data for this long.
    #[cfg(target_os = "linux")]
    let _ = socket2::SockRef::from(&socket)
        .set_tcp_user_timeout(Some(limits.reader_timeout + LAST_EVENT_TIMEOUT));
    match &settings.tls {
        None => converse(socket, peer, (limits, deadline), routes, stop).await,
        Some(tls) => {
            if let Ok(Ok(stream)) =
                timeout_at(deadline, TlsAcceptor::from(tls.0.clone()).accept(socket)).await
            {
                Box::pin(converse(stream, peer, (limits, deadline), routes, stop)).await;
            }
        }
    }
}

async fn converse(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    peer: SocketAddr,
    (limits, deadline): (&Limits, Instant),
    routes: Router,
    mut stop: watch::Receiver<()>,
) {
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder
        .http1()
        .timer(TokioTimer::new())
        .header_read_timeout(limits.header_timeout)
        .max_buf_size(HEADER_BYTES);
    builder
        .http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(limits.header_timeout)
        .max_header_list_size(HEADER_BYTES as u32)
        .max_concurrent_streams(limits.connections as u32)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW);
    let (routes, (asked, mut asks)) = (
        TowerToHyperService::new(routes),
        watch::channel(Version::default()),
    );
    let answer = hyper::service::service_fn(|mut request: hyper::Request<_>| {
        request.extensions_mut().insert(ConnectInfo(peer));
        asked.send_replace(request.version());
        routes.call(request)
    });
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), answer));
    // hyper's header timeout doesn't start until it knows the protocol.
    tokio::select! {
        biased;
        _ = &mut connection => return,
        _ = asks.changed() => {}
        () = sleep_until(deadline) => return,
        _ = stop.changed() => {}
    }
    // hyper has no idle timeout for HTTP/2. A graceful shutdown lets open streams end.
    let is_http2 = *asks.borrow() == Version::HTTP_2;
    let idle = async { while timeout(limits.header_timeout, asks.changed()).await.is_ok() {} };
    tokio::select! {
        biased;
        _ = &mut connection => return,
        () = idle, if is_http2 => {}
        _ = stop.changed() => {}
    }
    connection.as_mut().graceful_shutdown();
    let _ = connection.await;
}
