//! Plans the next step while the engine runs this one, so that a GPU doesn't wait for the planner.
//!
//! Scheduling needs each sequence's length, not its tokens. So each sequence gets a placeholder token,
//! the next batch is scheduled, and the sequences are restored before the real result is applied.
//! Tokens, masks and drafts are filled in afterwards, and a sequence that has ended drops out.
//!
//! After anything else that the plan could not foresee, it is discarded and made again.

use std::time::Duration;

use brim_meter::Work;

use super::Batcher;
use crate::batch::{Batch, Limit};
use crate::deadline::Deadlines;
use crate::queues::Preemption;
use crate::sequence::Sequence;

/// The fields of a sequence that planning ahead changes, and must restore.
struct Snapshot {
    tokens: usize,
    computed: usize,
    rows: usize,
    was_in_last_step: bool,
    deadlines: Deadlines,
    latest_start: Duration,
}

impl Snapshot {
    /// Moves the sequence past the running step, with a placeholder token. Returns its old state.
    fn advance(sequence: &mut Sequence, at: Duration) -> Self {
        let before = Self {
            tokens: sequence.tokens.len(),
            computed: sequence.kv.computed,
            rows: std::mem::take(&mut sequence.scheduled.rows),
            was_in_last_step: sequence.scheduled.was_in_last_step,
            deadlines: sequence.deadlines,
            latest_start: sequence.queueing.latest_start,
        };
        sequence.scheduled.was_in_last_step = before.rows > 0;
        sequence.kv.computed += before.rows;
        if sequence.kv.computed == sequence.tokens.len() {
            sequence.push_token(0, at);
        }
        before
    }

    fn restore(self, sequence: &mut Sequence) {
        sequence.tokens.truncate(self.tokens);
        (sequence.kv.computed, sequence.scheduled.rows) = (self.computed, self.rows);
        sequence.deadlines = self.deadlines;
        sequence.queueing.latest_start = self.latest_start;
        sequence.scheduled.was_in_last_step = self.was_in_last_step;
    }
}

impl Batcher {
    /// May be called between [`Batcher::plan`] and [`Batcher::apply`], and changes no output.
    pub fn plan_ahead(&mut self, now: Duration) {
        let running = &mut self.queues.running;
        // With drafts or scores, a sequence's progress isn't known yet. A suspect must run alone.
        let is_open = |s: &Sequence| !s.scheduled.drafts.is_empty() || !s.unscored.is_empty();
        if running.iter().any(is_open) || !self.suspects.is_empty() {
            return;
        }
        let work: Work = running.iter().map(|s| s.scheduled_work()).sum();
        let predicted = Duration::from_secs_f64(self.model.current().predict(work));
        let ends = now.max(self.planned_at + predicted);

        let (mut before, mut finishing) = (Vec::with_capacity(running.len()), Vec::new());
        for (index, mut sequence) in std::mem::take(running).into_iter().enumerate() {
            before.push(Snapshot::advance(&mut sequence, ends));
            match sequence.is_at_max_len() {
                true => finishing.push((index, sequence)),
                false => running.push(sequence),
            }
        }
        // The engine is writing to their blocks, so none of them may be preempted.
        self.queues.preemption = Preemption::Forbidden;
        let batch = self.schedule(ends);
        let was_enough = std::mem::take(&mut self.queues.preemption) != Preemption::Wanted;

        let running = &mut self.queues.running;
        for (index, sequence) in finishing {
            running.insert(index, sequence);
        }
        let mut before = before.into_iter();
        for sequence in running {
            sequence.scheduled.next_rows = std::mem::take(&mut sequence.scheduled.rows);
            match before.next() {
                Some(snapshot) => snapshot.restore(sequence),
                // It was just admitted.
                None => sequence.usage.admitted = sequence.usage.admitted.min(Some(now)),
            }
        }
        self.next_batch = was_enough.then_some(batch);
    }

    /// The step that was planned ahead, for the sequences that are still here.
    pub(super) fn take_next_batch(&mut self) -> Option<Batch> {
        let mut batch = self.next_batch.take()?;
        for sequence in &mut self.queues.running {
            sequence.scheduled.rows = std::mem::take(&mut sequence.scheduled.next_rows);
        }
        batch.recount(&self.queues.running);
        (batch.work.rows > 0).then_some(batch)
    }

    /// Lets a new request join the very next step, instead of waiting one more.
    pub(super) fn discard_next_batch_if_it_has_room(&mut self) {
        self.next_batch
            .take_if(|batch| batch.budget().limit == Limit::Demand);
    }
}
