//! Logs requests whose key was refused, at a rate that no caller can raise.
//!
//! A line holds nothing that the caller wrote: a wrong key is often a right one for another server.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use axum::extract::{ConnectInfo, Request, State};
use axum::http::{StatusCode, header::AUTHORIZATION};
use axum::middleware::Next;
use axum::response::Response;
use tonic::{Code, Status};

use crate::access::KEY_HEADER;

const BETWEEN_LINES: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct WrongKeyLog {
    last_line: Option<Instant>,
    /// Since that line.
    count: u64,
}

impl WrongKeyLog {
    /// Counts one. If a line is due, it gives how many the line stands for.
    fn add(&mut self, now: Instant) -> Option<u64> {
        self.count += 1;
        let is_due = (self.last_line).is_none_or(|last| now >= last + BETWEEN_LINES);
        is_due.then(|| {
            self.last_line = Some(now);
            std::mem::take(&mut self.count)
        })
    }
}

/// A request with no key is left out, since a browser always tries that first.
pub async fn log(
    State(log): State<Arc<Mutex<WrongKeyLog>>>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    request: Request,
    next: Next,
) -> Response {
    let has_key =
        request.headers().contains_key(AUTHORIZATION) || request.headers().contains_key(KEY_HEADER);
    let response = next.run(request).await;
    let code = Status::from_header_map(response.headers()).map(|status| status.code());
    if has_key
        && (response.status() == StatusCode::UNAUTHORIZED || code == Some(Code::Unauthenticated))
    {
        let due = (log.lock().unwrap_or_else(PoisonError::into_inner)).add(Instant::now());
        if let Some(since_last_line) = due {
            tracing::warn!(%peer, since_last_line, "refused a wrong API key");
        }
    }
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_comes_every_ten_seconds_at_most_and_counts_those_between() {
        let (mut log, start) = (WrongKeyLog::default(), Instant::now());
        let lines = (0..=200).filter_map(|tick| log.add(start + Duration::from_millis(100 * tick)));
        assert_eq!(lines.collect::<Vec<_>>(), [1, 100, 100]);
    }
}
