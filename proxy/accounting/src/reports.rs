//! What a backend tells a model's books as it runs. Reports go down a channel, and share no lock with
//! any reader, so a scrape can't delay a step.

use std::sync::Arc;
use std::time::Duration;

use brim_meter::{EnergyMeter, StepTime, Totals};
use brim_step::Counters;

use crate::settings::Deployment;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SchedulerStats {
    pub running: usize,
    /// Queued, preempted or paused.
    pub waiting: usize,
    /// Of those, the ones that can no longer meet their TTFT target. Flex has none.
    pub late: usize,
    /// The share of the KV pool that requests hold. An upstream may not tell it.
    pub kv_usage: Option<f64>,
    /// Since start-up.
    pub preemptions: u64,
    /// The step size past which tokens are no cheaper.
    pub enough_tokens: usize,
    /// For fuller batches, since start-up.
    pub waited: Duration,
}

/// The step-time model, and how close its predictions have been.
#[derive(Clone, Copy, Debug)]
pub struct Estimates {
    pub step_time: StepTime,
    /// The same over minutes, and the relative standard deviation around that.
    pub typical: StepTime,
    pub drift: f64,
    pub median_error: f64,
    pub last_error: f64,
    /// What a prediction is multiplied by before it is held against a deadline.
    pub margin: f64,
}

impl Default for Estimates {
    /// Before any step has been timed.
    fn default() -> Self {
        Self {
            step_time: StepTime::default(),
            typical: StepTime::default(),
            drift: 0.0,
            median_error: 0.0,
            last_error: 0.0,
            margin: 1.0,
        }
    }
}

pub struct StepStats {
    pub tokens: usize,
    pub sequences: usize,
    /// Infinite if no deadline applied.
    pub budget_seconds: f64,
    pub budget_tokens: usize,
    /// Why it took no more work, as an index into `Deployment::step_limits`.
    pub limit: usize,
    pub estimates: Estimates,
}

pub(crate) enum Report {
    Time(Totals),
    /// What busy time was spent on.
    Work {
        totals: Totals,
        usd_by_tenant: Vec<(Arc<str>, f64)>,
    },
    Counters {
        counters: Counters,
        energy: EnergyMeter,
        /// The energy counter's joules less those booked.
        correction_joules: f64,
    },
    Scheduler(SchedulerStats),
    Step(Box<StepStats>),
    EngineIsUp(bool),
    Described(Box<(Deployment, Estimates)>),
}
