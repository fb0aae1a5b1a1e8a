//! `GET /v1/budgets`: what the caller's tenant may still spend.

use axum::extract::State;
use axum::{Extension, Json};
use brim_accounting::Budget;
use jiff::{Timestamp, tz::TimeZone};
use serde_json::{Value, json};

use super::error::ApiError;
use super::routes::Shared;
use crate::access::Caller;

pub async fn list(
    State(gateway): Shared,
    Extension(caller): Extension<Caller>,
) -> Result<Json<Value>, ApiError> {
    let account = caller.account()?;
    let describe = |budget: Budget| {
        let renews = budget.renews.to_zoned(TimeZone::UTC).ok();
        json!({
            "object": "budget",
            "tenant": &*account.tenant,
            "period": budget.period,
            "usd": budget.most,
            "spent_usd": budget.spent,
            "remaining_usd": budget.remaining(),
            "renews_at": renews.map(|at| at.timestamp().as_second()),
            "runs_out_at": budget.runs_out(Timestamp::now()).map(Timestamp::as_second),
        })
    };
    let budgets = gateway
        .accounting
        .budgets(account)
        .into_iter()
        .map(describe);
    Ok(Json(
        json!({"object": "list", "data": budgets.collect::<Value>()}),
    ))
}
