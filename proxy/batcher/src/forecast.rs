//! Forecasts when waiting prefills would get their first tokens, beside the running decodes.
//!
//! Each step is assumed to last as long as the tightest TPOT target. The decodes need part of it,
//! and the prefills get the rest, one after another.

use brim_meter::{BatchLimits, StepTime, Work};

use crate::sequence::Sequence;

/// Decodes may fill only this share of a step, since they slow down as their contexts grow.
const MAX_DECODE_SHARE: f64 = 0.9;

/// The mean length of recent outputs, in tokens.
#[derive(Clone, Copy, Debug)]
pub struct OutputLength {
    pub mean: f64,
    seen: f64,
}

impl Default for OutputLength {
    fn default() -> Self {
        Self {
            mean: 64.0,
            seen: 0.0,
        }
    }
}

impl OutputLength {
    pub fn observe(&mut self, tokens: usize) {
        self.seen = (self.seen + 1.0).min(100.0);
        self.mean += (tokens as f64 - self.mean) / self.seen;
    }
}

/// The summed load of some decoding sequences.
#[derive(Clone, Copy, Debug)]
pub struct DecodeSet {
    work: Work,
    /// Tokens a second that their targets ask for.
    token_rate: f64,
    pub min_tpot: f64,
}

impl DecodeSet {
    pub const NONE: Self = Self {
        work: Work::NONE,
        token_rate: 0.0,
        min_tpot: f64::INFINITY,
    };

    pub fn with(self, sequence: &Sequence) -> Self {
        let deadlines = &sequence.deadlines;
        Self {
            work: self.work + sequence.decode(),
            token_rate: self.token_rate + 1.0 / deadlines.tpot,
            min_tpot: self.min_tpot.min(deadlines.tpot),
        }
    }

    pub fn len(&self) -> usize {
        self.work.rows as usize
    }

    /// A decode with a loose target needn't be in every step.
    fn seconds_per_step(&self, model: &StepTime) -> f64 {
        let presence = match self.min_tpot.is_finite() {
            true => self.token_rate * self.min_tpot / self.len() as f64,
            false => 1.0,
        };
        model.predict_copies(self.work, presence)
    }

    /// Whether all can meet their TPOT targets together. A single decode always counts as able to.
    pub fn can_meet_tpot(&self, model: &StepTime) -> bool {
        let alone = model.predict_copies(self.work, 1.0 / self.len() as f64);
        self.len() == 1
            || self.seconds_per_step(model)
                <= (MAX_DECODE_SHARE * self.min_tpot).max(alone.midpoint(self.min_tpot))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Forecast {
    model: StepTime,
    row_seconds: f64,
    /// The share of the device's time that is left for prefills.
    share: f64,
    /// How many more sequences the batch can hold.
    free_slots: f64,
    /// The mean time between two sequences finishing, in a full batch.
    slot_seconds: f64,
}

impl Forecast {
    /// `next` is taken as typical of the decodes that the prefills will become.
    pub fn new(
        model: StepTime,
        limits: &BatchLimits,
        decodes: DecodeSet,
        next: &Sequence,
        output_length: OutputLength,
    ) -> Self {
        let with_rows = |rows| model.predict(decodes.work + Work::of_rows(rows));
        let max_rows = limits.step_tokens.saturating_sub(decodes.len()).max(1);
        let (for_decodes, longest) = match decodes.len() {
            0 => (0.0, with_rows(max_rows)),
            _ => (
                decodes.seconds_per_step(&model),
                with_rows(max_rows).min(decodes.min_tpot),
            ),
        };
        let rows = ((max_rows as f64 * longest / with_rows(max_rows)) as usize).max(1);
        let without = if decodes.len() > 0 { with_rows(0) } else { 0.0 };

        let all = decodes.with(next);
        let copies = |count: f64| count / all.len() as f64;
        let in_pools = limits.copies_in_pools(all.work, output_length.mean / 2.0);
        let most = (limits.sequences as f64)
            .min(in_pools * all.len() as f64)
            .max(1.0);
        let slots = model.most_copies(
            all.work,
            copies(1.0)..copies(most),
            MAX_DECODE_SHARE * all.min_tpot,
        ) * all.len() as f64;
        let full_step = model
            .predict_copies(all.work, copies(slots))
            .max(longest.min(all.min_tpot));
        Self {
            model,
            row_seconds: (with_rows(rows) - without) / rows as f64,
            share: (1.0 - for_decodes / longest).max(1.0 - MAX_DECODE_SHARE),
            free_slots: slots.floor().max(1.0) - decodes.len() as f64,
            slot_seconds: output_length.mean * full_step / slots,
        }
    }

    /// The device time that a prefill adds to steps that run anyway.
    pub fn cost(&self, work: Work) -> f64 {
        work.rows as f64 * self.row_seconds + self.model.beside_rows(work)
    }

    /// Seconds until `count` prefills that cost `cost` in all have their first tokens.
    pub fn wait(&self, cost: f64, count: usize) -> f64 {
        let for_slots = (count as f64 - self.free_slots) * self.slot_seconds;
        (cost / self.share).max(for_slots)
    }
}
