//! From the config's `[ledger]` to the ledger's options.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use brim_ledger::Options;

use crate::{Ledger, Positive};

impl Ledger {
    pub fn path(&self) -> PathBuf {
        self.path.clone().unwrap_or(Options::default().path)
    }

    /// It opens the file, so that one that can't be used is found before a model is loaded for nothing.
    pub fn options(&self, port: u16) -> Result<Option<Options>> {
        let path = self.path();
        if path.as_os_str().is_empty() || path.as_os_str().eq_ignore_ascii_case("off") {
            return Ok(None);
        }
        let (keep, keep_users) = self.keep()?;
        let mut options = Options {
            path,
            replica: format!("{}:{port}", gethostname::gethostname().display()),
            keep,
            keep_users,
        };
        // A container has a new host name at each start, but it is the same replica.
        let inherited = options.last_replica(&format!(":{port}"))?;
        options.replica = (self.replica.clone().or(inherited)).unwrap_or(options.replica);
        Ok(Some(options))
    }

    /// For rows, and for the users in totals. A default gives way to the key that is set.
    fn keep(&self) -> Result<(Duration, Duration)> {
        let time = |days: Positive| Duration::from_secs_f64(86_400.0 * f64::from(days));
        let (rows, users) = (self.keep_days.map(time), self.keep_user_days.map(time));
        let defaults = Options::default();
        let rows = rows.unwrap_or(defaults.keep.min(users.unwrap_or(Duration::MAX)));
        let users = users.unwrap_or(defaults.keep_users.max(rows));
        ensure!(
            rows <= users,
            "ledger.keep_user_days must be at least ledger.keep_days, since a request's row holds its user"
        );
        Ok((rows, users))
    }
}

#[cfg(test)]
mod tests {
    use crate::{Config, file};

    #[test]
    fn no_row_outlives_the_limit_on_its_user() {
        for (keys, days) in [
            ("", Some([90, 400])),
            ("keep_days = 7", Some([7, 400])),
            ("keep_days = 1000", Some([1000, 1000])),
            ("keep_user_days = 30", Some([30, 30])),
            ("keep_days = 60\nkeep_user_days = 30", None),
        ] {
            let config: Config = file::parse(&format!("[ledger]\n{keys}")).unwrap();
            let keep = config.ledger.keep().ok();
            let found = keep.map(|(rows, users)| [rows, users].map(|time| time.as_secs() / 86_400));
            assert_eq!(found, days, "{keys}");
        }
    }
}
