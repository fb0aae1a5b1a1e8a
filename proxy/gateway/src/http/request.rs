//! Request bodies, as clients really send them.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;

use brim_step::TokenId;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::unsupported;
use crate::error::{Error, Kind};
use crate::service::{Generate, Input, MAX_REQUEST_BYTES, Service, alternatives, within};
use crate::text::Message;

/// OpenAI's default for text completions. A chat may fill the context.
const DEFAULT_TEXT_TOKENS: i64 = 16;
/// A body this small is parsed faster than it could be handed to another thread.
const INLINE_BYTES: usize = 16 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Endpoint {
    Chat,
    Text,
}

/// A JSON body, whatever its content type, or an error that names the field at fault.
pub struct Parsed<T>(pub Result<T, Error>);

impl<T: DeserializeOwned + Send + 'static> FromRequest<Arc<Service>> for Parsed<T> {
    type Rejection = Infallible;

    async fn from_request(request: Request, service: &Arc<Service>) -> Result<Self, Infallible> {
        let read = |bytes: Bytes| {
            let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
            let parsed = parse(json)?;
            unsupported::check(&parse(json)?).map(|()| parsed)
        };
        Ok(Self(match Bytes::from_request(request, service).await {
            Ok(bytes) if bytes.len() <= INLINE_BYTES => read(bytes),
            Ok(bytes) => service.off_thread(bytes.len(), move || read(bytes)).await,
            Err(rejection) if rejection.status() == StatusCode::PAYLOAD_TOO_LARGE => {
                Err(Error::new(
                    Kind::TooLarge,
                    format!(
                        "the body is over the limit of {} MiB",
                        MAX_REQUEST_BYTES >> 20
                    ),
                ))
            }
            Err(rejection) => Err(Error::new(Kind::Invalid, rejection.body_text())),
        }))
    }
}

fn parse<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, Error> {
    let not_valid = |error| {
        Error::new(
            Kind::Invalid,
            format!("the body is not a valid request: {error}"),
        )
    };
    let mut json = serde_json::Deserializer::from_slice(bytes);
    let parsed = serde_path_to_error::deserialize(&mut json).map_err(|error| {
        match error.path().to_string().trim_end_matches(['?', '.']) {
            "" => not_valid(error.into_inner()),
            field => Error::invalid(field, error.inner()),
        }
    })?;
    json.end().map_err(not_valid)?;
    Ok(parsed)
}

#[derive(Deserialize)]
pub struct Detokenize {
    pub model: Option<String>,
    pub tokens: Vec<TokenId>,
}

/// The body of a chat completion, a text completion or a call to tokenize.
#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
pub struct Body {
    pub model: Option<String>,
    pub messages: Option<Vec<RawMessage>>,
    pub add_special_tokens: Option<bool>,
    prompt: Option<Prompt>,
    max_tokens: Option<i64>,
    max_completion_tokens: Option<i64>,
    min_tokens: Option<i64>,
    temperature: Option<f64>,
    top_k: Option<i64>,
    top_p: Option<f64>,
    /// Wide enough for signed and unsigned 64-bit seeds.
    seed: Option<i128>,
    logprobs: Option<Logprobs>,
    top_logprobs: Option<i64>,
    stop: Option<Stop>,
    ignore_eos: Option<bool>,
    service_tier: Option<String>,
    user: Option<Label>,
    metadata: Option<BTreeMap<String, Option<Label>>>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "must be a string or a list of token ids")]
enum Prompt {
    Text(String),
    Tokens(Vec<TokenId>),
    List(Vec<Prompt>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "must be a string or a list of strings")]
enum Stop {
    One(String),
    Many(Vec<String>),
}

#[derive(Clone, Copy, Deserialize)]
#[serde(untagged, expecting = "must be true, false or a whole number")]
enum Logprobs {
    Wanted(bool),
    Alternatives(i64),
}

/// A string, or any other JSON as it was written: a label is no reason to refuse an answer.
#[derive(Deserialize)]
struct Label(Box<serde_json::value::RawValue>);

impl Label {
    fn text(self) -> String {
        serde_json::from_str(self.0.get()).unwrap_or_else(|_| self.0.get().into())
    }
}

#[derive(Clone, Copy, Default, Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
    continuous_usage_stats: Option<bool>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a role and content")]
pub struct RawMessage {
    role: String,
    content: Option<Content>,
    name: Option<String>,
    tool_calls: Option<Vec<IgnoredAny>>,
    function_call: Option<IgnoredAny>,
    audio: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "must be a string or a list of parts, each with a type"
)]
enum Content {
    Text(String),
    Parts(Vec<Part>),
}

#[derive(Deserialize)]
struct Part {
    #[serde(rename = "type")]
    kind: String,
    text: Option<String>,
}

/// What the caller wants in the response.
#[derive(Clone, Copy, Default)]
pub struct Shape {
    pub streamed: bool,
    pub logprobs: bool,
    pub usage_at_end: bool,
    pub usage_in_every_chunk: bool,
}

impl Body {
    pub fn shape(&self) -> Shape {
        let options = self.stream_options.unwrap_or_default();
        let usage_in_every_chunk = options.continuous_usage_stats == Some(true);
        Shape {
            streamed: self.stream == Some(true),
            logprobs: self.alternatives().is_some(),
            usage_at_end: options.include_usage == Some(true) || usage_in_every_chunk,
            usage_in_every_chunk,
        }
    }

    pub fn into_generate(mut self, endpoint: Endpoint) -> Result<Generate, Error> {
        if endpoint == Endpoint::Text && self.add_special_tokens == Some(false) {
            return Err(unsupported::refuse("add_special_tokens"));
        }
        self.top_logprobs
            .map(|count| alternatives("top_logprobs", count))
            .transpose()?;
        let max_tokens = within(
            "max_completion_tokens",
            self.max_completion_tokens,
            1..,
            "at least 1",
        )?
        .or(self.max_tokens)
        .or((endpoint == Endpoint::Text)
            .then_some(DEFAULT_TEXT_TOKENS.max(self.min_tokens.unwrap_or(0))));
        Ok(Generate {
            input: self.take_input(endpoint)?,
            logprobs: self.alternatives(),
            streamed: self.shape().streamed,
            model: self.model,
            max_tokens,
            min_tokens: self.min_tokens,
            temperature: self.temperature,
            top_k: self.top_k,
            top_p: self.top_p,
            seed: self.seed.map(|seed| seed as u64),
            stop: match self.stop {
                Some(Stop::One(string)) => vec![string],
                Some(Stop::Many(strings)) => strings,
                None => Vec::new(),
            },
            ignore_eos: self.ignore_eos.unwrap_or(false),
            service_tier: self.service_tier,
            user: self.user.map(Label::text).unwrap_or_default(),
            tags: (self.metadata.into_iter().flatten())
                .filter_map(|(key, value)| Some((key, value?.text())))
                .collect(),
        })
    }

    pub fn take_input(&mut self, endpoint: Endpoint) -> Result<Input, Error> {
        let missing = |field| Error::invalid(field, "is required");
        match endpoint {
            Endpoint::Text => self
                .prompt
                .take()
                .ok_or_else(|| missing("prompt"))?
                .into_input(),
            Endpoint::Chat => {
                let messages = self.messages.take().ok_or_else(|| missing("messages"))?;
                let messages = messages
                    .into_iter()
                    .enumerate()
                    .map(|(i, m)| m.into_message(i));
                Ok(Input::Chat(messages.collect::<Result<_, _>>()?))
            }
        }
    }

    fn alternatives(&self) -> Option<i64> {
        match self.logprobs {
            Some(Logprobs::Alternatives(count)) => Some(count),
            Some(Logprobs::Wanted(true)) => self.top_logprobs.or(Some(0)),
            Some(Logprobs::Wanted(false)) | None => self.top_logprobs.filter(|&count| count > 0),
        }
    }
}

impl Prompt {
    fn into_input(self) -> Result<Input, Error> {
        match self {
            Self::Text(text) => Ok(Input::Text(text)),
            Self::Tokens(tokens) => Ok(Input::Tokens(tokens)),
            Self::List(prompts) => match <[Self; 1]>::try_from(prompts) {
                Ok([only]) => only.into_input(),
                Err(prompts) => {
                    let problem = format!(
                        "has {} prompts; send each in a request of its own",
                        prompts.len()
                    );
                    Err(Error::invalid("prompt", problem))
                }
            },
        }
    }
}

impl RawMessage {
    fn into_message(self, index: usize) -> Result<Message, Error> {
        for (field, present) in [
            (
                "tool_calls",
                self.tool_calls.is_some_and(|calls| !calls.is_empty()),
            ),
            ("function_call", self.function_call.is_some()),
            ("audio", self.audio.is_some()),
        ] {
            if present {
                return Err(unsupported::refuse(&format!("messages[{index}].{field}")));
            }
        }
        let field = || format!("messages[{index}].content");
        let text = |part: Part| match (part.kind.as_str(), part.text) {
            ("text", Some(text)) => Ok(text),
            ("text", None) => Err(Error::invalid(&field(), "a text part has no text")),
            (kind, _) => Err(Error::invalid(
                &field(),
                format!("a part of type {kind:.40} is not supported; brim reads text only"),
            )),
        };
        let content = match self.content {
            Some(Content::Text(text)) => text,
            Some(Content::Parts(parts)) => parts
                .into_iter()
                .map(text)
                .collect::<Result<Vec<_>, _>>()?
                .join("\n"),
            None if self.role == "assistant" => String::new(),
            None => return Err(Error::invalid(&field(), "is required")),
        };
        Message::new(index, &self.role, content, self.name)
    }
}
