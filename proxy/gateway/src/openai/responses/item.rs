//! One thing that was said or done in a conversation, and its JSON.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use uuid::Uuid;

/// About what an item takes in memory beside its text.
const OVERHEAD_BYTES: usize = 256;

#[derive(Clone)]
pub struct Item {
    pub id: String,
    pub status: Status,
    pub kind: Kind,
    /// A message's or reasoning's words, a call's arguments or input, or a tool's output.
    pub text: String,
}

#[derive(Clone)]
pub enum Kind {
    Message(Role),
    Reasoning,
    Call { call_id: String, tool: ToolName },
    CallOutput { call_id: String, is_custom: bool },
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    System,
    Developer,
    User,
    Assistant,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    InProgress,
    Completed,
    Incomplete,
}

/// A tool as the client knows it.
#[derive(Clone, Default)]
pub struct ToolName {
    pub name: String,
    pub namespace: Option<String>,
    /// It takes free text, and not JSON.
    pub is_custom: bool,
}

impl ToolName {
    /// The name that the model sees, since chat templates have no namespaces.
    pub fn flat(&self) -> String {
        match &self.namespace {
            Some(namespace) => format!("{namespace}__{}", self.name),
            None => self.name.clone(),
        }
    }
}

impl Kind {
    pub fn new_id(&self) -> String {
        format!("{}_{}", self.id_prefix(), Uuid::new_v4().simple())
    }

    /// It holds the item's place, so that the store can find the item with no index.
    pub fn output_id(&self, response: Uuid, index: usize) -> String {
        format!("{}_{}_{index}", self.id_prefix(), response.simple())
    }

    fn id_prefix(&self) -> &'static str {
        match self {
            Self::Message(_) => "msg",
            Self::Reasoning => "rs",
            Self::Call { tool, .. } if tool.is_custom => "ctc",
            Self::Call { .. } => "fc",
            Self::CallOutput { .. } => "out",
        }
    }
}

/// The response and the index that [`Kind::output_id`] was given.
pub fn place_of(id: &str) -> Option<(Uuid, usize)> {
    let (response, index) = id.split_once('_')?.1.split_once('_')?;
    Some((response.parse().ok()?, index.parse().ok()?))
}

impl Item {
    pub fn bytes(&self) -> usize {
        let names = match &self.kind {
            Kind::Message(_) | Kind::Reasoning => 0,
            Kind::Call { call_id, tool } => {
                call_id.len() + tool.name.len() + tool.namespace.as_ref().map_or(0, String::len)
            }
            Kind::CallOutput { call_id, .. } => call_id.len(),
        };
        OVERHEAD_BYTES + self.id.len() + names + self.text.len()
    }

    /// Only a message and reasoning have one.
    pub fn part(&self, logprobs: Value) -> Option<Value> {
        let text = &self.text;
        Some(match self.kind {
            Kind::Message(Role::Assistant) => {
                let mut part = json!({"type": "output_text", "text": text, "annotations": []});
                part["logprobs"] = logprobs;
                part
            }
            Kind::Message(_) => json!({"type": "input_text", "text": text}),
            Kind::Reasoning => json!({"type": "reasoning_text", "text": text}),
            Kind::Call { .. } | Kind::CallOutput { .. } => return None,
        })
    }

    pub fn json(&self) -> Value {
        self.json_with(self.part(json!([])))
    }

    pub fn json_with(&self, part: Option<Value>) -> Value {
        let text = &self.text;
        let mut json = match &self.kind {
            Kind::Message(role) => json!({"type": "message", "role": role, "content": []}),
            Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": []}),
            Kind::Call { call_id, tool } => {
                let (kind, field) = match tool.is_custom {
                    true => ("custom_tool_call", "input"),
                    false => ("function_call", "arguments"),
                };
                let mut json =
                    json!({"type": kind, "call_id": call_id, "name": tool.name, field: text});
                if let Some(namespace) = &tool.namespace {
                    json["namespace"] = json!(namespace);
                }
                json
            }
            Kind::CallOutput { call_id, is_custom } => {
                let kind = match is_custom {
                    true => "custom_tool_call_output",
                    false => "function_call_output",
                };
                json!({"type": kind, "call_id": call_id, "output": text})
            }
        };
        if let Some(part) = part {
            json["content"] = vec![part].into();
        }
        (json["id"], json["status"]) = (json!(self.id), json!(self.status));
        json
    }
}
