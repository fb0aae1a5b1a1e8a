//! An answer that is priced but not booked, for a caller that must store it first.

use std::time::Duration;

use anyhow::Result;
use brim_backend::Usage;
use brim_ledger::Recorder;
use brim_meter::Bill;
use tokio::sync::{mpsc, oneshot};
use uuid::Uuid;

use crate::accounting::Accounting;
use crate::outcome::Outcome;
use crate::tracker::{ChoiceUsage, RequestTracker};

const LOOK_AGAIN: Duration = Duration::from_millis(250);

/// Takes a request's answer in place of the ledger. Any other ending is booked as usual.
pub type Deferral = mpsc::UnboundedSender<Box<PendingBooking>>;

/// The request stays open until this is committed. Dropping it books a failure, which has no charge.
pub struct PendingBooking {
    id: Uuid,
    bill: Bill,
    outcome: Outcome,
    choices: Vec<ChoiceUsage>,
    served: Duration,
    /// `None` once it is booked.
    tracker: Option<RequestTracker>,
}

impl PendingBooking {
    pub(crate) fn new(tracker: RequestTracker, outcome: Outcome, choices: &[ChoiceUsage]) -> Self {
        let (mut bill, accounting) = (tracker.bill(outcome, choices), &tracker.accounting);
        // Nobody is shown the answer until that is so.
        bill.receipt.recorded = accounting.ledger().is_some();
        let queued = Duration::try_from_secs_f64(bill.receipt.queue_ms / 1e3).unwrap_or_default();
        Self {
            id: tracker.id(),
            bill,
            outcome,
            choices: choices.into(),
            served: accounting.now().saturating_sub(tracker.arrived() + queued),
            tracker: Some(tracker),
        }
    }

    pub fn id(&self) -> Uuid {
        self.id
    }

    pub fn usage(&self) -> Usage {
        Usage::from(&self.bill)
    }

    /// From the end of its wait in the queue to its last token.
    pub fn served(&self) -> Duration {
        self.served
    }

    /// Books it, and waits until the ledger has it on disk, however long that takes.
    pub async fn commit(mut self) {
        let Some(mut tracker) = self.tracker.take() else {
            return;
        };
        let (committed, commit) = oneshot::channel();
        let committed = move || committed.send(()).unwrap_or(());
        tracker.record(self.outcome, &self.choices, self.bill, committed);
        let ledger = tracker.accounting.ledger();
        drop(tracker);
        if let (Err(_), Some(ledger)) = (commit.await, ledger) {
            until_written(&ledger, self.id).await;
        }
    }
}

impl Drop for PendingBooking {
    fn drop(&mut self) {
        if let Some(mut tracker) = self.tracker.take() {
            (self.choices.iter_mut()).for_each(|choice| choice.tokens.output = 0);
            tracker.book(Outcome::Failed, &self.choices, || ());
        }
    }
}

impl Accounting {
    /// Whether a [`PendingBooking`] was committed, perhaps by an earlier server. With no ledger there is
    /// nothing for an answer to be missing from, so it was.
    pub async fn has_booked(&self, id: Uuid) -> Result<bool> {
        let Some(ledger) = self.ledger() else {
            return Ok(true);
        };
        until_written(&ledger, id).await;
        let found = tokio::task::spawn_blocking(move || ledger.find(id)).await??;
        let answers = [Outcome::Stop, Outcome::Length].map(Outcome::name);
        Ok(found.is_some_and(|(entry, ..)| answers.contains(&&*entry.outcome)))
    }
}

async fn until_written(ledger: &Recorder, id: Uuid) {
    while ledger.is_failing() || ledger.is_unwritten(id) {
        tokio::time::sleep(LOOK_AGAIN).await;
    }
}
