//! One task for each request. It carries tokens from the step thread to the caller as text, and
//! outlives the caller, so that the request is booked exactly once however it ends.

use std::sync::Arc;

use brim_batcher::{Ending, Refusal, Request};
use brim_meter::{Biller, Pace, Targets, Tokens};
use tokio::sync::mpsc::{self, error::SendTimeoutError};

use crate::books::Outcome;
use crate::error::{Error, Kind};
use crate::service::{Finish, Output, Service, Token, Usage, stopping};
use crate::serving::{Command, READ_AHEAD, Report};
use crate::text::TextStream;

pub struct Relay {
    pub service: Arc<Service>,
    /// The response's id.
    pub name: String,
    pub tenant: Arc<str>,
    pub targets: Targets,
    pub outputs: mpsc::Sender<Result<Output, Error>>,
    pub text: TextStream,
    pub pace: Pace,
    pub streamed: bool,
}

/// Why the relay wants no more tokens.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Cut {
    StopString,
    CallerLeft,
    CallerStalled,
}

impl Relay {
    pub async fn run(mut self, request: Request) {
        let (id, prompt, min_tokens) = (request.id, request.prompt.len(), request.min_tokens);
        let (sender, mut reports) = mpsc::channel(READ_AHEAD);
        // If the step thread is gone, the command is dropped and `reports` closes.
        let _ = self.service.commands.send(Command::Submit(request, sender));

        let (mut delivered, mut cut) = (0, None);
        let last = loop {
            cut = tokio::select! {
                report = reports.recv() => match report {
                    // Tokens that were under way when the relay cut the answer are waste.
                    Some(Report::Token { .. }) if cut.is_some() => continue,
                    Some(Report::Token { sampled, at, is_end }) => {
                        let bytes = if is_end { &[] } else { self.service.text.shown_bytes(sampled.chosen.token) };
                        let (text, stopped) = self.text.push(bytes, delivered + 1 >= min_tokens);
                        self.send(Token { sampled, text }).await.or_else(|| {
                            delivered += 1;
                            self.pace.token(at);
                            stopped.then_some(Cut::StopString)
                        })
                    }
                    last => break last,
                },
                () = self.outputs.closed(), if cut.is_none() => Some(Cut::CallerLeft),
            };
            if cut.is_some() {
                let _ = self.service.commands.send(Command::Cancel(id));
            }
        };

        let last = self.settle(
            last,
            cut,
            Tokens {
                prompt,
                cached: 0,
                output: delivered,
            },
        );
        // A stalled reader learns why it was dropped if it ever reads again.
        let _ = self
            .outputs
            .send_timeout(last.map(Output::Finish), crate::LAST_CHANCE)
            .await;
    }

    async fn send(&self, token: Token) -> Option<Cut> {
        let timeout = self.service.settings().reader_timeout;
        match self
            .outputs
            .send_timeout(Ok(Output::Token(token)), timeout)
            .await
        {
            Ok(()) => None,
            Err(SendTimeoutError::Closed(_)) => Some(Cut::CallerLeft),
            Err(SendTimeoutError::Timeout(_)) => Some(Cut::CallerStalled),
        }
    }

    fn settle(
        &mut self,
        last: Option<Report>,
        cut: Option<Cut>,
        mut tokens: Tokens,
    ) -> Result<Finish, Error> {
        let (Service { books, engine, .. }, settings) = (&*self.service, self.service.settings());
        let (ending, tab, step_time) = match last {
            Some(Report::Ended {
                ending,
                tab,
                step_time,
            }) => (ending, tab, step_time),
            Some(Report::Refused(refusal)) => {
                books.requests.outcome(&self.tenant, Outcome::Refused);
                return Err(Error::refused("prompt", refusal));
            }
            _ => {
                books.requests.outcome(&self.tenant, Outcome::Failed);
                return Err(stopping());
            }
        };
        let cut = if self.outputs.is_closed() {
            Some(Cut::CallerLeft)
        } else {
            cut
        };
        let failed = |message: String| Err(Error::new(Kind::Failed, message));
        let (outcome, reason) = match (cut, ending) {
            (Some(Cut::CallerLeft), _) => (Outcome::Cancelled, failed("the client left".into())),
            (Some(Cut::CallerStalled), _) => {
                let waited = settings.reader_timeout;
                (
                    Outcome::Stalled,
                    failed(format!(
                        "the client read nothing for {waited:?}, so its request was dropped"
                    )),
                )
            }
            (Some(Cut::StopString), _) | (None, Ending::EndToken) => (Outcome::Stop, Ok("stop")),
            (None, Ending::Length) => (Outcome::Length, Ok("length")),
            (None, Ending::Cancelled) => (Outcome::Failed, Err(stopping())),
            (None, Ending::Displaced) => {
                let max_queue = settings.batching.max_queue;
                (
                    Outcome::Refused,
                    Err(Error::refused("prompt", Refusal::QueueFull { max_queue })),
                )
            }
            (None, Ending::Expired) => {
                let message = "the request waited longer than batching.max_queue_ms for its turn; try again later";
                (Outcome::Expired, Err(Error::new(Kind::Expired, message)))
            }
            (None, Ending::Failed) => {
                let message =
                    "the engine failed, or the model's output was not finite; see the server's log";
                (Outcome::Failed, failed(message.into()))
            }
        };

        tokens.cached = tab.cached_tokens;
        if reason.is_err() && !self.streamed {
            tokens.output = 0;
        }
        let biller = Biller {
            shape: engine.shape,
            prices: settings.prices,
            limits: settings.batching.limits(engine.capacity),
        };
        let mut receipt = biller.receipt(tokens, &tab, (&self.pace, self.targets), &step_time);
        receipt.targets_met &= reason.is_ok();
        let usage = Usage {
            tokens,
            cost: tab.cost,
            receipt,
        };
        books.request(&self.tenant, outcome, &usage, &self.pace);
        tracing::info!(
            id = %self.name,
            tenant = ?self.tenant,
            outcome = %outcome.name(),
            prompt_tokens = tokens.prompt,
            cached_tokens = tokens.cached,
            completion_tokens = tokens.output,
            ttft_ms = usage.receipt.ttft_ms,
            tpot_ms = usage.receipt.tpot_ms,
            cost = format_args!("{:.3e}", usage.cost),
            "request ended"
        );
        Ok(Finish {
            reason: reason?,
            text: self.text.flush(),
            usage,
        })
    }
}
