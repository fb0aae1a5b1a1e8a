//! Whether a new request is let into the queue.

use std::time::Duration;

use brim_meter::{BatchLimits, StepTime};

use crate::forecast::{Answers, Forecast, Streams};
use crate::queue::LaneId;
use crate::request::{Class, RequestId};
use crate::roster::Roster;
use crate::sequence::Sequence;

/// The share of its TTFT target within which a request must be expected: forecasts err both ways,
/// and by more where steps are erratic.
const CAUTION: f64 = 0.8;

/// The request that gives up its place in a full queue to one for `lane`: the newest of the lane
/// that takes most of the queue for its weight. So no backlog can shut everyone else out.
pub fn displaced(roster: &Roster, lane: LaneId) -> Option<RequestId> {
    let greed = |(class, account): LaneId, len: usize| {
        (
            class == Class::Flex,
            (len as f64 / roster.shares.weight(account)).to_bits(),
        )
    };
    let lanes = || {
        roster
            .queue
            .lanes()
            .filter(|(_, lane)| !lane.unanswered.is_empty())
    };
    let own = lanes()
        .find(|&(id, _)| id == lane)
        .map_or(0, |(_, lane)| lane.unanswered.len());
    let is_own_better = |(class, account): LaneId| account == lane.1 && class < lane.0;
    let (id, greediest) = lanes()
        .filter(|&(id, _)| !is_own_better(id))
        .max_by_key(|&(id, lane)| greed(id, lane.unanswered.len()))?;
    let newest = greediest.unanswered.last().copied();
    newest.filter(|_| greed(id, greediest.unanswered.len()) > greed(lane, own + 1))
}

/// How long after its TTFT target a newcomer is expected, if it is. A target that it would miss even
/// `alone` is no reason to refuse it; then only its wait behind others counts.
pub fn overdue(
    roster: &Roster,
    newcomer: &Sequence,
    (model, limits, answers): (&StepTime, &BatchLimits, Answers),
    (alone, margin): (f64, f64),
    now: f64,
) -> Option<Duration> {
    let (rank, deadlines) = (roster.rank(newcomer), &newcomer.deadlines);
    let displaces = roster.shares.may_displace(newcomer.account);
    let (mut streams, mut prompts) = (Streams::NONE, Vec::new());
    for sequence in &roster.running {
        match (roster.rank(sequence), sequence.is_decoding()) {
            (other, _) if other.is_flex => {}
            (other, true) if other <= rank || !displaces => streams = streams.with(sequence),
            (other, false) if other <= rank => prompts.push(sequence.remaining()),
            _ => {}
        }
    }
    let forecast = Forecast::new(*model, limits, streams, newcomer, answers);
    let lanes = roster
        .queue
        .lanes()
        .filter(|&((class, account), _)| roster.shares.rank(account, class) <= rank);
    let until = (
        Duration::from_secs_f64(deadlines.first_token()),
        RequestId::MAX,
    );
    let mut late = 0;
    for (_, lane) in lanes {
        prompts.extend(lane.on_time.range(..until).map(|(_, work)| work));
        late += lane.late.len();
    }
    if rank.is_flex || streams.len() + prompts.len() + late == 0 {
        return None;
    }

    let ahead: f64 = prompts.iter().map(|&work| forecast.cost(work)).sum();
    let left = CAUTION * deadlines.ttft / margin.powi(2) - (now - deadlines.arrived);
    let over = match alone <= left {
        true => {
            forecast.wait(
                ahead + forecast.cost(newcomer.remaining()),
                prompts.len() + 1,
            ) - left
        }
        false => {
            forecast.wait(ahead + late as f64 * alone, prompts.len() + late + 1) - left.max(alone)
        }
    };
    Duration::try_from_secs_f64(over.min(86_400.0)).ok()
}
