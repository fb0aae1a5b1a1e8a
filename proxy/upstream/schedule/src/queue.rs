//! The requests that wait for room in an upstream, and the order in which they get it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use brim_backend::Error;
use brim_batcher::{Class, FairShare, Tenant, TenantId};
use brim_meter::Targets;
use tokio::sync::oneshot;

use crate::lengths::PromptSize;

/// Later requests have higher ids.
pub type RequestId = u64;

#[derive(Clone, Debug)]
pub struct Job {
    pub id: RequestId,
    pub tenant: Tenant,
    pub class: Class,
    pub arrived: f64,
    pub targets: Targets,
    /// Of all its prompts.
    pub size: PromptSize,
    pub prompts: usize,
    pub choices: usize,
    pub max_tokens: Option<usize>,
    /// From [`prefix_hashes`](crate::prefix_hashes), and the bytes that they were made from.
    pub prefix: (Arc<[u64]>, usize),
    pub is_streamed: bool,
    pub has_tools: bool,
    /// Replicas that have failed it.
    pub tried: Vec<usize>,
}

pub struct Waiting {
    pub job: Job,
    pub backlog: (TenantId, Duration),
    /// After this it can't meet its TTFT target.
    pub latest_start: f64,
    pub is_late: bool,
    /// Gets the number of its replica, or why it has none.
    pub reply: oneshot::Sender<Result<usize, Error>>,
}

/// One tenant's requests of one class.
#[derive(Default)]
struct SubQueue {
    /// By their latest start.
    on_time: BTreeSet<(u64, RequestId)>,
    late: BTreeSet<RequestId>,
}

impl SubQueue {
    fn len(&self) -> usize {
        self.on_time.len() + self.late.len()
    }
}

#[derive(Default)]
pub struct Queue {
    all: BTreeMap<RequestId, Waiting>,
    sub_queues: BTreeMap<(Class, TenantId), SubQueue>,
}

/// Times that are not negative sort as their bits do.
fn in_order(time: f64) -> u64 {
    time.max(0.0).to_bits()
}

impl Queue {
    pub fn len(&self) -> usize {
        self.all.len()
    }

    /// Those with targets that can no longer meet them.
    pub fn late(&self) -> usize {
        let with_targets = (self.sub_queues.iter()).filter(|((class, _), _)| *class != Class::Flex);
        with_targets.map(|(_, queue)| queue.late.len()).sum()
    }

    pub fn oldest(&self) -> Option<&Waiting> {
        self.all.values().next()
    }

    pub fn push(&mut self, waiting: Waiting) {
        let id = waiting.job.id;
        let queue = self
            .sub_queues
            .entry((waiting.job.class, waiting.backlog.0))
            .or_default();
        match waiting.is_late {
            true => queue.late.insert(id),
            false => queue.on_time.insert((in_order(waiting.latest_start), id)),
        };
        self.all.insert(id, waiting);
    }

    pub fn remove(&mut self, id: RequestId) -> Option<Waiting> {
        let waiting = self.all.remove(&id)?;
        let key = (waiting.job.class, waiting.backlog.0);
        let queue = self.sub_queues.get_mut(&key)?;
        queue.on_time.remove(&(in_order(waiting.latest_start), id));
        queue.late.remove(&id);
        if queue.len() == 0 {
            self.sub_queues.remove(&key);
        }
        Some(waiting)
    }

    /// Gives the requests that have just become late.
    pub fn mark_late(&mut self, now: f64) -> Vec<RequestId> {
        let mut ids = Vec::new();
        for queue in self.sub_queues.values_mut() {
            while let Some(&(_, id)) = queue
                .on_time
                .first()
                .filter(|(start, _)| *start < in_order(now))
            {
                queue.on_time.pop_first();
                queue.late.insert(id);
                self.all
                    .entry(id)
                    .and_modify(|waiting| waiting.is_late = true);
                ids.push(id);
            }
        }
        ids
    }

    /// Flex goes last. Before it go tenants over their share, the least served first. Within a tier,
    /// requests that are on time go by class and deadline, and late ones by class, usage and arrival.
    pub fn first(&self, shares: &FairShare) -> Option<&Waiting> {
        let heads = self
            .sub_queues
            .iter()
            .filter_map(|(&(class, tenant), queue)| {
                let (rank, usage) = (
                    shares.rank(tenant, class),
                    in_order(shares.usage(tenant, class)),
                );
                let on_time = queue.on_time.first().map(|&(start, id)| (false, start, id));
                let (is_late, order, id) =
                    on_time.or(queue.late.first().map(|&id| (true, usage, id)))?;
                Some((
                    (
                        rank.is_flex,
                        rank.over_share.then_some(usage),
                        is_late,
                        class,
                        order,
                    ),
                    id,
                ))
            });
        self.all.get(&heads.min()?.1)
    }

    /// The oldest that is late and not flex. Tenants within their share come first.
    pub fn oldest_late(&self, shares: &FairShare) -> Option<&Waiting> {
        let heads = self
            .sub_queues
            .iter()
            .filter_map(|(&(class, tenant), queue)| {
                let rank = shares.rank(tenant, class);
                Some((
                    rank.over_share,
                    *queue.late.first().filter(|_| !rank.is_flex)?,
                ))
            });
        self.all.get(&heads.min()?.1)
    }

    /// The request to drop from a full queue: the newest of the sub-queue that is longest for its tenant's
    /// weight, and flex before all others. So no backlog shuts everyone else out.
    pub fn to_displace(&self, shares: &FairShare) -> Option<RequestId> {
        let newest = self
            .sub_queues
            .iter()
            .filter_map(|(&(class, tenant), queue)| {
                let load = in_order(queue.len() as f64 / shares.weight(tenant));
                let id = queue
                    .on_time
                    .last()
                    .map(|&(_, id)| id)
                    .max(queue.late.last().copied())?;
                Some((class == Class::Flex, load, id))
            });
        newest.max().map(|(.., id)| id)
    }
}
