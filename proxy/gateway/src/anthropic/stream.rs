//! Writes a message as Anthropic's events. Each block starts, grows and stops before the next starts.

use brim_backend::ChoiceEvent;
use serde_json::{Value, json};

use super::content::{Kind, Piece};
use super::error;
use super::response::{Ending, MessageWriter, empty_block};

pub struct StreamWriter {
    message: MessageWriter,
    /// The index of the block that has started and not stopped.
    open: Option<usize>,
}

impl StreamWriter {
    pub fn new(message: MessageWriter) -> Self {
        let open = None;
        Self { message, open }
    }

    /// The first event. Cache reads are known only at the end, where the counts are sent again.
    pub fn start(message: &MessageWriter, prompt_tokens: usize) -> Value {
        let so_far = Ending {
            usage: message.token_counts(prompt_tokens, 0, 0),
            ..Ending::default()
        };
        json!({"type": "message_start", "message": message.message(so_far)})
    }

    pub fn events(&mut self, event: ChoiceEvent) -> Vec<Value> {
        let (pieces, ending) = match event {
            Ok((_, event)) => self.message.add(event),
            Err(error) => return vec![error::event(&error)],
        };
        let mut events = Vec::new();
        for piece in pieces {
            self.write(piece, &mut events);
        }
        if let Some(ending) = ending {
            self.stop_block(&mut events);
            let delta =
                json!({"stop_reason": ending.stop_reason, "stop_sequence": ending.stop_sequence});
            events.extend([
                json!({"type": "message_delta", "delta": delta, "usage": ending.usage}),
                json!({"type": "message_stop"}),
            ]);
        }
        events
    }

    fn write(&mut self, (index, text): Piece, events: &mut Vec<Value>) {
        if self.open < Some(index) {
            self.stop_block(events);
            self.open = Some(index);
            let block = empty_block(&self.message.content.blocks[index].kind);
            events.push(
                json!({"type": "content_block_start", "index": index, "content_block": block}),
            );
        }
        let delta = match self.message.content.blocks[index].kind {
            Kind::Text => json!({"type": "text_delta", "text": text}),
            // An empty delta still shows the client that the answer is moving.
            Kind::Thinking if self.message.options.omits_thinking => {
                json!({"type": "thinking_delta", "thinking": ""})
            }
            Kind::Thinking => json!({"type": "thinking_delta", "thinking": text}),
            Kind::ToolUse { .. } => json!({"type": "input_json_delta", "partial_json": text}),
        };
        events.push(block_delta(index, delta));
    }

    fn stop_block(&mut self, events: &mut Vec<Value>) {
        let Some(index) = self.open.take() else {
            return;
        };
        let block = &self.message.content.blocks[index];
        if block.kind == Kind::Thinking {
            let signature = self.message.signature(block);
            let delta = json!({"type": "signature_delta", "signature": signature});
            events.push(block_delta(index, delta));
        }
        events.push(json!({"type": "content_block_stop", "index": index}));
    }
}

fn block_delta(index: usize, delta: Value) -> Value {
    json!({"type": "content_block_delta", "index": index, "delta": delta})
}
