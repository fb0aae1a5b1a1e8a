//! A chat request's messages and tools, kept as they were written.

use serde_json::{Map, Value, json};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Chat {
    pub messages: Vec<Map<String, Value>>,
    /// Those of [`Chat::FIELDS`] that the request had.
    pub fields: Map<String, Value>,
}

impl Chat {
    /// The fields beside `messages` that shape the prompt or the answer's form.
    pub const FIELDS: [&str; 11] = [
        "tools",
        "tool_choice",
        "parallel_tool_calls",
        "functions",
        "function_call",
        "response_format",
        "reasoning_effort",
        "stop",
        "chat_template_kwargs",
        "add_generation_prompt",
        "continue_final_message",
    ];

    pub fn of<'a>(turns: impl IntoIterator<Item = (&'a str, String)>) -> Self {
        let message = |(role, content)| {
            Map::from_iter([
                ("role".into(), json!(role)),
                ("content".into(), json!(content)),
            ])
        };
        Self {
            messages: turns.into_iter().map(message).collect(),
            ..Self::default()
        }
    }

    /// The first text of any message, whether it is the whole content or a part.
    pub(crate) fn first_text(&mut self) -> Option<&mut String> {
        fn text(content: &mut Value) -> Option<&mut String> {
            match content {
                Value::String(text) => Some(text),
                Value::Array(parts) => parts
                    .iter_mut()
                    .find_map(|part| text(part.get_mut("text")?)),
                _ => None,
            }
        }
        (self.messages.iter_mut()).find_map(|message| text(message.get_mut("content")?))
    }

    /// About what a template would show the model: the tools, then each message's text and calls.
    pub fn texts(&self) -> Vec<String> {
        let json = |object: &Map<String, Value>, names: [&str; 2]| {
            let values = names.into_iter().filter_map(|name| object.get(name));
            Vec::from_iter(
                values
                    .filter(|value| !value.is_null())
                    .map(Value::to_string),
            )
        };
        let mut texts = json(&self.fields, ["tools", "functions"]);
        for message in &self.messages {
            let content = message.get("content").unwrap_or(&Value::Null);
            let parts = content.as_array().into_iter().flatten();
            let own = [content].into_iter().chain(parts.map(|part| &part["text"]));
            texts.extend(own.filter_map(Value::as_str).map(String::from));
            texts.extend(json(message, ["tool_calls", "function_call"]));
        }
        texts
    }
}
