//! A request's body on its way to an upstream, and what the scheduler needs to know of it.

use std::collections::BTreeMap;

use brim_backend::{Error, ErrorKind, MAX_CHOICES, Request};
use memchr::memmem;
use serde::de::DeserializeOwned;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

use super::discovery::Facts;
use super::pooling::Pooling;
use super::typed;

/// Some upstream refuses each of these in a stream, or leaves its result out of one.
const UNSTREAMABLE: [&str; 6] = [
    "prompt_logprobs",
    "best_of",
    "use_beam_search",
    "return_token_ids",
    "return_prompt_token_ids",
    "return_meta_info",
];
/// A guess, for scheduling.
const IMAGE_TOKENS: usize = 1000;

pub struct Outgoing {
    pub is_chat: bool,
    /// For a request that generates nothing. It counts as one prompt.
    pub pooling: Option<Pooling>,
    /// Whether the upstream is asked for a stream.
    pub is_streamed: bool,
    pub has_tools: bool,
    /// SGLang then runs that adapter, whichever model is named.
    pub names_adapter: bool,
    pub prompts: usize,
    /// For each prompt.
    pub n: usize,
    pub max_tokens: Option<usize>,
    /// Whether the client wants `usage` in a last chunk, and in every chunk.
    pub wants_usage: bool,
    pub wants_running_usage: bool,
    /// Values stay as they were written, so the order of a schema's properties does too.
    fields: BTreeMap<String, Box<RawValue>>,
}

impl Outgoing {
    pub fn new(mut request: Request) -> Result<Self, Error> {
        let (pooling, to_pool) = Pooling::of(&request).unzip();
        let (is_chat, json) = match (request.verbatim.take(), to_pool) {
            (Some(verbatim), _) => (verbatim.is_chat, verbatim.json),
            (None, Some(json)) => (false, json),
            (None, None) => typed::body(&request),
        };
        let fields: BTreeMap<String, Box<RawValue>> =
            serde_json::from_slice(&json).map_err(|error| {
                Error::new(
                    ErrorKind::Invalid,
                    format!("the body is not a valid request: {error}"),
                )
            })?;
        let is_set = |name: &str| {
            fields
                .get(name)
                .is_some_and(|value| !matches!(value.get(), "null" | "false" | "[]"))
        };
        let count = |names: &[&str]| {
            names
                .iter()
                .find_map(|name| read::<usize>(&fields, name).filter(|&count| count > 0))
        };
        let has_tools = is_set("tools");
        let is_unstreamable = pooling.is_some()
            || UNSTREAMABLE.into_iter().any(is_set)
            || has_tools && is_set("logprobs");
        let list = read::<Vec<Box<RawValue>>>(&fields, "prompt")
            .filter(|_| !is_chat)
            .unwrap_or_default();
        let prompts = list
            .iter()
            .filter(|item| item.get().starts_with(['"', '[', '{']))
            .count()
            .max(1);
        // The first name of each is llama.cpp's, which prefers it.
        let n = count(&["n_cmpl", "n"]).unwrap_or(1);
        if n.saturating_mul(prompts) > MAX_CHOICES {
            return Err(Error::invalid(
                "n",
                format!("is over the limit of {MAX_CHOICES} choices in all"),
            ));
        }
        let options = read::<Value>(&fields, "stream_options").filter(|_| request.streamed);
        let has_option = |name| {
            options
                .as_ref()
                .is_some_and(|options| options[name] == true)
        };
        Ok(Self {
            is_chat,
            pooling,
            is_streamed: request.streamed || !is_unstreamable,
            has_tools,
            names_adapter: is_set("lora_path"),
            prompts,
            n,
            max_tokens: count(&["n_predict", "max_completion_tokens", "max_tokens"])
                .or(pooling.map(|_| 1)),
            wants_usage: has_option("include_usage"),
            wants_running_usage: has_option("continuous_usage_stats"),
            fields,
        })
    }

    pub fn route(&self) -> &'static str {
        match self.pooling {
            Some(pooling) => pooling.route,
            None if self.is_chat => "/v1/chat/completions",
            None => "/v1/completions",
        }
    }

    pub fn salt(&self) -> Option<&str> {
        self.fields
            .get("cache_salt")
            .map(|salt| salt.get())
            .filter(|salt| *salt != "null")
    }

    /// The JSON of all that makes the prompt, in the order that chat templates put it in.
    pub fn prompt(&self) -> String {
        let parts = ["tools", "messages", "prompt", "input", "query", "documents"]
            .into_iter()
            .filter_map(|name| self.fields.get(name));
        parts.map(|part| part.get()).collect()
    }

    /// The bytes of text in [`Outgoing::prompt`], and its tokens that are not text.
    pub fn size(prompt: &str) -> (usize, usize) {
        let bytes = prompt.as_bytes();
        if !bytes.contains(&b'"') {
            return (0, memchr::memchr_iter(b',', bytes).count() + 1);
        }
        let (mut text_bytes, mut tokens, mut rest) = (bytes.len(), 0, bytes);
        while let Some(at) = memmem::find(rest, b";base64,") {
            let length = memchr::memchr(b'"', &rest[at..]).unwrap_or(rest.len() - at);
            (text_bytes, tokens, rest) = (
                text_bytes - length,
                tokens + IMAGE_TOKENS,
                &rest[at + length..],
            );
        }
        (text_bytes, tokens)
    }

    /// `tenant` is `None` on a server that has none.
    pub fn body(&self, replica: &Facts, tenant: Option<&str>) -> Vec<u8> {
        let mut changes = vec![("model", Value::from(&*replica.id))];
        if self.is_streamed {
            let mut options: Map<String, Value> =
                read(&self.fields, "stream_options").unwrap_or_default();
            options.insert("include_usage".into(), true.into());
            if replica.kind.has_vllms_fields() {
                options.insert("continuous_usage_stats".into(), true.into());
            }
            changes.extend([("stream", true.into()), ("stream_options", options.into())]);
        }
        if let Some(tenant) = tenant.filter(|_| replica.kind.has_vllms_fields()) {
            let salt = Sha256::digest(format!("{tenant:?}{:?}", self.salt()));
            changes.push(("cache_salt", hex::encode(salt).into()));
        }
        let changes = Vec::from_iter(
            changes
                .iter()
                .filter_map(|(name, value)| Some((*name, to_raw_value(value).ok()?))),
        );
        let kept = (self.fields.iter().map(|(name, value)| (&**name, value)))
            .filter(|(name, _)| !matches!(*name, "service_tier" | "metadata"));
        let fields =
            BTreeMap::from_iter(kept.chain(changes.iter().map(|(name, value)| (*name, value))));
        serde_json::to_vec(&fields).unwrap_or_default()
    }
}

/// A value of another type is the upstream's to refuse.
fn read<T: DeserializeOwned>(fields: &BTreeMap<String, Box<RawValue>>, name: &str) -> Option<T> {
    serde_json::from_str(fields.get(name)?.get()).ok()
}
