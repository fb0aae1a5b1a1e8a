//! A request as the client sent it, in no one API's shape. The backend checks its values.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Map, Value};

use crate::error::{Error, within};
use crate::format::OutputFormat;

/// Prompts times `n`.
pub const MAX_CHOICES: usize = 128;
/// To embed or to score, in one request. OpenAI has the same limit.
pub const MAX_INPUTS: usize = 2048;
pub const MAX_MESSAGES: usize = 10_000;
pub const MAX_STOP_STRINGS: usize = 64;
pub const MAX_TOOLS: usize = 512;
pub const MAX_TOP_LOGPROBS: usize = 20;

pub type TokenId = u32;

#[derive(Default)]
pub struct Request {
    /// If absent or empty, the server's first model.
    pub model: Option<String>,
    pub task: Task,
    /// One chat, or one or more prompts.
    pub inputs: Vec<Input>,
    /// The number of choices for each input.
    pub n: Option<i64>,
    pub max_tokens: Option<i64>,
    pub min_tokens: Option<i64>,
    pub sampling: SamplingParams,
    pub format: OutputFormat,
    /// Whether each choice starts with its prompt.
    pub echo: bool,
    /// Asks for the prompt's log-probabilities, with this many alternatives to each token.
    pub prompt_logprobs: Option<i64>,
    /// For a prompt, which gets them by default. A chat leaves them to its template.
    pub add_special_tokens: Option<bool>,
    pub truncation: Option<Truncation>,
    pub stop: Vec<String>,
    pub stop_token_ids: Vec<TokenId>,
    /// Whether the text keeps the stop string or token that ended it.
    pub include_stop: bool,
    /// Whether the text spells out special tokens.
    pub keep_special_tokens: bool,
    pub ignore_eos: bool,
    /// Requests with different salts share no cached prompt.
    pub cache_salt: Option<String>,
    pub service_tier: Option<String>,
    pub user: String,
    pub tags: BTreeMap<String, String>,
    /// Whether tokens reach the client as they come. If not, a client that leaves early got none.
    pub streamed: bool,
    pub verbatim: Option<Verbatim>,
}

/// What is wanted for each input.
#[derive(Clone, Default)]
pub enum Task {
    #[default]
    Generate,
    /// Its embedding, or the first `dimensions` of it.
    Embed { dimensions: Option<usize> },
    /// How well it answers the query.
    Score {
        query: String,
        /// Each input is cut to this many tokens first.
        most_tokens: Option<usize>,
    },
}

/// The body of a request to OpenAI's chat or text completions, which an upstream takes as it is.
pub struct Verbatim {
    pub is_chat: bool,
    pub json: Vec<u8>,
    /// Why brim's own engine can't serve it. If there is a reason, the request has only its model,
    /// its tier, its labels and `streamed`.
    pub unsupported: Option<Error>,
}

impl Request {
    /// Fails if only an upstream could serve it.
    pub fn check_supported(&self) -> Result<(), Error> {
        let unsupported = (self.verbatim.as_ref()).and_then(|body| body.unsupported.clone());
        unsupported.map_or(Ok(()), Err)
    }
}

/// How a prompt that is too long is cut.
#[derive(Clone, Copy)]
pub struct Truncation {
    /// The most tokens to keep, or -1 for as many as leave room for `max_tokens`.
    pub tokens: i64,
    /// If not, the end is kept.
    pub keeps_start: bool,
}

pub enum Input {
    Text(String),
    Tokens(Vec<TokenId>),
    Chat(Chat),
}

#[derive(Clone, Default)]
pub struct Chat {
    pub messages: Vec<Message>,
    /// The tools as the client wrote them, for the chat template.
    pub tools: Option<Vec<Value>>,
    /// The client's own variables for the chat template.
    pub template_kwargs: Map<String, Value>,
    pub ending: ChatEnding,
}

/// Where a chat's prompt stops.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum ChatEnding {
    /// At the start of a new turn of the assistant.
    #[default]
    GenerationPrompt,
    AfterFinalMessage,
    /// Inside the final message, which the answer continues.
    ContinueFinalMessage,
}

#[derive(Clone, Debug, Serialize)]
pub struct Message {
    pub role: &'static str,
    pub content: String,
    /// `name`, `tool_calls` and the like. Absent ones are left out, since templates test for them.
    #[serde(flatten)]
    pub extra: Map<String, Value>,
}

impl Message {
    /// `index` is its place in the chat, which an error names.
    pub fn new(index: usize, role: &str, content: String) -> Result<Self, Error> {
        let known = ["system", "user", "assistant", "tool"]
            .into_iter()
            .find(|known| *known == role);
        let role = known
            .or((role == "developer").then_some("system"))
            .or((role == "function").then_some("tool"))
            .ok_or_else(|| {
                Error::invalid(
                    &format!("messages[{index}].role"),
                    format!("must be system, developer, user, assistant or tool, not {role:.40}"),
                )
            })?;
        Ok(Self {
            role,
            content,
            extra: Map::new(),
        })
    }
}

/// A value that is `None` takes the model's default.
#[derive(Default)]
pub struct SamplingParams {
    pub temperature: Option<f64>,
    pub top_k: Option<i64>,
    pub top_p: Option<f64>,
    pub min_p: Option<f64>,
    pub repetition_penalty: Option<f64>,
    pub presence_penalty: Option<f64>,
    pub frequency_penalty: Option<f64>,
    pub logit_bias: BTreeMap<TokenId, f64>,
    /// If not empty, no other token is sampled.
    pub allowed_token_ids: Vec<TokenId>,
    pub bad_words: Vec<String>,
    pub seed: Option<u64>,
    /// Asks for log-probabilities, with this many alternatives to each token.
    pub logprobs: Option<i64>,
}

pub fn check_top_logprobs(field: &str, count: i64) -> Result<u8, Error> {
    let most = MAX_TOP_LOGPROBS as i64;
    within(field, Some(count), 0..=most, &format!("from 0 to {most}"))?;
    Ok(count as u8)
}
