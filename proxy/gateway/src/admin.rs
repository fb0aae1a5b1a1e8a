//! The operator's pages, which show every tenant's figures.

use std::sync::Arc;

use axum::extract::{RawQuery, Request, State};
use axum::http::HeaderMap;
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use brim_accounting::METRICS_CONTENT_TYPE;
use brim_backend::{Error, ErrorKind};

use crate::dashboard;
use crate::gateway::Gateway;
use crate::openai::ApiError;

type Shared = State<Arc<Gateway>>;

pub const PATHS: [&str; 3] = ["/", "/metrics", "/profile"];

/// For an address of their own. `is_private` says that it is a loopback one.
pub fn routes(gateway: &Arc<Gateway>, is_private: bool) -> Router<Arc<Gateway>> {
    let metrics = get(metrics).route_layer(from_fn_with_state(gateway.clone(), guard));
    pages(gateway, is_private).route("/metrics", metrics)
}

/// For the API's address, where routers poll `/metrics` with no key.
pub fn routes_beside_api(gateway: &Arc<Gateway>, with_pages: bool) -> Router<Arc<Gateway>> {
    match with_pages {
        true => pages(gateway, false).route("/metrics", get(metrics_by_key)),
        false => Router::new().route("/metrics", get(router_metrics)),
    }
}

fn pages(gateway: &Arc<Gateway>, is_private: bool) -> Router<Arc<Gateway>> {
    let dashboard =
        move |gateway, headers, query| dashboard::page(gateway, headers, query, is_private);
    Router::new()
        .route("/profile", get(profile))
        .route_layer(from_fn_with_state(gateway.clone(), guard))
        .route("/", get(dashboard))
}

async fn guard(State(gateway): Shared, request: Request, next: Next) -> Result<Response, ApiError> {
    gateway.settings().access.check_admin(request.headers())?;
    Ok(next.run(request).await)
}

async fn metrics(State(gateway): Shared) -> impl IntoResponse {
    let page = gateway.accounting.metrics();
    ([(CONTENT_TYPE, METRICS_CONTENT_TYPE)], page)
}

async fn router_metrics(State(gateway): Shared) -> impl IntoResponse {
    let page = gateway.accounting.router_metrics();
    ([(CONTENT_TYPE, METRICS_CONTENT_TYPE)], page)
}

/// A key that is not the admin's is refused, so that a scraper with a stale one is seen to fail.
async fn metrics_by_key(gateway: Shared, headers: HeaderMap) -> Result<Response, ApiError> {
    match gateway.settings().access.check_admin(&headers) {
        Ok(()) => Ok(metrics(gateway).await.into_response()),
        Err(error) if headers.contains_key(AUTHORIZATION) => Err(error.into()),
        Err(_) => Ok(router_metrics(gateway).await.into_response()),
    }
}

/// Of the model that `?model=` names, or else the first.
async fn profile(State(gateway): Shared, RawQuery(query): RawQuery) -> Result<Response, ApiError> {
    let mut pairs = url::form_urlencoded::parse(query.as_deref().unwrap_or_default().as_bytes());
    let asked = pairs.find(|(key, _)| key == "model").map(|(_, name)| name);
    let missing = |problem| Error::in_field(ErrorKind::NotFound, "model", problem);
    let models = gateway.models();
    let model =
        (models.0.iter()).find(|model| asked.as_deref().is_none_or(|name| model.name == name));
    let profile = model
        .ok_or_else(|| missing("is not served here"))?
        .books
        .profile();
    let profile =
        profile.ok_or_else(|| missing("has no profile until it is loaded; behind an upstream, until its shape is known and it has had some traffic"))?;
    Ok(Json(profile).into_response())
}
