//! The right to run a step on a device, so that a model that is being timed has it to itself.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use brim_meter::StepTimeModel;
use brim_step::{Engine, EngineError, Handshake, Step, StepResult};
use tokio::sync::{Mutex, MutexGuard};

/// It is given in the order in which it was asked for.
#[derive(Clone, Default)]
pub struct Turn(Arc<Mutex<()>>);

struct InTurn<'a>(&'a mut dyn Engine, &'a Turn);

impl Engine for InTurn<'_> {
    fn handshake(&self) -> &Handshake {
        self.0.handshake()
    }

    fn run(&mut self, step: &Step, result: &mut StepResult) -> Result<(), EngineError> {
        let _turn = self.1.take();
        self.0.run(step, result)
    }
}

impl Turn {
    pub(crate) fn take(&self) -> MutexGuard<'_, ()> {
        self.0.blocking_lock()
    }

    /// Measures an engine's step time, between the steps of the models that are already running.
    pub async fn calibrate(
        self,
        mut engine: Box<dyn Engine>,
    ) -> Result<(Box<dyn Engine>, StepTimeModel)> {
        let calibrate = move || {
            let step_time = brim_batcher::calibrate(&mut InTurn(&mut *engine, &self));
            step_time.map(|step_time| (engine, step_time))
        };
        (tokio::task::spawn_blocking(calibrate).await?)
            .map_err(|error| anyhow!(error))
            .context("the engine failed its first steps")
    }
}
