//! The seam between the proxy and the engine.
//!
//! The proxy plans a [`Step`], the engine runs it as one forward pass and fills a [`StepResult`].
//! Both are flat and reused from step to step, so the hot loop allocates nothing. The engine keeps
//! nothing but its KV blocks and recurrent states, and logits never cross the seam.

mod capacity;
mod cards;
mod costs;
mod counters;
mod execution;
mod pooling;
mod sampling;
mod shape;

use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use capacity::Capacity;
pub use cards::{CARDS, RatedCard};
pub use costs::{AttentionCosts, Costs, ExpertCosts};
pub use counters::{Counter, Counters, Reading};
pub use execution::{Execution, Kernels, Precision};
pub use pooling::{Pooling, PoolingMethod, normalise};
pub use sampling::{Adjustment, MAX_ADJUSTMENTS, Rules, Sampling};
pub use shape::{ModelShape, StoredBytes};

pub type TokenId = u32;
pub type BlockId = u32;
pub type StateId = u32;

/// Positions in one KV block.
pub const BLOCK_TOKENS: usize = 16;

/// The most alternatives that are reported beside a sampled token.
pub const MAX_TOP_LOGPROBS: usize = 20;

/// A failure of the whole engine, after which its KV blocks can't be trusted.
pub type EngineError = Box<dyn std::error::Error + Send + Sync>;

/// The [`EngineError`] of a step that was refused before it could touch anything.
#[derive(Debug)]
pub struct InvalidStep(pub String);

impl std::fmt::Display for InvalidStep {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for InvalidStep {}

pub trait Engine: Send {
    fn handshake(&self) -> &Handshake;

    /// Runs one forward pass and overwrites `result`.
    fn run(&mut self, step: &Step, result: &mut StepResult) -> Result<(), EngineError>;

    /// Like [`Engine::run`]. If the step leaves this thread with nothing to do but wait, it also
    /// calls `meanwhile`, once.
    fn run_overlapped(
        &mut self,
        step: &Step,
        result: &mut StepResult,
        _meanwhile: &mut dyn FnMut(),
    ) -> Result<(), EngineError> {
        self.run(step, result)
    }

    /// The latest readings. It never waits for the device.
    fn counters(&mut self) -> Counters {
        Counters::default()
    }

    /// Changes whenever the KV blocks have been lost. `None`, after a short wait, while the engine is
    /// down. A step that fails and leaves this unchanged is the end of the engine.
    fn epoch(&mut self) -> Option<u64> {
        Some(0)
    }
}

/// What the proxy must know about an engine before it plans a step.
#[derive(Clone, Debug, PartialEq)]
pub struct Handshake {
    pub shape: ModelShape,
    /// Any of these ends an answer.
    pub end_tokens: Vec<TokenId>,
    pub capacity: Capacity,
    pub device: DeviceInfo,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DeviceInfo {
    pub name: String,
    pub kind: DeviceKind,
    pub measured: Ceilings,
    /// The maker's dense peaks, for a card that brim knows.
    pub rated: Option<Ceilings>,
    pub execution: Execution,
}

impl DeviceInfo {
    /// Which kernels run, and why.
    pub fn kernels_in_words(&self) -> String {
        let Execution {
            kernels, reason, ..
        } = &self.execution;
        format!(
            "{} kernels run on {}, because {reason}",
            kernels.name(),
            self.name
        )
    }

    /// The peaks that MFU and MBU are shares of, and where they come from.
    pub fn peaks(&self) -> (Ceilings, &'static str) {
        self.rated
            .map_or((self.measured, "probe"), |rated| (rated, "table"))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DeviceKind {
    Cpu {
        threads: usize,
    },
    /// As NVML spells it, and empty for a GPU that isn't NVIDIA's.
    Gpu {
        uuid: String,
    },
}

/// The two limits of the roofline.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ceilings {
    pub flops_per_second: f64,
    pub bytes_per_second: f64,
}

/// One forward pass over a ragged batch.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Step {
    /// Their token ranges follow one another and cover `tokens`.
    pub chunks: Vec<Chunk>,
    pub tokens: Vec<TokenId>,
    pub blocks: Vec<BlockId>,
    pub window_blocks: Vec<BlockId>,
    pub saves: Vec<Save>,
    pub adjustments: Vec<Adjustment>,
    pub masks: Vec<u32>,
}

/// Consecutive positions of one sequence: a piece of a prompt, or a single decode.
#[derive(Clone, Debug, PartialEq)]
pub struct Chunk {
    /// The position of the first token. Every earlier position is in the KV blocks already.
    pub start: usize,
    /// A range of [`Step::tokens`].
    pub tokens: Range<usize>,
    /// A range of [`Step::blocks`]: the sequence's block table, from position zero.
    pub blocks: Range<usize>,
    /// A range of [`Step::window_blocks`]: the same for windowed layers, but from
    /// [`ModelShape::first_window_block`] of `start`. Empty in a model with no window.
    pub window_blocks: Range<usize>,
    /// Holds the recurrent state before `start`. It is not read if `start` is zero.
    pub state: StateId,
    /// A range of [`Step::saves`], in order of rows. The last is after the chunk's last row. Empty in
    /// a model with no recurrent layer.
    pub saves: Range<usize>,
    /// In a pair of texts, the position at which the second starts.
    pub second_text: Option<usize>,
    /// How to choose the token that follows the chunk, if one is wanted. A model that pools gives a
    /// vector in the token's place.
    pub sampling: Option<Sampling>,
    /// This many of its last tokens are guesses. A token is chosen in place of each, and after them.
    pub drafts: usize,
    /// Those tokens are a prompt's instead, and are only scored.
    pub scores: bool,
    /// For the token that follows the chunk.
    pub rules: Rules,
}

/// Keeps the recurrent state as it is after so many of a chunk's rows. A step saves to each state at
/// most once, and never to one that another chunk starts from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Save {
    pub rows: usize,
    pub state: StateId,
}

impl Chunk {
    /// BERT's token type: 1 in the second text of a pair, and else 0.
    pub fn token_type(&self, position: usize) -> usize {
        (self.second_text.is_some_and(|first| position >= first)).into()
    }

    /// The last position that the one at `position` attends to.
    pub fn last_seen(&self, position: usize, shape: &ModelShape) -> usize {
        match shape.is_bidirectional() {
            true => self.start + self.tokens.len() - 1,
            false => position,
        }
    }

    /// The step's rows that a token is chosen after, with that token's position.
    pub fn sampled(&self) -> impl Iterator<Item = (usize, usize, Sampling)> {
        let rows = self.tokens.end - 1 - self.drafts..self.tokens.end;
        rows.filter_map(|row| {
            Some((
                row,
                self.start + row - self.tokens.start + 1,
                self.sampling?,
            ))
        })
    }
}

impl Step {
    pub fn clear(&mut self) {
        self.chunks.clear();
        self.tokens.clear();
        self.blocks.clear();
        self.window_blocks.clear();
        self.saves.clear();
        self.adjustments.clear();
        self.masks.clear();
    }

    /// For the token that follows one of a chunk's sampled rows.
    pub fn rules(&self, chunk: &Chunk, row: usize) -> Rules {
        match row + 1 < chunk.tokens.end {
            true => Rules {
                forced: chunk.scores.then(|| self.tokens[row + 1]),
                ..Rules::default()
            },
            false => chunk.rules.clone(),
        }
    }

    /// The last chunk's choice.
    pub fn steer(&mut self, adjustments: &[Adjustment], mask: &[u32]) {
        if let Some(Chunk { rules, .. }) = self.chunks.last_mut() {
            rules.adjustments = self.adjustments.len()..self.adjustments.len() + adjustments.len();
            rules.mask = self.masks.len()..self.masks.len() + mask.len();
            self.adjustments.extend_from_slice(adjustments);
            self.masks.extend_from_slice(mask);
        }
    }

    /// Scores the tokens after the last chunk's last `rows` rows. With no `follower`, the very last is chosen.
    pub fn score(&mut self, rows: usize, follower: Option<TokenId>) {
        if let Some(chunk) = self.chunks.last_mut() {
            (chunk.drafts, chunk.scores, chunk.rules.forced) = (rows - 1, true, follower);
        }
    }

    pub fn push(
        &mut self,
        start: usize,
        tokens: &[TokenId],
        blocks: &[BlockId],
        sampling: Option<Sampling>,
    ) {
        self.chunks.push(Chunk {
            start,
            tokens: self.tokens.len()..self.tokens.len() + tokens.len(),
            blocks: self.blocks.len()..self.blocks.len() + blocks.len(),
            window_blocks: 0..0,
            state: 0,
            saves: 0..0,
            second_text: None,
            sampling,
            drafts: 0,
            scores: false,
            rules: Rules::default(),
        });
        self.tokens.extend_from_slice(tokens);
        self.blocks.extend_from_slice(blocks);
    }

    /// Of the last chunk.
    pub fn set_second_text(&mut self, position: Option<usize>) {
        if let Some(chunk) = self.chunks.last_mut() {
            chunk.second_text = position;
        }
    }

    /// Of the last chunk.
    pub fn set_window_blocks(&mut self, blocks: &[BlockId]) {
        if let Some(chunk) = self.chunks.last_mut() {
            chunk.window_blocks = self.window_blocks.len()..self.window_blocks.len() + blocks.len();
            self.window_blocks.extend_from_slice(blocks);
        }
    }

    /// Of the last chunk.
    pub fn set_states(&mut self, from: StateId, saves: impl IntoIterator<Item = Save>) {
        if let Some(chunk) = self.chunks.last_mut() {
            let first = self.saves.len();
            self.saves.extend(saves);
            (chunk.state, chunk.saves) = (from, first..self.saves.len());
        }
    }

    /// For a step that is made without the batcher: gives the last chunk whichever the model needs of
    /// window blocks, numbered as its KV blocks are, and of one state that it updates in place.
    pub fn set_own_caches(&mut self, shape: &ModelShape, state: StateId) {
        let Some(chunk) = self.chunks.last().cloned() else {
            return;
        };
        if shape.window.is_some() {
            let table = self.blocks[chunk.blocks].to_vec();
            self.set_window_blocks(&table[shape.first_window_block(chunk.start)..]);
        }
        if shape.costs().state_bytes > 0 {
            let rows = chunk.tokens.len();
            self.set_states(state, [Save { rows, state }]);
        }
    }

    /// To the last chunk.
    pub fn add_drafts(&mut self, guesses: &[TokenId]) {
        if let Some(chunk) = self.chunks.last_mut() {
            chunk.tokens.end += guesses.len();
            chunk.drafts += guesses.len();
            self.tokens.extend_from_slice(guesses);
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct StepResult {
    /// One for each sampled row, in order. `None` fails that sequence alone: its logits were
    /// not finite.
    pub sampled: Vec<Option<Sampled>>,
    /// In place of `sampled`, from a model that pools: [`ModelShape::pooled_width`] numbers for each.
    pub pooled: Vec<f32>,
    /// By the device's own clock.
    pub elapsed: Duration,
    /// What the engine spent on the host before that clock started.
    pub stalled: Duration,
    /// The part of `elapsed` that was lost because the host gave a CPU's kernels no core.
    pub starved: Duration,
    /// FLOPs on the step's own rows, counted from the shapes that the kernels ran.
    pub flops: u64,
    /// FLOPs on rows that only filled a fixed shape.
    pub padding_flops: u64,
    /// How many experts had any row, summed over the layers. Each one's weights were read once.
    pub experts: u64,
}

/// A chosen token. Log-probabilities are the model's own, before temperature or any filter.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sampled {
    pub chosen: Scored,
    /// The first `top_len` are the likeliest tokens, in order.
    pub top: [Scored; MAX_TOP_LOGPROBS],
    pub top_len: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Scored {
    pub token: TokenId,
    pub logprob: f32,
}
