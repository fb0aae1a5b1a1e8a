//! Takes one user out of a ledger. The requests stay, so no tenant's total changes.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rusqlite::TransactionBehavior;

use crate::{file, schema, totals};

/// A checkpoint keeps a server from writing while it waits, so it waits in short turns.
const TURN: Duration = Duration::from_millis(100);

#[derive(Clone, Debug)]
pub struct Erasure {
    pub user: String,
    /// All of them, if there is none.
    pub tenant: Option<String>,
    pub keeps_tags: bool,
    /// How long to wait for programs that still read the old pages.
    pub patience: Duration,
}

impl Erasure {
    /// Gives a line that names the file and what was done to it.
    pub fn apply_and_tell(&self, path: &Path) -> Result<String> {
        let name = path.display();
        let requests = (self.apply(path)).with_context(|| format!("can't erase from {name}"))?;
        Ok(match requests {
            0 => format!("{name}: no request has that user; letter case counts"),
            1 => format!("{name}: erased the user from 1 request"),
            _ => format!("{name}: erased the user from {requests} requests"),
        })
    }

    /// Gives the number of requests that had the user.
    pub fn apply(&self, path: &Path) -> Result<u64> {
        ensure!(!self.user.is_empty(), "the user's name is empty");
        let mut connection = schema::open(path)?;
        connection.busy_timeout(self.patience)?;
        let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let theirs = "user = ?1 AND tenant = ifnull(?2, tenant)";
        let values = (&self.user, &self.tenant);
        let days = totals::anonymize(&transaction, (theirs, values), self.keeps_tags)?;
        transaction.execute(
            &format!("UPDATE requests SET user = '', tags = iif(?3, tags, '') WHERE {theirs}"),
            (&self.user, &self.tenant, self.keeps_tags),
        )?;
        transaction.commit()?;

        // Only a rewrite clears the copies that SQLite leaves as it moves rows between pages.
        let rewrite = || {
            connection.execute_batch("VACUUM")?;
            connection.busy_timeout(TURN)?;
            let started = Instant::now();
            while !file::checkpoint(&connection, "TRUNCATE")?.0 {
                ensure!(
                    started.elapsed() < self.patience,
                    "another program is still reading it"
                );
                std::thread::sleep(TURN);
            }
            Ok(())
        };
        rewrite().context(
            "reports no longer show the user, but the file's unused space may; run this again",
        )?;
        Ok(days.iter().sum::<f64>() as u64)
    }
}
