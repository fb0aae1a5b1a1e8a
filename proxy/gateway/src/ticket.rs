//! A request's claim to a line in the books, which is used exactly once however the request ends.

use std::sync::Arc;
use std::time::Duration;

use brim_batcher::{Class, Tenant};
use brim_ledger::{Entry, Labels};
use brim_meter::{Bill, Biller, Pace, Tab, Targets, Tokens};
use tokio::sync::{oneshot, watch};
use uuid::Uuid;

use crate::Settings;
use crate::books::Outcome;
use crate::service::Service;

/// How long a last message waits for its receipt's commit.
const COMMIT_TIME_OUT: Duration = Duration::from_secs(2);

pub struct Ticket {
    pub id: Uuid,
    pub labels: Labels,
    pub pace: Pace,
    pub targets: Targets,
    /// `output` counts what was delivered.
    pub tokens: Tokens,
    /// The settings that it arrived under.
    pub settings: Arc<Settings>,
    /// Turns true when the server is stopping, which then waits for every ticket to be dropped.
    pub closing: watch::Receiver<bool>,
    /// How it is booked if it is dropped unsettled.
    pub outcome: Option<Outcome>,
    service: Arc<Service>,
}

impl Ticket {
    pub fn new(service: &Arc<Service>, tenant: &Tenant, settings: Arc<Settings>) -> Self {
        Self {
            id: Uuid::now_v7(),
            labels: Labels {
                tenant: tenant.name.clone(),
                class: Class::Default.name().into(),
                ..Labels::default()
            },
            pace: Pace::new(service.books.now()),
            targets: settings.batching.targets,
            tokens: Tokens::default(),
            settings,
            closing: service.closing.subscribe(),
            outcome: Some(Outcome::Cancelled),
            service: service.clone(),
        }
    }

    /// An answer's bill comes once the ledger has it, or can't take it now.
    pub async fn settle(mut self, outcome: Outcome, tab: &Tab) -> Bill {
        let (committed, commit) = oneshot::channel();
        self.outcome = None;
        let mut bill = self.book(outcome, tab, move || committed.send(()).unwrap_or(()));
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
        tab: &Tab,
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
            limits: batching.limits(engine.capacity),
            step_time: &books.step_time(),
        };
        // With no tab, nothing is known to have been computed.
        let output = if tab.flops > 0 { self.tokens.output } else { 0 };
        let tokens = Tokens {
            cached: tab.cached_tokens,
            output,
            ..self.tokens
        };
        let mut bill = biller.bill(tokens, tab, (&self.pace, self.targets), &self.labels.class);
        bill.receipt.targets_met &= outcome.is_answer();
        tracing::info!(
            id = %self.id.simple(),
            tenant = ?self.labels.tenant,
            outcome = %outcome.name(),
            prompt_tokens = tokens.prompt,
            cached_tokens = tokens.cached,
            completion_tokens = tokens.output,
            ttft_ms = bill.receipt.ttft_ms,
            tpot_ms = bill.receipt.tpot_ms,
            cost = format_args!("{:.3e}", bill.cost),
            "request ended"
        );
        let ended_ms = jiff::Timestamp::now().as_millisecond();
        let entry = Entry {
            id: self.id,
            arrived_ms: ended_ms - (books.now() - self.pace.arrived()).as_millis() as i64,
            ended_ms,
            labels: std::mem::take(&mut self.labels),
            outcome: outcome.name().into(),
            prices: *prices,
            bill,
        };
        books.request(entry, &self.pace, committed);
        bill
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.outcome
            .map(|outcome| self.book(outcome, &Tab::default(), || ()));
    }
}
