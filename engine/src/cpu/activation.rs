//! The functions that gates go through.

use super::simd::Simd;
use crate::model::Activation;

/// How a gated product finishes.
pub struct Gating<'a> {
    pub activation: Activation,
    /// The gates', and then those of what they gate.
    pub biases: Option<&'a [f32]>,
}

impl Gating<'_> {
    /// For the vector that starts at `column`.
    #[inline(always)]
    pub fn apply<S: Simd>(&self, s: S, column: usize, mut gate: S::V, mut up: S::V) -> S::V {
        if let Some(biases) = self.biases {
            gate = s.add(gate, s.read(&biases[column..]));
            up = s.add(up, s.read(&biases[biases.len() / 2 + column..]));
        }
        gated(s, &self.activation, gate, up)
    }
}

#[inline(always)]
pub fn gated<S: Simd>(s: S, activation: &Activation, gate: S::V, up: S::V) -> S::V {
    let gate = s.min(s.splat(activation.limit), gate);
    let up = s.add(s.clamp(up, activation.limit), s.splat(activation.offset));
    let slope = s.mul_add(
        s.mul(gate, s.splat(activation.cubic)),
        gate,
        s.splat(activation.linear),
    );
    times_sigmoid(s, s.mul(gate, up), s.mul(gate, slope))
}

#[inline(always)]
pub fn times_sigmoid<S: Simd>(s: S, value: S::V, gate: S::V) -> S::V {
    s.div(
        value,
        s.add(s.splat(1.0), s.exp(s.mul(gate, s.splat(-1.0)))),
    )
}

/// `cap * tanh(value / cap)`. An infinity becomes NaN, so that it still fails its sequence.
#[inline(always)]
pub fn capped<S: Simd>(s: S, cap: f32, value: S::V) -> S::V {
    let raised = times_sigmoid(s, s.splat(2.0 * cap), s.mul(value, s.splat(2.0 / cap)));
    s.mul_add(value, s.splat(0.0), s.add(raised, s.splat(-cap)))
}
