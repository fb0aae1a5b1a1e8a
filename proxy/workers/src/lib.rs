//! Runs blocking work, such as parsing and tokenizing, where it can't stall other requests' streams.
//!
//! The gateway and the backends share one [`Workers`], so its limits bound the cores and the memory
//! that such work takes in the whole server.

use std::sync::Arc;

use brim_backend::{Error, ErrorKind};
use tokio::sync::Semaphore;

/// A body or a job over this size counts as large.
pub const LARGE_BYTES: usize = 64 << 10;

const SMALL_JOBS: usize = 8;
const LARGE_JOBS: usize = 2;
const URGENT_JOBS: usize = 8;

#[derive(Clone)]
pub struct Workers {
    small: Arc<Semaphore>,
    large: Arc<Semaphore>,
    urgent: Arc<Semaphore>,
}

impl Default for Workers {
    fn default() -> Self {
        Self {
            small: Semaphore::new(SMALL_JOBS).into(),
            large: Semaphore::new(LARGE_JOBS).into(),
            urgent: Semaphore::new(URGENT_JOBS).into(),
        }
    }
}

impl Workers {
    /// For work that grows with `bytes`. Small jobs don't queue behind large ones.
    pub async fn run<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        match bytes > LARGE_BYTES {
            true => run_in(&self.large, work).await,
            false => run_in(&self.small, work).await,
        }
    }

    /// For work that an open stream is waiting on, which must not queue behind new requests.
    pub async fn run_urgent<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        run_in(&self.urgent, work).await
    }
}

async fn run_in<T: Send + 'static>(
    queue: &Arc<Semaphore>,
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    // The job holds the permit, since it runs on even if its caller leaves.
    let permit = queue.clone().acquire_owned().await;
    let done = tokio::task::spawn_blocking(move || (work(), permit).0).await;
    done.map_err(|error| Error::new(ErrorKind::Failed, error.to_string()))?
}
