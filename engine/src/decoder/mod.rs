//! The decoder, written once for every device and model family.

mod forward;
mod weights;

use anyhow::Result;
use brim_step::{Chunk, Counters, Engine, EngineError, Execution, Handshake, Step, StepResult};

use crate::checkpoint::Checkpoint;
use crate::counters::Monitor;
use crate::device::{Device, Setup};
use crate::model::Model;
use crate::validate::Validator;
use forward::Buffers;
use weights::Weights;

/// An engine whose logits can be read, which serving never does.
pub trait Inspected: Engine {
    /// Of the rows that the step would sample.
    fn logits(&mut self, step: &Step) -> Result<Vec<f32>>;
    fn execution_mut(&mut self) -> &mut Execution;
}

pub struct Decoder<D: Device> {
    pub device: D,
    model: Model,
    weights: Weights<D>,
    buffers: Buffers<D>,
    pub handshake: Handshake,
    pub monitor: Monitor,
    validator: Validator,
}

impl<D: Device> Engine for Decoder<D> {
    fn handshake(&self) -> &Handshake {
        &self.handshake
    }

    fn run(&mut self, step: &Step, result: &mut StepResult) -> Result<(), EngineError> {
        self.run_overlapped(step, result, &mut || ())
    }

    fn run_overlapped(
        &mut self,
        step: &Step,
        result: &mut StepResult,
        meanwhile: &mut dyn FnMut(),
    ) -> Result<(), EngineError> {
        let pass = |device: &mut D| {
            self.buffers.forward(device, &self.model, &self.weights)?;
            device.sample(&mut self.buffers.logits)
        };
        let executed = self
            .device
            .serve(self.validator.check(step)?, pass, meanwhile)?;
        result.elapsed = executed.elapsed;
        result.stalled = executed.stalled;
        result.starved = executed.starved;
        result.flops = executed.flops;
        result.padding_flops = executed.padding_flops;
        result.experts = executed.experts;
        result.sampled.clear();
        Ok(self.device.take_sampled(&mut result.sampled)?)
    }

    fn counters(&mut self) -> Counters {
        self.monitor.read()
    }
}

impl<D: Device> Inspected for Decoder<D> {
    fn logits(&mut self, step: &Step) -> Result<Vec<f32>> {
        self.device
            .run(self.validator.check(step)?, |device: &mut D| {
                self.buffers.forward(device, &self.model, &self.weights)
            })?;
        self.device.read(
            &self.buffers.logits,
            step.chunks.iter().flat_map(Chunk::sampled).count(),
        )
    }

    fn execution_mut(&mut self) -> &mut Execution {
        &mut self.handshake.device.execution
    }
}

impl<D: Device> Decoder<D> {
    pub fn load(
        mut device: D,
        checkpoint: &Checkpoint,
        setup: Setup,
        dcgm_url: Option<&str>,
    ) -> Result<Self> {
        let Setup {
            model,
            capacity,
            precision,
            ..
        } = setup;
        let shape = model.shape;
        let mut info = device.describe()?;
        info.execution.precision = precision;
        let weights = Weights::load(&mut device, checkpoint, precision)?;
        let buffers = Buffers::new(&mut device, &model, capacity)?;
        Ok(Self {
            device,
            weights,
            buffers,
            validator: Validator::new(shape, capacity),
            monitor: Monitor::start(&info.kind, dcgm_url)?,
            handshake: Handshake {
                shape,
                end_tokens: model.end_tokens.clone(),
                capacity,
                device: info,
            },
            model,
        })
    }
}
