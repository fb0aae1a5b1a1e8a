//! Writes an answer in OpenAI's shapes, whole or as chunks.

use std::sync::Arc;

use brim_batcher::Class;
use brim_meter::Bill;
use brim_step::{Scored, TokenId};
use serde_json::{Map, Value, json};

use super::failure;
use super::request::{Endpoint, Shape};
use crate::error::Error;
use crate::service::{Finish, Generation, Output, Service, Token};

pub struct Writer {
    service: Arc<Service>,
    endpoint: Endpoint,
    shape: Shape,
    id: String,
    class: Class,
    created: i64,
    prompt_tokens: usize,
    tokens_sent: usize,
    /// Where the next token starts in the answer, in characters.
    text_offset: usize,
    /// What comes before and after a token's text, where chunks have no log-probabilities.
    frame: Option<(String, String)>,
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
            text_offset: 0,
        };
        if shape.streamed && !shape.logprobs {
            let chunk = writer
                .envelope(
                    Some(choice(writer.delta("\0".into()), Value::Null, None)),
                    None,
                )
                .to_string();
            writer.frame = chunk
                .rsplit_once(r#""\u0000""#)
                .map(|(before, after)| (before.into(), after.into()));
        }
        writer
    }

    pub fn whole(&mut self, tokens: &[Token], finish: &Finish) -> Value {
        let text = tokens
            .iter()
            .map(|token| token.text.as_str())
            .collect::<String>()
            + &finish.text;
        let content = match self.endpoint {
            Endpoint::Chat => (
                "message",
                json!({"role": "assistant", "content": text, "refusal": null}),
            ),
            Endpoint::Text => ("text", text.into()),
        };
        let choice = choice(content, self.logprobs(tokens), Some(finish.reason));
        self.envelope(Some(choice), Some(usage(&finish.bill)))
    }

    /// The data of the server-sent events for one output.
    pub fn chunks(&mut self, output: Result<Output, Error>) -> Vec<String> {
        let mut chunks = Vec::new();
        match output {
            Ok(Output::Token(token)) => {
                if self.endpoint == Endpoint::Chat && self.tokens_sent == 0 {
                    let role = ("delta", json!({"role": "assistant", "content": ""}));
                    chunks.push(self.chunk(choice(role, Value::Null, None)));
                }
                self.tokens_sent += 1;
                chunks.push(match &self.frame {
                    Some((before, after)) => self.framed(before, token.text, after),
                    None => {
                        let logprobs = self.logprobs(std::slice::from_ref(&token));
                        self.chunk(choice(self.delta(token.text), logprobs, None))
                    }
                });
            }
            Ok(Output::Finish(finish)) => {
                chunks.push(self.chunk(choice(
                    self.delta(finish.text),
                    Value::Null,
                    Some(finish.reason),
                )));
                if self.shape.usage_at_end {
                    chunks.push(self.envelope(None, Some(usage(&finish.bill))).to_string());
                }
                chunks.push("[DONE]".into());
            }
            Err(error) => chunks.extend([failure::body(&error).to_string(), "[DONE]".into()]),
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

    fn delta(&self, text: String) -> (&'static str, Value) {
        match self.endpoint {
            Endpoint::Chat => ("delta", json!({"content": text})),
            Endpoint::Text => ("text", text.into()),
        }
    }

    fn chunk(&self, choice: Value) -> String {
        let so_far = || token_counts(self.prompt_tokens, self.tokens_sent);
        self.envelope(Some(choice), self.shape.usage_in_every_chunk.then(so_far))
            .to_string()
    }

    fn envelope(&self, choice: Option<Value>, usage: Option<Value>) -> Value {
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
        envelope["choices"] = choice.into_iter().collect();
        if usage.is_some() || self.shape.usage_at_end {
            envelope["usage"] = usage.into();
        }
        envelope
    }

    fn logprobs(&mut self, tokens: &[Token]) -> Value {
        match self.endpoint {
            _ if !self.shape.logprobs => Value::Null,
            Endpoint::Chat => self.chat_logprobs(tokens),
            Endpoint::Text => self.text_logprobs(tokens),
        }
    }

    fn chat_logprobs(&self, tokens: &[Token]) -> Value {
        let entry = |scored: &Scored| {
            let bytes = self.service.text.bytes(scored.token);
            json!({"token": self.spelling(scored.token), "logprob": scored.logprob, "bytes": bytes})
        };
        let with_alternatives = |Token { sampled, .. }: &Token| {
            let mut chosen = entry(&sampled.chosen);
            chosen["top_logprobs"] = sampled.top[..sampled.top_len].iter().map(entry).collect();
            chosen
        };
        json!({"content": tokens.iter().map(with_alternatives).collect::<Value>(), "refusal": null})
    }

    fn text_logprobs(&mut self, tokens: &[Token]) -> Value {
        let (mut spellings, mut logprobs, mut tops, mut offsets) = (vec![], vec![], vec![], vec![]);
        for Token { sampled, .. } in tokens {
            spellings.push(self.spelling(sampled.chosen.token));
            logprobs.push(sampled.chosen.logprob);
            let top = sampled.top[..sampled.top_len]
                .iter()
                .chain([&sampled.chosen]);
            tops.push(
                top.map(|s| (self.spelling(s.token), s.logprob.into()))
                    .collect::<Map<_, _>>(),
            );
            offsets.push(self.text_offset);
            let starts_character = |byte: &&u8| !(0x80..0xc0).contains(*byte);
            let bytes = self.service.text.shown_bytes(sampled.chosen.token);
            self.text_offset += bytes.iter().filter(starts_character).count();
        }
        json!({"tokens": spellings, "token_logprobs": logprobs, "top_logprobs": tops, "text_offset": offsets})
    }

    /// Part of a character is spelled as OpenAI spells it, so that such tokens stay distinct.
    fn spelling(&self, token: TokenId) -> String {
        let bytes = self.service.text.bytes(token);
        match str::from_utf8(bytes) {
            Ok("") => format!("token_id:{token}"),
            Ok(text) => text.into(),
            Err(_) => bytes
                .iter()
                .fold("bytes:".into(), |text, byte| format!("{text}\\x{byte:02x}")),
        }
    }
}

fn choice((key, content): (&str, Value), logprobs: Value, finish_reason: Option<&str>) -> Value {
    json!({"index": 0, key: content, "logprobs": logprobs, "finish_reason": finish_reason})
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
