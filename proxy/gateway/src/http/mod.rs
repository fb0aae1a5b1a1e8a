//! The OpenAI-compatible HTTP API.

mod admin;
mod failure;
mod form;
mod json;
mod logprobs;
mod message;
mod receipts;
mod request;
mod response;
mod unsupported;

use std::convert::Infallible;
use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State};
use axum::http::HeaderMap;
use axum::http::header::{CONNECTION, CONTENT_TYPE};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use futures::{StreamExt, stream};
use serde_json::{Value, json};

use crate::access::Caller;
use crate::error::{Error, Kind};
use crate::listener::Routes;
use crate::service::Service;
use json::Parsed;
use request::{Body, Endpoint};
use response::Writer;

type Shared = State<Arc<Service>>;

/// `/tokenize` goes this far past the context, so that a caller can learn how much to cut.
const COUNTED_TOKENS: usize = 1 << 18;
/// About the JSON of one log-probability.
const ENTRY_BYTES: usize = 100;
const OPENAPI: &str = include_str!("openapi.json");

pub fn routes(service: &Arc<Service>, with_admin: bool) -> Routes {
    let generate = |endpoint| {
        post(move |service, caller, headers, body| {
            complete(service, endpoint, caller, headers, body)
        })
    };
    let api = Router::new()
        .route("/v1/chat/completions", generate(Endpoint::Chat))
        .route("/v1/completions", generate(Endpoint::Text))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/v1/receipts/{id}", get(receipts::find))
        .route("/tokenize", post(tokenize))
        .route("/detokenize", post(detokenize))
        .route_layer(from_fn_with_state(service.clone(), identify))
        .route(
            "/openapi.json",
            get(async || ([(CONTENT_TYPE, "application/json")], OPENAPI)),
        );
    with_health(
        service,
        if with_admin {
            api.merge(admin::routes(service, false))
        } else {
            api
        },
    )
}

pub fn admin_routes(service: &Arc<Service>, is_private: bool) -> Routes {
    with_health(service, admin::routes(service, is_private))
}

/// A probe is answered even when there are too many connections.
fn with_health(service: &Arc<Service>, routes: Router<Arc<Service>>) -> Routes {
    let ok = |()| Json(json!({"status": "ok"}));
    let health = Router::new()
        .route(
            "/health",
            get(move |State(service): Shared| async move { service.check_ready().map(ok) }),
        )
        .route(
            "/health/live",
            get(move |State(service): Shared| async move { service.check_live().map(ok) }),
        );
    let crowded = async |State(service): Shared, request: Request| {
        crate::body::discard(request.into_body().into_data_stream());
        (
            [(CONNECTION, "close")],
            Error::crowded(service.settings().limits.connections),
        )
    };
    Routes {
        usual: (routes.merge(health.clone()).fallback(failure::no_route))
            .method_not_allowed_fallback(failure::wrong_method)
            .with_state(service.clone()),
        crowded: health.fallback(crowded).with_state(service.clone()),
    }
}

/// Before the body is read, so that a stranger can make the server hold nothing.
async fn identify(State(service): Shared, mut request: Request, next: Next) -> Response {
    match service.identify(request.headers()) {
        Ok(caller) => {
            let id = [("x-request-id", caller.request_id.simple().to_string())];
            request.extensions_mut().insert(caller);
            (id, next.run(request).await).into_response()
        }
        Err(error) => {
            crate::body::discard(request.into_body().into_data_stream());
            error.into_response()
        }
    }
}

/// The last part of a route.
fn named(path: Result<Path<String>, PathRejection>) -> Result<String, Error> {
    path.map(|path| path.0)
        .map_err(|rejection| Error::new(Kind::NotFound, rejection.body_text()))
}

async fn complete(
    State(service): Shared,
    endpoint: Endpoint,
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
    Parsed(body, room): Parsed<Body>,
) -> Result<Response, Error> {
    let shape = body.as_ref().map(Body::shape).unwrap_or_default();
    let generation = service
        .generate(
            &caller,
            &headers,
            body.and_then(|body| body.into_generate(endpoint)),
            room,
        )
        .await?;
    let mut writer = Writer::new(service.clone(), endpoint, shape, &generation);
    if !shape.streamed {
        let (choices, bill) = generation.collect().await?;
        let scored = choices.iter().flat_map(|whole| {
            whole
                .tokens
                .iter()
                .chain(whole.echo.iter().flat_map(|echo| &echo.scores))
        });
        let bytes = scored.map(|sampled| ENTRY_BYTES * sampled.top.len()).sum();
        return service
            .off_thread(bytes, move || {
                Ok(Json(writer.whole(choices, &bill)).into_response())
            })
            .await;
    }
    let events = (generation.stream())
        .flat_map(move |output| stream::iter(writer.chunks(output)))
        .map(|data| Ok::<_, Infallible>(Event::default().data(data)));
    Ok(Sse::new(events).into_response())
}

fn describe(service: &Service) -> Value {
    json!({
        "id": service.model_name,
        "object": "model",
        "created": service.started.as_second(),
        "owned_by": "brim",
        "max_model_len": service.longest_sequence(),
    })
}

async fn models(State(service): Shared) -> Json<Value> {
    Json(json!({"object": "list", "data": [describe(&service)]}))
}

async fn model(
    State(service): Shared,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, Error> {
    service.check_model(Some(&named(name)?))?;
    Ok(Json(describe(&service)))
}

async fn tokenize(
    State(service): Shared,
    Parsed(body, _room): Parsed<Body>,
) -> Result<Json<Value>, Error> {
    let mut body = body?;
    service.check_model(body.model.as_deref())?;
    let endpoint = if body.messages.is_some() {
        Endpoint::Chat
    } else {
        Endpoint::Text
    };
    let [input] = body
        .take_inputs(endpoint)?
        .try_into()
        .map_err(|_| Error::invalid("prompt", "must be one prompt"))?;
    let context = service.engine.shape.context;
    let (tokens, _) = service
        .tokenize(
            input,
            body.add_special_tokens.unwrap_or(true),
            context.max(COUNTED_TOKENS),
        )
        .await?;
    Ok(Json(
        json!({"count": tokens.len(), "max_model_len": service.longest_sequence(), "tokens": tokens}),
    ))
}

async fn detokenize(
    State(service): Shared,
    Parsed(body, _room): Parsed<request::Detokenize>,
) -> Result<Json<Value>, Error> {
    let body = body?;
    service.check_model(body.model.as_deref())?;
    let vocabulary = service.engine.shape.vocabulary;
    if let Some(token) = body
        .tokens
        .iter()
        .find(|&&token| token as usize >= vocabulary)
    {
        let problem = format!("has token id {token}; this model's ids are below {vocabulary}");
        return Err(Error::invalid("tokens", problem));
    }
    let text = service.text.clone();
    let text = service
        .off_thread(size_of_val(&body.tokens[..]), move || {
            Ok(text.decode(&body.tokens))
        })
        .await?;
    Ok(Json(json!({"prompt": text})))
}
