//! Writes an answer in OpenAI's shapes, whole or as chunks.

use brim_accounting::ServiceTier;
use brim_backend::{
    ChoiceEvent, Delta, Echo, Event, FinishReason, SampledToken, ToolCallDelta, Usage,
};
use serde_json::{Map, Value, json};

use super::request::{Endpoint, ResponseOptions};
use super::{error, logprobs};
use crate::answer::{Answer, Completion, new_call_id};

pub struct ResponseWriter {
    model: String,
    fingerprint: String,
    endpoint: Endpoint,
    options: ResponseOptions,
    id: String,
    service_tier: ServiceTier,
    created: i64,
    prompt_tokens: usize,
    tokens_sent: usize,
    choices: Vec<Progress>,
    /// A chunk's JSON before and after its text, written once. Only for the first choice, and only
    /// without log-probabilities.
    frame: Option<(String, String)>,
}

#[derive(Clone, Copy, Default)]
struct Progress {
    has_role: bool,
    text_offset: usize,
}

impl ResponseWriter {
    pub fn new(endpoint: Endpoint, options: ResponseOptions, answer: &Answer) -> Self {
        let mut writer = Self {
            frame: None,
            model: answer.model.clone(),
            fingerprint: answer.generation.fingerprint.clone(),
            endpoint,
            options,
            id: answer.id.clone(),
            service_tier: answer.service_tier,
            created: jiff::Timestamp::now().as_second(),
            prompt_tokens: answer.generation.prompt_tokens,
            tokens_sent: 0,
            choices: vec![Progress::default(); answer.generation.choices],
        };
        if options.streamed && options.logprobs.is_none() {
            let delta = writer.delta(Delta {
                content: "\0".into(),
                ..Delta::default()
            });
            let chunk = writer
                .envelope([choice(0, delta, Value::Null, None)], None)
                .to_string();
            writer.frame = chunk
                .rsplit_once(r#""\u0000""#)
                .map(|(before, after)| (before.into(), after.into()));
        }
        writer
    }

    pub fn whole(&mut self, choices: Vec<Completion>, used: &Usage) -> Value {
        if let Some(json) = choices.first().and_then(|first| first.verbatim.as_deref()) {
            return with_receipt(json, used);
        }
        let options = self.options;
        let of_prompt = |whole: &Completion| {
            Some(logprobs::of_prompt(
                whole.echo.as_ref()?,
                options.prompt_logprobs?,
            ))
        };
        let is_chat = self.endpoint == Endpoint::Chat;
        let of_chat = choices.first().filter(|_| is_chat).and_then(of_prompt);
        let write = |(index, whole): (usize, Completion)| {
            let prompt_logprobs = (!is_chat).then(|| of_prompt(&whole)).flatten();
            let (echo, delta) = (whole.echo.as_deref().filter(|_| options.echo), whole.output);
            let logprobs = self.logprobs(index, echo, &whole.tokens);
            let content = match self.endpoint {
                Endpoint::Chat => {
                    let empty = json!({"role": "assistant", "content": null, "refusal": null});
                    ("message", self.message(delta, empty))
                }
                Endpoint::Text => {
                    let prompt = echo.map_or("", |echo| &echo.text);
                    ("text", [prompt, &delta.content].concat().into())
                }
            };
            with_prompt_logprobs(
                choice(index, content, logprobs, whole.finish_reason),
                prompt_logprobs,
            )
        };
        let choices: Vec<_> = choices.into_iter().enumerate().map(write).collect();
        with_prompt_logprobs(self.envelope(choices, Some(usage(used))), of_chat)
    }

    /// The data of each server-sent message that `event` becomes.
    pub fn chunks(&mut self, event: ChoiceEvent) -> Vec<String> {
        let (index, event) = match event {
            Ok((_, Event::Verbatim { json, usage: None })) => return vec![json],
            Ok((
                _,
                Event::Verbatim {
                    json,
                    usage: Some(used),
                },
            )) => {
                let last =
                    (self.options.usage_at_end).then(|| with_receipt(&json, &used).to_string());
                return last.into_iter().chain(["[DONE]".into()]).collect();
            }
            Ok(event) => event,
            Err(error) => return vec![error::body(&error).to_string(), "[DONE]".into()],
        };
        let mut chunks = Vec::new();
        if self.endpoint == Endpoint::Chat
            && !std::mem::replace(&mut self.choices[index].has_role, true)
        {
            let role = ("delta", json!({"role": "assistant", "content": ""}));
            chunks.push(self.chunk(choice(index, role, Value::Null, None)));
        }
        match event {
            Event::Pooled { .. } | Event::Verbatim { .. } => {}
            Event::Echo(echo) => {
                let logprobs = self.logprobs(index, Some(&echo), &[]);
                let text = ("text", echo.text.as_str().into());
                chunks.push(self.chunk(choice(index, text, logprobs, None)));
            }
            Event::Token(sampled, delta) => {
                self.tokens_sent += 1;
                chunks.push(match &self.frame {
                    Some((before, after))
                        if index == 0 && delta.reasoning.is_empty() && delta.calls.is_empty() =>
                    {
                        self.framed(before, delta.content, after)
                    }
                    _ => {
                        let logprobs = self.logprobs(index, None, &[sampled]);
                        self.chunk(choice(index, self.delta(delta), logprobs, None))
                    }
                });
            }
            Event::Finish {
                delta,
                reason,
                usage: used,
                ..
            } => {
                let last = choice(index, self.delta(delta), Value::Null, Some(reason));
                chunks.push(self.chunk(last));
                if let Some(used) = used {
                    chunks.extend(
                        self.options
                            .usage_at_end
                            .then(|| self.envelope([], Some(usage(&used))).to_string()),
                    );
                    chunks.push("[DONE]".into());
                }
            }
        }
        chunks
    }

    /// The same as [`ResponseWriter::chunk`], in a fraction of the time.
    fn framed(&self, before: &str, text: String, after: &str) -> String {
        let text = Value::from(text).to_string();
        match after
            .strip_suffix("null}")
            .filter(|_| self.options.usage_in_every_chunk)
        {
            Some(after) => {
                let (prompt, output) = (self.prompt_tokens, self.tokens_sent);
                let usage = format!(
                    r#"{{"prompt_tokens":{prompt},"completion_tokens":{output},"total_tokens":{}}}}}"#,
                    prompt + output
                );
                [before, &text, after, &usage].concat()
            }
            None => [before, &text, after].concat(),
        }
    }

    fn delta(&self, delta: Delta) -> (&'static str, Value) {
        match self.endpoint {
            Endpoint::Chat => ("delta", self.message(delta, json!({}))),
            Endpoint::Text => ("text", delta.content.into()),
        }
    }

    fn message(&self, delta: Delta, mut message: Value) -> Value {
        let (content, reasoning, calls) = (delta.content, delta.reasoning, delta.calls);
        if !content.is_empty() || calls.is_empty() {
            message["content"] = content.into();
        }
        if !reasoning.is_empty() {
            // Clients know it by one name or the other.
            message["reasoning"] = reasoning.as_str().into();
            message["reasoning_content"] = reasoning.into();
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into_iter().map(|call| self.call(call)).collect();
        }
        message
    }

    fn call(&self, call: ToolCallDelta) -> Value {
        let (index, name, arguments) = (call.index, call.name, call.arguments);
        let mut call = match name {
            Some(name) => {
                json!({"id": new_call_id(), "type": "function", "function": {"name": name, "arguments": arguments}})
            }
            None => json!({"function": {"arguments": arguments}}),
        };
        if self.options.streamed {
            call["index"] = index.into();
        }
        call
    }

    fn chunk(&self, choice: Value) -> String {
        let so_far = || token_counts(self.prompt_tokens, self.tokens_sent);
        self.envelope([choice], self.options.usage_in_every_chunk.then(so_far))
            .to_string()
    }

    fn envelope(&self, choices: impl IntoIterator<Item = Value>, usage: Option<Value>) -> Value {
        let object = match (self.endpoint, self.options.streamed) {
            (Endpoint::Chat, true) => "chat.completion.chunk",
            (Endpoint::Chat, false) => "chat.completion",
            (Endpoint::Text, _) => "text_completion",
        };
        let mut envelope = json!({
            "id": self.id,
            "object": object,
            "created": self.created,
            "model": self.model,
            "service_tier": self.service_tier.name(),
            "system_fingerprint": self.fingerprint,
        });
        envelope["choices"] = choices.into_iter().collect();
        if usage.is_some() || self.options.usage_at_end {
            envelope["usage"] = usage.into();
        }
        envelope
    }

    fn logprobs(&mut self, index: usize, echo: Option<&Echo>, tokens: &[SampledToken]) -> Value {
        let offset = &mut self.choices[index].text_offset;
        match (self.options.logprobs, self.endpoint) {
            (None, _) => Value::Null,
            (Some(_), Endpoint::Chat) => logprobs::of_chat(tokens),
            (Some(count), Endpoint::Text) => logprobs::of_text(echo, tokens, count, offset),
        }
    }
}

fn choice(
    index: usize,
    (key, content): (&str, Value),
    logprobs: Value,
    finish_reason: Option<FinishReason>,
) -> Value {
    let finish_reason = finish_reason.map(FinishReason::name);
    let mut choice =
        json!({"index": index, key: null, "logprobs": null, "finish_reason": finish_reason});
    (choice[key], choice["logprobs"]) = (content, logprobs);
    choice
}

/// vLLM puts them in a chat's response, but in each choice of a text completion.
fn with_prompt_logprobs(mut object: Value, logprobs: Option<Value>) -> Value {
    if let Some(logprobs) = logprobs {
        object["prompt_logprobs"] = logprobs;
    }
    object
}

/// An upstream's response, whose own `usage` keeps the fields that brim has no figure for.
fn with_receipt(json: &str, used: &Usage) -> Value {
    let mut response: Map<String, Value> = serde_json::from_str(json).unwrap_or_default();
    let (mut all, ours) = (
        response
            .get("usage")
            .and_then(Value::as_object)
            .cloned()
            .unwrap_or_default(),
        usage(used),
    );
    for (name, value) in ours.as_object().into_iter().flatten() {
        match (all.get_mut(name), value) {
            (Some(Value::Object(theirs)), Value::Object(ours)) if name != "receipt" => {
                theirs.extend(ours.clone())
            }
            _ => drop(all.insert(name.clone(), value.clone())),
        }
    }
    response.insert("usage".into(), all.into());
    response.into()
}

fn token_counts(prompt: usize, output: usize) -> Value {
    json!({"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output})
}

pub fn usage(used: &Usage) -> Value {
    let mut usage = token_counts(used.prompt_tokens, used.completion_tokens);
    usage["prompt_tokens_details"] = json!({"cached_tokens": used.cached_tokens});
    usage["cost"] = json!(used.cost);
    usage["receipt"] = used.receipt_json();
    usage
}
