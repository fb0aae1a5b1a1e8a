//! The one call behind both APIs: a request in, a stream of outputs back.

use std::collections::BTreeMap;
use std::ops::RangeBounds;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use axum::http::HeaderMap;
use brim_batcher::{Class, Request, Tenant};
use brim_meter::Bill;
use brim_step::{Handshake, MAX_TOP_LOGPROBS, Sampled, Sampling, TokenId};
use futures::{Stream, StreamExt, stream};
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;

use crate::Settings;
use crate::books::{Books, Outcome};
use crate::error::{Error, Kind};
use crate::relay::Relay;
use crate::serving::Command;
use crate::text::{Message, Text, TextStream};
use crate::ticket::Ticket;
use crate::{caller, labels};

/// The largest HTTP body or gRPC message.
pub const MAX_REQUEST_BYTES: usize = 16 << 20;
/// Work on more bytes than this takes a turn, which bounds the memory and cores that it can take.
const LARGE_BYTES: usize = 64 << 10;
const MAX_STOP_STRINGS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

pub struct Service {
    pub model_name: String,
    pub settings: watch::Sender<Arc<Settings>>,
    pub engine: Handshake,
    pub text: Arc<Text>,
    pub books: Arc<Books>,
    pub commands: std::sync::mpsc::Sender<Command>,
    pub next_id: AtomicU64,
    /// Each [`Ticket`] holds a receiver.
    pub closing: watch::Sender<bool>,
    pub turns: Arc<tokio::sync::Semaphore>,
    pub started: jiff::Timestamp,
}

pub enum Input {
    Text(String),
    Tokens(Vec<TokenId>),
    Chat(Vec<Message>),
}

impl Input {
    fn field(&self) -> &'static str {
        match self {
            Self::Chat(_) => "messages",
            Self::Text(_) | Self::Tokens(_) => "prompt",
        }
    }
}

/// A request as the caller sent it, not yet checked.
pub struct Generate {
    pub model: Option<String>,
    pub input: Input,
    pub max_tokens: Option<i64>,
    pub min_tokens: Option<i64>,
    pub temperature: Option<f64>,
    pub top_k: Option<i64>,
    pub top_p: Option<f64>,
    pub seed: Option<u64>,
    pub logprobs: Option<i64>,
    pub stop: Vec<String>,
    pub ignore_eos: bool,
    pub service_tier: Option<String>,
    pub user: String,
    pub tags: BTreeMap<String, String>,
    /// Whether tokens reach the caller as they come. If not, a caller who leaves got none.
    pub streamed: bool,
}

pub struct Token {
    pub sampled: Sampled,
    /// What became final with this token; it may be empty.
    pub text: String,
}

pub struct Finish {
    /// Text that was still held back.
    pub text: String,
    pub reason: &'static str,
    pub bill: Bill,
}

pub enum Output {
    Token(Token),
    Finish(Finish),
}

/// An answer in progress. Dropping it, or its stream, cancels the request and books it.
pub struct Generation {
    pub id: String,
    pub class: Class,
    pub prompt_tokens: usize,
    first: Output,
    rest: mpsc::Receiver<Result<Output, Error>>,
}

impl Generation {
    /// Tokens, then one [`Output::Finish`] or one error.
    pub fn stream(self) -> impl Stream<Item = Result<Output, Error>> + Send + use<> {
        stream::iter([Ok(self.first)]).chain(ReceiverStream::new(self.rest))
    }

    pub async fn collect(self) -> Result<(Vec<Token>, Finish), Error> {
        let (mut outputs, mut tokens) = (self.stream(), Vec::new());
        loop {
            match outputs.next().await.ok_or_else(stopping)?? {
                Output::Token(token) => tokens.push(token),
                Output::Finish(finish) => return Ok((tokens, finish)),
            }
        }
    }
}

pub fn stopping() -> Error {
    Error::new(Kind::Stopping, "the server is stopping")
}

impl Service {
    pub fn settings(&self) -> Arc<Settings> {
        self.settings.borrow().clone()
    }

    /// Resolves at the first token, so that a refusal can still be the response's status.
    pub async fn generate(
        self: &Arc<Self>,
        headers: &HeaderMap,
        generate: Result<Generate, Error>,
    ) -> Result<Generation, Error> {
        let settings = self.settings();
        let tenant = caller::tenant(headers, &settings)
            .inspect_err(|_| self.books.requests.unauthorized())?;
        let mut ticket = Ticket::new(self, &tenant, settings);
        let prepared = async { self.prepare(generate?, headers, tenant, &mut ticket).await }.await;
        let (request, text, streamed) =
            prepared.inspect_err(|_| ticket.outcome = Some(Outcome::Invalid))?;
        if ticket.settings.needs_ledger && self.books.ledger_is_failing() {
            ticket.outcome = Some(Outcome::Refused);
            let message = "the server can't write its ledger, and takes no request until it can";
            return Err(Error::new(Kind::LedgerFailing, message));
        }

        let id = ticket.id.simple().to_string();
        let (prompt_tokens, class) = (request.prompt.len(), request.class);
        let (outputs, mut rest) = mpsc::channel(1);
        let relay = Relay {
            service: self.clone(),
            ticket,
            outputs,
            text,
            streamed,
        };
        tokio::spawn(relay.run(request));
        let first = rest.recv().await.ok_or_else(stopping)??;
        Ok(Generation {
            id,
            class,
            prompt_tokens,
            first,
            rest,
        })
    }

    pub fn check_model(&self, model: Option<&str>) -> Result<(), Error> {
        let served = &self.model_name;
        match model {
            Some(asked) if !asked.is_empty() && asked != served => {
                let problem = format!("{asked:.200} is not served here; this server has {served}");
                Err(Error::in_field(Kind::UnknownModel, "model", problem))
            }
            _ => Ok(()),
        }
    }

    /// Runs work that grows with `bytes` where it can't stall other requests' streams.
    pub async fn off_thread<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let turn = match bytes > LARGE_BYTES {
            true => self.turns.clone().acquire_owned().await.ok(),
            false => None,
        };
        let done = tokio::task::spawn_blocking(move || (work(), turn).0).await;
        done.map_err(|error| Error::new(Kind::Failed, error.to_string()))?
    }

    pub async fn tokenize(
        &self,
        input: Input,
        add_special_tokens: bool,
    ) -> Result<Vec<TokenId>, Error> {
        let (text, context, field) = (self.text.clone(), self.engine.shape.context, input.field());
        match input {
            Input::Tokens(tokens) => Ok(tokens),
            Input::Text(prompt) => {
                self.off_thread(prompt.len(), move || {
                    text.encode(&prompt, add_special_tokens, context, field)
                })
                .await
            }
            Input::Chat(messages) => {
                let bytes = messages
                    .iter()
                    .map(|message| size_of::<Message>() + message.content.len())
                    .sum();
                // The template adds its own start token.
                self.off_thread(bytes, move || {
                    text.encode(&text.render(&messages)?, false, context, field)
                })
                .await
            }
        }
    }

    async fn prepare(
        &self,
        generate: Generate,
        headers: &HeaderMap,
        tenant: Tenant,
        ticket: &mut Ticket,
    ) -> Result<(Request, TextStream, bool), Error> {
        ticket.labels.user = labels::user(&generate.user)?.into();
        ticket.labels.tags = labels::tags(&generate.tags)?.into();
        ticket.targets = caller::targets(headers, ticket.targets)?;
        let tier = generate.service_tier.as_deref().unwrap_or_default();
        let class = Class::named(tier).ok_or_else(|| {
            Error::invalid(
                "service_tier",
                format!("must be priority, default or flex, not {tier:.40}"),
            )
        })?;
        ticket.labels.class = class.name().into();
        self.check_model(generate.model.as_deref())?;
        let max_tokens =
            within("max_tokens", generate.max_tokens, 1.., "at least 1")?.unwrap_or(i64::MAX);
        let min_tokens = within(
            "min_tokens",
            generate.min_tokens,
            0..=max_tokens,
            "from 0 to max_tokens",
        )?;
        let sampling = sampling(&generate)?;
        check_stop_strings(&generate.stop)?;

        let field = generate.input.field();
        let continues_text = !matches!(generate.input, Input::Chat(_));
        if matches!(&generate.input, Input::Text(prompt) if prompt.is_empty()) {
            return Err(Error::refused(field, brim_batcher::Refusal::Empty));
        }
        let request = Request {
            id: self.next_id.fetch_add(1, Ordering::Relaxed),
            prompt: self.tokenize(generate.input, true).await?,
            max_tokens: max_tokens as usize,
            min_tokens: min_tokens.unwrap_or(0) as usize,
            ignore_end: generate.ignore_eos,
            sampling,
            arrived: ticket.pace.arrived(),
            targets: ticket.targets,
            class,
            tenant,
        };
        request
            .check(&self.engine)
            .map_err(|refusal| Error::refused(field, refusal))?;
        ticket.tokens.prompt = request.prompt.len();
        let before = if continues_text {
            &request.prompt[..]
        } else {
            &[]
        };
        let text = self.text.stream_after(before, generate.stop);
        Ok((request, text, generate.streamed))
    }
}

fn sampling(generate: &Generate) -> Result<Sampling, Error> {
    let temperature = within(
        "temperature",
        generate.temperature,
        0.0..=100.0,
        "from 0 to 100",
    )?;
    let top_p = within("top_p", generate.top_p, 0.0..=1.0, "from 0 to 1")?;
    let top_k = within(
        "top_k",
        generate.top_k,
        -1..,
        "positive, or 0 or -1 for no limit",
    )?;
    let logprobs = generate
        .logprobs
        .map(|count| alternatives("logprobs", count))
        .transpose()?;
    Ok(Sampling {
        temperature: temperature.unwrap_or(1.0) as f32,
        top_k: top_k.and_then(|k| k.try_into().ok()).unwrap_or(0),
        top_p: top_p.unwrap_or(1.0) as f32,
        seed: generate.seed.unwrap_or_else(|| fastrand::u64(..)),
        logprobs,
        may_end: true,
    })
}

pub fn alternatives(field: &str, count: i64) -> Result<u8, Error> {
    let most = MAX_TOP_LOGPROBS as i64;
    within(field, Some(count), 0..=most, &format!("from 0 to {most}"))?;
    Ok(count as u8)
}

/// NaN is within no range.
pub fn within<T: PartialOrd + std::fmt::Display>(
    field: &str,
    value: Option<T>,
    range: impl RangeBounds<T>,
    in_words: &str,
) -> Result<Option<T>, Error> {
    match value {
        Some(value) if !range.contains(&value) => Err(Error::invalid(
            field,
            format!("must be {in_words}, not {value}"),
        )),
        _ => Ok(value),
    }
}

fn check_stop_strings(stop: &[String]) -> Result<(), Error> {
    let longest = stop.iter().map(String::len).max().unwrap_or(0);
    if stop.len() > MAX_STOP_STRINGS || longest > MAX_STOP_BYTES {
        let problem = format!(
            "has {} strings, the longest of {longest} bytes; the limit is {MAX_STOP_STRINGS} strings of {MAX_STOP_BYTES} bytes",
            stop.len()
        );
        return Err(Error::invalid("stop", problem));
    }
    Ok(())
}
