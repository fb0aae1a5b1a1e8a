//! Requests to stop.

use anyhow::Result;
use brim_gateway::Stop;
use futures::{Stream, StreamExt, stream};

/// SIGTERM drains. Ctrl-C doesn't wait.
#[cfg(unix)]
pub fn stops() -> Result<impl Stream<Item = Stop>> {
    use tokio::signal::unix::{SignalKind, signal};
    let each = |kind, stop| {
        let mut signals = signal(kind)?;
        anyhow::Ok(stream::poll_fn(move |context| signals.poll_recv(context)).map(move |()| stop))
    };
    Ok(stream::select(
        each(SignalKind::interrupt(), Stop::Now)?,
        each(SignalKind::terminate(), Stop::Drain)?,
    ))
}

#[cfg(not(unix))]
pub fn stops() -> Result<impl Stream<Item = Stop>> {
    Ok(stream::once(tokio::signal::ctrl_c()).map(|_| Stop::Now))
}

pub fn stop_signal() -> Result<impl Future<Output = ()>> {
    let mut stops = Box::pin(stops()?);
    Ok(async move { _ = stops.next().await })
}
