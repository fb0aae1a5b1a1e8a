//! The sizes that the engine's buffers were made for, and how memory is split among its three pools.

use serde::{Deserialize, Serialize};

use crate::{BLOCK_TOKENS, ModelShape};

/// A sequence's own state, and checkpoints for its prefix.
const STATES_FOR_A_SEQUENCE: usize = 4;
/// Of a pool whose blocks take no memory. The prefix cache could not usefully keep track of more.
const MOST_BLOCKS: usize = 1 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capacity {
    /// Of the layers that attend to every position. In a model with none, they take no memory.
    pub kv_blocks: usize,
    /// Of the windowed layers.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub window_blocks: usize,
    /// Of the recurrent layers. One holds a sequence's state in all of them.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub states: usize,
    pub step_tokens: usize,
    /// Also the most rows that a step can sample.
    pub step_sequences: usize,
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}

impl Capacity {
    /// With pools that take at most `bytes`. Windows and states get up to half, if other layers need the rest.
    pub fn with_pools(self, shape: &ModelShape, bytes: usize) -> Self {
        let costs = shape.costs();
        let [full, windowed] =
            [costs.full, costs.windowed].map(|layers| BLOCK_TOKENS * shape.kv_bytes(layers));
        let bounded = if full == 0 { bytes } else { bytes / 2 };
        // Nothing can be served without one state, so that one may take more than half.
        let for_one = costs.state_bytes.min(bytes.saturating_sub(full + windowed));
        let for_states = if windowed == 0 { bounded } else { bounded / 2 };
        let states = (for_states
            .max(for_one)
            .checked_div(costs.state_bytes)
            .unwrap_or(0))
        .min(STATES_FOR_A_SEQUENCE * self.step_sequences);
        let [bytes, bounded] =
            [bytes, bounded].map(|all| all.saturating_sub(states * costs.state_bytes));
        // A block in a window has a twin in the other pool, so more would go unused.
        let one_window = shape.window.map_or(0, |window| {
            (window + BLOCK_TOKENS - 1).div_ceil(BLOCK_TOKENS)
        });
        let window_blocks = (bounded.checked_div(windowed).unwrap_or(0))
            // With fewer, no sequence could outgrow its window.
            .max(one_window)
            .min(bytes / (full + windowed).max(1));
        let unbounded = MOST_BLOCKS.min(self.step_sequences * shape.context.div_ceil(BLOCK_TOKENS));
        let kv_blocks = (bytes - window_blocks * windowed).checked_div(full);
        Self {
            kv_blocks: kv_blocks.unwrap_or(unbounded.max(window_blocks)),
            window_blocks,
            states,
            ..self
        }
    }

    pub fn pool_bytes(&self, shape: &ModelShape) -> usize {
        let costs = shape.costs();
        let blocks = self.kv_blocks * shape.kv_bytes(costs.full)
            + self.window_blocks * shape.kv_bytes(costs.windowed);
        BLOCK_TOKENS * blocks + self.states * costs.state_bytes
    }

    /// The fewest MiB from which [`Self::with_pools`] makes pools as large as these.
    pub fn pool_mib(&self, shape: &ModelShape) -> usize {
        let least = self.pool_bytes(shape).div_ceil(1 << 20);
        // The split rounds down, and states and windows get only a share, so their own bytes may be too few.
        (least..=4 * least)
            .find(|mib| self.with_pools(shape, mib << 20).holds(self))
            .unwrap_or(least)
    }

    /// Whether every step that is valid for `other` is valid for this.
    pub fn holds(&self, other: &Self) -> bool {
        self.kv_blocks >= other.kv_blocks
            && self.window_blocks >= other.window_blocks
            && self.states >= other.states
            && self.step_tokens >= other.step_tokens
            && self.step_sequences >= other.step_sequences
    }

    /// The most positions that one sequence can have in the pools.
    pub fn longest_sequence(&self, shape: &ModelShape) -> usize {
        let in_windows = self.window_blocks * BLOCK_TOKENS;
        match shape.window {
            _ if shape.costs().state_bytes > 0 && self.states == 0 => 0,
            // A window that starts inside a block reaches into one more.
            Some(window) if in_windows < window + BLOCK_TOKENS - 1 => in_windows,
            _ => usize::MAX,
        }
        .min(self.kv_blocks * BLOCK_TOKENS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{AttentionCosts, Costs};

    const MIB: usize = 1 << 20;
    const STEP: Capacity = Capacity {
        kv_blocks: 0,
        window_blocks: 0,
        states: 0,
        step_tokens: 256,
        step_sequences: 8,
    };

    /// From the KiB that a block takes in each kind of layer, and the MiB of a state.
    fn shape(full: usize, windowed: usize, state: usize) -> ModelShape {
        let attention = |kib: usize| AttentionCosts {
            cached: kib * 1024 / BLOCK_TOKENS / 2,
            ..Default::default()
        };
        ModelShape {
            context: 32_768,
            window: (windowed > 0).then_some(512),
            costs: Some(Costs {
                full: attention(full),
                windowed: attention(windowed),
                state_bytes: state * MIB,
                ..Costs::default()
            }),
            ..ModelShape::UNKNOWN
        }
    }

    #[test]
    fn memory_goes_to_the_pools_that_the_model_needs() {
        for (shape, mib, expected) in [
            (shape(256, 0, 0), 100, (400, 0, 0)),
            (shape(0, 256, 0), 100, (8 * 2048, 400, 0)),
            (shape(64, 256, 0), 100, (800, 200, 0)),
            (shape(16, 2048, 0), 100, (2176, 33, 0)),
            (shape(192, 64, 0), 100, (400, 400, 0)),
            (shape(256, 0, 20), 100, (240, 0, 2)),
            (shape(256, 0, 80), 100, (80, 0, 1)),
            (shape(256, 0, 20), 2000, (5440, 0, 32)),
            (shape(64, 256, 5), 100, (800, 100, 5)),
        ] {
            let pools = STEP.with_pools(&shape, mib * MIB);
            assert_eq!(
                (pools.kv_blocks, pools.window_blocks, pools.states),
                expected
            );
        }
    }

    #[test]
    fn pools_fit_their_memory_and_a_restarted_engine_gets_pools_as_large() {
        for shape in [
            shape(360, 0, 0),
            shape(0, 360, 0),
            shape(70, 350, 0),
            shape(190, 0, 19),
            shape(70, 350, 7),
        ] {
            for bytes in (20 * MIB..2000 * MIB).step_by(7_654_321) {
                let pools = STEP.with_pools(&shape, bytes);
                assert!(pools.pool_bytes(&shape) <= bytes && pools.longest_sequence(&shape) > 0);
                let again = STEP.with_pools(&shape, pools.pool_mib(&shape) * MIB);
                assert!(again.holds(&pools), "{again:?} after {pools:?}");
            }
        }
    }

    #[test]
    fn a_sequence_outgrows_the_window_pool_only_if_a_window_fits_at_any_offset() {
        let longest = |window_blocks, states| {
            Capacity {
                kv_blocks: 1000,
                window_blocks,
                states,
                ..STEP
            }
            .longest_sequence(&shape(64, 256, 1))
        };
        assert_eq!(
            [longest(32, 1), longest(33, 1), longest(33, 0)],
            [512, 16_000, 0]
        );
    }
}
