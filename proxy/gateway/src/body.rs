//! Reads a request's body, within its limits of size, time and shared memory.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use futures::{Stream, StreamExt};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use crate::error::{Error, Kind};
use crate::limits::LARGE_BYTES;
use crate::service::Service;

const LINGER: Duration = Duration::from_secs(5);

/// A large body's claim on memory, to be kept until it has become tokens.
#[derive(Clone, Default)]
pub struct Room(Option<Arc<OwnedSemaphorePermit>>);

pub async fn read(service: &Service, body: Body, most: usize) -> Result<(Vec<u8>, Room), Error> {
    let declared = body.size_hint().exact().map(|size| size as usize);
    let (mut pieces, patience) = (
        body.into_data_stream(),
        service.settings().limits.body_timeout,
    );
    let fits = |size: usize| match size <= most {
        true => Ok(()),
        false => Err(Error::new(
            Kind::TooLarge,
            format!("the body is over the limit of {} MiB", most >> 20),
        )),
    };
    let whole = async {
        let (mut bytes, mut room) = (Vec::new(), Room::default());
        fits(declared.unwrap_or(0))?;
        while let Some(piece) = pieces.next().await {
            let piece = piece.map_err(|error| {
                Error::new(Kind::Invalid, format!("can't read the body: {error}"))
            })?;
            fits(bytes.len() + piece.len())?;
            if bytes.len() + piece.len() > LARGE_BYTES && room.0.is_none() {
                let claim = service
                    .room
                    .clone()
                    .acquire_many_owned(declared.unwrap_or(most) as u32);
                room.0 = claim.await.ok().map(Arc::new);
            }
            bytes.extend_from_slice(&piece);
        }
        Ok((bytes, room))
    };
    let late = |_| {
        Error::new(
            Kind::TimedOut,
            format!("the body did not arrive within server.body_timeout_ms, {patience:?}"),
        )
    };
    timeout(patience, whole)
        .await
        .map_err(late)?
        .inspect_err(|_| discard(pieces))
}

/// Closing a socket with unread data resets it, and the client would never see why it was refused.
pub fn discard(pieces: impl Stream + Send + 'static) {
    tokio::spawn(timeout(LINGER, pieces.count()));
}
