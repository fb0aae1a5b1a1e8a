//! A stream's server-sent events, numbered in order.

use axum::response::sse::Event;
use serde_json::Value;

pub struct Events {
    is_streamed: bool,
    ready: Vec<Event>,
    sequence_number: usize,
}

impl Events {
    pub fn new(is_streamed: bool) -> Self {
        Self {
            is_streamed,
            ready: Vec::new(),
            sequence_number: 0,
        }
    }

    /// `fields` is not called for a response that is sent whole.
    pub fn push(&mut self, kind: &str, fields: impl FnOnce() -> Value) {
        if self.is_streamed {
            let mut data = fields();
            (data["type"], data["sequence_number"]) = (kind.into(), self.sequence_number.into());
            self.sequence_number += 1;
            (self.ready).push(Event::default().event(kind).data(data.to_string()));
        }
    }

    pub fn take(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.ready)
    }
}
