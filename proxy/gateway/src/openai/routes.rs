//! The routes, and what each does.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State};
use axum::http::HeaderMap;
use axum::http::header::CONTENT_TYPE;
use axum::middleware::{Next, from_fn_with_state};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use brim_backend::{Error, ErrorKind};
use futures::{Stream, StreamExt, stream};
use serde_json::{Value, json};

use super::body::{Parsed, Strict};
use super::document::OPENAPI;
use super::error::ApiError;
use super::request::{Body, Detokenize, Endpoint};
use super::response::ResponseWriter;
use super::verbatim::CompletionBody;
use super::{batch, budgets, pooling, receipts, whole};
use crate::access::Caller;
use crate::gateway::Gateway;
use crate::models::ServedModel;

pub type Shared = State<Arc<Gateway>>;
/// The last part of a route.
pub type Name = Result<Path<String>, PathRejection>;

/// A quiet stream gets a comment this often, so that proxies and clients don't give up on it.
pub const KEEP_ALIVE: Duration = Duration::from_secs(5);

pub fn routes(gateway: &Arc<Gateway>) -> Router<Arc<Gateway>> {
    let generate = |endpoint| {
        post(move |gateway, caller, headers, body| {
            complete(gateway, endpoint, caller, headers, body)
        })
    };
    Router::new()
        .route("/v1/chat/completions", generate(Endpoint::Chat))
        .route("/v1/completions", generate(Endpoint::Text))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/v1/receipts/{id}", get(receipt))
        .route("/v1/budgets", get(budgets::list))
        .route("/tokenize", post(tokenize))
        .route("/detokenize", post(detokenize))
        .merge(super::responses::routes())
        .merge(pooling::routes())
        .merge(batch::routes())
        .route_layer(from_fn_with_state(gateway.clone(), identify))
        .route(
            "/openapi.json",
            get(async || ([(CONTENT_TYPE, "application/json")], OPENAPI.as_str())),
        )
}

/// Runs before the body is read, so that a client with no key can make the server hold nothing.
pub async fn identify(State(gateway): Shared, mut request: Request, next: Next) -> Response {
    match gateway.identify(request.headers()) {
        Ok(caller) => {
            let id = [("x-request-id", caller.request_id.simple().to_string())];
            request.extensions_mut().insert(caller);
            (id, next.run(request).await).into_response()
        }
        Err(error) => {
            crate::body::discard(request.into_body().into_data_stream());
            ApiError::from(error).into_response()
        }
    }
}

pub fn named(path: Name) -> Result<String, Error> {
    path.map(|path| path.0)
        .map_err(|rejection| Error::new(ErrorKind::NotFound, rejection.body_text()))
}

pub fn event_stream(events: impl Stream<Item = Result<Event, Error>> + Send + 'static) -> Response {
    Sse::new(events)
        .keep_alive(KeepAlive::new().interval(KEEP_ALIVE))
        .into_response()
}

async fn complete(
    State(gateway): Shared,
    endpoint: Endpoint,
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
    Parsed(body, permit): Parsed<CompletionBody>,
) -> Result<Response, ApiError> {
    let read = body.and_then(|body| body.into_request(endpoint));
    let options = read
        .as_ref()
        .map(|(_, options)| *options)
        .unwrap_or_default();
    let request = read.map(|(request, _)| request);
    let answer = gateway.generate(&caller, &headers, endpoint.naming(), request, permit);
    let answer = answer.await?;
    let mut writer = ResponseWriter::new(endpoint, options, &answer);
    if options.streamed {
        let events = (answer.generation.events)
            .flat_map(move |event| stream::iter(writer.chunks(event)))
            .map(|data| Ok(Event::default().data(data)));
        return Ok(event_stream(events));
    }
    let workers = gateway.workers.for_tenant(caller.tenant());
    Ok(whole::write(workers, writer, answer, |body| Json(body).into_response()).await?)
}

fn describe(gateway: &Gateway, name: &str, model: &ServedModel) -> Value {
    json!({
        "id": name,
        "object": "model",
        "created": gateway.started.as_second(),
        "owned_by": "brim",
        "max_model_len": model.backend.max_model_len(),
    })
}

async fn models(State(gateway): Shared, Extension(caller): Extension<Caller>) -> Json<Value> {
    let models = gateway.models();
    let listed = (models.visible(&caller)).map(|model| describe(&gateway, &model.name, model));
    Json(json!({"object": "list", "data": listed.collect::<Value>()}))
}

async fn model(
    State(gateway): Shared,
    Extension(caller): Extension<Caller>,
    name: Name,
) -> Result<Json<Value>, ApiError> {
    let (name, models) = (named(name)?, gateway.models());
    Ok(Json(describe(
        &gateway,
        &name,
        models.find(&caller, Some(&name))?,
    )))
}

async fn receipt(
    State(gateway): Shared,
    Extension(caller): Extension<Caller>,
    id: Name,
) -> Result<Json<Value>, ApiError> {
    Ok(Json(receipts::find(&gateway, &caller, &named(id)?).await?))
}

async fn tokenize(
    State(gateway): Shared,
    Extension(caller): Extension<Caller>,
    Parsed(body, _permit): Parsed<Strict<Body>>,
) -> Result<Json<Value>, ApiError> {
    let (Strict(mut body), models) = (body?, gateway.models());
    let backend = &models.find(&caller, body.model.as_deref())?.backend;
    let endpoint = match body.messages {
        Some(_) => Endpoint::Chat,
        None => Endpoint::Text,
    };
    let [input] = (body.take_inputs(endpoint)?.try_into())
        .map_err(|_| Error::invalid("prompt", "must be one prompt"))?;
    let add_special_tokens = body.add_special_tokens.unwrap_or(true);
    let tokens = backend
        .tokenize(caller.tenant(), input, add_special_tokens)
        .await?;
    Ok(Json(
        json!({"count": tokens.len(), "max_model_len": backend.max_model_len(), "tokens": tokens}),
    ))
}

async fn detokenize(
    State(gateway): Shared,
    Extension(caller): Extension<Caller>,
    Parsed(body, _permit): Parsed<Strict<Detokenize>>,
) -> Result<Json<Value>, ApiError> {
    let (Strict(Detokenize { model, tokens }), models) = (body?, gateway.models());
    let backend = &models.find(&caller, model.as_deref())?.backend;
    let text = backend.detokenize(caller.tenant(), tokens).await?;
    Ok(Json(json!({"prompt": text})))
}
