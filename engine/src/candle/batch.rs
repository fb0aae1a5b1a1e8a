//! The current step, on the device.

use anyhow::Result;
use brim_step::{Chunk, Step};
use candle_core::{Device, Tensor};
use candle_nn::rotary_emb::rope_thd;

use super::attention::Plan;
use crate::device::{Lookup, Setup};
use crate::model::Attention;
use crate::rotary::Rotary;
use crate::validate::ValidStep;

pub struct Batch {
    pub step: Step,
    pub sampled_rows: Option<Tensor>,
    pub positions: Vec<usize>,
    /// For each kind of layer, and each layer's kind.
    turns: (Vec<Option<Turns>>, Vec<usize>),
    plans: (Vec<Plan>, Vec<usize>),
}

/// Cosines and sines, as `[row, pair of dimensions]`.
struct Turns(Tensor, Tensor);

impl Turns {
    /// On the host, since a GPU's quick sine is poor far from zero.
    fn new(rotary: &Rotary, positions: &[usize], device: &Device) -> Result<Self> {
        let frequencies = rotary.frequencies();
        let angles =
            (positions.iter()).flat_map(|&at| frequencies.iter().map(move |each| at as f32 * each));
        let by_row = |wave: fn(f32) -> f32| {
            let values = Vec::from_iter(angles.clone().map(|angle| rotary.amplitude * wave(angle)));
            Tensor::from_vec(values, ((), frequencies.len()), device)
        };
        Ok(Self(by_row(f32::cos)?, by_row(f32::sin)?))
    }
}

impl Batch {
    pub fn new(step: ValidStep, setup: &Setup, device: &Device) -> Result<Self> {
        let positions =
            (step.chunks.iter()).flat_map(|chunk| (chunk.start..).take(chunk.tokens.len()));
        let positions = Vec::from_iter(positions);
        let sampled = step.chunks.iter().flat_map(Chunk::sampled);
        let sampled: Vec<_> = sampled.map(|(row, ..)| row as u32).collect();
        let (rotaries, rotary_of) = setup.model.kinds(|each| each.rotary.clone());
        let turns = (rotaries.iter()).map(|each| {
            (each.dimensions > 0)
                .then(|| Turns::new(each, &positions, device))
                .transpose()
        });
        let (layouts, layout_of) = setup.model.kinds(Attention::layout);
        let plans = layouts
            .iter()
            .map(|&each| Plan::new(step, each, setup, device));
        Ok(Self {
            step: Step::clone(&step),
            sampled_rows: (!sampled.is_empty())
                .then(|| Tensor::new(sampled, device))
                .transpose()?,
            turns: (turns.collect::<Result<_>>()?, rotary_of),
            plans: (plans.collect::<Result<_, _>>()?, layout_of),
            positions,
        })
    }

    /// For each row.
    pub fn indices(&self, by: Lookup, device: &Device) -> Result<Tensor> {
        let rows = (self.step.chunks.iter())
            .flat_map(|chunk| chunk.tokens.clone().map(move |row| (chunk, row)));
        let index = |(chunk, row): (&Chunk, usize)| match by {
            Lookup::Token => self.step.tokens[row],
            Lookup::Position => self.positions[row] as u32,
            Lookup::TokenType => chunk.token_type(self.positions[row]) as u32,
        };
        Ok(Tensor::from_iter(rows.map(index), device)?)
    }

    pub fn plan(&self, layer: usize) -> &Plan {
        &self.plans.0[self.plans.1[layer]]
    }

    /// `heads` is `[row, head, dimension]`, here and below.
    pub fn rotate(&self, layer: usize, heads: &Tensor) -> Result<Tensor> {
        let Some(Turns(cosines, sines)) = &self.turns.0[self.turns.1[layer]] else {
            return Ok(heads.clone());
        };
        let (turning, size) = (2 * cosines.dim(1)?, heads.dim(2)?);
        let part = heads.narrow(2, 0, turning)?.contiguous()?.unsqueeze(0)?;
        let turned = rope_thd(&part, cosines, sines)?.squeeze(0)?;
        Ok(match size - turning {
            0 => turned,
            still => Tensor::cat(&[turned, heads.narrow(2, turning, still)?], 2)?.contiguous()?,
        })
    }

    pub fn scale_queries(&self, attention: &Attention, heads: &Tensor) -> Result<Tensor> {
        let scales = Vec::from_iter(self.positions.iter().map(|&at| attention.query_scale(at)));
        Ok(heads.broadcast_mul(&Tensor::from_vec(scales, ((), 1, 1), heads.device())?)?)
    }
}
