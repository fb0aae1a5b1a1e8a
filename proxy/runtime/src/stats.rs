//! Translates between the batcher's types and accounting's.

use brim_accounting::{Account, Deployment, Estimates, SchedulerStats, StepStats};
use brim_batcher::{Batcher, Budget, Limit, Tenant};
use brim_meter::{Power, Totals};
use brim_step::{Handshake, Step};

pub fn tenant(account: &Account) -> Tenant {
    Tenant {
        name: account.tenant.clone(),
        weight: account.weight,
    }
}

/// What accounting needs to know before the first step.
pub fn deployment(model: &str, engine: &Handshake, batcher: &Batcher) -> Deployment {
    Deployment {
        model: model.into(),
        engine: engine.clone(),
        estimates: estimates(batcher),
        scheduler: scheduler(batcher),
        step_limits: Limit::NAMES.into_iter().zip(Limit::IN_WORDS).collect(),
    }
}

pub fn scheduler(batcher: &Batcher) -> SchedulerStats {
    let load = batcher.load();
    SchedulerStats {
        running: load.running,
        waiting: load.waiting,
        held_blocks: load.held_blocks,
        preemptions: load.preemptions,
        enough_tokens: load.enough_tokens,
    }
}

/// For the step that `batcher` has just applied.
pub fn step(
    batcher: &Batcher,
    step: &Step,
    budget: Budget,
    totals: Totals,
    power: Power,
) -> StepStats {
    let priced = |(tenant, seconds): (&str, f64)| (tenant.into(), seconds * power.usd_per_second);
    StepStats {
        tokens: step.tokens.len(),
        sequences: step.chunks.len(),
        budget_seconds: budget.seconds,
        budget_tokens: budget.tokens,
        limit: budget.limit as usize,
        totals,
        usd_by_tenant: batcher.last_step_by_tenant().map(priced).collect(),
        estimates: estimates(batcher),
    }
}

fn estimates(batcher: &Batcher) -> Estimates {
    let accuracy = batcher.accuracy();
    Estimates {
        step_time: *batcher.step_time(),
        typical: batcher.typical(),
        median_error: accuracy.median_error,
        last_error: accuracy.last_error,
        margin: accuracy.margin,
    }
}
