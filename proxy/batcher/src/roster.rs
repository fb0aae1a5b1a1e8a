//! Where every sequence is, and who gives up KV blocks to whom.

use std::time::Duration;

use brim_meter::Work;

use crate::blocks::BlockPool;
use crate::queue::Queue;
use crate::request::RequestId;
use crate::sequence::Sequence;
use crate::shares::{Rank, Shares};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Preemption {
    #[default]
    Allowed,
    Forbidden,
    /// It is forbidden, and the plan in hand needed it.
    Wanted,
}

pub struct Roster {
    pub pool: BlockPool,
    /// They hold blocks, in order of admission. A step need not have them all.
    pub running: Vec<Sequence>,
    pub queue: Queue,
    /// Set aside until their readers catch up. They keep their blocks only while nobody needs them.
    pub paused: Vec<Sequence>,
    pub shares: Shares,
    pub preemption: Preemption,
    pub preemptions: u64,
}

impl Roster {
    pub fn new(kv_blocks: usize) -> Self {
        Self {
            pool: BlockPool::new(kv_blocks),
            running: Vec::new(),
            queue: Queue::default(),
            paused: Vec::new(),
            shares: Shares::default(),
            preemption: Preemption::Allowed,
            preemptions: 0,
        }
    }

    pub fn rank(&self, sequence: &Sequence) -> Rank {
        self.shares.rank(sequence.account, sequence.class)
    }

    pub fn position(&self, id: RequestId) -> Option<usize> {
        self.running.iter().rposition(|sequence| sequence.id == id)
    }

    pub fn get(&self, id: RequestId) -> Option<&Sequence> {
        self.queue
            .get(id)
            .or_else(|| Some(&self.running[self.position(id)?]))
    }

    pub fn get_mut(&mut self, id: RequestId) -> Option<&mut Sequence> {
        let running = self.running.iter_mut().find(|sequence| sequence.id == id);
        running.or(self.queue.get_mut(id))
    }

    /// One that is past its time with no token, and isn't on its way to one.
    pub fn expired(&self, now: Duration) -> Option<RequestId> {
        let is_stuck = |s: &&Sequence| s.expires < now && !s.has_answered() && !s.was_in_last_step;
        (self.queue.expired(now)).or_else(|| Some(self.running.iter().find(is_stuck)?.id))
    }

    /// Removes a sequence from wherever it is.
    pub fn take(&mut self, id: RequestId) -> Option<Sequence> {
        self.queue.remove(id).or_else(|| {
            [&mut self.running, &mut self.paused]
                .into_iter()
                .find_map(|list| Some(list.remove(list.iter().position(|s| s.id == id)?)))
        })
    }

    /// Says whether it was paused.
    pub fn resume(&mut self, id: RequestId) -> bool {
        let Some(index) = self.paused.iter().position(|s| s.id == id) else {
            return false;
        };
        let mut sequence = self.paused.swap_remove(index);
        sequence.deadlines.restart();
        match sequence.table.blocks().is_empty() {
            true => self.queue.push(sequence),
            false => self.running.push(sequence),
        }
        true
    }

    /// Gives each running sequence a block for its next token. When the pool runs out, the newest
    /// gives way: of the last rank if `ranked`, and otherwise of all.
    pub fn make_room_to_grow(&mut self, ranked: bool) {
        let mut index = 0;
        while let Some(sequence) = self.running.get_mut(index) {
            if self.pool.grow(&mut sequence.table, sequence.known.len()) {
                index += 1;
            } else if !self.reclaim_paused() {
                let victim = self
                    .last_ranked()
                    .filter(|_| ranked)
                    .unwrap_or(self.running.len() - 1);
                if self.preempt(victim).is_none() {
                    return;
                }
                index -= usize::from(victim < index);
            }
        }
    }

    /// Moves a waiting sequence to the end of `running`, at the cost of those that `yields` names.
    /// `dropped` is told of each chunk that thereby leaves the step in hand.
    pub fn admit(
        &mut self,
        id: RequestId,
        now: Duration,
        yields: impl Fn(Rank) -> bool,
        mut dropped: impl FnMut(Work),
    ) -> bool {
        loop {
            // One spare block for each running sequence keeps a newcomer from being preempted at once.
            let spare = self.running.len();
            let Some(sequence) = self.queue.get_mut(id) else {
                return false;
            };
            if sequence.admit(&mut self.pool, spare, now) {
                self.running.extend(self.queue.remove(id));
                return true;
            }
            if !self.reclaim_paused() {
                let Some(victim) = self
                    .last_ranked()
                    .filter(|&v| yields(self.rank(&self.running[v])))
                else {
                    return false;
                };
                let Some(chunk) = self.preempt(victim) else {
                    return false;
                };
                dropped(chunk);
            }
        }
    }

    fn last_ranked(&self) -> Option<usize> {
        (0..self.running.len()).max_by_key(|&index| self.rank(&self.running[index]))
    }

    /// Gives the chunk that it had in the step in hand, or `None` if preemption is forbidden.
    fn preempt(&mut self, index: usize) -> Option<Work> {
        if self.preemption != Preemption::Allowed {
            self.preemption = Preemption::Wanted;
            return None;
        }
        let mut sequence = self.running.remove(index);
        let chunk = sequence.chunk(sequence.planned);
        sequence.evict(&mut self.pool);
        self.queue.push(sequence);
        self.preemptions += 1;
        Some(chunk)
    }

    fn reclaim_paused(&mut self) -> bool {
        let holder = self
            .paused
            .iter_mut()
            .find(|s| !s.table.blocks().is_empty());
        holder.map(|paused| paused.evict(&mut self.pool)).is_some()
    }
}
