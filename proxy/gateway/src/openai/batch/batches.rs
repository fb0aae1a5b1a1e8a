//! `/v1/batches`.

use std::collections::BTreeMap;

use axum::Json;
use brim_backend::Error;
use brim_jobs::{Job, NewJob};
use serde::Deserialize;
use serde_json::Value;

use super::list::{Asked, Listing};
use super::{ExpiresAfter, Owner, endpoints};
use crate::openai::body::{FromJson, Parsed, parse};
use crate::openai::error::ApiError;
use crate::openai::routes::{Name, named};

#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
struct Body {
    input_file_id: String,
    endpoint: String,
    completion_window: Option<String>,
    metadata: Option<BTreeMap<String, String>>,
    output_expires_after: Option<ExpiresAfter>,
}

impl FromJson for NewJob {
    fn from_json(json: Vec<u8>) -> Result<Self, Error> {
        let body: Body = parse(&json)?;
        endpoints::find(&body.endpoint)?;
        (body.metadata.as_ref().map(brim_accounting::checked_tags)).transpose()?;
        let lifetime =
            (body.output_expires_after).map(|after| after.seconds("output_expires_after"));
        Ok(Self {
            input_file_id: body.input_file_id,
            endpoint: body.endpoint,
            completion_window: body.completion_window.unwrap_or("24h".into()),
            metadata: body.metadata,
            output_lifetime: lifetime.transpose()?,
        })
    }
}

pub async fn create(
    owner: Owner,
    Parsed(new, _permit): Parsed<NewJob>,
) -> Result<Json<Job>, ApiError> {
    Ok(Json(owner.jobs.create(&owner.tenant, new?).await?))
}

pub async fn list(owner: Owner, asked: Asked) -> Result<Json<Value>, ApiError> {
    let listing = Listing::read(asked, 20, 100)?;
    let jobs = owner.jobs.jobs(&owner.tenant, listing.page()).await?;
    Ok(listing.write(&jobs))
}

pub async fn get(owner: Owner, id: Name) -> Result<Json<Job>, ApiError> {
    Ok(Json(owner.jobs.job(&owner.tenant, &named(id)?).await?))
}

pub async fn cancel(owner: Owner, id: Name) -> Result<Json<Job>, ApiError> {
    Ok(Json(owner.jobs.cancel(&owner.tenant, &named(id)?).await?))
}
