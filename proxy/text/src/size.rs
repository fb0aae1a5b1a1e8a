//! Rough sizes of a request's parts, for limits and for choosing a worker.

use brim_backend::{Chat, Constraint, Message, OutputFormat, Schema};
use serde_json::Value;

pub fn chat_bytes(chat: &Chat) -> usize {
    let of_message = |message: &Message| {
        let extra: usize = message.extra.values().map(json_bytes).sum();
        size_of::<Message>() + message.content.len() + extra
    };
    let (tools, kwargs) = (chat.tools.iter().flatten(), chat.template_kwargs.values());
    chat.messages.iter().map(of_message).sum::<usize>()
        + tools.chain(kwargs).map(json_bytes).sum::<usize>()
}

/// Of the parts that must be enforced in full.
pub fn enforced_bytes(format: &OutputFormat) -> usize {
    let of_schema = |schema: &Schema| schema.values().map(json_bytes).sum::<usize>();
    let of_constraint = format.constraint.iter().map(|constraint| match constraint {
        Constraint::Json(schema) => of_schema(schema),
        Constraint::Regex(text) | Constraint::Grammar(text) => text.len(),
        Constraint::Choice(choices) => choices.iter().map(|choice| choice.len() + 3).sum(),
    });
    let strict = format.tools.iter().filter(|tool| tool.strict);
    (strict.map(|tool| of_schema(&tool.parameters)))
        .chain(of_constraint)
        .sum()
}

pub fn json_bytes(value: &Value) -> usize {
    match value {
        Value::String(text) => text.len() + 3,
        Value::Array(items) => 2 + items.iter().map(json_bytes).sum::<usize>(),
        Value::Object(fields) => {
            2 + fields
                .iter()
                .map(|(key, value)| key.len() + 3 + json_bytes(value))
                .sum::<usize>()
        }
        _ => 5,
    }
}
