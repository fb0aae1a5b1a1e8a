//! Notices when the config file should be read again.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use futures::{Stream, StreamExt, stream};

const POLL: Duration = Duration::from_millis(500);

/// An item for each SIGHUP, and for each change of the file once it has held still for one poll: an
/// editor's half-written file may be a valid config with no tenants.
pub fn triggers(path: Option<PathBuf>) -> Result<impl Stream<Item = ()>> {
    // A pipe can be read only once, and would then look like a config with no tenants.
    let is_pipe = path.as_deref().is_some_and(|path| !path.is_file());
    let path = path.filter(|_| !is_pipe);
    // By content, which also catches a symbolic link that was swapped, as Kubernetes does.
    let read = move || path.as_deref().map(|path| crate::text(path).ok());
    let at_start = read();
    let changes = stream::unfold((read, at_start), async |(read, in_use)| {
        let mut seen = in_use.clone();
        loop {
            tokio::time::sleep(POLL).await;
            let before = std::mem::replace(&mut seen, read());
            if seen == before && seen != in_use {
                return Some(((), (read, seen)));
            }
        }
    });
    let hang_ups = hang_ups()?.filter(move |()| {
        if is_pipe {
            tracing::warn!("the config is not a regular file, so it can't be read again");
        }
        std::future::ready(!is_pipe)
    });
    Ok(stream::select(changes.boxed(), hang_ups))
}

#[cfg(unix)]
fn hang_ups() -> Result<impl Stream<Item = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let mut signals = signal(SignalKind::hangup())?;
    Ok(stream::poll_fn(move |context| signals.poll_recv(context)))
}

#[cfg(not(unix))]
fn hang_ups() -> Result<impl Stream<Item = ()>> {
    Ok(stream::pending())
}
