//! A request's logits processor: its logit biases, its penalties, its bans and its grammar's mask.

use std::collections::HashMap;
use std::sync::Arc;

use brim_step::{Adjustment, MAX_ADJUSTMENTS, Step, TokenId};

/// A bit for each token that may come next.
pub type Mask = Arc<[u32]>;

#[derive(Clone, Debug, Default)]
pub struct LogitsParams {
    pub logit_bias: Vec<(TokenId, f32)>,
    /// Subtracted once from the logit of each token in the output.
    pub presence_penalty: f32,
    /// Subtracted once for each time that a token is in the output.
    pub frequency_penalty: f32,
    /// Scales down the logits of tokens in the prompt or the output.
    pub repetition_penalty: Option<f32>,
    /// For the first token. Each later one needs [`crate::Batcher::guide`] before it is planned.
    pub mask: Option<Mask>,
    pub bans: Option<Arc<Bans>>,
}

/// Tokens that the request rules out. They give way where they would leave no token.
#[derive(Debug)]
pub struct Bans {
    /// Every other token is banned.
    pub allowed: Mask,
    /// A word's last token is banned right after its others.
    pub bad_words: Vec<Vec<TokenId>>,
    /// Banned before `min_tokens`.
    pub ends: Vec<TokenId>,
}

impl Bans {
    fn apply(&self, mask: &mut [u32], output: &[TokenId], may_end: bool) {
        (mask.iter_mut().zip(&*self.allowed)).for_each(|(word, allowed)| *word &= allowed);
        let last_tokens = self.bad_words.iter().filter_map(|word| {
            let (last, others) = word.split_last()?;
            output.ends_with(others).then_some(last)
        });
        for token in last_tokens.chain(self.ends.iter().filter(|_| !may_end)) {
            mask[*token as usize / 32] &= !(1 << (token % 32));
        }
    }
}

pub struct LogitsProcessor {
    pub params: LogitsParams,
    adjustments: Vec<Adjustment>,
    /// Each token's index in `adjustments`, and whether it is in the output.
    index: HashMap<TokenId, (usize, bool)>,
}

impl LogitsProcessor {
    /// `None` if it would do nothing.
    pub fn new(mut params: LogitsParams, prompt: &[TokenId]) -> Option<Box<Self>> {
        let biases = std::mem::take(&mut params.logit_bias);
        let is_masked = params.mask.is_some() || params.bans.is_some();
        if biases.is_empty() && !is_masked && !params.penalises() {
            return None;
        }
        let damping = params.repetition_penalty;
        let mut processor = Box::new(Self {
            params,
            adjustments: Vec::new(),
            index: HashMap::new(),
        });
        for (token, bias) in biases {
            processor.change(token, |adjustment, _| adjustment.shift = bias);
        }
        if let Some(damping) = damping {
            // The list is bounded: take the newest prompt tokens, and leave room for the output.
            for &token in prompt.iter().rev() {
                if processor.adjustments.len() < MAX_ADJUSTMENTS * 3 / 4 {
                    processor.change(token, |adjustment, _| adjustment.damping = damping);
                }
            }
        }
        Some(processor)
    }

    pub fn on_output(&mut self, token: TokenId) {
        if self.params.penalises() {
            let (presence, frequency) =
                (self.params.presence_penalty, self.params.frequency_penalty);
            let damping = self.params.repetition_penalty.unwrap_or(1.0);
            self.change(token, |adjustment, in_output| {
                adjustment.damping = damping;
                adjustment.shift -= frequency + if *in_output { 0.0 } else { presence };
                *in_output = true;
            });
        }
    }

    /// Attaches the adjustments and the mask to the step's last chunk.
    pub fn write(&self, step: &mut Step, output: &[TokenId], may_end: bool) {
        let LogitsParams { mask, bans, .. } = &self.params;
        let widest = mask.as_ref().or(bans.as_ref().map(|bans| &bans.allowed));
        let (widest, start) = (widest.map_or(&[][..], |mask| mask), step.masks.len());
        step.steer(&self.adjustments, widest);
        if let Some(bans) = bans {
            let mask = &mut step.masks[start..];
            bans.apply(mask, output, may_end);
            if mask.iter().all(|&word| word == 0) {
                mask.copy_from_slice(widest);
            }
        }
    }

    fn change(&mut self, token: TokenId, change: impl FnOnce(&mut Adjustment, &mut bool)) {
        if self.adjustments.len() < MAX_ADJUSTMENTS || self.index.contains_key(&token) {
            let (at, in_output) = self.index.entry(token).or_insert_with(|| {
                self.adjustments.push(Adjustment {
                    token,
                    damping: 1.0,
                    shift: 0.0,
                });
                (self.adjustments.len() - 1, false)
            });
            change(&mut self.adjustments[*at], in_output);
        }
    }
}

impl LogitsParams {
    fn penalises(&self) -> bool {
        self.presence_penalty != 0.0
            || self.frequency_penalty != 0.0
            || self.repetition_penalty.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn presence_counts_once_and_frequency_each_time_and_only_repetition_sees_the_prompt() {
        let params = LogitsParams {
            logit_bias: vec![(1, 5.0)],
            presence_penalty: 1.0,
            frequency_penalty: 0.25,
            repetition_penalty: Some(2.0),
            ..LogitsParams::default()
        };
        let mut processor = LogitsProcessor::new(params, &[2, 3, 2]).unwrap();
        [3, 4, 4, 4]
            .into_iter()
            .for_each(|token| processor.on_output(token));
        let found: Vec<_> = processor
            .adjustments
            .iter()
            .map(|a| (a.token, a.damping, a.shift))
            .collect();
        assert_eq!(
            found,
            [
                (1, 1.0, 5.0),
                (2, 2.0, 0.0),
                (3, 2.0, -1.25),
                (4, 2.0, -1.75)
            ]
        );
    }
}
