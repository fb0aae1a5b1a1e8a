//! The serving loop, on its own thread: plan a step, run it, hand out its tokens.
//!
//! Every stretch of the loop is timed by itself and booked as idle, stalled or busy. Each begins at
//! the instant that ended the one before.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use brim_batcher::{Batcher, Budget, Ending, Event, MAX_DRAFTS, Mask, Refusal, Request, RequestId};
use brim_meter::{CostMeter, Power, PricedUsage, RequestUsage, State};
use brim_step::{Engine, EngineError, Step, StepResult};
use tokio::sync::mpsc::Sender;

use crate::Settings;
use crate::answer::Token;
use crate::books::Books;

/// A step can give a request a token for each draft, one more, and its ending.
const REPORTS_PER_STEP: usize = MAX_DRAFTS + 2;
/// A request is paused when it is 64 tokens ahead of its reader.
pub const READ_AHEAD: usize = 63 + REPORTS_PER_STEP;
/// How often an idle loop books its time and looks at paused readers.
const IDLE_TICK: Duration = Duration::from_millis(10);

/// The shares of a step for which the next one waits for grammars' masks: beside requests with no
/// grammar, and with none of those to hold up.
const PATIENCE: [f64; 2] = [0.02, 0.25];

pub enum Command {
    Submit(Box<Request>, Sender<Report>),
    Cancel(RequestId),
    Guide(RequestId, Mask),
    Configure(Arc<Settings>),
    Stop,
}

/// What the loop tells a request's relay. A refusal or an ending is its last word.
pub enum Report {
    Refused(Refusal),
    /// Of the prompt, before the first token.
    Scores(Vec<Token>),
    Token {
        sampled: Token,
        at: Duration,
        is_end: bool,
    },
    Ended {
        ending: Ending,
        tab: Box<PricedUsage>,
    },
}

pub fn run(
    engine: &mut dyn Engine,
    batcher: Batcher,
    inbox: &Receiver<Command>,
    books: &Books,
) -> Result<(), EngineError> {
    let mut desk = Desk {
        batcher,
        costs: CostMeter::default(),
        books,
        relays: HashMap::new(),
        paused: Vec::new(),
        guided: HashSet::new(),
        unguided: Vec::new(),
        scores: HashMap::new(),
        events: Vec::new(),
        stopping: false,
        epoch: engine.epoch(),
        down_since: None,
    };
    turn(engine, &mut desk, inbox)
}

fn turn(
    engine: &mut dyn Engine,
    desk: &mut Desk,
    inbox: &Receiver<Command>,
) -> Result<(), EngineError> {
    let books = desk.books;
    let (mut step, mut result) = (Step::default(), StepResult::default());
    let mut began = Instant::now() - books.now();
    let mut lap = || {
        let now = Instant::now();
        now - std::mem::replace(&mut began, now)
    };
    while !desk.stopping {
        books.health.turned(books.now());
        if !desk.follow(engine.epoch()) {
            desk.take_in(inbox.try_iter());
            books.time(State::Stalled, lap());
            continue;
        }
        if !desk.batcher.has_work() {
            desk.take_in(inbox.recv_timeout(IDLE_TICK).into_iter());
            books.time(State::Idle, lap());
            books.counters(engine.counters());
            continue;
        }

        desk.take_in(inbox.try_iter());
        let budget = desk.batcher.plan(books.now(), &mut step);
        books.load(desk.batcher.load());
        books.time(State::Stalled, lap());
        if step.chunks.is_empty() {
            continue;
        }

        let mut plan_ahead = || desk.batcher.plan_ahead(books.now());
        match engine.run_overlapped(&step, &mut result, &mut plan_ahead) {
            Ok(()) => {}
            Err(error) if engine.epoch() == desk.epoch => return Err(error),
            Err(_) => {
                desk.batcher
                    .crashed(|id, event| desk.events.push((id, event)));
                desk.hand_out();
                books.time(State::Stalled, lap());
                continue;
            }
        }
        // The engine times the step by the device's clock. The rest of the call is the host's.
        let around_step = lap().saturating_sub(result.elapsed);

        let power = books.time(State::Busy, result.elapsed);
        desk.apply(&step, budget, &result, power);
        let counters = engine.counters();
        desk.batcher.observe(&counters, books.now());
        books.counters(counters);
        desk.await_masks(inbox, result.elapsed);
        books.time(State::Stalled, around_step + lap());
    }
    Ok(())
}

/// The batcher, with the channels to the relays of the requests that it holds.
struct Desk<'a> {
    batcher: Batcher,
    costs: CostMeter,
    books: &'a Books,
    relays: HashMap<RequestId, Sender<Report>>,
    paused: Vec<RequestId>,
    /// Requests with a grammar, and those of them whose next mask has not come.
    guided: HashSet<RequestId>,
    unguided: Vec<RequestId>,
    scores: HashMap<RequestId, Vec<Token>>,
    events: Vec<(RequestId, Event)>,
    stopping: bool,
    /// The one that the KV blocks are of.
    epoch: Option<u64>,
    down_since: Option<Duration>,
}

impl Desk<'_> {
    /// Says whether the engine is there. Requests wait for it as long as they would in the queue.
    fn follow(&mut self, epoch: Option<u64>) -> bool {
        if epoch != self.epoch {
            self.batcher.forget_blocks();
            self.books.engine_is_up(epoch.is_some());
            (self.epoch, self.down_since) = (epoch, epoch.is_none().then(|| self.books.now()));
        }
        if self
            .down_since
            .is_some_and(|since| self.books.now() - since > self.batcher.max_queue_time())
        {
            self.end_all(Ending::Failed);
        }
        epoch.is_some()
    }

    /// A request whose mask is late sits steps out until it comes.
    fn await_masks(&mut self, inbox: &Receiver<Command>, step: Duration) {
        if self.unguided.is_empty() {
            return;
        }
        let deadline = Instant::now()
            + step.mul_f64(PATIENCE[usize::from(self.guided.len() == self.relays.len())]);
        while !self.unguided.is_empty()
            && let Some(Ok(command)) = deadline
                .checked_duration_since(Instant::now())
                .map(|left| inbox.recv_timeout(left))
        {
            self.take_in(std::iter::once(command));
        }
        self.unguided
            .drain(..)
            .for_each(|id| self.batcher.pause(id));
    }

    fn end_all(&mut self, ending: Ending) {
        let ids: Vec<_> = self.relays.keys().copied().collect();
        ids.into_iter().for_each(|id| self.end(id, ending));
    }

    fn take_in(&mut self, commands: impl Iterator<Item = Command>) {
        for command in commands {
            match command {
                Command::Submit(request, relay) => {
                    let (id, is_guided) = (request.id, request.extras.logits.mask.is_some());
                    match self.batcher.submit(*request, self.books.now()) {
                        Ok(()) => {
                            self.relays.insert(id, relay);
                            self.guided.extend(is_guided.then_some(id));
                        }
                        Err(refusal) => drop(relay.try_send(Report::Refused(refusal))),
                    }
                }
                Command::Cancel(id) => self.end(id, Ending::Cancelled),
                Command::Guide(id, mask) => {
                    self.unguided.retain(|&other| other != id);
                    self.batcher.guide(id, mask);
                }
                Command::Configure(settings) => {
                    self.batcher.configure(settings.batching);
                    settings
                        .access
                        .accounts
                        .values()
                        .for_each(|account| self.batcher.reweigh(&account.tenant));
                }
                Command::Stop => self.stopping = true,
            }
        }
        if let Some(impossible) = self.batcher.take_impossible() {
            tracing::warn!("{impossible}");
        }
        self.batcher
            .shed(self.books.now(), |id, event| self.events.push((id, event)));
        self.hand_out();
        self.paused.retain(|id| match self.relays.get(id) {
            Some(relay) if relay.capacity() < READ_AHEAD / 2 => true,
            _ => {
                self.batcher.resume(*id);
                false
            }
        });
    }

    /// Books the step before any token leaves, so a client never holds what the metrics lack.
    fn apply(&mut self, step: &Step, budget: Budget, result: &StepResult, power: Power) {
        let emit = |id, event| self.events.push((id, event));
        let totals = self.batcher.apply(step, result, self.books.now(), emit);
        self.costs
            .add_step(self.batcher.last_step_by_request(), power);
        self.books.step(step, budget, totals, power, &self.batcher);
        self.hand_out();
    }

    fn hand_out(&mut self) {
        self.books.load(self.batcher.load());
        let mut events = std::mem::take(&mut self.events);
        for (id, event) in events.drain(..) {
            match event {
                Event::Ended { ending, usage } => self.report_end(id, ending, usage),
                Event::Scored(score) => self.scores.entry(id).or_default().push(score.into()),
                Event::Token {
                    sampled,
                    at,
                    is_end,
                } => {
                    let Some(relay) = self.relays.get(&id) else {
                        continue;
                    };
                    if let Some(scores) = self.scores.remove(&id) {
                        let _ = relay.try_send(Report::Scores(scores));
                    }
                    self.unguided.extend(self.guided.get(&id));
                    let _ = relay.try_send(Report::Token {
                        sampled: sampled.into(),
                        at,
                        is_end,
                    });
                    if relay.capacity() < REPORTS_PER_STEP && self.paused.last() != Some(&id) {
                        self.batcher.pause(id);
                        self.paused.push(id);
                        self.books.load(self.batcher.load());
                    }
                }
            }
        }
        self.events = events;
    }

    fn end(&mut self, id: RequestId, ending: Ending) {
        if let Some(tab) = self.batcher.cancel(id) {
            self.books.load(self.batcher.load());
            self.report_end(id, ending, tab);
        }
    }

    fn report_end(&mut self, id: RequestId, ending: Ending, usage: RequestUsage) {
        let tab = self.costs.finish(id, usage);
        self.scores.remove(&id);
        if self.guided.remove(&id) {
            self.unguided.retain(|&other| other != id);
        }
        if let Some(relay) = self.relays.remove(&id) {
            let _ = relay.try_send(Report::Ended {
                ending,
                tab: tab.into(),
            });
        }
    }
}

impl Drop for Desk<'_> {
    /// Hands every request its tab, also when the engine has failed or panicked.
    fn drop(&mut self) {
        let ending = if self.stopping {
            Ending::Cancelled
        } else {
            Ending::Failed
        };
        self.end_all(ending);
    }
}
