//! Amounts of work, and their exact FLOPs.

use std::iter::Sum;
use std::ops::{Add, Sub};

use brim_step::{AttentionCosts, Chunk, ModelShape, Step};

use crate::routing::Routing;

/// A request's token counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tokens {
    /// Those from the cache included.
    pub prompt: usize,
    pub cached: usize,
    pub output: usize,
}

/// The quantities that FLOPs and step time are functions of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Work {
    /// Positions computed.
    pub rows: u64,
    /// Positions attended in a layer with no window, summed over the rows.
    pub pairs: u64,
    /// Positions whose keys and values such a layer reads, once for each chunk.
    pub kv_reads: u64,
    /// Of those two, what a windowed layer leaves out.
    pub pairs_past_window: u64,
    pub reads_past_window: u64,
    /// Rows that go through the output head.
    pub samples: u64,
    /// Each reads and writes a recurrent state, in a model that has one.
    pub chunks: u64,
    /// Further writes of a state: for checkpoints, and before draft tokens.
    pub extra_saves: u64,
    /// [`brim_step::StepResult::experts`], for a step that has run. With 0, as in any sum, they are
    /// expected from the rows.
    pub experts: u64,
}

impl Work {
    pub const NONE: Self = Self {
        rows: 0,
        pairs: 0,
        kv_reads: 0,
        pairs_past_window: 0,
        reads_past_window: 0,
        samples: 0,
        chunks: 0,
        extra_saves: 0,
        experts: 0,
    };

    /// That many rows, with no attention and no sampling.
    pub fn of_rows(rows: usize) -> Self {
        Self {
            rows: rows as u64,
            ..Self::NONE
        }
    }

    /// Computing `count` positions from `start` in one step, with no token sampled.
    #[inline]
    pub fn positions(start: usize, count: usize) -> Self {
        let (start, rows) = (start as u64, count as u64);
        Self {
            rows,
            pairs: rows * start + rows * (rows + 1) / 2,
            kv_reads: start + rows,
            chunks: rows.min(1),
            ..Self::NONE
        }
    }

    /// The next token of a sequence that has `length` tokens.
    #[inline]
    pub fn decode(length: usize, window: Option<usize>) -> Self {
        Self {
            samples: 1,
            ..Self::positions(length.saturating_sub(1), 1).within(window)
        }
    }

    /// Counts what a sliding window hides. It is for one sequence's run of positions, not for a sum.
    #[inline]
    pub fn within(self, window: Option<usize>) -> Self {
        match window {
            Some(window) if self.rows > 0 => self.within_window(window as u64),
            _ => self,
        }
    }

    /// Out of line, so that planning for a model with no window makes no call.
    fn within_window(self, window: u64) -> Self {
        let rows = self.rows;
        let start = (self.pairs - rows * (rows + 1) / 2) / rows;
        let hidden_before = |position: u64| {
            let past = position.saturating_sub(window);
            past * (past + 1) / 2
        };
        Self {
            pairs_past_window: hidden_before(start + rows) - hidden_before(start),
            reads_past_window: (self.kv_reads).saturating_sub(rows + self.chunks * (window - 1)),
            ..self
        }
    }

    pub fn of_step(step: &Step, shape: &ModelShape) -> Self {
        step.chunks
            .iter()
            .map(|chunk| Self::of_chunk(chunk).within(shape.window))
            .sum()
    }

    pub fn of_chunk(chunk: &Chunk) -> Self {
        Self {
            samples: chunk.sampled().count() as u64,
            extra_saves: chunk.saves.len().saturating_sub(1) as u64,
            ..Self::positions(chunk.start, chunk.tokens.len())
        }
    }

    /// The decodes that follow a request's first token.
    pub(crate) fn of_decodes(tokens: Tokens) -> Self {
        let work = Self::positions(tokens.prompt, tokens.output.saturating_sub(1));
        Self {
            kv_reads: work.pairs,
            samples: work.rows,
            chunks: work.rows,
            ..work
        }
    }

    /// What a request's output needed. No output needs nothing.
    pub fn of_request(tokens: Tokens) -> Self {
        if tokens.output == 0 {
            return Self::default();
        }
        let prompt = Self {
            samples: 1,
            ..Self::positions(tokens.cached, tokens.prompt - tokens.cached)
        };
        prompt + Self::of_decodes(tokens)
    }

    pub fn times(self, copies: u64) -> Self {
        self.zip(self, |count, _| count * copies)
    }

    pub fn halved(self) -> Self {
        self.zip(self, |count, _| count / 2)
    }

    /// Positions that a windowed layer reads.
    pub fn window_reads(self) -> u64 {
        self.kv_reads - self.reads_past_window
    }

    /// Reads and writes of a recurrent state.
    pub fn state_moves(self) -> u64 {
        2 * self.chunks + self.extra_saves
    }

    /// Without its attention and its states, which other kernels run.
    pub fn matrices(self) -> Self {
        Self {
            rows: self.rows,
            samples: self.samples,
            experts: self.experts,
            ..Self::NONE
        }
    }

    /// Matrix products, attention and recurrences. Norms, activations and softmax are not counted.
    pub fn flops(self, shape: &ModelShape) -> u64 {
        let costs = shape.costs();
        // In an encoder, each pair of two positions counts in both directions.
        let pairs = match shape.is_bidirectional() {
            true => (2 * self.pairs).saturating_sub(self.rows),
            false => self.pairs,
        };
        self.rows * costs.row_flops as u64
            + pairs * costs.full.pair_flops as u64
            + (self.pairs - self.pairs_past_window) * costs.windowed.pair_flops as u64
            + 2 * self.samples * shape.head_weights() as u64
    }

    /// Bytes that a step of this work has to move.
    pub fn step_bytes(self, shape: &ModelShape) -> u64 {
        self.weight_bytes(shape) + self.cache_bytes(shape)
    }

    /// The weights that it reads: each once, but for experts that no row goes to.
    pub fn weight_bytes(self, shape: &ModelShape) -> u64 {
        let unread = shape.costs().experts.map_or(0.0, |experts| {
            let touched = Routing::of(experts).touched(self, 1.0, 0.0);
            1.0 - touched / (experts.layers * experts.count) as f64
        });
        let layers = shape.layer_bytes() as f64 - unread * shape.expert_bytes() as f64;
        layers.round() as u64 + self.samples.min(1) * shape.head_bytes() as u64
    }

    /// Keys, values and recurrent states.
    pub fn cache_bytes(self, shape: &ModelShape) -> u64 {
        let costs = shape.costs();
        self.kv_reads * read_bytes(shape, costs.full)
            + self.window_reads() * read_bytes(shape, costs.windowed)
            + self.state_moves() * costs.state_bytes as u64
    }

    #[inline(always)]
    fn zip(self, other: Self, combine: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            rows: combine(self.rows, other.rows),
            pairs: combine(self.pairs, other.pairs),
            kv_reads: combine(self.kv_reads, other.kv_reads),
            pairs_past_window: combine(self.pairs_past_window, other.pairs_past_window),
            reads_past_window: combine(self.reads_past_window, other.reads_past_window),
            samples: combine(self.samples, other.samples),
            chunks: combine(self.chunks, other.chunks),
            extra_saves: combine(self.extra_saves, other.extra_saves),
            experts: 0,
        }
    }
}

/// That these layers read for each position.
pub fn read_bytes(shape: &ModelShape, layers: AttentionCosts) -> u64 {
    let (stored, read) = (shape.kv_bytes(layers) as u128, layers.read as u128);
    (stored * read / layers.cached.max(1) as u128) as u64
}

impl Add for Work {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        self.zip(other, u64::add)
    }
}

impl Sub for Work {
    type Output = Self;

    #[inline]
    fn sub(self, other: Self) -> Self {
        self.zip(other, u64::sub)
    }
}

impl Sum for Work {
    fn sum<I: Iterator<Item = Self>>(works: I) -> Self {
        works.fold(Self::default(), Add::add)
    }
}
