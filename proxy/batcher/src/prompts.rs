//! Puts the prompts in order for one step, and decides which of them can still be on time.

use brim_meter::{BatchLimits, StepTime, Work};

use crate::adaptive::Situation;
use crate::forecast::{Forecast, Streams};
use crate::request::RequestId;
use crate::roster::Roster;
use crate::sequence::Sequence;
use crate::shares::Rank;

/// Waiting prompts that a step considers, of those on time and again of the others.
const WINDOW: usize = 48;
/// Forecasts are stretched by this: time spent on a prompt that then misses is lost to the others.
const PRUDENCE: f64 = 1.15;
/// A prompt is pressed when its forecast wait is this share of the time that it has left.
const PRESSED: f64 = 0.3;
/// At this share, streams of a later rank stop for it.
const IN_DANGER: f64 = 0.5;
/// They also stop once it has waited this share of its TTFT target, whatever the forecast.
const PATIENCE: f64 = 0.25;
/// The most rows that the oldest late prompt is owed for each row of those that pass it.
const MOST_OWED: f64 = 0.25;
/// In TTFT targets, how late it is by then.
const FULL_AGE: f64 = 10.0;

/// A sequence that needs more than one row for its next token.
#[derive(Clone, Copy)]
pub struct Prompt {
    pub id: RequestId,
    pub rank: Rank,
    /// For its first token. Minus infinity if it has one, and is recomputing.
    pub deadline: f64,
    pub is_late: bool,
    /// Whether its tenant is well within its share.
    may_displace: bool,
    /// Whether it holds blocks.
    has_started: bool,
    /// Its tenant's use of the device.
    usage: f64,
    work: Work,
    /// TTFT targets by which it is past its deadline.
    age: f64,
}

/// How the prompts that are on time stand.
#[derive(Default)]
pub struct Outlook {
    pub pressed: bool,
    /// Streams after this rank give way.
    pub displacer: Option<Rank>,
}

#[derive(Default)]
pub struct Prompts {
    list: Vec<Prompt>,
    oldest_late: Option<Prompt>,
    /// Rows that the oldest late prompt may take ahead of its turn.
    owed: f64,
}

impl Prompts {
    pub fn line_up(&mut self, roster: &Roster, model: StepTime, situation: &Situation) -> Outlook {
        self.gather(roster, situation.now.as_secs_f64());
        let mut outlook = self.triage(roster, model, situation).unwrap_or_default();

        // Being late must not leave a tenant waiting for the seats of one that is over its share.
        if let Some(first) = self
            .list
            .first_mut()
            .filter(|p| p.is_late && p.may_displace && !p.rank.is_flex)
            && roster.running.iter().any(|s| roster.rank(s).over_share)
        {
            first.is_late = false;
            outlook = Outlook {
                pressed: true,
                displacer: Some(first.rank),
            };
        }

        // It goes first once it is owed rows, but never before another tenant's share.
        let late = self
            .list
            .iter()
            .enumerate()
            .filter(|(_, p)| p.is_late && !p.rank.is_flex);
        let oldest = late.min_by(|(_, a), (_, b)| {
            a.rank
                .over_share
                .cmp(&b.rank.over_share)
                .then(b.age.total_cmp(&a.age))
        });
        self.oldest_late = oldest.map(|(_, &prompt)| prompt);
        if let Some((index, &Prompt { rank, .. })) = oldest.filter(|_| self.owed >= 1.0) {
            let front = self
                .list
                .partition_point(|p| !p.rank.is_flex && !p.rank.over_share && rank.over_share);
            self.list[front..=index].rotate_right(1);
        }
        outlook
    }

    /// Up to the last that is on time, those within their tenants' shares and those over; then the
    /// late ones, and flex.
    pub fn in_turn(&self) -> [&[Prompt]; 4] {
        let (interactive, flex) = self
            .list
            .split_at(self.list.partition_point(|p| !p.rank.is_flex));
        let (first, late) = interactive.split_at(
            interactive
                .iter()
                .rposition(|p| !p.is_late)
                .map_or(0, |last| last + 1),
        );
        let (within, over) = first.split_at(first.partition_point(|p| !p.rank.over_share));
        [within, over, late, flex]
    }

    /// Settles what the oldest late prompt is owed, once the step is full.
    pub fn age(&mut self, roster: &Roster) {
        let Some(oldest) = self.oldest_late else {
            self.owed = 0.0;
            return;
        };
        let owed_a_row = MOST_OWED * (oldest.age / FULL_AGE).clamp(0.0, 1.0);
        for sequence in roster.running.iter().filter(|s| !s.is_decoding()) {
            self.owed += sequence.planned as f64
                * if sequence.id == oldest.id {
                    -1.0
                } else {
                    owed_a_row
                };
        }
        // Rows that it got in its own turn must not become a debt without end.
        self.owed = self
            .owed
            .clamp(-(oldest.work.rows as f64), oldest.work.rows as f64);
    }

    fn gather(&mut self, roster: &Roster, now: f64) {
        let describe = |sequence: &Sequence, is_late: bool| {
            let (rank, deadlines) = (roster.rank(sequence), &sequence.deadlines);
            Prompt {
                id: sequence.id,
                rank,
                deadline: if sequence.has_answered() {
                    f64::NEG_INFINITY
                } else {
                    deadlines.first_token()
                },
                is_late: is_late || rank.is_flex,
                may_displace: roster.shares.may_displace(sequence.account),
                has_started: !sequence.table.blocks().is_empty(),
                usage: roster.shares.usage(sequence.account, sequence.class),
                work: sequence.remaining(),
                age: deadlines.age(now),
            }
        };
        self.list.clear();
        let started = roster
            .running
            .iter()
            .filter(|sequence| !sequence.is_decoding());
        self.list
            .extend(started.map(|sequence| describe(sequence, false)));

        let mut lanes: Vec<_> = roster.queue.lanes().collect();
        lanes.sort_by_key(|&((class, account), _)| {
            (
                roster.shares.rank(account, class),
                roster.shares.usage(account, class).to_bits(),
            )
        });
        let on_time = lanes
            .iter()
            .flat_map(|(_, lane)| lane.on_time.keys().map(|&(_, id)| (id, false)));
        let late = lanes
            .iter()
            .flat_map(|(_, lane)| lane.late.iter().map(|&id| (id, true)));
        let waiting = on_time.take(WINDOW).chain(late.take(WINDOW));
        self.list.extend(
            waiting.filter_map(|(id, is_late)| Some(describe(roster.queue.get(id)?, is_late))),
        );
        self.sort();
    }

    /// Tenants over their shares go last, the least served first. Otherwise, on time by deadline;
    /// then late, by tenant and then arrival, but those that hold blocks first.
    fn sort(&mut self) {
        self.list.sort_unstable_by(|a, b| {
            let tier = |p: &Prompt| (p.rank.is_flex, p.rank.over_share);
            let usage = |p: &Prompt, counts: bool| if counts { p.usage } else { 0.0 };
            let turn = |p: &Prompt| {
                if p.is_late {
                    p.deadline.min(-f64::from(p.has_started))
                } else {
                    p.deadline
                }
            };
            (tier(a).cmp(&tier(b)))
                .then_with(|| usage(a, a.rank.over_share).total_cmp(&usage(b, b.rank.over_share)))
                .then_with(|| (a.is_late, a.rank).cmp(&(b.is_late, b.rank)))
                .then_with(|| usage(a, a.is_late).total_cmp(&usage(b, b.is_late)))
                .then_with(|| turn(a).total_cmp(&turn(b)).then(a.id.cmp(&b.id)))
        });
    }

    /// Gives nothing if no prompt is on time.
    fn triage(
        &mut self,
        roster: &Roster,
        model: StepTime,
        situation: &Situation,
    ) -> Option<Outlook> {
        let (now, most_rows) = (situation.now.as_secs_f64(), situation.limits.step_tokens);
        let head = roster.get(self.list.iter().find(|prompt| !prompt.is_late)?.id)?;
        let (head_rank, may_displace) =
            (roster.rank(head), roster.shares.may_displace(head.account));
        let forecast = |counts: &dyn Fn(Rank) -> bool, step_tokens| {
            let streams = roster
                .running
                .iter()
                .filter(|s| s.is_decoding() && counts(roster.rank(s)));
            let limits = BatchLimits {
                step_tokens,
                ..*situation.limits
            };
            Forecast::new(
                model,
                &limits,
                streams.fold(Streams::NONE, Streams::with),
                head,
                situation.answers,
            )
        };
        self.give_up_on_fewest(
            &forecast(
                &|rank| !rank.is_flex && (rank <= head_rank || !may_displace),
                most_rows,
            ),
            now,
        );
        self.sort();

        let gently = forecast(&|rank| !rank.is_flex, most_rows.min(situation.enough_rows));
        let (mut outlook, mut cost) = (Outlook::default(), 0.0);
        for (index, prompt) in self
            .list
            .iter()
            .filter(|prompt| !prompt.is_late)
            .enumerate()
        {
            cost += gently.cost(prompt.work);
            let need = gently.wait(cost, index + 1) / (prompt.deadline - now).max(1e-9);
            outlook.pressed |= need > PRESSED;
            if (need > IN_DANGER || 1.0 + prompt.age > PATIENCE)
                && may_displace
                && prompt.rank == head_rank
            {
                (outlook.displacer, outlook.pressed) = (Some(head_rank), true);
            }
        }
        Some(outlook)
    }

    /// Moore and Hodgson's rule: whenever a prompt would miss, the largest so far gives way.
    fn give_up_on_fewest(&mut self, forecast: &Forecast, now: f64) {
        let (mut cost, mut kept) = (0.0, 0);
        for index in 0..self.list.len() {
            let prompt = self.list[index];
            if prompt.is_late {
                continue;
            }
            (cost, kept) = (cost + forecast.cost(prompt.work), kept + 1);
            let misses =
                |cost, count| PRUDENCE * forecast.wait(cost, count) > prompt.deadline - now;
            if prompt.deadline.is_finite() && misses(cost, kept) {
                let peers = self.list[..index]
                    .iter()
                    .enumerate()
                    .filter(|(_, p)| !p.is_late && p.rank == prompt.rank && p.deadline.is_finite());
                let helps = |other: &Prompt| {
                    other.work.rows > prompt.work.rows
                        && !misses(cost - forecast.cost(other.work), kept - 1)
                };
                let loser = peers
                    .max_by_key(|(_, p)| p.work.rows)
                    .filter(|(_, p)| helps(p))
                    .map_or(index, |(at, _)| at);
                self.list[loser].is_late = true;
                (cost, kept) = (cost - forecast.cost(self.list[loser].work), kept - 1);
            }
        }
    }
}
