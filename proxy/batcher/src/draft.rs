//! A step while it is being filled.

use std::time::Duration;

use brim_meter::{BatchLimits, StepTime, Work};

use crate::roster::Roster;
use crate::sequence::Sequence;

/// Why a step took no more work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Limit {
    /// There was no more.
    #[default]
    Demand,
    Tpot,
    Ttft,
    /// A larger batch would be no cheaper.
    Occupancy,
    Kv,
    MaxSequences,
    MaxStepTokens,
}

impl Limit {
    /// In the order of the variants.
    pub const NAMES: [&str; 7] = [
        "demand",
        "tpot",
        "ttft",
        "occupancy",
        "kv",
        "max_sequences",
        "max_step_tokens",
    ];
    pub const IN_WORDS: [&str; 7] = [
        "No more traffic",
        "The TPOT target",
        "The TTFT target",
        "Occupancy: no gain in more",
        "The KV pool",
        "max_sequences",
        "max_step_tokens",
    ];
}

/// What a step was allowed, and what stopped it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Budget {
    /// Infinite if no deadline applied.
    pub seconds: f64,
    pub tokens: usize,
    pub limit: Limit,
}

pub struct Draft {
    pub model: StepTime,
    pub work: Work,
    chunks: usize,
    seats: usize,
    /// The most rows that the engine can sample or score.
    samples: usize,
    /// Each bound is kept with its cause, and only ever tightens.
    seconds: (f64, Limit),
    rows: (usize, Limit),
    limit: Option<Limit>,
}

impl Draft {
    pub fn new(model: StepTime, limits: &BatchLimits, seats: usize, samples: usize) -> Self {
        Self {
            model,
            work: Work::default(),
            chunks: 0,
            seats,
            samples,
            seconds: (f64::INFINITY, Limit::Demand),
            rows: (limits.step_tokens, Limit::MaxStepTokens),
            limit: None,
        }
    }

    pub fn bound_seconds(&mut self, seconds: f64, cause: Limit) {
        if seconds < self.seconds.0 {
            self.seconds = (seconds, cause);
        }
    }

    pub fn bound_rows(&mut self, rows: usize, cause: Limit) {
        if rows < self.rows.0 {
            self.rows = (rows, cause);
        }
    }

    /// Notes that work was left out. The first cause stands.
    pub fn stop(&mut self, cause: Limit) {
        self.limit.get_or_insert(cause);
    }

    pub fn budget(&self) -> Budget {
        Budget {
            seconds: self.seconds.0.max(0.0),
            tokens: self.rows.0,
            limit: self.limit.unwrap_or_default(),
        }
    }

    pub fn predicted(&self) -> f64 {
        self.model.predict(self.work)
    }

    /// Whether one more row could go in.
    pub fn has_room(&mut self) -> bool {
        let row = Work {
            rows: 1,
            ..Work::default()
        };
        self.has_seat() && (self.fits(row) || self.refuse(self.seconds.1))
    }

    /// For a row of a sequence that has a seat.
    pub fn has_room_for(&self, row: Work) -> bool {
        (self.work.rows as usize) < self.rows.0 && self.fits(row)
    }

    /// Adds a decode, whatever the time that it takes.
    pub fn force(&mut self, sequence: &mut Sequence) {
        if self.has_seat() {
            self.add(sequence, 1);
        }
    }

    /// Adds as many of its uncomputed positions as fit, and says if that was all of them.
    pub fn offer(&mut self, sequence: &mut Sequence) -> bool {
        if !self.has_seat() {
            return false;
        }
        let wanted = sequence.known.len() - sequence.computed;
        let mut rows = wanted.min(self.rows.0 - self.work.rows as usize);
        if !sequence.unscored.is_empty() {
            rows = rows.min(self.samples - self.work.samples as usize);
        }
        if !self.fits(sequence.chunk(rows)) {
            self.stop(self.seconds.1);
            let (mut too_many, fewest) = (rows, usize::from(self.chunks == 0));
            rows = fewest;
            while too_many - rows > 1 {
                let middle = rows.midpoint(too_many);
                *if self.fits(sequence.chunk(middle)) {
                    &mut rows
                } else {
                    &mut too_many
                } = middle;
            }
        }
        self.add(sequence, rows);
        rows == wanted || self.refuse(self.rows.1)
    }

    /// Counts its work again, from what these sequences have planned.
    pub fn recount(&mut self, running: &[Sequence]) {
        self.work = running.iter().map(|s| s.chunk(s.planned)).sum();
        self.chunks = running.iter().filter(|s| s.planned > 0).count();
    }

    pub fn withdraw(&mut self, chunk: Work) {
        self.work = self.work - chunk;
        self.chunks -= usize::from(chunk.rows > 0);
    }

    /// Decodes first, then prompts in order of arrival.
    pub fn fill_in_order(&mut self, roster: &mut Roster, now: Duration) {
        for decodes in [true, false] {
            for sequence in roster
                .running
                .iter_mut()
                .filter(|s| s.is_decoding() == decodes)
            {
                self.offer(sequence);
            }
        }
        while let Some(id) = roster.queue.oldest()
            && self.has_seat()
        {
            if !roster.admit(id, now, |_| false, drop) {
                return self.stop(Limit::Kv);
            }
            roster.running.last_mut().map(|newest| self.offer(newest));
        }
    }

    fn add(&mut self, sequence: &mut Sequence, rows: usize) {
        sequence.planned = rows;
        self.work = self.work + sequence.chunk(rows);
        self.chunks += usize::from(rows > 0);
    }

    fn has_seat(&mut self) -> bool {
        ((self.chunks < self.seats && (self.work.samples as usize) < self.samples)
            || self.refuse(Limit::MaxSequences))
            && ((self.work.rows as usize) < self.rows.0 || self.refuse(self.rows.1))
    }

    /// The first row of a step always does.
    fn fits(&self, more: Work) -> bool {
        let work = self.work + more;
        work.rows == 1 || self.seconds.0.is_infinite() || self.model.predict(work) <= self.seconds.0
    }

    fn refuse(&mut self, cause: Limit) -> bool {
        self.stop(cause);
        false
    }
}
