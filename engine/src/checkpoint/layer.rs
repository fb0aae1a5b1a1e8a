//! The tensors of one layer, however a family joins, stacks or parts them in its files.

use anyhow::{Context, Result};
use candle_core::{DType, Tensor};

use super::Checkpoint;
use crate::model::{Experts, Tensors};
use crate::weights::{ExpertWeights, Weights};

/// Modules that a file may join into one, which is named last.
const JOINED: [(&[&str], &str); 2] = [
    (
        &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "self_attn.qkv_proj",
    ),
    (&["mlp.gate_proj", "mlp.up_proj"], "mlp.gate_up_proj"),
];

/// A name that the model doesn't list gives nothing, whatever the files have.
pub struct Saved<'a> {
    checkpoint: &'a Checkpoint,
    prefix: String,
    listed: Tensors,
}

/// For a tensor that the model must list.
pub fn listed(tensor: Option<Tensor>) -> Result<Tensor> {
    tensor.context("the model's list of tensors lacks one that its layers need")
}

impl Checkpoint {
    pub fn layer(&self, index: usize) -> Saved<'_> {
        Saved {
            checkpoint: self,
            prefix: format!("model.layers.{index}."),
            listed: [self.model.matrices(index), self.model.vectors(index)].concat(),
        }
    }

    /// What is in no layer.
    pub fn outer(&self) -> Saved<'_> {
        Saved {
            checkpoint: self,
            prefix: String::new(),
            listed: [self.model.outer_matrices(), self.model.outer_vectors()].concat(),
        }
    }
}

impl Saved<'_> {
    fn dims(&self, name: &str) -> Option<&[usize]> {
        let (_, dims) = self.listed.iter().find(|(listed, _)| *listed == name)?;
        Some(dims)
    }

    fn has(&self, module: &str) -> bool {
        self.checkpoint.has(&format!("{}{module}", self.prefix))
    }

    fn read_matrix(&self, module: &str, dims: &[usize]) -> Result<Weights> {
        self.checkpoint
            .matrix(&format!("{}{module}", self.prefix), dims)
    }

    fn read_tensor(&self, name: &str, dims: &[usize]) -> Result<Tensor> {
        let tensor = self
            .checkpoint
            .tensor(&format!("{}{name}", self.prefix), dims)?;
        Ok(tensor.to_dtype(DType::F32)?)
    }

    /// In f32.
    pub fn vector(&self, name: &str) -> Result<Option<Tensor>> {
        self.dims(name)
            .map(|dims| self.read_tensor(name, dims))
            .transpose()
    }

    /// An RMS norm's gains, ready to multiply by.
    pub fn gains(&self, module: &str) -> Result<Option<Tensor>> {
        let offset = f64::from(self.checkpoint.model.gain_offset);
        let saved = self.vector(&format!("{module}.weight"))?;
        Ok(saved.map(|saved| saved + offset).transpose()?)
    }

    pub fn matrix(&self, module: &str) -> Result<Weights> {
        let dims = self
            .dims(module)
            .with_context(|| format!("the model has no {module}"))?;
        self.read_matrix(module, dims)
    }

    /// Those of them that the model has, in order.
    pub fn matrices(&self, modules: &[&str]) -> Result<Vec<Weights>> {
        let listed = Vec::from_iter(
            modules
                .iter()
                .filter_map(|name| Some((name, self.dims(name)?))),
        );
        let joined = JOINED
            .iter()
            .find(|(parts, whole)| *parts == modules && self.has(whole));
        let (Some((_, whole)), [(_, first), ..]) = (joined, &listed[..]) else {
            return listed
                .iter()
                .map(|(module, dims)| self.read_matrix(module, dims))
                .collect();
        };
        let outputs = listed.iter().map(|(_, dims)| dims[0]).sum();
        let (whole, mut end) = (self.read_matrix(whole, &[outputs, first[1]])?, 0);
        let parts = listed.iter().map(|(_, dims)| {
            end += dims[0];
            whole.select(end - dims[0]..end)
        });
        parts.collect()
    }

    pub fn experts(&self, experts: &Experts) -> Result<ExpertWeights> {
        let (hidden, inner) = (self.checkpoint.model.shape.hidden, experts.inner);
        let is_joined = self.has("experts.gate_up_proj");
        let is_interleaved = is_joined && experts.is_interleaved;
        // A gate's outputs, or those of what it gates, among both.
        let half = |side: usize| {
            (0..inner).map(move |at| {
                if is_interleaved {
                    2 * at + side
                } else {
                    side * inner + at
                }
            })
        };
        let each = |module, dims| self.each_expert(experts.count, module, dims, is_interleaved);
        let (gates, ups): (Vec<_>, Vec<_>) = match is_joined {
            true => (each("gate_up_proj", [2 * inner, hidden])?.iter())
                .map(|both| Ok((both.select(half(0))?, both.select(half(1))?)))
                .collect::<Result<_>>()?,
            false => (
                each("gate_proj", [inner, hidden])?,
                each("up_proj", [inner, hidden])?,
            ),
        };
        let downs = each("down_proj", [hidden, inner])?;

        let inner_biases = match (experts.has_biases, is_joined) {
            (true, true) => {
                let both =
                    self.read_tensor("experts.gate_up_proj.bias", &[experts.count, 2 * inner])?;
                let order = half(0).chain(half(1)).map(|at| at as u32);
                Some(both.index_select(&Tensor::from_iter(order, both.device())?, 1)?)
            }
            _ => (self
                .vector("experts.gate_proj.bias")?
                .zip(self.vector("experts.up_proj.bias")?))
            .map(|(gates, ups)| Tensor::cat(&[gates, ups], 1))
            .transpose()?,
        };
        Ok(ExpertWeights {
            matrices: (gates.into_iter().zip(ups).zip(downs))
                .map(|((gate, up), down)| [gate, up, down])
                .collect(),
            inner_biases,
            output_biases: self.vector("experts.down_proj.bias")?,
            scales: self.vector("router.per_expert_scale")?,
        })
    }

    /// From a stack, or from a module for each.
    fn each_expert(
        &self,
        count: usize,
        module: &str,
        [outputs, inputs]: [usize; 2],
        is_transposed: bool,
    ) -> Result<Vec<Weights>> {
        let (stack, own) = (format!("experts.{module}"), |at| {
            format!("experts.{at}.{module}")
        });
        if self.has(&own(0)) {
            return (0..count)
                .map(|at| self.read_matrix(&own(at), &[outputs, inputs]))
                .collect();
        }
        let name = format!("{}{stack}.weight", self.prefix);
        if is_transposed && self.checkpoint.has_plain(&name) {
            let all = self.checkpoint.tensor(&name, &[count, inputs, outputs])?;
            return (0..count)
                .map(|at| Ok(Weights::Dense(all.get(at)?.t()?.contiguous()?)))
                .collect();
        }
        let all = self.read_matrix(&stack, &[count, outputs, inputs])?;
        (0..count)
            .map(|at| all.select(at * outputs..(at + 1) * outputs))
            .collect()
    }
}
