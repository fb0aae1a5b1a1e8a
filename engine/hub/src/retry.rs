//! Which failures are tried again, how soon and how often.

use std::time::Duration;

use anyhow::{Error, Result, anyhow};

/// In a row, with no new byte between them.
pub const MOST_TRIES: u32 = 12;
/// For a question that brim can start without an answer to.
pub const FEW_TRIES: u32 = 3;
/// Of failures that each cost a long wait or a whole file.
const MOST_COSTLY_TRIES: u32 = 6;
const FIRST_TIMEOUT: Duration = Duration::from_secs(10);
/// The hub counts requests in windows of five minutes.
const LONGEST_WAIT: Duration = Duration::from_secs(300);

#[derive(Clone, Copy)]
pub struct Timeouts {
    /// For the answer to HEAD.
    pub metadata: Duration,
    /// For a download's next bytes.
    pub download: Duration,
    /// Before the first retry. It doubles, up to 32 times this.
    pub pause: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            metadata: FIRST_TIMEOUT,
            download: FIRST_TIMEOUT,
            pause: Duration::from_millis(100),
        }
    }
}

/// A failure that another try may not meet. Any other error is final.
#[derive(Debug, thiserror::Error)]
pub enum Transient {
    #[error("{0}")]
    Failed(String),
    #[error("the hub asks for a wait of {0:?}")]
    RateLimited(Duration),
    #[error("nothing came for {0:?}")]
    Stalled(Duration),
    #[error("its content does not match the hub's hash")]
    Corrupt,
}

pub struct Retries<'a> {
    file: &'a str,
    pause: Duration,
    most: u32,
    failures: u32,
    costly_failures: u32,
}

impl<'a> Retries<'a> {
    pub fn new(file: &'a str, timeouts: Timeouts, most: u32) -> Self {
        Self {
            file,
            pause: timeouts.pause,
            most,
            failures: 0,
            costly_failures: 0,
        }
    }

    /// A generous limit is reached by steps, since a new connection is the usual cure for a stall.
    pub fn timeout(&self, limit: Duration) -> Duration {
        limit.min(FIRST_TIMEOUT * 3_u32.pow(self.costly_failures))
    }

    pub fn note_progress(&mut self) {
        (self.failures, self.costly_failures) = (0, 0);
    }

    /// Waits until it is time for the next try, or gives up.
    pub async fn after(&mut self, error: Error) -> Result<()> {
        let mut pause = self.pause * (1 << self.failures.min(5));
        match error.downcast_ref() {
            None => return Err(error),
            Some(Transient::Failed(_)) => {}
            Some(Transient::Stalled(_) | Transient::Corrupt) => self.costly_failures += 1,
            Some(&Transient::RateLimited(wait))
                if wait > LONGEST_WAIT || self.most < MOST_TRIES =>
            {
                return Err(error);
            }
            Some(&Transient::RateLimited(wait)) => pause += wait,
        }
        self.failures += 1;
        if self.failures == self.most || self.costly_failures == MOST_COSTLY_TRIES {
            let tries = self.failures;
            return Err(anyhow!(
                "{error}, after {tries} tries; check the network, or give a folder"
            ));
        }
        if self.most == MOST_TRIES {
            tracing::warn!("{}: {error}; trying again in {pause:?}", self.file);
        }
        tokio::time::sleep(pause).await;
        Ok(())
    }
}

pub async fn within<T>(
    limit: Duration,
    call: impl Future<Output = reqwest::Result<T>>,
) -> Result<T> {
    let outcome = tokio::time::timeout(limit, call).await;
    outcome
        .map_err(|_| Transient::Stalled(limit))?
        .map_err(|error| {
            // A redirect's URL is signed, so it stays out of the log.
            let (is_ours, error) = (error.is_builder(), Error::from(error.without_url()));
            match is_ours {
                true => error.context("HF_TOKEN or HF_ENDPOINT is not valid"),
                false => Transient::Failed(format!("{error:#}")).into(),
            }
        })
}
