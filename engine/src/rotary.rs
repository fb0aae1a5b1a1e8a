//! Rotary position settings, and the frequencies that they give.

use std::f32::consts::TAU;

#[derive(Clone, Debug, PartialEq)]
pub struct Rotary {
    pub theta: f32,
    /// How many of a head's dimensions turn, from the first on. It may be none.
    pub dimensions: usize,
    pub scaling: Scaling,
    /// Multiplies the dimensions that turn.
    pub amplitude: f32,
    /// Queries grow by the first of these times `ln(1 + n)`, after `n` whole periods of the second.
    pub query_growth: (f32, usize),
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
    /// The same, but the blend is even in the pair's index, and not in its turns.
    Yarn {
        factor: f32,
        low_turns: f32,
        high_turns: f32,
        original_context: f32,
        /// Whether the blend starts and ends at whole pairs.
        is_truncated: bool,
    },
    /// Slows each pair by its own factor. An infinite one stops it.
    ByPair {
        factors: Vec<f32>,
    },
}

impl Rotary {
    pub fn plain(theta: f32, dimensions: usize) -> Self {
        Self {
            theta,
            dimensions,
            scaling: Scaling::None,
            amplitude: 1.0,
            query_growth: (0.0, 1),
        }
    }

    /// Radians per position for each pair `(i, i + dimensions / 2)`. In f32, as models are trained.
    pub fn frequencies(&self) -> Vec<f32> {
        (0..self.dimensions / 2)
            .map(|pair| self.frequency(pair))
            .collect()
    }

    fn frequency(&self, pair: usize) -> f32 {
        let dimensions = self.dimensions as f32;
        let frequency = 1.0 / self.theta.powf((2 * pair) as f32 / dimensions);
        let blend = |kept: f32, factor: f32| (1.0 - kept) * frequency / factor + kept * frequency;
        match self.scaling {
            Scaling::None => frequency,
            Scaling::Linear { factor } => frequency / factor,
            Scaling::ByPair { ref factors } => frequency / factors[pair],
            Scaling::Llama3 {
                factor,
                low_turns,
                high_turns,
                original_context,
            } => {
                let turns = original_context * frequency / TAU;
                blend(
                    ((turns - low_turns) / (high_turns - low_turns)).clamp(0.0, 1.0),
                    factor,
                )
            }
            Scaling::Yarn {
                factor,
                low_turns,
                high_turns,
                original_context,
                is_truncated,
            } => {
                let pair_with = |turns: f32| {
                    dimensions / 2.0 * (original_context / (turns * TAU)).log(self.theta)
                };
                let (first, last) = match is_truncated {
                    true => (pair_with(high_turns).floor(), pair_with(low_turns).ceil()),
                    false => (pair_with(high_turns), pair_with(low_turns)),
                };
                let (first, last) = (first.max(0.0), last.min(dimensions - 1.0));
                let slowed = (pair as f32 - first) / (last - first).max(1e-3);
                blend(1.0 - slowed.clamp(0.0, 1.0), factor)
            }
        }
    }
}
