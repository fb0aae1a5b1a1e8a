//! Writes a response from an answer's events, and stores it before the client hears that it has ended.

use std::sync::Arc;

use axum::response::sse;
use brim_backend::{ChoiceEvent, Error, Event, FinishReason, Usage};
use jiff::Timestamp;
use serde_json::{Value, json};
use uuid::Uuid;

use super::events::Events;
use super::item::{Item, Status};
use super::output::{Entry, Output};
use super::request::Asked;
use super::store::{Stored, TenantStore};
use crate::answer::Answer;
use crate::openai::whole::ENTRY_BYTES;

pub struct Writer {
    id: Uuid,
    response: Value,
    output: Output,
    logprobs: bool,
    reasoning_tokens: usize,
    /// About the size of the output's JSON so far.
    pub bytes: usize,
    /// Where to store it, and with which input.
    store: Option<(TenantStore, Vec<Arc<Item>>)>,
}

/// How a response ended: its JSON, or why it failed.
pub type Ending = Result<String, Error>;

impl Writer {
    pub fn new(
        id: Uuid,
        answer: &Answer,
        asked: Asked,
        store: TenantStore,
        input: Vec<Arc<Item>>,
    ) -> Self {
        let store = (asked.store && store.is_on()).then_some((store, input));
        let mut response = json!({
            "id": answer.id,
            "object": "response",
            "created_at": Timestamp::now().as_second(),
            "completed_at": null,
            "status": Status::InProgress,
            "error": null,
            "incomplete_details": null,
            "model": answer.model,
            "service_tier": answer.service_tier.name(),
            "store": store.is_some(),
            "output": [],
            "usage": null,
        });
        if let (Some(fields), Value::Object(echo)) = (response.as_object_mut(), asked.echo) {
            fields.extend(echo);
        }
        let mut events = Events::new(asked.streamed);
        for kind in ["response.created", "response.in_progress"] {
            events.push(kind, || json!({"response": response}));
        }
        Self {
            id,
            response,
            output: Output::new(id, asked.tools, events),
            logprobs: asked.logprobs,
            reasoning_tokens: 0,
            bytes: 0,
            store,
        }
    }

    pub fn take_events(&mut self) -> Vec<sse::Event> {
        self.output.events.take()
    }

    pub fn add(&mut self, event: ChoiceEvent) -> Option<Ending> {
        match event {
            Ok((_, Event::Token(sampled, delta))) => {
                let scored = self.logprobs.then_some(sampled);
                let entries = scored.as_ref().map_or(0, |sampled| 1 + sampled.top.len());
                self.bytes += entries * ENTRY_BYTES + delta.content.len() + delta.reasoning.len();
                self.reasoning_tokens += usize::from(!delta.reasoning.is_empty());
                self.output.add(delta, scored);
                None
            }
            Ok((
                _,
                Event::Finish {
                    delta,
                    reason,
                    usage,
                    ..
                },
            )) => {
                self.output.add(delta, None);
                usage.map(|usage| Ok(self.finish(reason, &usage)))
            }
            Ok((_, Event::Echo(_) | Event::Pooled { .. } | Event::Verbatim { .. })) => None,
            Err(error) => {
                self.fail(&error);
                Some(Err(error))
            }
        }
    }

    fn finish(&mut self, reason: FinishReason, used: &Usage) -> String {
        let (status, kind) = if reason == FinishReason::Length {
            self.response["incomplete_details"] = json!({"reason": "max_output_tokens"});
            (Status::Incomplete, "response.incomplete")
        } else {
            self.response["completed_at"] = Timestamp::now().as_second().into();
            (Status::Completed, "response.completed")
        };
        self.output.finish(status);
        self.response["status"] = json!(status);
        self.response["output"] = self.output.entries.iter().map(Entry::json).collect();
        self.response["usage"] = usage(used, self.reasoning_tokens);
        let mut json = self.response.to_string();
        if let Some((store, input)) = self.store.take() {
            let output = (self.output.entries.drain(..)).map(|entry| entry.item.into());
            if !store.insert(self.id, Stored::new(json.clone(), input, output.collect())) {
                self.response["store"] = false.into();
                json = self.response.to_string();
            }
        }
        self.end_with(kind);
        json
    }

    fn fail(&mut self, Error { message, field, .. }: &Error) {
        // Any refusal came before the stream began, so what is left is the server's doing.
        let code = "server_error";
        let error = || json!({"code": code, "message": message, "param": field});
        self.output.events.push("error", error);
        for entry in &mut self.output.entries {
            if entry.item.status == Status::InProgress {
                entry.item.status = Status::Incomplete;
            }
        }
        self.response["output"] = self.output.entries.iter().map(Entry::json).collect();
        self.response["error"] = json!({"code": code, "message": message});
        (self.response["status"], self.response["store"]) = ("failed".into(), false.into());
        self.end_with("response.failed");
    }

    fn end_with(&mut self, kind: &str) {
        let response = self.response.take();
        (self.output.events).push(kind, || Value::from_iter([("response", response)]));
    }
}

fn usage(used: &Usage, reasoning_tokens: usize) -> Value {
    let (input, output) = (used.prompt_tokens, used.completion_tokens);
    json!({
        "input_tokens": input,
        "input_tokens_details": {"cached_tokens": used.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": output,
        "output_tokens_details": {"reasoning_tokens": reasoning_tokens.min(output)},
        "total_tokens": input + output,
        "cost": used.cost,
        "receipt": used.receipt_json(),
    })
}
