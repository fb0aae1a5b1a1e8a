//! The batch that is being scheduled for the next step, and its token and time budgets.

use std::time::Duration;

use brim_meter::{BatchLimits, Held, StepTime, Work};

use crate::queues::Queues;
use crate::sequence::Sequence;

/// What kept a step from taking more work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Limit {
    /// No more work was waiting.
    #[default]
    Demand,
    Tpot,
    Ttft,
    /// A larger batch would be no cheaper.
    Occupancy,
    Kv,
    MaxSequences,
    MaxStepTokens,
    /// The serial policy runs one request at a time.
    Policy,
}

impl Limit {
    /// In the order of the variants.
    pub const NAMES: [&str; 8] = [
        "demand",
        "tpot",
        "ttft",
        "occupancy",
        "kv",
        "max_sequences",
        "max_step_tokens",
        "policy",
    ];
    pub const IN_WORDS: [&str; 8] = [
        "No more traffic",
        "The TPOT target",
        "The TTFT target",
        "Occupancy: no gain in more",
        "The KV pool",
        "max_sequences",
        "max_step_tokens",
        "The serial policy",
    ];

    /// For the diagnosis.
    pub fn held(self) -> Held {
        match self {
            Self::MaxSequences | Self::MaxStepTokens | Self::Policy => Held::ByLimit,
            Self::Kv => Held::ByKv,
            Self::Demand | Self::Tpot | Self::Ttft | Self::Occupancy => Held::ByTarget,
        }
    }

    /// Each one's name, and its words.
    pub fn described() -> Vec<(&'static str, &'static str)> {
        Self::NAMES.into_iter().zip(Self::IN_WORDS).collect()
    }
}

/// A step's time and token budgets, and the limit that it ran into.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Budget {
    /// Infinite if no deadline applied.
    pub seconds: f64,
    pub tokens: usize,
    pub limit: Limit,
}

pub struct Batch {
    pub model: StepTime,
    pub work: Work,
    chunks: usize,
    /// With its cause.
    sequences: (usize, Limit),
    /// The most rows that the engine can sample or score.
    max_samples: usize,
    /// The time and token budgets, each with its cause. They only ever shrink.
    seconds: (f64, Limit),
    rows: (usize, Limit),
    limit: Option<Limit>,
}

impl Batch {
    pub fn new(model: StepTime, limits: &BatchLimits, max_samples: usize) -> Self {
        Self {
            model,
            work: Work::default(),
            chunks: 0,
            sequences: (limits.sequences, Limit::MaxSequences),
            max_samples,
            seconds: (f64::INFINITY, Limit::Demand),
            rows: (limits.step_tokens, Limit::MaxStepTokens),
            limit: None,
        }
    }

    pub fn limit_seconds(&mut self, seconds: f64, cause: Limit) {
        if seconds < self.seconds.0 {
            self.seconds = (seconds, cause);
        }
    }

    pub fn limit_sequences(&mut self, sequences: usize, cause: Limit) {
        self.sequences = (sequences.min(self.sequences.0), cause);
    }

    pub fn limit_rows(&mut self, rows: usize, cause: Limit) {
        if rows < self.rows.0 {
            self.rows = (rows, cause);
        }
    }

    /// Records why work was left out. Only the first cause is kept.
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
        let row = Work::of_rows(1);
        self.can_add_sequence() && (self.fits(row) || self.stopped_by(self.seconds.1))
    }

    /// Whether a sequence that is already in the batch can have this extra row.
    pub fn has_room_for(&self, row: Work) -> bool {
        (self.work.samples as usize) < self.max_samples
            && (self.work.rows as usize) < self.rows.0
            && self.fits(row)
    }

    /// Adds a decode even if it exceeds the time budget.
    pub fn force_decode(&mut self, sequence: &mut Sequence) {
        if self.can_add_sequence() {
            self.add(sequence, 1);
        }
    }

    /// Adds as many of the sequence's uncomputed tokens as fit. Returns whether all of them did.
    pub fn try_add(&mut self, sequence: &mut Sequence) -> bool {
        if !self.can_add_sequence() {
            return false;
        }
        let wanted = sequence.tokens.len() - sequence.kv.computed;
        if sequence.params.is_whole {
            return self.try_add_whole(sequence, wanted);
        }
        let mut rows = wanted.min(self.rows.0 - self.work.rows as usize);
        if !sequence.unscored.is_empty() {
            rows = rows.min(self.max_samples - self.work.samples as usize);
        }
        if !self.fits(sequence.chunk(rows)) {
            self.stop(self.seconds.1);
            let mut too_many = rows;
            rows = usize::from(self.chunks == 0);
            while too_many - rows > 1 {
                let middle = rows.midpoint(too_many);
                match self.fits(sequence.chunk(middle)) {
                    true => rows = middle,
                    false => too_many = middle,
                }
            }
        }
        self.add(sequence, rows);
        rows == wanted || self.stopped_by(self.rows.1)
    }

    /// Rebuilds the totals, since sequences may have left after they were scheduled.
    pub fn recount(&mut self, running: &[Sequence]) {
        self.work = running.iter().map(|s| s.scheduled_work()).sum();
        self.chunks = running.iter().filter(|s| s.is_scheduled()).count();
    }

    /// Gives each chunk its memory. This waits until the step is sure to run, so that one that is planned
    /// ahead can use what the step before it releases.
    pub fn reserve_chunks(&mut self, queues: &mut Queues, prefix_cache: bool) {
        // A single row has its memory already.
        for sequence in queues.running.iter_mut().filter(|s| s.scheduled.rows > 1) {
            let asked = sequence.scheduled_work();
            if !sequence.reserve_chunk(&mut queues.cache, prefix_cache) {
                self.stop(Limit::Kv);
            }
            self.work = self.work - asked + sequence.scheduled_work();
        }
    }

    pub fn remove(&mut self, chunk: Work) {
        self.work = self.work - chunk;
        self.chunks -= usize::from(chunk.rows > 0);
    }

    /// First come, first served: decodes, then prefills in order of arrival.
    pub fn fill_fcfs(&mut self, queues: &mut Queues, now: Duration) {
        for decodes in [true, false] {
            let running = queues.running.iter_mut();
            for sequence in running.filter(|s| s.is_decoding() == decodes) {
                self.try_add(sequence);
            }
        }
        while let Some(id) = queues.waiting.oldest()
            && self.can_add_sequence()
        {
            if !queues.admit(id, now, |_| false, drop) {
                return self.stop(Limit::Kv);
            }
            queues.running.last_mut().map(|newest| self.try_add(newest));
        }
    }

    /// A prompt that is over a budget gets a step to itself. The engine has room for the longest.
    fn try_add_whole(&mut self, sequence: &mut Sequence, rows: usize) -> bool {
        let fits = self.chunks == 0
            || ((self.work.rows as usize + rows <= self.rows.0 || self.stopped_by(self.rows.1))
                && (self.fits(sequence.chunk(rows)) || self.stopped_by(self.seconds.1)));
        if fits {
            self.add(sequence, rows);
        }
        fits
    }

    fn add(&mut self, sequence: &mut Sequence, rows: usize) {
        sequence.scheduled.rows = rows;
        self.work = self.work + sequence.chunk(rows);
        self.chunks += usize::from(rows > 0);
    }

    fn can_add_sequence(&mut self) -> bool {
        ((self.chunks < self.sequences.0 && (self.work.samples as usize) < self.max_samples)
            || self.stopped_by(self.sequences.1))
            && ((self.work.rows as usize) < self.rows.0 || self.stopped_by(self.rows.1))
    }

    /// Whether `more` fits the time budget. A step's first row always fits.
    fn fits(&self, more: Work) -> bool {
        let work = self.work + more;
        work.rows == 1 || self.seconds.0.is_infinite() || self.model.predict(work) <= self.seconds.0
    }

    fn stopped_by(&mut self, cause: Limit) -> bool {
        self.stop(cause);
        false
    }
}
