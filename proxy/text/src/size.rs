//! Rough sizes of a request's parts, for limits and for choosing a worker.

use brim_backend::{Chat, Message, OutputFormat};
use serde_json::{Map, Value};

pub fn chat_bytes(chat: &Chat) -> usize {
    let of_message = |message: &Message| {
        let extra: usize = message.extra.values().map(json_bytes).sum();
        size_of::<Message>() + message.content.len() + extra
    };
    let (tools, kwargs) = (chat.tools.iter().flatten(), chat.template_kwargs.values());
    chat.messages.iter().map(of_message).sum::<usize>()
        + tools.chain(kwargs).map(json_bytes).sum::<usize>()
}

pub fn schema_bytes(format: &OutputFormat) -> usize {
    let of_tools = format.tools.iter().map(|tool| &tool.parameters);
    let schemas = of_tools.chain(&format.schema);
    schemas.flat_map(Map::values).map(json_bytes).sum()
}

fn json_bytes(value: &Value) -> usize {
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
