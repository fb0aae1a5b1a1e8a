//! What a request does to its logits: biases, penalties and a grammar's mask.

use std::collections::HashMap;
use std::sync::Arc;

use brim_step::{Adjustment, MAX_ADJUSTMENTS, Step, TokenId};

/// A bit for each token that may come next.
pub type Mask = Arc<[u32]>;

#[derive(Clone, Debug, Default)]
pub struct Steering {
    pub logit_bias: Vec<(TokenId, f32)>,
    /// Taken off once for a token that is in the answer, and for each time that it is.
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    /// Damps the tokens of the prompt and the answer.
    pub repetition_penalty: Option<f32>,
    /// For the first token. Each later one needs [`crate::Batcher::guide`] before it is planned.
    pub mask: Option<Mask>,
}

pub struct Steerer {
    pub asked: Steering,
    adjustments: Vec<Adjustment>,
    /// A token's place in that list, and whether the answer has it.
    places: HashMap<TokenId, (usize, bool)>,
}

impl Steerer {
    /// `None` if it would do nothing.
    pub fn new(mut asked: Steering, prompt: &[TokenId]) -> Option<Box<Self>> {
        let biases = std::mem::take(&mut asked.logit_bias);
        if biases.is_empty() && asked.mask.is_none() && !asked.penalises() {
            return None;
        }
        let damping = asked.repetition_penalty;
        let mut steerer = Box::new(Self {
            asked,
            adjustments: Vec::new(),
            places: HashMap::new(),
        });
        for (token, bias) in biases {
            steerer.change(token, |adjustment, _| adjustment.shift = bias);
        }
        if let Some(damping) = damping {
            // The newest first, and leaving room for the answer's.
            for &token in prompt.iter().rev() {
                if steerer.adjustments.len() < MAX_ADJUSTMENTS * 3 / 4 {
                    steerer.change(token, |adjustment, _| adjustment.damping = damping);
                }
            }
        }
        Some(steerer)
    }

    pub fn answered(&mut self, token: TokenId) {
        let Steering {
            presence_penalty,
            frequency_penalty,
            repetition_penalty,
            ..
        } = self.asked;
        if self.asked.penalises() {
            self.change(token, |adjustment, was_answered| {
                adjustment.damping = repetition_penalty.unwrap_or(1.0);
                adjustment.shift -= frequency_penalty
                    + if std::mem::replace(was_answered, true) {
                        0.0
                    } else {
                        presence_penalty
                    };
            });
        }
    }

    /// To the step's last chunk.
    pub fn write(&self, step: &mut Step) {
        step.steer(
            &self.adjustments,
            self.asked.mask.as_deref().unwrap_or_default(),
        );
    }

    fn change(&mut self, token: TokenId, change: impl FnOnce(&mut Adjustment, &mut bool)) {
        if self.adjustments.len() < MAX_ADJUSTMENTS || self.places.contains_key(&token) {
            let (place, was_answered) = self.places.entry(token).or_insert_with(|| {
                self.adjustments.push(Adjustment {
                    token,
                    damping: 1.0,
                    shift: 0.0,
                });
                (self.adjustments.len() - 1, false)
            });
            change(&mut self.adjustments[*place], was_answered);
        }
    }
}

impl Steering {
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
        let asked = Steering {
            logit_bias: vec![(1, 5.0)],
            presence_penalty: 1.0,
            frequency_penalty: 0.25,
            repetition_penalty: Some(2.0),
            mask: None,
        };
        let mut steerer = Steerer::new(asked, &[2, 3, 2]).unwrap();
        [3, 4, 4, 4]
            .into_iter()
            .for_each(|token| steerer.answered(token));
        let found: Vec<_> = steerer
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
