//! Embeddings and scores, on their way to an upstream and back.

use base64::prelude::{BASE64_STANDARD, Engine};
use brim_backend::{Error, Input, Request, Task};
use serde::Deserialize;
use serde_json::{Value, json};

use super::client::broken;

type Vector = Box<[f32]>;

/// What a request's answer must hold.
#[derive(Clone, Copy)]
pub struct Pooling {
    pub route: &'static str,
    inputs: usize,
    /// The body holds a query once, but the upstream reads it with each document. These are the further bytes.
    pub repeated_bytes: usize,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Response {
    /// SGLang's scores. A list would also pass for the struct, so this is first.
    Bare(Vec<Item>),
    Listed {
        #[serde(alias = "results")]
        data: Vec<Item>,
        usage: Option<Usage>,
    },
}

#[derive(Deserialize)]
struct Item {
    index: usize,
    embedding: Option<Embedding>,
    #[serde(alias = "score")]
    relevance_score: Option<f32>,
}

/// In base64, the largest answers take a quarter of the bytes. Not every server heeds the request for it.
#[derive(Deserialize)]
#[serde(untagged)]
enum Embedding {
    Base64(String),
    Numbers(Vector),
}

impl Item {
    fn vector(self) -> Option<Vector> {
        match self.embedding {
            Some(Embedding::Numbers(vector)) => Some(vector),
            Some(Embedding::Base64(text)) => {
                let bytes = BASE64_STANDARD.decode(text).ok()?;
                let (numbers, rest) = bytes.as_chunks();
                rest.is_empty()
                    .then(|| numbers.iter().copied().map(f32::from_le_bytes).collect())
            }
            None => self.relevance_score.map(|score| [score].into()),
        }
    }
}

#[derive(Deserialize)]
struct Usage {
    prompt_tokens: Option<usize>,
    total_tokens: Option<usize>,
}

impl Pooling {
    /// With its body. `None` for a request that generates.
    pub fn of(request: &Request) -> Option<(Self, Vec<u8>)> {
        let inputs = request.inputs.iter().map(|input| match input {
            Input::Text(text) => json!(text),
            Input::Tokens(tokens) => json!(tokens),
            Input::Chat(_) => Value::Null,
        });
        let (route, mut body) = match &request.task {
            Task::Generate => return None,
            Task::Embed { dimensions } => (
                "/v1/embeddings",
                json!({"input": Value::from_iter(inputs), "encoding_format": "base64", "dimensions": dimensions}),
            ),
            Task::Score { query, most_tokens } => (
                "/v1/rerank",
                json!({"query": query, "documents": Value::from_iter(inputs), "max_tokens_per_doc": most_tokens}),
            ),
        };
        body["add_special_tokens"] = json!(request.add_special_tokens);
        body["cache_salt"] = json!(request.cache_salt);
        if let Some(cut) = request.truncation {
            body["truncate_prompt_tokens"] = cut.tokens.into();
            body["truncation_side"] = json!((!cut.keeps_start).then_some("left"));
        }
        body.as_object_mut()?.retain(|_, value| !value.is_null());
        let inputs = request.inputs.len();
        let repeated_bytes = body["query"].as_str().map_or(0, str::len) * inputs.saturating_sub(1);
        Some((
            Self {
                route,
                inputs,
                repeated_bytes,
            },
            body.to_string().into(),
        ))
    }

    /// The vectors in the inputs' order. With them comes a completion's chunk of one token, which is
    /// how the scheduler and the books count such an answer.
    pub fn read(self, json: &[u8]) -> Result<(Vec<Vector>, String), Error> {
        let wrong = || {
            broken(format!(
                "did not answer {} with one result for each input",
                self.route
            ))
        };
        let (mut items, usage) = match serde_json::from_slice(json).map_err(|_| wrong())? {
            Response::Bare(items) => (items, None),
            Response::Listed { data, usage } => (data, usage),
        };
        items.sort_by_key(|item| item.index);
        if !items.iter().map(|item| item.index).eq(0..self.inputs) {
            return Err(wrong());
        }
        let vectors = items.into_iter().map(Item::vector);
        let tokens = usage.and_then(|usage| usage.prompt_tokens.or(usage.total_tokens));
        let chunk = json!({
            "choices": [{"text": "", "finish_reason": "stop"}],
            "usage": tokens.map(|tokens| json!({"prompt_tokens": tokens, "completion_tokens": 1})),
        });
        Ok((
            vectors.collect::<Option<_>>().ok_or_else(wrong)?,
            chunk.to_string(),
        ))
    }
}

#[test]
fn each_servers_results_come_back_in_the_order_of_the_inputs() {
    let pooling = Pooling {
        route: "/v1/rerank",
        inputs: 2,
        repeated_bytes: 0,
    };
    let read = |json: Value| Some(pooling.read(json.to_string().as_bytes()).ok()?.0.concat());
    for good in [
        json!({"results": [{"index": 1, "relevance_score": 2}, {"index": 0, "relevance_score": -1}], "usage": {"total_tokens": 9}}),
        json!([{"score": 2, "document": "b", "index": 1}, {"score": -1, "document": "a", "index": 0}]),
        json!({"data": [{"index": 0, "embedding": [-1]}, {"index": 1, "embedding": "AAAAQA=="}], "usage": null}),
    ] {
        assert_eq!(read(good), Some(vec![-1.0, 2.0]));
    }
    for bad in [
        json!({"results": [{"index": 0, "relevance_score": 2}]}),
        json!([{"score": 2, "index": 1}, {"score": 1, "index": 1}]),
        json!({"data": [{"index": 0}, {"index": 1}]}),
    ] {
        assert_eq!(read(bad), None);
    }
}

#[test]
fn a_query_counts_once_for_each_document() {
    let request = Request {
        task: Task::Score {
            query: "q".repeat(100),
            most_tokens: None,
        },
        inputs: (0..3).map(|_| Input::Text("d".into())).collect(),
        ..Request::default()
    };
    assert_eq!(Pooling::of(&request).unwrap().0.repeated_bytes, 200);
}
