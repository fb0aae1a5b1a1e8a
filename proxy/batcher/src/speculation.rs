//! Speculative decoding by prompt lookup: where the output's last n-gram is also in the prompt, the
//! tokens that follow it there are the draft.
//!
//! A draft token is accepted only if the model samples that very token, so output never changes. The
//! first is checked even when it isn't run, so acceptance rates are learned at no cost in device time.

use brim_step::TokenId;

use crate::batch::Batch;
use crate::queues::Queues;
use crate::sequence::Sequence;

pub const MAX_DRAFTS: usize = 15;
/// Matches of this many tokens or more count alike.
const MAX_NGRAM: usize = 8;
/// Only the end of a very long prompt is searched, which bounds a step's planning.
const MAX_SEARCH: usize = 16_384;
/// An acceptance rate is averaged over about this many recent draft tokens.
const MEMORY: f64 = 50.0;
/// A draft token must be expected to save this many times what it costs.
const MIN_PAYOFF: f64 = 1.5;

/// A place where the prompt matches the end of the output.
#[derive(Clone, Copy, Debug)]
pub struct NgramMatch {
    /// The prompt position just after the match.
    next: usize,
    /// Tokens that match, up to [`MAX_NGRAM`].
    length: usize,
}

impl NgramMatch {
    /// The longest match, and of those the last.
    fn find(tokens: &[TokenId], prompt_len: usize) -> Option<Self> {
        let (last, mut best) = (tokens.last()?, None::<Self>);
        let start = prompt_len.saturating_sub(MAX_SEARCH);
        for (at, _) in (start..)
            .zip(&tokens[start..prompt_len - 1])
            .filter(|(_, token)| *token == last)
        {
            let pairs = tokens[..=at]
                .iter()
                .rev()
                .zip(tokens.iter().rev())
                .take(MAX_NGRAM);
            let length = pairs.take_while(|(a, b)| a == b).count();
            best = best.filter(|best| best.length > length).or(Some(Self {
                next: at + 1,
                length,
            }));
        }
        best
    }
}

pub struct NgramProposer {
    /// How often the token after a match was accepted, indexed by the match's length less one.
    acceptance: [f64; MAX_NGRAM],
}

impl Default for NgramProposer {
    fn default() -> Self {
        Self {
            acceptance: std::array::from_fn(|length| 0.1 * length as f64),
        }
    }
}

impl NgramProposer {
    /// Adds the draft tokens that are expected to save time, while the batch has room.
    pub fn add_drafts(&self, batch: &mut Batch, queues: &mut Queues) {
        let Queues { running, cache, .. } = queues;
        let is_decode = |s: &&mut Sequence| s.is_scheduled() && s.is_decoding();
        for sequence in running.iter_mut().filter(is_decode) {
            if sequence.ngram.is_none_or(|ngram| ngram.length < MAX_NGRAM) {
                sequence.ngram = NgramMatch::find(&sequence.tokens, sequence.prompt_len);
            }
        }
        // An accepted draft token saves the mean cost of a token in this step.
        let mut tokens = batch.work.samples as f64;
        for depth in 0..MAX_DRAFTS {
            let before = batch.work;
            let decodes = running.iter_mut().filter(is_decode);
            for sequence in decodes.filter(|s| s.scheduled.drafts.len() == depth) {
                let Some(ngram) = sequence.ngram.filter(|ngram| {
                    ngram.next + depth < sequence.prompt_len && depth < sequence.max_drafts()
                }) else {
                    continue;
                };
                let chance: f64 = (ngram.length..=ngram.length + depth)
                    .map(|length| self.acceptance[length.min(MAX_NGRAM) - 1])
                    .product();
                let row = sequence.next_draft();
                let cost = batch.model.predict(batch.work + row) - batch.predicted();
                if chance * batch.predicted() / tokens
                    > MIN_PAYOFF * cost.max(batch.predicted() / 100.0 / tokens)
                    && batch.has_room_for(row)
                    && cache.reserve_draft(&mut sequence.kv.tables, sequence.tokens.len() + depth)
                {
                    let token = sequence.tokens[ngram.next + depth];
                    sequence.scheduled.drafts.push(token);
                    (batch.work, tokens) = (batch.work + row, tokens + chance);
                }
            }
            if batch.work == before {
                return;
            }
        }
    }

    /// Learns from the sequence's newest token, and extends its match past that token or drops it.
    pub fn observe(&mut self, sequence: &mut Sequence) {
        let Some(ngram) = sequence.ngram else { return };
        let was_right = sequence.tokens.last() == Some(&sequence.tokens[ngram.next]);
        let chance = &mut self.acceptance[ngram.length - 1];
        *chance += (f64::from(was_right) - *chance) / MEMORY;
        let goes_on = was_right && ngram.next + 1 < sequence.prompt_len;
        sequence.ngram = goes_on.then_some(NgramMatch {
            next: ngram.next + 1,
            length: MAX_NGRAM.min(ngram.length + 1),
        });
    }
}
