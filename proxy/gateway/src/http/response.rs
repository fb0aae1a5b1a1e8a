//! Writes an answer in OpenAI's shapes, whole or as chunks.

use std::sync::Arc;

use brim_batcher::Class;
use brim_meter::Bill;
use serde_json::{Value, json};

use super::request::{Endpoint, Shape};
use super::{failure, logprobs};
use crate::answer::{Delivery, Echo, Generation, Output, Token, Whole};
use crate::service::Service;
use crate::text::{Call, Said};

/// Mistral's template takes no other kind of id than nine letters and digits.
const CALL_ID_LENGTH: usize = 9;

pub struct Writer {
    service: Arc<Service>,
    endpoint: Endpoint,
    shape: Shape,
    id: String,
    class: Class,
    created: i64,
    prompt_tokens: usize,
    tokens_sent: usize,
    choices: Vec<Progress>,
    /// What comes before and after the first choice's text, where chunks have no log-probabilities.
    frame: Option<(String, String)>,
}

#[derive(Clone, Copy, Default)]
struct Progress {
    has_role: bool,
    text_offset: usize,
}

impl Writer {
    pub fn new(
        service: Arc<Service>,
        endpoint: Endpoint,
        shape: Shape,
        generation: &Generation,
    ) -> Self {
        let prefix = if endpoint == Endpoint::Chat {
            "chatcmpl"
        } else {
            "cmpl"
        };
        let mut writer = Self {
            frame: None,
            service,
            endpoint,
            shape,
            id: format!("{prefix}-{}", generation.id),
            class: generation.class,
            created: jiff::Timestamp::now().as_second(),
            prompt_tokens: generation.prompt_tokens,
            tokens_sent: 0,
            choices: vec![Progress::default(); generation.choices],
        };
        if shape.streamed && !shape.logprobs {
            let delta = writer.delta(Said {
                content: "\0".into(),
                ..Said::default()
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

    pub fn whole(&mut self, choices: Vec<Whole>, bill: &Bill) -> Value {
        let write = |(
            index,
            Whole {
                echo,
                tokens,
                said,
                reason,
            },
        )| {
            let logprobs = self.logprobs(index, echo.as_deref(), &tokens);
            let content = match self.endpoint {
                Endpoint::Chat => (
                    "message",
                    self.message(
                        said,
                        json!({"role": "assistant", "content": null, "refusal": null}),
                    ),
                ),
                Endpoint::Text => (
                    "text",
                    [echo.as_ref().map_or("", |echo| &echo.text), &said.content]
                        .concat()
                        .into(),
                ),
            };
            choice(index, content, logprobs, Some(reason))
        };
        let choices: Vec<_> = choices.into_iter().enumerate().map(write).collect();
        self.envelope(choices, Some(usage(bill)))
    }

    /// The data of the server-sent events for one output.
    pub fn chunks(&mut self, delivery: Delivery) -> Vec<String> {
        let (index, output) = match delivery {
            Ok(delivery) => delivery,
            Err(error) => return vec![failure::body(&error).to_string(), "[DONE]".into()],
        };
        let mut chunks = Vec::new();
        if self.endpoint == Endpoint::Chat
            && !std::mem::replace(&mut self.choices[index].has_role, true)
        {
            chunks.push(self.chunk(choice(
                index,
                ("delta", json!({"role": "assistant", "content": ""})),
                Value::Null,
                None,
            )));
        }
        match output {
            Output::Echo(echo) => {
                let logprobs = self.logprobs(index, Some(&echo), &[]);
                chunks.push(self.chunk(choice(
                    index,
                    ("text", echo.text.as_str().into()),
                    logprobs,
                    None,
                )));
            }
            Output::Token(sampled, said) => {
                self.tokens_sent += 1;
                chunks.push(match &self.frame {
                    Some((before, after))
                        if index == 0 && said.reasoning.is_empty() && said.calls.is_empty() =>
                    {
                        self.framed(before, said.content, after)
                    }
                    _ => {
                        let logprobs = self.logprobs(index, None, &[sampled]);
                        self.chunk(choice(index, self.delta(said), logprobs, None))
                    }
                });
            }
            Output::End { said, reason, bill } => {
                chunks.push(self.chunk(choice(index, self.delta(said), Value::Null, Some(reason))));
                if let Some(bill) = bill {
                    chunks.extend(
                        self.shape
                            .usage_at_end
                            .then(|| self.envelope([], Some(usage(&bill))).to_string()),
                    );
                    chunks.push("[DONE]".into());
                }
            }
        }
        chunks
    }

    /// The same as [`Writer::chunk`], in a fraction of the time.
    fn framed(&self, before: &str, text: String, after: &str) -> String {
        let text = Value::from(text).to_string();
        match after
            .strip_suffix("null}")
            .filter(|_| self.shape.usage_in_every_chunk)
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

    fn delta(&self, said: Said) -> (&'static str, Value) {
        match self.endpoint {
            Endpoint::Chat => ("delta", self.message(said, json!({}))),
            Endpoint::Text => ("text", said.content.into()),
        }
    }

    fn message(
        &self,
        Said {
            content,
            reasoning,
            calls,
        }: Said,
        mut message: Value,
    ) -> Value {
        if !content.is_empty() || calls.is_empty() {
            message["content"] = content.into();
        }
        if !reasoning.is_empty() {
            message["reasoning_content"] = reasoning.into();
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into_iter().map(|call| self.call(call)).collect();
        }
        message
    }

    fn call(
        &self,
        Call {
            index,
            name,
            arguments,
        }: Call,
    ) -> Value {
        let id = || {
            (0..CALL_ID_LENGTH)
                .map(|_| fastrand::alphanumeric())
                .collect::<String>()
        };
        let mut call = match name {
            Some(name) => {
                json!({"id": id(), "type": "function", "function": {"name": name, "arguments": arguments}})
            }
            None => json!({"function": {"arguments": arguments}}),
        };
        if self.shape.streamed {
            call["index"] = index.into();
        }
        call
    }

    fn chunk(&self, choice: Value) -> String {
        let so_far = || token_counts(self.prompt_tokens, self.tokens_sent);
        self.envelope([choice], self.shape.usage_in_every_chunk.then(so_far))
            .to_string()
    }

    fn envelope(&self, choices: impl IntoIterator<Item = Value>, usage: Option<Value>) -> Value {
        let object = match (self.endpoint, self.shape.streamed) {
            (Endpoint::Chat, true) => "chat.completion.chunk",
            (Endpoint::Chat, false) => "chat.completion",
            (Endpoint::Text, _) => "text_completion",
        };
        let mut envelope = json!({
            "id": self.id,
            "object": object,
            "created": self.created,
            "model": self.service.model_name,
            "service_tier": self.class.name(),
        });
        envelope["choices"] = choices.into_iter().collect();
        if usage.is_some() || self.shape.usage_at_end {
            envelope["usage"] = usage.into();
        }
        envelope
    }

    fn logprobs(&mut self, index: usize, echo: Option<&Echo>, tokens: &[Token]) -> Value {
        match self.endpoint {
            _ if !self.shape.logprobs => Value::Null,
            Endpoint::Chat => logprobs::of_chat(&self.service.text, tokens),
            Endpoint::Text => logprobs::of_text(
                &self.service.text,
                echo,
                tokens,
                &mut self.choices[index].text_offset,
            ),
        }
    }
}

fn choice(
    index: usize,
    (key, content): (&str, Value),
    logprobs: Value,
    finish_reason: Option<&str>,
) -> Value {
    let mut choice =
        json!({"index": index, key: null, "logprobs": null, "finish_reason": finish_reason});
    (choice[key], choice["logprobs"]) = (content, logprobs);
    choice
}

fn token_counts(prompt: usize, output: usize) -> Value {
    json!({"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output})
}

pub fn usage(
    Bill {
        tokens,
        cost,
        receipt,
        ..
    }: &Bill,
) -> Value {
    let mut usage = token_counts(tokens.prompt, tokens.output);
    usage["prompt_tokens_details"] = json!({"cached_tokens": tokens.cached});
    usage["cost"] = json!(cost);
    usage["receipt"] = json!(receipt);
    usage
}
