//! Gated DeltaNet, one position after another.

use std::collections::HashMap;

use anyhow::Result;
use brim_step::{StateId, Step};
use candle_core::{D, DType, Tensor};
use candle_nn::ops::{rms_norm, sigmoid};

use crate::device::Recurrence;
use crate::model::{CONVOLUTION, DeltaNet};

/// Of one layer. A state that was never saved is zeros.
#[derive(Default)]
pub struct States(HashMap<StateId, State>);

#[derive(Clone)]
struct State {
    /// The convolution's earlier inputs, as `[position, channel]`.
    inputs: Tensor,
    /// `[value head, key dimension, value dimension]`.
    matrices: Tensor,
}

/// `ln(1 + e^x)`, in a form that can't overflow.
fn softplus(x: &Tensor) -> Result<Tensor> {
    Ok((x.relu()? + (x.abs()?.neg()?.exp()? + 1.0)?.log()?)?)
}

impl States {
    /// As [`crate::device::Device::recur`].
    pub fn recur(
        &mut self,
        (net, epsilon): (DeltaNet, f32),
        step: &Step,
        weights: &Recurrence<Tensor>,
        [projected, controls]: [&Tensor; 2],
    ) -> Result<Tensor> {
        let (device, heads, channels) = (projected.device(), net.value_heads, net.channels());
        let zeros = State {
            inputs: Tensor::zeros((CONVOLUTION - 1, channels), DType::F32, device)?,
            matrices: Tensor::zeros((heads, net.key_size, net.value_size), DType::F32, device)?,
        };
        let key_heads =
            Tensor::from_iter((0..heads).map(|head| net.key_head(head) as u32), device)?;
        let mut outputs = Vec::new();
        for chunk in &step.chunks {
            let saved = self.0.get(&chunk.state).filter(|_| chunk.start > 0);
            let (mut state, saves) = (
                saved.unwrap_or(&zeros).clone(),
                &step.saves[chunk.saves.clone()],
            );
            for (done, row) in (1..).zip(chunk.tokens.clone()) {
                let own = projected.narrow(0, row, 1)?.narrow(1, 0, channels)?;
                outputs.push(state.advance(net, weights, &key_heads, &own, &controls.get(row)?)?);
                if let Some(save) = saves.iter().find(|save| save.rows == done) {
                    self.0.insert(save.state, state.clone());
                }
            }
        }
        let normed = rms_norm(&Tensor::stack(&outputs, 0)?, &weights.gains, epsilon)?;
        Ok((normed.flatten_from(1)? * projected.narrow(1, channels, net.width())?.silu()?)?)
    }
}

impl State {
    /// Gives `[value head, value dimension]`.
    fn advance(
        &mut self,
        net: DeltaNet,
        weights: &Recurrence<Tensor>,
        key_heads: &Tensor,
        input: &Tensor,
        controls: &Tensor,
    ) -> Result<Tensor> {
        let inputs = Tensor::cat(&[&self.inputs, input], 0)?;
        let mixed = (&inputs * weights.convolution.reshape((CONVOLUTION, ()))?)?
            .sum(0)?
            .silu()?;
        self.inputs = inputs.narrow(0, 1, CONVOLUTION - 1)?;

        let (heads, keys_width) = (net.value_heads, net.key_heads * net.key_size);
        // `[value head, key dimension, 1]`, of length 1.
        let unit = |first: usize| {
            let own = mixed
                .narrow(0, first, keys_width)?
                .reshape((net.key_heads, ()))?;
            let lengths = (own.sqr()?.sum_keepdim(D::Minus1)? + 1e-6)?.sqrt()?;
            own.broadcast_div(&lengths)?
                .index_select(key_heads, 0)?
                .unsqueeze(2)
        };
        let (queries, keys) = (
            (unit(0)? / (net.key_size as f64).sqrt())?,
            unit(keys_width)?,
        );
        let values = mixed
            .narrow(0, 2 * keys_width, net.width())?
            .reshape((heads, 1, ()))?;
        let strengths = sigmoid(&controls.narrow(0, 0, heads)?)?.reshape((heads, 1, 1))?;
        let times = softplus(&(controls.narrow(0, heads, heads)? + &weights.decay_biases)?)?;
        let decays = (times * &weights.decay_rates)?
            .neg()?
            .exp()?
            .reshape((heads, 1, 1))?;

        let decayed = self.matrices.broadcast_mul(&decays)?;
        let recalled = decayed.broadcast_mul(&keys)?.sum_keepdim(1)?;
        let change = (values - recalled)?.broadcast_mul(&strengths)?;
        self.matrices = (decayed + keys.broadcast_mul(&change)?)?;
        Ok(self.matrices.broadcast_mul(&queries)?.sum(1)?)
    }
}
