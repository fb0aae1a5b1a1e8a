//! Files and Batch. The store and the runner are in `brim_jobs`; here are their routes, and the way
//! from a job's line to a backend.

mod batches;
mod dispatch;
mod endpoints;
mod files;
mod form;
mod list;

use std::sync::Arc;

use axum::Router;
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::routing::{get, post};
use brim_backend::{Error, ErrorKind};
use brim_jobs::Jobs;
use serde::Deserialize;

use super::error::ApiError;
use crate::gateway::Gateway;

/// The paths and schemas that these routes add to the document.
pub const OPENAPI: &str = include_str!("openapi.json");

pub fn routes() -> Router<Arc<Gateway>> {
    Router::new()
        .route("/v1/files", post(files::upload).get(files::list))
        .route("/v1/files/{id}", get(files::get).delete(files::delete))
        .route("/v1/files/{id}/content", get(files::content))
        .route("/v1/batches", post(batches::create).get(batches::list))
        .route("/v1/batches/{id}", get(batches::get))
        .route("/v1/batches/{id}/cancel", post(batches::cancel))
}

/// The tenant whose files and jobs a request is about.
struct Owner {
    tenant: Arc<str>,
    jobs: Arc<Jobs>,
}

impl FromRequestParts<Arc<Gateway>> for Owner {
    type Rejection = ApiError;

    async fn from_request_parts(
        parts: &mut Parts,
        gateway: &Arc<Gateway>,
    ) -> Result<Self, ApiError> {
        let tenant = gateway.identify(&parts.headers)?.account()?.tenant.clone();
        let jobs = gateway.jobs.get().cloned().ok_or_else(|| {
            let message = "this server takes no files or batches, since its jobs.path is off";
            Error::new(ErrorKind::NotFound, message)
        })?;
        Ok(Self { tenant, jobs })
    }
}

/// How long a client wants a file kept.
#[derive(Deserialize)]
struct ExpiresAfter {
    anchor: Option<String>,
    seconds: i64,
}

impl ExpiresAfter {
    fn seconds(self, field: &str) -> Result<i64, Error> {
        match self.anchor.as_deref() {
            None | Some("created_at") if self.seconds > 0 => Ok(self.seconds),
            None | Some("created_at") => Err(Error::invalid(field, "seconds must be above 0")),
            Some(_) => Err(Error::invalid(field, "anchor must be created_at")),
        }
    }
}
