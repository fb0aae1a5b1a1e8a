//! Builds an answer's message from its events.

use brim_accounting::ServiceTier;
use brim_backend::{ChoiceEvent, Delta, Error, Event, FinishReason, Usage};
use futures::StreamExt;
use futures::stream::BoxStream;
use serde_json::{Value, json};

use super::content::{Block, Content, Kind, Piece};
use super::request::ResponseOptions;
use super::signature;
use crate::answer::Answer;

pub struct MessageWriter {
    pub content: Content,
    pub options: ResponseOptions,
    id: String,
    model: String,
    service_tier: ServiceTier,
    /// The model's, in tokens.
    context: Option<usize>,
}

/// What a message knows only at its end.
#[derive(Default)]
pub struct Ending {
    pub stop_reason: Option<&'static str>,
    pub stop_sequence: Option<String>,
    pub usage: Value,
}

impl MessageWriter {
    pub fn new(answer: &Answer, options: ResponseOptions, context: Option<usize>) -> Self {
        Self {
            content: Content::default(),
            options,
            id: answer.id.clone(),
            model: answer.model.clone(),
            service_tier: answer.service_tier,
            context,
        }
    }

    pub async fn whole(
        mut self,
        mut events: BoxStream<'static, ChoiceEvent>,
    ) -> Result<Value, Error> {
        loop {
            let (_, event) = events.next().await.ok_or_else(Error::stopping)??;
            if let (_, Some(ending)) = self.add(event) {
                return Ok(self.message(ending));
            }
        }
    }

    pub fn add(&mut self, event: Event) -> (Vec<Piece>, Option<Ending>) {
        match event {
            Event::Token(_, delta) => (self.add_delta(delta), None),
            Event::Finish {
                delta,
                reason,
                stop_string,
                usage,
            } => {
                let mut pieces = self.add_delta(delta);
                pieces.extend(self.content.finish());
                let ending = usage.map(|used| self.ending(reason, stop_string, &used));
                (pieces, ending)
            }
            // This API asks for neither.
            Event::Echo(_) | Event::Pooled { .. } | Event::Verbatim { .. } => (Vec::new(), None),
        }
    }

    fn add_delta(&mut self, delta: Delta) -> Vec<Piece> {
        match self.options.max_tokens {
            Some(0) => Vec::new(),
            _ => self.content.add(delta),
        }
    }

    fn ending(&self, reason: FinishReason, stop_string: Option<String>, used: &Usage) -> Ending {
        let (output, most) = (used.completion_tokens, self.options.max_tokens);
        let is_context_full = most.is_none_or(|most| output < most)
            && (self.context).is_some_and(|context| used.prompt_tokens + output >= context);
        // Some upstreams end a call with `stop`. And no client should run a call whose input is lost.
        let has_called = self.content.calls().next().is_some()
            && self.content.calls().all(|call| call.input().is_some());
        let stop_reason = match reason {
            _ if most == Some(0) => "max_tokens",
            FinishReason::Length if is_context_full => "model_context_window_exceeded",
            FinishReason::Length => "max_tokens",
            FinishReason::Stop if stop_string.is_some() => "stop_sequence",
            _ if has_called => "tool_use",
            _ => "end_turn",
        };
        let mut usage = self.token_counts(used.prompt_tokens, used.cached_tokens, output);
        (usage["cost"], usage["receipt"]) = (json!(used.cost), used.receipt_json());
        Ending {
            stop_reason: Some(stop_reason),
            stop_sequence: stop_string.filter(|_| stop_reason == "stop_sequence"),
            usage,
        }
    }

    /// Anthropic's three counts of input add up to the prompt. Writing to brim's cache costs nothing extra.
    pub fn token_counts(&self, prompt: usize, cached: usize, output: usize) -> Value {
        let service_tier = match self.service_tier {
            ServiceTier::Priority => "priority",
            ServiceTier::Default => "standard",
            ServiceTier::Flex => "batch",
        };
        json!({
            "input_tokens": prompt.saturating_sub(cached),
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": output,
            "service_tier": service_tier,
        })
    }

    /// With the blocks so far.
    pub fn message(&self, ending: Ending) -> Value {
        let content = self.content.blocks.iter().map(|block| self.block(block));
        json!({
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content.collect::<Value>(),
            "stop_reason": ending.stop_reason,
            "stop_sequence": ending.stop_sequence,
            "usage": ending.usage,
        })
    }

    fn block(&self, block: &Block) -> Value {
        let mut json = empty_block(&block.kind);
        match block.kind {
            Kind::Text => json["text"] = json!(block.text),
            Kind::ToolUse { .. } => json["input"] = block.input().unwrap_or_default().into(),
            Kind::Thinking => {
                json["signature"] = self.signature(block).into();
                if !self.options.omits_thinking {
                    json["thinking"] = json!(block.text);
                }
            }
        }
        json
    }

    pub fn signature(&self, thinking: &Block) -> String {
        match self.options.omits_thinking {
            true => signature::carrying(&thinking.text),
            false => signature::carrying(""),
        }
    }
}

pub fn empty_block(kind: &Kind) -> Value {
    match kind {
        Kind::Text => json!({"type": "text", "text": ""}),
        Kind::Thinking => json!({"type": "thinking", "thinking": "", "signature": ""}),
        Kind::ToolUse { id, name, .. } => {
            json!({"type": "tool_use", "id": id, "name": name, "input": {}})
        }
    }
}
