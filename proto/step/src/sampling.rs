//! How a token is chosen.

use std::ops::Range;

use crate::TokenId;

/// The most tokens of one sequence whose logits are adjusted.
pub const MAX_ADJUSTMENTS: usize = 16_384;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// Zero is greedy.
    pub temperature: f32,
    /// Zero keeps every token.
    pub top_k: u32,
    pub top_p: f32,
    /// Drops tokens that are less than this share as likely as the likeliest.
    pub min_p: f32,
    /// Randomness is a function of this and the position, so batching can't change it.
    pub seed: u64,
    /// How many alternatives to report, or `None` to skip log-probabilities.
    pub logprobs: Option<u8>,
    /// Whether an end token may be chosen.
    pub may_end: bool,
}

impl Sampling {
    pub const GREEDY: Self = Self {
        temperature: 0.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        seed: 0,
        logprobs: None,
        may_end: true,
    };
}

/// A change to one token's logit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Adjustment {
    pub token: TokenId,
    /// Divides a positive logit, and multiplies a negative one.
    pub damping: f32,
    /// Is added after that.
    pub shift: f32,
}

/// What narrows the choice of one token.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rules {
    /// This token is only scored, and nothing is chosen.
    pub forced: Option<TokenId>,
    /// A range of [`crate::Step::adjustments`], with no token twice.
    pub adjustments: Range<usize>,
    /// A range of [`crate::Step::masks`], with a bit for each token that is allowed. Empty allows all.
    pub mask: Range<usize>,
}
