//! One task for each request. It carries tokens from the step thread to the caller as text, and
//! outlives the caller, so that the request's work is booked however it ends.

use std::sync::Arc;

use brim_batcher::{Ending, Refusal, Request};
use brim_meter::Tab;
use tokio::sync::mpsc::{self, error::SendTimeoutError};

use crate::books::Outcome;
use crate::error::{Error, Kind};
use crate::service::{Finish, Output, Service, Token, stopping};
use crate::serving::{Command, READ_AHEAD, Report};
use crate::text::TextStream;
use crate::ticket::Ticket;

pub struct Relay {
    pub service: Arc<Service>,
    pub ticket: Ticket,
    pub outputs: mpsc::Sender<Result<Output, Error>>,
    pub text: TextStream,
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
        let (id, min_tokens) = (request.id, request.min_tokens);
        let (sender, mut reports) = mpsc::channel(READ_AHEAD);
        // If the step thread is gone, the command is dropped and `reports` closes.
        let _ = self.service.commands.send(Command::Submit(request, sender));

        let mut cut = None;
        let last = loop {
            cut = tokio::select! {
                report = reports.recv() => match report {
                    // Tokens that were under way when the relay cut the answer are waste.
                    Some(Report::Token { .. }) if cut.is_some() => continue,
                    Some(Report::Token { sampled, at, is_end }) => {
                        let bytes = if is_end { &[] } else { self.service.text.shown_bytes(sampled.chosen.token) };
                        let (text, stopped) = self.text.push(bytes, self.ticket.tokens.output + 1 >= min_tokens);
                        self.send(Token { sampled, text }).await.or_else(|| {
                            self.ticket.tokens.output += 1;
                            self.ticket.pace.token(at);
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

        let (tab, (outcome, reason)) = match last {
            Some(Report::Ended { ending, tab }) => (tab, self.judge(cut, ending)),
            Some(Report::Refused(refusal)) => (
                Tab::default(),
                (Outcome::Refused, Err(Error::refused("prompt", refusal))),
            ),
            _ => (Tab::default(), (Outcome::Failed, Err(stopping()))),
        };
        if reason.is_err() && !self.streamed {
            self.ticket.tokens.output = 0;
        }
        let bill = self.ticket.settle(outcome, &tab).await;
        let last = reason.map(|reason| {
            Output::Finish(Finish {
                reason,
                text: self.text.flush(),
                bill,
            })
        });
        // A stalled reader learns why it was dropped if it ever reads again.
        let _ = self.outputs.send_timeout(last, crate::LAST_CHANCE).await;
    }

    async fn send(&mut self, token: Token) -> Option<Cut> {
        let sent = self.outputs.send_timeout(
            Ok(Output::Token(token)),
            self.ticket.settings.reader_timeout,
        );
        tokio::select! {
            biased;
            sent = sent => sent.err().map(|error| match error {
                SendTimeoutError::Closed(_) => Cut::CallerLeft,
                SendTimeoutError::Timeout(_) => Cut::CallerStalled,
            }),
            _ = self.ticket.closing.wait_for(|&is_closing| is_closing) => Some(Cut::CallerStalled),
        }
    }

    /// How it is booked, and its finish reason or error.
    fn judge(&self, cut: Option<Cut>, ending: Ending) -> (Outcome, Result<&'static str, Error>) {
        let settings = self.service.settings();
        let cut = if self.outputs.is_closed() {
            Some(Cut::CallerLeft)
        } else {
            cut
        };
        let failed = |message: String| Err(Error::new(Kind::Failed, message));
        match (cut, ending) {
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
        }
    }
}
