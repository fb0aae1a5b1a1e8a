//! Totals since start-up, and the last few minutes' history.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use brim_ledger::{About, Entry, Sums};
use brim_meter::{EnergyMeter, MINUTE, Prices, Profile, Recent, State, TimeSource, Totals};
use brim_step::{Ceilings, Counters};

use crate::account::Account;
use crate::outcome::Outcome;
use crate::reports::{Estimates, SchedulerStats};
use crate::settings::Deployment;

/// How many ended requests the dashboard lists.
const LATEST: usize = 6;

#[derive(Clone, Default)]
pub struct TenantTotals {
    /// Over its requests that have ended.
    pub sums: Sums,
    pub outcomes: [f64; Outcome::NAMES.len()],
    /// The same without flex requests, which have no targets to miss.
    pub with_targets: [f64; Outcome::NAMES.len()],
    /// How many of those met both targets.
    pub on_target: f64,
    /// Its share of the steps so far, open requests included.
    pub busy_usd: f64,
}

pub struct Stats {
    pub deployment: Deployment,
    pub prices: Prices,
    pub ever: Totals,
    pub recent: Recent<Totals>,
    /// For each of `Deployment::step_limits`, the steps that it bounded: ever, and recently.
    pub limits: Vec<(f64, Recent<f64>)>,
    pub tenants: BTreeMap<Arc<str>, TenantTotals>,
    /// Newest first.
    pub latest: VecDeque<Entry>,
    pub counters: Counters,
    pub scheduler: SchedulerStats,
    /// A copy of the step thread's.
    pub energy: EnergyMeter,
    pub estimates: Estimates,
    /// The times from which, and up to which, device time is booked.
    pub opened_at: Duration,
    pub booked_at: Duration,
    pub engine_is_up: bool,
    pub engine_restarts: f64,
    pub restarted_at: Option<Duration>,
    /// The highest rates that any step has reached.
    fastest: Ceilings,
}

impl Stats {
    pub fn new(deployment: Deployment, prices: Prices, now: Duration) -> Self {
        Self {
            prices,
            ever: Totals::default(),
            recent: Recent::default(),
            limits: vec![Default::default(); deployment.step_limits.len()],
            tenants: BTreeMap::new(),
            latest: VecDeque::new(),
            counters: Counters::default(),
            scheduler: SchedulerStats::default(),
            energy: EnergyMeter::default(),
            estimates: Estimates::default(),
            opened_at: now,
            booked_at: now,
            engine_is_up: true,
            engine_restarts: 0.0,
            restarted_at: None,
            fastest: Ceilings {
                flops_per_second: 0.0,
                bytes_per_second: 0.0,
            },
            deployment,
        }
    }

    pub fn describe(&mut self, deployment: Deployment) {
        (self.limits).resize_with(deployment.step_limits.len(), Default::default);
        self.deployment = deployment;
        self.raise_peaks(&Totals::default());
    }

    /// A probe gives only a lower bound. It runs once, perhaps beside a neighbour, and it keeps out of
    /// the caches, which may hold part of a small model. So a step that beats it sets the peak.
    pub fn raise_peaks(&mut self, step: &Totals) {
        let (seconds, fastest) = (step.prompt_seconds + step.output_seconds, &mut self.fastest);
        if seconds > 0.0 && step.time_source() == TimeSource::Measured {
            fastest.flops_per_second = fastest.flops_per_second.max(step.flops / seconds);
            fastest.bytes_per_second = fastest.bytes_per_second.max(step.bytes / seconds);
        }
        if let Some((peaks, "probe")) = &mut self.deployment.peaks {
            peaks.flops_per_second = peaks.flops_per_second.max(fastest.flops_per_second);
            peaks.bytes_per_second = peaks.bytes_per_second.max(fastest.bytes_per_second);
        }
    }

    /// A tenant's totals start at zero here, so that its first request shows as a rise.
    pub fn add_tenants(&mut self, tenants: &[Account]) {
        let everyone = tenants.is_empty().then(Account::default);
        for Account { tenant, .. } in tenants.iter().chain(&everyone) {
            self.tenants.entry(tenant.clone()).or_default();
        }
    }

    /// Gives the request's wasted FLOPs, which are known only now that it has ended.
    pub fn add_request(
        &mut self,
        entry: &Entry,
        outcome: Outcome,
        now: Duration,
        age: Duration,
    ) -> Totals {
        let sums = Sums::of(entry);
        let tenant = self.tenants.entry(entry.labels.tenant.clone()).or_default();
        tenant.sums += sums;
        tenant.outcomes[outcome as usize] += 1.0;
        if entry.has_targets() {
            tenant.with_targets[outcome as usize] += 1.0;
            tenant.on_target += f64::from(entry.bill.receipt.targets_met);
        }
        self.latest.truncate(LATEST - 1);
        self.latest.push_front(entry.clone());
        let waste = Totals {
            wasted_flops: sums.wasted_flops(),
            ..Totals::default()
        };
        self.ever += waste;
        // A request that ran for longer than a minute puts only a minute's share in the history.
        let share = MINUTE.div_duration_f64(age).min(1.0);
        self.recent.add(now, waste * share);
        waste
    }

    /// For the ledger.
    pub fn about(&self) -> About {
        let deployment = self.deployment.clone();
        About {
            model: deployment.model,
            device: deployment.device,
            place: deployment.place,
            revision: deployment.revision,
            asked_revision: deployment.asked_revision,
            prices: self.prices,
            profile: self.profile(),
        }
    }

    pub fn profile(&self) -> Option<Profile> {
        let deployment = &self.deployment;
        let [busy, idle] =
            [State::Busy, State::Idle].map(|state| self.energy.power(state, &self.prices));
        let shape = Some(deployment.shape).filter(|shape| shape.is_known())?;
        // An upstream is not timed at start-up.
        if deployment.time_source == TimeSource::Estimated && self.ever.steps == 0.0 {
            return None;
        }
        let reached = || self.estimates.typical.peaks(&shape);
        Some(Profile {
            format_version: Profile::FORMAT_VERSION,
            model: deployment.model.clone(),
            device: deployment.device.clone(),
            is_gpu: deployment.is_gpu,
            shape,
            precision: deployment.precision,
            time_source: deployment.time_source,
            capacity: deployment.capacity?,
            peaks: deployment.peaks.map_or_else(reached, |peaks| peaks.0),
            steps: self.ever.steps as u64,
            step_seconds: self.estimates.typical,
            drift: self.estimates.drift,
            stall_seconds: self.ever.stalled_seconds / self.ever.steps.max(1.0),
            step_error: self.estimates.median_error,
            usd_per_hour: busy.usd_per_second * 3600.0,
            price_source: self.prices.source,
            idle_watts: idle.watts,
            busy_watts: busy.watts,
            energy_source: busy.source,
        })
    }
}
