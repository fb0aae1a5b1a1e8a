//! One model's running totals on one device. Each amount enters here once, and goes on to the metrics,
//! the dashboard and the ledger.
//!
//! Whoever reads the totals first applies the backend's waiting reports. A step is reported before any
//! of its tokens leave, so a client never holds a token that the metrics lack.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};

use anyhow::Result;
use brim_ledger::{Entry, Recorder, Run};
use brim_meter::{Pace, Profile, State, Totals};
use tokio::sync::watch;

use crate::metrics::Histograms;
use crate::outcome::Outcome;
use crate::recent::RecentRequests;
use crate::reports::{Estimates, Report, SchedulerStats, StepStats};
use crate::settings::{Deployment, Terms};
use crate::stats::Stats;

/// How often the ledger is given the step-time model.
const PROFILE_PERIOD: Duration = Duration::from_secs(1);

pub struct Books {
    pub(crate) histograms: Histograms,
    terms: watch::Sender<Terms>,
    run: Option<Run>,
    /// The zero of the server's clock.
    started: Instant,
    /// Each with the time at which it was sent.
    reports: mpsc::Sender<(Duration, Report)>,
    is_retired: AtomicBool,
    /// Held while a scrape reads, so that its totals balance. The step thread never takes it.
    shared: Mutex<Shared>,
}

pub(crate) struct Shared {
    pub stats: Stats,
    pub recent_requests: RecentRequests,
    reports: mpsc::Receiver<(Duration, Report)>,
    /// When the ledger was last given the profile.
    profiled_at: Duration,
}

impl Books {
    pub(crate) fn open(
        deployment: Deployment,
        terms: Terms,
        started: Instant,
        ledger: Option<&Recorder>,
    ) -> Result<Self> {
        let histograms = Histograms::new(&deployment)?;
        let stats = Stats::new(deployment, terms.prices, started.elapsed());
        let (sender, reports) = mpsc::channel();
        Ok(Self {
            histograms,
            terms: watch::Sender::new(terms),
            run: ledger.map(|ledger| ledger.begin_run(stats.about())),
            started,
            reports: sender,
            is_retired: false.into(),
            shared: Mutex::new(Shared {
                stats,
                recent_requests: RecentRequests::default(),
                reports,
                profiled_at: Duration::ZERO,
            }),
        })
    }

    /// The server's clock.
    pub fn now(&self) -> Duration {
        self.started.elapsed()
    }

    pub fn configure(&self, terms: Terms) {
        let shared = &mut *self.catch_up();
        shared.stats.prices = terms.prices;
        self.save_profile(shared);
        self.terms.send_replace(terms);
    }

    /// `None` until the model's shape is known, and some steps have been timed.
    pub fn profile(&self) -> Option<Profile> {
        self.catch_up().stats.profile()
    }

    /// Takes them off the metrics and the dashboard. Open requests are still booked in the ledger.
    pub fn retire(&self) {
        self.is_retired.store(true, Relaxed);
    }

    pub fn describe(&self, deployment: Deployment, estimates: Estimates) {
        self.send(Report::Described((deployment, estimates).into()));
    }

    pub fn scheduler(&self, stats: SchedulerStats) {
        self.send(Report::Scheduler(stats));
    }

    pub fn step(&self, stats: StepStats) {
        self.send(Report::Step(stats.into()));
    }

    /// Says what busy time was spent on, and for whom.
    pub fn work(&self, totals: Totals, usd_by_tenant: Vec<(Arc<str>, f64)>) {
        self.send(Report::Work {
            totals,
            usd_by_tenant,
        });
    }

    pub fn engine_is_up(&self, is_up: bool) {
        self.send(Report::EngineIsUp(is_up));
    }

    pub(crate) fn send(&self, report: Report) {
        // The receiver is in `self`.
        let _ = self.reports.send((self.now(), report));
    }

    pub(crate) fn is_retired(&self) -> bool {
        self.is_retired.load(Relaxed)
    }

    pub(crate) fn terms(&self) -> Terms {
        *self.terms.borrow()
    }

    /// `committed` is called if and when the ledger holds the entry.
    pub(crate) fn add_request(
        &self,
        entry: Entry,
        outcome: Outcome,
        pace: &Pace,
        committed: impl FnOnce() + Send + 'static,
    ) {
        let (mut shared, now) = (self.catch_up(), self.now());
        self.histograms.add_request(&entry, pace);
        shared.recent_requests.add(&entry);
        let waste = (shared.stats).add_request(&entry, outcome, now, now - pace.arrived());
        if let Some(run) = &self.run {
            run.time(waste);
            run.request(entry, committed);
        }
    }

    /// Books `share` of the time since the device stopped reporting as idle.
    pub(crate) fn close(&self, share: f64) {
        let shared = &mut *self.catch_up();
        let (stats, now) = (&shared.stats, self.now());
        let seconds = share * now.saturating_sub(stats.booked_at).as_secs_f64();
        let power = stats.energy.power(State::Idle, &stats.prices);
        let rest = Totals::of_time(State::Idle, seconds, power, stats.prices.source);
        self.apply(shared, now, Report::Time(rest));
        self.save_profile(shared);
    }

    /// Locks the totals, and applies every report that was sent before the call.
    pub(crate) fn catch_up(&self) -> MutexGuard<'_, Shared> {
        let mut shared = self.shared.lock().unwrap_or_else(PoisonError::into_inner);
        let now = self.now();
        while let Ok((at, report)) = shared.reports.try_recv() {
            self.apply(&mut shared, at, report);
            // Or a fast step thread could keep a reader here for ever.
            if at > now {
                break;
            }
        }
        shared
    }

    fn apply(&self, shared: &mut Shared, at: Duration, report: Report) {
        let stats = &mut shared.stats;
        match report {
            Report::Time(totals) => {
                self.add_totals(stats, at, totals);
                stats.booked_at = at;
                if at > shared.profiled_at + PROFILE_PERIOD {
                    self.save_profile(shared);
                }
            }
            Report::Work {
                totals,
                usd_by_tenant,
            } => {
                for (tenant, usd) in usd_by_tenant {
                    stats.tenants.entry(tenant).or_default().busy_usd += usd;
                }
                stats.raise_peaks(&totals);
                self.add_totals(stats, at, totals);
            }
            Report::Counters {
                counters,
                energy,
                correction_joules,
            } => {
                (stats.counters, stats.energy) = (counters, energy);
                if correction_joules != 0.0 {
                    let correction = Totals {
                        correction_joules,
                        correction_usd: stats.prices.usd(0.0, correction_joules),
                        ..Totals::default()
                    };
                    self.add_totals(stats, at, correction);
                }
            }
            Report::Scheduler(scheduler) => stats.scheduler = scheduler,
            Report::Step(step) => {
                self.histograms.add_step(&step);
                let (ever, recent) = &mut stats.limits[step.limit];
                *ever += 1.0;
                recent.add(at, 1.0);
                stats.estimates = step.estimates;
            }
            Report::EngineIsUp(is_up) => {
                stats.engine_is_up = is_up;
                stats.engine_restarts += f64::from(is_up);
                stats.restarted_at = is_up.then_some(at);
            }
            Report::Described(described) => {
                stats.describe(described.0);
                stats.estimates = described.1;
                self.save_profile(shared);
            }
        }
    }

    fn add_totals(&self, stats: &mut Stats, at: Duration, totals: Totals) {
        stats.ever += totals;
        stats.recent.add(at, totals);
        self.run.iter().for_each(|run| run.time(totals));
    }

    fn save_profile(&self, shared: &mut Shared) {
        shared.profiled_at = shared.stats.booked_at;
        if let Some(run) = &self.run {
            run.describe(shared.stats.about());
        }
    }
}

impl Drop for Books {
    /// The ledger gets the last reports of a model that was removed.
    fn drop(&mut self) {
        if !self.shared.is_poisoned() {
            self.save_profile(&mut self.catch_up());
        }
    }
}
