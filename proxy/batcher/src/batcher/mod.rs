//! The batcher's calls. [`Batcher::plan`] and [`Batcher::apply`] take turns, with no call between them
//! but [`Batcher::plan_ahead`]. A step's chunks are in the order of the running sequences that have rows in it.

mod lookahead;
mod recovery;

use std::collections::VecDeque;
use std::time::Duration;

use brim_meter::{
    BatchLimits, Losses, Power, StepTime, StepTimeModel, Tab, Tokens, Totals, Typical, Work,
};
use brim_step::{Counter, Counters, DeviceKind, Handshake, Step, StepResult};

use crate::accuracy::Accuracy;
use crate::adaptive::{self, Situation};
use crate::admission;
use crate::charge::charge;
use crate::draft::{Budget, Draft, Limit};
use crate::forecast::Answers;
use crate::governor::Governor;
use crate::prompts::Prompts;
use crate::request::{Class, Ending, Event, Refusal, Request, RequestId, Tenant};
use crate::roster::Roster;
use crate::sequence::Sequence;
use crate::settings::{Overload, Policy, Settings};
use crate::speculation::Speculator;
use crate::steering::Mask;

pub struct Batcher {
    engine: Handshake,
    settings: Settings,
    limits: BatchLimits,
    roster: Roster,
    prompts: Prompts,
    governor: Governor,
    speculator: Speculator,
    model: StepTimeModel,
    accuracy: Accuracy,
    answers: Answers,
    planned_at: Duration,
    planned_limit: Limit,
    /// The next step, if it has been planned already.
    ahead: Option<Draft>,
    /// Pushed out of a full queue, and yet to be told.
    displaced: Vec<(RequestId, Tab)>,
    /// They take turns to have the engine alone.
    suspects: VecDeque<RequestId>,
    /// For TTFT and TPOT: whether a target was found impossible, and what is yet to be told of it.
    impossible: [(bool, Option<Impossible>); 2],
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub running: usize,
    /// Queued, preempted or paused.
    pub waiting: usize,
    pub held_blocks: usize,
    /// Since start-up.
    pub preemptions: u64,
    /// The slow loop's answer: past this many tokens, a step is no cheaper.
    pub enough_tokens: usize,
}

/// A target that a request would miss even with the device to itself.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[error(
    "the {target} target of {asked:.1?} is out of reach for a prompt of {prompt_tokens} tokens, which needs {alone:.1?} alone; such requests are served for throughput"
)]
pub struct Impossible {
    pub target: &'static str,
    pub asked: Duration,
    pub alone: Duration,
    pub prompt_tokens: usize,
}

impl Batcher {
    pub fn new(engine: Handshake, settings: Settings, model: StepTimeModel) -> Self {
        Self {
            limits: settings.limits(&engine),
            roster: Roster::new(engine.capacity.kv_blocks),
            prompts: Prompts::default(),
            governor: governor(&engine, &settings, model.current()),
            speculator: Speculator::default(),
            accuracy: Accuracy::default(),
            answers: Answers::default(),
            planned_at: Duration::ZERO,
            planned_limit: Limit::Demand,
            ahead: None,
            displaced: Vec::new(),
            suspects: VecDeque::new(),
            impossible: Default::default(),
            engine,
            settings,
            model,
        }
    }

    /// Requests that are already here keep their places and their targets.
    pub fn configure(&mut self, settings: Settings) {
        let old = std::mem::replace(&mut self.settings, settings);
        (self.limits, self.ahead) = (settings.limits(&self.engine), None);
        if (old.occupancy, old.max_step_tokens) != (settings.occupancy, settings.max_step_tokens) {
            self.governor = governor(&self.engine, &settings, self.model.current());
        }
        if old.targets != settings.targets {
            self.impossible = Default::default();
        }
    }

    /// The weight also applies to the tenant's requests that are already here.
    pub fn reweigh(&mut self, tenant: &Tenant) {
        self.roster.shares.account(tenant);
    }

    /// An accepted request ends exactly once: with [`Event::Ended`], or by [`Batcher::cancel`].
    pub fn submit(&mut self, request: Request, now: Duration) -> Result<(), Refusal> {
        request.check(&self.engine)?;
        let (targets, arrived, model) = (request.targets, request.arrived, *self.model.current());
        let (account, max_tokens) = (
            self.roster.shares.account(&request.tenant),
            request.max_tokens,
        );
        let mut sequence = Sequence::new(
            request,
            account,
            self.settings.targets,
            &self.engine,
            &self.roster.pool,
        );
        let prompt = Tokens {
            prompt: sequence.prompt_len,
            cached: sequence.furthest,
            output: 1,
        };
        let alone = [
            model.serial_seconds(prompt, &self.limits),
            model.predict(sequence.decode()),
        ];
        let latest_start = (sequence.deadlines.first_token() - alone[0]).max(1e-9);
        sequence.latest_start = Duration::from_secs_f64(latest_start);
        sequence.expires = arrived.saturating_add(self.settings.max_queue_time);
        sequence.deadlines.heed(alone[1]);

        if sequence.class != Class::Flex {
            let a_token = model.full_batch_seconds(sequence.decode(), 1, &self.limits);
            sequence.claim = Duration::from_secs_f64(
                alone[0] + self.answers.mean.min(max_tokens as f64) * a_token,
            )
            .max(Duration::from_nanos(1));
        }

        self.roster.shares.join(&sequence);
        self.roster.shares.advance(now.as_secs_f64());
        if let Err(refusal) = self.make_way(&sequence, alone[0], now) {
            self.roster.shares.leave(&sequence);
            return Err(refusal);
        }
        for (index, (target, asked)) in [("TTFT", targets.ttft), ("TPOT", targets.tpot)]
            .into_iter()
            .enumerate()
        {
            let (found, untold) = &mut self.impossible[index];
            let alone = Duration::from_secs_f64(alone[index]);
            if alone > asked && !std::mem::replace(found, true) {
                *untold = Some(Impossible {
                    target,
                    asked,
                    alone,
                    prompt_tokens: prompt.prompt,
                });
            }
        }
        self.roster.queue.push(sequence);
        self.make_way_ahead();
        Ok(())
    }

    fn make_way(&mut self, newcomer: &Sequence, alone: f64, now: Duration) -> Result<(), Refusal> {
        let limits = BatchLimits {
            sequences: self.seats(),
            ..self.limits
        };
        let known = (self.model.current(), &limits, self.answers);
        if self.settings.overload == Overload::Refuse
            && let Some(overdue) = admission::overdue(
                &self.roster,
                newcomer,
                known,
                (alone, self.accuracy.margin),
                now.as_secs_f64(),
            )
        {
            return Err(Refusal::Overloaded { overdue });
        }
        // Requests that the next step has seats for aren't queueing.
        let (max_queue, load) = (self.settings.max_queue, self.load());
        if load.waiting + load.running.min(self.seats()) >= max_queue.saturating_add(self.seats()) {
            let id = admission::displaced(&self.roster, newcomer.lane())
                .ok_or(Refusal::QueueFull { max_queue })?;
            let tab = self.cancel(id);
            self.displaced.extend(tab.map(|tab| (id, tab)));
        }
        Ok(())
    }

    /// Ends a request and gives its tab, unless it has ended already.
    pub fn cancel(&mut self, id: RequestId) -> Option<Tab> {
        let mut sequence = self.roster.take(id)?;
        sequence.evict(&mut self.roster.pool);
        self.roster.shares.leave(&sequence);
        Some(sequence.tab)
    }

    /// Ends the requests that have lost their places in the queue, or waited too long in it.
    pub fn shed(&mut self, now: Duration, mut emit: impl FnMut(RequestId, Event)) {
        for (id, tab) in self.displaced.drain(..) {
            emit(
                id,
                Event::Ended {
                    ending: Ending::Displaced,
                    tab,
                },
            );
        }
        while let Some(id) = self.roster.expired(now)
            && let Some(tab) = self.cancel(id)
        {
            emit(
                id,
                Event::Ended {
                    ending: Ending::Expired,
                    tab,
                },
            );
        }
    }

    /// Sets a request aside, so that it holds nobody up.
    pub fn pause(&mut self, id: RequestId) {
        let sequence = self.roster.take(id);
        self.roster.paused.extend(sequence);
    }

    /// Gives the mask for a request's next token.
    pub fn guide(&mut self, id: RequestId, mask: Mask) {
        self.resume(id);
        if let Some(steerer) = self
            .roster
            .get_mut(id)
            .and_then(|sequence| sequence.steerer.as_mut())
        {
            steerer.asked.mask = Some(mask);
        }
    }

    pub fn resume(&mut self, id: RequestId) {
        if self.roster.resume(id) {
            self.ahead = None;
        }
    }

    /// Whether [`Batcher::plan`] would give a step with anything in it.
    pub fn has_work(&self) -> bool {
        self.roster.running.len() + self.roster.queue.len() > 0
    }

    pub fn load(&self) -> Load {
        let Roster {
            running,
            queue,
            paused,
            pool,
            preemptions,
            ..
        } = &self.roster;
        Load {
            running: running.len(),
            waiting: queue.len() + paused.len(),
            held_blocks: pool.held(),
            preemptions: *preemptions,
            enough_tokens: self.governor.enough_rows(),
        }
    }

    pub fn step_time(&self) -> &StepTime {
        self.model.current()
    }

    pub fn max_queue_time(&self) -> Duration {
        self.settings.max_queue_time
    }

    pub fn typical(&self) -> Typical {
        *self.model.typical()
    }

    pub fn accuracy(&self) -> Accuracy {
        self.accuracy
    }

    /// Each tenant's device seconds in the step just applied.
    pub fn last_step_by_tenant(&self) -> impl Iterator<Item = (&str, f64)> {
        self.roster.shares.charged()
    }

    /// Gives each kind of impossible target once.
    pub fn take_impossible(&mut self) -> Option<Impossible> {
        self.impossible
            .iter_mut()
            .find_map(|(_, untold)| untold.take())
    }

    /// Turns the slow loop. Call it after each step, with or without readings.
    pub fn observe(&mut self, counters: &Counters, now: Duration) {
        let occupancy = counters[Counter::SmOccupancy as usize];
        self.governor
            .look(occupancy, self.model.current(), now.as_secs_f64());
    }

    pub fn plan(&mut self, now: Duration, step: &mut Step) -> Budget {
        self.planned_at = now;
        self.roster.shares.advance(now.as_secs_f64());
        let mut draft = self.take_ahead().unwrap_or_else(|| self.schedule(now));
        if self.settings.policy == Policy::Adaptive
            && self.settings.speculation
            && draft.budget().limit == Limit::Demand
            && self.roster.queue.len() == 0
        {
            let samples = self.engine.capacity.step_sequences;
            (self.speculator).add_drafts(&mut draft, &mut self.roster, samples);
        }
        step.clear();
        self.roster
            .running
            .iter()
            .filter(|s| s.planned > 0)
            .for_each(|sequence| sequence.write(step));
        self.planned_limit = draft.budget().limit;
        draft.budget()
    }

    /// Decides how many positions each sequence computes in a step that starts at `now`.
    fn schedule(&mut self, now: Duration) -> Draft {
        let is_adaptive = self.settings.policy == Policy::Adaptive;
        let mut draft = Draft::new(
            *self.model.current(),
            &self.limits,
            self.seats(),
            self.engine.capacity.step_sequences,
        );
        self.roster.make_room_to_grow(is_adaptive);
        if self.try_suspect(&mut draft, now) {
            draft.stop(Limit::MaxSequences);
        } else if is_adaptive {
            let situation = Situation {
                now,
                limits: &self.limits,
                targets: self.settings.targets,
                margin: self.accuracy.margin,
                enough_rows: self.governor.enough_rows(),
                answers: self.answers,
            };
            adaptive::fill(&mut draft, &mut self.roster, &mut self.prompts, &situation);
        } else {
            draft.fill_in_order(&mut self.roster, now);
        }
        draft
    }

    /// Takes in the result of the step just planned, and gives what the step adds to the books.
    pub fn apply(
        &mut self,
        step: &Step,
        result: &StepResult,
        power: Power,
        now: Duration,
        mut emit: impl FnMut(RequestId, Event),
    ) -> Totals {
        let work = Work::of_step(step, &self.engine.shape);
        let model = *self.model.current();
        let losses = Losses {
            model: &model,
            limits: &self.limits,
            most_rows: self.engine.capacity.step_tokens,
            shape: &self.engine.shape,
            peaks: self.engine.device.peaks().0,
        };
        let mut totals = charge(
            &mut self.roster,
            (work, self.planned_limit),
            result,
            power,
            &losses,
        );
        let in_all = now.saturating_sub(self.planned_at).as_secs_f64();
        self.accuracy
            .observe(model.predict(work), result.elapsed.as_secs_f64(), in_all);
        self.governor
            .step(work, work.flops(&self.engine.shape), result.elapsed);
        self.model.observe(work, result.elapsed);

        let Roster {
            running,
            pool,
            shares,
            ..
        } = &mut self.roster;
        let mut sampled = result.sampled.iter();
        running.retain_mut(|sequence| {
            let (before, start) = (sequence.known.len(), sequence.computed);
            let executed = sequence.with_drafts(sequence.drafts.len());
            sequence.was_in_last_step = sequence.planned > 0;
            let scored = sequence.scored_rows(sequence.planned);
            sequence.unscored.start += scored;
            sequence.tab.scored_tokens += scored;
            sequence.computed += std::mem::take(&mut sequence.planned);
            let (mut ending, mut is_right) = (None, true);
            for score in sampled.by_ref().take(scored) {
                match score {
                    Some(score) => emit(sequence.id, Event::Scored(*score)),
                    None => ending = Some(Ending::Failed),
                }
            }
            for (index, &sampled) in sampled
                .by_ref()
                .take(executed.samples as usize - scored)
                .enumerate()
            {
                if ending.is_some() || !is_right {
                    continue;
                }
                sequence.computed = sequence.known.len();
                let Some(sampled) = sampled else {
                    ending = Some(Ending::Failed);
                    continue;
                };
                is_right = sequence.drafts.get(index) == Some(&sampled.chosen.token);
                ending = sequence.append(sampled.chosen.token, &self.engine.end_tokens, now);
                sequence.quote = sequence.quote.and_then(|quote| {
                    self.speculator
                        .follow(quote, &sequence.known, sequence.prompt_len)
                });
                sequence.deadlines.heed(model.predict(sequence.decode()));
                emit(
                    sequence.id,
                    Event::Token {
                        sampled,
                        at: now,
                        is_end: ending == Some(Ending::EndToken),
                    },
                );
            }
            if !sequence.drafts.is_empty() {
                let rows = sequence.computed - start;
                let kept = Work {
                    samples: rows as u64,
                    ..sequence.positions(start, rows)
                };
                sequence.tab.rejected_flops += (executed - kept).flops(&self.engine.shape);
                sequence.drafts.clear();
            }
            sequence.furthest = sequence.furthest.max(sequence.computed);
            sequence.suspicion.reached(sequence.computed);
            totals.output_tokens += (sequence.known.len() - before) as f64;
            if (self.settings.prefix_cache
                || (sequence.shares_prompt && before == sequence.prompt_len))
                && ending != Some(Ending::Failed)
            {
                pool.seal(&mut sequence.table, &sequence.known[..sequence.computed]);
            }
            if let Some(ending) = ending {
                sequence.evict(pool);
                shares.leave(sequence);
                self.answers.observe(sequence.answered().max(1));
                emit(
                    sequence.id,
                    Event::Ended {
                        ending,
                        tab: sequence.tab,
                    },
                );
            }
            ending.is_none()
        });
        totals
    }

    fn seats(&self) -> usize {
        match self.settings.policy {
            Policy::Adaptive | Policy::Fixed => self.limits.sequences,
            Policy::Serial => 1,
        }
    }
}

fn governor(engine: &Handshake, settings: &Settings, model: &StepTime) -> Governor {
    let is_cpu = matches!(engine.device.kind, DeviceKind::Cpu { .. });
    let peak_flops = is_cpu.then_some(engine.device.peaks().0.flops_per_second);
    Governor::new(
        settings.occupancy,
        settings.limits(engine).step_tokens,
        peak_flops,
        model,
    )
}
