//! Amounts of work, and their exact FLOPs.

use std::iter::Sum;
use std::ops::{Add, Sub};

use brim_step::{Chunk, ModelShape, Step};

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
    /// Positions attended, summed over the rows.
    pub pairs: u64,
    /// Positions whose keys and values are read, once for each chunk.
    pub kv_reads: u64,
    /// Rows that go through the output head.
    pub samples: u64,
}

impl Work {
    pub const NONE: Self = Self {
        rows: 0,
        pairs: 0,
        kv_reads: 0,
        samples: 0,
    };

    /// That many rows, with no attention and no sampling.
    pub fn of_rows(rows: usize) -> Self {
        Self {
            rows: rows as u64,
            ..Self::NONE
        }
    }

    /// Computing `count` positions from `start` in one step, with no token sampled.
    pub fn positions(start: usize, count: usize) -> Self {
        let (start, rows) = (start as u64, count as u64);
        Self {
            rows,
            pairs: rows * start + rows * (rows + 1) / 2,
            kv_reads: start + rows,
            samples: 0,
        }
    }

    /// Leaves out what a sliding window hides. It is for one sequence's run of positions, not for a sum.
    pub fn within(self, window: Option<usize>) -> Self {
        let (Some(window), rows @ 1..) = (window.map(|window| window as u64), self.rows) else {
            return self;
        };
        let start = (self.pairs - rows * (rows + 1) / 2) / rows;
        let hidden_before = |position: u64| {
            let past = position.saturating_sub(window);
            past * (past + 1) / 2
        };
        Self {
            pairs: self.pairs - (hidden_before(start + rows) - hidden_before(start)),
            kv_reads: self.kv_reads.min(rows + self.samples.max(1) * (window - 1)),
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
            ..Self::positions(chunk.start, chunk.tokens.len())
        }
    }

    /// The decodes that follow a request's first token.
    pub(crate) fn of_decodes(tokens: Tokens) -> Self {
        let work = Self::positions(tokens.prompt, tokens.output.saturating_sub(1));
        Self {
            kv_reads: work.pairs,
            samples: work.rows,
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

    /// Matrix products and attention. Norms, activations and softmax are not counted.
    pub fn flops(self, shape: &ModelShape) -> u64 {
        let per_pair = 4 * shape.layers * shape.heads * shape.head_size;
        2 * self.rows * shape.layer_weights() as u64
            + self.pairs * per_pair as u64
            + 2 * self.samples * shape.head_weights() as u64
    }

    /// Bytes that a step of this work has to read: the weights once, and its keys and values.
    pub fn step_bytes(self, shape: &ModelShape) -> u64 {
        let weights = shape.layer_bytes() as u64 + self.samples.min(1) * shape.head_bytes() as u64;
        weights + self.kv_reads * shape.kv_bytes_per_position() as u64
    }
}

impl Add for Work {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            rows: self.rows + other.rows,
            pairs: self.pairs + other.pairs,
            kv_reads: self.kv_reads + other.kv_reads,
            samples: self.samples + other.samples,
        }
    }
}

impl Sub for Work {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            rows: self.rows - other.rows,
            pairs: self.pairs - other.pairs,
            kv_reads: self.kv_reads - other.kv_reads,
            samples: self.samples - other.samples,
        }
    }
}

impl Sum for Work {
    fn sum<I: Iterator<Item = Self>>(works: I) -> Self {
        works.fold(Self::default(), Add::add)
    }
}
