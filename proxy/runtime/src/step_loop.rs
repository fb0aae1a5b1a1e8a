//! The step loop, on its own thread: plan a step, run it, apply its result.
//!
//! Every stretch of the loop is timed by itself and booked as idle, stalled or busy. Each begins at
//! the instant that ended the one before, so they sum to wall time.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use brim_accounting::StepReporter;
use brim_batcher::{Batcher, Budget, Ending, Event, RequestId};
use brim_meter::{CostMeter, Power, RequestUsage, State};
use brim_step::{Engine, EngineError, Step, StepResult};
use tokio::sync::mpsc::Sender;

use crate::handle::{Command, Health, OUTPUTS_PER_STEP, Output, READ_AHEAD, Sample};
use crate::stats;

/// How often an idle loop books its time and looks at paused requests.
const IDLE_TICK: Duration = Duration::from_millis(10);
/// How long the next step waits for grammars' masks, as a share of the last step's time.
const MASK_WAIT: f64 = 0.02;
/// The same when every request has a grammar, so that waiting holds up no other.
const MASK_WAIT_ALONE: f64 = 0.25;

pub struct StepLoop {
    batcher: Batcher,
    costs: CostMeter,
    reporter: StepReporter,
    health: Arc<Health>,
    /// For each request that the batcher holds.
    outputs: HashMap<RequestId, Sender<Output>>,
    /// Requests whose clients are too far behind.
    paused: Vec<RequestId>,
    /// Requests that have a grammar.
    guided: HashSet<RequestId>,
    /// Those of them whose next mask has not come.
    awaiting_mask: Vec<RequestId>,
    /// Kept until the request's first token.
    prompt_logprobs: HashMap<RequestId, Vec<Sample>>,
    events: Vec<(RequestId, Event)>,
    stopping: bool,
    /// The engine's epoch that the KV blocks belong to. It changes when the engine restarts.
    epoch: Option<u64>,
    down_since: Option<Duration>,
}

impl StepLoop {
    pub fn new(batcher: Batcher, reporter: StepReporter, health: Arc<Health>) -> Self {
        Self {
            batcher,
            costs: CostMeter::default(),
            reporter,
            health,
            outputs: HashMap::new(),
            paused: Vec::new(),
            guided: HashSet::new(),
            awaiting_mask: Vec::new(),
            prompt_logprobs: HashMap::new(),
            events: Vec::new(),
            stopping: false,
            epoch: None,
            down_since: None,
        }
    }

    /// Runs until it is told to stop, or until the engine fails for good.
    pub fn run(
        mut self,
        engine: &mut dyn Engine,
        inbox: &Receiver<Command>,
    ) -> Result<(), EngineError> {
        let (mut step, mut result) = (Step::default(), StepResult::default());
        let mut began = self.reporter.started();
        let mut lap = || {
            let now = Instant::now();
            now - std::mem::replace(&mut began, now)
        };
        // It counts as up so far, so that an engine that is already lost is noticed.
        self.epoch = engine.epoch().or(Some(0));
        while !self.stopping {
            let now_ms = self.reporter.now().as_millis() as u64;
            self.health.heartbeat_ms.store(now_ms, Relaxed);
            if !self.track_engine(engine.epoch()) {
                self.handle_commands(inbox.try_iter());
                self.reporter.time(State::Stalled, lap());
                continue;
            }
            if !self.batcher.has_work() {
                let command = inbox.recv_timeout(IDLE_TICK);
                // The runtime was dropped without a stop.
                self.stopping = matches!(command, Err(RecvTimeoutError::Disconnected));
                self.handle_commands(command.into_iter());
                self.reporter.time(State::Idle, lap());
                self.reporter.counters(engine.counters());
                continue;
            }

            self.handle_commands(inbox.try_iter());
            let budget = self.batcher.plan(self.reporter.now(), &mut step);
            self.report_scheduler();
            self.reporter.time(State::Stalled, lap());
            if step.chunks.is_empty() {
                continue;
            }

            let mut plan_ahead = || self.batcher.plan_ahead(self.reporter.now());
            match engine.run_overlapped(&step, &mut result, &mut plan_ahead) {
                Ok(()) => {}
                Err(error) if engine.epoch() == self.epoch => return Err(error),
                Err(_) => {
                    self.batcher
                        .crashed(|id, event| self.events.push((id, event)));
                    self.send_outputs();
                    self.reporter.time(State::Stalled, lap());
                    continue;
                }
            }
            // The engine times the step by the device's clock. The rest of the call is the host's.
            let around_step = lap().saturating_sub(result.elapsed);

            let power = self.reporter.time(State::Busy, result.elapsed);
            self.apply(&step, budget, &result, power);
            let counters = engine.counters();
            self.batcher.observe(&counters, self.reporter.now());
            self.reporter.counters(counters);
            self.await_masks(inbox, result.elapsed);
            self.reporter.time(State::Stalled, around_step + lap());
        }
        Ok(())
    }

    fn report_scheduler(&mut self) {
        self.reporter.scheduler(stats::scheduler(&self.batcher));
    }

    /// Notices a lost or restarted engine, and says whether it is up. Requests wait for a lost
    /// engine as long as they would wait in the queue.
    fn track_engine(&mut self, epoch: Option<u64>) -> bool {
        if epoch != self.epoch {
            self.batcher.forget_blocks();
            self.reporter.engine_is_up(epoch.is_some());
            self.health.engine_is_down.store(epoch.is_none(), Relaxed);
            (self.epoch, self.down_since) = (epoch, epoch.is_none().then(|| self.reporter.now()));
        }
        if self
            .down_since
            .is_some_and(|since| self.reporter.now() - since > self.batcher.max_queue_time())
        {
            self.end_all(Ending::Failed);
        }
        epoch.is_some()
    }

    /// Waits briefly for the next masks. A request whose mask is late is paused until it comes.
    fn await_masks(&mut self, inbox: &Receiver<Command>, step: Duration) {
        if self.awaiting_mask.is_empty() {
            return;
        }
        let share = match self.guided.len() == self.outputs.len() {
            true => MASK_WAIT_ALONE,
            false => MASK_WAIT,
        };
        let deadline = Instant::now() + step.mul_f64(share);
        while !self.awaiting_mask.is_empty()
            && let Some(Ok(command)) = deadline
                .checked_duration_since(Instant::now())
                .map(|left| inbox.recv_timeout(left))
        {
            self.handle_commands(std::iter::once(command));
        }
        self.awaiting_mask
            .drain(..)
            .for_each(|id| self.batcher.pause(id));
    }

    fn end_all(&mut self, ending: Ending) {
        let ids: Vec<_> = self.outputs.keys().copied().collect();
        ids.into_iter().for_each(|id| self.end(id, ending));
    }

    fn handle_commands(&mut self, commands: impl Iterator<Item = Command>) {
        for command in commands {
            match command {
                Command::Submit(request, sender) => {
                    let (id, is_guided) = (request.id, request.extras.logits.mask.is_some());
                    match self.batcher.submit(*request, self.reporter.now()) {
                        Ok(()) => {
                            self.outputs.insert(id, sender);
                            self.guided.extend(is_guided.then_some(id));
                        }
                        Err(refusal) => drop(sender.try_send(Output::Refused(refusal))),
                    }
                }
                Command::Cancel(id) => self.end(id, Ending::Cancelled),
                Command::SetMask(id, mask) => {
                    self.awaiting_mask.retain(|&other| other != id);
                    self.batcher.guide(id, mask);
                }
                Command::Configure(settings) => {
                    self.batcher.configure(settings.batching);
                    for tenant in &settings.tenants {
                        self.batcher.reweigh(tenant);
                    }
                }
                Command::Stop => self.stopping = true,
            }
        }
        if let Some(impossible) = self.batcher.take_impossible() {
            tracing::warn!("{impossible}");
        }
        self.batcher.shed(self.reporter.now(), |id, event| {
            self.events.push((id, event))
        });
        self.send_outputs();
        self.paused.retain(|id| match self.outputs.get(id) {
            Some(sender) if sender.capacity() < READ_AHEAD / 2 => true,
            _ => {
                self.batcher.resume(*id);
                false
            }
        });
    }

    /// Reports the step before any token leaves, so a client never holds what the metrics lack.
    fn apply(&mut self, step: &Step, budget: Budget, result: &StepResult, power: Power) {
        let emit = |id, event| self.events.push((id, event));
        let totals = self.batcher.apply(step, result, self.reporter.now(), emit);
        self.costs
            .add_step(self.batcher.last_step_by_request(), power);
        let stats = stats::step(&self.batcher, step, budget, totals, power);
        self.reporter.step(stats);
        self.send_outputs();
    }

    /// Sends each of the batcher's events to its request, and pauses a request whose channel is full.
    fn send_outputs(&mut self) {
        self.report_scheduler();
        let mut events = std::mem::take(&mut self.events);
        for (id, event) in events.drain(..) {
            match event {
                Event::Ended { ending, usage } => self.send_end(id, ending, usage),
                Event::Scored(score) => self
                    .prompt_logprobs
                    .entry(id)
                    .or_default()
                    .push(score.into()),
                Event::Token {
                    sampled,
                    at,
                    is_end,
                } => {
                    let Some(sender) = self.outputs.get(&id) else {
                        continue;
                    };
                    if let Some(prompt_logprobs) = self.prompt_logprobs.remove(&id) {
                        let _ = sender.try_send(Output::PromptLogprobs(prompt_logprobs));
                    }
                    self.awaiting_mask.extend(self.guided.get(&id));
                    let _ = sender.try_send(Output::Token {
                        sample: sampled.into(),
                        at,
                        is_end,
                    });
                    if sender.capacity() < OUTPUTS_PER_STEP && self.paused.last() != Some(&id) {
                        self.batcher.pause(id);
                        self.paused.push(id);
                        self.report_scheduler();
                    }
                }
            }
        }
        self.events = events;
    }

    fn end(&mut self, id: RequestId, ending: Ending) {
        if let Some(usage) = self.batcher.cancel(id) {
            self.report_scheduler();
            self.send_end(id, ending, usage);
        }
    }

    fn send_end(&mut self, id: RequestId, ending: Ending, usage: RequestUsage) {
        let priced = self.costs.finish(id, usage);
        self.prompt_logprobs.remove(&id);
        if self.guided.remove(&id) {
            self.awaiting_mask.retain(|&other| other != id);
        }
        if let Some(sender) = self.outputs.remove(&id) {
            let _ = sender.try_send(Output::Ended {
                ending,
                priced: priced.into(),
            });
        }
    }
}

impl Drop for StepLoop {
    /// Ends every open request with what it has used, also when the engine has failed or panicked.
    fn drop(&mut self) {
        let ending = if self.stopping {
            Ending::Cancelled
        } else {
            Ending::Failed
        };
        self.end_all(ending);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_gives_both_waits_for_masks() {
        let manual = include_str!("../../../docs/structured-output.md");
        for (words, share) in [("at most", MASK_WAIT), ("up to", MASK_WAIT_ALONE)] {
            let said = format!("{words} {:.0}%", 100.0 * share);
            assert!(manual.contains(&said), "{said}");
        }
    }
}
