//! Turns an upstream's chunks into events, for a client of another API.

use brim_backend::{
    Delta, Event, FinishReason, Logprob, SampledToken, Token, ToolCallDelta, Usage,
};
use serde_json::Value;

use super::chunk::Chunk;

/// A choice's index, why it finished, and at which stop string.
type Finished = (usize, FinishReason, Option<String>);

#[derive(Default)]
pub struct EventReader {
    /// The last choice to finish keeps its finish, to be sent with the receipt.
    held: Option<Finished>,
}

impl EventReader {
    /// `json` is all of `chunk`.
    pub fn read(&mut self, chunk: &Chunk, json: &Value, events: &mut Vec<(usize, Event)>) {
        for (at, choice) in chunk.choices().iter().enumerate() {
            let json = &json["choices"][at];
            if choice.has_token() {
                let (mut tokens, mut delta) = (scored(&json["logprobs"]), delta(json));
                tokens.resize_with(tokens.len().max(1), SampledToken::default);
                let event = |token| {
                    (
                        choice.index,
                        Event::Token(token, std::mem::take(&mut delta)),
                    )
                };
                events.extend(tokens.into_iter().map(event));
            }
            if let Ok(Some(reason)) = choice.finish_reason() {
                // vLLM's name and SGLang's. A number there is a token's id.
                let stop = json["stop_reason"]
                    .as_str()
                    .or(json["matched_stop"].as_str());
                let earlier = self
                    .held
                    .replace((choice.index, reason, stop.map(Into::into)));
                events.extend(earlier.map(|held| finish(held, None)));
            }
        }
    }

    pub fn finish(self, usage: Usage) -> (usize, Event) {
        finish(
            self.held.unwrap_or((0, FinishReason::Stop, None)),
            Some(usage.into()),
        )
    }
}

fn finish((index, reason, stop_string): Finished, usage: Option<Box<Usage>>) -> (usize, Event) {
    let delta = Delta::default();
    (
        index,
        Event::Finish {
            delta,
            reason,
            stop_string,
            usage,
        },
    )
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn delta(choice: &Value) -> Delta {
    let delta = &choice["delta"];
    let first_text = |places: [&Value; 2]| {
        places
            .into_iter()
            .find_map(Value::as_str)
            .unwrap_or_default()
            .to_owned()
    };
    let call = |call: &Value| ToolCallDelta {
        index: call["index"].as_u64().unwrap_or(0) as usize,
        name: call["function"]["name"]
            .as_str()
            .filter(|name| !name.is_empty())
            .map(Into::into),
        arguments: call["function"]["arguments"]
            .as_str()
            .unwrap_or_default()
            .into(),
    };
    Delta {
        content: first_text([&delta["content"], &choice["text"]]),
        reasoning: first_text([&delta["reasoning_content"], &delta["reasoning"]]),
        calls: items(&delta["tool_calls"]).map(call).collect(),
    }
}

fn logprob(text: &str, bytes: &Value, logprob: &Value) -> Logprob {
    let bytes: Option<Vec<u8>> = serde::Deserialize::deserialize(bytes).ok();
    Logprob {
        token: Token {
            bytes: bytes.unwrap_or(text.into()).into(),
            ..Token::default()
        },
        logprob: logprob.as_f64().unwrap_or(0.0) as f32,
    }
}

/// From a chat's shape, or a text completion's.
fn scored(logprobs: &Value) -> Vec<SampledToken> {
    let entry = |entry: &Value| {
        logprob(
            entry["token"].as_str().unwrap_or_default(),
            &entry["bytes"],
            &entry["logprob"],
        )
    };
    let of_chat = items(&logprobs["content"]).map(|token| SampledToken {
        chosen: entry(token),
        top: items(&token["top_logprobs"]).map(entry).collect(),
    });
    let of_text = items(&logprobs["tokens"]).enumerate().map(|(at, token)| {
        let top = logprobs["top_logprobs"][at]
            .as_object()
            .into_iter()
            .flatten();
        SampledToken {
            chosen: logprob(
                token.as_str().unwrap_or_default(),
                &Value::Null,
                &logprobs["token_logprobs"][at],
            ),
            top: top
                .map(|(text, value)| logprob(text, &Value::Null, value))
                .collect(),
        }
    });
    of_chat.chain(of_text).collect()
}
