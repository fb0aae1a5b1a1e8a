//! `/v1/embeddings`.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use brim_accounting::Operation;
use brim_backend::{Error, Input, MAX_INPUTS, Request, Task, TokenId};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::to_raw_value;

use super::{Api, Pooled, Writer, Written, truncation};
use crate::answer::Naming;
use crate::openai::body::{FromJson, parse};
use crate::openai::request::{Label, Side, labelled};

#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
pub struct Embeddings {
    model: Option<String>,
    input: Inputs,
    encoding_format: Option<Format>,
    dimensions: Option<usize>,
    user: Option<Label>,
    metadata: Option<BTreeMap<String, Option<Label>>>,
    service_tier: Option<String>,
    // The rest are vLLM's.
    add_special_tokens: Option<bool>,
    truncate_prompt_tokens: Option<i64>,
    truncation_side: Option<Side>,
    cache_salt: Option<String>,
}

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "must be a string, a list of token ids, or a list of either"
)]
enum Inputs {
    Text(String),
    Texts(Vec<String>),
    Tokens(Vec<TokenId>),
    TokenLists(Vec<Vec<TokenId>>),
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Format {
    Float,
    Base64,
}

/// Not a `Value`, which would widen each number and write twice its digits.
#[derive(Serialize)]
struct Response {
    id: String,
    object: &'static str,
    model: String,
    data: Vec<Item>,
    usage: Value,
}

#[derive(Serialize)]
struct Item {
    object: &'static str,
    index: usize,
    embedding: Vector,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Vector {
    Numbers(Box<[f32]>),
    Base64(String),
}

impl FromJson for Embeddings {
    fn from_json(json: Vec<u8>) -> Result<Self, Error> {
        parse(&json)
    }
}

impl Api for Embeddings {
    const NAMING: Naming = Naming {
        id_prefix: "embd-",
        operation: Operation::Embeddings,
    };

    fn into_request(self) -> Result<(Request, Writer), Error> {
        let inputs: Vec<_> = match self.input {
            Inputs::Text(text) => vec![Input::Text(text)],
            Inputs::Tokens(tokens) => vec![Input::Tokens(tokens)],
            Inputs::Texts(all) => all.into_iter().map(Input::Text).collect(),
            Inputs::TokenLists(all) => all.into_iter().map(Input::Tokens).collect(),
        };
        if !(1..=MAX_INPUTS).contains(&inputs.len()) {
            return Err(Error::invalid(
                "input",
                format!("must have 1 to {MAX_INPUTS} items, not {}", inputs.len()),
            ));
        }
        let request = Request {
            model: self.model,
            task: Task::Embed {
                dimensions: self.dimensions,
            },
            inputs,
            add_special_tokens: self.add_special_tokens,
            truncation: truncation(self.truncate_prompt_tokens, self.truncation_side),
            cache_salt: self.cache_salt,
            service_tier: self.service_tier,
            ..labelled(self.user, self.metadata)
        };
        let format = self.encoding_format.unwrap_or(Format::Float);
        Ok((
            request,
            Writer {
                bytes: 0,
                write: Box::new(move |pooled| write(pooled, format)),
            },
        ))
    }
}

fn write(pooled: Pooled, format: Format) -> Written {
    let item = |(index, vector): (usize, Box<[f32]>)| Item {
        object: "embedding",
        index,
        embedding: match format {
            Format::Float => Vector::Numbers(vector),
            Format::Base64 => {
                let bytes = vector.iter().flat_map(|value| value.to_le_bytes());
                Vector::Base64(BASE64_STANDARD.encode(Vec::from_iter(bytes)))
            }
        },
    };
    to_raw_value(&Response {
        id: pooled.id,
        object: "list",
        model: pooled.model,
        data: pooled.vectors.into_iter().enumerate().map(item).collect(),
        usage: pooled.usage,
    })
}
