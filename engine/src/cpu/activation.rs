//! The functions that gates and products go through.

use super::simd::Simd;
use crate::device::Function;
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

#[inline(always)]
pub fn apply<S: Simd>(s: S, function: Function, value: S::V) -> S::V {
    match function {
        Function::Gelu => gelu(s, value),
        Function::Tanh => capped(s, 1.0, value),
    }
}

/// `max(x, 0) - |x| * erfc(|x| / √2) / 2`. erfc is formula 7.1.26 of Abramowitz and Stegun, which is within 2e-7.
#[inline(always)]
fn gelu<S: Simd>(s: S, x: S::V) -> S::V {
    const P: f32 = 0.327_591_1 * std::f32::consts::FRAC_1_SQRT_2;
    const TERMS: [f32; 5] = [
        1.061_405_4,
        -1.453_152,
        1.421_413_8,
        -0.284_496_72,
        0.254_829_6,
    ];
    let (one, size) = (s.splat(1.0), s.max(s.mul(x, s.splat(-1.0)), x));
    let t = s.div(one, s.mul_add(size, s.splat(P), one));
    let mut series = s.splat(-0.5 * TERMS[0]);
    for term in &TERMS[1..] {
        series = s.mul_add(series, t, s.splat(-0.5 * term));
    }
    // The floor keeps the products clear of subnormal numbers, which are slow.
    let bell = s.exp(s.max(s.splat(-60.0), s.mul(s.mul(x, s.splat(-0.5)), x)));
    s.mul_add(s.mul(s.mul(series, t), size), bell, s.max(s.splat(0.0), x))
}
