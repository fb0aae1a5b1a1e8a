//! Admission control: whether a new request is let into the waiting queue.

use std::time::Duration;

use brim_meter::{BatchLimits, StepTime};

use crate::forecast::{DecodeSet, Forecast, OutputLength};
use crate::queues::Queues;
use crate::request::{Class, RequestId};
use crate::sequence::Sequence;
use crate::waiting::SubQueueId;

/// A first token must be forecast within this share of the TTFT target, since forecasts can be low.
const TTFT_SHARE: f64 = 0.8;

/// The request to drop from a full queue, so that one can join the sub-queue `own`. It is the newest
/// in the sub-queue that is longest for its tenant's weight, so no backlog shuts everyone else out.
pub fn displaced(queues: &Queues, own: SubQueueId) -> Option<RequestId> {
    let load = |(class, tenant): SubQueueId, len: usize| {
        let weighted = len as f64 / queues.fair_share.weight(tenant);
        (class == Class::Flex, weighted.to_bits())
    };
    let candidates = || {
        let all = queues.waiting.sub_queues();
        all.map(|(id, queue)| (id, &queue.without_output))
            .filter(|(_, ids)| !ids.is_empty())
    };
    let own_len = (candidates().find(|&(id, _)| id == own)).map_or(0, |(_, ids)| ids.len());
    let is_own_better = |(class, tenant): SubQueueId| tenant == own.1 && class < own.0;
    let (id, longest) = candidates()
        .filter(|&(id, _)| !is_own_better(id))
        .max_by_key(|&(id, ids)| load(id, ids.len()))?;
    let newest = longest.last().copied();
    newest.filter(|_| load(id, longest.len()) > load(own, own_len + 1))
}

/// By how much a new request is forecast to miss its TTFT target, if at all. If it would miss even
/// with the device to itself, in `alone` seconds, only its wait behind others counts.
pub fn overdue(
    queues: &Queues,
    newcomer: &Sequence,
    (model, limits, output_length): (&StepTime, &BatchLimits, OutputLength),
    (alone, margin): (f64, f64),
    now: f64,
) -> Option<Duration> {
    let (rank, deadlines) = (queues.rank(newcomer), &newcomer.deadlines);
    let may_preempt = queues.fair_share.may_preempt(newcomer.tenant);
    let (mut decodes, mut prefills) = (DecodeSet::NONE, Vec::new());
    for sequence in &queues.running {
        match (queues.rank(sequence), sequence.is_decoding()) {
            (other, _) if other.is_flex => {}
            (other, true) if other <= rank || !may_preempt => decodes = decodes.with(sequence),
            (other, false) if other <= rank => prefills.push(sequence.remaining()),
            _ => {}
        }
    }
    let forecast = Forecast::new(*model, limits, decodes, newcomer, output_length);
    let sub_queues = queues
        .waiting
        .sub_queues()
        .filter(|&((class, tenant), _)| queues.fair_share.rank(tenant, class) <= rank);
    let until = (
        Duration::from_secs_f64(deadlines.first_token()),
        RequestId::MAX,
    );
    let mut late = 0;
    for (_, sub_queue) in sub_queues {
        prefills.extend(sub_queue.on_time.range(..until).map(|(_, work)| work));
        late += sub_queue.late.len();
    }
    if rank.is_flex || decodes.len() + prefills.len() + late == 0 {
        return None;
    }

    let ahead: f64 = prefills.iter().map(|&work| forecast.cost(work)).sum();
    let left = TTFT_SHARE * deadlines.ttft / margin.powi(2) - (now - deadlines.arrived);
    let (cost, count, allowed) = match alone <= left {
        true => (forecast.cost(newcomer.remaining()), 1, left),
        false => (late as f64 * alone, late + 1, left.max(alone)),
    };
    let over = forecast.wait(ahead + cost, prefills.len() + count) - allowed;
    Duration::try_from_secs_f64(over.min(86_400.0)).ok()
}
