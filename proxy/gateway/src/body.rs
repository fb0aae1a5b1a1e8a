//! Reads a request's body, within its limits of size, time and shared memory.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use brim_backend::{Error, ErrorKind};
use brim_workers::LARGE_BYTES;
use futures::{Stream, StreamExt};
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout, timeout_at};

use crate::access::Caller;

/// For all large bodies that are being read or tokenized.
const SHARED_BYTES: usize = 128 << 20;
/// So that one tenant's slow uploads don't hold up the others'.
const TENANT_BYTES: usize = SHARED_BYTES / 2;
/// How long the rest of a refused body is read and thrown away.
const LINGER: Duration = Duration::from_secs(5);

/// A large body's claim on memory, to be kept until its backend has taken the request.
#[derive(Clone, Default)]
pub struct MemoryPermit(Option<Arc<[Option<OwnedSemaphorePermit>; 2]>>);

/// The memory for large bodies, in bytes.
pub struct BodyMemory {
    shared: Arc<Semaphore>,
    by_tenant: Mutex<HashMap<Option<Arc<str>>, Arc<Semaphore>>>,
}

impl Default for BodyMemory {
    fn default() -> Self {
        Self {
            shared: Semaphore::new(SHARED_BYTES).into(),
            by_tenant: Mutex::default(),
        }
    }
}

impl BodyMemory {
    pub async fn claim(&self, caller: Option<&Caller>, bytes: usize) -> MemoryPermit {
        let account = caller.and_then(|caller| caller.account().ok());
        let own = (self.by_tenant.lock().await)
            .entry(account.map(|account| account.tenant.clone()))
            .or_insert_with(|| Semaphore::new(TENANT_BYTES).into())
            .clone();
        let claim = async |bytes_left: Arc<Semaphore>| {
            bytes_left.acquire_many_owned(bytes as u32).await.ok()
        };
        MemoryPermit(Some(
            [claim(own).await, claim(self.shared.clone()).await].into(),
        ))
    }
}

/// `patience` is how long the client has to send it.
pub async fn read(
    memory: &BodyMemory,
    patience: Duration,
    caller: Option<&Caller>,
    body: Body,
    most: usize,
) -> Result<(Vec<u8>, MemoryPermit), Error> {
    let declared = body.size_hint().exact().map(|size| size as usize);
    let mut pieces = body.into_data_stream();
    let fits = |size: usize| match size <= most {
        true => Ok(()),
        false => Err(Error::new(
            ErrorKind::TooLarge,
            format!("the body is over the limit of {} MiB", most >> 20),
        )),
    };
    let late = |_| {
        Error::new(
            ErrorKind::TimedOut,
            format!("the body did not arrive within server.body_timeout_ms, {patience:?}"),
        )
    };
    let whole = async {
        let (mut bytes, mut permit, mut deadline) = (
            Vec::new(),
            MemoryPermit::default(),
            Instant::now() + patience,
        );
        fits(declared.unwrap_or(0))?;
        while let Some(piece) = timeout_at(deadline, pieces.next()).await.map_err(late)? {
            let piece = piece.map_err(|error| {
                Error::new(ErrorKind::Invalid, format!("can't read the body: {error}"))
            })?;
            fits(bytes.len() + piece.len())?;
            if bytes.len() + piece.len() > LARGE_BYTES && permit.0.is_none() {
                let asked = Instant::now();
                permit = memory.claim(caller, declared.unwrap_or(most)).await;
                // That wait was not the client's doing.
                deadline += asked.elapsed();
            }
            bytes.extend_from_slice(&piece);
        }
        Ok((bytes, permit))
    };
    whole.await.inspect_err(|error: &Error| {
        if !matches!(error.kind, ErrorKind::TimedOut) {
            discard(pieces);
        }
    })
}

/// Closing a socket with unread data resets it, and the client would never see why it was refused.
pub fn discard(pieces: impl Stream + Send + 'static) {
    tokio::spawn(timeout(LINGER, pieces.count()));
}
