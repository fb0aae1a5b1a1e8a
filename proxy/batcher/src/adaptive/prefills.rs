//! Orders the prefills for one step, and decides which can still meet their TTFT target.

use brim_meter::{BatchLimits, StepTime, Work};

use super::StepContext;
use crate::fair_share::Rank;
use crate::forecast::{DecodeSet, Forecast};
use crate::queues::Queues;
use crate::request::RequestId;
use crate::sequence::Sequence;

/// A step considers this many waiting prefills that are on time, and as many that are late.
const WINDOW: usize = 48;
/// Forecast waits are multiplied by this, since time spent on a prefill that then misses is lost.
const SAFETY_FACTOR: f64 = 1.15;
/// A prefill is urgent when its forecast wait is this share of the time to its deadline.
const URGENT_AT: f64 = 0.3;
/// At this share, decodes of a lower rank are left out of the step to make room for it.
const PREEMPT_AT: f64 = 0.5;
/// They are also left out once it has waited this share of its TTFT target.
const PREEMPT_AFTER: f64 = 0.25;
/// So that it doesn't starve, the oldest late prefill earns up to this many rows of credit for each
/// row that other prefills get.
const MAX_CREDIT: f64 = 0.25;
/// It earns at that full rate once it is this many TTFT targets late.
const FULL_AGE: f64 = 10.0;

/// A sequence that needs more than one row for its next token.
#[derive(Clone, Copy)]
pub struct Prefill {
    pub id: RequestId,
    pub rank: Rank,
    /// When its first token is due. Minus infinity if it is recomputing after a preemption.
    pub deadline: f64,
    pub is_late: bool,
    /// Whether its tenant is well within its share.
    may_preempt: bool,
    /// Whether it holds blocks.
    has_started: bool,
    /// Its tenant's use of the device.
    usage: f64,
    work: Work,
    /// TTFT targets by which it is past its deadline.
    age: f64,
}

/// How close the on-time prefills are to their deadlines.
#[derive(Default)]
pub struct Urgency {
    pub is_urgent: bool,
    /// Sequences ranked below this give way to its prefills.
    pub preemptor: Option<Rank>,
}

#[derive(Default)]
pub struct PrefillQueue {
    list: Vec<Prefill>,
    oldest_late: Option<Prefill>,
    /// Rows that the oldest late prefill may take ahead of the others.
    credit: f64,
}

impl PrefillQueue {
    pub fn order(&mut self, queues: &Queues, model: StepTime, context: &StepContext) -> Urgency {
        self.collect_candidates(queues, context.now.as_secs_f64());
        let mut urgency = self.find_late(queues, model, context).unwrap_or_default();

        // Even a late prefill must not wait behind a tenant that is over its share.
        if let Some(first) = self.list.first_mut()
            && first.is_late
            && first.may_preempt
            && !first.rank.is_flex
            && queues.running.iter().any(|s| queues.rank(s).over_share)
        {
            first.is_late = false;
            urgency = Urgency {
                is_urgent: true,
                preemptor: Some(first.rank),
            };
        }

        // With credit, the oldest late prefill goes first. If its tenant is over its share, it
        // still stays behind the tenants that are within theirs.
        let late = (self.list.iter().enumerate()).filter(|(_, p)| p.is_late && !p.rank.is_flex);
        let oldest = late.min_by(|(_, a), (_, b)| {
            (a.rank.over_share.cmp(&b.rank.over_share)).then(b.age.total_cmp(&a.age))
        });
        self.oldest_late = oldest.map(|(_, &prefill)| prefill);
        if let Some((index, &Prefill { rank, .. })) = oldest.filter(|_| self.credit >= 1.0) {
            let front = self
                .list
                .partition_point(|p| !p.rank.is_flex && !p.rank.over_share && rank.over_share);
            self.list[front..=index].rotate_right(1);
        }
        urgency
    }

    /// Splits the order into: on time and within the tenant's share, on time and over it, late, flex.
    /// A late prefill that is ahead of an on-time one counts as on time.
    pub fn tiers(&self) -> [&[Prefill]; 4] {
        let list = &self.list;
        let (interactive, flex) = list.split_at(list.partition_point(|p| !p.rank.is_flex));
        let last_on_time = interactive.iter().rposition(|p| !p.is_late);
        let (first, late) = interactive.split_at(last_on_time.map_or(0, |last| last + 1));
        let (within, over) = first.split_at(first.partition_point(|p| !p.rank.over_share));
        [within, over, late, flex]
    }

    /// Updates the oldest late prefill's credit, once the batch is complete.
    pub fn update_credit(&mut self, queues: &Queues) {
        let Some(oldest) = self.oldest_late else {
            self.credit = 0.0;
            return;
        };
        let credit_per_row = MAX_CREDIT * (oldest.age / FULL_AGE).clamp(0.0, 1.0);
        for sequence in queues.running.iter().filter(|s| !s.is_decoding()) {
            let is_oldest = sequence.id == oldest.id;
            let rate = if is_oldest { -1.0 } else { credit_per_row };
            self.credit += sequence.scheduled.rows as f64 * rate;
        }
        // It also spends credit on rows that it would have got anyway, so the debt needs a bound.
        let rows = oldest.work.rows as f64;
        self.credit = self.credit.clamp(-rows, rows);
    }

    fn collect_candidates(&mut self, queues: &Queues, now: f64) {
        let describe = |sequence: &Sequence, is_late: bool| {
            let (rank, deadlines) = (queues.rank(sequence), &sequence.deadlines);
            Prefill {
                id: sequence.id,
                rank,
                deadline: if sequence.has_output() {
                    f64::NEG_INFINITY
                } else {
                    deadlines.first_token()
                },
                is_late: is_late || rank.is_flex,
                may_preempt: queues.fair_share.may_preempt(sequence.tenant),
                has_started: sequence.holds_blocks(),
                usage: queues.fair_share.usage(sequence.tenant, sequence.class),
                work: sequence.remaining(),
                age: deadlines.age(now),
            }
        };
        self.list.clear();
        let started = queues.running.iter().filter(|s| !s.is_decoding());
        self.list.extend(started.map(|s| describe(s, false)));

        let shares = &queues.fair_share;
        let mut sub_queues: Vec<_> = queues.waiting.sub_queues().collect();
        sub_queues.sort_by_key(|&((class, tenant), _)| {
            let usage = shares.usage(tenant, class);
            (shares.rank(tenant, class), usage.to_bits())
        });
        let in_order = || sub_queues.iter().map(|&(_, queue)| queue);
        let on_time = in_order().flat_map(|q| q.on_time.keys().map(|&(_, id)| (id, false)));
        let late = in_order().flat_map(|q| q.late.iter().map(|&id| (id, true)));
        for (id, is_late) in on_time.take(WINDOW).chain(late.take(WINDOW)) {
            let sequence = queues.waiting.get(id);
            self.list.extend(sequence.map(|s| describe(s, is_late)));
        }
        self.sort();
    }

    /// Flex goes last. Before it go tenants over their share, the least served first. Within a tier,
    /// on-time prefills go by rank and deadline. Late ones follow by rank, their tenant's usage,
    /// whether they hold blocks, and arrival.
    fn sort(&mut self) {
        self.list.sort_unstable_by(|a, b| {
            let tier = |p: &Prefill| (p.rank.is_flex, p.rank.over_share);
            let usage = |p: &Prefill, counts: bool| if counts { p.usage } else { 0.0 };
            let due = |p: &Prefill| match p.is_late {
                true => p.deadline.min(-f64::from(p.has_started)),
                false => p.deadline,
            };
            (tier(a).cmp(&tier(b)))
                .then_with(|| usage(a, a.rank.over_share).total_cmp(&usage(b, b.rank.over_share)))
                .then_with(|| (a.is_late, a.rank).cmp(&(b.is_late, b.rank)))
                .then_with(|| usage(a, a.is_late).total_cmp(&usage(b, b.is_late)))
                .then_with(|| due(a).total_cmp(&due(b)).then(a.id.cmp(&b.id)))
        });
    }

    /// Marks the prefills that will miss, and says how urgent the rest are. `None` if all were late.
    fn find_late(
        &mut self,
        queues: &Queues,
        model: StepTime,
        context: &StepContext,
    ) -> Option<Urgency> {
        let (now, max_rows) = (context.now.as_secs_f64(), context.limits.step_tokens);
        let head = queues.get(self.list.iter().find(|prefill| !prefill.is_late)?.id)?;
        let head_rank = queues.rank(head);
        let may_preempt = queues.fair_share.may_preempt(head.tenant);
        let forecast = |counts: &dyn Fn(Rank) -> bool, step_tokens| {
            let decodes = (queues.running.iter())
                .filter(|s| s.is_decoding() && counts(queues.rank(s)))
                .fold(DecodeSet::NONE, DecodeSet::with);
            let limits = BatchLimits {
                step_tokens,
                ..*context.limits
            };
            Forecast::new(model, &limits, decodes, head, context.output_length)
        };
        let keeps_running = |rank: Rank| !rank.is_flex && (rank <= head_rank || !may_preempt);
        self.minimise_late(&forecast(&keeps_running, max_rows), now);
        self.sort();

        let unhurried = forecast(&|rank| !rank.is_flex, max_rows.min(context.saturation_rows));
        let (mut urgency, mut cost) = (Urgency::default(), 0.0);
        for (index, prefill) in self.list.iter().filter(|p| !p.is_late).enumerate() {
            cost += unhurried.cost(prefill.work);
            let need = unhurried.wait(cost, index + 1) / (prefill.deadline - now).max(1e-9);
            urgency.is_urgent |= need > URGENT_AT;
            if (need > PREEMPT_AT || 1.0 + prefill.age > PREEMPT_AFTER)
                && may_preempt
                && prefill.rank == head_rank
            {
                (urgency.preemptor, urgency.is_urgent) = (Some(head_rank), true);
            }
        }
        Some(urgency)
    }

    /// The Moore-Hodgson algorithm: whenever a prefill would miss, the largest so far is marked late.
    fn minimise_late(&mut self, forecast: &Forecast, now: f64) {
        let (mut cost, mut kept) = (0.0, 0);
        for index in 0..self.list.len() {
            let prefill = self.list[index];
            if prefill.is_late {
                continue;
            }
            (cost, kept) = (cost + forecast.cost(prefill.work), kept + 1);
            let misses =
                |cost, count| SAFETY_FACTOR * forecast.wait(cost, count) > prefill.deadline - now;
            if prefill.deadline.is_finite() && misses(cost, kept) {
                let peers = self.list[..index].iter().enumerate().filter(|(_, p)| {
                    !p.is_late && p.rank == prefill.rank && p.deadline.is_finite()
                });
                let helps = |other: &Prefill| {
                    other.work.rows > prefill.work.rows
                        && !misses(cost - forecast.cost(other.work), kept - 1)
                };
                let dropped = peers
                    .max_by_key(|(_, p)| p.work.rows)
                    .filter(|(_, p)| helps(p))
                    .map_or(index, |(at, _)| at);
                self.list[dropped].is_late = true;
                (cost, kept) = (cost - forecast.cost(self.list[dropped].work), kept - 1);
            }
        }
    }
}
