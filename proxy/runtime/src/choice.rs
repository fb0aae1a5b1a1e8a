//! One choice of a request: it submits a sequence to the step loop, and turns its tokens into events.

use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use brim_accounting::{ChoiceUsage, Outcome};
use brim_backend::{ChoiceEvent, Delta, Echo, Error, Event, FinishReason, Logprob, SampledToken};
use brim_batcher::{Ending, Refusal, RequestId};
use brim_step::{Scored, TokenId};
use brim_text::{Detokenizer, GrammarMatcher, OutputParser, Tokenizer};
use brim_workers::Workers;
use tokio::sync::SetOnce;
use tokio::sync::mpsc::{self, error::SendTimeoutError};

use crate::handle::{Command, Output, READ_AHEAD, Sample, StepLoopHandle};
use crate::outcome::{self, Failure};
use crate::prepare::{Job, Prompt};

/// What a request's choices share.
pub struct Relay {
    pub job: Job,
    pub step_loop: Arc<StepLoopHandle>,
    pub tokenizer: Arc<Tokenizer>,
    pub workers: Workers,
    /// To the client.
    pub events: mpsc::Sender<ChoiceEvent>,
    pub reader_timeout: Duration,
    /// How many choices have not ended.
    pub open: AtomicUsize,
    /// The first failure, which ends every choice.
    pub failure: SetOnce<Failure>,
}

/// Why a choice wants no more tokens.
enum Abort {
    /// At a stop string, or after the only tool call that was allowed.
    Complete,
    /// Its tenant's budget has no room for another token.
    OutOfBudget,
    ClientLeft,
    ClientStalled,
    /// Other requests kept the whole answer from going on.
    Starved,
    Failed(Error),
}

pub struct Choice<'a> {
    pub usage: ChoiceUsage,
    /// The last choice to end keeps its finish here, to be sent with the receipt.
    pub held_finish: Option<(Delta, FinishReason)>,
    relay: &'a Relay,
    prompt: &'a Prompt,
    index: usize,
    detokenizer: Detokenizer,
    parser: Option<OutputParser>,
    matcher: Option<GrammarMatcher>,
    /// From the step loop, while that holds the sequence.
    outputs: Option<mpsc::Receiver<Output>>,
    abort: Option<Abort>,
}

impl<'a> Choice<'a> {
    pub fn new(relay: &'a Relay, index: usize, mut usage: ChoiceUsage) -> Self {
        let job = &relay.job;
        let prompt = &job.prompts[index / job.n];
        usage.tokens.prompt = prompt.request.prompt.len();
        usage.is_sibling = !index.is_multiple_of(job.n);
        let before = if job.is_new_turn {
            &[]
        } else {
            &prompt.request.prompt[..]
        };
        Self {
            usage,
            held_finish: None,
            relay,
            prompt,
            index,
            detokenizer: (relay.tokenizer.detokenizer(before, job.stop.clone()))
                .including_stop(job.include_stop),
            parser: job.parser.clone(),
            matcher: job.matcher.clone(),
            outputs: None,
            abort: None,
        }
    }

    pub async fn run(&mut self) {
        // The first choice is admitted for them all, so no refusal can follow a token. A prompt's other
        // choices wait until its first has computed it, and then share its blocks.
        if self.index > 0 {
            let leader = match self.usage.is_sibling {
                true => self.prompt,
                false => &self.relay.job.prompts[0],
            };
            tokio::select! {
                biased;
                _ = self.relay.failure.wait() => return,
                _ = leader.computed.wait() => {}
            }
        }
        let id = self.submit();
        let last = self.stream(id).await;
        let Some((delta, reason)) = self.end(last) else {
            return;
        };
        if self.relay.open.fetch_sub(1, Relaxed) == 1 {
            self.held_finish = Some((delta, reason));
            return;
        }
        let finish = Event::Finish {
            delta,
            reason,
            stop_string: self.stop_string(),
            usage: None,
        };
        if let Err(abort) = self.send(finish).await {
            self.abort = Some(abort);
            self.end(None);
        }
    }

    pub fn stop_string(&self) -> Option<String> {
        self.detokenizer.stopped_at()
    }

    /// Ends the choice without waiting for the step loop.
    pub fn abandon(&mut self) {
        if let Some(mut outputs) = self.outputs.take() {
            let last = std::iter::from_fn(|| outputs.try_recv().ok()).last();
            self.abort.get_or_insert(Abort::Failed(Error::stopping()));
            self.end(last);
        }
    }

    fn submit(&mut self) -> RequestId {
        let (mut request, id) = (self.prompt.request.clone(), self.relay.step_loop.new_id());
        let nth = (self.index % self.relay.job.n) as u64;
        request.id = id;
        request.sampling.seed = request.sampling.seed.wrapping_add(nth);
        request.extras.scores_prompt &= !self.usage.is_sibling;
        request.extras.is_admitted = self.index > 0;
        let (sender, outputs) = mpsc::channel(READ_AHEAD);
        self.outputs = Some(outputs);
        (self.relay.step_loop).send(Command::Submit(vec![(request, sender)]));
        id
    }

    /// Passes tokens on until the sequence ends. Gives the step loop's last output, if it sent one.
    async fn stream(&mut self, id: RequestId) -> Option<Output> {
        let relay = self.relay;
        let (mut prompt_logprobs, is_one_of_many) = (Vec::new(), relay.job.choices() > 1);
        let mut starved = pin!(relay.starved());
        loop {
            let (outputs, is_open) = (self.outputs.as_mut()?, self.abort.is_none());
            self.abort = tokio::select! {
                biased;
                output = outputs.recv() => match output {
                    // Tokens that were under way at an abort are waste.
                    Some(Output::Token { .. } | Output::PromptLogprobs(_)) if !is_open => continue,
                    Some(Output::PromptLogprobs(all)) => {
                        prompt_logprobs = all;
                        continue;
                    }
                    Some(Output::Token { .. }) if !self.usage.reserve_next_token() => Some(Abort::OutOfBudget),
                    Some(Output::Token { sample, at, is_end }) => {
                        let passed_on = async {
                            self.advance_grammar(id, sample.chosen.token, is_end).await?;
                            self.echo(&mut prompt_logprobs).await?;
                            self.send_token(sample, at, is_end).await
                        };
                        passed_on.await.err()
                    }
                    last => return last,
                },
                () = &mut starved, if is_open => Some(Abort::Starved),
                () = relay.events.closed(), if is_open => Some(Abort::ClientLeft),
                (_, error) = relay.failure.wait(), if is_open && is_one_of_many => Some(Abort::Failed(error.clone())),
            };
            if self.abort.is_some() {
                relay.step_loop.send(Command::Cancel(id));
            }
        }
    }

    /// Gives the step loop the mask for the token after this one.
    async fn advance_grammar(
        &mut self,
        id: RequestId,
        token: TokenId,
        is_end: bool,
    ) -> Result<(), Abort> {
        if let Some(mut matcher) = self.matcher.take().filter(|_| !is_end) {
            let step_loop = self.relay.step_loop.clone();
            let advance = move || {
                step_loop.send(Command::SetMask(id, matcher.advance(token)?));
                Ok(matcher)
            };
            let advanced = self.relay.workers.run_urgent(advance).await;
            self.matcher = Some(advanced.map_err(Abort::Failed)?);
        }
        Ok(())
    }

    /// At the first token, marks the prompt as computed, and echoes it if that was asked for.
    async fn echo(&mut self, logprobs: &mut Vec<Sample>) -> Result<(), Abort> {
        let (relay, prompt) = (self.relay, self.prompt);
        if self.usage.tokens.output > 0 {
            return Ok(());
        }
        if !self.usage.is_sibling {
            let (ids, logprobs) = (prompt.request.prompt.iter(), std::mem::take(logprobs));
            let echo = prompt.echo.clone().map(|text| Echo {
                text,
                tokens: ids.map(|&id| relay.tokenizer.token(id)).collect(),
                logprobs: logprobs
                    .iter()
                    .map(|sample| relay.spell(sample, usize::MAX))
                    .collect(),
            });
            let _ = prompt.computed.set(echo.map(Arc::new));
        }
        match prompt.computed.get() {
            Some(Some(echo)) => self.send(Event::Echo(echo.clone())).await,
            _ => Ok(()),
        }
    }

    async fn send_token(
        &mut self,
        sample: Sample,
        at: Duration,
        is_end: bool,
    ) -> Result<(), Abort> {
        let mut is_complete = false;
        if !self.relay.job.only_echoes {
            let Relay { job, tokenizer, .. } = self.relay;
            let token = sample.chosen.token;
            let is_hidden = !job.keep_special_tokens && tokenizer.shown_bytes(token).is_empty();
            let may_stop = self.usage.tokens.output + 1 >= self.prompt.request.min_tokens;
            let (text, stopped) = match (is_end && !job.include_stop, is_hidden) {
                (true, _) => self.detokenizer.push(&[], may_stop),
                (false, true) => self
                    .detokenizer
                    .push_hidden(tokenizer.bytes(token), may_stop),
                (false, false) => self.detokenizer.push(tokenizer.bytes(token), may_stop),
            };
            let delta = self.parse(text);
            is_complete = stopped || self.parser.as_ref().is_some_and(OutputParser::is_complete);
            let mut sampled = self.relay.spell(&sample, job.top_logprobs);
            sampled.chosen.token.is_special &= is_hidden;
            self.send(Event::Token(sampled, delta)).await?;
        }
        *self.relay.progressed() = Some(Instant::now());
        self.usage.tokens.output += 1;
        self.usage.pace.token(at);
        match is_complete {
            true => Err(Abort::Complete),
            false => Ok(()),
        }
    }

    fn parse(&mut self, content: String) -> Delta {
        match &mut self.parser {
            Some(parser) => parser.push(&content),
            None => Delta {
                content,
                ..Delta::default()
            },
        }
    }

    async fn send(&mut self, event: Event) -> Result<(), Abort> {
        // If the choice is abandoned during this wait, the client is the cause.
        self.abort = Some(Abort::ClientStalled);
        let (events, timeout) = (&self.relay.events, self.relay.reader_timeout);
        let sent = events.send_timeout(Ok((self.index, event)), timeout).await;
        self.abort = None;
        sent.map_err(|error| match error {
            SendTimeoutError::Closed(_) => Abort::ClientLeft,
            SendTimeoutError::Timeout(_) => Abort::ClientStalled,
        })
    }

    /// Gives the text that was held back and the finish reason, or else fails the whole request.
    fn end(&mut self, last: Option<Output>) -> Option<(Delta, FinishReason)> {
        self.outputs = None;
        let ending = match last {
            Some(Output::Ended { ending, priced }) => {
                self.usage.priced = *priced;
                Ok(ending)
            }
            Some(Output::Refused(refusal)) => Err(refusal),
            _ => Ok(Ending::Cancelled),
        };
        let outcome = self.relay.outcome(self.abort.take(), ending);
        let fail = |failure| drop(self.relay.failure.set(failure));
        let reached_length = outcome.map_err(fail).ok()? == Outcome::Length;
        let rest = self.detokenizer.flush();
        let mut delta = self.parse(rest);
        let has_called = (self.parser.as_mut()).is_some_and(|parser| parser.flush(&mut delta));
        let reason = match (reached_length, has_called) {
            (true, _) => FinishReason::Length,
            (false, true) => FinishReason::ToolCalls,
            (false, false) => FinishReason::Stop,
        };
        self.usage.finish_reason = Some(reason);
        Some((delta, reason))
    }
}

impl Relay {
    fn progressed(&self) -> MutexGuard<'_, Option<Instant>> {
        (self.job.progressed.lock()).unwrap_or_else(PoisonError::into_inner)
    }

    fn longest_pause(&self) -> Duration {
        outcome::longest_pause(self.job.prompts[0].request.class, &self.step_loop)
    }

    async fn starved(&self) {
        let limit = self.longest_pause();
        loop {
            let pause = self.progressed().map_or(Duration::ZERO, |at| at.elapsed());
            match limit.checked_sub(pause) {
                Some(left) => tokio::time::sleep(left).await,
                None => return,
            }
        }
    }

    /// Gives the token and its first `alternatives` their bytes.
    fn spell(&self, sample: &Sample, alternatives: usize) -> SampledToken {
        let spell = |scored: &Scored| Logprob {
            token: self.tokenizer.token(scored.token),
            logprob: scored.logprob,
        };
        SampledToken {
            chosen: spell(&sample.chosen),
            top: sample.top.iter().take(alternatives).map(spell).collect(),
        }
    }

    /// How a choice that has ended is booked. If it is no answer, also the error for the client.
    fn outcome(
        &self,
        abort: Option<Abort>,
        ending: Result<Ending, Refusal>,
    ) -> Result<Outcome, Failure> {
        let abort = if self.events.is_closed() {
            Some(Abort::ClientLeft)
        } else {
            abort
        };
        match (abort, ending) {
            (None, _) | (_, Err(_)) => outcome::of_ending(ending, &self.step_loop),
            (Some(Abort::ClientLeft), _) => Err(outcome::client_left()),
            (Some(Abort::ClientStalled), _) => {
                Err((Outcome::Stalled, Error::stalled(self.reader_timeout)))
            }
            (Some(Abort::Starved), _) => Err(outcome::starved(self.longest_pause())),
            (Some(Abort::Failed(error)), _) => Err((Outcome::Failed, error)),
            (Some(Abort::Complete), _) => Ok(Outcome::Stop),
            (Some(Abort::OutOfBudget), _) => Ok(Outcome::Length),
        }
    }
}
