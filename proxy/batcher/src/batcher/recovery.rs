//! Going on after the engine has lost its KV blocks.

use std::time::Duration;

use super::Batcher;
use crate::blocks::BlockPool;
use crate::draft::Draft;
use crate::request::{Ending, Event, RequestId};

impl Batcher {
    /// Empties the pool and the prefix cache. Every request keeps its tokens, and will compute them again.
    pub fn forget_blocks(&mut self) {
        self.ahead = None;
        let roster = &mut self.roster;
        for sequence in roster.running.iter_mut().chain(&mut roster.paused) {
            sequence.evict(&mut roster.pool);
        }
        roster
            .running
            .drain(..)
            .for_each(|sequence| roster.queue.push(sequence));
        roster.pool = BlockPool::new(self.engine.capacity.kv_blocks);
    }

    /// Takes the place of [`Batcher::apply`] when the engine died in the step.
    pub fn crashed(&mut self, mut emit: impl FnMut(RequestId, Event)) {
        let running = &mut self.roster.running;
        let alone = running.iter().filter(|s| s.planned > 0).count() == 1;
        let mut guilty = None;
        for sequence in running.iter_mut().filter(|s| s.planned > 0) {
            let end = (sequence.computed + sequence.planned).max(sequence.furthest + 1);
            sequence.suspicion.crashed(end, alone);
            if sequence.suspicion.is_guilty() {
                guilty = Some(sequence.id);
            } else if sequence.suspicion.is_suspect() && !self.suspects.contains(&sequence.id) {
                self.suspects.push_back(sequence.id);
            }
        }
        self.forget_blocks();
        if let Some(id) = guilty
            && let Some(tab) = self.cancel(id)
        {
            emit(
                id,
                Event::Ended {
                    ending: Ending::Crashed,
                    tab,
                },
            );
        }
    }

    /// Gives the whole step to the first suspect, if there is one.
    pub(super) fn try_suspect(&mut self, draft: &mut Draft, now: Duration) -> bool {
        let roster = &mut self.roster;
        while let Some(&id) = self.suspects.front() {
            if roster
                .get(id)
                .is_some_and(|sequence| sequence.suspicion.is_suspect())
                && (roster.position(id).is_some() || roster.admit(id, now, |_| true, drop))
                && let Some(sequence) = roster.get_mut(id)
            {
                draft.offer(sequence);
                return true;
            }
            self.suspects.pop_front();
        }
        false
    }
}
