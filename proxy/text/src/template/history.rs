//! Rewrites a chat into one that a template has a place for. Clients write OpenAI's kind of history,
//! and their users can't change it.

use std::collections::{HashMap, VecDeque};

use brim_backend::{Chat, Message};
use serde_json::{Map, Value, json};

/// Mistral's templates take no other kind of id than nine letters and digits.
const ID_LENGTH: usize = 9;

/// For a chat that the template refuses. They are added one at a time, the smallest change first.
pub const REPAIRS: [fn(&mut Chat); 4] = [
    complete_tools,
    split_parallel_calls,
    alternate_roles,
    remove_system_role,
];

/// Fills in what OpenAI lets a client leave out, and gives calls ids that any template takes.
fn complete_tools(chat: &mut Chat) {
    for tool in chat.tools.iter_mut().flatten() {
        if let Some(function) = tool.get_mut("function").and_then(Value::as_object_mut) {
            function.entry("description").or_insert("".into());
            let none = json!({"type": "object", "properties": {}});
            function.entry("parameters").or_insert(none);
        }
    }
    let (mut ids, mut unanswered, mut count) = (HashMap::new(), VecDeque::new(), 0);
    for message in &mut chat.messages {
        if message.role == "tool" {
            let named = (message.extra.get("tool_call_id")).and_then(|id| ids.get(&id.to_string()));
            let id = named.cloned().or(unanswered.pop_front());
            (message.extra).insert("tool_call_id".into(), id.unwrap_or(numbered(0)));
        } else if let Some(Value::Array(calls)) = message.extra.get_mut("tool_calls") {
            unanswered.clear();
            for call in calls {
                count += 1;
                let sent = std::mem::replace(&mut call["id"], numbered(count));
                ids.extend((!sent.is_null()).then(|| (sent.to_string(), numbered(count))));
                unanswered.push_back(numbered(count));
                if !call["function"]["arguments"].is_object() {
                    call["function"]["arguments"] = json!({});
                }
            }
        }
    }
}

fn numbered(call: usize) -> Value {
    format!("{call:0ID_LENGTH$}").into()
}

/// Gives each call a turn of its own, with its result after it.
pub fn split_parallel_calls(chat: &mut Chat) {
    let mut rest = std::mem::take(&mut chat.messages).into_iter().peekable();
    while let Some(mut message) = rest.next() {
        let calls = take_calls(&mut message);
        if calls.is_empty() {
            chat.messages.push(message);
            continue;
        }
        let mut results = HashMap::<_, Vec<_>>::new();
        while let Some(result) = rest.next_if(|next| next.role == "tool") {
            let id = result.extra.get("tool_call_id").map(Value::to_string);
            results.entry(id).or_default().push(result);
        }
        for call in calls {
            let own = results.remove(&Some(call["id"].to_string()));
            let mut turn = std::mem::replace(&mut message, plain("assistant", String::new()));
            turn.extra.insert("tool_calls".into(), json!([call]));
            chat.messages.push(turn);
            chat.messages.extend(own.into_iter().flatten());
        }
        let mut strays: Vec<_> = results.into_iter().collect();
        strays.sort_by(|a, b| a.0.cmp(&b.0));
        (chat.messages).extend(strays.into_iter().flat_map(|(_, results)| results));
    }
}

/// Leaves one system message at the start, and then turns of the user and the assistant in turn.
fn alternate_roles(chat: &mut Chat) {
    for mut message in std::mem::take(&mut chat.messages) {
        let last = chat.messages.last_mut();
        let before = last.as_ref().map_or("system", |last| last.role);
        if message.role == "system" && before != "system" {
            message.role = "user";
        }
        match (last, before, message.role) {
            (Some(last), _, role) if role == before && role != "tool" && !has_calls(last) => {
                add_line(&mut last.content, &message.content);
                last.extra.extend(message.extra);
                continue;
            }
            (_, "system", "assistant") => chat.messages.push(plain("user", "...".into())),
            (_, "tool", "user") => chat.messages.push(plain("assistant", "...".into())),
            _ => {}
        }
        chat.messages.push(message);
    }
}

fn remove_system_role(chat: &mut Chat) {
    let is_system = |message: &&mut Message| message.role == "system";
    (chat.messages.iter_mut().filter(is_system)).for_each(|message| message.role = "user");
    alternate_roles(chat);
}

pub fn plain(role: &'static str, content: String) -> Message {
    Message {
        role,
        content,
        extra: Map::new(),
    }
}

pub fn has_calls(message: &Message) -> bool {
    message.extra.contains_key("tool_calls")
}

pub fn take_calls(message: &mut Message) -> Vec<Value> {
    match message.extra.remove("tool_calls") {
        Some(Value::Array(calls)) => calls,
        _ => Vec::new(),
    }
}

pub fn add_line(text: &mut String, line: &str) {
    *text += if text.is_empty() || line.is_empty() {
        ""
    } else {
        "\n"
    };
    *text += line;
}
