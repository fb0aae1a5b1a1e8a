//! One model on one upstream server: its batch, and the books that the batch's time goes to.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use brim_accounting::{Books, Estimates, SchedulerStats, StepStats};
use brim_batcher::{BatchSizeTuner, Class, FairShare, Limit, Policy, Settings, TenantId};
use brim_meter::{Losses, Observed, PricedUsage, TokenKind, Tokens, Totals, Work};
use brim_step::{Ceilings, Reading};
use tokio::sync::watch;

use crate::admission::{Bounds, Need};
use crate::batch::{Batch, Progress, Slice, Stream};
use crate::lock;
use crate::prefixes::Prefixes;
use crate::queue::{Job, RequestId};
use crate::timeline::Timeline;

/// The largest batch that the search for the plateau tries.
const MOST_ROWS: usize = 4096;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Health {
    #[default]
    Up,
    /// It takes no new request, but may still end those that it has.
    Down,
    /// It holds its connections open, and answers on none.
    Frozen,
}

/// What the server's health checks and metrics last said.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Status {
    pub health: Health,
    pub kv_usage: Option<f64>,
    pub preemptions: u64,
    pub occupancy: Option<Reading>,
}

/// How a request's time in a replica ended.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ending {
    /// Over all of its choices.
    pub tokens: Tokens,
    /// Whether the upstream gave the prompt's tokens, and those that were cached.
    pub has_counts: bool,
    pub has_cached: bool,
    /// The FLOPs of those tokens, if they are known.
    pub flops: Option<u64>,
    pub is_answer: bool,
    /// Its one token of output stands for vectors or scores.
    pub is_pooled: bool,
    /// The upstream refused it or broke.
    pub has_failed: bool,
}

pub struct Running {
    pub job: Job,
    pub backlog: (TenantId, Duration),
    pub priced: PricedUsage,
    /// The share of its prompt that the replica had seen.
    seen: f64,
    /// The prompt and output tokens that the totals have for it so far.
    counted: [f64; 2],
}

pub struct Replica {
    pub books: Arc<Books>,
    pub batch: Batch,
    /// The most requests that it runs at once. `None` until it has said what it serves.
    pub slots: Option<usize>,
    pub peaks: Option<Ceilings>,
    /// Why the last request that waited was kept out.
    pub limit: Limit,
    /// Which request it got last.
    pub last_sent: RequestId,
    status: watch::Receiver<Status>,
    timeline: Arc<Mutex<Timeline>>,
    running: HashMap<RequestId, Running>,
    prefixes: Prefixes,
    tuner: BatchSizeTuner,
    /// As last reported.
    reported: (SchedulerStats, bool),
}

impl Replica {
    pub fn new(
        books: Arc<Books>,
        timeline: Arc<Mutex<Timeline>>,
        status: watch::Receiver<Status>,
        settings: &Settings,
    ) -> Self {
        lock(&timeline).add(books.clone());
        let batch = Batch::default();
        Self {
            books,
            tuner: BatchSizeTuner::new(settings.occupancy, [MOST_ROWS; 2], &batch.learner.model),
            batch,
            slots: None,
            peaks: None,
            limit: Limit::Demand,
            last_sent: 0,
            status,
            timeline,
            running: HashMap::new(),
            prefixes: Prefixes::default(),
            reported: (SchedulerStats::default(), true),
        }
    }

    pub fn retune(&mut self, settings: &Settings) {
        self.tuner = BatchSizeTuner::new(
            settings.occupancy,
            [MOST_ROWS; 2],
            &self.batch.learner.model,
        );
    }

    pub fn is_up(&self) -> bool {
        self.slots.is_some() && self.status.borrow().health == Health::Up
    }

    pub fn holds(&self, id: RequestId) -> bool {
        self.running.contains_key(&id)
    }

    /// The share of a job's prompt that it has been sent before.
    pub fn seen(&self, job: &Job) -> f64 {
        self.prefixes.seen(&job.prefix.0, job.prefix.1)
    }

    /// What a job would be in its batch.
    pub fn stream(&self, job: &Job, prompt_tokens: usize, expected_tokens: f64) -> Stream {
        let cached = self.seen(job) * self.prefixes.hit_rate() * prompt_tokens as f64;
        let targets = (
            job.arrived + job.targets.ttft.as_secs_f64(),
            job.targets.tpot.as_secs_f64(),
        );
        let window = self.batch.learner.shape().window;
        Stream {
            rows: job.choices,
            prefill: prefill(job, prompt_tokens, cached as usize, window),
            window,
            prompt_tokens: prompt_tokens / job.prompts,
            expected_tokens,
            targets: (job.class != Class::Flex && job.is_streamed).then_some(targets),
            is_flex: job.class == Class::Flex,
            is_silent: !job.is_streamed,
            may_go_silent: job.has_tools,
            ..Stream::default()
        }
    }

    pub fn check_room(
        &self,
        stream: &Stream,
        need: Need,
        settings: &Settings,
        expects_more: bool,
        now: f64,
    ) -> Result<(), Limit> {
        let (most, limit) = match settings.policy {
            Policy::Serial => (1, Limit::Policy),
            Policy::Fixed => (settings.max_sequences, Limit::MaxSequences),
            Policy::Adaptive => {
                let bounds = Bounds {
                    slots: settings.max_sequences.min(self.slots.unwrap_or(0)),
                    plateau: self.tuner.saturation_rows(),
                    kv_usage: self.status.borrow().kv_usage,
                    targets: settings.targets,
                    max_flex_slowdown: settings.max_flex_slowdown,
                    expects_more,
                };
                return self.batch.check_room(stream, need, &bounds, now);
            }
        };
        (self.running.len() < most).then_some(()).ok_or(limit)
    }

    pub fn start(&mut self, job: Job, backlog: (TenantId, Duration), stream: Stream, now: f64) {
        let (id, seen, mut priced) = (job.id, self.seen(&job), PricedUsage::default());
        priced.usage.admitted = Some(Duration::from_secs_f64(now));
        self.prefixes.add(&job.prefix.0);
        self.batch.add(id, stream, now);
        self.running.insert(
            id,
            Running {
                job,
                backlog,
                priced,
                seen,
                counted: [0.0; 2],
            },
        );
        self.last_sent = id;
        self.count_streams(now);
    }

    pub fn observe(&mut self, id: RequestId, progress: Progress, now: f64) {
        if let Some((prompt, cached)) = progress.prompt {
            self.correct_prompt(id, prompt, cached);
        }
        self.batch.observe(id, progress, now);
    }

    pub fn tick(&mut self, now: f64) {
        self.batch.tick(now);
        let occupancy = self.status.borrow().occupancy;
        self.tuner.update(occupancy, &self.batch.learner.model, now);
    }

    /// Takes a request out of the batch. Its last slices must be booked before [`Replica::close`].
    pub fn end(&mut self, id: RequestId, ending: &Ending, now: f64) {
        let Some(Running { job, seen, .. }) = self.running.get(&id) else {
            return;
        };
        let (tokens, choices, seen) = (ending.tokens, job.choices, *seen);
        if ending.has_counts {
            self.correct_prompt(
                id,
                tokens.prompt,
                ending.has_cached.then_some(tokens.cached),
            );
        }
        if ending.has_cached {
            self.prefixes
                .observe(seen * tokens.prompt as f64, tokens.cached);
        }
        let each = (!ending.has_failed).then_some(tokens.output / choices);
        self.batch.remove(id, each, now);
        if !ending.is_answer {
            lock(&self.timeline).bypass.add_cancelled(choices);
        }
    }

    /// Puts the request's true counts in place of the guesses in the totals.
    pub fn close(&mut self, id: RequestId, ending: &Ending, now: f64) -> Option<Running> {
        let running = self.running.remove(&id)?;
        let (tokens, usage) = (ending.tokens, running.priced.usage);
        let computed = if tokens.output > 0 {
            tokens.prompt - tokens.cached
        } else {
            0
        };
        let correction = Totals {
            prompt_tokens: computed as f64 - running.counted[0],
            output_tokens: if ending.is_pooled {
                0.0
            } else {
                tokens.output as f64
            } - running.counted[1],
            flops: ending.flops.unwrap_or(0) as f64 - usage.flops as f64,
            uncounted_seconds: if ending.flops.is_none() {
                usage.device_seconds
            } else {
                0.0
            },
            ..Totals::default()
        };
        self.books.work(correction, Vec::new());
        self.count_streams(now);
        Some(running)
    }

    /// Prices the time that the batch has split. `waiting` is this replica's part of the queue.
    pub fn book(&mut self, shares: &mut FairShare, settings: &Settings, waiting: f64, now: f64) {
        for slice in std::mem::take(&mut self.batch.slices) {
            self.book_slice(&slice, shares, settings, waiting, now);
        }
    }

    fn book_slice(
        &mut self,
        slice: &Slice,
        shares: &mut FairShare,
        settings: &Settings,
        waiting: f64,
        now: f64,
    ) {
        let (wall, work): (f64, Work) = (
            slice.parts.iter().map(|part| part.2).sum(),
            slice.parts.iter().map(|part| part.1).sum(),
        );
        if wall <= 0.0 {
            return;
        }
        let (seconds, power) = lock(&self.timeline).claim(&self.books, wall, now);
        let (model, limits, count) = (
            &self.batch.learner.model,
            settings.assumed_limits(),
            slice.parts.len(),
        );
        let shape = self.batch.learner.shape();
        let losses = Losses {
            model,
            limits: &limits,
            most_rows: limits.step_tokens,
            shape,
            peaks: self.peaks,
        };
        let mut totals = losses.split(Observed {
            work,
            sequences: count,
            seconds,
            starved_seconds: 0.0,
            demand: 1.0 + waiting / slice.batch_size as f64,
            held: self.limit.held(),
        });
        (totals.steps, totals.step_sequences) = (1.0, slice.batch_size as f64);
        (totals.estimated_seconds, totals.bytes) = (seconds, work.step_bytes(shape) as f64);
        totals.flops = work.flops(shape) as f64;
        if slice.kind == TokenKind::Prompt {
            (
                totals.prefill_flops,
                totals.prefill_bytes,
                totals.prefill_seconds,
            ) = (totals.flops, totals.bytes, seconds);
        }
        let speed = seconds / model.predict(work);
        let [tokens, busy, in_full_batches, alone] = totals.of_kind(slice.kind);
        (*tokens, *busy) = (work.rows as f64, seconds);
        *in_full_batches = (speed * model.full_batch_seconds(work, count, &limits)).min(seconds);

        let mut usd_by_tenant: Vec<(Arc<str>, f64)> = Vec::new();
        for &(id, part, part_seconds) in &slice.parts {
            let Some(Running {
                job,
                backlog,
                priced,
                counted,
                ..
            }) = self.running.get_mut(&id)
            else {
                continue;
            };
            let own = part_seconds * seconds / wall;
            let unbatched = if count == 1 {
                own
            } else {
                own.max(speed * model.predict(part))
            };
            priced.add(own, power);
            priced.usage.device_seconds += own;
            priced.usage.unbatched_seconds += unbatched;
            priced.usage.flops += part.flops(shape);
            counted[slice.kind as usize] += part.rows as f64;
            *alone += unbatched;
            shares.add_usage(backlog.0, job.class, own);
            match usd_by_tenant
                .last_mut()
                .filter(|(tenant, _)| *tenant == job.tenant.name)
            {
                Some((_, usd)) => *usd += own * power.usd_per_second,
                None => usd_by_tenant.push((job.tenant.name.clone(), own * power.usd_per_second)),
            }
        }
        self.books.work(totals, usd_by_tenant);
        self.books.step(StepStats {
            tokens: work.rows as usize,
            sequences: slice.batch_size,
            budget_seconds: f64::INFINITY,
            budget_tokens: self.tuner.saturation_rows(),
            limit: self.limit as usize,
            estimates: self.estimates(),
        });
        if slice.kind == TokenKind::Output {
            self.tuner.observe_step(work, Duration::from_secs_f64(wall));
        }
    }

    pub fn estimates(&self) -> Estimates {
        let (model, accuracy) = (self.batch.learner.model, self.batch.accuracy);
        Estimates {
            step_time: model,
            typical: model,
            drift: 0.0,
            median_error: accuracy.median_error,
            last_error: accuracy.last_error,
            margin: accuracy.margin,
        }
    }

    pub fn report(&mut self, [waiting, late]: [usize; 2]) {
        let status = *self.status.borrow();
        let stats = SchedulerStats {
            running: self.running.len(),
            waiting,
            late,
            kv_usage: status.kv_usage,
            preemptions: status.preemptions,
            enough_tokens: self.tuner.saturation_rows(),
            waited: Duration::ZERO,
        };
        let is_up = self.is_up();
        let (old_stats, was_up) = std::mem::replace(&mut self.reported, (stats, is_up));
        if stats != old_stats {
            self.books.scheduler(stats);
        }
        if is_up != was_up {
            self.books.engine_is_up(is_up);
        }
        if was_up && !is_up {
            self.prefixes = Prefixes::default();
        }
    }

    fn correct_prompt(&mut self, id: RequestId, prompt: usize, cached: Option<usize>) {
        if let (Some(Running { job, seen, .. }), Some(stream)) =
            (self.running.get(&id), self.batch.streams.get_mut(&id))
        {
            let guessed = seen * self.prefixes.hit_rate() * prompt as f64;
            stream.prefill = prefill(
                job,
                prompt,
                cached.unwrap_or(guessed as usize),
                stream.window,
            );
            stream.prompt_tokens = prompt / job.prompts;
        }
    }

    fn count_streams(&self, now: f64) {
        let streams = self
            .running
            .values()
            .map(|running| running.job.choices)
            .sum();
        lock(&self.timeline).set_streams(&self.books, streams, now);
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        lock(&self.timeline).remove(&self.books);
    }
}

/// The work of a job's prompts, which are taken to be equally long.
fn prefill(job: &Job, tokens: usize, cached: usize, window: Option<usize>) -> Work {
    let tokens = (tokens / job.prompts).max(1);
    let cached = (cached / job.prompts).min(tokens - 1);
    let one = Work {
        samples: 1,
        ..Work::positions(cached, tokens - cached).within(window)
    };
    one.times(job.prompts as u64)
}
