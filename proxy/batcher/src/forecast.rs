//! When waiting prompts would get their first tokens, beside the streams that are running.
//!
//! Steps are taken to last as long as the tightest TPOT target. The streams need part of each, and
//! prompts get the rest, one after another.

use brim_meter::{BatchLimits, StepTime, Work};

use crate::sequence::Sequence;

/// Streams may fill this share of a step. They grow slower as their contexts grow.
const FULLEST: f64 = 0.9;

/// The mean length of recent answers, in tokens.
#[derive(Clone, Copy, Debug)]
pub struct Answers {
    pub mean: f64,
    seen: f64,
}

impl Default for Answers {
    fn default() -> Self {
        Self {
            mean: 64.0,
            seen: 0.0,
        }
    }
}

impl Answers {
    pub fn observe(&mut self, tokens: usize) {
        self.seen = (self.seen + 1.0).min(100.0);
        self.mean += (tokens as f64 - self.mean) / self.seen;
    }
}

/// Sequences that each want a token in most steps.
#[derive(Clone, Copy, Debug)]
pub struct Streams {
    work: Work,
    /// Tokens a second that their targets ask for.
    token_rate: f64,
    pub tightest: f64,
}

impl Streams {
    pub const NONE: Self = Self {
        work: Work::NONE,
        token_rate: 0.0,

        tightest: f64::INFINITY,
    };

    pub fn with(self, sequence: &Sequence) -> Self {
        let deadlines = &sequence.deadlines;
        Self {
            work: self.work + sequence.decode(),
            token_rate: self.token_rate + 1.0 / deadlines.tpot,

            tightest: self.tightest.min(deadlines.tpot),
        }
    }

    pub fn len(&self) -> usize {
        self.work.rows as usize
    }

    /// A stream with a loose target needn't be in every step.
    fn seconds_a_step(&self, model: &StepTime) -> f64 {
        let presence = match self.tightest.is_finite() {
            true => self.token_rate * self.tightest / self.len() as f64,
            false => 1.0,
        };
        model.predict_copies(self.work, presence)
    }

    /// Whether all can keep to their targets. One alone always can.
    pub fn can_keep_pace(&self, model: &StepTime) -> bool {
        let alone = model.predict_copies(self.work, 1.0 / self.len() as f64);
        self.len() == 1
            || self.seconds_a_step(model)
                <= (FULLEST * self.tightest).max(alone.midpoint(self.tightest))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Forecast {
    model: StepTime,
    row_seconds: f64,
    /// Of the device's time, what is left for prompts.
    share: f64,
    free_seats: f64,
    /// Between one stream's end and the next, in a full batch.
    seat_seconds: f64,
}

impl Forecast {
    /// `next` stands for the streams that the prompts will become.
    pub fn new(
        model: StepTime,
        limits: &BatchLimits,
        streams: Streams,
        next: &Sequence,
        answers: Answers,
    ) -> Self {
        let with_rows = |rows: usize| {
            model.predict(
                streams.work
                    + Work {
                        rows: rows as u64,
                        ..Work::NONE
                    },
            )
        };
        let most_rows = limits.step_tokens.saturating_sub(streams.len()).max(1);
        let (for_streams, longest) = match streams.len() {
            0 => (0.0, with_rows(most_rows)),
            _ => (
                streams.seconds_a_step(&model),
                with_rows(most_rows).min(streams.tightest),
            ),
        };
        let rows = ((most_rows as f64 * longest / with_rows(most_rows)) as usize).max(1);
        let without = if streams.len() > 0 { with_rows(0) } else { 0.0 };

        let all = streams.with(next);
        let copies = |count: f64| count / all.len() as f64;
        let held = all.work.kv_reads as f64 / all.len() as f64 + answers.mean / 2.0;
        let most = (limits.sequences as f64)
            .min(limits.kv_positions as f64 / held)
            .max(1.0);
        let seats = model.most_copies(all.work, copies(1.0)..copies(most), FULLEST * all.tightest)
            * all.len() as f64;
        let full_step = model
            .predict_copies(all.work, copies(seats))
            .max(longest.min(all.tightest));
        Self {
            model,
            row_seconds: (with_rows(rows) - without) / rows as f64,
            share: (1.0 - for_streams / longest).max(1.0 - FULLEST),
            free_seats: seats.floor().max(1.0) - streams.len() as f64,
            seat_seconds: answers.mean * full_step / seats,
        }
    }

    /// The device time that a prompt adds to steps that run anyway.
    pub fn cost(&self, work: Work) -> f64 {
        work.rows as f64 * self.row_seconds + self.model.beside_rows(work)
    }

    /// Seconds until `count` prompts that cost `cost` in all have their first tokens.
    pub fn wait(&self, cost: f64, count: usize) -> f64 {
        let for_seats = (count as f64 - self.free_seats) * self.seat_seconds;
        (cost / self.share).max(for_seats)
    }
}
