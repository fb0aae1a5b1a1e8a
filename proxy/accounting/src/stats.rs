//! Totals since start-up, and the last few minutes' history.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use brim_ledger::{Entry, Sums};
use brim_meter::{EnergyMeter, MINUTE, Prices, Profile, Recent, State, Totals};
use brim_step::{Counters, DeviceKind, Handshake};

use crate::account::{Account, ServiceTier};
use crate::outcome::Outcome;
use crate::reporter::{Estimates, SchedulerStats};
use crate::settings::{Deployment, Settings};

/// How many ended requests the dashboard draws on.
const LATEST: usize = 500;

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

#[derive(Clone)]
pub struct Stats {
    pub prices: Prices,
    pub ever: Totals,
    pub recent: Recent<Totals>,
    /// For each of `Deployment::step_limits`, the steps that it bounded: ever, and recently.
    pub limits: Vec<(f64, Recent<f64>)>,
    pub tenants: BTreeMap<Arc<str>, TenantTotals>,
    /// Requests with no valid key, which belong to no tenant.
    pub unauthorized: f64,
    /// Newest first.
    pub latest: VecDeque<Entry>,
    pub counters: Counters,
    pub scheduler: SchedulerStats,
    /// A copy of the step thread's.
    pub energy: EnergyMeter,
    pub estimates: Estimates,
    /// The time up to which device time is booked.
    pub booked_at: Duration,
    pub reload_failed: bool,
    pub engine_is_up: bool,
    pub engine_restarts: f64,
}

/// Flex waits by design.
pub fn has_targets(entry: &Entry) -> bool {
    &*entry.labels.class != ServiceTier::Flex.name()
}

impl Stats {
    pub fn new(deployment: &Deployment, prices: Prices) -> Self {
        Self {
            prices,
            ever: Totals::default(),
            recent: Recent::default(),
            limits: vec![Default::default(); deployment.step_limits.len()],
            tenants: BTreeMap::new(),
            latest: VecDeque::new(),
            counters: Counters::default(),
            scheduler: deployment.scheduler,
            energy: EnergyMeter::default(),
            estimates: deployment.estimates,
            booked_at: Duration::ZERO,
            unauthorized: 0.0,
            reload_failed: false,
            engine_is_up: true,
            engine_restarts: 0.0,
        }
    }

    /// A tenant's totals start at zero here, so that its first request shows as a rise.
    pub fn configure(&mut self, settings: &Settings) {
        (self.prices, self.reload_failed) = (settings.prices, false);
        let everyone = (settings.tenants.is_empty()).then(|| Account::default().tenant);
        for tenant in settings.tenants.iter().chain(&everyone) {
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
        let sums = Sums::of(&entry.bill);
        let tenant = self.tenants.entry(entry.labels.tenant.clone()).or_default();
        tenant.sums += sums;
        tenant.outcomes[outcome as usize] += 1.0;
        if has_targets(entry) {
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

    pub fn profile(&self, deployment: &Deployment) -> Profile {
        let Handshake {
            shape,
            capacity,
            device,
            ..
        } = &deployment.engine;
        let [busy, idle] =
            [State::Busy, State::Idle].map(|state| self.energy.power(state, &self.prices));
        Profile {
            format_version: Profile::FORMAT_VERSION,
            model: deployment.model.clone(),
            device: device.name.clone(),
            is_gpu: matches!(device.kind, DeviceKind::Gpu { .. }),
            shape: *shape,
            capacity: *capacity,
            peaks: device.peaks().0,
            steps: self.ever.steps as u64,
            step_seconds: self.estimates.typical.step_time(),
            drift: self.estimates.typical.drift(),
            stall_seconds: self.ever.stalled_seconds / self.ever.steps.max(1.0),
            step_error: self.estimates.median_error,
            usd_per_hour: busy.usd_per_second * 3600.0,
            price_source: self.prices.source,
            idle_watts: idle.watts,
            busy_watts: busy.watts,
            energy_source: busy.source,
        }
    }
}
