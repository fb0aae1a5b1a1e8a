//! Reads a request's body, within its limits of size, time and shared memory.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use futures::{Stream, StreamExt};
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout, timeout_at};

use crate::access::Caller;
use crate::error::{Error, Kind};
use crate::limits::{LARGE_BYTES, ROOM_BYTES, TENANT_ROOM_BYTES};
use crate::service::Service;

const LINGER: Duration = Duration::from_secs(5);

/// A large body's claim on memory, to be kept until it has become tokens.
#[derive(Clone, Default)]
pub struct Room(Option<Arc<[Option<OwnedSemaphorePermit>; 2]>>);

/// The memory for large bodies, in bytes.
pub struct Rooms {
    shared: Arc<Semaphore>,
    by_tenant: Mutex<HashMap<Option<Arc<str>>, Arc<Semaphore>>>,
}

impl Default for Rooms {
    fn default() -> Self {
        Self {
            shared: Semaphore::new(ROOM_BYTES).into(),
            by_tenant: Mutex::default(),
        }
    }
}

impl Rooms {
    async fn claim(&self, caller: Option<&Caller>, bytes: usize) -> Room {
        let account = caller.and_then(|caller| caller.account().ok());
        let own = (self.by_tenant.lock().await)
            .entry(account.map(|account| account.tenant.name.clone()))
            .or_insert_with(|| Semaphore::new(TENANT_ROOM_BYTES).into())
            .clone();
        let claim = async |room: Arc<Semaphore>| room.acquire_many_owned(bytes as u32).await.ok();
        Room(Some(
            [claim(own).await, claim(self.shared.clone()).await].into(),
        ))
    }
}

pub async fn read(
    service: &Service,
    caller: Option<&Caller>,
    body: Body,
    most: usize,
) -> Result<(Vec<u8>, Room), Error> {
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
    let late = |_| {
        Error::new(
            Kind::TimedOut,
            format!("the body did not arrive within server.body_timeout_ms, {patience:?}"),
        )
    };
    let whole = async {
        let (mut bytes, mut room, mut deadline) =
            (Vec::new(), Room::default(), Instant::now() + patience);
        fits(declared.unwrap_or(0))?;
        while let Some(piece) = timeout_at(deadline, pieces.next()).await.map_err(late)? {
            let piece = piece.map_err(|error| {
                Error::new(Kind::Invalid, format!("can't read the body: {error}"))
            })?;
            fits(bytes.len() + piece.len())?;
            if bytes.len() + piece.len() > LARGE_BYTES && room.0.is_none() {
                let asked = Instant::now();
                room = service.rooms.claim(caller, declared.unwrap_or(most)).await;
                // That wait was not the client's doing.
                deadline += asked.elapsed();
            }
            bytes.extend_from_slice(&piece);
        }
        Ok((bytes, room))
    };
    whole.await.inspect_err(|error: &Error| {
        if !matches!(error.kind, Kind::TimedOut) {
            discard(pieces);
        }
    })
}

/// Closing a socket with unread data resets it, and the client would never see why it was refused.
pub fn discard(pieces: impl Stream + Send + 'static) {
    tokio::spawn(timeout(LINGER, pieces.count()));
}
