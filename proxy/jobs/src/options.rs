//! What an operator sets, and the limits that are fixed.

use std::path::{Path, PathBuf};
use std::time::Duration;

/// This and the next are OpenAI's limits.
pub const MAX_FILE_BYTES: u64 = 200 << 20;
pub const MAX_LINES: usize = 50_000;
/// As for a request's body.
pub const MAX_LINE_BYTES: usize = 16 << 20;
/// For a `custom_id` or a file's name.
pub const MAX_NAME_CHARACTERS: usize = 512;
/// This and the next are for each tenant.
pub const MAX_FILES: u64 = 10_000;
pub const MAX_UNFINISHED_JOBS: u64 = 100;

#[derive(Clone, Debug)]
pub struct Options {
    /// It is made at the first upload.
    pub folder: PathBuf,
    /// For a file from its creation, and for a job from its end.
    pub keep: Duration,
    /// For each tenant's files.
    pub max_stored_bytes: u64,
}

impl Options {
    /// The ledger says which stored answers were billed, so the two belong together.
    pub fn beside(ledger: &Path) -> Self {
        Self {
            folder: ledger.with_extension("jobs"),
            keep: Duration::from_secs(30 * 86_400),
            max_stored_bytes: 10 << 30,
        }
    }

    /// In seconds. A client may ask for less than `keep`, but not for more.
    pub(crate) fn lifetime(&self, asked: Option<i64>) -> i64 {
        let most = i64::try_from(self.keep.as_secs().max(1)).unwrap_or(i64::MAX);
        asked.unwrap_or(most).min(most)
    }
}
