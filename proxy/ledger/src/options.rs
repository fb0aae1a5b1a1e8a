//! Where a server keeps its ledger, under what name, and for how long.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use rusqlite::OptionalExtension;

use crate::schema;

/// In a replica's name, between the server and the place.
const ARROW: &str = " -> ";

#[derive(Clone, Debug, PartialEq)]
pub struct Options {
    pub path: PathBuf,
    pub replica: String,
    /// How long a request keeps its own row.
    pub keep: Duration,
    /// How long totals keep their users and tags.
    pub keep_users: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            path: "brim.db".into(),
            replica: String::new(),
            // Longer than a billing month and its disputes.
            keep: Duration::from_secs(90 * 86_400),
            // A month can be set beside the same month a year before.
            keep_users: Duration::from_secs(400 * 86_400),
        }
    }
}

impl Options {
    /// The name of the file's last server that ends like this. It fails if the file can't be used.
    pub fn last_replica(&self, ending: &str) -> Result<Option<String>> {
        let query = "SELECT substr(replica, 1, instr(replica || ?2, ?2) - 1) AS server FROM runs
            WHERE substr(server, -length(?1)) = ?1 ORDER BY id DESC";
        let read = || match schema::open_to_write(&self.path, true) {
            Err(error) if !schema::is_locked(&error) => Err(error),
            _ => schema::read_at_start(&self.path, |connection| {
                let replica = connection.query_row(query, [ending, ARROW], |row| row.get(0));
                Ok(replica.optional()?)
            }),
        };
        read().with_context(|| self.unusable())
    }

    pub(crate) fn replica_at(&self, place: Option<&str>) -> String {
        match place {
            Some(place) => format!("{}{ARROW}{place}", self.replica),
            None => self.replica.clone(),
        }
    }

    pub(crate) fn unusable(&self) -> String {
        format!(
            "can't use the ledger {}; name another with --ledger, or none with --ledger off",
            self.path.display()
        )
    }
}
