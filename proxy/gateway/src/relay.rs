//! One task for each request. It carries tokens from the step thread to the caller as text, and
//! outlives the caller, so that the request's work is booked however it ends.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use brim_batcher::{Ending, Refusal};
use brim_step::TokenId;
use futures::future::join_all;
use tokio::sync::SetOnce;
use tokio::sync::mpsc::{self, error::SendTimeoutError};

use crate::answer::{Delivery, Echo, Output, Token};
use crate::books::Outcome;
use crate::error::{Error, Kind};
use crate::prepare::{Job, Prompt};
use crate::service::Service;
use crate::serving::{Command, READ_AHEAD, Report};
use crate::text::{Guide, Said, Splitter, TextStream};
use crate::ticket::{Served, Ticket};

pub async fn run(
    service: Arc<Service>,
    mut ticket: Ticket,
    job: Job,
    outputs: mpsc::Sender<Delivery>,
) {
    let count = job.prompts.len() * job.n;
    let relay = Relay {
        service: &service,
        job: &job,
        outputs,
        reader_timeout: ticket.settings.limits.reader_timeout,
        open: count.into(),
        failure: SetOnce::new(),
    };
    let mut choices: Vec<_> = (0..count)
        .map(|index| Choice::new(&relay, index, ticket.unserved()))
        .collect();
    // A step that never ends must not keep the server from stopping.
    let was_abandoned = tokio::select! {
        biased;
        _ = join_all(choices.iter_mut().map(Choice::run)) => false,
        _ = ticket.closing.wait_for(|&is_closing| is_closing) => true,
    };
    if was_abandoned {
        choices.iter_mut().for_each(Choice::abandon);
    }

    let mut served: Vec<_> = choices.iter().map(|choice| choice.served).collect();
    let last = choices
        .iter_mut()
        .find_map(|choice| Some((choice.index, choice.untold.take()?)));
    let was_cut_short = choices.iter().any(|choice| choice.was_cut_short);
    drop(choices);
    let delivery = match (relay.failure.get().cloned(), last) {
        (None, Some((index, (said, reason)))) => {
            let outcome = if was_cut_short {
                Outcome::Length
            } else {
                Outcome::Stop
            };
            let bill = Some(Box::new(ticket.settle(outcome, &served).await));
            Ok((index, Output::End { said, reason, bill }))
        }
        (failure, _) => {
            let (outcome, error) = failure.unwrap_or((Outcome::Failed, Error::stopping()));
            served
                .iter_mut()
                .filter(|_| !job.streamed)
                .for_each(|served| served.tokens.output = 0);
            ticket.settle(outcome, &served).await;
            Err(error)
        }
    };
    // A stalled reader learns why it was dropped if it ever reads again.
    let _ = relay
        .outputs
        .send_timeout(delivery, crate::LAST_CHANCE)
        .await;
}

/// What a request's choices share.
struct Relay<'a> {
    service: &'a Service,
    job: &'a Job,
    outputs: mpsc::Sender<Delivery>,
    reader_timeout: Duration,
    /// Choices that have not ended.
    open: AtomicUsize,
    /// The first, which ends every choice.
    failure: SetOnce<(Outcome, Error)>,
}

/// Why a choice wants no more tokens.
enum Cut {
    /// At a stop string, or after the only call that was allowed.
    Complete,
    CallerLeft,
    CallerStalled,
    Failed(Error),
}

struct Choice<'a> {
    relay: &'a Relay<'a>,
    prompt: &'a Prompt,
    index: usize,
    text: TextStream,
    splitter: Option<Splitter>,
    guide: Option<Guide>,
    reports: Option<mpsc::Receiver<Report>>,
    cut: Option<Cut>,
    served: Served,
    was_cut_short: bool,
    /// The last choice's end waits for the receipt.
    untold: Option<(Said, &'static str)>,
}

impl<'a> Choice<'a> {
    fn new(relay: &'a Relay, index: usize, mut served: Served) -> Self {
        let job = relay.job;
        let prompt = &job.prompts[index / job.n];
        served.tokens.prompt = prompt.request.prompt.len();
        served.is_sibling = !index.is_multiple_of(job.n);
        let before = if job.is_chat {
            &[]
        } else {
            &prompt.request.prompt[..]
        };
        Self {
            relay,
            prompt,
            index,
            text: relay.service.text.stream_after(before, job.stop.clone()),
            splitter: job.splitter.clone(),
            guide: job.guide.clone(),
            reports: None,
            cut: None,
            served,
            was_cut_short: false,
            untold: None,
        }
    }

    async fn run(&mut self) {
        let Relay {
            service,
            job,
            outputs,
            failure,
            ..
        } = self.relay;
        if self.served.is_sibling {
            tokio::select! {
                biased;
                _ = failure.wait() => return,
                _ = self.prompt.computed.wait() => {}
            }
        }
        let mut request = self.prompt.request.clone();
        let id = service.next_id.fetch_add(1, Relaxed);
        request.id = id;
        request.sampling.seed = request
            .sampling
            .seed
            .wrapping_add((self.index % job.n) as u64);
        request.extras.scores_prompt &= !self.served.is_sibling;
        let (sender, reports) = mpsc::channel(READ_AHEAD);
        self.reports = Some(reports);
        // If the step thread is gone, the command is dropped and `reports` closes.
        let _ = service
            .commands
            .send(Command::Submit(request.into(), sender));

        let (mut scores, has_company) = (Vec::new(), job.n * job.prompts.len() > 1);
        let last = loop {
            let (Some(reports), is_open) = (&mut self.reports, self.cut.is_none()) else {
                return;
            };
            self.cut = tokio::select! {
                biased;
                report = reports.recv() => match report {
                    // Tokens that were under way when the answer was cut are waste.
                    Some(Report::Token { .. } | Report::Scores(_)) if !is_open => continue,
                    Some(Report::Scores(all)) => {
                        scores = all;
                        continue;
                    }
                    Some(Report::Token { sampled, at, is_end }) => {
                        let steered = async {
                            self.steer(id, sampled.chosen.token, is_end).await?;
                            self.echo(&mut scores).await?;
                            self.pass_on(sampled, at, is_end).await
                        };
                        steered.await.err()
                    }
                    last => break last,
                },
                () = outputs.closed(), if is_open => Some(Cut::CallerLeft),
                (_, error) = failure.wait(), if is_open && has_company => Some(Cut::Failed(error.clone())),
            };
            if self.cut.is_some() {
                let _ = service.commands.send(Command::Cancel(id));
            }
        };
        let Some((said, reason)) = self.end(last) else {
            return;
        };
        if self.relay.open.fetch_sub(1, Relaxed) == 1 {
            self.untold = Some((said, reason));
        } else if let Err(cut) = self
            .send(Output::End {
                said,
                reason,
                bill: None,
            })
            .await
        {
            self.cut = Some(cut);
            self.end(None);
        }
    }

    /// Gives the step thread the mask for the token after this one.
    async fn steer(&mut self, id: u64, token: TokenId, is_end: bool) -> Result<(), Cut> {
        if let Some(mut guide) = self.guide.take().filter(|_| !is_end) {
            let commands = self.relay.service.commands.clone();
            let steer = move || {
                let _ = commands.send(Command::Guide(id, guide.after(token)?));
                Ok(guide)
            };
            self.guide = Some(
                self.relay
                    .service
                    .off_thread_first(steer)
                    .await
                    .map_err(Cut::Failed)?,
            );
        }
        Ok(())
    }

    async fn echo(&mut self, scores: &mut Vec<Token>) -> Result<(), Cut> {
        let Prompt {
            request,
            echo,
            computed,
        } = self.prompt;
        if self.served.tokens.output > 0 {
            return Ok(());
        }
        if !self.served.is_sibling {
            let echo = echo.clone().map(|text| Echo {
                text,
                tokens: request.prompt.clone(),
                scores: std::mem::take(scores),
            });
            let _ = computed.set(echo.map(Arc::new));
        }
        match computed.get() {
            Some(Some(echo)) => self.send(Output::Echo(echo.clone())).await,
            _ => Ok(()),
        }
    }

    async fn pass_on(&mut self, sampled: Token, at: Duration, is_end: bool) -> Result<(), Cut> {
        let mut is_complete = false;
        if !self.relay.job.only_echoes {
            let bytes = if is_end {
                &[]
            } else {
                self.relay.service.text.shown_bytes(sampled.chosen.token)
            };
            let (text, stopped) = self.text.push(
                bytes,
                self.served.tokens.output + 1 >= self.prompt.request.min_tokens,
            );
            let said = self.split(text);
            is_complete = stopped || self.splitter.as_ref().is_some_and(Splitter::is_complete);
            self.send(Output::Token(sampled, said)).await?;
        }
        self.served.tokens.output += 1;
        self.served.pace.token(at);
        if is_complete {
            Err(Cut::Complete)
        } else {
            Ok(())
        }
    }

    fn split(&mut self, content: String) -> Said {
        match &mut self.splitter {
            Some(splitter) => splitter.push(&content),
            None => Said {
                content,
                ..Said::default()
            },
        }
    }

    async fn send(&mut self, output: Output) -> Result<(), Cut> {
        // It stands if the server stops during the wait.
        self.cut = Some(Cut::CallerStalled);
        let sent = self
            .relay
            .outputs
            .send_timeout(Ok((self.index, output)), self.relay.reader_timeout)
            .await;
        self.cut = None;
        sent.map_err(|error| match error {
            SendTimeoutError::Closed(_) => Cut::CallerLeft,
            SendTimeoutError::Timeout(_) => Cut::CallerStalled,
        })
    }

    fn abandon(&mut self) {
        if let Some(mut reports) = self.reports.take() {
            let last = std::iter::from_fn(|| reports.try_recv().ok()).last();
            self.cut.get_or_insert(Cut::Failed(Error::stopping()));
            self.end(last);
        }
    }

    /// Gives its last words and finish reason, or else fails the request.
    fn end(&mut self, last: Option<Report>) -> Option<(Said, &'static str)> {
        self.reports = None;
        let ending = match last {
            Some(Report::Ended { ending, tab }) => {
                self.served.tab = *tab;
                Ok(ending)
            }
            Some(Report::Refused(refusal)) => Err(refusal),
            _ => Ok(Ending::Cancelled),
        };
        let cut = self.cut.take();
        let failure = |failure| drop(self.relay.failure.set(failure));
        self.was_cut_short =
            self.relay.judge(cut, ending).map_err(failure).ok()? == Outcome::Length;
        let rest = self.text.flush();
        let mut said = self.split(rest);
        let has_called = self
            .splitter
            .as_mut()
            .is_some_and(|splitter| splitter.flush(&mut said));
        let reason = match (self.was_cut_short, has_called) {
            (true, _) => "length",
            (false, true) => "tool_calls",
            (false, false) => "stop",
        };
        Some((said, reason))
    }
}

impl Relay<'_> {
    /// How a choice is booked, with the caller's error if it is no answer.
    fn judge(
        &self,
        cut: Option<Cut>,
        ending: Result<Ending, Refusal>,
    ) -> Result<Outcome, (Outcome, Error)> {
        let cut = if self.outputs.is_closed() {
            Some(Cut::CallerLeft)
        } else {
            cut
        };
        let failed = |outcome, message: &str| Err((outcome, Error::new(Kind::Failed, message)));
        let refused = |refusal| Err((Outcome::Refused, Error::refused("prompt", refusal)));
        match (cut, ending) {
            (_, Err(refusal)) => refused(refusal),
            (Some(Cut::CallerLeft), _) => failed(Outcome::Cancelled, "the client left"),
            (Some(Cut::CallerStalled), _) => failed(
                Outcome::Stalled,
                &format!(
                    "the client read nothing for {:?}, so its request was dropped",
                    self.reader_timeout
                ),
            ),
            (Some(Cut::Failed(error)), _) => Err((Outcome::Failed, error)),
            (Some(Cut::Complete), _) | (None, Ok(Ending::EndToken)) => Ok(Outcome::Stop),
            (None, Ok(Ending::Length)) => Ok(Outcome::Length),
            (None, Ok(Ending::Cancelled)) => Err((Outcome::Failed, Error::stopping())),
            (None, Ok(Ending::Displaced)) => refused(Refusal::QueueFull {
                max_queue: self.service.settings().batching.max_queue,
            }),
            (None, Ok(Ending::Expired)) => {
                let message = "the request waited longer than batching.max_queue_ms for its turn; try again later";
                Err((Outcome::Expired, Error::new(Kind::Expired, message)))
            }
            (None, Ok(Ending::Crashed)) => failed(
                Outcome::Failed,
                "the engine crashed twice on this request alone; see the server's log",
            ),
            (None, Ok(Ending::Failed)) => failed(
                Outcome::Failed,
                "the engine failed, or the model's output was not finite; see the server's log",
            ),
        }
    }
}
