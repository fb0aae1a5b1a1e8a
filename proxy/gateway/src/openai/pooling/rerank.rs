//! `/v1/rerank`.

use std::collections::BTreeMap;

use brim_accounting::Operation;
use brim_backend::{Error, Input, MAX_INPUTS, Request, Task};
use serde::Deserialize;
use serde_json::json;
use serde_json::value::to_raw_value;

use super::{Api, Pooled, Writer, Written, truncation};
use crate::answer::Naming;
use crate::openai::body::{FromJson, List, parse};
use crate::openai::request::{Label, Side, labelled};

#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
pub struct Rerank {
    model: Option<String>,
    query: String,
    documents: List<Document, MAX_INPUTS>,
    /// vLLM's clients send 0 for all.
    top_n: Option<usize>,
    return_documents: Option<bool>,
    max_tokens_per_doc: Option<usize>,
    user: Option<Label>,
    metadata: Option<BTreeMap<String, Option<Label>>>,
    service_tier: Option<String>,
    truncate_prompt_tokens: Option<i64>,
    truncation_side: Option<Side>,
}

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "must be a string, or an object whose text is one"
)]
enum Document {
    Text(String),
    Object { text: String },
}

impl FromJson for Rerank {
    fn from_json(json: Vec<u8>) -> Result<Self, Error> {
        parse(&json)
    }
}

impl Api for Rerank {
    const NAMING: Naming = Naming {
        id_prefix: "rerank-",
        operation: Operation::Rerank,
    };

    fn into_request(self) -> Result<(Request, Writer), Error> {
        let texts = (self.documents.0.into_iter())
            .map(|(Document::Text(text) | Document::Object { text })| text);
        let texts = Vec::from_iter(texts);
        if texts.is_empty() {
            return Err(Error::invalid("documents", "must not be empty"));
        }
        let echoed = match self.return_documents {
            Some(false) => Vec::new(),
            _ => texts.clone(),
        };
        let request = Request {
            model: self.model,
            task: Task::Score {
                query: self.query,
                most_tokens: self.max_tokens_per_doc,
            },
            inputs: texts.into_iter().map(Input::Text).collect(),
            // Its clients count on a reranker to cut what is too long.
            truncation: truncation(
                self.truncate_prompt_tokens.or(Some(-1)),
                self.truncation_side,
            ),
            service_tier: self.service_tier,
            ..labelled(self.user, self.metadata)
        };
        let most = self.top_n.filter(|&count| count > 0).unwrap_or(usize::MAX);
        let writer = Writer {
            bytes: echoed.iter().map(String::len).sum(),
            write: Box::new(move |pooled| write(pooled, most, &echoed)),
        };
        Ok((request, writer))
    }
}

/// The best come first, and equals keep their order.
fn write(pooled: Pooled, most: usize, echoed: &[String]) -> Written {
    let mut scores = Vec::from_iter(pooled.vectors.iter().flatten().enumerate());
    scores.sort_by(|(_, a), (_, b)| b.total_cmp(a));
    let results = scores.into_iter().take(most).map(|(index, score)| {
        let mut result = json!({"index": index, "relevance_score": score});
        if let Some(text) = echoed.get(index) {
            result["document"] = json!({"text": text});
        }
        result
    });
    to_raw_value(
        &json!({"id": pooled.id, "model": pooled.model, "results": Vec::from_iter(results), "usage": pooled.usage}),
    )
}
