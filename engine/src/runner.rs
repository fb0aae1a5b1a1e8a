//! A model on a device, as an [`Engine`].

use anyhow::Result;
use brim_step::{Chunk, Counters, Engine, EngineError, Execution, Handshake, Step, StepResult};

use crate::checkpoint::Checkpoint;
use crate::counters::Monitor;
use crate::decoder::Decoder;
use crate::device::{Device, Setup};
use crate::encoder::Encoder;
use crate::model::Model;
use crate::pooler::Pooler;
use crate::validate::Validator;

/// An engine whose logits can be read, which serving never does.
pub trait Inspected: Engine {
    /// Of the rows that the step would sample. From a model that pools, its vectors.
    fn logits(&mut self, step: &Step) -> Result<Vec<f32>>;
    fn execution_mut(&mut self) -> &mut Execution;
}

pub struct ModelRunner<D: Device> {
    pub device: D,
    network: Network<D>,
    pub handshake: Handshake,
    pub monitor: Monitor,
    validator: Validator,
}

struct Network<D: Device> {
    model: Model,
    body: Body<D>,
    pooler: Option<Pooler<D>>,
}

enum Body<D: Device> {
    Decoder(Decoder<D>),
    Encoder(Encoder<D>),
}

impl<D: Device> Body<D> {
    fn output(&mut self) -> &mut D::Rows {
        match self {
            Self::Decoder(decoder) => decoder.output(),
            Self::Encoder(encoder) => &mut encoder.hidden,
        }
    }
}

impl<D: Device> Network<D> {
    /// For a step with that many sampled rows.
    fn forward(&mut self, device: &mut D, samples: usize) -> Result<()> {
        match &mut self.body {
            Body::Decoder(decoder) => decoder.forward(device, &self.model)?,
            Body::Encoder(encoder) => encoder.forward(device)?,
        }
        let pooler = self.pooler.as_mut().filter(|_| samples > 0);
        pooler.map_or(Ok(()), |pooler| pooler.forward(device, self.body.output()))
    }

    fn read(&mut self, device: &mut D, samples: usize) -> Result<Vec<f32>> {
        match &self.pooler {
            Some(pooler) => pooler.read(device, &self.model, samples),
            None => device.read(self.body.output(), samples),
        }
    }
}

fn samples(step: &Step) -> usize {
    step.chunks.iter().flat_map(Chunk::sampled).count()
}

impl<D: Device> Engine for ModelRunner<D> {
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
        let (valid, network) = (self.validator.check(step)?, &mut self.network);
        let (samples, pools) = (samples(step), network.pooler.is_some());
        let pass = |device: &mut D| {
            network.forward(device, samples)?;
            match pools {
                true => Ok(()),
                false => device.sample(network.body.output()),
            }
        };
        let executed = self.device.serve(valid, pass, meanwhile)?;
        result.elapsed = executed.elapsed;
        result.stalled = executed.stalled;
        result.starved = executed.starved;
        result.flops = executed.flops;
        result.padding_flops = executed.padding_flops;
        result.experts = executed.experts;
        result.sampled.clear();
        result.pooled.clear();
        match pools {
            true => result.pooled = network.read(&mut self.device, samples)?,
            false => self.device.take_sampled(&mut result.sampled)?,
        }
        Ok(())
    }

    fn counters(&mut self) -> Counters {
        self.monitor.read()
    }
}

impl<D: Device> Inspected for ModelRunner<D> {
    fn logits(&mut self, step: &Step) -> Result<Vec<f32>> {
        let (valid, network) = (self.validator.check(step)?, &mut self.network);
        (self.device).run(valid, |device: &mut D| {
            network.forward(device, samples(step))
        })?;
        network.read(&mut self.device, samples(step))
    }

    fn execution_mut(&mut self) -> &mut Execution {
        &mut self.handshake.device.execution
    }
}

impl<D: Device> ModelRunner<D> {
    pub fn load(
        mut device: D,
        checkpoint: &Checkpoint,
        setup: Setup,
        dcgm_url: Option<&str>,
    ) -> Result<Self> {
        let (shape, capacity) = (setup.model.shape, setup.capacity);
        let mut info = device.describe()?;
        info.execution.precision = setup.precision;
        let body = match setup.model.encoder {
            Some(_) => Body::Encoder(Encoder::load(&mut device, checkpoint, &setup)?),
            None => Body::Decoder(Decoder::load(&mut device, checkpoint, &setup)?),
        };
        let pooler = (shape.pooling).map(|_| Pooler::load(&mut device, checkpoint, &setup));
        Ok(Self {
            device,
            validator: Validator::new(shape, capacity),
            monitor: Monitor::start(&info.kind, dcgm_url)?,
            handshake: Handshake {
                shape,
                end_tokens: setup.model.end_tokens.clone(),
                capacity,
                device: info,
            },
            network: Network {
                model: setup.model,
                body,
                pooler: pooler.transpose()?,
            },
        })
    }
}
