//! `GET /v1/receipts/{id}`.

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::{Extension, Json};
use serde_json::{Value, json};

use super::{Shared, response};
use crate::access::Caller;
use crate::error::{Error, Kind};

pub async fn find(
    State(service): Shared,
    Extension(caller): Extension<Caller>,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, Error> {
    let id = super::named(id)?;
    let owner = match caller.is_admin {
        true => None,
        false => Some(&caller.account()?.tenant.name),
    };
    let missing = |why| {
        Error::in_field(
            Kind::NotFound,
            "id",
            format!("there is no receipt for {id:.80}; {why}"),
        )
    };
    let ledger = service
        .books
        .ledger
        .clone()
        .ok_or_else(|| missing("this server keeps no ledger"))?;
    let wanted = id
        .trim_start_matches("chatcmpl-")
        .trim_start_matches("cmpl-")
        .parse();
    let wanted = wanted.map_err(|_| missing("give the id of a response"))?;
    let found = service.off_thread(0, move || {
        ledger
            .find(wanted)
            .map_err(|error| Error::new(Kind::Failed, format!("can't read the ledger: {error}")))
    });
    // Another tenant's receipt is not even known to exist.
    let found = found
        .await?
        .filter(|(entry, ..)| owner.is_none_or(|name| entry.labels.tenant == *name));
    let (entry, model, replica) =
        found.ok_or_else(|| missing("a request has one from its end until it is rolled up"))?;
    let labels = &entry.labels;
    Ok(Json(json!({
        "id": id,
        "object": "receipt",
        "created": entry.arrived_ms / 1000,
        "model": model,
        "replica": replica,
        "tenant": &*labels.tenant,
        "service_tier": &*labels.class,
        "user": (!labels.user.is_empty()).then_some(&*labels.user),
        "metadata": serde_json::from_str(&labels.tags).unwrap_or(json!({})),
        "outcome": entry.outcome,
        "usage": response::usage(&entry.bill),
    })))
}
