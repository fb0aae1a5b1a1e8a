//! The waiting queue: sequences with no KV blocks, indexed so that a step reads only the first few.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use brim_meter::Work;

use crate::fair_share::TenantId;
use crate::request::{Class, RequestId};
use crate::sequence::Sequence;

pub type SubQueueId = (Class, TenantId);

/// One tenant's requests of one class.
#[derive(Default)]
pub struct SubQueue {
    /// Remaining work, ordered by the latest start that still meets the TTFT target.
    pub on_time: BTreeMap<(Duration, RequestId), Work>,
    pub late: BTreeSet<RequestId>,
    /// Requests with no output yet. Only these can be displaced from a full queue.
    pub without_output: BTreeSet<RequestId>,
}

#[derive(Default)]
pub struct WaitingQueue {
    sequences: BTreeMap<RequestId, Box<Sequence>>,
    /// A sub-queue is removed when it becomes empty.
    sub_queues: BTreeMap<SubQueueId, SubQueue>,
    expiries: BTreeSet<(Duration, RequestId)>,
    /// How many are later choices of requests that have begun.
    pub admitted: usize,
}

impl WaitingQueue {
    pub fn len(&self) -> usize {
        self.sequences.len()
    }

    /// Those with targets that the adaptive policy has found too late to meet them.
    pub fn late(&self) -> usize {
        let with_targets = self
            .sub_queues()
            .filter(|((class, _), _)| *class != Class::Flex);
        with_targets.map(|(_, queue)| queue.late.len()).sum()
    }

    pub fn sub_queues(&self) -> impl Iterator<Item = (SubQueueId, &SubQueue)> {
        self.sub_queues.iter().map(|(&id, queue)| (id, queue))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Sequence> {
        self.sequences.values().map(|sequence| &**sequence)
    }

    pub fn get(&self, id: RequestId) -> Option<&Sequence> {
        self.sequences.get(&id).map(|sequence| &**sequence)
    }

    pub fn get_mut(&mut self, id: RequestId) -> Option<&mut Sequence> {
        self.sequences.get_mut(&id).map(|sequence| &mut **sequence)
    }

    pub fn oldest(&self) -> Option<RequestId> {
        self.sequences.keys().next().copied()
    }

    pub fn expired(&self, now: Duration) -> Option<RequestId> {
        let &(at, id) = self.expiries.first()?;
        (at < now).then_some(id)
    }

    pub fn push(&mut self, sequence: Sequence) {
        let (id, times) = (sequence.id, sequence.queueing);
        let queue = self.sub_queues.entry(sequence.sub_queue()).or_default();
        (queue.on_time).insert((times.latest_start, id), sequence.remaining());
        self.admitted += usize::from(sequence.params.is_admitted);
        if sequence.may_be_shed() {
            queue.without_output.insert(id);
            self.expiries.insert((times.expires, id));
        }
        self.sequences.insert(id, Box::new(sequence));
    }

    pub fn remove(&mut self, id: RequestId) -> Option<Sequence> {
        let sequence = self.sequences.remove(&id)?;
        self.admitted -= usize::from(sequence.params.is_admitted);
        self.expiries.remove(&(sequence.queueing.expires, id));
        let queue = self.sub_queues.get_mut(&sequence.sub_queue())?;
        queue.on_time.remove(&(sequence.queueing.latest_start, id));
        queue.late.remove(&id);
        queue.without_output.remove(&id);
        if queue.on_time.is_empty() && queue.late.is_empty() {
            self.sub_queues.remove(&sequence.sub_queue());
        }
        Some(*sequence)
    }

    /// Marks requests that can no longer meet their TTFT target. One with output is never late.
    pub fn mark_late(&mut self, now: Duration) {
        for sub_queue in self.sub_queues.values_mut() {
            let passed = (Duration::from_nanos(1), 0)..(now.max(Duration::from_nanos(1)), 0);
            let passed = sub_queue.on_time.extract_if(passed, |_, _| true);
            sub_queue.late.extend(passed.map(|((_, id), _)| id));
        }
    }
}
