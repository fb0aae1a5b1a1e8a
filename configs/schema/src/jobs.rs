//! The config's `[jobs]`, for files and batch jobs.

use std::path::{Path, PathBuf};
use std::time::Duration;

use brim_jobs::Options;
use serde::{Deserialize, Serialize};

use crate::{Positive, Within};

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields, expecting = "a [section]")]
pub struct Jobs {
    pub path: Option<PathBuf>,
    pub keep_days: Option<Positive>,
    pub max_stored_mib: Option<Within<1, { 1 << 30 }>>,
}

impl Jobs {
    /// `None` if they are turned off.
    pub fn options(&self, ledger: Option<&brim_ledger::Options>) -> Option<Options> {
        let usual_ledger = brim_ledger::Options::default();
        let defaults = Options::beside(&ledger.unwrap_or(&usual_ledger).path);
        let is_off = |path: &Path| {
            path.as_os_str().is_empty() || path.as_os_str().eq_ignore_ascii_case("off")
        };
        let folder = self.path.clone().unwrap_or(defaults.folder);
        let time = |days: Positive| {
            Duration::try_from_secs_f64(86_400.0 * f64::from(days)).unwrap_or(Duration::MAX)
        };
        (!is_off(&folder)).then(|| Options {
            folder,
            keep: self.keep_days.map_or(defaults.keep, time),
            max_stored_bytes: (self.max_stored_mib).map_or(defaults.max_stored_bytes, |mib| {
                (usize::from(mib) as u64) << 20
            }),
        })
    }
}
