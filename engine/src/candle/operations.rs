//! candle as a [`Device`]. Each operation puts a new tensor in its output's place.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use brim_step::{Chunk, DeviceInfo, Precision, RatedCard, Sampled, Step};
use candle_core::{DType, Tensor};
use candle_nn::ops::{rms_norm, swiglu};
use candle_nn::rotary_emb::rope_thd;

use super::attention::{Plan, new_cache};
use super::matrix::Matrix;
use super::{CandlePlatform, probe};
use crate::device::{Device, Executed, Pass, Select, Setup, Unusable, Write};
use crate::sampling::sample_step;
use crate::validate::ValidStep;
use crate::weights::{Weights, round};

/// `None` where a step has no such rows, as when it samples nothing.
type Rows = Option<Tensor>;

pub struct Candle {
    platform: CandlePlatform,
    setup: Setup,
    /// For each layer.
    caches: Vec<Tensor>,
    batch: Option<Batch>,
    sampled: Vec<Option<Sampled>>,
    flops: usize,
}

/// The current step, on the device.
struct Batch {
    step: Step,
    tokens: Tensor,
    sampled_rows: Rows,
    /// `[row, pair of dimensions]`.
    cosines: Tensor,
    sines: Tensor,
    attention: Plan,
}

impl Batch {
    fn new(step: &Step, setup: &Setup, device: &candle_core::Device) -> Result<Self> {
        let shape = setup.model.shape;
        let frequencies = setup.model.rotary.frequencies(shape.head_size);
        let angles = (step.chunks.iter())
            .flat_map(|chunk| (chunk.start..).take(chunk.tokens.len()))
            .flat_map(|position| frequencies.iter().map(move |each| position as f32 * each));
        // On the host, since a GPU's quick sine is poor far from zero.
        let (sines, cosines): (Vec<_>, Vec<_>) = angles.map(f32::sin_cos).unzip();
        let by_row = |values| Tensor::from_vec(values, ((), frequencies.len()), device);
        let sampled = step.chunks.iter().flat_map(Chunk::sampled);
        let sampled: Vec<_> = sampled.map(|(row, ..)| row as u32).collect();
        Ok(Self {
            step: step.clone(),
            tokens: Tensor::new(&step.tokens[..], device)?,
            sampled_rows: (!sampled.is_empty())
                .then(|| Tensor::new(sampled, device))
                .transpose()?,
            cosines: by_row(cosines)?,
            sines: by_row(sines)?,
            attention: Plan::new(step, shape, setup.deterministic, device)?,
        })
    }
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
        let (shape, blocks) = (&setup.model.shape, setup.capacity.kv_blocks);
        let caches = (0..shape.layers).map(|_| new_cache(shape, blocks, &platform.device));
        Ok(Self {
            caches: caches.collect::<Result<_, _>>()?,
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

    /// Queries, keys and values, each as `[row, head, dimension]`.
    fn split_heads(&self, qkv: &Tensor) -> Result<[Tensor; 3]> {
        let shape = &self.setup.model.shape;
        let heads = qkv.reshape((qkv.dim(0)?, (), shape.head_size))?;
        let part = |first, count| heads.narrow(1, first, count)?.contiguous();
        Ok([
            part(0, shape.heads)?,
            part(shape.heads, shape.kv_heads)?,
            part(shape.heads + shape.kv_heads, shape.kv_heads)?,
        ])
    }
}

fn join_heads(parts: &[Tensor]) -> Result<Tensor> {
    Ok(Tensor::cat(parts, 1)?.flatten_from(1)?)
}

impl Device for Candle {
    type Matrix = Matrix;
    type Gains = Tensor;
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
        self.flops = 0;
        self.platform.pool.clone().install(|| {
            self.batch = Some(Batch::new(&step, &self.setup, &self.platform.device)?);
            pass(self)
        })?;
        self.platform.device.synchronize()?;
        Ok(Executed {
            elapsed: start.elapsed(),
            flops: self.flops as u64,
            ..Executed::default()
        })
    }

    fn embed(&mut self, table: &Matrix, output: &mut Rows) -> Result<()> {
        *output = Some(table.look_up(&self.batch()?.tokens)?);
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
        *output = match (input, write) {
            (None, _) => None,
            (Some(input), Write::Replace) => Some(self.multiply(input, matrix)?),
            (Some(input), Write::Add) => Some((filled(output)? + self.multiply(input, matrix)?)?),
        };
        Ok(())
    }

    fn gated_linear(&mut self, input: &Rows, matrix: &Matrix, output: &mut Rows) -> Result<()> {
        *output = Some(swiglu(&self.multiply(filled(input)?, matrix)?)?);
        Ok(())
    }

    fn adjust_heads(
        &mut self,
        bias: Option<&Tensor>,
        norms: Option<&Tensor>,
        qkv: &mut Rows,
    ) -> Result<()> {
        if let Some(bias) = bias {
            *qkv = Some(filled(qkv)?.broadcast_add(bias)?);
        }
        if let Some(norms) = norms {
            let mut parts = self.split_heads(filled(qkv)?)?;
            for (part, gains) in parts.iter_mut().zip(norms.chunk(2, 0)?) {
                *part = rms_norm(part, &gains, self.setup.model.norm_epsilon)?;
            }
            *qkv = Some(join_heads(&parts)?);
        }
        Ok(())
    }

    fn rotate_and_store(&mut self, layer: usize, qkv: &mut Rows) -> Result<()> {
        let (batch, mut parts) = (self.batch()?, self.split_heads(filled(qkv)?)?);
        if !self.setup.model.unrotated_layers.contains(&layer) {
            for part in &mut parts[..2] {
                *part = rope_thd(&part.unsqueeze(0)?, &batch.cosines, &batch.sines)?.squeeze(0)?;
            }
        }
        (batch.attention).store(&join_heads(&parts[1..])?, &self.caches[layer])?;
        *qkv = Some(join_heads(&parts)?);
        Ok(())
    }

    fn attend(&mut self, layer: usize, qkv: &Rows, output: &mut Rows) -> Result<()> {
        let (shape, plan) = (&self.setup.model.shape, &self.batch()?.attention);
        let width = shape.heads * shape.head_size;
        *output = Some(plan.attend(&filled(qkv)?.narrow(1, 0, width)?, &self.caches[layer])?);
        self.flops += 4 * plan.pairs * width;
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
