//! One task for each request. It waits for a replica, sends the request, passes the answer back and books
//! it. It outlives the client, so that the work is booked however the request ends.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use brim_accounting::{ChoiceUsage, Outcome, RequestTracker};
use brim_backend::{ChoiceEvent, Error, ErrorKind, FinishReason, LAST_EVENT_TIMEOUT};
use brim_meter::{PricedUsage, Tokens, Work, ratio};
use brim_schedule::{Ending, Health, Job};
use brim_step::ModelShape;
use reqwest::Response;
use reqwest::header::CONTENT_TYPE;
use tokio::sync::mpsc::{
    self,
    error::{SendTimeoutError, TrySendError},
};
use tokio::time::{Instant, sleep_until, timeout};

use crate::reply::{Asked, Reply};
use crate::server::Server;
use crate::shared::Shared;
use crate::tally::{Counted, Tally};
use crate::wire::{Chunk, MAX_BYTES, Outgoing, SseReader, as_chunk, broken};

const ATTEMPTS: usize = 4;
/// As long as OpenAI's clients wait.
const LONGEST_SILENCE: Duration = Duration::from_secs(600);
/// With no other replica to go to, a request gives a frozen one this long to come back.
const PATIENCE_IF_ALONE: Duration = Duration::from_secs(55);
const LOOK_AGAIN: Duration = Duration::from_millis(250);

/// Why an attempt gave no answer.
enum Failure {
    /// The upstream's own error.
    Refused(Error),
    /// It could not be reached, or broke off.
    Lost(Error),
    /// No other attempt would do better.
    Final(Outcome, Error),
}

pub struct Relay {
    pub shared: Arc<Shared>,
    pub outgoing: Outgoing,
    pub asked: Asked,
    pub job: Job,
    /// To the client.
    pub events: mpsc::Sender<ChoiceEvent>,
    /// A guess, until the upstream gives a count.
    pub prompt_tokens: usize,
    /// The output tokens that its tenant's budgets are known to have room for.
    pub reserved_tokens: usize,
    pub usage: ChoiceUsage,
    pub tally: Tally,
    pub reply: Reply,
    /// Whether the client has any of the answer.
    pub has_sent: bool,
    /// Its last replica, and what all of its attempts have used.
    pub used: Option<(usize, PricedUsage)>,
}

impl Relay {
    pub async fn run(mut self, mut tracker: RequestTracker) {
        let (mut stopping, events) = (self.shared.stopping.subscribe(), self.events.clone());
        let request_id = tracker.id().simple().to_string();
        let result = tokio::select! {
            biased;
            result = self.attempts(&request_id) => result,
            () = events.closed() => Err((Outcome::Cancelled, Error::new(ErrorKind::Failed, "the client left"))),
            _ = stopping.wait_for(|&is_stopping| is_stopping) => Err((Outcome::Failed, Error::stopping())),
            // A model that a reload has removed is not told to stop.
            () = tracker.abandoned() => Err((Outcome::Failed, Error::stopping())),
        };
        let reached_length = self
            .tally
            .choices
            .iter()
            .any(|choice| choice.finish_reason == Some(FinishReason::Length));
        let outcome = match &result {
            Ok(()) if reached_length => Outcome::Length,
            Ok(()) => Outcome::Stop,
            Err((outcome, _)) => *outcome,
        };
        let used = self.close(outcome, &mut tracker);
        if let Err((_, error)) = &result {
            tracker.refuse(outcome, error);
        }
        drop(stopping);
        let usage = tracker.finish(outcome, &used).await;
        let last = result
            .map(|()| self.reply.finish(usage))
            .map_err(|(_, error)| error);
        // A stalled client learns why it was dropped if it ever reads again.
        let _ = events.send_timeout(last, LAST_EVENT_TIMEOUT).await;
    }

    async fn attempts(&mut self, request_id: &str) -> Result<(), (Outcome, Error)> {
        loop {
            let replica = self.turn().await?;
            let (error, is_lost) = match self.attempt(replica, request_id).await {
                Ok(()) => return Ok(()),
                Err(Failure::Final(outcome, error)) => return Err((outcome, error)),
                Err(Failure::Lost(error)) => (error, true),
                Err(Failure::Refused(error)) => (error, false),
            };
            let outcome = match error.kind {
                ErrorKind::Upstream {
                    status: 429 | 503, ..
                } => Outcome::Refused,
                ErrorKind::Upstream {
                    status: 400..500, ..
                } => return Err((Outcome::Invalid, error)),
                _ => Outcome::Failed,
            };
            self.job.tried.push(replica);
            let may_do_better = is_lost || self.shared.scheduler().has_other_than(&self.job.tried);
            if self.has_sent || self.job.tried.len() == ATTEMPTS || !may_do_better {
                return Err((
                    if self.has_sent {
                        Outcome::Failed
                    } else {
                        outcome
                    },
                    error,
                ));
            }
            self.leave(&Ending {
                has_failed: true,
                flops: Some(0),
                ..Ending::default()
            });
            self.tally = Tally::new(
                self.outgoing.prompts,
                self.outgoing.n,
                self.usage.pace.arrived(),
            );
            self.reply = Reply::new(&self.asked);
        }
    }

    /// Waits in the queue, and gives the number of its replica.
    async fn turn(&self) -> Result<usize, (Outcome, Error)> {
        let now = self.shared.now().as_secs_f64();
        let turn = self.shared.scheduler().submit(self.job.clone(), now);
        turn.await
            .unwrap_or(Err(Error::stopping()))
            .map_err(|error| match error.kind {
                ErrorKind::Expired => (Outcome::Expired, error),
                ErrorKind::QueueFull | ErrorKind::Overloaded(_) => (Outcome::Refused, error),
                _ => (Outcome::Failed, error),
            })
    }

    /// Dropping it closes the connection, which cancels the upstream's work.
    async fn attempt(&mut self, replica: usize, request_id: &str) -> Result<(), Failure> {
        let shared = self.shared.clone();
        let (server, facts) = (
            &shared.links[replica].server,
            shared.links[replica].facts.borrow().clone(),
        );
        let facts = facts.ok_or_else(|| Failure::Lost(broken("has not said what it serves")))?;
        let tenant =
            (!shared.settings.borrow().tenants.is_empty()).then_some(&*self.job.tenant.name);
        let request = server
            .client
            .post(self.outgoing.route(), self.outgoing.body(&facts, tenant));
        let exchange = async {
            let response = timeout(
                LONGEST_SILENCE,
                request.header("x-request-id", request_id).send(),
            )
            .await;
            let response = response.map_err(|_| silent())?.map_err(|error| {
                let is_down = error.is_connect();
                let error = server.client.lost("can't be reached", error);
                if is_down {
                    server.set_health(Health::Down, &error.message);
                }
                Failure::Lost(error)
            })?;
            let response = server
                .client
                .checked(response)
                .await
                .map_err(Failure::Refused)?;
            self.pass_on(replica, server, response).await
        };
        let has_somewhere_to_go = async {
            server.frozen_for(Duration::ZERO).await;
            while !shared.scheduler().has_other_than(&[replica]) {
                tokio::time::sleep(LOOK_AGAIN).await;
                server.frozen_for(Duration::ZERO).await;
            }
        };
        tokio::select! {
            biased;
            result = exchange => return result,
            () = has_somewhere_to_go => {}
            () = server.frozen_for(PATIENCE_IF_ALONE) => {}
        }
        Err(Failure::Lost(broken("stopped answering")))
    }

    async fn pass_on(
        &mut self,
        replica: usize,
        server: &Server,
        mut response: Response,
    ) -> Result<(), Failure> {
        let content_type = response
            .headers()
            .get(CONTENT_TYPE)
            .map_or(&[][..], |value| value.as_bytes());
        if self.outgoing.pooling.is_some() || !content_type.starts_with(b"text/event-stream") {
            let body = timeout(LONGEST_SILENCE, server.client.read(response, MAX_BYTES)).await;
            let body = body.map_err(|_| silent())?.map_err(Failure::Lost)?;
            let chunk = self.whole(&body).map_err(Failure::Refused)?;
            self.take(replica, server, &chunk)
                .map_err(Failure::Refused)?;
            return self.end(true).await;
        }
        let (mut reader, mut is_done, mut heard) = (SseReader::default(), false, Instant::now());
        // It is set again only when it runs out, which is cheaper than for every chunk.
        let mut silence = pin!(sleep_until(heard + LONGEST_SILENCE));
        while !is_done {
            let piece = tokio::select! {
                biased;
                piece = response.chunk() => piece.map_err(|error| Failure::Lost(server.client.lost("broke off", error)))?,
                () = &mut silence => match heard.elapsed() < LONGEST_SILENCE {
                    true => { silence.as_mut().reset(heard + LONGEST_SILENCE); continue }
                    false => return Err(silent()),
                },
            };
            let mut take = |data: &[u8]| {
                heard = Instant::now();
                server.heard(heard);
                is_done |= data == b"[DONE]";
                if is_done {
                    Ok(())
                } else {
                    self.take(replica, server, data)
                }
            };
            // The last event may lack its blank line.
            let read = reader.read(piece.as_deref().unwrap_or(b"\n\n"), &mut take);
            match (read, piece) {
                (Ok(()), Some(_)) => self.flush().await?,
                (Ok(()), None) => break,
                (Err(error), None) => return Err(Failure::Lost(error)),
                (Err(error), Some(_)) if !self.has_sent => return Err(Failure::Refused(error)),
                (Err(error), Some(_)) => {
                    return self.flush().await.and(Err(Failure::Refused(error)));
                }
            }
            if !is_done && !self.has_budget() {
                return self.cut_short(replica, server).await;
            }
        }
        // Reading to the end lets the connection be used again.
        tokio::spawn(timeout(Duration::from_secs(1), async move {
            response.chunk().await.is_ok()
        }));
        self.end(is_done).await
    }

    /// A response that was not streamed, as one chunk.
    fn whole(&mut self, body: &[u8]) -> Result<Vec<u8>, Error> {
        let Some(pooling) = self.outgoing.pooling else {
            return Ok(as_chunk(body).unwrap_or_default());
        };
        let (vectors, chunk) = pooling.read(body)?;
        self.reply.set_vectors(vectors);
        Ok(chunk.into())
    }

    fn take(&mut self, replica: usize, server: &Server, json: &[u8]) -> Result<(), Error> {
        let chunk = Chunk::parse(json)?;
        if chunk.is_error() {
            return Err(server
                .client
                .refusal(None, None, &String::from_utf8_lossy(json)));
        }
        let now = self.shared.now();
        let progress = self.tally.add(&chunk, now)?;
        self.shared
            .scheduler()
            .observe(replica, self.job.id, progress, now.as_secs_f64());
        self.reply.add(&chunk, progress.open_choices == 0);
        Ok(())
    }

    /// `is_done` says that the upstream marked the end itself.
    async fn end(&mut self, is_done: bool) -> Result<(), Failure> {
        self.reply.end();
        match self.tally.is_finished() || is_done && self.tally.has_output() {
            true => self.flush().await,
            false => Err(Failure::Lost(broken(
                "ended its stream before the answer's end",
            ))),
        }
    }

    /// Nothing goes to the client before the first token, so that until then another replica can take over.
    async fn flush(&mut self) -> Result<(), Failure> {
        if !self.has_sent && !self.tally.has_output() {
            // Only an upstream that sends nothing but chatter could fill this.
            self.reply.ready.truncate(self.events.max_capacity());
            return Ok(());
        }
        for event in self.reply.ready.drain(..) {
            self.has_sent = true;
            let Err(TrySendError::Full(event)) = self.events.try_send(Ok(event)) else {
                continue;
            };
            let patience = self.shared.settings.borrow().reader_timeout;
            if let Err(SendTimeoutError::Timeout(_)) =
                self.events.send_timeout(event, patience).await
            {
                return Err(Failure::Final(Outcome::Stalled, Error::stalled(patience)));
            }
        }
        Ok(())
    }

    /// Whether the tenant's budgets have room for one more token.
    fn has_budget(&mut self) -> bool {
        let output = self.tally.choices.iter().map(|choice| choice.tokens).sum();
        self.usage.tokens.output = output;
        output < self.reserved_tokens || self.tally.is_finished() || self.usage.reserve_next_token()
    }

    /// Ends the answer as if it had reached its `max_tokens`.
    async fn cut_short(&mut self, replica: usize, server: &Server) -> Result<(), Failure> {
        let (object, field, empty) = match self.outgoing.is_chat {
            true => ("chat.completion.chunk", "delta", serde_json::json!({})),
            false => ("text_completion", "text", "".into()),
        };
        let open = self
            .tally
            .choices
            .iter()
            .enumerate()
            .filter(|(_, choice)| choice.finish_reason.is_none());
        let ended =
            |index| serde_json::json!({"index": index, field: empty, "finish_reason": "length"});
        let choices = Vec::from_iter(open.map(|(index, _)| ended(index)));
        let created = std::time::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .as_secs();
        let chunk = serde_json::json!({"id": "", "object": object, "created": created, "model": "", "choices": choices});
        self.take(replica, server, chunk.to_string().as_bytes())
            .map_err(Failure::Lost)?;
        self.end(true).await
    }

    /// Takes it out of the queue or its replica, and adds up what it used there.
    fn leave(&mut self, ending: &Ending) {
        let now = self.shared.now().as_secs_f64();
        if let Some((replica, mut priced)) = self.shared.scheduler().leave(self.job.id, ending, now)
        {
            let earlier = self.used.map(|(_, earlier)| earlier).unwrap_or_default();
            priced.cost += earlier.cost;
            priced.prices = earlier.prices.and(priced.prices);
            priced.joules += earlier.joules;
            priced.usage.device_seconds += earlier.usage.device_seconds;
            priced.usage.unbatched_seconds += earlier.usage.unbatched_seconds;
            self.used = Some((replica, priced));
        }
    }

    /// Gives what each choice used. The tracker gets the books and the shape of the replica that had it.
    fn close(&mut self, outcome: Outcome, tracker: &mut RequestTracker) -> Vec<ChoiceUsage> {
        let Counted {
            tokens,
            has_counts,
            has_cached,
        } = self.tally.counted(self.prompt_tokens);
        let (by_choice, n) = (self.tally.by_choice(tokens), self.outgoing.n);
        let is_answer = matches!(outcome, Outcome::Stop | Outcome::Length);
        // An upstream gives no length for each input, which the FLOPs of attention depend on.
        let is_pooled = self.outgoing.pooling.is_some();
        let is_countable = !is_pooled && (has_counts || tokens.output == 0);
        let shape = self
            .shared
            .links
            .iter()
            .find_map(|link| Some(link.facts.borrow().as_ref()?.shape));
        tracker.shape = shape
            .filter(|_| is_countable)
            .unwrap_or(ModelShape::UNKNOWN);
        // A later choice of a prompt finds all of it computed.
        let own = |index: usize, tokens: Tokens| Tokens {
            cached: if index.is_multiple_of(n) {
                tokens.cached
            } else {
                tokens.prompt
            },
            ..tokens
        };
        let flops = |(index, &tokens): (usize, &Tokens)| {
            Work::of_request(own(index, tokens))
                .within(tracker.shape.window)
                .flops(&tracker.shape)
        };
        let flops = Vec::from_iter(by_choice.iter().enumerate().map(flops));
        self.leave(&Ending {
            tokens,
            has_counts,
            has_cached,
            flops: tracker.shape.is_known().then(|| flops.iter().sum()),
            is_answer,
            is_pooled,
            has_failed: !is_answer && !matches!(outcome, Outcome::Cancelled | Outcome::Stalled),
        });
        let (replica, all) = self.used.unwrap_or_default();
        tracker.move_to(&self.shared.links[replica].books);

        let output: usize = by_choice.iter().map(|tokens| tokens.output).sum();
        let usage = |(index, mut tokens): (usize, Tokens)| {
            let (mut usage, tally) = (self.usage.clone(), &self.tally.choices[index]);
            let share = ratio(tokens.output as f64, output as f64).unwrap_or(f64::from(index == 0));
            usage.priced = PricedUsage {
                cost: share * all.cost,
                joules: share * all.joules,
                ..all
            };
            let counted = &mut usage.priced.usage;
            counted.device_seconds *= share;
            counted.unbatched_seconds *= share;
            counted.flops = flops[index];
            counted.cached_tokens = own(index, tokens).cached;
            // A prompt that was left halfway is charged whole, since no upstream says how far it got.
            let has_run = tokens.output > 0 || counted.device_seconds > 0.0;
            counted.computed_tokens = if has_run {
                (tokens.prompt + tokens.output.saturating_sub(1)).max(1)
            } else {
                0
            };
            // A client that waited for the whole answer got none of it.
            if !is_answer && !self.asked.is_streamed {
                tokens.output = 0;
            }
            (usage.tokens, usage.pace, usage.finish_reason) =
                (tokens, tally.pace, tally.finish_reason);
            usage.is_sibling = !index.is_multiple_of(n);
            usage
        };
        let all = by_choice.iter().copied().enumerate().map(usage);
        // An upstream may ignore `n`.
        all.filter(|usage| !usage.is_sibling || usage.priced.usage.computed_tokens > 0)
            .collect()
    }
}

fn silent() -> Failure {
    Failure::Final(
        Outcome::Failed,
        broken(format!("sent nothing for {LONGEST_SILENCE:?}")),
    )
}
