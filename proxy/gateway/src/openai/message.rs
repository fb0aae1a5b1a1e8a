//! A chat message, as clients really send it.

use brim_backend::{Error, Message};
use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Deserialize)]
#[serde(expecting = "an object with a role and content")]
pub struct RawMessage {
    role: String,
    content: Option<Content>,
    refusal: Option<String>,
    name: Option<String>,
    reasoning_content: Option<String>,
    reasoning: Option<String>,
    tool_calls: Option<Vec<RawCall>>,
    tool_call_id: Option<String>,
    /// The older form of one call.
    function_call: Option<Called>,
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
#[serde(untagged)]
enum Part {
    /// LangChain lets a string stand for a text part.
    Plain(String),
    Typed {
        #[serde(rename = "type")]
        kind: String,
        #[serde(alias = "refusal")]
        text: Option<String>,
        /// Each provider gives it a shape of its own.
        #[serde(default, alias = "thinking")]
        reasoning: Value,
    },
}

#[derive(Deserialize)]
struct RawCall {
    id: Option<String>,
    #[serde(alias = "custom")]
    function: Called,
}

#[derive(Deserialize)]
struct Called {
    name: String,
    #[serde(default)]
    arguments: Value,
    /// A custom tool takes free text.
    input: Option<String>,
}

impl RawCall {
    /// Templates take arguments as an object. A string that isn't JSON stays as the model wrote it.
    fn for_template(self) -> Value {
        let arguments = match (self.function.arguments, self.function.input) {
            (_, Some(input)) => json!({"input": input}),
            (Value::String(text), _) if !text.trim().is_empty() => {
                text.parse().unwrap_or(text.into())
            }
            (Value::String(_) | Value::Null, _) => json!({}),
            (arguments, _) => arguments,
        };
        json!({"id": self.id, "type": "function", "function": {"name": self.function.name, "arguments": arguments}})
    }
}

impl RawMessage {
    pub fn into_message(self, index: usize) -> Result<Message, Error> {
        let refuse = |problem: &str| Error::invalid(&format!("messages[{index}].content"), problem);
        let is_assistant = self.role == "assistant";
        let parts = match self.content {
            Some(Content::Text(text)) => vec![Part::Plain(text)],
            Some(Content::Parts(parts)) => parts,
            None if ["assistant", "tool", "function"].contains(&&*self.role) => {
                self.refusal.into_iter().map(Part::Plain).collect()
            }
            None => return Err(refuse("is required")),
        };
        let (mut texts, mut thought) = (Vec::new(), self.reasoning_content.or(self.reasoning));
        for part in parts {
            match part {
                Part::Plain(text) => texts.push(text),
                Part::Typed {
                    kind,
                    text,
                    reasoning,
                } => match &*kind {
                    "text" | "input_text" | "output_text" | "refusal" => {
                        texts.push(text.ok_or_else(|| refuse("a text part has no text"))?);
                    }
                    // The model wrote it, so nothing that the user said is lost by leaving it out.
                    _ if is_assistant => thought = thought.or(reasoning.as_str().map(Into::into)),
                    _ => {
                        let problem = format!(
                            "a part of type {kind:.40} is not supported; brim reads text only"
                        );
                        return Err(refuse(&problem));
                    }
                },
            }
        }
        let only_call = (self.function_call).map(|function| vec![RawCall { id: None, function }]);
        let calls = self
            .tool_calls
            .filter(|calls| !calls.is_empty())
            .or(only_call);
        let extra = [
            ("name", self.name.map(Value::from)),
            ("reasoning_content", thought.map(Value::from)),
            (
                "tool_calls",
                calls.map(|calls| calls.into_iter().map(RawCall::for_template).collect()),
            ),
            ("tool_call_id", self.tool_call_id.map(Value::from)),
        ];
        let mut message = Message::new(index, &self.role, texts.join("\n"))?;
        message.extra.extend(
            extra
                .into_iter()
                .filter_map(|(key, value)| Some((key.to_owned(), value?))),
        );
        Ok(message)
    }
}
