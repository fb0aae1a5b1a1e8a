//! The step thread's end of accounting. It prices time as it passes, and sends what happened down a
//! channel. It shares no lock with any reader, so a scrape can't delay a step.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use brim_meter::{EnergyMeter, Power, Prices, State, StepTime, Totals, Typical};
use brim_step::{Counter, Counters};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SchedulerStats {
    pub running: usize,
    /// Queued, preempted or paused.
    pub waiting: usize,
    pub held_blocks: usize,
    /// Since start-up.
    pub preemptions: u64,
    /// The step size past which tokens are no cheaper.
    pub enough_tokens: usize,
}

/// The step-time model, and how close its predictions have been.
#[derive(Clone, Copy, Debug)]
pub struct Estimates {
    pub step_time: StepTime,
    pub typical: Typical,
    pub median_error: f64,
    pub last_error: f64,
    /// What a prediction is multiplied by before it is held against a deadline.
    pub margin: f64,
}

pub struct StepStats {
    pub tokens: usize,
    pub sequences: usize,
    /// Infinite if no deadline applied.
    pub budget_seconds: f64,
    pub budget_tokens: usize,
    /// Why it took no more work, as an index into `Deployment::step_limits`.
    pub limit: usize,
    pub totals: Totals,
    pub usd_by_tenant: Vec<(Arc<str>, f64)>,
    pub estimates: Estimates,
}

pub(crate) enum Report {
    Time(Totals),
    Counters {
        counters: Counters,
        energy: EnergyMeter,
        /// The energy counter's joules less those booked.
        correction_joules: f64,
    },
    Scheduler(SchedulerStats),
    Step(Box<StepStats>),
    EngineIsUp(bool),
}

pub struct StepReporter {
    pub(crate) started: Instant,
    /// Each with the time at which it was sent.
    pub(crate) reports: Sender<(Duration, Report)>,
    pub(crate) new_prices: Receiver<Prices>,
    pub(crate) prices: Prices,
    pub(crate) energy: EnergyMeter,
    /// As last sent.
    pub(crate) scheduler: SchedulerStats,
}

impl StepReporter {
    /// The zero of the server's clock.
    pub fn started(&self) -> Instant {
        self.started
    }

    pub fn now(&self) -> Duration {
        self.started.elapsed()
    }

    /// Books `elapsed` as spent in `state`, and gives the power that it was booked at.
    pub fn time(&mut self, state: State, elapsed: Duration) -> Power {
        self.prices = self.new_prices.try_iter().last().unwrap_or(self.prices);
        let seconds = elapsed.as_secs_f64();
        let power = self.energy.spend(state, seconds, &self.prices);
        let totals = Totals::of_time(state, seconds, power, self.prices.source);
        self.send(Report::Time(totals));
        power
    }

    pub fn counters(&mut self, counters: Counters) {
        let joules = counters[Counter::EnergyJoules as usize].map(|reading| reading.value);
        let correction_joules = self.energy.observe(joules, &self.prices);
        self.send(Report::Counters {
            counters,
            energy: self.energy.clone(),
            correction_joules,
        });
    }

    pub fn scheduler(&mut self, stats: SchedulerStats) {
        if std::mem::replace(&mut self.scheduler, stats) != stats {
            self.send(Report::Scheduler(stats));
        }
    }

    pub fn step(&self, stats: StepStats) {
        self.send(Report::Step(stats.into()));
    }

    pub fn engine_is_up(&self, is_up: bool) {
        self.send(Report::EngineIsUp(is_up));
    }

    fn send(&self, report: Report) {
        // It fails only once the server has stopped.
        let _ = self.reports.send((self.now(), report));
    }
}
