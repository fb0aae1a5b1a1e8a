//! Embeddings as OpenAI has them, and reranking as Cohere and Jina have it.

mod embeddings;
mod rerank;

use std::sync::Arc;

use axum::extract::State;
use axum::http::HeaderMap;
use axum::routing::post;
use axum::{Extension, Json, Router};
use brim_backend::{Error, ErrorKind, Request, Truncation};
use brim_workers::Workers;
use serde_json::Value;
use serde_json::value::RawValue;

use super::body::{FromJson, Parsed};
use super::error::ApiError;
use super::request::Side;
use super::response;
use super::routes::Shared;
use crate::access::Caller;
use crate::answer::{Answer, Naming};
use crate::gateway::Gateway;
pub use embeddings::Embeddings;
pub use rerank::Rerank;

/// The paths and schemas that these routes add to the document.
pub const OPENAPI: &str = include_str!("openapi.json");
/// About the JSON of one number.
const NUMBER_BYTES: usize = 12;

type Written = serde_json::Result<Box<RawValue>>;

/// A request's body.
pub trait Api: FromJson {
    const NAMING: Naming;

    /// With what writes its response.
    fn into_request(self) -> Result<(Request, Writer), Error>;
}

/// An answer, ready to be written.
pub struct Pooled {
    id: String,
    model: String,
    vectors: Vec<Box<[f32]>>,
    usage: Value,
}

pub struct Writer {
    /// Of the response, apart from the vectors.
    bytes: usize,
    write: Box<dyn FnOnce(Pooled) -> Written + Send>,
}

impl Writer {
    /// A large response is written on a worker.
    pub async fn write(self, workers: Workers, answer: Answer) -> Result<Written, Error> {
        let (id, model) = (answer.id.clone(), answer.model.clone());
        let (choices, usage) = answer.collect().await?;
        let vectors = Vec::from_iter(choices.into_iter().flat_map(|only| only.vectors));
        let bytes = self.bytes + NUMBER_BYTES * vectors.iter().map(|one| one.len()).sum::<usize>();
        let pooled = Pooled {
            id,
            model,
            vectors,
            usage: response::usage(&usage),
        };
        workers.run(bytes, move || Ok((self.write)(pooled))).await
    }
}

pub fn routes() -> Router<Arc<Gateway>> {
    let rerank = || post(pool::<Rerank>);
    Router::new()
        .route("/v1/embeddings", post(pool::<Embeddings>))
        .route("/v1/rerank", rerank())
        .route("/v2/rerank", rerank())
        .route("/rerank", rerank())
}

async fn pool<A: Api>(
    State(gateway): Shared,
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
    Parsed(body, permit): Parsed<A>,
) -> Result<Json<Box<RawValue>>, ApiError> {
    // A body that could not be read is booked too.
    let (request, writer) = match body.and_then(A::into_request) {
        Ok((request, writer)) => (Ok(request), Ok(writer)),
        Err(error) => (Err(error.clone()), Err(error)),
    };
    let answer = gateway
        .generate(&caller, &headers, A::NAMING, request, permit)
        .await?;
    let written = writer?
        .write(gateway.workers.for_tenant(caller.tenant()), answer)
        .await?;
    Ok(Json(written.map_err(|error| {
        Error::new(ErrorKind::Failed, error.to_string())
    })?))
}

/// Unlike a chat, a text keeps its start unless it is told otherwise.
fn truncation(tokens: Option<i64>, side: Option<Side>) -> Option<Truncation> {
    let keeps_start = side != Some(Side::Left);
    tokens.map(|tokens| Truncation {
        tokens,
        keeps_start,
    })
}
