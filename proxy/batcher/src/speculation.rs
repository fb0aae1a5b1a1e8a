//! Guesses an answer's next tokens from its prompt, where the answer seems to be quoting it.
//!
//! A guess is kept only if the model samples that very token, so answers never change. The first
//! guess is checked even when it isn't run, so it costs no device time to learn how good guesses are.

use brim_meter::Work;
use brim_step::TokenId;

use crate::draft::Draft;
use crate::roster::Roster;

pub const MAX_DRAFTS: usize = 15;
/// Matches of this many tokens or more count alike.
const LONG_MATCH: usize = 8;
/// Only the end of a very long prompt is searched, which bounds a step's planning.
const SEARCHED: usize = 16_384;
/// Recent guesses that a chance is learned from.
const MEMORY: f64 = 50.0;
/// A guess must be expected to save this many times what it costs.
const WORTH: f64 = 1.5;

/// A place in the prompt that follows what the answer ends with.
#[derive(Clone, Copy, Debug)]
pub struct Quote {
    next: usize,
    /// Tokens that match, up to [`LONG_MATCH`].
    length: usize,
}

impl Quote {
    /// The longest match, and of those the last.
    fn find(known: &[TokenId], prompt_len: usize) -> Option<Self> {
        let (last, mut best) = (known.last()?, None::<Self>);
        let start = prompt_len.saturating_sub(SEARCHED);
        for (at, _) in (start..)
            .zip(&known[start..prompt_len - 1])
            .filter(|(_, token)| *token == last)
        {
            let pairs = known[..=at]
                .iter()
                .rev()
                .zip(known.iter().rev())
                .take(LONG_MATCH);
            let length = pairs.take_while(|(a, b)| a == b).count();
            best = best.filter(|best| best.length > length).or(Some(Self {
                next: at + 1,
                length,
            }));
        }
        best
    }
}

pub struct Speculator {
    /// By a match's length less one: how often the token after it was the answer's next.
    chances: [f64; LONG_MATCH],
}

impl Default for Speculator {
    fn default() -> Self {
        Self {
            chances: std::array::from_fn(|length| 0.1 * length as f64),
        }
    }
}

impl Speculator {
    /// Adds the guesses that are likeliest to pay, while the step has room. `samples` is the most
    /// rows that the engine can sample.
    pub fn add_drafts(&self, draft: &mut Draft, roster: &mut Roster, samples: usize) {
        let Roster { running, pool, .. } = roster;
        for sequence in running
            .iter_mut()
            .filter(|s| s.planned > 0 && s.is_decoding())
        {
            let is_sure = sequence
                .quote
                .is_some_and(|quote| quote.length == LONG_MATCH);
            if !is_sure {
                sequence.quote = Quote::find(&sequence.known, sequence.prompt_len);
            }
        }
        // A token that is guessed right saves what one costs in this step.
        let mut tokens = draft.work.samples as f64;
        for depth in 0..MAX_DRAFTS {
            let before = draft.work;
            for sequence in running
                .iter_mut()
                .filter(|s| s.planned > 0 && s.is_decoding() && s.drafts.len() == depth)
            {
                let Some(quote) = sequence.quote.filter(|quote| {
                    quote.next + depth < sequence.prompt_len && depth < sequence.room_for_drafts()
                }) else {
                    continue;
                };
                let chance: f64 = (quote.length..=quote.length + depth)
                    .map(|length| self.chances[length.min(LONG_MATCH) - 1])
                    .product();
                let row = Work {
                    rows: 1,
                    pairs: (sequence.known.len() + depth + 1) as u64,
                    kv_reads: 1,
                    samples: 1,
                };
                let cost = draft.model.predict(draft.work + row) - draft.predicted();
                if chance * draft.predicted() / tokens
                    > WORTH * cost.max(draft.predicted() / 100.0 / tokens)
                    && (draft.work.samples as usize) < samples
                    && draft.has_room_for(row)
                    && pool.grow(&mut sequence.table, sequence.known.len() + depth + 1)
                {
                    sequence.drafts.push(sequence.known[quote.next + depth]);
                    (draft.work, tokens) = (draft.work + row, tokens + chance);
                }
            }
            if draft.work == before {
                return;
            }
        }
    }

    /// Takes the answer's newest token, and gives the quote that goes on past it, if one does.
    pub fn follow(&mut self, quote: Quote, known: &[TokenId], prompt_len: usize) -> Option<Quote> {
        let was_right = known.last() == Some(&known[quote.next]);
        let chance = &mut self.chances[quote.length - 1];
        *chance += (f64::from(was_right) - *chance) / MEMORY;
        (was_right && quote.next + 1 < prompt_len).then_some(Quote {
            next: quote.next + 1,
            length: LONG_MATCH.min(quote.length + 1),
        })
    }
}
