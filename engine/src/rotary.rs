//! Rotary position settings, and the frequencies that they give.

use std::f32::consts::TAU;

#[derive(Clone, Debug, PartialEq)]
pub struct Rotary {
    pub theta: f32,
    pub scaling: Scaling,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Scaling {
    None,
    Linear {
        factor: f32,
    },
    /// Slows the pairs that turn under `low_turns` times in the original context, keeps those that
    /// turn over `high_turns` times, and blends between.
    Llama3 {
        factor: f32,
        low_turns: f32,
        high_turns: f32,
        original_context: f32,
    },
    /// Slows each pair by its own factor.
    ByPair {
        factors: Vec<f32>,
    },
}

impl Rotary {
    /// Radians per position for each pair `(i, i + head_size / 2)`. In f32, as models are trained.
    pub fn frequencies(&self, head_size: usize) -> Vec<f32> {
        (0..head_size / 2)
            .map(|pair| 1.0 / self.theta.powf((2 * pair) as f32 / head_size as f32))
            .enumerate()
            .map(|(pair, frequency)| self.scaling.apply(pair, frequency))
            .collect()
    }
}

impl Scaling {
    fn apply(&self, pair: usize, frequency: f32) -> f32 {
        match *self {
            Self::None => frequency,
            Self::Linear { factor } => frequency / factor,
            Self::ByPair { ref factors } => frequency / factors[pair],
            Self::Llama3 {
                factor,
                low_turns,
                high_turns,
                original_context,
            } => {
                let turns = original_context * frequency / TAU;
                let kept = ((turns - low_turns) / (high_turns - low_turns)).clamp(0.0, 1.0);
                (1.0 - kept) * frequency / factor + kept * frequency
            }
        }
    }
}
