//! `/v1/files`.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::response::{IntoResponse, Response};
use brim_jobs::File;
use serde_json::{Value, json};
use tokio_util::io::ReaderStream;

use super::list::{Asked, Listing};
use super::{Owner, form};
use crate::body;
use crate::gateway::Gateway;
use crate::openai::error::ApiError;
use crate::openai::routes::{Name, named};

const MOST_LISTED: u32 = 10_000;
const PIECE_BYTES: usize = 1 << 18;

pub async fn upload(
    State(gateway): State<Arc<Gateway>>,
    owner: Result<Owner, ApiError>,
    request: Request,
) -> Result<Json<File>, ApiError> {
    let (parts, body) = request.into_parts();
    let (mut pieces, patience) = (
        body.into_data_stream(),
        gateway.settings().limits.body_timeout,
    );
    let stored = async { Ok(form::store(&owner?, &parts.headers, &mut pieces, patience).await?) };
    let stored = stored.await;
    body::discard(pieces);
    stored.map(Json)
}

pub async fn list(owner: Owner, asked: Asked) -> Result<Json<Value>, ApiError> {
    let listing = Listing::read(asked, MOST_LISTED, MOST_LISTED)?;
    let files = (owner.jobs).files(&owner.tenant, listing.purpose.clone(), listing.page());
    Ok(listing.write(&files.await?))
}

pub async fn get(owner: Owner, id: Name) -> Result<Json<File>, ApiError> {
    Ok(Json(owner.jobs.file(&owner.tenant, &named(id)?).await?))
}

pub async fn delete(owner: Owner, id: Name) -> Result<Json<Value>, ApiError> {
    let id = named(id)?;
    owner.jobs.delete_file(&owner.tenant, &id).await?;
    Ok(Json(json!({"id": id, "object": "file", "deleted": true})))
}

pub async fn content(owner: Owner, id: Name) -> Result<Response, ApiError> {
    let (file, content) = owner.jobs.content(&owner.tenant, &named(id)?).await?;
    let headers = [
        (CONTENT_LENGTH, file.bytes.to_string()),
        (CONTENT_TYPE, "application/octet-stream".into()),
        // A browser must never take an upload for a page.
        (X_CONTENT_TYPE_OPTIONS, "nosniff".into()),
    ];
    let pieces = ReaderStream::with_capacity(content, PIECE_BYTES);
    Ok((headers, Body::from_stream(pieces)).into_response())
}
