//! Sorts an answer's pieces into items, with the events that open, fill and close each.

use std::collections::HashMap;
use std::mem::take;

use brim_backend::{Delta, SampledToken, ToolCallDelta};
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use uuid::Uuid;

use super::events::Events;
use super::item::{Item, Kind, Role, Status, ToolName};
use super::tools::ToolNames;
use crate::answer::new_call_id;
use crate::openai::logprobs;

pub struct Output {
    pub events: Events,
    pub entries: Vec<Entry>,
    response: Uuid,
    tools: ToolNames,
    /// The entry of each call, by the backend's index.
    calls: HashMap<usize, usize>,
    /// White space that starts a message only if words follow it. Models put some around their calls.
    blank: String,
    /// Scored tokens whose text has not been sent.
    unsent: Vec<SampledToken>,
}

pub struct Entry {
    pub item: Item,
    scored: Vec<SampledToken>,
}

impl Entry {
    pub fn json(&self) -> Value {
        self.item.json_with(self.item.part(scores(&self.scored)))
    }
}

impl Output {
    pub fn new(response: Uuid, tools: ToolNames, events: Events) -> Self {
        Self {
            events,
            entries: Vec::new(),
            response,
            tools,
            calls: HashMap::new(),
            blank: String::new(),
            unsent: Vec::new(),
        }
    }

    /// `scored` is the token that brought it, if the request asked for log-probabilities.
    pub fn add(&mut self, delta: Delta, scored: Option<SampledToken>) {
        (self.unsent).extend(scored.filter(|sampled| !sampled.chosen.token.is_special));
        if !delta.reasoning.is_empty() {
            let index = self.in_progress(|kind| matches!(kind, Kind::Reasoning));
            let index = index.unwrap_or_else(|| self.open(Kind::Reasoning));
            self.write(index, &delta.reasoning);
        }
        if !delta.content.is_empty() {
            self.add_content(&delta.content);
        }
        delta.calls.into_iter().for_each(|call| self.add_call(call));
    }

    /// `status` is that of the items that are still open.
    pub fn finish(&mut self, status: Status) {
        let has_answer =
            (self.entries.iter()).any(|entry| !matches!(entry.item.kind, Kind::Reasoning));
        if !has_answer && (status == Status::Completed || self.entries.is_empty()) {
            self.open_message();
        }
        if let Some(index) = self.in_progress(|kind| matches!(kind, Kind::Message(_))) {
            self.entries[index].scored.append(&mut self.unsent);
        }
        for index in 0..self.entries.len() {
            self.close(index, status);
        }
    }

    /// The last entry, if it is open and of the wanted kind.
    fn in_progress(&self, is_wanted: fn(&Kind) -> bool) -> Option<usize> {
        let item = &self.entries.last()?.item;
        (item.status == Status::InProgress && is_wanted(&item.kind)).then(|| self.entries.len() - 1)
    }

    fn add_content(&mut self, text: &str) {
        match self.in_progress(|kind| matches!(kind, Kind::Message(_))) {
            Some(index) => self.write(index, text),
            None => {
                self.blank += text;
                if !text.trim().is_empty() {
                    self.open_message();
                }
            }
        }
    }

    fn open_message(&mut self) {
        let text = take(&mut self.blank);
        // Earlier tokens spelled reasoning, calls or their markup.
        let mut bytes = 0;
        let own = self.unsent.iter().rev().take_while(|sampled| {
            let is_needed = bytes < text.len();
            bytes += sampled.chosen.token.bytes.len();
            is_needed
        });
        let earlier = self.unsent.len() - own.count();
        self.unsent.drain(..earlier);
        let index = self.open(Kind::Message(Role::Assistant));
        if !text.is_empty() {
            self.write(index, &text);
        }
    }

    fn add_call(&mut self, call: ToolCallDelta) {
        let known = self.calls.get(&call.index).copied();
        // Some upstreams repeat the name in every piece, and some give every call one index.
        let is_new = |&index: &usize| call.name.is_some() && self.is_whole(index);
        let index = known.filter(|index| !is_new(index)).unwrap_or_else(|| {
            let name = call.name.unwrap_or_default();
            let tool = self.tools.get(&name).cloned().unwrap_or(ToolName {
                name,
                ..ToolName::default()
            });
            let call_id = new_call_id();
            self.open(Kind::Call { call_id, tool })
        });
        self.calls.insert(call.index, index);
        if self.entries[index].item.status == Status::InProgress && !call.arguments.is_empty() {
            self.write(index, &call.arguments);
        }
    }

    /// An upstream may interleave its calls, so one can go on until its JSON has ended.
    fn is_whole(&self, index: usize) -> bool {
        let item = &self.entries[index].item;
        item.status != Status::InProgress
            || !matches!(item.kind, Kind::Call { .. })
            || serde_json::from_str::<IgnoredAny>(&item.text).is_ok()
    }

    fn open(&mut self, kind: Kind) -> usize {
        let index = self.entries.len();
        if let Some(last) = index.checked_sub(1).filter(|&last| self.is_whole(last)) {
            self.close(last, Status::Completed);
        }
        self.blank.clear();
        let item = Item {
            id: kind.output_id(self.response, index),
            status: Status::InProgress,
            kind,
            text: String::new(),
        };
        let added = || json!({"output_index": index, "item": item.json_with(None)});
        self.events.push("response.output_item.added", added);
        if let Some(part) = item.part(json!([])) {
            let added = || about(&item, index, json!({"part": part}));
            self.events.push("response.content_part.added", added);
        }
        let scored = Vec::new();
        self.entries.push(Entry { item, scored });
        index
    }

    fn write(&mut self, index: usize, text: &str) {
        let Entry { item, scored } = &mut self.entries[index];
        item.text += text;
        let (kind, tokens) = match &item.kind {
            Kind::Message(_) => ("response.output_text.delta", Some(take(&mut self.unsent))),
            Kind::Reasoning => ("response.reasoning_text.delta", None),
            // Its input is inside JSON, and is sent once that is whole.
            Kind::Call { tool, .. } if tool.is_custom => return,
            _ => ("response.function_call_arguments.delta", None),
        };
        self.events.push(kind, || {
            let mut fields = json!({"delta": text});
            if let Some(tokens) = &tokens {
                fields["logprobs"] = scores(tokens);
            }
            about(item, index, fields)
        });
        scored.extend(tokens.into_iter().flatten());
    }

    fn close(&mut self, index: usize, status: Status) {
        let item = &self.entries[index].item;
        if item.status != Status::InProgress {
            return;
        }
        // Clients parse a call's arguments, even if its function takes none.
        let takes_json = matches!(&item.kind, Kind::Call { tool, .. } if !tool.is_custom);
        if takes_json && item.text.is_empty() && status == Status::Completed {
            self.write(index, "{}");
        }
        let entry = &mut self.entries[index];
        entry.item.status = status;
        if matches!(&entry.item.kind, Kind::Call { tool, .. } if tool.is_custom) {
            entry.item.text = custom_input(take(&mut entry.item.text));
        }
        let Entry { item, scored } = &*entry;
        let text = &item.text;
        let mut push = |kind, fields: &dyn Fn() -> Value| {
            self.events.push(kind, || about(item, index, fields()));
        };
        match &item.kind {
            Kind::Message(_) => {
                let done = || json!({"text": text, "logprobs": scores(scored)});
                push("response.output_text.done", &done);
            }
            Kind::Reasoning => push("response.reasoning_text.done", &|| json!({"text": text})),
            Kind::Call { tool, .. } if tool.is_custom => {
                let (delta, done) = (|| json!({"delta": text}), || json!({"input": text}));
                push("response.custom_tool_call_input.delta", &delta);
                push("response.custom_tool_call_input.done", &done);
            }
            _ => {
                let done = || json!({"arguments": text});
                push("response.function_call_arguments.done", &done);
            }
        }
        if has_part(item) {
            let done = || json!({"part": item.part(scores(scored))});
            push("response.content_part.done", &done);
        }
        let done = || json!({"output_index": index, "item": entry.json()});
        self.events.push("response.output_item.done", done);
    }
}

fn has_part(item: &Item) -> bool {
    matches!(item.kind, Kind::Message(_) | Kind::Reasoning)
}

/// Adds which item an event's `fields` are about.
fn about(item: &Item, index: usize, mut fields: Value) -> Value {
    (fields["item_id"], fields["output_index"]) = (json!(item.id), index.into());
    if has_part(item) {
        fields["content_index"] = 0.into();
    }
    fields
}

fn scores(tokens: &[SampledToken]) -> Value {
    logprobs::of_chat(tokens)["content"].take()
}

/// If the model wrote anything but `{"input": TEXT}`, the tool gets all that it wrote.
fn custom_input(arguments: String) -> String {
    let parsed: Value = arguments.parse().unwrap_or_default();
    parsed["input"].as_str().map_or(arguments, Into::into)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn items(deltas: impl IntoIterator<Item = Delta>) -> Vec<(Value, String)> {
        let mut output = Output::new(Uuid::nil(), ToolNames::new(), Events::new(false));
        deltas.into_iter().for_each(|delta| output.add(delta, None));
        output.finish(Status::Completed);
        let named = |entry: Entry| (entry.json()["name"].take(), entry.item.text);
        output.entries.into_iter().map(named).collect()
    }

    fn piece(index: usize, name: Option<&str>, arguments: &str) -> Delta {
        let (name, arguments) = (name.map(Into::into), arguments.into());
        Delta {
            calls: vec![ToolCallDelta {
                index,
                name,
                arguments,
            }],
            ..Delta::default()
        }
    }

    #[test]
    fn calls_are_told_apart_however_an_upstream_cuts_them() {
        let (f, g) = (Some("f"), Some("g"));
        let blank = Delta {
            content: "\n".into(),
            ..Delta::default()
        };
        for deltas in [
            vec![
                piece(0, f, "[1"),
                piece(1, g, "{"),
                piece(0, None, "]"),
                piece(1, None, "}"),
            ],
            vec![piece(0, f, "[1"), piece(0, f, "]"), piece(1, g, "{}")],
            vec![piece(0, f, "[1]"), piece(0, g, "{}")],
            vec![piece(0, f, "[1]"), blank, piece(1, g, "")],
        ] {
            assert_eq!(
                items(deltas),
                [("f".into(), "[1]".into()), ("g".into(), "{}".into())]
            );
        }
    }
}
