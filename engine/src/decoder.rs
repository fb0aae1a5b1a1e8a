//! The decoder, written once for every device and model family.

use anyhow::Result;
use brim_step::{
    Chunk, Counters, Engine, EngineError, Execution, Handshake, Precision, Step, StepResult,
};
use candle_core::Tensor;

use crate::checkpoint::{Checkpoint, Family, layer_matrices};
use crate::counters::Monitor;
use crate::device::{Device, Select, Setup, Write};
use crate::validate::Validator;
use crate::weights::as_head;

/// An engine whose logits can be read, which serving never does.
pub trait Inspected: Engine {
    /// Of the rows that the step would sample.
    fn logits(&mut self, step: &Step) -> Result<Vec<f32>>;
    fn execution_mut(&mut self) -> &mut Execution;
}

pub struct Decoder<D: Device> {
    pub device: D,
    weights: Weights<D>,
    buffers: Buffers<D>,
    pub handshake: Handshake,
    pub monitor: Monitor,
    validator: Validator,
}

struct Weights<D: Device> {
    embedding: D::Matrix,
    /// `None` where the embedding serves as the output head.
    head: Option<D::Matrix>,
    layers: Vec<Layer<D>>,
    final_norm: D::Gains,
}

struct Layer<D: Device> {
    attention_norm: D::Gains,
    qkv: D::Matrix,
    qkv_bias: Option<D::Gains>,
    head_norms: Option<D::Gains>,
    attention_out: D::Matrix,
    mlp_norm: D::Gains,
    gate_up: D::Matrix,
    down: D::Matrix,
}

struct Buffers<D: Device> {
    hidden: D::Rows,
    normed: D::Operand,
    qkv: D::Rows,
    attended: D::Operand,
    gated: D::Operand,
    logits: D::Rows,
}

/// Runs the model from the step's tokens to logits, without sampling.
fn forward<D: Device>(device: &mut D, weights: &Weights<D>, b: &mut Buffers<D>) -> Result<()> {
    device.embed(&weights.embedding, &mut b.hidden)?;
    for (index, layer) in weights.layers.iter().enumerate() {
        device.norm(Select::All, &b.hidden, &layer.attention_norm, &mut b.normed)?;
        device.linear(&b.normed, &layer.qkv, Write::Replace, &mut b.qkv)?;
        if layer.qkv_bias.is_some() || layer.head_norms.is_some() {
            device.adjust_heads(
                layer.qkv_bias.as_ref(),
                layer.head_norms.as_ref(),
                &mut b.qkv,
            )?;
        }
        device.rotate_and_store(index, &mut b.qkv)?;
        device.attend(index, &b.qkv, &mut b.attended)?;
        device.linear(&b.attended, &layer.attention_out, Write::Add, &mut b.hidden)?;

        device.norm(Select::All, &b.hidden, &layer.mlp_norm, &mut b.normed)?;
        device.gated_linear(&b.normed, &layer.gate_up, &mut b.gated)?;
        device.linear(&b.gated, &layer.down, Write::Add, &mut b.hidden)?;
    }
    let head = weights.head.as_ref().unwrap_or(&weights.embedding);
    device.norm(
        Select::Sampled,
        &b.hidden,
        &weights.final_norm,
        &mut b.normed,
    )?;
    device.linear(&b.normed, head, Write::Replace, &mut b.logits)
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
            forward(device, &self.weights, &mut self.buffers)?;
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
                forward(device, &self.weights, &mut self.buffers)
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
        let buffers = Buffers {
            hidden: device.rows(capacity.step_tokens, shape.hidden)?,
            normed: device.operand(shape.hidden)?,
            qkv: device.head_rows(capacity.step_tokens, shape.qkv_width())?,
            attended: device.operand(shape.heads * shape.head_size)?,
            gated: device.operand(shape.intermediate)?,
            logits: device.rows(capacity.step_sequences, shape.vocabulary)?,
        };
        Ok(Self {
            device,
            weights,
            buffers,
            validator: Validator::new(shape, capacity),
            monitor: Monitor::start(&info.kind, dcgm_url)?,
            handshake: Handshake {
                shape,
                end_tokens: model.end_tokens,
                capacity,
                device: info,
            },
        })
    }
}

impl<D: Device> Weights<D> {
    fn load(device: &mut D, checkpoint: &Checkpoint, precision: Precision) -> Result<Self> {
        let shape = &checkpoint.model.shape;
        let table = |name| checkpoint.matrix(name, [shape.vocabulary, shape.hidden]);
        // The largest tensors go first, while there is the most room for their unpacked copies.
        let embedding = table("model.embed_tokens")?;
        let is_shared = (checkpoint.model).shares_table(embedding.scheme().is_some(), precision);
        let embedding = device.table(embedding)?;
        let head = match checkpoint.model.tied_embeddings {
            _ if is_shared => None,
            true => Some(device.matrix(&[as_head(table("model.embed_tokens")?, precision)?])?),
            false => Some(device.matrix(&[as_head(table("lm_head")?, precision)?])?),
        };
        Ok(Self {
            embedding,
            head,
            layers: (0..shape.layers)
                .map(|index| Layer::load(device, checkpoint, index))
                .collect::<Result<_>>()?,
            final_norm: device.gains(&checkpoint.tensor("model.norm", &[shape.hidden])?)?,
        })
    }
}

impl<D: Device> Layer<D> {
    fn load(device: &mut D, checkpoint: &Checkpoint, index: usize) -> Result<Self> {
        let shape = &checkpoint.model.shape;
        let [q, k, v, out, gate, up, down] = layer_matrices(shape);
        let (hidden, queries, keys) = (shape.hidden, q.1[0], k.1[0]);
        let matrix = |(name, dims): (&str, [usize; 2])| {
            checkpoint.matrix(&format!("model.layers.{index}.{name}"), dims)
        };
        let tensor = |name: &str, dims: &[usize]| {
            checkpoint.tensor(&format!("model.layers.{index}.{name}"), dims)
        };
        let bias = |name: &str, len| {
            checkpoint.bias(&format!("model.layers.{index}.self_attn.{name}"), len)
        };
        let mut joined = |parts: &[Tensor]| device.gains(&Tensor::cat(parts, 0)?).map(Some);
        let (qkv_bias, head_norms) = match checkpoint.model.family {
            Family::Qwen2 => (
                joined(&[
                    bias("q_proj", queries)?,
                    bias("k_proj", keys)?,
                    bias("v_proj", keys)?,
                ])?,
                None,
            ),
            Family::Qwen3 => (
                None,
                joined(&[
                    tensor("self_attn.q_norm", &[shape.head_size])?,
                    tensor("self_attn.k_norm", &[shape.head_size])?,
                ])?,
            ),
            Family::Llama | Family::Mistral | Family::SmolLm3 => (None, None),
        };
        Ok(Self {
            qkv_bias,
            head_norms,
            attention_norm: device.gains(&tensor("input_layernorm", &[hidden])?)?,
            qkv: device.matrix(&[matrix(q)?, matrix(k)?, matrix(v)?])?,
            attention_out: device.matrix(&[matrix(out)?])?,
            mlp_norm: device.gains(&tensor("post_attention_layernorm", &[hidden])?)?,
            gate_up: device.gated_matrix(matrix(gate)?, matrix(up)?)?,
            down: device.matrix(&[matrix(down)?])?,
        })
    }
}
