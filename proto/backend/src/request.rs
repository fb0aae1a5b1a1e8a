//! A request as the client sent it, in no one API's shape. The backend checks its values.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Map, Value};

use crate::error::{Error, within};

/// Prompts times `n`.
pub const MAX_CHOICES: usize = 128;
pub const MAX_MESSAGES: usize = 10_000;
pub const MAX_STOP_STRINGS: usize = 64;
pub const MAX_TOP_LOGPROBS: usize = 20;
/// For all the schemas of one request together.
pub const MAX_SCHEMA_BYTES: usize = 512 << 10;

pub type TokenId = u32;

/// A JSON schema.
pub type Schema = Map<String, Value>;

#[derive(Default)]
pub struct Request {
    /// If absent or empty, the server's first model.
    pub model: Option<String>,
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
    pub stop: Vec<String>,
    pub ignore_eos: bool,
    pub service_tier: Option<String>,
    pub user: String,
    pub tags: BTreeMap<String, String>,
    /// Whether tokens reach the client as they come. If not, a client that leaves early got none.
    pub streamed: bool,
}

pub enum Input {
    Text(String),
    Tokens(Vec<TokenId>),
    Chat(Chat),
}

#[derive(Default)]
pub struct Chat {
    pub messages: Vec<Message>,
    /// The tools as the client wrote them, for the chat template.
    pub tools: Option<Vec<Value>>,
    /// The client's own variables for the chat template.
    pub template_kwargs: Map<String, Value>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Message {
    role: &'static str,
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
    pub seed: Option<u64>,
    /// Asks for log-probabilities, with this many alternatives to each token.
    pub logprobs: Option<i64>,
}

pub fn check_top_logprobs(field: &str, count: i64) -> Result<u8, Error> {
    let most = MAX_TOP_LOGPROBS as i64;
    within(field, Some(count), 0..=most, &format!("from 0 to {most}"))?;
    Ok(count as u8)
}

/// What an answer may be: free text, JSON that fits a schema, or tool calls.
#[derive(Clone, Default)]
pub struct OutputFormat {
    /// What an answer must fit unless it is a tool call.
    pub schema: Option<Schema>,
    /// The tools that may be called.
    pub tools: Vec<Tool>,
    pub must_call: bool,
    pub at_most_one_call: bool,
}

impl OutputFormat {
    /// Whether it takes a grammar to hold the model to it.
    pub fn is_enforced(&self) -> bool {
        self.schema.is_some() || self.must_call || self.tools.iter().any(|tool| tool.strict)
    }
}

#[derive(Clone)]
pub struct Tool {
    pub name: String,
    pub parameters: Schema,
    pub strict: bool,
}
