//! The OpenAI-compatible HTTP API.

mod failure;
mod receipts;
mod request;
mod response;
mod unsupported;

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::extract::{DefaultBodyLimit, Path, State};
use axum::http::HeaderMap;
use axum::http::header::CONTENT_TYPE;
use axum::response::sse::{Event, Sse};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::error::{Error, Kind};
use crate::service::{MAX_REQUEST_BYTES, Service};
use request::{Body, Endpoint, Parsed};
use response::Writer;

type Shared = State<Arc<Service>>;

pub async fn serve(
    service: Arc<Service>,
    listener: TcpListener,
    stop: impl Future<Output = ()> + Send + 'static,
) -> Result<()> {
    let patience = service.settings().reader_timeout + crate::LAST_CHANCE;
    let routes = Router::new()
        .route(
            "/v1/chat/completions",
            post(|service, headers, body| complete(service, Endpoint::Chat, headers, body)),
        )
        .route(
            "/v1/completions",
            post(|service, headers, body| complete(service, Endpoint::Text, headers, body)),
        )
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/v1/receipts/{id}", get(receipts::find))
        .route("/", get(dashboard))
        .route("/tokenize", post(tokenize))
        .route("/detokenize", post(detokenize))
        // The listener takes no connection before the model is ready, or after the engine has failed.
        .route("/health", get(async || Json(json!({"status": "ok"}))))
        .route("/metrics", get(metrics))
        .route(
            "/profile",
            get(async |State(service): Shared| Json(service.books.profile())),
        )
        .fallback(failure::no_route)
        .method_not_allowed_fallback(failure::wrong_method)
        .layer(DefaultBodyLimit::max(MAX_REQUEST_BYTES))
        .with_state(service);
    let listener = listener.tap_io(move |socket| {
        // A token must not wait for the next one to fill a packet.
        let _ = socket.set_nodelay(true);
        // The kernel closes a connection whose peer takes no data for this long.
        #[cfg(target_os = "linux")]
        let _ = socket2::SockRef::from(&*socket).set_tcp_user_timeout(Some(patience));
    });
    let served = axum::serve(listener, routes)
        .with_graceful_shutdown(stop)
        .await;
    served.context("the HTTP server failed")
}

async fn complete(
    State(service): Shared,
    endpoint: Endpoint,
    headers: HeaderMap,
    Parsed(body): Parsed<Body>,
) -> Result<Response, Error> {
    let shape = body.as_ref().map(Body::shape).unwrap_or_default();
    let generation = service
        .generate(&headers, body.and_then(|body| body.into_generate(endpoint)))
        .await?;
    let mut writer = Writer::new(service.clone(), endpoint, shape, &generation);
    if !shape.streamed {
        let (tokens, finish) = generation.collect().await?;
        let bytes = tokens
            .iter()
            .map(|token| size_of_val(token) * token.sampled.top_len)
            .sum();
        return service
            .off_thread(bytes, move || {
                Ok(Json(writer.whole(&tokens, &finish)).into_response())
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
        "max_model_len": service.engine.shape.context,
    })
}

async fn models(State(service): Shared) -> Json<Value> {
    Json(json!({"object": "list", "data": [describe(&service)]}))
}

async fn model(State(service): Shared, Path(name): Path<String>) -> Result<Json<Value>, Error> {
    service.check_model(Some(&name))?;
    Ok(Json(describe(&service)))
}

async fn tokenize(
    State(service): Shared,
    Parsed(body): Parsed<Body>,
) -> Result<Json<Value>, Error> {
    let mut body = body?;
    service.check_model(body.model.as_deref())?;
    let endpoint = if body.messages.is_some() {
        Endpoint::Chat
    } else {
        Endpoint::Text
    };
    let input = body.take_input(endpoint)?;
    let tokens = service
        .tokenize(input, body.add_special_tokens.unwrap_or(true))
        .await?;
    let context = service.engine.shape.context;
    Ok(Json(
        json!({"count": tokens.len(), "max_model_len": context, "tokens": tokens}),
    ))
}

async fn detokenize(
    State(service): Shared,
    Parsed(body): Parsed<request::Detokenize>,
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

async fn metrics(State(service): Shared) -> Result<impl IntoResponse, Error> {
    let text = service
        .books
        .render()
        .map_err(|error| Error::new(Kind::Failed, error.to_string()))?;
    Ok(([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
}

async fn dashboard(State(service): Shared) -> Result<Html<String>, Error> {
    let drawn = service.clone();
    let draw = move || {
        crate::dashboard::page(&drawn).map_err(|error| Error::new(Kind::Failed, error.to_string()))
    };
    service.off_thread(0, draw).await.map(Html)
}
