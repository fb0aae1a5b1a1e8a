//! Turns items into a chat's messages.

use std::sync::Arc;

use serde::Serialize;
use serde_json::{Value, json};

use super::item::{Item, Kind, Role};

#[derive(Default, Serialize)]
pub struct ChatMessage {
    role: &'static str,
    content: String,
    reasoning_content: Option<String>,
    tool_calls: Vec<Value>,
    tool_call_id: Option<String>,
}

impl ChatMessage {
    fn new(role: &'static str, content: &str) -> Self {
        Self {
            role,
            content: content.into(),
            ..Self::default()
        }
    }
}

pub fn messages(instructions: Option<&str>, items: &[Arc<Item>]) -> Vec<ChatMessage> {
    let instructions = instructions.filter(|text| !text.is_empty());
    let mut chat = Vec::from_iter(instructions.map(|text| ChatMessage::new("system", text)));
    for item in items {
        let text = &item.text;
        match &item.kind {
            Kind::Message(Role::System | Role::Developer) => match &mut chat[..] {
                // Many templates take only one, and an upstream would refuse the second.
                [only] if only.role == "system" => add_paragraph(&mut only.content, text),
                _ => chat.push(ChatMessage::new("system", text)),
            },
            Kind::Message(Role::User) => chat.push(ChatMessage::new("user", text)),
            Kind::Message(Role::Assistant) => add_paragraph(&mut turn(&mut chat).content, text),
            Kind::Reasoning if text.is_empty() => {}
            Kind::Reasoning => {
                let reasoning = turn(&mut chat).reasoning_content.get_or_insert_default();
                add_paragraph(reasoning, text);
            }
            Kind::Call { call_id, tool } => {
                let field = if tool.is_custom { "input" } else { "arguments" };
                let call = json!({"id": call_id, "function": {"name": tool.flat(), field: text}});
                turn(&mut chat).tool_calls.push(call);
            }
            Kind::CallOutput { call_id, .. } => chat.push(ChatMessage {
                tool_call_id: Some(call_id.clone()),
                ..ChatMessage::new("tool", text)
            }),
        }
    }
    chat
}

/// The assistant's reasoning, words and calls are several items, but one message.
fn turn(chat: &mut Vec<ChatMessage>) -> &mut ChatMessage {
    if chat.last().is_none_or(|last| last.role != "assistant") {
        chat.push(ChatMessage::new("assistant", ""));
    }
    let last = chat.len() - 1;
    &mut chat[last]
}

fn add_paragraph(text: &mut String, more: &str) {
    if !text.is_empty() {
        text.push_str("\n\n");
    }
    text.push_str(more);
}
