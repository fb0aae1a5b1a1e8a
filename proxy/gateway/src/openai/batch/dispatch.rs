//! Sends a job's line the way that any request goes, as its tenant, but leaves the booking to the runner.

use std::time::Duration;

use axum::http::HeaderMap;
use brim_accounting::{Account, MAX_TAGS, ServiceTier};
use brim_backend::{Error, ErrorKind, Request};
use brim_jobs::{Call, Dispatch, Reply};
use brim_workers::INLINE_BYTES;
use futures::future::BoxFuture;
use tokio::sync::mpsc;

use super::endpoints;
use crate::access::Caller;
use crate::body::MemoryPermit;
use crate::gateway::Gateway;
use crate::openai::error;

/// The tag by which a report finds a job's requests.
const JOB_TAG: &str = "batch_id";
/// How often a line that waits for its tenant's quota looks again.
const LOOK_AGAIN: Duration = Duration::from_millis(50);

impl Dispatch for Gateway {
    fn send(&self, call: Call) -> BoxFuture<'_, Reply> {
        Box::pin(async {
            send(self, call).await.unwrap_or_else(|error| {
                let (status, body) = (error::status_and_code(error.kind).0, error::body(&error));
                Reply::Error(error, status.as_u16(), body)
            })
        })
    }
}

async fn send(gateway: &Gateway, call: Call) -> Result<Reply, Error> {
    let (route, body) = (endpoints::find(&call.endpoint)?, call.body);
    let workers = gateway.workers.for_tenant(&call.tenant);
    let (mut request, write) = match body.len() {
        ..=INLINE_BYTES => (route.read)(body),
        bytes => workers.run(bytes, move || (route.read)(body)).await,
    }?;
    if request.streamed {
        return Err(Error::invalid("stream", "must be false in a batch"));
    }
    let turn = until_spare_quota(gateway, &call.tenant);
    let Some(account) = call.closed.run_until_cancelled(turn).await.transpose()? else {
        return Ok(Reply::Withdrawn);
    };
    tag(&mut request, call.job_id);
    request.service_tier = Some(service_tier(&account, call.is_at_risk).name().into());

    let (deferral, mut deferred) = mpsc::unbounded_channel();
    let (caller, headers) = (Caller::deferring(account, deferral), HeaderMap::new());
    let permit = MemoryPermit::default();
    let begun = gateway.generate(&caller, &headers, route.naming, Ok(request), permit);
    let Some(answer) = call
        .cancelled
        .run_until_cancelled(begun)
        .await
        .transpose()?
    else {
        return Ok(Reply::Withdrawn);
    };
    let body = write(workers, answer).await?;
    let failed = |error: &dyn std::error::Error| {
        Error::new(ErrorKind::Failed, format!("can't keep the answer: {error}"))
    };
    Ok(Reply::Answer(
        body.map_err(|error| failed(&error))?,
        deferred.try_recv().map_err(|error| failed(&error))?,
    ))
}

/// Its errors pass, and are not booked: a job can wait where a client can't.
async fn until_spare_quota(gateway: &Gateway, tenant: &str) -> Result<Account, Error> {
    loop {
        gateway.check_taking_requests()?;
        if gateway.accounting.ledger_is_failing() {
            let message = "the server can't write its ledger";
            return Err(Error::new(ErrorKind::LedgerFailing, message));
        }
        let account = gateway.settings().access.account(tenant).ok_or_else(|| {
            let message = format!("the tenant {tenant} is no longer in the config");
            Error::new(ErrorKind::RateLimited(1), message)
        })?;
        if gateway.accounting.has_spare_quota(&account) {
            return Ok(account);
        }
        tokio::time::sleep(LOOK_AGAIN).await;
    }
}

fn tag(request: &mut Request, job_id: String) {
    if request.tags.len() < MAX_TAGS {
        request.tags.entry(JOB_TAG.into()).or_insert(job_id);
    }
}

/// The tenant's lowest class, or the default one for a job at risk.
fn service_tier(account: &Account, is_at_risk: bool) -> ServiceTier {
    let allowed = (account.quota.classes.as_deref()).unwrap_or(&ServiceTier::ALL);
    match is_at_risk && allowed.contains(&ServiceTier::Default) {
        true => ServiceTier::Default,
        false => allowed.iter().copied().max().unwrap_or(ServiceTier::Flex),
    }
}
