//! Recovery after the engine has crashed, or has lost its KV blocks.

use std::time::Duration;

use super::Batcher;
use crate::batch::Batch;
use crate::cache::Cache;
use crate::request::{Ending, Event, RequestId};

impl Batcher {
    /// Empties the pools and the prefix cache. Each request keeps its tokens, and recomputes them.
    pub fn forget_blocks(&mut self) {
        self.next_batch = None;
        let queues = &mut self.queues;
        for sequence in queues.running.iter_mut().chain(&mut queues.paused) {
            sequence.evict(&mut queues.cache);
        }
        for sequence in queues.running.drain(..) {
            queues.waiting.push(sequence);
        }
        queues.cache = Cache::new(&self.engine);
    }

    /// Takes the place of [`Batcher::apply`] when the engine died in the step.
    pub fn crashed(&mut self, mut emit: impl FnMut(RequestId, Event)) {
        let running = &mut self.queues.running;
        let alone = running.iter().filter(|s| s.is_scheduled()).count() == 1;
        let mut culprit = None;
        for sequence in running.iter_mut().filter(|s| s.is_scheduled()) {
            let end = sequence.kv.computed + sequence.scheduled.rows;
            let end = end.max(sequence.kv.max_computed + 1);
            sequence.crashes.crashed(end, alone);
            if sequence.crashes.is_culprit() {
                culprit = Some(sequence.id);
            } else if sequence.crashes.is_suspect() && !self.suspects.contains(&sequence.id) {
                self.suspects.push_back(sequence.id);
            }
        }
        self.forget_blocks();
        if let Some(id) = culprit
            && let Some(usage) = self.cancel(id)
        {
            let ending = Ending::Crashed;
            emit(id, Event::Ended { ending, usage });
        }
    }

    /// Gives the whole step to the first suspect, if there is one.
    pub(super) fn schedule_suspect(&mut self, batch: &mut Batch, now: Duration) -> bool {
        let queues = &mut self.queues;
        while let Some(&id) = self.suspects.front() {
            if queues.get(id).is_some_and(|s| s.crashes.is_suspect())
                && (queues.position(id).is_some() || queues.admit(id, now, |_| true, drop))
                && let Some(sequence) = queues.get_mut(id)
            {
                batch.try_add(sequence);
                return true;
            }
            self.suspects.pop_front();
        }
        false
    }
}
