//! How some requests ended and how quickly they were answered, and the table of that.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use brim_meter::Histogram;
use rusqlite::{Connection, OptionalExtension, params};
use serde::{Deserialize, Serialize};

use crate::entry::{Cause, Entry};
use crate::level::Level;

/// The file holds their names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    /// Answered within both targets.
    Met,
    Missed,
    /// Answered, with no targets.
    Flex,
    OverQuota,
    /// Refused for want of room, or it waited too long in the queue.
    Overloaded,
    /// The same for flex, which only waits for spare capacity.
    FlexTurnedAway,
    /// For another cause, or for one that an older format did not record.
    Refused,
    Failed,
    Invalid,
    /// Its caller left or stopped reading.
    Abandoned,
    /// The same, when it had already missed its TTFT target.
    GaveUp,
}

/// What counts of one request.
pub(crate) struct Ended<'a> {
    pub outcome: &'a str,
    pub cause: Option<Cause>,
    /// `None` if it has no targets.
    pub targets_met: Option<bool>,
    pub ttft_ms: f64,
    /// `None` with under two tokens.
    pub tpot_ms: Option<f64>,
}

impl<'a> From<&'a Entry> for Ended<'a> {
    fn from(entry: &'a Entry) -> Self {
        let receipt = &entry.bill.receipt;
        Self {
            outcome: &entry.outcome,
            cause: entry.cause,
            targets_met: entry.has_targets().then_some(receipt.targets_met),
            ttft_ms: receipt.ttft_ms,
            tpot_ms: (entry.bill.tokens.output > 1).then_some(receipt.tpot_ms),
        }
    }
}

impl Ended<'_> {
    fn ending(&self) -> Ending {
        match (self.outcome, self.targets_met, self.cause) {
            ("stop" | "length", Some(true), _) => Ending::Met,
            ("stop" | "length", Some(false), _) => Ending::Missed,
            ("stop" | "length", None, _) => Ending::Flex,
            (.., Some(Cause::Quota)) => Ending::OverQuota,
            (_, None, Some(Cause::Overload)) | ("expired", None, _) => Ending::FlexTurnedAway,
            (.., Some(Cause::Overload)) | ("expired", ..) => Ending::Overloaded,
            (_, Some(_), Some(Cause::Late)) => Ending::GaveUp,
            ("refused", ..) => Ending::Refused,
            ("invalid", ..) => Ending::Invalid,
            ("cancelled" | "stalled", ..) => Ending::Abandoned,
            _ => Ending::Failed,
        }
    }
}

impl Entry {
    pub fn ending(&self) -> Ending {
        Ended::from(self).ending()
    }
}

/// The file holds it as JSON.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Outcomes {
    endings: BTreeMap<Ending, u64>,
    /// Of the answers that have targets.
    pub ttft: Histogram,
    pub tpot: Histogram,
}

impl Outcomes {
    pub fn add_request(&mut self, entry: &Entry) {
        self.record(&entry.into());
    }

    pub fn add(&mut self, other: &Self) {
        for (&ending, count) in &other.endings {
            *self.endings.entry(ending).or_default() += count;
        }
        self.ttft.add(&other.ttft);
        self.tpot.add(&other.tpot);
    }

    /// The requests that ended in any of those ways.
    pub fn count(&self, endings: &[Ending]) -> f64 {
        let counts = endings.iter().filter_map(|one| self.endings.get(one));
        counts.sum::<u64>() as f64
    }

    pub fn total(&self) -> f64 {
        self.endings.values().sum::<u64>() as f64
    }

    fn record(&mut self, ended: &Ended) {
        let ending = ended.ending();
        *self.endings.entry(ending).or_default() += 1;
        if matches!(ending, Ending::Met | Ending::Missed) {
            self.ttft.record(ended.ttft_ms);
            ended
                .tpot_ms
                .into_iter()
                .for_each(|ms| self.tpot.record(ms));
        }
    }
}

/// What is to be added to the table.
#[derive(Default)]
pub(crate) struct Additions(BTreeMap<(Level, i64, i64, Arc<str>), Outcomes>);

impl Additions {
    pub fn add(
        &mut self,
        levels: impl IntoIterator<Item = Level>,
        (minute, run, tenant): (i64, i64, &Arc<str>),
        ended: &Ended,
    ) {
        for level in levels {
            let key = (level, level.start_of(minute), run, tenant.clone());
            self.0.entry(key).or_default().record(ended);
        }
    }

    pub fn write(self, connection: &Connection) -> Result<()> {
        let find = "SELECT json FROM outcomes WHERE (level, minute, run, tenant) = (?, ?, ?, ?)";
        let mut find = connection.prepare_cached(find)?;
        let mut replace =
            connection.prepare_cached("REPLACE INTO outcomes VALUES (?, ?, ?, ?, ?)")?;
        for ((level, minute, run, tenant), mut outcomes) in self.0 {
            let level = level as i64;
            let stored = find.query_row(params![level, minute, run, tenant], |row| row.get(0));
            if let Some::<String>(json) = stored.optional()? {
                outcomes.add(&serde_json::from_str(&json)?);
            }
            let json = serde_json::to_string(&outcomes)?;
            replace.execute(params![level, minute, run, tenant, json])?;
        }
        Ok(())
    }
}
