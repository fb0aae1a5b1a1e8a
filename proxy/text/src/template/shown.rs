//! What a template puts in its prompt. What it would silently drop is moved to where it shows.

use std::borrow::Cow;
use std::mem::take;

use brim_backend::{Chat, Message};
use serde_json::{Value, json};

use super::history::{add_line, has_calls, plain, split_parallel_calls, take_calls};
use crate::markup::{Markup, ToolCallFormat};
use crate::python;

const RESULT: [&str; 2] = ["<tool_response>", "</tool_response>"];
const REASONING: &str = "reasoning_content";
const INTRODUCTION: &str = "You can call these functions:";

#[derive(Clone, Copy, Default)]
pub struct Shown {
    tools: Tools,
    calls: bool,
    /// It takes two calls in one turn, and shows one.
    drops_second_call: bool,
    results: bool,
    thoughts: Thoughts,
}

/// Where a template looks for the tools.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Tools {
    Variable,
    /// As JSON text, under `tools`: Phi-4-mini.
    SystemMessage,
    #[default]
    Nowhere,
}

/// Where a template looks for the reasoning of an earlier turn.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Thoughts {
    /// Where a client puts it, or nowhere.
    #[default]
    AsSent,
    /// In the message's `thinking`: gpt-oss.
    Field,
    /// In a part of the content, which it prints between its tags: Ministral.
    Part,
}

impl Shown {
    /// `greeting` is a chat of one message. `render` gives `None` for a chat that is refused.
    pub fn probe(greeting: Chat, render: impl Fn(&Chat) -> Option<String>) -> Self {
        const PROBED: &str = "probed_text";
        let shows = |chat: &Chat, text| render(chat).map(|prompt| prompt.contains(text));
        let is_shown = |chat: &Chat, text| shows(chat, text) == Some(true);
        let (name, mut chat) = ("probed_tool", greeting);

        let parameters = json!({"type": "object", "properties": {"a": {"type": "string", "description": "a"}}, "required": ["a"]});
        let function = json!({"name": name, "description": "a", "parameters": parameters});
        let mut in_system = chat.clone();
        (in_system.messages).insert(0, with("system", "tools", name.into()));
        chat.tools = Some(vec![json!({"type": "function", "function": function})]);
        let tools = match (is_shown(&chat, name), is_shown(&in_system, name)) {
            (true, _) => Tools::Variable,
            (false, true) => Tools::SystemMessage,
            (false, false) => Tools::Nowhere,
        };
        chat.tools.take_if(|_| tools != Tools::Variable);

        // A turn of calls and their results. Each call has a text for its argument.
        let calling = |arguments: &[&str], more: Option<(&str, Value)>| {
            let (mut chat, mut calls, mut results) = (chat.clone(), Vec::new(), Vec::new());
            for (id, argument) in ["a1b2c3d4e", "f5g6h7i8j"].into_iter().zip(arguments) {
                let function = json!({"name": name, "arguments": {"a": argument}});
                calls.push(json!({"id": id, "type": "function", "function": function}));
                let mut result = with("tool", "tool_call_id", id.into());
                result.extra.insert("name".into(), name.into());
                result.content = "probed_result".into();
                results.push(result);
            }
            let mut turn = with("assistant", "tool_calls", calls.into());
            (turn.extra).extend(more.map(|(key, value)| (key.into(), value)));
            chat.messages.extend([turn].into_iter().chain(results));
            chat
        };
        let calls = is_shown(&calling(&[PROBED], None), PROBED);
        let reads = |key, value| is_shown(&calling(&["a"], Some((key, value))), PROBED);
        // A message's `extra` is written last, so it can stand in for the content.
        let part = json!([{"type": "thinking", "thinking": PROBED}]);
        let as_part = render(&calling(&["a"], Some(("content", part))));
        Self {
            tools,
            calls,
            drops_second_call: calls
                && shows(&calling(&["a", PROBED], None), PROBED) == Some(false),
            results: is_shown(&calling(&["a"], None), "probed_result"),
            thoughts: match as_part {
                _ if reads(REASONING, PROBED.into()) => Thoughts::AsSent,
                _ if reads("thinking", PROBED.into()) => Thoughts::Field,
                // A template that knows no parts prints the list itself, with the text in quotes.
                Some(prompt) if prompt.split(['\'', '"']).any(|text| text == PROBED) => {
                    Thoughts::AsSent
                }
                Some(prompt) if prompt.contains(PROBED) => Thoughts::Part,
                _ => Thoughts::AsSent,
            },
        }
    }

    /// Copies the chat only if it has to change.
    pub fn adapt(self, chat: &mut Cow<Chat>, markup: Markup) {
        let has = |chat: &Chat, test: fn(&Message) -> bool| chat.messages.iter().any(test);
        // A model with no list of its own is taught the tags that brim reads by default.
        let format = match markup.calls {
            own if own.is_list && !own.open.is_empty() => own,
            _ => ToolCallFormat::TAGGED,
        };
        if self.thoughts != Thoughts::AsSent && has(chat, |one| one.extra.contains_key(REASONING)) {
            (chat.to_mut().messages.iter_mut()).for_each(|one| self.move_thought(one, markup));
        }
        if self.drops_second_call && has(chat, has_calls) {
            split_parallel_calls(chat.to_mut());
        }
        if !self.calls && has(chat, has_calls) {
            for message in &mut chat.to_mut().messages {
                let calls = take_calls(message).into_iter();
                let calls = calls.map(|call| to_json(&call["function"])).collect();
                add_line(&mut message.content, &spelled(format, calls));
            }
        }
        if !self.results && has(chat, |one| one.role == "tool") {
            for result in (chat.to_mut().messages.iter_mut()).filter(|one| one.role == "tool") {
                let [open, close] = RESULT;
                *result = plain("user", format!("{open}\n{}\n{close}", result.content));
            }
        }
        if self.tools != Tools::Variable && chat.tools.is_some() {
            self.move_tools(chat.to_mut(), format);
        }
    }

    fn move_thought(self, message: &mut Message, markup: Markup) {
        let Some(Value::String(mut thought)) = message.extra.remove(REASONING) else {
            return;
        };
        match (self.thoughts, markup.reasoning) {
            _ if thought.is_empty() => {}
            (Thoughts::Field, _) => {
                // The template counts content beside a call as reasoning, and refuses to have both.
                if has_calls(message) {
                    add_line(&mut thought, &take(&mut message.content));
                }
                message.extra.insert("thinking".into(), thought.into());
            }
            (_, Some(tags)) => {
                message.content = [tags.open, &thought, tags.close, &message.content].concat();
            }
            (_, None) => {}
        }
    }

    fn move_tools(self, chat: &mut Chat, format: ToolCallFormat) {
        let tools = chat.tools.take().unwrap_or_default();
        if chat.messages[0].role != "system" {
            chat.messages.insert(0, plain("system", String::new()));
        }
        let system = &mut chat.messages[0];
        add_line(&mut system.content, INTRODUCTION);
        if self.tools == Tools::SystemMessage {
            let functions = tools.iter().map(|tool| tool["function"].clone()).collect();
            (system.extra).insert("tools".into(), to_json(&functions).into());
            return;
        }
        let example = vec![r#"{"name": NAME, "arguments": {...}}"#.into()];
        let lines = ["To call one, write:".into(), spelled(format, example)];
        for line in tools.iter().map(to_json).chain(lines) {
            add_line(&mut system.content, &line);
        }
    }
}

/// Calls in JSON, with the markup that the parser reads.
fn spelled(format: ToolCallFormat, mut calls: Vec<String>) -> String {
    if format.is_list && !calls.is_empty() {
        calls = vec![format!("[{}]", calls.join(", "))];
    }
    let (open, gap, close) = (format.open[0], format.gap, format.close.unwrap_or_default());
    let tagged = (calls.iter()).map(|call| format!("{open}{gap}{call}{gap}{close}"));
    tagged.collect::<Vec<_>>().join(gap)
}

fn with(role: &'static str, key: &str, value: Value) -> Message {
    let mut message = plain(role, String::new());
    message.extra.insert(key.into(), value);
    message
}

fn to_json(value: &Value) -> String {
    python::dumps(&minijinja::Value::from_serialize(value)).unwrap_or_else(|_| value.to_string())
}
