//! A copy of how the server stands now, for a page to draw with no lock held.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use brim_ledger::Entry;
use brim_meter::{RECENT, Totals};
use brim_step::Counters;

use crate::accounting::Accounting;
use crate::metrics::LOG_LINES_DROPPED;
use crate::quota::Budget;
use crate::reports::SchedulerStats;
use crate::settings::{Deployment, Terms};

pub struct Status {
    pub models: Vec<ModelStatus>,
    /// By tenant.
    pub budgets: Vec<(Arc<str>, Budget)>,
    /// Why the config file is not the one in use.
    pub rejected_config: Option<String>,
    /// If the ledger is failing, the requests that it lacks.
    pub unwritten_requests: Option<f64>,
    pub log_lines_dropped: u64,
    /// In the last five minutes.
    pub wrong_keys: f64,
}

/// One model on one device.
pub struct ModelStatus {
    pub deployment: Deployment,
    pub terms: Terms,
    pub scheduler: SchedulerStats,
    pub counters: Counters,
    pub engine_is_up: bool,
    /// How long ago a lost engine last came back.
    pub since_restart: Option<Duration>,
    /// These two are of the last five minutes.
    pub time: Totals,
    /// Each of `Deployment::step_limits`, in words, with the steps that it bounded.
    pub limits: Vec<(&'static str, f64)>,
    /// Newest first.
    pub latest: Vec<Entry>,
}

impl Accounting {
    pub fn status(&self) -> Status {
        let now = self.now();
        let models = self.books().into_iter().map(|books| {
            let stats = &books.catch_up().stats;
            let limits = stats.deployment.step_limits.iter().zip(&stats.limits);
            ModelStatus {
                deployment: stats.deployment.clone(),
                terms: books.terms(),
                scheduler: stats.scheduler,
                counters: stats.counters,
                engine_is_up: stats.engine_is_up,
                since_restart: stats.restarted_at.map(|at| now.saturating_sub(at)),
                time: stats.recent.last(RECENT, now),
                limits: Vec::from_iter(
                    limits.map(|(&(_, words), (_, steps))| (words, steps.last(RECENT, now))),
                ),
                latest: stats.latest.iter().cloned().collect(),
            }
        });
        let failing = self.ledger().filter(|ledger| ledger.is_failing());
        Status {
            models: models.collect(),
            budgets: self.all_budgets(),
            rejected_config: self.rejected_config.borrow().clone(),
            unwritten_requests: failing.map(|ledger| ledger.unwritten_requests()),
            log_lines_dropped: LOG_LINES_DROPPED.load(Relaxed),
            wrong_keys: self.unauthorized.borrow().1.last(RECENT, now),
        }
    }
}
