//! A conversation, as chat templates expect it.

use serde::Serialize;
use serde_json::{Map, Value};

use crate::error::Error;

#[derive(Default)]
pub struct Chat {
    pub messages: Vec<Message>,
    pub tools: Option<Vec<Value>>,
    /// The caller's own variables for the template.
    pub variables: Map<String, Value>,
}

impl Chat {
    /// Roughly.
    pub fn bytes(&self) -> usize {
        let of_message = |message: &Message| {
            size_of::<Message>()
                + message.content.len()
                + message.more.values().map(bytes).sum::<usize>()
        };
        self.messages.iter().map(of_message).sum::<usize>()
            + self
                .tools
                .iter()
                .flatten()
                .chain(self.variables.values())
                .map(bytes)
                .sum::<usize>()
    }
}

/// About the length of its JSON.
pub fn bytes(value: &Value) -> usize {
    match value {
        Value::String(text) => text.len() + 3,
        Value::Array(items) => 2 + items.iter().map(bytes).sum::<usize>(),
        Value::Object(fields) => {
            2 + fields
                .iter()
                .map(|(key, value)| key.len() + 3 + bytes(value))
                .sum::<usize>()
        }
        _ => 5,
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Message {
    role: &'static str,
    content: String,
    /// `name`, `tool_calls` and the like. Templates test whether they are there.
    #[serde(flatten)]
    pub more: Map<String, Value>,
}

impl Message {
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
            more: Map::new(),
        })
    }
}

/// Whether the answer opens with reasoning between `<think>` and `</think>`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Thinking {
    Never,
    Maybe,
    /// The prompt ends inside it.
    Begun,
}

pub const THINK: [&str; 2] = ["<think>", "</think>"];
pub const CALL: [&str; 2] = ["<tool_call>", "</tool_call>"];

/// How a model writes a tool call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CallFormat {
    /// JSON between tags, anywhere in the answer: Hermes, Qwen and SmolLM3.
    #[default]
    Tagged,
    /// JSON as the whole answer: Llama 3, whose template refuses a message with two calls.
    Bare,
    /// A list of them as the whole answer: Mistral.
    Listed,
}

impl CallFormat {
    /// The special token that may come before a call.
    pub fn marker(self) -> Option<&'static str> {
        match self {
            Self::Tagged => None,
            Self::Bare => Some("<|python_tag|>"),
            Self::Listed => Some("[TOOL_CALLS]"),
        }
    }

    pub fn of_template(source: &str) -> Self {
        match source {
            _ if source.contains(CALL[0]) => Self::Tagged,
            _ if source.contains("ipython") => Self::Bare,
            _ if source.contains("[TOOL_CALLS]") => Self::Listed,
            _ => Self::Tagged,
        }
    }
}
