//! The batcher's interface. The caller alternates [`Batcher::plan`] and [`Batcher::apply`], and calls
//! nothing between them but [`Batcher::plan_ahead`]. A step's chunks are in the order of `running`.

mod apply;
mod lookahead;
mod recovery;
mod submit;
mod turns;
mod usage;
mod wait;

use std::collections::VecDeque;
use std::time::Duration;

use brim_meter::{BatchLimits, RequestUsage, StepTime, StepTimeModel, Typical};
use brim_step::{Counter, Counters, Handshake, Step};

pub use self::submit::Impossible;
pub use self::turns::Due;
use crate::accuracy::Accuracy;
use crate::adaptive::{self, PrefillQueue, StepContext};
use crate::batch::{Batch, Budget, Limit};
use crate::batch_size::BatchSizeTuner;
use crate::cache::Cache;
use crate::forecast::OutputLength;
use crate::joins::Joins;
use crate::logits::Mask;
use crate::queues::Queues;
use crate::request::{Ending, Event, RequestId, Tenant};
use crate::settings::{Policy, Settings};
use crate::speculation::NgramProposer;

pub struct Batcher {
    engine: Handshake,
    settings: Settings,
    limits: BatchLimits,
    queues: Queues,
    prefills: PrefillQueue,
    tuner: BatchSizeTuner,
    proposer: NgramProposer,
    model: StepTimeModel,
    accuracy: Accuracy,
    output_length: OutputLength,
    joins: Joins,
    planned_at: Duration,
    applied_at: Duration,
    planned_limit: Limit,
    /// When another model on the same device is next due.
    others_due: f64,
    /// Each request's device seconds in the step last applied.
    last_step: Vec<(RequestId, f64)>,
    /// The next step's batch, if it has been planned ahead.
    next_batch: Option<Batch>,
    /// Requests dropped from a full queue, until [`Batcher::shed`] reports them.
    displaced: Vec<(RequestId, RequestUsage)>,
    /// Requests that may be crashing the engine. Each runs alone until that is settled.
    suspects: VecDeque<RequestId>,
    /// For TTFT and TPOT: whether a target was found impossible, and the warning until it is taken.
    impossible: [(bool, Option<Impossible>); 2],
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub running: usize,
    /// Queued, preempted or paused.
    pub waiting: usize,
    /// Of those, the ones that can no longer meet their TTFT target.
    pub late: usize,
    pub held_blocks: usize,
    pub held_window_blocks: usize,
    pub held_states: usize,
    /// Since start-up.
    pub preemptions: u64,
    /// From the slow loop: past this many tokens in a step, a token gets no cheaper.
    pub enough_tokens: usize,
}

impl Batcher {
    pub fn new(engine: Handshake, settings: Settings, model: StepTimeModel) -> Self {
        let limits = settings.limits(&engine);
        Self {
            limits,
            queues: Queues::new(Cache::new(&engine)),
            prefills: PrefillQueue::default(),
            tuner: BatchSizeTuner::new(
                settings.occupancy,
                [limits.step_tokens, limits.sequences],
                model.current(),
            ),
            proposer: NgramProposer::default(),
            accuracy: Accuracy::default(),
            output_length: OutputLength::default(),
            joins: Joins::default(),
            planned_at: Duration::ZERO,
            applied_at: Duration::ZERO,
            planned_limit: Limit::Demand,
            others_due: f64::INFINITY,
            last_step: Vec::new(),
            next_batch: None,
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
        (self.limits, self.next_batch) = (settings.limits(&self.engine), None);
        let aim = |of: Settings| (of.occupancy, of.max_step_tokens, of.max_sequences);
        if aim(old) != aim(settings) {
            let most = [self.limits.step_tokens, self.limits.sequences];
            self.tuner = BatchSizeTuner::new(settings.occupancy, most, self.model.current());
        }
        if old.targets != settings.targets {
            self.impossible = Default::default();
        }
    }

    /// The weight also applies to the tenant's requests that are already here.
    pub fn reweigh(&mut self, tenant: &Tenant) {
        self.queues.fair_share.register(tenant);
    }

    /// Ends a request and returns what it used, unless it has ended already.
    pub fn cancel(&mut self, id: RequestId) -> Option<RequestUsage> {
        let mut sequence = self.queues.take(id)?;
        // A client that gives up may send again at once too.
        self.joins.on_end(self.applied_at.as_secs_f64());
        sequence.evict(&mut self.queues.cache);
        self.queues.fair_share.remove_backlog(sequence.backlog());
        Some(sequence.usage)
    }

    /// Ends the requests that have lost their places in the queue, or waited too long in it.
    pub fn shed(&mut self, now: Duration, mut emit: impl FnMut(RequestId, Event)) {
        let mut end = |id, ending, usage| emit(id, Event::Ended { ending, usage });
        for (id, usage) in self.displaced.drain(..) {
            end(id, Ending::Displaced, usage);
        }
        while let Some(id) = self.queues.expired(now)
            && let Some(usage) = self.cancel(id)
        {
            end(id, Ending::Expired, usage);
        }
    }

    /// Leaves a request out of steps until it is resumed, so that it holds nobody up.
    pub fn pause(&mut self, id: RequestId) {
        let sequence = self.queues.take(id);
        self.queues.paused.extend(sequence);
    }

    /// Sets the grammar's mask for a request's next token, and resumes the request.
    pub fn guide(&mut self, id: RequestId, mask: Mask) {
        self.resume(id);
        let sequence = self.queues.get_mut(id);
        if let Some(processor) = sequence.and_then(|s| s.logits_processor.as_mut()) {
            processor.params.mask = Some(mask);
        }
    }

    pub fn resume(&mut self, id: RequestId) {
        if self.queues.resume(id) {
            self.next_batch = None;
        }
    }

    /// Whether [`Batcher::plan`] would give a step with anything in it.
    pub fn has_work(&self) -> bool {
        self.queues.running.len() + self.queues.waiting.len() > 0
    }

    pub fn load(&self) -> Load {
        let [held_blocks, held_window_blocks, held_states] = self.queues.cache.held();
        Load {
            running: self.queues.running.len(),
            waiting: self.queues.waiting.len() + self.queues.paused.len(),
            late: self.queues.waiting.late(),
            held_blocks,
            held_window_blocks,
            held_states,
            preemptions: self.queues.preemptions,
            enough_tokens: self.tuner.saturation_rows(),
        }
    }

    /// The share that requests hold of the fullest pool: KV blocks, window blocks or states.
    pub fn kv_usage(&self) -> f64 {
        self.queues.cache.usage()
    }

    /// For estimates of cost.
    pub fn step_time(&self) -> StepTime {
        self.model.mean()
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

    /// Each request's device seconds in the step just applied. They sum to the step's time.
    pub fn last_step_by_request(&self) -> &[(RequestId, f64)] {
        &self.last_step
    }

    /// Each tenant's device seconds in the step just applied.
    pub fn last_step_by_tenant(&self) -> impl Iterator<Item = (&str, f64)> {
        self.queues.fair_share.last_step()
    }

    /// Runs the slow loop. Call it after each step, with or without readings.
    pub fn observe(&mut self, counters: &Counters, now: Duration) {
        let occupancy = counters[Counter::SmOccupancy as usize];
        (self.tuner).update(occupancy, self.model.current(), now.as_secs_f64());
    }

    /// Schedules the next step, and writes it into `step`.
    pub fn plan(&mut self, now: Duration, step: &mut Step) -> Budget {
        self.planned_at = now;
        self.queues.fair_share.advance(now.as_secs_f64());
        let mut batch = self.take_next_batch().unwrap_or_else(|| self.schedule(now));
        batch.reserve_chunks(&mut self.queues, self.settings.prefix_cache);
        if self.settings.policy == Policy::Adaptive
            && self.settings.speculation
            && batch.budget().limit == Limit::Demand
            && self.queues.waiting.len() == 0
        {
            self.proposer.add_drafts(&mut batch, &mut self.queues);
        }
        step.clear();
        let scheduled = self.queues.running.iter().filter(|s| s.is_scheduled());
        scheduled.for_each(|sequence| sequence.write(step));
        self.tuner.on_planned(batch.work.rows);
        self.planned_limit = batch.budget().limit;
        batch.budget()
    }

    /// Decides how many positions each sequence computes in a step that starts at `now`.
    fn schedule(&mut self, now: Duration) -> Batch {
        let is_adaptive = self.settings.policy == Policy::Adaptive;
        let max_samples = self.engine.capacity.step_sequences;
        let mut batch = Batch::new(*self.model.current(), &self.limits, max_samples);
        if self.settings.policy == Policy::Serial {
            batch.limit_sequences(1, Limit::Policy);
        }
        self.queues.allocate_for_decodes(is_adaptive);
        if self.schedule_suspect(&mut batch, now) {
            batch.stop(Limit::MaxSequences);
        } else if is_adaptive {
            self.leave_time_for_others(&mut batch, now);
            let context = StepContext {
                now,
                limits: &self.limits,
                targets: self.settings.targets,
                margin: self.accuracy.margin,
                saturation_rows: self.tuner.next_rows(),
                output_length: self.output_length,
                max_flex_slowdown: self.settings.max_flex_slowdown,
            };
            adaptive::schedule(&mut batch, &mut self.queues, &mut self.prefills, &context);
        } else {
            batch.fill_fcfs(&mut self.queues, now);
        }
        batch
    }

    /// The limits of a full batch, cut to one sequence under the serial policy.
    fn policy_limits(&self) -> BatchLimits {
        let mut limits = self.limits;
        if self.settings.policy == Policy::Serial {
            limits.sequences = 1;
        }
        limits
    }
}
