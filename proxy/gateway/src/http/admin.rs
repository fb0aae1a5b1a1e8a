//! The operator's pages, which show every tenant's figures.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};

use super::Shared;
use crate::error::{Error, Kind};
use crate::service::Service;

/// `is_private` says that they have a loopback address of their own.
pub fn routes(service: &Arc<Service>, is_private: bool) -> Router<Arc<Service>> {
    Router::new()
        .route("/", get(move |service| dashboard(service, is_private)))
        .route("/metrics", get(metrics))
        .route(
            "/profile",
            get(async |State(service): Shared| Json(service.books.profile())),
        )
        .route_layer(from_fn_with_state(service.clone(), guard))
}

async fn guard(State(service): Shared, request: Request, next: Next) -> Result<Response, Error> {
    service.settings().access.check_admin(request.headers())?;
    Ok(next.run(request).await)
}

async fn metrics(State(service): Shared) -> Result<impl IntoResponse, Error> {
    let text = service
        .books
        .render()
        .map_err(|error| Error::new(Kind::Failed, error.to_string()))?;
    Ok(([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
}

async fn dashboard(State(service): Shared, is_private: bool) -> Result<Html<String>, Error> {
    let (drawn, access) = (service.clone(), &service.settings().access);
    let shows_receipts = is_private || access.has_admin() || access.accounts.is_empty();
    let draw = move || {
        crate::dashboard::page(&drawn, shows_receipts)
            .map_err(|error| Error::new(Kind::Failed, error.to_string()))
    };
    service.off_thread(0, draw).await.map(Html)
}
