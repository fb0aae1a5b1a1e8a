//! Tags a request with the ids that an agent gives its conversation, so that a report can say what a task cost.
//!
//! The user never asked for these tags. So they never replace one, and never cause a refusal.

use axum::http::HeaderMap;
use brim_accounting::MAX_TAGS;
use brim_backend::Request;
use serde_json::Value;

const CONVERSATION: &str = "conversation";
const AGENT: &str = "agent";
const CONVERSATION_HEADERS: [&str; 5] = [
    "x-claude-code-session-id",
    // Codex's, and its older spelling.
    "session-id",
    "session_id",
    "x-opencode-session",
    "x-session-id",
];
const AGENT_HEADERS: [&str; 2] = ["x-claude-code-agent-id", "thread-id"];

pub fn label(headers: &HeaderMap, request: &mut Request) {
    let first = |names: &[&str]| {
        let values = names.iter().filter_map(|name| headers.get(*name));
        let mut ids = values.filter_map(|value| value.to_str().ok());
        ids.find(|id| !id.is_empty())
    };
    let Some(conversation) = first(&CONVERSATION_HEADERS) else {
        return;
    };
    tag(request, CONVERSATION, conversation);
    // Codex's main thread has the conversation's id.
    if let Some(agent) = first(&AGENT_HEADERS).filter(|agent| *agent != conversation) {
        tag(request, AGENT, agent);
    }
}

/// Claude Code packs its conversation's id into `metadata.user_id`. Left there, each would count as a new user.
pub fn label_from_user_id(request: &mut Request) {
    let ids: Value = request.user.parse().unwrap_or_default();
    let id = |key: &str| ids[key].as_str().filter(|id| !id.is_empty());
    if let Some(conversation) = id("session_id") {
        let user = id("account_uuid").or_else(|| id("device_id"));
        request.user = user.unwrap_or_default().into();
        tag(request, CONVERSATION, conversation);
    }
}

fn tag(request: &mut Request, key: &str, id: &str) {
    if request.tags.len() < MAX_TAGS {
        (request.tags.entry(key.into())).or_insert_with(|| format!("{id:.128}"));
    }
}
