//! The sequences that hold no blocks, indexed so that a step looks only at the first few.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use brim_meter::Work;

use crate::request::{Class, RequestId};
use crate::sequence::Sequence;
use crate::shares::AccountId;

pub type LaneId = (Class, AccountId);

/// One tenant's requests of one class.
#[derive(Default)]
pub struct Lane {
    /// By the last moment at which each could start and still meet its TTFT.
    pub on_time: BTreeMap<(Duration, RequestId), Work>,
    pub late: BTreeSet<RequestId>,
    /// Those that have no token yet, and so can still be refused.
    pub unanswered: BTreeSet<RequestId>,
}

#[derive(Default)]
pub struct Queue {
    sequences: BTreeMap<RequestId, Box<Sequence>>,
    /// None is empty.
    lanes: BTreeMap<LaneId, Lane>,
    expiries: BTreeSet<(Duration, RequestId)>,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.sequences.len()
    }

    pub fn lanes(&self) -> impl Iterator<Item = (LaneId, &Lane)> {
        self.lanes.iter().map(|(&id, lane)| (id, lane))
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
        self.expiries
            .first()
            .filter(|(at, _)| *at < now)
            .map(|&(_, id)| id)
    }

    pub fn push(&mut self, sequence: Sequence) {
        let (id, lane) = (sequence.id, self.lanes.entry(sequence.lane()).or_default());
        lane.on_time
            .insert((sequence.latest_start, id), sequence.remaining());
        if !sequence.has_answered() {
            lane.unanswered.insert(id);
            self.expiries.insert((sequence.expires, id));
        }
        self.sequences.insert(id, Box::new(sequence));
    }

    pub fn remove(&mut self, id: RequestId) -> Option<Sequence> {
        let sequence = self.sequences.remove(&id)?;
        self.expiries.remove(&(sequence.expires, id));
        let lane = self.lanes.get_mut(&sequence.lane())?;
        lane.on_time.remove(&(sequence.latest_start, id));
        lane.late.remove(&id);
        lane.unanswered.remove(&id);
        if lane.on_time.is_empty() && lane.late.is_empty() {
            self.lanes.remove(&sequence.lane());
        }
        Some(*sequence)
    }

    /// Marks those that can no longer meet their TTFT. One that has a token is never late.
    pub fn relegate(&mut self, now: Duration) {
        for lane in self.lanes.values_mut() {
            let passed = (Duration::from_nanos(1), 0)..(now.max(Duration::from_nanos(1)), 0);
            let passed = lane.on_time.extract_if(passed, |_, _| true);
            lane.late.extend(passed.map(|((_, id), _)| id));
        }
    }
}
