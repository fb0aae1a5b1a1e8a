//! Plans the next step while the engine runs this one, so that a GPU doesn't wait for the planner.
//!
//! A plan needs to know how many tokens each sequence has, and not which. So the running step is taken
//! as done, the next is planned, and the pretence is undone before the real result is applied. Tokens,
//! masks and drafts are filled in afterwards, and a sequence that has ended simply drops out.
//!
//! Whatever such a plan can't foresee discards it, and the step is planned in its turn.

use std::time::Duration;

use brim_meter::Work;

use super::Batcher;
use crate::deadline::Deadlines;
use crate::draft::{Draft, Limit};
use crate::roster::Preemption;
use crate::sequence::Sequence;

/// What the pretence changes in a sequence.
struct Progress {
    known: usize,
    computed: usize,
    planned: usize,
    was_in_last_step: bool,
    deadlines: Deadlines,
    latest_start: Duration,
}

impl Progress {
    /// Moves the sequence past the running step, with any token, and gives where it was.
    fn advance(sequence: &mut Sequence, at: Duration) -> Self {
        let before = Self {
            known: sequence.known.len(),
            computed: sequence.computed,
            planned: std::mem::take(&mut sequence.planned),
            was_in_last_step: sequence.was_in_last_step,
            deadlines: sequence.deadlines,
            latest_start: sequence.latest_start,
        };
        sequence.was_in_last_step = before.planned > 0;
        sequence.computed += before.planned;
        if sequence.computed == sequence.known.len() {
            sequence.push_token(0, at);
        }
        before
    }

    fn restore(self, sequence: &mut Sequence) {
        sequence.known.truncate(self.known);
        (sequence.computed, sequence.planned) = (self.computed, self.planned);
        (sequence.deadlines, sequence.latest_start) = (self.deadlines, self.latest_start);
        sequence.was_in_last_step = self.was_in_last_step;
    }
}

impl Batcher {
    /// May be called between [`Batcher::plan`] and [`Batcher::apply`], and changes no answer.
    pub fn plan_ahead(&mut self, now: Duration) {
        let running = &mut self.roster.running;
        // Drafts and scores leave a sequence's progress open, and a suspect must run alone.
        let is_open = |s: &Sequence| !s.drafts.is_empty() || !s.unscored.is_empty();
        if running.iter().any(is_open) || !self.suspects.is_empty() {
            return;
        }
        let work: Work = running.iter().map(|s| s.chunk(s.planned)).sum();
        let predicted = Duration::from_secs_f64(self.model.current().predict(work));
        let ends = now.max(self.planned_at + predicted);

        let (mut before, mut finishing) = (Vec::with_capacity(running.len()), Vec::new());
        for (index, mut sequence) in std::mem::take(running).into_iter().enumerate() {
            before.push(Progress::advance(&mut sequence, ends));
            match sequence.is_at_length() {
                true => finishing.push((index, sequence)),
                false => running.push(sequence),
            }
        }
        // The engine is writing to their blocks, so none of them may be preempted.
        self.roster.preemption = Preemption::Forbidden;
        let draft = self.schedule(ends);
        let was_enough = std::mem::take(&mut self.roster.preemption) != Preemption::Wanted;

        let running = &mut self.roster.running;
        for (index, sequence) in finishing {
            running.insert(index, sequence);
        }
        let mut before = before.into_iter();
        for sequence in running {
            sequence.planned_ahead = std::mem::take(&mut sequence.planned);
            match before.next() {
                Some(progress) => progress.restore(sequence),
                // It was just admitted.
                None => sequence.tab.admitted = sequence.tab.admitted.min(Some(now)),
            }
        }
        self.ahead = was_enough.then_some(draft);
    }

    /// The step that was planned ahead, for the sequences that are still here.
    pub(super) fn take_ahead(&mut self) -> Option<Draft> {
        let mut draft = self.ahead.take()?;
        for sequence in &mut self.roster.running {
            sequence.planned = std::mem::take(&mut sequence.planned_ahead);
        }
        draft.recount(&self.roster.running);
        (draft.work.rows > 0).then_some(draft)
    }

    /// A newcomer must not wait a step longer for room that is already there.
    pub(super) fn make_way_ahead(&mut self) {
        self.ahead
            .take_if(|draft| draft.budget().limit == Limit::Demand);
    }
}
