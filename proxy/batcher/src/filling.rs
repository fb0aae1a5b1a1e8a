//! The moves that the fast loop makes on a step. Each adds work, or tightens the time that is left.

use brim_meter::Work;

use crate::adaptive::Situation;
use crate::deadline::aimed;
use crate::draft::{Draft, Limit};
use crate::forecast::Streams;
use crate::prompts::Prompt;
use crate::request::RequestId;
use crate::roster::Roster;
use crate::shares::Rank;

/// Streams that are behind still leave this much of a step to others: rows are cheap at the margin.
const LEAST_STEP: f64 = 1.05;
/// A step takes at most this share of the TTFT target, since a newcomer has to wait for its end.
const LONGEST_STEP: f64 = 0.15;

#[derive(Clone, Copy)]
struct Decode {
    id: RequestId,
    index: usize,
    rank: Rank,
    deadline: f64,
    tpot: f64,
    is_starved: bool,
}

pub struct Filling<'a> {
    pub draft: &'a mut Draft,
    /// A prompt was left waiting, so none behind it may start.
    pub is_blocked: bool,
    roster: &'a mut Roster,
    situation: &'a Situation<'a>,
    now: f64,
    /// By rank, then deadline.
    decodes: Vec<Decode>,
}

impl<'a> Filling<'a> {
    pub fn new(draft: &'a mut Draft, roster: &'a mut Roster, situation: &'a Situation) -> Self {
        let seconds = |rows: usize| {
            draft.model.predict(Work {
                rows: rows as u64,
                ..Work::NONE
            })
        };
        let (ttft, tpot) = (aimed(situation.targets.ttft), aimed(situation.targets.tpot));
        // Targets that are out of reach must not shrink the batch.
        let at_least = if tpot > seconds(1) {
            tpot.max(2.0 * seconds(1))
        } else {
            seconds(situation.enough_rows)
        };
        draft.bound_seconds((LONGEST_STEP * ttft).max(at_least), Limit::Ttft);

        let now = situation.now.as_secs_f64();
        let decoding = roster
            .running
            .iter()
            .enumerate()
            .filter(|(_, s)| s.is_decoding());
        let mut decodes: Vec<_> = decoding
            .map(|(index, sequence)| Decode {
                id: sequence.id,
                index,
                rank: roster.rank(sequence),
                deadline: sequence.deadlines.next_token(now),
                tpot: sequence.deadlines.tpot,
                is_starved: sequence.deadlines.is_starved(now),
            })
            .collect();
        // Flex has no deadlines, and finishes its oldest first.
        let turn = |decode: &Decode| {
            if decode.rank.is_flex {
                0.0
            } else {
                decode.deadline
            }
        };
        decodes.sort_by(|a, b| {
            a.rank
                .cmp(&b.rank)
                .then_with(|| turn(a).total_cmp(&turn(b)))
        });
        Self {
            draft,
            is_blocked: false,
            roster,
            situation,
            now,
            decodes,
        }
    }

    /// Adds the decodes that can't wait for the next step. The first rank's always go in.
    pub fn due_decodes(&mut self, displacer: Option<Rank>) {
        let stays = |d: &&Decode| {
            !d.rank.is_flex && (displacer.is_none_or(|rank| d.rank <= rank) || d.is_starved)
        };
        let staying: Vec<Decode> = self.decodes.iter().filter(stays).copied().collect();
        let least =
            |value: fn(&Decode) -> f64| staying.iter().map(value).fold(f64::INFINITY, f64::min);
        let next_step_ends =
            least(|d| d.deadline).max(self.now + least(|d| d.tpot)) + least(|d| d.tpot);
        for (turn, rank) in staying.chunk_by(|a, b| a.rank == b.rank).enumerate() {
            for decode in rank
                .iter()
                .filter(|decode| decode.deadline <= next_step_ends || decode.is_starved)
            {
                let sequence = &mut self.roster.running[decode.index];
                match turn == 0 || decode.is_starved {
                    true => self.draft.force(sequence),
                    false => drop(self.draft.offer(sequence)),
                }
            }
            let left = (rank[0].deadline - self.now) / self.situation.margin;
            self.draft
                .bound_seconds(left.max(LEAST_STEP * self.draft.predicted()), Limit::Tpot);
        }
    }

    pub fn other_decodes(&mut self, wanted: impl Fn(Rank) -> bool) {
        for decode in self.decodes.iter().filter(|decode| wanted(decode.rank)) {
            // A preemption may have moved it, or taken it away.
            let is_there = self
                .roster
                .running
                .get(decode.index)
                .is_some_and(|s| s.id == decode.id);
            let index = if is_there {
                Some(decode.index)
            } else {
                self.roster.position(decode.id)
            };
            if let Some(sequence) = index
                .map(|index| &mut self.roster.running[index])
                .filter(|s| s.planned == 0)
            {
                self.draft.offer(sequence);
            }
        }
    }

    pub fn has_flex_streams(&self) -> bool {
        self.decodes
            .last()
            .is_some_and(|decode| decode.rank.is_flex)
    }

    /// What follows may not spend the slack that these streams have earned.
    pub fn keep_pace_for(&mut self, streams: impl Fn(Rank) -> bool, share: f64) {
        let streams = self
            .decodes
            .iter()
            .filter(|decode| !decode.rank.is_flex && streams(decode.rank));
        let tightest = streams
            .map(|decode| decode.tpot)
            .fold(f64::INFINITY, f64::min);
        self.draft.bound_seconds(
            (share * tightest).max(LEAST_STEP * self.draft.predicted()),
            Limit::Tpot,
        );
    }

    pub fn prompts(&mut self, prompts: &[Prompt], displacer: Option<Rank>) {
        for prompts in prompts.chunk_by(|a, b| a.rank == b.rank) {
            if !self.has_room() {
                return;
            }
            let own = prompts[0].rank;
            let yields = |rank: Rank| rank > own && (rank.is_flex || displacer == Some(own));
            let streams = self
                .roster
                .running
                .iter()
                .filter(|s| s.is_decoding() || s.planned > 0);
            let mut streams = streams
                .filter(|s| !yields(self.roster.rank(s)))
                .fold(Streams::NONE, Streams::with);
            for prompt in prompts {
                if !self.has_room() {
                    return;
                }
                let Some(index) = self.seat(prompt, streams, yields) else {
                    continue;
                };
                let sequence = &mut self.roster.running[index];
                streams = streams.with(sequence);
                if !self.draft.offer(sequence) {
                    self.is_blocked = true;
                    return;
                }
                // More work must not make it miss a deadline that it has just met.
                let left = (prompt.deadline - self.now) / self.situation.margin;
                if left > 0.0 && !own.is_flex {
                    self.draft
                        .bound_seconds(left.max(self.draft.predicted()), Limit::Ttft);
                }
            }
        }
    }

    fn has_room(&mut self) -> bool {
        let has_room = self.draft.has_room();
        self.is_blocked |= !has_room;
        has_room
    }

    /// Its place in `running`, if it may go on. One that has blocks is never held up by one that
    /// waits for them.
    fn seat(
        &mut self,
        prompt: &Prompt,
        streams: Streams,
        yields: impl Fn(Rank) -> bool,
    ) -> Option<usize> {
        let waiting = self.roster.queue.get(prompt.id);
        if waiting.is_some() && self.is_blocked {
            return None;
        }
        let started = waiting
            .is_none()
            .then(|| self.roster.position(prompt.id))
            .flatten();
        let sequence = waiting.or(started.map(|index| &self.roster.running[index]))?;
        let limit = if streams.len() >= self.situation.limits.sequences {
            Limit::MaxSequences
        } else if !prompt.rank.is_flex && !streams.with(sequence).can_keep_pace(&self.draft.model) {
            if sequence.deadlines.is_tighter_than_usual()
                && sequence.deadlines.tpot < streams.tightest
            {
                // Its own target is the obstacle, so it holds nobody up, and gives that up once late.
                if let Some(late) = self.roster.get_mut(prompt.id).filter(|_| prompt.is_late) {
                    late.deadlines.relax();
                }
                self.draft.stop(Limit::Tpot);
                return None;
            }
            Limit::Tpot
        } else if started.is_some() {
            return started;
        } else if self
            .roster
            .admit(prompt.id, self.situation.now, yields, |chunk| {
                self.draft.withdraw(chunk)
            })
        {
            return Some(self.roster.running.len() - 1);
        } else {
            Limit::Kv
        };
        self.draft.stop(limit);
        self.is_blocked = true;
        None
    }
}
