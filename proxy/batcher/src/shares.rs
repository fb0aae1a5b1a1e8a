//! Each tenant's recent use of the device, against the share that its weight gives it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use crate::request::{Class, Tenant};
use crate::sequence::Sequence;

/// Seconds over which use fades.
const MEMORY: f64 = 10.0;
/// A tenant that uses less of its share than this may push others' tokens out of a step.
const WELL_WITHIN: f64 = 0.9;

pub type AccountId = usize;

/// Who goes first: the least. A class can't buy a tenant more than its share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub is_flex: bool,
    pub over_share: bool,
    class: Class,
}

#[derive(Default)]
struct Account {
    name: Arc<str>,
    weight: f64,
    last_step_seconds: f64,
    /// Faded device seconds: interactive, then flex. The two never compete.
    seconds: [f64; 2],
    /// What its live interactive requests were expected to take, so that a flood shows at once.
    claimed: Duration,
}

impl Account {
    /// Seconds used and claimed, for each unit of weight.
    fn demand(&self) -> f64 {
        (self.seconds[0] + self.claimed.as_secs_f64()) / self.weight
    }
}

#[derive(Default)]
pub struct Shares {
    ids: HashMap<Arc<str>, AccountId>,
    accounts: Vec<Account>,
    /// Of the tenants that have interactive requests.
    active_weight: f64,
    most_demand: f64,
    faded_at: f64,
}

fn side(class: Class) -> usize {
    (class == Class::Flex).into()
}

impl Shares {
    /// The tenant's account, which takes its weight from its newest request.
    pub fn account(&mut self, tenant: &Tenant) -> AccountId {
        let id = *self
            .ids
            .entry(tenant.name.clone())
            .or_insert(self.accounts.len());
        self.accounts.resize_with(self.ids.len(), Account::default);
        (self.accounts[id].name, self.accounts[id].weight) = (tenant.name.clone(), tenant.weight);
        id
    }

    pub fn join(&mut self, sequence: &Sequence) {
        self.accounts[sequence.account].claimed += sequence.claim;
    }

    pub fn leave(&mut self, sequence: &Sequence) {
        self.accounts[sequence.account].claimed -= sequence.claim;
    }

    pub fn charge(&mut self, id: AccountId, class: Class, seconds: f64) {
        self.accounts[id].seconds[side(class)] += seconds;
        self.accounts[id].last_step_seconds += seconds;
    }

    /// What was charged since time last advanced.
    pub fn charged(&self) -> impl Iterator<Item = (&str, f64)> {
        let charged = self
            .accounts
            .iter()
            .filter(|account| account.last_step_seconds > 0.0);
        charged.map(|account| (&*account.name, account.last_step_seconds))
    }

    pub fn advance(&mut self, now: f64) {
        let kept = ((self.faded_at - now) / MEMORY).min(0.0).exp();
        (self.faded_at, self.active_weight, self.most_demand) = (now, 0.0, 0.0);
        for account in &mut self.accounts {
            account.last_step_seconds = 0.0;
            account.seconds = account.seconds.map(|seconds| seconds * kept);
            self.most_demand = self.most_demand.max(account.demand());
            self.active_weight += if account.claimed.is_zero() {
                0.0
            } else {
                account.weight
            };
        }
    }

    pub fn weight(&self, id: AccountId) -> f64 {
        self.accounts[id].weight
    }

    /// Device time for each unit of weight.
    pub fn usage(&self, id: AccountId, class: Class) -> f64 {
        self.accounts[id].seconds[side(class)] / self.weight(id)
    }

    pub fn rank(&self, id: AccountId, class: Class) -> Rank {
        let is_flex = class == Class::Flex;
        Rank {
            is_flex,
            over_share: !is_flex && self.is_over_share(id),
            class,
        }
    }

    /// Two tenants that both hover at their shares must not take turns to stall each other.
    pub fn may_displace(&self, id: AccountId) -> bool {
        !self.is_over_share(id) && self.shares_in(id, self.usage(id, Class::Default)) < WELL_WITHIN
    }

    /// By use, or by a backlog. A backlog that is small beside another's may be that one's doing.
    fn is_over_share(&self, id: AccountId) -> bool {
        let demand = self.accounts[id].demand();
        let counted = if demand > self.most_demand / 2.0 {
            demand
        } else {
            self.usage(id, Class::Default)
        };
        self.shares_in(id, counted) > 1.0
    }

    /// A tenant that is alone has no share to pass.
    fn shares_in(&self, id: AccountId, usage: f64) -> f64 {
        match self.active_weight > self.weight(id) {
            true => usage * self.active_weight / MEMORY,
            false => 0.0,
        }
    }
}
