//! A request's claim to a line in the books, which is used exactly once however the request ends.

use std::sync::Arc;
use std::time::Duration;

use axum::http::HeaderMap;
use brim_batcher::{Class, Tenant};
use brim_ledger::{Entry, Labels};
use brim_meter::{Bill, Biller, Pace, PricedUsage, Targets, Tokens};
use tokio::sync::{oneshot, watch};
use uuid::Uuid;

use crate::Settings;
use crate::access::Account;
use crate::books::Outcome;
use crate::error::{Error, Kind};
use crate::service::Service;
use crate::traces::Trail;

/// How long a last message waits for its receipt's commit.
const COMMIT_TIME_OUT: Duration = Duration::from_secs(2);

/// What was done for one choice.
#[derive(Clone, Copy)]
pub struct Served {
    /// `output` counts what was delivered.
    pub tokens: Tokens,
    pub pace: Pace,
    pub tab: PricedUsage,
    /// Another choice pays for its prompt.
    pub is_sibling: bool,
}

pub struct Ticket {
    pub id: Uuid,
    pub labels: Labels,
    pub pace: Pace,
    pub targets: Targets,
    pub prompt_tokens: usize,
    /// The settings that it arrived under.
    pub settings: Arc<Settings>,
    /// Turns true when the server is stopping, which then waits for every ticket to be dropped.
    pub closing: watch::Receiver<bool>,
    /// How it is booked if it is dropped unsettled.
    pub outcome: Option<Outcome>,
    pub trail: Option<Trail>,
    /// Whether it counts against its tenant's limits.
    is_counted: bool,
    /// For the log, which can't have the message, as that may quote the caller.
    refusal: Option<Kind>,
    /// The caller's own `x-request-id`.
    caller_id: Option<String>,
    service: Arc<Service>,
}

impl Ticket {
    pub fn new(service: &Arc<Service>, id: Uuid, tenant: &Tenant, headers: &HeaderMap) -> Self {
        let settings = service.settings();
        let caller_id = headers.get("x-request-id").and_then(|id| id.to_str().ok());
        Self {
            id,
            trail: service.traces.as_ref().map(|_| Trail::new(headers)),
            is_counted: false,
            refusal: None,
            caller_id: caller_id.map(|id| format!("{id:.128}")),
            labels: Labels {
                tenant: tenant.name.clone(),
                class: Class::Default.name().into(),
                ..Labels::default()
            },
            pace: Pace::new(service.books.now()),
            targets: settings.batching.targets,
            prompt_tokens: 0,
            settings,
            closing: service.closing.subscribe(),
            outcome: Some(Outcome::Cancelled),
            service: service.clone(),
        }
    }

    pub fn count_against(&mut self, account: &Account) -> Result<(), Error> {
        self.service
            .usage
            .begin(account, self.pace.arrived(), jiff::Timestamp::now())?;
        self.is_counted = true;
        Ok(())
    }

    pub fn refuse(&mut self, outcome: Outcome, error: &Error) {
        (self.outcome, self.refusal) = (Some(outcome), Some(error.kind));
    }

    pub fn unserved(&self) -> Served {
        Served {
            tokens: Tokens {
                prompt: self.prompt_tokens,
                ..Tokens::default()
            },
            pace: self.pace,
            tab: PricedUsage::default(),
            is_sibling: false,
        }
    }

    /// An answer's bill comes once the ledger has it, or can't take it now.
    pub async fn settle(mut self, outcome: Outcome, choices: &[Served]) -> Bill {
        let (committed, commit) = oneshot::channel();
        self.outcome = None;
        let mut bill = self.book(outcome, choices, move || committed.send(()).unwrap_or(()));
        drop(self);
        bill.receipt.recorded = outcome.is_answer()
            && matches!(
                tokio::time::timeout(COMMIT_TIME_OUT, commit).await,
                Ok(Ok(()))
            );
        bill
    }

    fn book(
        &mut self,
        outcome: Outcome,
        choices: &[Served],
        committed: impl FnOnce() + Send + 'static,
    ) -> Bill {
        let (
            Service { books, engine, .. },
            Settings {
                prices, batching, ..
            },
        ) = (&*self.service, &*self.settings);
        let biller = Biller {
            shape: &engine.shape,
            prices,
            limits: batching.limits(engine),
            step_time: &books.step_time(),
        };
        let bill_of = |Served {
                           tokens,
                           pace,
                           tab,
                           is_sibling,
                       }: &Served| {
            // With no tab, nothing is known to have been computed.
            let output = if tab.usage.flops > 0 {
                tokens.output
            } else {
                0
            };
            let tokens = Tokens {
                cached: tab.usage.cached_tokens,
                output,
                ..*tokens
            };
            let bill = if *is_sibling {
                Biller::bill_sibling
            } else {
                Biller::bill
            };
            bill(
                &biller,
                tokens,
                tab,
                (pace, self.targets),
                &self.labels.class,
            )
        };
        let mut bill = choices[1..]
            .iter()
            .map(bill_of)
            .fold(bill_of(&choices[0]), Bill::and);
        let (tokens, Served { pace, tab, .. }) = (bill.tokens, &choices[0]);
        bill.receipt.targets_met &= outcome.is_answer();
        tracing::info!(
            id = %self.id.simple(),
            caller_id = self.caller_id,
            tenant = &*self.labels.tenant,
            outcome = %outcome.name(),
            refusal = self.refusal.map(tracing::field::debug),
            prompt_tokens = tokens.prompt,
            cached_tokens = tokens.cached,
            completion_tokens = tokens.output,
            ttft_ms = bill.receipt.ttft_ms,
            tpot_ms = bill.receipt.tpot_ms,
            cost = bill.cost,
            "request ended"
        );
        let now = jiff::Timestamp::now();
        if self.is_counted {
            self.service.usage.end(
                &self.labels.tenant,
                bill.receipt.charge.unwrap_or(bill.cost),
                now,
            );
        }
        let ended_ms = now.as_millisecond();
        let entry = Entry {
            id: self.id,
            arrived_ms: ended_ms - (books.now() - self.pace.arrived()).as_millis() as i64,
            ended_ms,
            labels: std::mem::take(&mut self.labels),
            outcome: outcome.name().into(),
            prices: *prices,
            bill,
        };
        if let Some((traces, trail)) = self.service.traces.as_ref().zip(self.trail.take()) {
            let (arrived, now) = (self.pace.arrived(), books.now());
            let moments = [
                Some(arrived),
                tab.usage.admitted,
                pace.ttft().map(|ttft| arrived + ttft),
            ];
            traces.write(
                trail,
                &self.service.model_name,
                (&entry, outcome),
                moments.map(|at| Some(now.saturating_sub(at?))),
            );
        }
        books.request(entry, pace, committed);
        bill
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.outcome
            .map(|outcome| self.book(outcome, &[self.unserved()], || ()));
    }
}
