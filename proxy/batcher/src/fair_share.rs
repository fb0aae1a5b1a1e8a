//! Weighted fair sharing: each tenant's recent use of the device, against its share.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use crate::request::{Class, Tenant};

/// The time constant with which past usage decays.
const DECAY_SECONDS: f64 = 10.0;
/// The backlog counts this many times over, so that a flood of requests shows in its first second.
const BACKLOG_WEIGHT: f64 = 4.0;
/// A tenant that uses less of its share than this may push others' tokens out of a step.
const MAY_PREEMPT_BELOW: f64 = 0.9;

pub type TenantId = usize;

/// Scheduling priority: the smallest value is the top rank. A tenant's share counts before the
/// request's class, so the priority class can't get a tenant more than its share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub is_flex: bool,
    pub over_share: bool,
    class: Class,
}

#[derive(Default)]
struct TenantState {
    name: Arc<str>,
    weight: f64,
    last_step_seconds: f64,
    /// Decayed device seconds, for interactive and for flex requests. The two never compete.
    seconds: [f64; 2],
    /// The device time that its unfinished interactive requests were expected to take.
    backlog: Duration,
    is_over_share: bool,
    may_preempt: bool,
}

impl TenantState {
    fn usage(&self) -> f64 {
        self.seconds[0] / self.weight
    }

    /// Usage plus backlog, for each unit of weight.
    fn demand(&self) -> f64 {
        (self.seconds[0] + BACKLOG_WEIGHT * self.backlog.as_secs_f64()) / self.weight
    }
}

#[derive(Default)]
pub struct FairShare {
    ids: HashMap<Arc<str>, TenantId>,
    tenants: Vec<TenantState>,
    decayed_at: f64,
}

fn usage_index(class: Class) -> usize {
    (class == Class::Flex).into()
}

impl FairShare {
    /// Adds the tenant if it is new, and updates its weight.
    pub fn register(&mut self, Tenant { name, weight }: &Tenant) -> TenantId {
        let id = *self.ids.entry(name.clone()).or_insert(self.tenants.len());
        self.tenants.resize_with(self.ids.len(), Default::default);
        (self.tenants[id].name, self.tenants[id].weight) = (name.clone(), *weight);
        id
    }

    pub fn add_backlog(&mut self, (id, expected_time): (TenantId, Duration)) {
        self.tenants[id].backlog += expected_time;
    }

    pub fn remove_backlog(&mut self, (id, expected_time): (TenantId, Duration)) {
        self.tenants[id].backlog -= expected_time;
    }

    pub fn add_usage(&mut self, id: TenantId, class: Class, seconds: f64) {
        self.tenants[id].seconds[usage_index(class)] += seconds;
        self.tenants[id].last_step_seconds += seconds;
    }

    /// Each tenant's device seconds since the last call to `advance`.
    pub fn last_step(&self) -> impl Iterator<Item = (&str, f64)> {
        let served = self.tenants.iter().filter(|t| t.last_step_seconds > 0.0);
        served.map(|tenant| (&*tenant.name, tenant.last_step_seconds))
    }

    /// Decays usage up to `now`, and works out who is over their share.
    pub fn advance(&mut self, now: f64) {
        let kept = ((self.decayed_at - now) / DECAY_SECONDS).min(0.0).exp();
        self.decayed_at = now;
        let (mut active_weight, mut heaviest) = (0.0, (0.0, 0.0));
        for tenant in &mut self.tenants {
            tenant.last_step_seconds = 0.0;
            tenant.seconds = tenant.seconds.map(|seconds| seconds * kept);
            if !tenant.backlog.is_zero() {
                active_weight += tenant.weight;
            }
            if tenant.demand() > heaviest.0 {
                heaviest = (tenant.demand(), tenant.usage());
            }
        }
        for tenant in &mut self.tenants {
            // A tenant that is alone has no share to pass.
            let share = if active_weight > tenant.weight {
                DECAY_SECONDS / active_weight
            } else {
                f64::INFINITY
            };
            // A light tenant's backlog may be caused by the heaviest tenant, so it is not counted.
            let counts_backlog = tenant.demand() > heaviest.0 / 2.0 || tenant.usage() > heaviest.1;
            let load = match counts_backlog {
                true => tenant.demand(),
                false => tenant.usage(),
            };
            tenant.is_over_share = load > share;
            tenant.may_preempt =
                !tenant.is_over_share && tenant.usage() < MAY_PREEMPT_BELOW * share;
        }
    }

    pub fn weight(&self, id: TenantId) -> f64 {
        self.tenants[id].weight
    }

    /// Device time for each unit of weight.
    pub fn usage(&self, id: TenantId, class: Class) -> f64 {
        self.tenants[id].seconds[usage_index(class)] / self.weight(id)
    }

    pub fn rank(&self, id: TenantId, class: Class) -> Rank {
        let is_flex = class == Class::Flex;
        Rank {
            is_flex,
            over_share: !is_flex && self.tenants[id].is_over_share,
            class,
        }
    }

    /// Only a tenant well within its share may, or two at their shares would keep stalling each other.
    pub fn may_preempt(&self, id: TenantId) -> bool {
        self.tenants[id].may_preempt
    }
}
