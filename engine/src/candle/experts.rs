//! A layer's experts, and the activation that they share with the MLP.

use anyhow::Result;
use candle_core::Tensor;
use candle_nn::ops::{sigmoid, swiglu};

use super::matrix::Matrix;
use crate::model::{self, Activation};
use crate::routing::{Pick, route};

pub struct Experts {
    /// Each expert's gate and up matrices as one, and its down matrix.
    pub matrices: Vec<[Matrix; 2]>,
    pub inner_biases: Option<Tensor>,
    pub output_biases: Option<Tensor>,
    pub scales: Option<Vec<f32>>,
}

/// Each row of `both` holds the gates, and then what they gate.
pub fn activate(activation: Activation, both: &Tensor) -> Result<Tensor> {
    if activation == Activation::SILU {
        return Ok(swiglu(both)?);
    }
    let Activation {
        linear,
        cubic,
        limit,
        offset,
    } = activation;
    let halves = both.chunk(2, 1)?;
    let (gates, ups) = (halves[0].minimum(limit)?, halves[1].clamp(-limit, limit)?);
    let opening = sigmoid(&(gates.sqr()?.affine(cubic.into(), linear.into())? * &gates)?)?;
    Ok(((gates * opening)? * (ups + f64::from(offset))?)?)
}

impl Experts {
    /// Gives the weighted sums, and how many experts had a row.
    pub fn mix(
        &self,
        (sizes, activation): (model::Experts, Activation),
        input: &Tensor,
        scores: &Tensor,
        mut multiply: impl FnMut(&Tensor, &Matrix) -> Result<Tensor>,
    ) -> Result<(Tensor, usize)> {
        let (device, scores) = (input.device(), scores.to_vec2::<f32>()?);
        let mut picks = vec![Pick::default(); scores.len() * sizes.active];
        for (scores, picks) in scores.iter().zip(picks.chunks_mut(sizes.active)) {
            route(&sizes, scores, picks);
        }
        let mut by_expert = Vec::from_iter(0..picks.len());
        by_expert.sort_by_key(|&pick| picks[pick].expert);

        let mut outputs = Vec::new();
        for group in by_expert.chunk_by(|&a, &b| picks[a].expert == picks[b].expert) {
            let expert = picks[group[0]].expert;
            let biased = |rows: Tensor, biases: &Option<Tensor>| match biases {
                Some(biases) => rows.broadcast_add(&biases.get(expert)?),
                None => Ok(rows),
            };
            let rows = Tensor::from_iter(
                group.iter().map(|pick| (pick / sizes.active) as u32),
                device,
            )?;
            let [gate_up, down] = &self.matrices[expert];
            let both = biased(
                multiply(&input.index_select(&rows, 0)?, gate_up)?,
                &self.inner_biases,
            )?;
            outputs.push(biased(
                multiply(&activate(activation, &both)?, down)?,
                &self.output_biases,
            )?);
        }

        let mut places = vec![0; picks.len()];
        (0_u32..)
            .zip(&by_expert)
            .for_each(|(place, &pick)| places[pick] = place);
        let scale = |pick: &Pick| {
            self.scales
                .as_ref()
                .map_or(1.0, |scales| scales[pick.expert])
        };
        let weights =
            Tensor::from_iter(picks.iter().map(|pick| pick.weight * scale(pick)), device)?;
        let weighted = (Tensor::cat(&outputs, 0)?
            .index_select(&Tensor::new(places, device)?, 0)?)
        .broadcast_mul(&weights.unsqueeze(1)?)?;
        Ok((
            weighted.reshape((scores.len(), sizes.active, ()))?.sum(1)?,
            outputs.len(),
        ))
    }
}
