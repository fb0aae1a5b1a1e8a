//! The server's running totals. Each amount enters here once, and goes on to the metrics, the
//! dashboard and the ledger.
//!
//! Whoever reads the totals first applies the step thread's waiting reports. A step is reported
//! before any of its tokens leave, so a client never holds a token that the metrics lack.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Result;
use brim_backend::{Error, ErrorKind};
use brim_ledger::{Entry, Recorder};
use brim_meter::{EnergyMeter, Pace, Prices, Profile, State, StepTime, Totals};
use tokio::sync::watch;

use crate::metrics::{self, Histograms};
use crate::outcome::Outcome;
use crate::quota::QuotaUsage;
use crate::reporter::{Report, StepReporter};
use crate::settings::{Deployment, Settings};
use crate::stats::Stats;
use crate::traces::Traces;

/// How often reports are applied when nobody reads, to keep the channel short and the ledger current.
const CATCH_UP_PERIOD: Duration = Duration::from_millis(50);
/// How often the ledger is given the step-time model.
const PROFILE_PERIOD: Duration = Duration::from_secs(1);

pub struct Accounting {
    pub(crate) deployment: Deployment,
    pub(crate) quotas: QuotaUsage,
    pub(crate) traces: Option<Traces>,
    /// True once open requests must give up. Each request's tracker holds a receiver.
    pub(crate) closing: watch::Sender<bool>,
    settings: watch::Sender<Arc<Settings>>,
    new_prices: mpsc::Sender<Prices>,
    ledger: Option<Arc<Recorder>>,
    histograms: Histograms,
    started: Instant,
    /// It applies reports when nobody reads, and ends before this is dropped only by a panic.
    thread: OnceLock<JoinHandle<()>>,
    /// Held while a scrape reads, so that its totals balance. The step thread never takes it.
    shared: Mutex<Shared>,
}

struct Shared {
    reports: mpsc::Receiver<(Duration, Report)>,
    stats: Stats,
    /// When the ledger was last given the profile.
    profiled_at: Duration,
}

impl Accounting {
    /// The reporter is for the step thread.
    pub fn start(
        deployment: Deployment,
        settings: Settings,
        ledger: Option<brim_ledger::Options>,
    ) -> Result<(Arc<Self>, StepReporter)> {
        let prices = settings.prices;
        let mut stats = Stats::new(&deployment, prices);
        stats.configure(&settings);
        let open = |options| Recorder::start(options, prices, stats.profile(&deployment));
        let ledger = ledger.map(open).transpose()?;
        let quotas = match &ledger {
            Some(ledger) => QuotaUsage::from_ledger(ledger, prices.rates.is_some())?,
            None => QuotaUsage::default(),
        };
        let histograms = Histograms::new(&deployment.model)?;

        let (report_sender, reports) = mpsc::channel();
        let (price_sender, new_prices) = mpsc::channel();
        let reporter = StepReporter {
            started: Instant::now(),
            reports: report_sender,
            new_prices,
            prices,
            energy: EnergyMeter::default(),
            scheduler: deployment.scheduler,
        };
        let accounting = Arc::new(Self {
            deployment,
            quotas,
            traces: Traces::from_environment()?,
            closing: watch::Sender::new(false),
            settings: watch::Sender::new(settings.into()),
            new_prices: price_sender,
            ledger: ledger.map(Arc::new),
            histograms,
            started: reporter.started,
            thread: OnceLock::new(),
            shared: Mutex::new(Shared {
                reports,
                stats,
                profiled_at: Duration::ZERO,
            }),
        });
        let weak = Arc::downgrade(&accounting);
        let thread = std::thread::Builder::new().name("brim-accounting".into());
        let thread = thread.spawn(move || {
            while let Some(accounting) = weak.upgrade() {
                drop(accounting.catch_up());
                accounting.histograms.run_upkeep();
                drop(accounting);
                std::thread::sleep(CATCH_UP_PERIOD);
            }
        })?;
        accounting.thread.get_or_init(|| thread);
        Ok((accounting, reporter))
    }

    pub fn configure(&self, settings: Settings) {
        let shared = &mut *self.catch_up();
        shared.stats.configure(&settings);
        let _ = self.new_prices.send(settings.prices);
        self.save_profile(shared);
        self.settings.send_replace(settings.into());
    }

    pub fn count_failed_reload(&self) {
        self.catch_up().stats.reload_failed = true;
    }

    pub fn count_unauthorized(&self) {
        self.catch_up().stats.unauthorized += 1.0;
    }

    pub fn ledger(&self) -> Option<Arc<Recorder>> {
        self.ledger.clone()
    }

    /// Fails once a thread that keeps the books has died.
    pub fn check_live(&self) -> Result<(), Error> {
        if self.thread.get().is_some_and(JoinHandle::is_finished) {
            let message = "the accounting thread has died; see the server's log";
            return Err(Error::new(ErrorKind::Stopping, message));
        }
        if self.ledger.as_deref().is_some_and(Recorder::has_died) {
            let message = "the ledger's thread has died; see the server's log";
            return Err(Error::new(ErrorKind::Stopping, message));
        }
        Ok(())
    }

    /// Fails while requests must be refused because their receipts can't be stored.
    pub fn check_ledger(&self) -> Result<(), Error> {
        if self.settings().needs_ledger && self.ledger_is_failing() {
            let message = "the server can't write its ledger, and takes no request until it can";
            return Err(Error::new(ErrorKind::LedgerFailing, message));
        }
        Ok(())
    }

    pub fn profile(&self) -> Profile {
        self.catch_up().stats.profile(&self.deployment)
    }

    /// In Prometheus's text format.
    pub fn metrics(&self) -> String {
        let shared = self.catch_up();
        let (deployment, ledger, now) = (&self.deployment, self.ledger.as_deref(), self.now());
        let page = metrics::page(deployment, &self.settings(), &shared.stats, ledger, now);
        let histograms = self.histograms.render();
        drop(shared);
        page.render(&histograms)
    }

    /// Only the gauges that routers poll. They say nothing of tenants or money.
    pub fn router_metrics(&self) -> String {
        let scheduler = self.catch_up().stats.scheduler;
        metrics::router_page(&self.deployment, scheduler).render("")
    }

    /// The requests that are not booked yet.
    pub fn open_requests(&self) -> usize {
        self.closing.receiver_count()
    }

    /// Resolves when no request is open.
    pub async fn drained(&self) {
        self.closing.closed().await;
    }

    /// Tells open requests to give up, and to book what they have used so far.
    pub fn abandon_requests(&self) {
        self.closing.send_replace(true);
    }

    /// Writes what the ledger and the trace collector still lack. It blocks on the disk and the network.
    pub fn close(&self) {
        let mut shared = self.catch_up();
        let (stats, now) = (&shared.stats, self.now());
        let seconds = now.saturating_sub(stats.booked_at).as_secs_f64();
        let power = stats.energy.power(State::Idle, &stats.prices);
        let rest = Totals::of_time(State::Idle, seconds, power, stats.prices.source);
        self.apply(&mut shared, now, Report::Time(rest));
        self.save_profile(&mut shared);
        drop(shared);
        self.ledger.iter().for_each(|ledger| ledger.close());
        self.traces.iter().for_each(Traces::close);
    }

    /// The server's clock.
    pub(crate) fn now(&self) -> Duration {
        self.started.elapsed()
    }

    pub(crate) fn settings(&self) -> Arc<Settings> {
        self.settings.borrow().clone()
    }

    pub(crate) fn ledger_is_failing(&self) -> bool {
        self.ledger.as_deref().is_some_and(Recorder::is_failing)
    }

    pub(crate) fn step_time(&self) -> StepTime {
        self.catch_up().stats.estimates.step_time
    }

    pub(crate) fn busy_usd_per_second(&self) -> f64 {
        let stats = &self.catch_up().stats;
        let power = stats.energy.power(State::Busy, &stats.prices);
        power.usd_per_second
    }

    pub(crate) fn snapshot(&self) -> Stats {
        self.catch_up().stats.clone()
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
        let waste = (shared.stats).add_request(&entry, outcome, now, now - pace.arrived());
        if let Some(ledger) = &self.ledger {
            ledger.time(waste);
            ledger.request(entry, committed);
        }
    }

    /// Locks the totals, and applies every report that was sent before the call.
    fn catch_up(&self) -> MutexGuard<'_, Shared> {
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
                for (tenant, usd) in &step.usd_by_tenant {
                    stats.tenants.entry(tenant.clone()).or_default().busy_usd += usd;
                }
                self.add_totals(stats, at, step.totals);
                let (ever, recent) = &mut stats.limits[step.limit];
                *ever += 1.0;
                recent.add(at, 1.0);
                stats.estimates = step.estimates;
            }
            Report::EngineIsUp(is_up) => {
                stats.engine_is_up = is_up;
                stats.engine_restarts += f64::from(is_up);
            }
        }
    }

    fn add_totals(&self, stats: &mut Stats, at: Duration, totals: Totals) {
        stats.ever += totals;
        stats.recent.add(at, totals);
        self.ledger.iter().for_each(|ledger| ledger.time(totals));
    }

    fn save_profile(
        &self,
        Shared {
            stats, profiled_at, ..
        }: &mut Shared,
    ) {
        *profiled_at = stats.booked_at;
        if let Some(ledger) = &self.ledger {
            ledger.describe(stats.prices, stats.profile(&self.deployment));
        }
    }
}
