//! `GET /v1/receipts/{id}`.

use brim_backend::{Error, ErrorKind, Usage};
use brim_ledger::{Cause, Entry};
use serde_json::{Value, json};
use uuid::Uuid;

use super::response;
use crate::access::Caller;
use crate::gateway::Gateway;

/// From any API's way to write it.
pub fn response_id(id: &str) -> Option<Uuid> {
    let prefixes = ["chatcmpl-", "cmpl-", "embd-", "rerank-", "resp_", "msg_"];
    let bare = prefixes.iter().find_map(|prefix| id.strip_prefix(prefix));
    bare.unwrap_or(id).parse().ok()
}

pub async fn find(gateway: &Gateway, caller: &Caller, id: &str) -> Result<Value, Error> {
    let owner = match caller.is_admin {
        true => None,
        false => Some(&caller.account()?.tenant),
    };
    let missing = |why| {
        Error::in_field(
            ErrorKind::NotFound,
            "id",
            format!("there is no receipt for {id:.80}; {why}"),
        )
    };
    let ledger = gateway
        .accounting
        .ledger()
        .ok_or_else(|| missing("this server keeps no ledger"))?;
    let wanted = response_id(id).ok_or_else(|| missing("give the id of a response"))?;
    let workers = gateway.workers.for_tenant(caller.tenant());
    let found = workers.run(0, move || {
        ledger.find(wanted).map_err(|error| {
            Error::new(ErrorKind::Failed, format!("can't read the ledger: {error}"))
        })
    });
    // Another tenant's receipt is not even known to exist.
    let found = found
        .await?
        .filter(|(entry, ..)| owner.is_none_or(|name| entry.labels.tenant == *name));
    let (entry, model, replica) =
        found.ok_or_else(|| missing("a request has one from its end until it is rolled up"))?;
    let labels = &entry.labels;
    Ok(json!({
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
        "cause": entry.cause.map(Cause::name),
        "usage": response::usage(&Usage::from(&entry.bill)),
        "pricing": pricing(&entry),
    }))
}

/// With the receipt's seconds and joules, all that its money is worked out from.
fn pricing(
    Entry {
        prices,
        bill,
        labels,
        ..
    }: &Entry,
) -> Value {
    let by_kind = |[prompt, cached, output]: [Value; 3]| json!({"prompt": prompt, "cached": cached, "output": output});
    json!({
        "usd_per_hour": prices.usd_per_hour,
        "usd_per_kwh": prices.usd_per_kwh,
        "host_watts": prices.host_watts,
        "serial_seconds": bill.serial_seconds,
        "full_batch_seconds": bill.full_batch_seconds,
        "saved_seconds": bill.saved_seconds,
        "rates": prices.rates.map(|rates| by_kind([rates.prompt, rates.cached, rates.output].map(Value::from))),
        "multiplier": prices.rates.map(|rates| rates.multiplier(&labels.class)),
        "charged_tokens": bill.charged_tokens.map(|tokens| by_kind(tokens.map(|count| (count as u64).into()))),
    })
}
