//! candle as a [`Device`]. Each operation puts a new tensor in its output's place.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use brim_step::{Chunk, DeviceInfo, Precision, RatedCard, Sampled};
use candle_core::{DType, Tensor};
use candle_nn::ops::{layer_norm_slow, rms_norm, sigmoid};

use super::attention::new_cache;
use super::batch::Batch;
use super::experts::{Experts, activate};
use super::matrix::Matrix;
use super::recurrence::States;
use super::{CandlePlatform, probe};
use crate::device::{
    Device, Executed, Function, Gate, LayerNorm, Lookup, Pass, Recurrence, Select, Setup, Unusable,
    Write,
};
use crate::model::{Attention, Keys};
use crate::sampling::sample_step;
use crate::validate::ValidStep;
use crate::weights::{ExpertWeights, Weights, for_experts, round};

/// `None` where a step has no such rows, as when it samples nothing.
type Rows = Option<Tensor>;

pub struct Candle {
    platform: CandlePlatform,
    setup: Setup,
    /// Both by layer.
    caches: HashMap<usize, Tensor>,
    states: HashMap<usize, States>,
    batch: Option<Batch>,
    sampled: Vec<Option<Sampled>>,
    flops: usize,
    experts: usize,
}

fn filled(rows: &Rows) -> Result<&Tensor> {
    rows.as_ref().context("an operation's input has no rows")
}

impl Candle {
    pub fn new(platform: CandlePlatform, setup: &Setup) -> Result<Self> {
        ensure!(
            !setup.kv_cache_int8,
            Unusable("candle has no 8-bit KV cache; only the tuned CPU kernels do".into())
        );
        let mut caches = HashMap::new();
        let dtype = if setup.model.shape.kv_f32 {
            DType::F32
        } else {
            DType::F16
        };
        for (layer, attention) in setup
            .model
            .attentions()
            .filter(|(_, each)| each.stored_heads() > 0)
        {
            let blocks = attention
                .window
                .map_or(setup.capacity.kv_blocks, |_| setup.capacity.window_blocks);
            caches.insert(
                layer,
                new_cache(&attention.layout(), blocks, dtype, &platform.device)?,
            );
        }
        Ok(Self {
            caches,
            states: HashMap::new(),
            experts: 0,
            platform,
            setup: setup.clone(),
            batch: None,
            sampled: Vec::new(),
            flops: 0,
        })
    }

    fn batch(&self) -> Result<&Batch> {
        self.batch.as_ref().context("no step is running")
    }

    fn new_matrix(&self, parts: &[Weights], precision: Precision) -> Result<Matrix> {
        let CandlePlatform { dtype, device, .. } = &self.platform;
        let has_blocks = parts.iter().any(|part| part.scheme().is_some());
        let widened = parts.iter().map(|part| match (part, precision) {
            (Weights::Dense(tensor), Precision::Int4) => {
                Ok(round(tensor, precision)?.widen()?.to_dtype(*dtype)?)
            }
            _ if has_blocks => Ok(part.widen()?.to_dtype(*dtype)?),
            _ => part.widen(),
        });
        let whole = Tensor::cat(&widened.collect::<Result<Vec<_>>>()?, 0)?;
        // Blocks are never rounded again.
        let precision = if has_blocks {
            Precision::Exact
        } else {
            precision
        };
        Ok(Matrix::new(&whole, precision, *dtype, device)?)
    }

    fn multiply(&mut self, input: &Tensor, matrix: &Matrix) -> Result<Tensor> {
        let rows = input.dim(0)?;
        self.flops += 2 * rows * matrix.inputs * matrix.outputs;
        // candle picks its order of summation by shape.
        let pieces = input.chunk(if self.setup.deterministic { rows } else { 1 }, 0)?;
        let products = pieces.iter().map(|piece| matrix.multiply(piece));
        Ok(Tensor::cat(&products.collect::<Result<Vec<_>, _>>()?, 0)?)
    }
}

/// Queries, and whichever of keys and values `qkv` has, each as `[row, head, dimension]`.
fn split_heads(attention: &Attention, qkv: &Tensor) -> Result<Vec<Tensor>> {
    let heads = qkv.reshape((qkv.dim(0)?, (), attention.head_size))?;
    let mut parts = vec![heads.narrow(1, 0, attention.heads)?.contiguous()?];
    for first in (attention.heads..heads.dim(1)?).step_by(attention.kv_heads) {
        parts.push(heads.narrow(1, first, attention.kv_heads)?.contiguous()?);
    }
    Ok(parts)
}

fn write_rows(rows: Tensor, write: Write, output: &mut Rows) -> Result<()> {
    *output = Some(match write {
        Write::Replace => rows,
        Write::Add => (filled(output)? + rows)?,
    });
    Ok(())
}

fn join_heads(parts: &[Tensor]) -> Result<Tensor> {
    Ok(Tensor::cat(parts, 1)?.flatten_from(1)?)
}

impl Device for Candle {
    type Matrix = Matrix;
    type Gains = Tensor;
    type Experts = Experts;
    type Rows = Rows;
    type Operand = Rows;

    fn describe(&mut self) -> Result<DeviceInfo> {
        let CandlePlatform {
            device,
            dtype,
            name,
            kind,
            pool,
            ..
        } = &self.platform;
        Ok(DeviceInfo {
            name: name.clone(),
            kind: kind.clone(),
            measured: pool.install(|| probe::ceilings(device, *dtype))?,
            rated: RatedCard::named(name).map(|card| card.ceilings),
            execution: Default::default(),
        })
    }

    fn table(&mut self, table: Weights) -> Result<Matrix> {
        self.new_matrix(&[table], Precision::Exact)
    }

    fn matrix(&mut self, parts: &[Weights]) -> Result<Matrix> {
        self.new_matrix(parts, self.setup.precision)
    }

    fn gated_matrix(&mut self, gate: Weights, up: Weights) -> Result<Matrix> {
        self.matrix(&[gate, up])
    }

    fn experts(&mut self, weights: ExpertWeights) -> Result<Experts> {
        let mut place =
            |tensor: Option<Tensor>| tensor.map(|tensor| self.gains(&tensor)).transpose();
        let (inner_biases, output_biases) =
            (place(weights.inner_biases)?, place(weights.output_biases)?);
        let precision = for_experts(self.setup.precision);
        let matrices = (weights.matrices.iter()).map(|all| {
            Ok([
                self.new_matrix(&all[..2], precision)?,
                self.new_matrix(&all[2..], precision)?,
            ])
        });
        Ok(Experts {
            matrices: matrices.collect::<Result<_>>()?,
            inner_biases,
            output_biases,
            scales: weights.scales.map(|scales| scales.to_vec1()).transpose()?,
        })
    }

    fn gains(&mut self, weights: &Tensor) -> Result<Tensor> {
        Ok((weights.to_dtype(DType::F32)?).to_device(&self.platform.device)?)
    }

    fn rows(&mut self, _count: usize, _width: usize) -> Result<Rows> {
        Ok(None)
    }

    fn operand(&mut self, _width: usize) -> Result<Rows> {
        Ok(None)
    }

    fn run(&mut self, step: ValidStep, mut pass: impl Pass<Self>) -> Result<Executed> {
        let start = Instant::now();
        (self.flops, self.experts) = (0, 0);
        self.platform.pool.clone().install(|| {
            self.batch = Some(Batch::new(step, &self.setup, &self.platform.device)?);
            pass(self)
        })?;
        self.platform.device.synchronize()?;
        Ok(Executed {
            elapsed: start.elapsed(),
            flops: self.flops as u64,
            experts: self.experts as u64,
            ..Executed::default()
        })
    }

    fn embed(&mut self, by: Lookup, table: &Matrix, write: Write, output: &mut Rows) -> Result<()> {
        let indices = self.batch()?.indices(by, &self.platform.device)?;
        write_rows(table.look_up(&indices)?, write, output)
    }

    fn layer_norm(
        &mut self,
        norm: &LayerNorm<Tensor>,
        rows: &mut Rows,
        output: &mut Rows,
    ) -> Result<()> {
        let shifted = filled(rows)?.broadcast_add(&norm.shift)?;
        *rows = Some(layer_norm_slow(
            &shifted,
            &norm.gains,
            &norm.biases,
            self.setup.model.norm_epsilon,
        )?);
        output.clone_from(rows);
        Ok(())
    }

    fn pool(&mut self, input: &Rows, (rows, operand): (&mut Rows, &mut Rows)) -> Result<()> {
        let (input, batch) = (filled(input)?, self.batch()?);
        let pooling = self
            .setup
            .model
            .shape
            .pooling
            .context("the model does not pool")?;
        let means = batch
            .step
            .chunks
            .iter()
            .flat_map(Chunk::sampled)
            .map(|(row, ..)| {
                let own = pooling.method.rows(row, batch.positions[row]);
                input.narrow(0, own.start, own.len())?.mean_keepdim(0)
            });
        *rows = Some(Tensor::cat(&means.collect::<Result<Vec<_>, _>>()?, 0)?);
        operand.clone_from(rows);
        Ok(())
    }

    fn activated_linear(
        &mut self,
        input: &Rows,
        (matrix, bias): (&Matrix, &Tensor),
        function: Function,
        output: &mut Rows,
    ) -> Result<()> {
        let sums = self.multiply(filled(input)?, matrix)?.broadcast_add(bias)?;
        *output = Some(match function {
            Function::Gelu => sums.gelu_erf()?,
            Function::Tanh => sums.tanh()?,
        });
        Ok(())
    }

    fn norm(
        &mut self,
        select: Select,
        input: &Rows,
        gains: &Tensor,
        output: &mut Rows,
    ) -> Result<()> {
        let (input, epsilon) = (filled(input)?, self.setup.model.norm_epsilon);
        *output = match (select, &self.batch()?.sampled_rows) {
            (Select::All, _) => Some(rms_norm(input, gains, epsilon)?),
            (Select::Sampled, Some(rows)) => {
                Some(rms_norm(&input.index_select(rows, 0)?, gains, epsilon)?)
            }
            (Select::Sampled, None) => None,
        };
        Ok(())
    }

    fn linear(
        &mut self,
        input: &Rows,
        matrix: &Matrix,
        write: Write,
        output: &mut Rows,
    ) -> Result<()> {
        let Some(input) = input else {
            *output = None;
            return Ok(());
        };
        write_rows(self.multiply(input, matrix)?, write, output)
    }

    fn norm_rows(
        &mut self,
        input: &Rows,
        (gains, group): (&Tensor, usize),
        write: Write,
        output: &mut Rows,
    ) -> Result<()> {
        let groups = filled(input)?.reshape(((), group))?;
        let normed = rms_norm(&groups, gains, self.setup.model.norm_epsilon)?;
        write_rows(normed.reshape(filled(input)?.shape())?, write, output)
    }

    fn take(&mut self, input: &Rows, columns: Range<usize>, output: &mut Rows) -> Result<()> {
        *output = Some(
            filled(input)?
                .narrow(1, columns.start, columns.len())?
                .contiguous()?,
        );
        Ok(())
    }

    fn scale_and_bias(&mut self, scale: f32, bias: Option<&Tensor>, rows: &mut Rows) -> Result<()> {
        let scaled = (filled(rows)? * f64::from(scale))?;
        *rows = Some(bias.map_or(Ok(scaled.clone()), |bias| scaled.broadcast_add(bias))?);
        Ok(())
    }

    fn gate(&mut self, gate: Gate, gates: &Rows, values: &mut Rows) -> Result<()> {
        let (gates, ungated) = (filled(gates)?, filled(values)?);
        *values = Some(match gate {
            Gate::Sigmoid => ungated.broadcast_mul(&sigmoid(gates)?)?,
            Gate::Activation => activate(
                self.setup.model.activation,
                &Tensor::cat(&[gates, ungated], 1)?,
            )?,
        });
        Ok(())
    }

    fn gated_linear(&mut self, input: &Rows, matrix: &Matrix, output: &mut Rows) -> Result<()> {
        let both = self.multiply(filled(input)?, matrix)?;
        *output = Some(activate(self.setup.model.activation, &both)?);
        Ok(())
    }

    fn mix_experts(
        &mut self,
        input: &Rows,
        scores: &Rows,
        experts: &Experts,
        write: Write,
        output: &mut Rows,
    ) -> Result<()> {
        let model = &self.setup.model;
        let how = (
            model.experts().context("the model has no experts")?,
            model.activation,
        );
        let multiply = |rows: &Tensor, matrix: &Matrix| self.multiply(rows, matrix);
        let (mixed, used) = experts.mix(how, filled(input)?, filled(scores)?, multiply)?;
        self.experts += used;
        write_rows(mixed, write, output)
    }

    fn adjust_heads(
        &mut self,
        layer: usize,
        bias: Option<&Tensor>,
        norms: Option<&Tensor>,
        qkv: &mut Rows,
    ) -> Result<()> {
        self.scale_and_bias(1.0, bias, qkv)?;
        let (attention, epsilon) = (
            self.setup.model.attention(layer),
            self.setup.model.norm_epsilon,
        );
        let (mut parts, mut heads) = (split_heads(attention, filled(qkv)?)?, 0);
        if attention.keys == Keys::AlsoValues {
            parts.push(parts[1].clone());
        }
        for (part, gains) in parts
            .iter_mut()
            .zip(norms.map_or(Ok(Vec::new()), |all| all.chunk(3, 0))?)
        {
            heads += part.dim(1)?;
            if heads <= attention.normed_heads() {
                *part = rms_norm(part, &gains, epsilon)?;
            }
        }
        *qkv = Some(join_heads(&parts)?);
        Ok(())
    }

    fn rotate_and_store(&mut self, layer: usize, qkv: &mut Rows) -> Result<()> {
        let (batch, attention) = (self.batch()?, self.setup.model.attention(layer));
        let mut parts = split_heads(attention, filled(qkv)?)?;
        for part in parts.iter_mut().take(2) {
            *part = batch.rotate(layer, part)?;
        }
        parts[0] = batch.scale_queries(attention, &parts[0])?;
        if let Some(cache) = self.caches.get(&layer) {
            batch.plan(layer).store(&join_heads(&parts[1..])?, cache)?;
        }
        *qkv = Some(join_heads(&parts)?);
        Ok(())
    }

    fn attend(
        &mut self,
        layer: usize,
        qkv: &Rows,
        sinks: Option<&Tensor>,
        output: &mut Rows,
    ) -> Result<()> {
        let (model, plan) = (&self.setup.model, self.batch()?.plan(layer));
        let (width, cache) = (
            model.attention(layer).width(),
            &self.caches[&model.cache_of(layer)],
        );
        *output = Some(plan.attend(&filled(qkv)?.narrow(1, 0, width)?, cache, sinks)?);
        self.flops += 4 * plan.pairs * width;
        Ok(())
    }

    fn recur(
        &mut self,
        layer: usize,
        weights: &Recurrence<Tensor>,
        (projected, controls): (&mut Rows, &Rows),
        output: &mut Rows,
    ) -> Result<()> {
        let (model, batch) = (
            &self.setup.model,
            self.batch.as_ref().context("no step is running")?,
        );
        let net = model
            .delta_net()
            .context("the model has no recurrent layer")?;
        let (states, rows) = (
            self.states.entry(layer).or_default(),
            [filled(projected)?, filled(controls)?],
        );
        *output = Some(states.recur((net, model.norm_epsilon), &batch.step, weights, rows)?);
        self.flops += batch.step.tokens.len() * net.row_flops();
        Ok(())
    }

    fn cap(&mut self, cap: f32, logits: &mut Rows) -> Result<()> {
        if let Some(logits) = logits {
            *logits = ((&*logits / f64::from(cap))?.tanh()? * f64::from(cap))?;
        }
        Ok(())
    }

    fn sample(&mut self, logits: &mut Rows) -> Result<()> {
        let logits = self.read(logits, usize::MAX)?;
        let (step, model) = (&self.batch()?.step, &self.setup.model);
        self.sampled = sample_step(step, &logits, model.shape.vocabulary, &model.end_tokens);
        Ok(())
    }

    fn take_sampled(&mut self, sampled: &mut Vec<Option<Sampled>>) -> Result<()> {
        sampled.append(&mut self.sampled);
        Ok(())
    }

    fn read(&mut self, rows: &Rows, count: usize) -> Result<Vec<f32>> {
        let Some(rows) = rows else {
            return Ok(Vec::new());
        };
        Ok((rows.narrow(0, 0, count.min(rows.dim(0)?))?.flatten_all()?).to_vec1()?)
    }
}
