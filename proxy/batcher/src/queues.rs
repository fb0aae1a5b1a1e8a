//! The running, waiting and paused sequences, and the moves between them: admission and preemption.

use std::time::Duration;

use brim_meter::Work;

use crate::cache::Cache;
use crate::fair_share::{FairShare, Rank};
use crate::request::RequestId;
use crate::sequence::Sequence;
use crate::waiting::WaitingQueue;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Preemption {
    #[default]
    Allowed,
    Forbidden,
    /// Forbidden, but the batch being scheduled needed it.
    Wanted,
}

pub struct Queues {
    pub cache: Cache,
    /// Sequences that hold KV blocks, in order of admission. A step may leave some out.
    pub running: Vec<Sequence>,
    pub waiting: WaitingQueue,
    /// Sequences that wait for a slow reader or a mask. Their blocks are the first to be taken.
    pub paused: Vec<Sequence>,
    pub fair_share: FairShare,
    pub preemption: Preemption,
    pub preemptions: u64,
}

impl Queues {
    pub fn new(cache: Cache) -> Self {
        Self {
            cache,
            running: Vec::new(),
            waiting: WaitingQueue::default(),
            paused: Vec::new(),
            fair_share: FairShare::default(),
            preemption: Preemption::Allowed,
            preemptions: 0,
        }
    }

    pub fn rank(&self, sequence: &Sequence) -> Rank {
        self.fair_share.rank(sequence.tenant, sequence.class)
    }

    pub fn position(&self, id: RequestId) -> Option<usize> {
        self.running.iter().rposition(|sequence| sequence.id == id)
    }

    pub fn get(&self, id: RequestId) -> Option<&Sequence> {
        self.waiting
            .get(id)
            .or_else(|| Some(&self.running[self.position(id)?]))
    }

    pub fn get_mut(&mut self, id: RequestId) -> Option<&mut Sequence> {
        let running = self.running.iter_mut().find(|sequence| sequence.id == id);
        running.or(self.waiting.get_mut(id))
    }

    /// A request that has no output after `max_queue_time`, and is making no progress.
    pub fn expired(&self, now: Duration) -> Option<RequestId> {
        let is_idle = |s: &&Sequence| s.may_be_shed() && !s.scheduled.was_in_last_step;
        let is_stuck = |s: &&Sequence| is_idle(s) && s.queueing.expires < now;
        (self.waiting.expired(now)).or_else(|| Some(self.running.iter().find(is_stuck)?.id))
    }

    /// Removes a sequence from wherever it is.
    pub fn take(&mut self, id: RequestId) -> Option<Sequence> {
        self.waiting.remove(id).or_else(|| {
            [&mut self.running, &mut self.paused]
                .into_iter()
                .find_map(|list| Some(list.remove(list.iter().position(|s| s.id == id)?)))
        })
    }

    /// Returns whether the request was paused.
    pub fn resume(&mut self, id: RequestId) -> bool {
        let Some(index) = self.paused.iter().position(|s| s.id == id) else {
            return false;
        };
        let mut sequence = self.paused.swap_remove(index);
        sequence.deadlines.restart();
        match sequence.holds_blocks() {
            true => self.running.push(sequence),
            false => self.waiting.push(sequence),
        }
        true
    }

    /// Gives each running sequence the blocks for its next position. When a pool runs out, it preempts
    /// the newest sequence, or if `by_rank`, the newest of the lowest rank.
    pub fn allocate_for_decodes(&mut self, by_rank: bool) {
        let mut index = 0;
        while let Some(sequence) = self.running.get_mut(index) {
            if sequence.allocate(&mut self.cache) {
                index += 1;
            } else if !self.evict_one_paused() {
                let lowest = self.lowest_ranked().filter(|_| by_rank);
                let victim = lowest.unwrap_or(self.running.len() - 1);
                if self.preempt(victim).is_none() {
                    return;
                }
                index -= usize::from(victim < index);
            }
        }
    }

    /// Moves a waiting sequence to the end of `running`, preempting ranks that `can_preempt` allows.
    /// `on_preempt` gets the work that each victim had in the batch being scheduled.
    pub fn admit(
        &mut self,
        id: RequestId,
        now: Duration,
        can_preempt: impl Fn(Rank) -> bool,
        mut on_preempt: impl FnMut(Work),
    ) -> bool {
        loop {
            // One spare block for each running sequence keeps a newcomer from being preempted at once.
            let spare = self.running.len();
            let Some(sequence) = self.waiting.get_mut(id) else {
                return false;
            };
            if sequence.admit(&mut self.cache, spare, now) {
                self.running.extend(self.waiting.remove(id));
                return true;
            }
            if !self.evict_one_paused() {
                let lowest = self.lowest_ranked();
                let victim = lowest.filter(|&index| can_preempt(self.rank(&self.running[index])));
                match victim.and_then(|index| self.preempt(index)) {
                    Some(chunk) => on_preempt(chunk),
                    None => return false,
                }
            }
        }
    }

    fn lowest_ranked(&self) -> Option<usize> {
        (0..self.running.len()).max_by_key(|&index| self.rank(&self.running[index]))
    }

    /// Returns the work that the victim had scheduled, or `None` if preemption is forbidden.
    fn preempt(&mut self, index: usize) -> Option<Work> {
        if self.preemption != Preemption::Allowed {
            self.preemption = Preemption::Wanted;
            return None;
        }
        let mut sequence = self.running.remove(index);
        let chunk = sequence.scheduled_work();
        sequence.evict(&mut self.cache);
        self.waiting.push(sequence);
        self.preemptions += 1;
        Some(chunk)
    }

    fn evict_one_paused(&mut self) -> bool {
        let holder = self.paused.iter_mut().find(|s| s.holds_blocks());
        holder.map(|paused| paused.evict(&mut self.cache)).is_some()
    }
}
