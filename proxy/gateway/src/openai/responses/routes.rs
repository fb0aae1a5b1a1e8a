//! The routes, and what each does.

use std::sync::Arc;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::http::HeaderMap;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use brim_accounting::Operation;
use brim_backend::{ChoiceEvent, Error, ErrorKind, Event, Request};
use brim_workers::{INLINE_BYTES, LARGE_BYTES, Workers};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use serde::Deserialize;
use serde_json::{Value, json};

use super::history::History;
use super::item::Item;
use super::page::Page;
use super::request::{Asked, Body, in_own_terms};
use super::store::{ID_PREFIX, NOT_STORED, Stored, TenantStore};
use super::writer::{Ending, Writer};
use crate::access::Caller;
use crate::answer::Naming;
use crate::body::MemoryPermit;
use crate::gateway::Gateway;
use crate::openai::ApiError;
use crate::openai::body::Parsed;
use crate::openai::routes::{Name, Shared, event_stream, named};

const NAMING: Naming = Naming {
    id_prefix: ID_PREFIX,
    operation: Operation::Chat,
};

pub fn routes() -> Router<Arc<Gateway>> {
    Router::new()
        .route("/v1/responses", post(create))
        .route("/v1/responses/input_tokens", post(count_tokens))
        .route("/v1/responses/{id}", get(retrieve).delete(delete))
        .route("/v1/responses/{id}/input_items", get(input_items))
}

/// Adds the stored conversation to the body's, and makes `permit` cover both.
async fn read(
    gateway: &Gateway,
    caller: &Caller,
    store: &TenantStore,
    body: Result<Body, Error>,
    permit: &mut MemoryPermit,
) -> Result<(Request, Asked, Vec<Arc<Item>>), Error> {
    let body = body?;
    let history = History::gather(store, body.previous_response_id.as_deref(), body.input)?;
    let (bytes, items) = (body.bytes + history.recalled_bytes, history.items);
    if history.recalled_bytes > LARGE_BYTES {
        // Requests that each held some memory while they waited for more could block one another.
        *permit = MemoryPermit::default();
        *permit = gateway.body_memory.claim(Some(caller), bytes).await;
    }
    let translate = move || {
        let (request, asked) = body.options.into_request(&items)?;
        Ok((request, asked, items))
    };
    let workers = gateway.workers.for_tenant(caller.tenant());
    match bytes {
        ..=INLINE_BYTES => translate(),
        _ => workers.run(bytes, translate).await,
    }
}

async fn create(
    State(gateway): Shared,
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
    Parsed(body, mut permit): Parsed<Body>,
) -> Result<Response, ApiError> {
    let store = TenantStore::of(&gateway, &caller)?;
    let (request, asked, input) = match read(&gateway, &caller, &store, body, &mut permit).await {
        Ok((request, asked, input)) => (Ok(request), asked, input),
        Err(error) => (Err(error), Asked::default(), Vec::new()),
    };
    let answer = gateway.generate(&caller, &headers, NAMING, request, permit);
    let (answer, streamed) = (answer.await.map_err(in_own_terms)?, asked.streamed);
    let mut writer = Writer::new(caller.request_id, &answer, asked, store, input);
    let mut events = answer.generation.events;
    let workers = gateway.workers.for_tenant(caller.tenant());
    if streamed {
        let batches = stream::try_unfold(Some((writer, events, workers)), |state| async {
            let Some((writer, mut events, workers)) = state else {
                return Ok::<_, Error>(None);
            };
            let (mut writer, ending) = advance(writer, &mut events, &workers).await?;
            let batch = stream::iter(writer.take_events()).map(Ok::<_, Error>);
            Ok(Some((
                batch,
                ending.is_none().then_some((writer, events, workers)),
            )))
        });
        return Ok(event_stream(batches.try_flatten()));
    }
    loop {
        match advance(writer, &mut events, &workers).await? {
            (_, Some(ending)) => return Ok(json_response(ending?)),
            (same, None) => writer = same,
        }
    }
}

/// Gives the writer the next event. The last writes the whole output, so it may need a worker.
async fn advance(
    mut writer: Writer,
    events: &mut BoxStream<'static, ChoiceEvent>,
    workers: &Workers,
) -> Result<(Writer, Option<Ending>), Error> {
    let event = events
        .next()
        .await
        .unwrap_or_else(|| Err(Error::stopping()));
    let is_slow = writer.bytes > INLINE_BYTES && !matches!(event, Ok((_, Event::Token(..))));
    let add = move || {
        let ending = writer.add(event);
        Ok((writer, ending))
    };
    match is_slow {
        true => workers.run_urgent(add).await,
        false => add(),
    }
}

async fn count_tokens(
    State(gateway): Shared,
    Extension(caller): Extension<Caller>,
    Parsed(body, mut permit): Parsed<Body>,
) -> Result<Json<Value>, ApiError> {
    let (store, models) = (TenantStore::of(&gateway, &caller)?, gateway.models());
    let count = async {
        let (request, ..) = read(&gateway, &caller, &store, body, &mut permit).await?;
        let backend = &models.find(&caller, request.model.as_deref())?.backend;
        let mut count = 0;
        for input in request.inputs {
            count += backend.tokenize(caller.tenant(), input, true).await?.len();
        }
        Ok(count)
    };
    let count = count.await.map_err(in_own_terms)?;
    Ok(Json(
        json!({"object": "response.input_tokens", "input_tokens": count}),
    ))
}

#[derive(Deserialize)]
struct Retrieve {
    stream: Option<bool>,
}

async fn retrieve(
    State(gateway): Shared,
    Extension(caller): Extension<Caller>,
    id: Name,
    query: Result<Query<Retrieve>, QueryRejection>,
) -> Result<Response, ApiError> {
    let stored = find(&gateway, &caller, id)?;
    if parsed(query)?.stream == Some(true) {
        let problem = "brim does not replay a response's events; leave it out to get the response";
        return Err(Error::invalid("stream", problem).into());
    }
    Ok(json_response(stored.json.clone()))
}

async fn input_items(
    State(gateway): Shared,
    Extension(caller): Extension<Caller>,
    id: Name,
    query: Result<Query<Page>, QueryRejection>,
) -> Result<Response, ApiError> {
    let (stored, page) = (find(&gateway, &caller, id)?, parsed(query)?);
    let bytes = stored.input.iter().map(|item| item.bytes()).sum();
    let write = move || Ok(json_response(page.of(&stored.input)?.to_string()));
    let workers = gateway.workers.for_tenant(caller.tenant());
    Ok(workers.run(bytes, write).await?)
}

async fn delete(
    State(gateway): Shared,
    Extension(caller): Extension<Caller>,
    id: Name,
) -> Result<Json<Value>, ApiError> {
    let (store, id) = (TenantStore::of(&gateway, &caller)?, named(id)?);
    store.remove(&id).ok_or_else(|| missing(&id))?;
    Ok(Json(
        json!({"id": id, "object": "response.deleted", "deleted": true}),
    ))
}

fn find(gateway: &Arc<Gateway>, caller: &Caller, id: Name) -> Result<Arc<Stored>, Error> {
    let (store, id) = (TenantStore::of(gateway, caller)?, named(id)?);
    store.find(&id).ok_or_else(|| missing(&id))
}

fn missing(id: &str) -> Error {
    let problem = format!("there is no response {id:.80}; {NOT_STORED}");
    Error::in_field(ErrorKind::NotFound, "id", problem)
}

fn parsed<T>(query: Result<Query<T>, QueryRejection>) -> Result<T, Error> {
    query
        .map(|query| query.0)
        .map_err(|rejection| Error::new(ErrorKind::Invalid, rejection.body_text()))
}

fn json_response(json: String) -> Response {
    ([(CONTENT_TYPE, "application/json")], json).into_response()
}
