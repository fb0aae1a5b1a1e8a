//! A chat message, as clients really send it.

use brim_backend::{Error, Message};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::unsupported;

#[derive(Deserialize)]
#[serde(expecting = "an object with a role and content")]
pub struct RawMessage {
    role: String,
    content: Option<Content>,
    name: Option<String>,
    reasoning_content: Option<String>,
    reasoning: Option<String>,
    tool_calls: Option<Vec<RawCall>>,
    tool_call_id: Option<String>,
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

#[derive(Deserialize)]
struct RawCall {
    id: Option<String>,
    function: Called,
}

#[derive(Deserialize)]
struct Called {
    name: String,
    #[serde(default)]
    arguments: Value,
}

impl RawCall {
    /// Templates take arguments as an object. A string that isn't JSON stays as the model wrote it.
    fn for_template(self) -> Value {
        let arguments = match self.function.arguments {
            Value::String(text) if !text.trim().is_empty() => text.parse().unwrap_or(text.into()),
            Value::String(_) | Value::Null => json!({}),
            arguments => arguments,
        };
        json!({"id": self.id, "type": "function", "function": {"name": self.function.name, "arguments": arguments}})
    }
}

impl RawMessage {
    pub fn into_message(self, index: usize) -> Result<Message, Error> {
        let field = |name| format!("messages[{index}].{name}");
        for (name, value) in [("function_call", self.function_call), ("audio", self.audio)] {
            if value.is_some() {
                return Err(unsupported::refuse(&field(name)));
            }
        }
        let text = |part: Part| match (part.kind.as_str(), part.text) {
            ("text", Some(text)) => Ok(text),
            ("text", None) => Err(Error::invalid(&field("content"), "a text part has no text")),
            (kind, _) => Err(Error::invalid(
                &field("content"),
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
            None => return Err(Error::invalid(&field("content"), "is required")),
        };
        let calls = self.tool_calls.filter(|calls| !calls.is_empty());
        let extra = [
            ("name", self.name.map(Value::from)),
            (
                "reasoning_content",
                self.reasoning_content.or(self.reasoning).map(Value::from),
            ),
            (
                "tool_calls",
                calls.map(|calls| calls.into_iter().map(RawCall::for_template).collect()),
            ),
            ("tool_call_id", self.tool_call_id.map(Value::from)),
        ];
        let mut message = Message::new(index, &self.role, content)?;
        message.extra.extend(
            extra
                .into_iter()
                .filter_map(|(key, value)| Some((key.to_owned(), value?))),
        );
        Ok(message)
    }
}
