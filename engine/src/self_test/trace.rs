//! Runs each operation on a device, and records what it gave.

use std::sync::Arc;

use anyhow::Result;
use brim_step::{Sampled, Step};
use candle_core::{DType, Tensor};
use fastrand::Rng;

use super::Case;
use super::pooling::Pooled;
use crate::device::{Device, Gate, Lookup, Recurrence, Select, Setup, Write};
use crate::model::{CONVOLUTION, DeltaNet, Experts, Keys};
use crate::validate::Validator;
use crate::weights::ExpertWeights;
use crate::weights::Weights::{self, Dense};
use crate::weights::samples::Random;

/// Each kernel's name and output. The logits are last.
pub type Values = Vec<(&'static str, Vec<f32>)>;

/// What a device computed in one step.
pub struct Trace {
    pub values: Values,
    pub sampled: Vec<Option<Sampled>>,
}

pub struct Noise(Rng, DType);

impl Noise {
    /// Large enough that attention is peaked: an average would hide a wrong position.
    fn tensor(&mut self, outputs: usize, inputs: usize) -> Result<Tensor> {
        let scale = 6.0 / (inputs as f32).sqrt();
        let values = (0..outputs * inputs).map(|_| (self.0.f32() - 0.5) * scale);
        let values = Tensor::from_iter(values, &candle_core::Device::Cpu)?;
        Ok(values.reshape((outputs, inputs))?.to_dtype(self.1)?)
    }

    pub fn matrix(&mut self, outputs: usize, inputs: usize) -> Result<Weights> {
        self.tensor(outputs, inputs).map(Dense)
    }

    pub fn around(&mut self, middle: f64, len: usize) -> Result<Tensor> {
        Ok((self.tensor(1, len)?.squeeze(0)? + middle)?)
    }

    fn identity(&self, size: usize) -> Result<Weights> {
        Ok(Dense(
            Tensor::eye(size, DType::F32, &candle_core::Device::Cpu)?.to_dtype(self.1)?,
        ))
    }
}

impl Case {
    pub(super) fn trace<D: Device>(
        &self,
        mut device: D,
        setup: &Setup,
        steps: &[Step],
    ) -> Result<Vec<Trace>> {
        let (shape, capacity, d) = (setup.model.shape, setup.capacity, &mut device);
        let (width, inner, layer) = (shape.hidden, self.shape.intermediate, shape.layers - 1);
        let attention = setup.model.attention(layer);
        let (queries, keys) = (attention.width(), attention.kv_heads * attention.head_size);
        let mut noise = Noise(Rng::with_seed(self.seed), self.dtype);

        let table = noise.matrix(shape.vocabulary, width)?;
        let (table, head) = (d.table(table.clone())?, d.matrix(&[table])?);
        let gains = d.gains(&noise.around(1.0, width)?)?;
        let mut part = |outputs| match self.scheme {
            Some(scheme) => Ok(Weights::Blocks(Arc::new(Random(scheme, (outputs, width))))),
            None => noise.matrix(outputs, width),
        };
        let parts = [part(queries)?, part(keys)?, part(keys)?];
        let (to_qkv, has_values) = (d.matrix(&parts)?, attention.keys == Keys::Own);
        let to_adjusted = d.matrix(&parts[..2 + usize::from(has_values)])?;
        let from_attended = d.matrix(&[noise.matrix(width, queries)?])?;
        let gate_up = d.gated_matrix(noise.matrix(inner, width)?, noise.matrix(inner, width)?)?;
        let down = d.matrix(&[noise.matrix(width, inner)?])?;
        let bias = d.gains(&noise.around(0.0, attention.qkv_width())?)?;
        let head_norms = d.gains(&noise.around(1.0, 3 * shape.head_size)?)?;
        let sinks = (self
            .is_mixed
            .then(|| d.gains(&noise.around(4.0, shape.heads)?)))
        .transpose()?;
        let unchanged = d.matrix(&[noise.identity(width)?])?;
        let mut hidden = d.rows(capacity.step_tokens, width)?;
        let mut shown = d.rows(capacity.step_tokens, width)?;
        let mut qkv = d.head_rows(capacity.step_tokens, attention.qkv_width())?;
        let mut logits = d.rows(capacity.step_sequences, shape.vocabulary)?;
        let (mut normed, mut attended) = (d.operand(width)?, d.operand(queries)?);
        let mut gated = d.operand(inner)?;
        let mixed = setup.model.delta_net().zip(setup.model.experts());
        let mut mixed = mixed
            .map(|sizes| Mixed::new(d, setup, sizes, &mut noise))
            .transpose()?;

        let mut pooled = (shape.pooling.map(|_| Pooled::new(d, setup, &mut noise))).transpose()?;

        let (mut validator, mut traces) = (Validator::new(shape, capacity), Vec::new());
        for step in steps {
            let wanted = step.chunks.iter().filter(|c| c.sampling.is_some()).count();
            let (rows, mut values) = (step.tokens.len(), Values::new());
            d.run(validator.check(step)?, |d: &mut D| {
                d.embed(Lookup::Token, &table, Write::Replace, &mut hidden)?;
                values.push(("embedding", d.read(&hidden, rows)?));
                d.norm(Select::All, &hidden, &gains, &mut normed)?;
                d.linear(&normed, &unchanged, Write::Replace, &mut shown)?;
                values.push(("norm", d.read(&shown, rows)?));
                d.linear(&normed, &to_qkv, Write::Replace, &mut qkv)?;
                values.push(("matrix product", d.read(&qkv, rows)?));
                d.rotate_and_store(layer, &mut qkv)?;
                let rotated = d.read(&qkv, rows)?;
                let rotated = rotated
                    .chunks(attention.qkv_width())
                    .flat_map(|row| &row[..queries]);
                values.push(("rotary", rotated.copied().collect()));
                d.attend(layer, &qkv, sinks.as_ref(), &mut attended)?;
                d.linear(&attended, &from_attended, Write::Add, &mut hidden)?;
                values.push(("attention", d.read(&hidden, rows)?));
                d.linear(&normed, &to_adjusted, Write::Replace, &mut qkv)?;
                d.adjust_heads(
                    layer,
                    has_values.then_some(&bias),
                    Some(&head_norms),
                    &mut qkv,
                )?;
                values.push(("head bias and norm", d.read(&qkv, rows)?));
                d.gated_linear(&normed, &gate_up, &mut gated)?;
                d.linear(&gated, &down, Write::Add, &mut hidden)?;
                values.push(("gated product", d.read(&hidden, rows)?));
                if let Some(mixed) = &mut mixed {
                    mixed.run(d, rows, &normed, &mut shown, &mut values)?;
                }
                if let Some(pooled) = &mut pooled {
                    pooled.run(d, [rows, wanted], &unchanged, &mut values)?;
                }
                d.norm(Select::Sampled, &hidden, &gains, &mut normed)?;
                d.linear(&normed, &head, Write::Replace, &mut logits)?;
                if self.is_mixed {
                    d.cap(8.0, &mut logits)?;
                }
                values.push(("output head", d.read(&logits, wanted)?));
                d.sample(&mut logits)
            })?;
            let mut sampled = Vec::new();
            d.take_sampled(&mut sampled)?;
            traces.push(Trace { values, sampled });
        }
        Ok(traces)
    }
}

/// For the operations that a Llama has no use for.
struct Mixed<D: Device> {
    /// Scores are looked up, since rounding in a product could change which experts win.
    score_table: D::Matrix,
    scores: D::Rows,
    experts: D::Experts,
    to_projected: D::Matrix,
    to_controls: D::Matrix,
    recurrence: Recurrence<D::Gains>,
    projected: D::Rows,
    controls: D::Rows,
    recurred: D::Operand,
    from_recurred: D::Matrix,
    group_gains: D::Gains,
    bias: D::Gains,
    to_gate: D::Matrix,
    gate: D::Rows,
    wide: D::Rows,
    taken: D::Operand,
    unchanged: D::Matrix,
    width: usize,
}

impl<D: Device> Mixed<D> {
    fn new(
        d: &mut D,
        setup: &Setup,
        (net, sizes): (DeltaNet, Experts),
        noise: &mut Noise,
    ) -> Result<Self> {
        let (width, tokens) = (setup.model.shape.hidden, setup.capacity.step_tokens);
        let (inner, projected) = (sizes.inner, net.channels() + net.width());
        let matrices = (0..sizes.count).map(|_| {
            Ok([
                noise.matrix(inner, width)?,
                noise.matrix(inner, width)?,
                noise.matrix(width, inner)?,
            ])
        });
        let weights = ExpertWeights {
            matrices: matrices.collect::<Result<_>>()?,
            inner_biases: Some(noise.tensor(sizes.count, 2 * inner)?.to_dtype(DType::F32)?),
            output_biases: Some(noise.tensor(sizes.count, width)?.to_dtype(DType::F32)?),
            scales: Some(noise.around(1.0, sizes.count)?.to_dtype(DType::F32)?),
        };
        let scores = noise
            .tensor(setup.model.shape.vocabulary, sizes.count)?
            .to_dtype(DType::BF16)?;
        Ok(Self {
            score_table: d.table(Dense(scores))?,
            scores: d.rows(tokens, sizes.count)?,
            experts: d.experts(weights)?,
            to_projected: d.table(noise.matrix(projected, width)?)?,
            to_controls: d.table(noise.matrix(2 * net.value_heads, width)?)?,
            recurrence: Recurrence {
                convolution: d.gains(&noise.tensor(net.channels(), CONVOLUTION)?.flatten_all()?)?,
                decay_rates: d.gains(&noise.around(-2.0, net.value_heads)?.exp()?)?,
                decay_biases: d.gains(&noise.around(0.0, net.value_heads)?)?,
                gains: d.gains(&noise.around(1.0, net.value_size)?)?,
            },
            projected: d.rows(tokens, projected)?,
            controls: d.rows(tokens, 2 * net.value_heads)?,
            recurred: d.operand(net.width())?,
            from_recurred: d.table(noise.matrix(width, net.width())?)?,
            group_gains: d.gains(&noise.around(1.0, 16)?)?,
            bias: d.gains(&noise.around(0.0, width)?)?,
            to_gate: d.table(noise.matrix(1, width)?)?,
            gate: d.rows(tokens, 1)?,
            wide: d.rows(tokens, width)?,
            taken: d.operand(width)?,
            unchanged: d.table(noise.identity(width)?)?,
            width,
        })
    }

    fn run(
        &mut self,
        d: &mut D,
        rows: usize,
        normed: &D::Operand,
        shown: &mut D::Rows,
        values: &mut Values,
    ) -> Result<()> {
        d.embed(
            Lookup::Token,
            &self.score_table,
            Write::Replace,
            &mut self.scores,
        )?;
        d.mix_experts(normed, &self.scores, &self.experts, Write::Replace, shown)?;
        values.push(("experts", d.read(shown, rows)?));

        d.linear(
            normed,
            &self.to_projected,
            Write::Replace,
            &mut self.projected,
        )?;
        d.linear(
            normed,
            &self.to_controls,
            Write::Replace,
            &mut self.controls,
        )?;
        d.take(&self.projected, 16..16 + self.width, &mut self.taken)?;
        d.recur(
            0,
            &self.recurrence,
            (&mut self.projected, &self.controls),
            &mut self.recurred,
        )?;
        d.linear(&self.recurred, &self.from_recurred, Write::Replace, shown)?;
        values.push(("recurrence", d.read(shown, rows)?));

        d.linear(normed, &self.unchanged, Write::Replace, &mut self.wide)?;
        d.linear(normed, &self.to_gate, Write::Replace, &mut self.gate)?;
        d.gate(Gate::Sigmoid, &self.gate, &mut self.taken)?;
        d.gate(Gate::Sigmoid, &self.wide, &mut self.taken)?;
        d.gate(Gate::Activation, &self.wide, &mut self.taken)?;
        d.linear(&self.taken, &self.unchanged, Write::Replace, shown)?;
        values.push(("gates", d.read(shown, rows)?));

        for write in [Write::Replace, Write::Add] {
            d.scale_and_bias(0.5, Some(&self.bias), &mut self.wide)?;
            d.norm_rows(&self.wide, (&self.group_gains, 16), write, shown)?;
        }
        values.push(("bias and post norm", d.read(shown, rows)?));
        Ok(())
    }
}
