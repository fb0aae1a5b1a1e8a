//! The routes, and what each does.

use std::convert::Infallible;
use std::sync::Arc;

use axum::extract::State;
use axum::http::HeaderMap;
use axum::middleware::from_fn_with_state;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Extension, Json, Router};
use brim_accounting::Operation;
use brim_backend::Input;
use futures::{StreamExt, stream};
use serde_json::{Value, json};

use super::request::{CountRequest, MessageRequest};
use super::response::MessageWriter;
use super::stream::StreamWriter;
use crate::access::Caller;
use crate::answer::Naming;
use crate::gateway::Gateway;
use crate::openai::{ApiError, KEEP_ALIVE, Parsed, identify};

pub const MESSAGES: &str = "/v1/messages";
const NAMING: Naming = Naming {
    id_prefix: "msg_",
    operation: Operation::Chat,
};

pub fn routes(gateway: &Arc<Gateway>) -> Router<Arc<Gateway>> {
    Router::new()
        .route(MESSAGES, post(create))
        .route("/v1/messages/count_tokens", post(count_tokens))
        .route_layer(from_fn_with_state(gateway.clone(), identify))
}

async fn create(
    State(gateway): State<Arc<Gateway>>,
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
    Parsed(body, permit): Parsed<MessageRequest>,
) -> Result<Response, ApiError> {
    let options = body.as_ref().map(|body| body.options).unwrap_or_default();
    let request = body.map(|body| body.request);
    let answer = gateway.generate(&caller, &headers, NAMING, request, permit);
    let answer = answer.await?;
    let context = (gateway.models().find(&caller, Some(&answer.model)).ok())
        .and_then(|model| model.backend.max_model_len());
    let message = MessageWriter::new(&answer, options, context);
    let events = answer.generation.events;
    if !options.streamed {
        return Ok(Json(message.whole(events).await?).into_response());
    }
    let start = StreamWriter::start(&message, answer.generation.prompt_tokens);
    let mut writer = StreamWriter::new(message);
    let rest = events.flat_map(move |event| stream::iter(writer.events(event)));
    let events = (stream::iter([start]).chain(rest)).map(|data| Ok::<_, Infallible>(named(&data)));
    let ping = KeepAlive::new()
        .interval(KEEP_ALIVE)
        .event(named(&json!({"type": "ping"})));
    Ok(Sse::new(events).keep_alive(ping).into_response())
}

/// Anthropic's clients skip an event that has no name.
fn named(data: &Value) -> Event {
    let name = data["type"].as_str().unwrap_or_default();
    Event::default().event(name).data(data.to_string())
}

async fn count_tokens(
    State(gateway): State<Arc<Gateway>>,
    Extension(caller): Extension<Caller>,
    Parsed(body, _permit): Parsed<CountRequest>,
) -> Result<Json<Value>, ApiError> {
    let (CountRequest { model, chat }, models) = (body?, gateway.models());
    let backend = &models.find(&caller, model.as_deref())?.backend;
    let tokens = backend.tokenize(caller.tenant(), Input::Chat(chat), true);
    Ok(Json(json!({"input_tokens": tokens.await?.len()})))
}
