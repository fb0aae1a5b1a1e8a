//! What is yet to be written. However long the disk stays full, it gives up detail, never a total.

use std::collections::BTreeMap;

use brim_meter::Totals;

use crate::entry::{Entry, Labels, Sums};
use crate::schema::{Level, MS_A_MINUTE};

/// Past this many, a request is kept only in its tenant's totals.
pub const MOST_ROWS: usize = 10_000;
/// Past this many minutes or totals, later amounts are booked to the last one's time.
const MOST_PERIODS: usize = 10_000;

#[derive(Debug, Default)]
pub struct Backlog {
    pub(crate) rows: Vec<Entry>,
    /// By quarter hour.
    pub(crate) folded: BTreeMap<(i64, Labels), Sums>,
    /// By minute.
    pub(crate) intervals: BTreeMap<i64, Totals>,
}

impl Backlog {
    /// Says whether it keeps a row of its own.
    pub fn add_request(&mut self, entry: Entry) -> bool {
        // Refusals that are retried must not take the room of requests that cost something.
        let has_room = self.rows.len()
            < if entry.bill.receipt.device_seconds > 0.0 {
                MOST_ROWS
            } else {
                MOST_ROWS / 2
            };
        match has_room {
            true => self.rows.push(entry),
            false => self.fold(
                entry.ended_ms.div_euclid(MS_A_MINUTE),
                entry.labels.without_detail(),
                Sums::of(&entry.bill),
            ),
        }
        has_room
    }

    pub fn add_time(&mut self, at_ms: i64, totals: Totals) {
        let last = self
            .intervals
            .keys()
            .next_back()
            .filter(|_| self.intervals.len() >= MOST_PERIODS);
        let minute = last.copied().unwrap_or(at_ms.div_euclid(MS_A_MINUTE));
        *self.intervals.entry(minute).or_default() += totals;
    }

    pub(crate) fn absorb(&mut self, later: Self) {
        later
            .rows
            .into_iter()
            .for_each(|entry| _ = self.add_request(entry));
        later
            .folded
            .into_iter()
            .for_each(|((minute, labels), sums)| self.fold(minute, labels, sums));
        later
            .intervals
            .into_iter()
            .for_each(|(minute, totals)| self.add_time(minute * MS_A_MINUTE, totals));
    }

    /// With a row or without.
    pub(crate) fn requests(&self) -> f64 {
        self.rows.len() as f64 + self.folded.values().map(|sums| sums.requests).sum::<f64>()
    }

    /// The log is the last place left for each tenant's totals.
    pub(crate) fn log_as_lost(&self, error: &dyn std::fmt::Display) {
        let mut tenants: BTreeMap<&str, Sums> = BTreeMap::new();
        let rows = self
            .rows
            .iter()
            .map(|entry| (&entry.labels, Sums::of(&entry.bill)));
        for (labels, sums) in rows.chain(
            self.folded
                .iter()
                .map(|((_, labels), sums)| (labels, *sums)),
        ) {
            *tenants.entry(&labels.tenant).or_default() += sums;
        }
        tracing::error!(
            "stopping with a ledger that can't be written ({error:#}); it lacks: {tenants:?}"
        );
    }

    fn fold(&mut self, minute: i64, labels: Labels, sums: Sums) {
        let last = self
            .folded
            .keys()
            .next_back()
            .filter(|_| self.folded.len() >= MOST_PERIODS);
        let minute = last.map_or(Level::Quarter.start_of(minute), |&(minute, _)| minute);
        *self.folded.entry((minute, labels)).or_default() += sums;
    }
}
