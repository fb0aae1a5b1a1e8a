//! Whether the server should be sent requests, and whether it should be restarted.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::error::{Error, Kind};
use crate::service::Service;

#[derive(Default)]
pub struct Health {
    pub is_draining: AtomicBool,
    pub engine_is_down: AtomicBool,
    /// When the serving loop last came round, in the books' milliseconds.
    turned_ms: AtomicU64,
}

impl Health {
    pub fn turned(&self, now: Duration) {
        self.turned_ms.store(now.as_millis() as u64, Relaxed);
    }
}

impl Service {
    /// A lost engine is not fatal here: only a loop that has stopped for good is.
    pub fn check_live(&self) -> Result<(), Error> {
        let turned = Duration::from_millis(self.books.health.turned_ms.load(Relaxed));
        match self.books.now() > turned + 2 * self.settings().limits.step_timeout {
            true => Err(Error::new(
                Kind::Stopping,
                "a step has taken twice engine.step_timeout_ms",
            )),
            false => Ok(()),
        }
    }

    /// A request that comes while the engine is down may wait for it.
    pub fn check_taking_requests(&self) -> Result<(), Error> {
        if self.books.health.is_draining.load(Relaxed) {
            return Err(Error::stopping());
        }
        if self.settings().needs_ledger && self.books.ledger_is_failing() {
            return Err(Error::new(
                Kind::LedgerFailing,
                "the server can't write its ledger, and takes no request until it can",
            ));
        }
        Ok(())
    }

    pub fn check_ready(&self) -> Result<(), Error> {
        self.check_live().and(self.check_taking_requests())?;
        match self.books.health.engine_is_down.load(Relaxed) {
            true => Err(Error::new(
                Kind::Stopping,
                "the engine is down, and is being sought again",
            )),
            false => Ok(()),
        }
    }
}
