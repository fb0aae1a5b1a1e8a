//! What is yet to be written, of all runs together. However long the disk stays full, it gives up
//! detail, never a total.

use std::collections::{BTreeMap, BTreeSet};

use brim_meter::Totals;

use crate::entry::{Entry, Labels};
use crate::level::Level;
use crate::run::RunKey;
use crate::schema::MS_A_MINUTE;
use crate::sums::Sums;

/// Past this many, a request is kept only in its tenant's totals.
pub const MOST_ROWS: usize = 10_000;
/// Past this many minutes or totals, later amounts are booked to the last one's time.
const MOST_PERIODS: usize = 10_000;

#[derive(Debug, Default)]
pub struct Backlog {
    pub(crate) rows: Vec<(RunKey, Entry)>,
    /// By quarter hour.
    pub(crate) folded: BTreeMap<(i64, RunKey, Labels), Sums>,
    /// By minute.
    pub(crate) intervals: BTreeMap<(i64, RunKey), Totals>,
}

impl Backlog {
    /// Says whether it keeps a row of its own.
    pub fn add_request(&mut self, run: RunKey, entry: Entry) -> bool {
        // Refusals that are retried must not take the room of requests that cost something.
        let has_room = self.rows.len()
            < if entry.bill.receipt.device_seconds > 0.0 {
                MOST_ROWS
            } else {
                MOST_ROWS / 2
            };
        match has_room {
            true => self.rows.push((run, entry)),
            false => self.fold(
                entry.ended_ms.div_euclid(MS_A_MINUTE),
                run,
                entry.labels.without_detail(),
                Sums::of(&entry),
            ),
        }
        has_room
    }

    pub fn add_time(&mut self, run: RunKey, at_ms: i64, totals: Totals) {
        let last = self
            .intervals
            .keys()
            .next_back()
            .filter(|_| self.intervals.len() >= MOST_PERIODS);
        let minute = last.map_or(at_ms.div_euclid(MS_A_MINUTE), |&(minute, _)| minute);
        *self.intervals.entry((minute, run)).or_default() += totals;
    }

    /// Those that have more to write than idle time.
    pub(crate) fn active_runs(&self) -> BTreeSet<RunKey> {
        let working = (self.intervals.iter())
            .filter(|(_, totals)| totals.seconds() > totals.idle_seconds)
            .map(|((_, run), _)| *run);
        (self.rows.iter().map(|(run, _)| *run))
            .chain(self.folded.keys().map(|(_, run, _)| *run))
            .chain(working)
            .collect()
    }

    /// The part of these runs, which must include the [active](Self::active_runs) ones.
    pub(crate) fn take(&mut self, runs: &BTreeSet<RunKey>) -> Self {
        let mut taken = std::mem::take(self);
        (taken.intervals, self.intervals) = std::mem::take(&mut taken.intervals)
            .into_iter()
            .partition(|((_, run), _)| runs.contains(run));
        taken
    }

    pub(crate) fn absorb(&mut self, later: Self) {
        for (run, entry) in later.rows {
            self.add_request(run, entry);
        }
        for ((minute, run, labels), sums) in later.folded {
            self.fold(minute, run, labels, sums);
        }
        for ((minute, run), totals) in later.intervals {
            self.add_time(run, minute * MS_A_MINUTE, totals);
        }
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
            .map(|(_, entry)| (&entry.labels, Sums::of(entry)));
        for (labels, sums) in rows.chain(
            self.folded
                .iter()
                .map(|((_, _, labels), sums)| (labels, *sums)),
        ) {
            *tenants.entry(&labels.tenant).or_default() += sums;
        }
        tracing::error!(
            "stopping with a ledger that can't be written ({error:#}); it lacks: {tenants:?}"
        );
    }

    fn fold(&mut self, minute: i64, run: RunKey, labels: Labels, sums: Sums) {
        let last = self
            .folded
            .keys()
            .next_back()
            .filter(|_| self.folded.len() >= MOST_PERIODS);
        let minute = last.map_or(Level::Quarter.start_of(minute), |&(minute, ..)| minute);
        *self.folded.entry((minute, run, labels)).or_default() += sums;
    }
}
