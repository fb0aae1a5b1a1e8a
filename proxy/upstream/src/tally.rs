//! Counts a request's tokens from its chunks. Chunks are not tokens, so an upstream's own counts win
//! wherever it gives them.

use std::time::Duration;

use brim_backend::{Error, FinishReason};
use brim_meter::{Pace, Tokens};
use brim_schedule::Progress;

use crate::wire::{Chunk, Counts, broken};

#[derive(Clone)]
pub struct ChoiceTally {
    pub tokens: usize,
    pub pace: Pace,
    pub finish_reason: Option<FinishReason>,
    /// The last that came with one of its chunks.
    counts: Option<Counts>,
}

pub struct Tally {
    pub choices: Vec<ChoiceTally>,
    /// Choices for each prompt.
    n: usize,
    /// From chunks with no choice. llama.cpp sends one for each choice, and others one in all.
    totals: Vec<Counts>,
    has_told_prompt: bool,
}

/// A request's tokens, and how many of the counts are the upstream's.
pub struct Counted {
    pub tokens: Tokens,
    pub has_counts: bool,
    pub has_cached: bool,
}

impl Tally {
    pub fn new(prompts: usize, n: usize, arrived: Duration) -> Self {
        let choice = ChoiceTally {
            tokens: 0,
            pace: Pace::new(arrived),
            finish_reason: None,
            counts: None,
        };
        Self {
            choices: vec![choice; prompts * n],
            n,
            totals: Vec::new(),
            has_told_prompt: false,
        }
    }

    pub fn has_output(&self) -> bool {
        self.choices.iter().any(ChoiceTally::has_begun)
    }

    /// An upstream that ignores `n` begins only one choice.
    pub fn is_finished(&self) -> bool {
        let mut begun = self.choices.iter().filter(|choice| choice.has_begun());
        self.has_output() && begun.all(|choice| choice.finish_reason.is_some())
    }

    /// A request's choices step together, so the first that is open stands for them all.
    pub fn add(&mut self, chunk: &Chunk, now: Duration) -> Result<Progress, Error> {
        let (counts, is_only) = (chunk.counts(), self.choices.len() == 1);
        let leader = self
            .choices
            .iter()
            .position(|choice| choice.finish_reason.is_none());
        let mut progress = Progress::default();
        if chunk.choices().is_empty()
            && let Some(counts) = counts
        {
            self.totals.truncate(self.choices.len());
            self.totals.push(counts);
        }
        for part in chunk.choices() {
            let index = part.index;
            let choice = (self.choices.get_mut(index))
                .ok_or_else(|| broken(format!("sent a choice {index}, which was not asked for")))?;
            let (reason, is_counted) = (part.finish_reason()?, choice.counts.is_some());
            let new_tokens = match counts.filter(|_| is_only) {
                Some(counts) => counts.completion_tokens.saturating_sub(choice.tokens),
                None => usize::from(part.has_token()),
            };
            // An end token takes a step, and has no chunk but the finish.
            let has_stepped = new_tokens > 0 || reason.is_some() && !is_counted;
            if has_stepped {
                choice.pace.token(now);
            }
            choice.tokens += new_tokens;
            choice.finish_reason = reason.or(choice.finish_reason);
            choice.counts = counts.or(choice.counts);
            if Some(index) == leader {
                (progress.has_stepped, progress.new_tokens) = (has_stepped, new_tokens);
            }
        }
        progress.open_choices = self
            .choices
            .iter()
            .filter(|choice| choice.finish_reason.is_none())
            .count();
        if let Some(counts) =
            counts.filter(|_| self.choices.len() == self.n && !self.has_told_prompt)
        {
            (progress.prompt, self.has_told_prompt) =
                (Some((counts.prompt_tokens, counts.cached_tokens())), true);
        }
        Ok(progress)
    }

    /// `guessed_prompt` is for an upstream that has given no count.
    pub fn counted(&self, guessed_prompt: usize) -> Counted {
        let seen = self.choices.iter().map(|choice| choice.tokens).sum();
        let of_choices = Vec::from_iter(self.choices.iter().filter_map(|choice| choice.counts));
        let is_whole = |counts: &&Counts| of_choices.iter().all(|other| other == *counts);
        let reports = match (&self.totals[..], of_choices.first().filter(is_whole)) {
            (each, _) if each.len() == self.choices.len() => each,
            ([.., last], _) => std::slice::from_ref(last),
            // One whole response gives its total with every choice.
            (_, Some(total)) if total.completion_tokens >= seen => std::slice::from_ref(total),
            _ => &of_choices[..],
        };
        let sum = |count: fn(&Counts) -> usize| reports.iter().map(count).sum::<usize>();
        // Each of a prompt's choices reports that prompt, and only the first to run it misses the cache.
        let per_prompt = || reports.chunks(self.n.min(reports.len()).max(1));
        let cached = |same: &[Counts]| same.iter().filter_map(Counts::cached_tokens).min();
        let prompt = per_prompt().map(|same| same[0].prompt_tokens).sum();
        let is_running_count = self.totals.is_empty() && !self.is_finished();
        Counted {
            tokens: Tokens {
                prompt: if reports.is_empty() {
                    guessed_prompt
                } else {
                    prompt
                },
                cached: per_prompt().filter_map(cached).sum::<usize>().min(prompt),
                output: if reports.is_empty() || is_running_count {
                    seen
                } else {
                    sum(|counts| counts.completion_tokens)
                },
            },
            has_counts: !reports.is_empty(),
            has_cached: reports
                .iter()
                .any(|counts| counts.cached_tokens().is_some()),
        }
    }

    /// Shares a request's tokens among its choices. The prompts are taken to be equally long.
    pub fn by_choice(&self, all: Tokens) -> Vec<Tokens> {
        let (prompts, seen) = (
            self.choices.len() / self.n,
            self.choices.iter().map(ChoiceTally::weight).sum::<usize>(),
        );
        // The part of `amount` that lies between two points of a whole.
        let part = |amount: usize, [from, to]: [usize; 2], whole: usize| {
            amount * to / whole.max(1) - amount * from / whole.max(1)
        };
        let mut before = 0;
        let share = |(index, choice): (usize, &ChoiceTally)| {
            let (place, from) = ([index / self.n, index / self.n + 1], before);
            before += choice.weight();
            let prompt = part(all.prompt, place, prompts);
            Tokens {
                prompt,
                cached: part(all.cached, place, prompts).min(prompt),
                output: part(all.output, [from, before], seen),
            }
        };
        self.choices.iter().enumerate().map(share).collect()
    }
}

impl ChoiceTally {
    fn has_begun(&self) -> bool {
        self.tokens > 0 || self.finish_reason.is_some()
    }

    fn weight(&self) -> usize {
        self.tokens.max(self.has_begun().into())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn usage(prompt: usize, cached: usize, output: usize) -> Value {
        json!({"prompt_tokens": prompt, "completion_tokens": output, "prompt_tokens_details": {"cached_tokens": cached}})
    }

    fn piece(index: usize, text: &str, reason: Option<&str>, usage: Value) -> Value {
        json!({"choices": [{"index": index, "text": text, "finish_reason": reason}], "usage": usage})
    }

    fn counted(n: usize, chunks: &[Value]) -> ([usize; 3], bool) {
        let mut tally = Tally::new(1, n, Duration::ZERO);
        for chunk in chunks.iter().map(Value::to_string) {
            tally
                .add(&Chunk::parse(chunk.as_bytes()).unwrap(), Duration::ZERO)
                .unwrap();
        }
        let Counted {
            tokens, has_counts, ..
        } = tally.counted(99);
        let outputs = tally
            .by_choice(tokens)
            .into_iter()
            .map(|tokens| tokens.output);
        assert_eq!(outputs.sum::<usize>(), tokens.output);
        ([tokens.prompt, tokens.cached, tokens.output], has_counts)
    }

    #[test]
    fn each_servers_way_of_counting_gives_the_requests_total() {
        let (none, total) = (Value::Null, |usage| json!({"choices": [], "usage": usage}));
        let ended = [
            piece(0, "a", Some("stop"), none.clone()),
            piece(1, "b", Some("stop"), none.clone()),
        ];
        let once = [&ended[..], &[total(usage(10, 4, 7))]].concat();
        assert_eq!(counted(2, &once), ([10, 4, 7], true));
        let for_each_choice = [
            &ended[..],
            &[total(usage(10, 9, 3)), total(usage(10, 4, 4))],
        ]
        .concat();
        assert_eq!(counted(2, &for_each_choice), ([10, 4, 7], true));
        let with_each_finish = [
            piece(0, "a", Some("stop"), usage(10, 4, 3)),
            piece(1, "b", Some("stop"), usage(10, 9, 4)),
        ];
        assert_eq!(counted(2, &with_each_finish), ([10, 4, 7], true));

        let cut_off = [
            piece(0, "a", None, usage(10, 4, 1)),
            piece(0, "bcd", None, usage(10, 4, 4)),
        ];
        assert_eq!(counted(1, &cut_off), ([10, 4, 4], true));
        let with_zeros = [
            piece(0, "a", None, usage(0, 0, 0)),
            piece(0, "b", None, usage(0, 0, 0)),
        ];
        assert_eq!(counted(1, &with_zeros), ([99, 0, 2], false));
    }
}
