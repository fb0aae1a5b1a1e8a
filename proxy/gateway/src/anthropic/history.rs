//! Turns `system` and `messages`, with their content blocks, into the chat that templates take.

use std::collections::HashSet;

use brim_backend::{ChatEnding, Error, MAX_MESSAGES, Message};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::signature;

/// Claude Code's first line of `system`. It changes between requests, so it would defeat the prefix cache.
const ATTRIBUTION: &str = "x-anthropic-billing-header:";

#[derive(Deserialize)]
#[serde(expecting = "an object with a role and content")]
pub struct RawMessage {
    role: Role,
    content: Value,
    clear_at: Option<String>,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Role {
    User,
    Assistant,
    System,
}

#[derive(Default)]
pub struct History {
    pub messages: Vec<Message>,
    pub ending: ChatEnding,
    /// The tools that a `tool_reference` has named.
    pub loaded: HashSet<String>,
}

/// A content block, with its place in the request, which an error names.
struct Block<'a> {
    json: &'a Value,
    at: String,
}

impl History {
    pub fn read(system: &Value, messages: &[RawMessage]) -> Result<Self, Error> {
        let Some(last) = messages.last() else {
            return Err(Error::invalid("messages", "must have at least one message"));
        };
        let mut history = Self::default();
        let system = history.text_of(system, "system")?;
        let system = match system.starts_with(ATTRIBUTION) {
            true => system.split_once('\n').map_or("", |(_, rest)| rest),
            false => &system,
        };
        if !system.is_empty() {
            history.say("system", system);
        }
        let last_user = messages.iter().rposition(|raw| raw.role == Role::User);
        for (index, raw) in messages.iter().enumerate() {
            let at = format!("messages[{index}].content");
            let is_cleared =
                raw.clear_at.as_deref() == Some("next_user_message") && last_user > Some(index);
            match raw.role {
                _ if raw.content.is_null() => return Err(Error::invalid(&at, "is required")),
                Role::System if is_cleared => {}
                Role::System => history.add_system(&raw.content, &at)?,
                Role::User => history.add_user(&raw.content, &at)?,
                Role::Assistant => history.add_assistant(&raw.content, &at)?,
            }
        }
        let is_prefill = |message: &mut Message| {
            last.role == Role::Assistant && !message.extra.contains_key("tool_calls")
        };
        let is_empty = |message: &mut Message| is_prefill(message) && message.content.is_empty();
        if history.messages.pop_if(is_empty).is_none()
            && history.messages.last_mut().is_some_and(is_prefill)
        {
            history.ending = ChatEnding::ContinueFinalMessage;
        }
        Ok(history)
    }

    /// Many templates refuse a later system message, or drop it unseen. So the user says it.
    fn add_system(&mut self, content: &Value, at: &str) -> Result<(), Error> {
        let text = self.text_of(content, at)?;
        let is_first = (self.messages.last()).is_none_or(|last| last.role == "system");
        if !text.is_empty() {
            self.say(if is_first { "system" } else { "user" }, &text);
        }
        Ok(())
    }

    /// Results go before any text, since templates expect them right after their calls.
    fn add_user(&mut self, content: &Value, at: &str) -> Result<(), Error> {
        let (mut texts, mut has_results) = (Vec::new(), false);
        for block in blocks(content, at)? {
            if block.kind()? != "tool_result" {
                texts.push(self.text_of_block(&block)?);
                continue;
            }
            if self.messages.len() >= MAX_MESSAGES {
                let problem = format!("is over the limit of {MAX_MESSAGES} messages and results");
                return Err(Error::invalid("messages", problem));
            }
            let id = block.string("tool_use_id")?;
            let mut content = self.text_in(&block, &["content"])?;
            if block.json["is_error"] == true {
                content.insert_str(0, "Error: ");
            }
            self.messages.push(Message {
                role: "tool",
                content,
                extra: Map::from_iter([("tool_call_id".into(), id.into())]),
            });
            has_results = true;
        }
        if !has_results || !texts.is_empty() {
            self.say("user", &texts.join("\n"));
        }
        Ok(())
    }

    fn add_assistant(&mut self, content: &Value, at: &str) -> Result<(), Error> {
        let message = self.turn_of("assistant");
        for block in blocks(content, at)? {
            match block.kind()? {
                "text" => add_line(&mut message.content, block.text()?),
                "thinking" => {
                    let shown = block.json["thinking"].as_str().unwrap_or_default();
                    let omitted = (block.json["signature"].as_str()).and_then(signature::carried);
                    let thought = omitted.unwrap_or_default() + shown;
                    if !thought.is_empty()
                        && let Value::String(all) =
                            (message.extra.entry("reasoning_content")).or_insert("".into())
                    {
                        add_line(all, &thought);
                    }
                }
                "tool_use" => {
                    let (id, name) = (block.string("id")?, block.string("name")?);
                    let input = (block.json["input"].as_object())
                        .ok_or_else(|| block.fault("input", "must be an object"))?;
                    let function = json!({"name": name, "arguments": input});
                    if let Value::Array(calls) =
                        message.extra.entry("tool_calls").or_insert(json!([]))
                    {
                        calls.push(json!({"id": id, "type": "function", "function": function}));
                    }
                }
                // A model wrote it, so nothing that the user said is lost by leaving it out.
                _ => {}
            }
        }
        Ok(())
    }

    /// Neighbours of one role are one turn, as they are at Anthropic.
    fn turn_of(&mut self, role: &'static str) -> &mut Message {
        if self.messages.last().is_none_or(|last| last.role != role) {
            self.messages.push(Message {
                role,
                content: String::new(),
                extra: Map::new(),
            });
        }
        let last = self.messages.len() - 1;
        &mut self.messages[last]
    }

    fn say(&mut self, role: &'static str, text: &str) {
        add_line(&mut self.turn_of(role).content, text);
    }

    fn text_of(&mut self, content: &Value, at: &str) -> Result<String, Error> {
        let mut text = String::new();
        for block in blocks(content, at)? {
            add_line(&mut text, &self.text_of_block(&block)?);
        }
        Ok(text)
    }

    /// Of the content that `path` leads to inside `block`.
    fn text_in(&mut self, block: &Block, path: &[&str]) -> Result<String, Error> {
        let content = path.iter().fold(block.json, |json, key| &json[key]);
        self.text_of(content, &format!("{}.{}", block.at, path.join(".")))
    }

    fn text_of_block(&mut self, block: &Block) -> Result<String, Error> {
        let kind = block.kind()?;
        if block.json["citations"]["enabled"] == true {
            return Err(block.fault("citations", "are not supported"));
        }
        let body = match (kind, block.json["source"]["type"].as_str()) {
            ("text", _) => return block.text().map(Into::into),
            ("tool_reference", _) => {
                let name = block.string("tool_name")?;
                self.loaded.insert(name.into());
                return Ok(format!("The tool {name} is now available."));
            }
            ("search_result", _) => self.text_in(block, &["content"])?,
            ("document", Some("text")) => self.text_in(block, &["source", "data"])?,
            ("document", Some("content")) => self.text_in(block, &["source", "content"])?,
            _ => {
                let problem =
                    format!("a block of type {kind:.40} is not supported; brim reads text only");
                return Err(Error::invalid(&block.at, problem));
            }
        };
        let heading = ["title", "source", "context"].map(|key| block.json[key].as_str());
        Ok(Vec::from_iter(heading.into_iter().flatten().chain([&*body])).join("\n"))
    }
}

/// A string stands for one text block.
fn blocks<'a>(content: &'a Value, at: &str) -> Result<impl Iterator<Item = Block<'a>>, Error> {
    let all = match content {
        Value::Null => &[],
        Value::String(_) => std::slice::from_ref(content),
        Value::Array(all) => all.as_slice(),
        _ => return Err(Error::invalid(at, "must be a string or a list of blocks")),
    };
    Ok(all.iter().enumerate().map(move |(index, json)| Block {
        json,
        at: format!("{at}[{index}]"),
    }))
}

impl<'a> Block<'a> {
    fn kind(&self) -> Result<&'a str, Error> {
        match self.json {
            Value::String(_) => Ok("text"),
            _ => self.string("type"),
        }
    }

    fn text(&self) -> Result<&'a str, Error> {
        self.json.as_str().map_or_else(|| self.string("text"), Ok)
    }

    fn string(&self, key: &str) -> Result<&'a str, Error> {
        (self.json[key].as_str()).ok_or_else(|| self.fault(key, "must be a string"))
    }

    fn fault(&self, key: &str, problem: &str) -> Error {
        Error::invalid(&format!("{}.{key}", self.at), problem)
    }
}

fn add_line(text: &mut String, line: &str) {
    if !text.is_empty() && !line.is_empty() {
        text.push('\n');
    }
    text.push_str(line);
}
