//! An upstream's batch as it looks from outside, and each request's part of its time.
//!
//! The tokens of one step arrive in a burst, so the time from one burst to the next is a step. It is split
//! when the next begins, among the streams that were in the last. A step that is longer than its decodes
//! need also computed prompts. That excess is pooled, and requests claim it at their first tokens.

use std::collections::BTreeMap;

use brim_batcher::Accuracy;
use brim_meter::{TokenKind, Work};

use super::learner::Learner;
use super::queue::RequestId;

/// In one-row steps: tokens closer together than this are of one burst.
const BURST: f64 = 0.4;
/// A step this many times as long as expected computed a prompt, even one that came in the middle of it.
const SURELY_MIXED: f64 = 1.8;
/// Prompts that have taken this many times what they need are waiting in the upstream's own queue.
const STUCK: f64 = 4.0;

#[derive(Clone, Debug, Default)]
pub struct Stream {
    /// Its choices that have not ended.
    pub rows: usize,
    pub prefill: Work,
    /// For each choice.
    pub prompt_tokens: usize,
    pub expected_tokens: f64,
    /// When its first token is due, and its TPOT target. Flex has neither.
    pub targets: Option<(f64, f64)>,
    /// It is not streamed, so none of its tokens is seen.
    pub is_silent: bool,
    /// An upstream may hold a tool call back until it is whole.
    pub may_go_silent: bool,
    pub sent_at: f64,
    pub first_token_at: Option<f64>,
    pub tokens: usize,
    /// The time of its prompt, once it has claimed that.
    pub prefill_seconds: Option<f64>,
    /// Its tokens in the current burst.
    pub in_burst: usize,
    /// Tokens that it turned out to have had with no chunk for them.
    pub unseen_tokens: usize,
    /// How much had been pooled when it was sent. None of that is its own.
    pub pooled_before: f64,
}

impl Stream {
    pub fn decode(&self) -> Work {
        let (rows, context) = (self.rows as u64, (self.prompt_tokens + self.tokens) as u64);
        Work {
            rows,
            pairs: rows * context,
            kv_reads: rows * context,
            samples: rows,
        }
    }

    pub fn is_pending(&self) -> bool {
        self.first_token_at.is_none()
    }
}

/// What a chunk showed.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Progress {
    /// Whether a step has just ended for it. It may have, with no new token to show.
    pub has_stepped: bool,
    pub new_tokens: usize,
    pub open_choices: usize,
    /// The prompt's tokens and those that were cached, the first time that they are given.
    pub prompt: Option<(usize, Option<usize>)>,
}

/// Some wall time, split among requests.
#[derive(Debug)]
pub struct Slice {
    pub kind: TokenKind,
    pub parts: Vec<(RequestId, Work, f64)>,
    /// The sequences in the batch at the time.
    pub batch_size: usize,
}

#[derive(Default)]
pub struct Batch {
    pub streams: BTreeMap<RequestId, Stream>,
    pub learner: Learner,
    pub accuracy: Accuracy,
    /// The most sequences that it has been seen to run at once.
    pub largest: usize,
    /// For the caller to take.
    pub slices: Vec<Slice>,
    /// Where the step that is not split yet began.
    step_began: f64,
    last_token_at: f64,
    /// Seconds spent on prompts since the batch was last empty, and how many of them are claimed.
    pooled: f64,
    claimed: f64,
    /// [`BURST`] in seconds.
    burst_seconds: f64,
}

impl Batch {
    pub fn sequences(&self) -> usize {
        self.streams.values().map(|stream| stream.rows).sum()
    }

    pub fn prefill_seconds(&self, stream: &Stream) -> f64 {
        self.learner.seconds(TokenKind::Prompt, stream.prefill)
    }

    /// What the prompts that have no token yet should take in all.
    pub fn pending_seconds(&self) -> f64 {
        self.pending()
            .map(|stream| self.prefill_seconds(stream))
            .sum()
    }

    /// Whether the upstream is keeping requests in a queue of its own, for lack of slots or memory.
    pub fn is_queueing(&self, now: f64) -> bool {
        let oldest = self.pending().map(|stream| stream.sent_at).reduce(f64::min);
        let patience = || STUCK * (self.pending_seconds() + self.burst_seconds / BURST);
        oldest.is_some_and(|sent_at| now - sent_at > patience())
    }

    pub fn add(&mut self, id: RequestId, stream: Stream, now: f64) {
        if self.streams.is_empty() {
            (self.step_began, self.pooled, self.claimed) = (now, 0.0, 0.0);
            self.last_token_at = f64::NEG_INFINITY;
        } else if !self.has_visible_decodes() {
            // No token will come to end the time that it has no part in.
            self.end_step(now, None);
        }
        let stream = Stream {
            sent_at: now,
            pooled_before: self.pooled,
            ..stream
        };
        self.streams.insert(id, stream);
    }

    pub fn observe(&mut self, id: RequestId, progress: Progress, now: f64) {
        let Some(stream) = self.streams.get(&id) else {
            return;
        };
        if progress.has_stepped {
            let is_repeat = stream.in_burst > 0 && now - self.step_began > self.burst_seconds;
            if is_repeat || now - self.last_token_at > self.burst_seconds {
                self.end_step(now, Some(id));
            }
            self.last_token_at = now;
        }
        if let Some(stream) = self.streams.get_mut(&id) {
            stream.rows = progress.open_choices;
            stream.tokens += progress.new_tokens;
            if progress.has_stepped {
                stream.in_burst += progress.new_tokens.max(1);
                stream.first_token_at.get_or_insert(now);
            }
        }
    }

    /// Splits the time of silent streams, which no token does.
    pub fn tick(&mut self, now: f64) {
        if self.streams.values().any(|stream| stream.is_silent) && !self.has_visible_decodes() {
            self.end_step(now, None);
        }
    }

    /// Takes out a request that has ended with `tokens` for each choice. One that the upstream failed
    /// owes nothing more.
    pub fn remove(&mut self, id: RequestId, tokens: Option<usize>, now: f64) -> Option<Stream> {
        let stream = self.streams.get(&id)?;
        if let Some(tokens) = tokens {
            if (stream.is_pending() || stream.is_silent) && !self.has_visible_decodes() {
                self.end_step(now, Some(id));
            }
            let stream = self.streams.get_mut(&id)?;
            stream.unseen_tokens = tokens.saturating_sub(stream.tokens.max(1));
            stream.first_token_at.get_or_insert(now);
            if stream.prefill_seconds.is_none() {
                self.claim_prompts();
            }
        }
        self.streams.remove(&id)
    }

    fn pending(&self) -> impl Iterator<Item = &Stream> {
        self.streams.values().filter(|stream| stream.is_pending())
    }

    fn has_visible_decodes(&self) -> bool {
        let is_visible =
            |stream: &Stream| !stream.is_pending() && !stream.is_silent && stream.rows > 0;
        self.streams.values().any(is_visible)
    }

    /// `by` is the stream whose token ended it.
    fn end_step(&mut self, now: f64, by: Option<RequestId>) {
        self.start_silent_streams();
        let began = std::mem::replace(&mut self.step_began, now);
        let seconds = now - began;
        let (mut parts, mut tokens, mut is_whole, mut in_burst) = (Vec::new(), 0, by.is_some(), 0);
        for (&id, stream) in self
            .streams
            .iter_mut()
            .filter(|(_, stream)| !stream.is_pending())
        {
            let count = std::mem::take(&mut stream.in_burst);
            let is_in = count > 0 || stream.is_silent || stream.may_go_silent || Some(id) == by;
            in_burst += if is_in { stream.rows.max(1) } else { 0 };
            if stream.rows > 0 {
                parts.extend(is_in.then(|| (id, stream.decode(), 0.0)));
                (tokens, is_whole) = (tokens + count, is_whole && count > 0);
            }
        }
        self.largest = self.largest.max(in_burst);
        self.claim_prompts();
        if parts.is_empty() {
            self.pooled += if self.pending().next().is_some() {
                seconds
            } else {
                0.0
            };
        } else if seconds > 0.0 {
            // Chunks that merge, or drafts that are accepted, put several tokens in one burst.
            let steps = (tokens as f64 / parts.len() as f64).max(1.0);
            self.split(parts, began..now, steps, is_whole);
        }
        self.burst_seconds = BURST * self.learner.seconds(TokenKind::Output, Work::of_rows(1));
    }

    fn split(
        &mut self,
        mut parts: Vec<(RequestId, Work, f64)>,
        time: std::ops::Range<f64>,
        steps: f64,
        is_whole: bool,
    ) {
        let (seconds, work) = (time.end - time.start, parts.iter().map(|part| part.1).sum());
        let expected = steps * self.learner.seconds(TokenKind::Output, work);
        let is_long = seconds > SURELY_MIXED * expected;
        let is_mixed = match self.is_queueing(time.start) {
            true => is_long && self.learner.has_timed_decodes(),
            false => self
                .pending()
                .any(|stream| is_long || stream.sent_at <= time.start),
        };
        let model = self.learner.model;
        let prompt_rows = match is_mixed {
            true => model.rows_to_fill(work, model.predict(work) * seconds / expected),
            false => 0,
        };
        let all = work + Work::of_rows(prompt_rows);
        let share = model.shares(all, parts.len() + usize::from(is_mixed));
        for (_, work, part) in &mut parts {
            *part = seconds * share(*work) / model.predict(all);
        }
        if is_mixed {
            self.pooled += seconds - parts.iter().map(|part| part.2).sum::<f64>();
        } else if is_whole {
            self.accuracy.observe(expected, seconds, seconds);
            let seconds = self
                .learner
                .follow(TokenKind::Output, work, seconds / steps);
            self.learner
                .record(TokenKind::Output, work, seconds, time.end);
        }
        self.slices.push(Slice {
            kind: TokenKind::Output,
            batch_size: work.rows as usize,
            parts,
        });
    }

    /// A silent stream is taken to decode once the pool holds its prompt's time.
    fn start_silent_streams(&mut self) {
        let (learner, pooled) = (&self.learner, self.pooled);
        for stream in self
            .streams
            .values_mut()
            .filter(|stream| stream.is_silent && stream.is_pending())
        {
            if pooled - stream.pooled_before >= learner.seconds(TokenKind::Prompt, stream.prefill) {
                stream.first_token_at = Some(self.step_began);
            }
        }
    }

    /// Requests whose prompts are done take what the model expects of them from the pool. They also take
    /// whatever no pending request can have used.
    fn claim_prompts(&mut self) {
        let is_owed = |stream: &Stream| !stream.is_pending() && stream.prefill_seconds.is_none();
        let one_token = self.learner.seconds(TokenKind::Output, Work::of_rows(1));
        let expect = |(&id, stream): (&RequestId, &Stream)| {
            (
                id,
                stream.prefill,
                self.prefill_seconds(stream) + one_token * stream.unseen_tokens as f64,
            )
        };
        let mut parts: Vec<_> = self
            .streams
            .iter()
            .filter(|(_, stream)| is_owed(stream))
            .map(expect)
            .collect();
        if parts.is_empty() {
            return;
        }
        let expected: f64 = parts.iter().map(|part| part.2).sum();
        let others_from = self
            .pending()
            .map(|stream| stream.pooled_before)
            .fold(self.pooled, f64::min);
        let seconds = (expected.max(others_from - self.claimed))
            .min(self.pooled - self.claimed)
            .max(0.0);
        self.claimed += seconds;
        for (id, work, part) in &mut parts {
            *part *= seconds / expected;
            let Some(stream) = self.streams.get_mut(id) else {
                continue;
            };
            stream.prefill_seconds = Some(*part);
            if stream.tokens > 0 && stream.unseen_tokens == 0 && !stream.is_silent {
                self.learner.follow(TokenKind::Prompt, *work, *part);
            }
        }
        self.slices.push(Slice {
            kind: TokenKind::Prompt,
            batch_size: self.sequences().max(1),
            parts,
        });
    }
}
