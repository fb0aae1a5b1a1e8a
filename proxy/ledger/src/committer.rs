//! Commits on a thread of its own. Whatever arrives during one commit goes into the next.
//!
//! A commit for a receipt leaves out the runs that have only been idle. Every other commit has them all.

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::backlog::Backlog;
use crate::run::{RunKey, RunRecord};
use crate::writer::Writer;
use crate::{lock, now_ms};

/// How often a run is written when none of its requests ends. A crash loses this much of its time.
const QUIET_PERIOD: Duration = Duration::from_secs(5);
/// A commit that takes longer counts as failing, and a server that is stopping waits twice this.
pub const HUNG: Duration = Duration::from_secs(6);
const RETRY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Committer {
    pub state: Mutex<State>,
    pub wake: Condvar,
}

#[derive(Default)]
pub struct State {
    /// One that has ended stays until it is written.
    pub runs: BTreeMap<RunKey, RunRecord>,
    pub next_key: RunKey,
    /// Whether one has begun or ended since the last commit began.
    pub runs_have_changed: bool,
    pub backlog: Backlog,
    /// What is being written.
    pub in_hand: Arc<Backlog>,
    pub waiters: Vec<Box<dyn FnOnce() + Send>>,
    pub has_failed: bool,
    pub is_closing: bool,
    writing_since: Option<Instant>,
}

impl State {
    pub fn is_failing(&self) -> bool {
        self.has_failed
            || self
                .writing_since
                .is_some_and(|since| since.elapsed() > HUNG)
    }

    fn is_quiet(&self) -> bool {
        self.waiters.is_empty() && !self.runs_have_changed && !self.is_closing
    }

    /// Gives the runs that the next commit has, and takes their part of the backlog in hand.
    fn take_in_hand(&mut self, is_due: bool) -> Vec<RunRecord> {
        let takes_all = std::mem::take(&mut self.runs_have_changed) || is_due || self.is_closing;
        let keys = match takes_all {
            true => self.runs.keys().copied().collect(),
            false => self.backlog.active_runs(),
        };
        self.in_hand = Arc::new(self.backlog.take(&keys));
        keys.iter().map(|key| self.runs[key].clone()).collect()
    }
}

impl Committer {
    /// Returns once the state is closing, and what was left is written or logged as lost.
    pub fn write(&self, mut writer: Writer) {
        let (mut due_at, mut roll_up_at) = (Instant::now() + RETRY, Instant::now());
        loop {
            let pause = due_at.saturating_duration_since(Instant::now());
            let (mut state, _) = self
                .wake
                .wait_timeout_while(lock(&self.state), pause, |state| state.is_quiet())
                .unwrap_or_else(PoisonError::into_inner);
            let is_due = Instant::now() >= due_at;
            state.writing_since = Some(Instant::now());
            let (runs, taken_ms) = (state.take_in_hand(is_due), now_ms());
            let (in_hand, waiters) = (state.in_hand.clone(), std::mem::take(&mut state.waiters));
            let (has_all_runs, is_last) = (runs.len() == state.runs.len(), state.is_closing);
            drop(state);

            // The next start would begin a new file anyway.
            writer.may_create |= is_last;
            let is_idle = waiters.is_empty();
            let written = writer.commit(&runs, &in_hand, taken_ms);
            drop(in_hand);
            self.settle(&runs, &written, is_last);
            waiters
                .into_iter()
                .filter(|_| written.is_ok())
                .for_each(|committed| committed());
            if is_last {
                return;
            }
            if written.is_err() {
                due_at = Instant::now() + RETRY;
            } else if is_idle && !is_due {
                // A run began or ended, which is no sign that the server has time to spare.
                continue;
            } else if has_all_runs {
                due_at = Instant::now() + QUIET_PERIOD;
            }
            lock(&self.state).writing_since = Some(Instant::now());
            if written.is_ok() && Instant::now() >= roll_up_at {
                match writer.roll_up(now_ms()) {
                    Ok(true) => due_at = due_at.min(Instant::now() + Duration::from_millis(100)),
                    _ => roll_up_at = Instant::now() + QUIET_PERIOD,
                }
            }
            if is_idle {
                writer.tidy();
            }
            lock(&self.state).writing_since = None;
        }
    }

    fn settle(&self, runs: &[RunRecord], written: &Result<()>, is_last: bool) {
        let mut state = lock(&self.state);
        let in_hand = Arc::into_inner(std::mem::take(&mut state.in_hand)).unwrap_or_default();
        state.writing_since = None;
        let was_failing = std::mem::replace(&mut state.has_failed, written.is_err());
        let Err(error) = written else {
            for run in runs.iter().filter(|run| run.ended_ms.is_some()) {
                state.runs.remove(&run.key);
            }
            if was_failing {
                tracing::info!("the ledger is being written again");
            }
            return;
        };
        let later = std::mem::replace(&mut state.backlog, in_hand);
        state.backlog.absorb(later);
        if is_last {
            state.backlog.log_as_lost(error);
        } else if !was_failing {
            log_failure(error);
        }
        // A waiter may own a run, which takes the lock as it is dropped.
        let waiters = std::mem::take(&mut state.waiters);
        drop(state);
        drop(waiters);
    }
}

pub fn log_failure(error: &dyn std::fmt::Display) {
    tracing::error!(
        "can't write the ledger ({error:#}); keeping its records in memory, and trying each second"
    );
}
