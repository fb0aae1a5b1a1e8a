//! Translates between the batcher's types and accounting's.

use std::time::Duration;

use brim_accounting::{Account, Deployment, Estimates, SchedulerStats, StepStats};
use brim_batcher::{Batcher, Budget, Limit, Tenant};
use brim_step::{DeviceKind, Step};

use crate::handle::Model;

pub fn tenant(account: &Account) -> Tenant {
    Tenant {
        name: account.tenant.clone(),
        weight: account.weight,
    }
}

impl Model {
    /// `named`, with what the engine tells.
    pub fn describe(&self, named: Deployment) -> Deployment {
        let engine = self.engine.handshake();
        let device = &engine.device;
        Deployment {
            device: device.name.clone(),
            is_gpu: matches!(device.kind, DeviceKind::Gpu { .. }),
            runs_on: Some((
                format!("The {}.", device.kernels_in_words()),
                device.execution.is_fallback,
            )),
            shape: engine.shape,
            precision: Some(device.execution.precision),
            capacity: Some(engine.capacity),
            peaks: Some(device.peaks()),
            revision: self.commit.clone(),
            step_limits: Limit::described(),
            ..named
        }
    }
}

pub fn scheduler(batcher: &Batcher, waited: Duration) -> SchedulerStats {
    let load = batcher.load();
    SchedulerStats {
        running: load.running,
        waiting: load.waiting,
        late: load.late,
        kv_usage: Some(batcher.kv_usage()),
        preemptions: load.preemptions,
        enough_tokens: load.enough_tokens,
        waited,
    }
}

/// For the step that `batcher` has just applied.
pub fn step(batcher: &Batcher, step: &Step, budget: Budget) -> StepStats {
    StepStats {
        tokens: step.tokens.len(),
        sequences: step.chunks.len(),
        budget_seconds: budget.seconds,
        budget_tokens: budget.tokens,
        limit: budget.limit as usize,
        estimates: estimates(batcher),
    }
}

pub fn estimates(batcher: &Batcher) -> Estimates {
    let (accuracy, typical) = (batcher.accuracy(), batcher.typical());
    Estimates {
        step_time: batcher.step_time(),
        typical: typical.step_time(),
        drift: typical.drift(),
        median_error: accuracy.median_error,
        last_error: accuracy.last_error,
        margin: accuracy.margin,
    }
}
