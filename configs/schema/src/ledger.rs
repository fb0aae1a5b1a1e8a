//! From the config's `[ledger]` to the ledger's options.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use brim_ledger::Options;

use crate::{Ledger, prices};

/// Longer than a billing month and its disputes.
const KEEP_DAYS: f64 = 90.0;

impl Ledger {
    pub fn path(&self) -> PathBuf {
        self.path.clone().unwrap_or("brim.db".into())
    }

    /// It opens the file, so that one that can't be used is found before a model is loaded for nothing.
    pub fn options(&self, port: u16) -> Result<Option<Options>> {
        let path = self.path();
        if path.as_os_str().is_empty() || path.as_os_str().eq_ignore_ascii_case("off") {
            return Ok(None);
        }
        let mut options = Options {
            path,
            replica: format!("{}:{port}", gethostname::gethostname().display()),
            keep: Duration::from_secs_f64(86_400.0 * prices::or(self.keep_days, KEEP_DAYS)),
        };
        // A container has a new host name at each start, but it is the same replica.
        let inherited = options.last_replica(&format!(":{port}"))?;
        options.replica = (self.replica.clone().or(inherited)).unwrap_or(options.replica);
        Ok(Some(options))
    }
}
