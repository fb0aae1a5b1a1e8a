//! One model's queue, in front of its replicas.

use std::time::Duration;

use brim_backend::{Error, ErrorKind};
use brim_batcher::{Class, FairShare, Limit, Overload, Policy, Refusal, Settings, Tenant};
use brim_meter::{PricedUsage, TokenKind};
use tokio::sync::oneshot;

use crate::admission::{Need, PENDING_SHARE};
use crate::batch::{Progress, Stream};
use crate::lengths::{Lengths, PromptSize};
use crate::queue::{Job, Queue, RequestId, Waiting};
use crate::replica::{Ending, Replica};

/// A prompt's predicted time is multiplied by this, since a request that then misses was let in for nothing.
const SAFETY_FACTOR: f64 = 1.15;
/// A request is urgent for this share of its TTFT target before its latest start.
const URGENT_SHARE: f64 = 0.15;
/// A request that is this many TTFT targets late gets one place in [`AGED_TURN`], so that it isn't starved.
const FULL_AGE: f64 = 10.0;
const AGED_TURN: usize = 5;
/// Seconds after a request with targets for which more are expected.
const EXPECTING: f64 = 30.0;
/// Seconds for which requests wait while no replica is up.
const OUTAGE: f64 = 10.0;
/// A replica that has seen less of a prompt than this has no claim to it.
const LEAST_SEEN: f64 = 0.2;

pub struct Scheduler {
    pub replicas: Vec<Replica>,
    settings: Settings,
    queue: Queue,
    shares: FairShare,
    lengths: Lengths,
    /// Since the oldest late request last had its turn.
    admitted: usize,
    /// When a request with targets last came, and when a replica was last up.
    interactive_at: f64,
    up_at: f64,
}

impl Scheduler {
    pub fn new(replicas: Vec<Replica>, settings: Settings, now: f64) -> Self {
        Self {
            replicas,
            settings,
            queue: Queue::default(),
            shares: FairShare::default(),
            lengths: Lengths::default(),
            admitted: 0,
            interactive_at: f64::NEG_INFINITY,
            up_at: now,
        }
    }

    pub fn configure(&mut self, settings: Settings, tenants: &[Tenant]) {
        if std::mem::replace(&mut self.settings, settings).occupancy != settings.occupancy {
            self.replicas
                .iter_mut()
                .for_each(|replica| replica.retune(&settings));
        }
        tenants
            .iter()
            .for_each(|tenant| _ = self.shares.register(tenant));
    }

    /// A guess.
    pub fn prompt_tokens(&self, size: PromptSize) -> usize {
        self.lengths.prompt(size)
    }

    /// Whether a replica is up that is none of these.
    pub fn has_other_than(&self, tried: &[usize]) -> bool {
        (self.replicas.iter().enumerate())
            .any(|(index, replica)| replica.is_up() && !tried.contains(&index))
    }

    /// The answer is the number of the replica to send it to. Then it must [`Scheduler::leave`].
    pub fn submit(&mut self, job: Job, now: f64) -> oneshot::Receiver<Result<usize, Error>> {
        let time_alone = |replica: &Replica| {
            let stream = self.stream(replica, &job);
            let step = replica
                .batch
                .learner
                .seconds(TokenKind::Output, stream.decode());
            let shared_step = step / (replica.batch.streams.len() + 1) as f64;
            (
                replica.batch.prefill_seconds(&stream) + step,
                stream.expected_tokens * shared_step,
            )
        };
        let times = self
            .replicas
            .iter()
            .map(time_alone)
            .min_by(|a, b| a.0.total_cmp(&b.0));
        let (first_token, rest) = times.unwrap_or_default();
        let is_flex = job.class == Class::Flex;
        let expected = if is_flex {
            0.0
        } else {
            (first_token + rest).min(3600.0)
        };
        let backlog = (
            self.shares.register(&job.tenant),
            Duration::from_secs_f64(expected),
        );
        self.shares.add_backlog(backlog);
        if !is_flex {
            self.interactive_at = now;
        }
        let ttft = job.targets.ttft.as_secs_f64();
        let (reply, receiver) = oneshot::channel();
        self.queue.push(Waiting {
            latest_start: job.arrived + (1.0 - PENDING_SHARE) * ttft - SAFETY_FACTOR * first_token,
            is_late: is_flex,
            job,
            backlog,
            reply,
        });
        self.dispatch(now);
        while self.queue.len() > self.settings.max_queue
            && let Some(id) = self.queue.to_displace(&self.shares)
        {
            let refusal = Refusal::QueueFull {
                max_queue: self.settings.max_queue,
            };
            self.refuse(id, Error::new(ErrorKind::QueueFull, refusal.to_string()));
        }
        self.report();
        receiver
    }

    /// It runs for every chunk, and looks at the queue only when a step or a prompt has ended. The step
    /// is booked at the next tick, so that its first token doesn't wait for that.
    pub fn observe(&mut self, replica: usize, id: RequestId, progress: Progress, now: f64) {
        let (replica, has_queue) = (&mut self.replicas[replica], self.queue.len() > 0);
        let slices = replica.batch.slices.len();
        let was_pending = has_queue
            && replica
                .batch
                .streams
                .get(&id)
                .is_some_and(Stream::is_pending);
        replica.observe(id, progress, now);
        if was_pending || has_queue && replica.batch.slices.len() > slices {
            self.dispatch(now);
        }
    }

    /// Takes a request out, wherever it is. Gives its replica and what it used, if it had one.
    pub fn leave(
        &mut self,
        id: RequestId,
        ending: &Ending,
        now: f64,
    ) -> Option<(usize, PricedUsage)> {
        if let Some(waiting) = self.queue.remove(id) {
            self.shares.remove_backlog(waiting.backlog);
        }
        let left = self
            .replicas
            .iter()
            .position(|replica| replica.holds(id))
            .and_then(|index| {
                self.replicas[index].end(id, ending, now);
                self.book(index, now);
                let running = self.replicas[index].close(id, ending, now)?;
                self.shares.remove_backlog(running.backlog);
                let job = &running.job;
                if ending.has_counts {
                    self.lengths.observe_prompt(job.size, ending.tokens.prompt);
                }
                if ending.is_answer {
                    self.lengths
                        .observe_answer(job.max_tokens, ending.tokens.output / job.choices);
                }
                Some((index, running.priced))
            });
        self.dispatch(now);
        self.report();
        left
    }

    /// Does what the passing of time calls for.
    pub fn tick(&mut self, now: f64) {
        for index in 0..self.replicas.len() {
            self.replicas[index].tick(now);
            self.book(index, now);
        }
        self.dispatch(now);
        self.report();
    }

    fn book(&mut self, index: usize, now: f64) {
        let waiting = self.queue.len() as f64 / self.replicas.len() as f64;
        self.replicas[index].book(&mut self.shares, &self.settings, waiting, now);
    }

    /// The queue is the model's, so it is counted once, with the first replica.
    fn report(&mut self) {
        let mut waiting = [self.queue.len(), self.queue.late()];
        self.replicas
            .iter_mut()
            .for_each(|replica| replica.report(std::mem::take(&mut waiting)));
    }

    fn refuse(&mut self, id: RequestId, error: Error) {
        if let Some(waiting) = self.queue.remove(id) {
            self.shares.remove_backlog(waiting.backlog);
            let _ = waiting.reply.send(Err(error));
        }
    }

    fn stream(&self, replica: &Replica, job: &Job) -> Stream {
        replica.stream(
            job,
            self.lengths.prompt(job.size),
            self.lengths.output(job.max_tokens),
        )
    }

    /// Sends requests on, in order, until one finds no room.
    fn dispatch(&mut self, now: f64) {
        self.shares.advance(now);
        let just_late = self.queue.mark_late(now);
        let mut limit = Limit::Demand;
        while let Some((waiting, need, is_aged)) = self.next(now) {
            let id = waiting.job.id;
            let (index, stream) = match self.place(&waiting.job, need, now) {
                Ok(place) => place,
                Err(cause) => {
                    limit = cause;
                    break;
                }
            };
            self.admitted = if is_aged { 0 } else { self.admitted + 1 };
            if let Some(Waiting {
                job,
                backlog,
                reply,
                ..
            }) = self.queue.remove(id)
            {
                self.replicas[index].start(job, backlog, stream, now);
                let _ = reply.send(Ok(index));
            }
        }
        self.replicas
            .iter_mut()
            .for_each(|replica| replica.limit = limit);
        if self.settings.overload == Overload::Refuse {
            let refusal = Refusal::Overloaded {
                overdue: Duration::ZERO,
            }
            .to_string();
            for id in just_late {
                self.refuse(id, Error::new(ErrorKind::Overloaded(1), &refusal));
            }
        }
        self.shed(now);
    }

    /// Refuses the requests that have waited too long, or that have no replica to wait for.
    fn shed(&mut self, now: f64) {
        if self.has_other_than(&[]) {
            self.up_at = now;
        }
        while let Some(Waiting { job, .. }) = self.queue.oldest() {
            let error = if now - self.up_at > OUTAGE {
                let kind = ErrorKind::Upstream {
                    status: 503,
                    retry_after: Some(1),
                };
                Error::new(
                    kind,
                    "no upstream of this model is up; see the server's log",
                )
            } else if now - job.arrived > self.settings.max_queue_time.as_secs_f64() {
                Error::expired()
            } else {
                return;
            };
            self.refuse(job.id, error);
        }
    }

    /// The request whose turn it is, and whether it has that turn for its age.
    fn next(&self, now: f64) -> Option<(&Waiting, Need, bool)> {
        if self.settings.policy != Policy::Adaptive {
            return Some((self.queue.oldest()?, Need::Usual, false));
        }
        let ttft = |waiting: &Waiting| waiting.job.targets.ttft.as_secs_f64();
        let is_aged = |late: &&Waiting| {
            now - late.job.arrived
                > (1.0 + FULL_AGE) * ttft(late).max(self.settings.targets.ttft.as_secs_f64())
        };
        if self.admitted + 1 >= AGED_TURN
            && let Some(aged) = self.queue.oldest_late(&self.shares).filter(is_aged)
        {
            return Some((aged, Need::Usual, true));
        }
        let first = self.queue.first(&self.shares)?;
        let need = if first.is_late
            || self
                .shares
                .rank(first.backlog.0, first.job.class)
                .over_share
        {
            Need::Spare
        } else if now > first.latest_start - URGENT_SHARE * ttft(first) {
            Need::Urgent
        } else {
            Need::Usual
        };
        Some((first, need, false))
    }

    /// Of the replicas with room: the one that has seen the most of the prompt, unless it is much the
    /// busier, and otherwise the least busy.
    fn place(&self, job: &Job, need: Need, now: f64) -> Result<(usize, Stream), Limit> {
        let avoided = if self.has_other_than(&job.tried) {
            &job.tried[..]
        } else {
            &[]
        };
        let (mut with_room, mut limit) = (Vec::new(), Limit::Demand);
        for (index, replica) in self.replicas.iter().enumerate() {
            if !replica.is_up() || avoided.contains(&index) {
                continue;
            }
            let (stream, expects_more) = (
                self.stream(replica, job),
                now - self.interactive_at < EXPECTING,
            );
            match replica.check_room(&stream, need, &self.settings, expects_more, now) {
                Ok(()) => with_room.push((index, stream, replica.batch.streams.len())),
                Err(cause) => limit = cause,
            }
        }
        let least = with_room.iter().map(|&(.., load)| load).min().unwrap_or(0);
        let best = with_room.into_iter().min_by_key(|&(index, _, load)| {
            let (replica, is_balanced) = (&self.replicas[index], load <= least + least / 4 + 2);
            let seen = Some(replica.seen(job)).filter(|&seen| is_balanced && seen >= LEAST_SEEN);
            (
                std::cmp::Reverse(seen.map(f64::to_bits)),
                load,
                replica.last_sent,
            )
        });
        best.map(|(index, stream, _)| (index, stream)).ok_or(limit)
    }
}
