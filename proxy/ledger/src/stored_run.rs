//! Runs as a file has them, and the time between a replica's runs.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use anyhow::Result;
use brim_meter::{Prices, ratio};
use rusqlite::{Connection, Row};

use crate::schema;

/// The runs that one stop or crash ends have their last commits within this of each other.
const TOGETHER_MS: i64 = 10_000;

pub struct StoredRun {
    pub uuid: String,
    pub commits: i64,
    pub replica: String,
    pub model: String,
    pub revision: Option<String>,
    pub ms: Range<i64>,
    pub prices: Prices,
    /// Empty if it has none.
    pub profile: String,
}

impl StoredRun {
    /// By their ids in the file.
    pub fn all(connection: &Connection) -> Result<HashMap<i64, Self>> {
        let read = |row: &Row| {
            let run = Self {
                uuid: row.get("uuid")?,
                commits: row.get("commits")?,
                replica: row.get("replica")?,
                model: row.get("model")?,
                revision: schema::added_column(row, "revision", None)?,
                ms: row.get("started_ms")?..row.get("ended_ms")?,
                prices: serde_json::from_str(row.get_ref("json")?.as_str()?)?,
                profile: row.get("profile")?,
            };
            anyhow::Ok((row.get("id")?, run))
        };
        let query = "SELECT runs.*, json FROM runs JOIN prices ON prices.id = prices";
        (connection.prepare(query)?.query_and_then([], read)?).collect()
    }

    /// Whether it ran beside `last`, which ended no earlier, and stopped when that did.
    pub fn ended_with(&self, last: &Self) -> bool {
        let overlaps = self.ms.end > last.ms.start || self.uuid == last.uuid;
        overlaps && self.ms.end >= last.ms.end - TOGETHER_MS
    }
}

/// Time in which a replica had no run. Like idle time, it is shared equally by the models that were on
/// the device.
pub struct Gap<'a> {
    pub ms: Range<i64>,
    pub run: &'a StoredRun,
    /// This run's part of each second.
    share: f64,
}

impl Gap<'_> {
    /// The run's seconds in that part of it, and their cost. No energy is known for them, so they cost only
    /// the price of their hours.
    pub fn seconds_and_usd(&self, ms: &Range<i64>, prices: &Prices) -> [f64; 2] {
        let seconds = self.share * (ms.end - ms.start) as f64 / 1e3;
        [seconds, seconds * prices.usd_per_hour / 3600.0]
    }
}

/// The gaps within a period. A replica is paid for from its first record. Past its last, it is paid for
/// only up to `until_ms`, and only if it has records in the period.
pub fn gaps<'a>(
    runs: impl Iterator<Item = &'a StoredRun>,
    period: &Range<i64>,
    until_ms: Option<i64>,
) -> Vec<Gap<'a>> {
    let (mut replicas, mut gaps) = (BTreeMap::<&str, Vec<_>>::new(), Vec::new());
    runs.for_each(|run| replicas.entry(&run.replica).or_default().push(run));
    let mut add = |before: &[&'a StoredRun], last: &StoredRun, end_ms: i64| {
        let ms = last.ms.end.max(period.start)..end_ms.min(period.end);
        if !ms.is_empty() {
            let sharing = || before.iter().filter(|run| run.ended_with(last));
            let share = ratio(1.0, sharing().count() as f64).unwrap_or(0.0);
            gaps.extend(sharing().map(|&run| Gap {
                ms: ms.clone(),
                run,
                share,
            }));
        }
    };
    for runs in replicas.values_mut() {
        runs.sort_by_key(|run| run.ms.start);
        let mut last = runs[0];
        for (index, &run) in runs.iter().enumerate() {
            add(&runs[..index], last, run.ms.start);
            last = std::cmp::max_by_key(last, run, |run| run.ms.end);
        }
        if let Some(until_ms) = until_ms.filter(|_| last.ms.end >= period.start) {
            add(runs, last, until_ms);
        }
    }
    gaps
}
