//! One chunk of an upstream's stream. Only what brim needs is read, and the rest is passed on as it is.

use brim_backend::{Error, FinishReason};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::client::broken;

/// Above any context, and low enough that no count of FLOPs overflows.
const MAX_TOKENS: usize = 1 << 22;

type Raw<'a> = Option<&'a RawValue>;

#[derive(Deserialize)]
pub struct Chunk<'a> {
    #[serde(skip)]
    text: &'a str,
    #[serde(borrow)]
    id: Raw<'a>,
    #[serde(borrow)]
    model: Raw<'a>,
    #[serde(borrow)]
    choices: Option<Vec<Choice<'a>>>,
    #[serde(borrow)]
    usage: Raw<'a>,
    error: Option<IgnoredAny>,
    /// `error` where the chunk is itself the error, as in older versions of vLLM and SGLang.
    #[serde(borrow)]
    object: Raw<'a>,
}

#[derive(Deserialize)]
pub struct Choice<'a> {
    #[serde(default)]
    pub index: usize,
    #[serde(borrow)]
    text: Raw<'a>,
    #[serde(borrow)]
    delta: Option<Delta<'a>>,
    finish_reason: Option<&'a str>,
}

#[derive(Deserialize)]
struct Delta<'a> {
    role: Option<IgnoredAny>,
    #[serde(borrow)]
    content: Raw<'a>,
    #[serde(borrow)]
    reasoning: Raw<'a>,
    #[serde(borrow)]
    reasoning_content: Raw<'a>,
    #[serde(borrow)]
    refusal: Raw<'a>,
    #[serde(borrow)]
    tool_calls: Raw<'a>,
    #[serde(borrow)]
    function_call: Raw<'a>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
pub struct Counts {
    pub prompt_tokens: usize,
    #[serde(default)]
    pub completion_tokens: usize,
    prompt_tokens_details: Option<Details>,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
struct Details {
    cached_tokens: Option<usize>,
}

impl Counts {
    pub fn cached_tokens(&self) -> Option<usize> {
        Some(
            self.prompt_tokens_details?
                .cached_tokens?
                .min(self.prompt_tokens),
        )
    }
}

impl<'a> Chunk<'a> {
    pub fn parse(json: &'a [u8]) -> Result<Self, Error> {
        let parse = |text| {
            serde_json::from_str(text)
                .ok()
                .map(|chunk| Self { text, ..chunk })
        };
        let text = str::from_utf8(json)
            .ok()
            .filter(|text| text.starts_with('{'));
        // serde's own words might quote the answer.
        text.and_then(parse)
            .ok_or_else(|| broken("sent a chunk that is not a completion"))
    }

    pub fn is_error(&self) -> bool {
        self.error.is_some()
            || self
                .object
                .is_some_and(|object| object.get() == r#""error""#)
    }

    pub fn choices(&self) -> &[Choice<'a>] {
        self.choices.as_deref().unwrap_or_default()
    }

    /// Ollama fills in zeros where it has no count.
    pub fn counts(&self) -> Option<Counts> {
        let counts: Counts = serde_json::from_str(self.usage?.get()).ok()?;
        ((1..MAX_TOKENS).contains(&counts.prompt_tokens) && counts.completion_tokens < MAX_TOKENS)
            .then_some(counts)
    }

    /// Its JSON with another id and model, each given as JSON.
    pub fn rewritten(&self, id: &str, model: &str, keeps_usage: bool) -> String {
        let mut changes = [
            (self.id, id),
            (self.model, model),
            (self.usage.filter(|_| !keeps_usage), "null"),
        ]
        .map(|(old, new)| {
            // A raw value is a slice of the text.
            let start = |old: &RawValue| old.get().as_ptr().addr() - self.text.as_ptr().addr();
            old.map(|old| (start(old), old.get().len(), new))
        });
        changes.sort_unstable();
        let (mut json, mut from) = (
            String::with_capacity(self.text.len() + id.len() + model.len()),
            0,
        );
        for (start, length, new) in changes.into_iter().flatten() {
            json.extend([&self.text[from..start], new]);
            from = start + length;
        }
        json + &self.text[from..]
    }
}

impl Choice<'_> {
    /// Whether it shows that a token was sampled. One that adds no text may still have a chunk of its own.
    pub fn has_token(&self) -> bool {
        // The empty string and the empty list are two bytes long.
        let is_filled = |part: Raw| part.is_some_and(|part| part.get().len() > 2);
        let is_open = self.finish_reason.is_none_or(str::is_empty);
        match &self.delta {
            None => is_filled(self.text) || is_open && self.text.is_some(),
            Some(delta) => {
                let parts = [
                    delta.content,
                    delta.reasoning,
                    delta.reasoning_content,
                    delta.refusal,
                    delta.tool_calls,
                    delta.function_call,
                ];
                parts.into_iter().any(is_filled)
                    || is_open && delta.role.is_none() && delta.content.is_some()
            }
        }
    }

    /// It fails if the upstream gave the request up.
    pub fn finish_reason(&self) -> Result<Option<FinishReason>, Error> {
        Ok(match self.finish_reason {
            None | Some("") => None,
            Some(reason @ ("abort" | "aborted" | "cancelled" | "error")) => {
                return Err(broken(format!(
                    "gave the request up, with the finish_reason {reason}"
                )));
            }
            Some("length") => Some(FinishReason::Length),
            Some("tool_calls" | "function_call") => Some(FinishReason::ToolCalls),
            Some(_) => Some(FinishReason::Stop),
        })
    }
}

#[test]
fn only_a_chunks_own_id_model_and_usage_are_rewritten() {
    let json = r#"{"usage": {"prompt_tokens": 1}, "x": {"id": "\u00e9"}, "model" : "theirs", "choices": [{"text": "\"id\""}], "id": 7}"#;
    assert_eq!(
        Chunk::parse(json.as_bytes())
            .unwrap()
            .rewritten(r#""ours""#, r#""m""#, false),
        r#"{"usage": null, "x": {"id": "\u00e9"}, "model" : "m", "choices": [{"text": "\"id\""}], "id": "ours"}"#
    );
}
