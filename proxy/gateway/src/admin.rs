//! The operator's pages, which show every tenant's figures.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use brim_accounting::METRICS_CONTENT_TYPE;
use brim_backend::{Error, ErrorKind};

use crate::gateway::Gateway;
use crate::openai::ApiError;

type Shared = State<Arc<Gateway>>;

/// `is_private` says that they have a loopback address of their own.
pub fn routes(gateway: &Arc<Gateway>, is_private: bool) -> Router<Arc<Gateway>> {
    Router::new()
        .route("/", get(move |gateway| dashboard(gateway, is_private)))
        .route("/metrics", get(metrics))
        .route(
            "/profile",
            get(async |State(gateway): Shared| Json(gateway.accounting.profile())),
        )
        .route_layer(from_fn_with_state(gateway.clone(), guard))
}

async fn guard(State(gateway): Shared, request: Request, next: Next) -> Result<Response, ApiError> {
    gateway.settings().access.check_admin(request.headers())?;
    Ok(next.run(request).await)
}

async fn metrics(State(gateway): Shared) -> impl IntoResponse {
    let page = gateway.accounting.metrics();
    ([(CONTENT_TYPE, METRICS_CONTENT_TYPE)], page)
}

async fn dashboard(State(gateway): Shared, is_private: bool) -> Result<Html<String>, ApiError> {
    let (accounting, access) = (gateway.accounting.clone(), &gateway.settings().access);
    let shows_receipts = is_private || access.has_admin() || access.accounts.is_empty();
    let draw = move || brim_accounting::dashboard(&accounting, shows_receipts).map_err(failed);
    Ok(Html(gateway.workers.run(0, draw).await?))
}

fn failed(error: anyhow::Error) -> Error {
    Error::new(ErrorKind::Failed, error.to_string())
}
