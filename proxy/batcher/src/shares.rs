//! Each tenant's recent use of the device, against the share that its weight gives it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use crate::request::{Class, Tenant};
use crate::sequence::Sequence;

/// Seconds over which use fades.
const MEMORY: f64 = 10.0;
/// Work that is waiting counts this many times over, so that a flood shows in its first second.
const BACKLOG_WEIGHT: f64 = 4.0;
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
    is_over_share: bool,
    may_displace: bool,
}

impl Account {
    fn usage(&self) -> f64 {
        self.seconds[0] / self.weight
    }

    /// Seconds used and claimed, for each unit of weight.
    fn demand(&self) -> f64 {
        (self.seconds[0] + BACKLOG_WEIGHT * self.claimed.as_secs_f64()) / self.weight
    }
}

#[derive(Default)]
pub struct Shares {
    ids: HashMap<Arc<str>, AccountId>,
    accounts: Vec<Account>,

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
        self.faded_at = now;
        let (mut active_weight, mut greediest) = (0.0, (0.0, 0.0));
        for account in &mut self.accounts {
            account.last_step_seconds = 0.0;
            account.seconds = account.seconds.map(|seconds| seconds * kept);
            active_weight += if account.claimed.is_zero() {
                0.0
            } else {
                account.weight
            };
            if account.demand() > greediest.0 {
                greediest = (account.demand(), account.usage());
            }
        }
        for account in &mut self.accounts {
            // A tenant that is alone has no share to pass.
            let share = if active_weight > account.weight {
                MEMORY / active_weight
            } else {
                f64::INFINITY
            };
            // The backlog of a tenant that asks and gets less than another may be that one's doing.
            let is_own_doing =
                account.demand() > greediest.0 / 2.0 || account.usage() > greediest.1;
            account.is_over_share = if is_own_doing {
                account.demand()
            } else {
                account.usage()
            } > share;
            account.may_displace = !account.is_over_share && account.usage() < WELL_WITHIN * share;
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
            over_share: !is_flex && self.accounts[id].is_over_share,
            class,
        }
    }

    /// Two tenants that both hover at their shares must not take turns to stall each other.
    pub fn may_displace(&self, id: AccountId) -> bool {
        self.accounts[id].may_displace
    }
}
