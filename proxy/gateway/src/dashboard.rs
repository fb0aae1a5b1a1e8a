//! `GET /`: who may see the dashboard, and what it needs from the gateway.

use std::sync::Arc;

use axum::extract::{RawQuery, State};
use axum::http::header::{ACCEPT, AUTHORIZATION, CACHE_CONTROL, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{Html, IntoResponse, Response};
use brim_backend::{Error, ErrorKind};
use brim_dashboard::{JOBS_SHOWN, Query, Request};

use crate::gateway::Gateway;
use crate::openai::{ApiError, response_id};

/// `is_loopback` says that it is on an admin address that only this machine can reach.
pub async fn page(
    State(gateway): State<Arc<Gateway>>,
    headers: HeaderMap,
    RawQuery(query): RawQuery,
    is_loopback: bool,
) -> Result<Response, ApiError> {
    let access = &gateway.settings().access;
    if let Err(error) = access.check_admin(&headers) {
        return ask_for_key(error, &headers);
    }
    let query = Query::parse(&query.unwrap_or_default());
    let (mut jobs, mut found_job) = (Vec::new(), None);
    // A store that fails says so in the log, and must not take the page with it.
    if let Some(store) = gateway.jobs.get() {
        jobs = store
            .of_all_tenants(None, JOBS_SHOWN)
            .await
            .unwrap_or_default();
        if query.find.is_some() {
            found_job = (store
                .of_all_tenants(query.find.clone(), 1)
                .await
                .unwrap_or_default())
            .pop();
        }
    }
    let request = Request {
        response_id: query.find.as_deref().and_then(response_id),
        query,
        found_job,
        jobs,
        api_url: gateway.own_url.get().cloned().unwrap_or_default(),
        has_tenants: !access.accounts.is_empty(),
        is_private: is_loopback || access.has_admin(),
    };
    let accounting = gateway.accounting.clone();
    let draw = move || brim_dashboard::dashboard(&accounting, request).map_err(failed);
    let page = gateway.workers.run(0, draw).await?;
    Ok(([(CACHE_CONTROL, "no-store")], Html(page)).into_response())
}

/// A browser's own prompt can't say why it asks again, so it is only for the first time. A program
/// gets the usual error.
fn ask_for_key(error: Error, headers: &HeaderMap) -> Result<Response, ApiError> {
    let accept = headers.get(ACCEPT).and_then(|types| types.to_str().ok());
    if !accept.is_some_and(|types| types.contains("text/html")) {
        return Err(error.into());
    }
    let (status, challenge, why) = match (error.kind, headers.contains_key(AUTHORIZATION)) {
        (ErrorKind::Forbidden, _) => (
            StatusCode::FORBIDDEN,
            "Bearer",
            "That key is for the API. It can't open this page, which shows every tenant's figures.",
        ),
        (_, true) => (
            StatusCode::UNAUTHORIZED,
            "Bearer",
            "That is not this server's admin key. It may have been mistyped or replaced.",
        ),
        (_, false) => (
            StatusCode::UNAUTHORIZED,
            "Basic realm=\"brim\"",
            "It is the key that brim key --admin printed.",
        ),
    };
    let page = brim_dashboard::sign_in(why).map_err(failed)?;
    Ok((status, [(WWW_AUTHENTICATE, challenge)], Html(page)).into_response())
}

fn failed(error: anyhow::Error) -> Error {
    Error::new(ErrorKind::Failed, error.to_string())
}
