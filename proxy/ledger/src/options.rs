//! Where a server keeps its ledger, under what name, and for how long.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use rusqlite::OptionalExtension;

use crate::schema;

#[derive(Clone, Debug, PartialEq)]
pub struct Options {
    pub path: PathBuf,
    pub replica: String,
    /// The commit of the model's files.
    pub revision: Option<String>,
    /// The branch, tag or commit that was asked for.
    pub asked_revision: Option<String>,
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
            revision: None,
            asked_revision: None,
            // Longer than a billing month and its disputes.
            keep: Duration::from_secs(90 * 86_400),
            // A month can be set beside the same month a year before.
            keep_users: Duration::from_secs(400 * 86_400),
        }
    }
}

impl Options {
    pub fn with_revision(self, asked: Option<String>, commit: Option<String>) -> Self {
        Self {
            revision: commit,
            asked_revision: asked,
            ..self
        }
    }

    /// The name of the file's last replica that ends like this. It fails if the file can't be used.
    pub fn last_replica(&self, ending: &str) -> Result<Option<String>> {
        let query =
            "SELECT replica FROM runs WHERE substr(replica, -length(?1)) = ?1 ORDER BY id DESC";
        let read = || match schema::open_to_write(&self.path, true) {
            Err(error) if !schema::is_locked(&error) => Err(error),
            _ => schema::read_at_start(&self.path, |connection| {
                let replica = connection.query_row(query, [ending], |row| row.get(0));
                Ok(replica.optional()?)
            }),
        };
        read().with_context(|| self.unusable())
    }

    pub(crate) fn unusable(&self) -> String {
        format!(
            "can't use the ledger {}; name another with --ledger, or none with --ledger off",
            self.path.display()
        )
    }
}
