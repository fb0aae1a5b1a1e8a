//! Follows one request from its arrival, and books it exactly once however it ends.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use brim_backend::{Error, ErrorKind, FinishReason, Request, Usage};
use brim_ledger::{Entry, Labels};
use brim_meter::{Bill, Biller, MeanPrices, Pace, PricedUsage, State, Targets, Tokens};
use brim_step::ModelShape;
use tokio::sync::{oneshot, watch};
use uuid::Uuid;

use crate::account::{Account, ServiceTier};
use crate::accounting::Accounting;
use crate::books::Books;
use crate::labels;
use crate::operation::Operation;
use crate::outcome::Outcome;
use crate::pending::{Deferral, PendingBooking};
use crate::reservation::{PromptSize, Reservation};
use crate::settings::Terms;
use crate::traces::PendingSpan;

/// How long a request's last event waits for the ledger to commit its receipt.
const COMMIT_TIME_OUT: Duration = Duration::from_secs(2);

/// Where a request comes from.
pub struct Origin {
    pub id: Uuid,
    /// The id as its API writes it in a response.
    pub response_id: String,
    pub operation: Operation,
    pub account: Account,
    /// The client's own id for the request, for the log.
    pub caller_id: Option<String>,
    /// Those of [`TRACE_HEADERS`](crate::TRACE_HEADERS) that the client sent.
    pub trace_headers: HashMap<String, String>,
    pub deferral: Option<Deferral>,
}

/// What was done for one choice.
#[derive(Clone)]
pub struct ChoiceUsage {
    /// `output` counts only what was delivered. A vector counts as one token here, but not in the bill.
    pub tokens: Tokens,
    pub pace: Pace,
    pub priced: PricedUsage,
    /// Whether another choice pays for its prompt.
    pub is_sibling: bool,
    pub finish_reason: Option<FinishReason>,
    /// Only for a choice that reserves its tokens one at a time.
    reservation: Option<Arc<Reservation>>,
}

impl ChoiceUsage {
    /// Whether the tenant's budgets have room for one more token. If not, the choice must end.
    pub fn reserve_next_token(&self) -> bool {
        let size = PromptSize {
            prompt_tokens: self.tokens.prompt,
            choices: 1,
            output_tokens: self.tokens.output + 1,
        };
        (self.reservation.as_ref()).is_none_or(|reservation| reservation.cover(&[size]).is_ok())
    }

    /// Prompt, cached and output tokens that the device got through, whether delivered or not.
    fn computed_tokens(&self) -> [f64; 3] {
        let (usage, prompt) = (&self.priced.usage, self.tokens.prompt);
        let sampled = (usage.computed_tokens + 1).saturating_sub(prompt.max(1));
        let output = sampled.max(self.tokens.output);
        let prompt = match (self.is_sibling, output) {
            (true, _) => 0,
            (false, 0) => usage.computed_tokens,
            (false, _) => prompt,
        };
        [prompt, usage.cached_tokens.min(prompt), output].map(|count| count as f64)
    }
}

/// Dropping it before [`RequestTracker::finish`] books the request as cancelled, or as refused.
pub struct RequestTracker {
    pub targets: Targets,
    /// So far. A request that is refused halfway is booked with these.
    pub prompt_tokens: usize,
    /// What its FLOPs are counted by.
    pub shape: ModelShape,
    id: Uuid,
    operation: Operation,
    account: Account,
    service_tier: ServiceTier,
    labels: Labels,
    pace: Pace,
    books: Arc<Books>,
    /// Those that it arrived under.
    terms: Terms,
    /// A server that is stopping waits until every one of these is dropped.
    closing: watch::Receiver<bool>,
    /// How to book it if it is dropped now. `None` once it is booked.
    outcome: Option<Outcome>,
    span: Option<PendingSpan>,
    /// Whether it counts against its tenant's quota.
    is_admitted: bool,
    /// Only if it reserves its tokens one at a time.
    reservation: Option<Arc<Reservation>>,
    /// The log gets only the kind of an error, since its message may quote the client.
    refusal: Option<ErrorKind>,
    caller_id: Option<String>,
    response_id: String,
    deferral: Option<Deferral>,
    pub(crate) accounting: Arc<Accounting>,
    held: Option<Box<dyn Send + Sync>>,
}

impl RequestTracker {
    pub fn new(accounting: &Arc<Accounting>, books: Arc<Books>, origin: Origin) -> Self {
        let (terms, shape) = (books.terms(), books.catch_up().stats.deployment.shape);
        let span = (accounting.traces.as_ref()).map(|_| {
            PendingSpan::new(
                &origin.trace_headers,
                origin.operation,
                origin.response_id.clone(),
            )
        });
        Self {
            targets: terms.targets,
            shape,
            prompt_tokens: 0,
            id: origin.id,
            operation: origin.operation,
            service_tier: ServiceTier::Default,
            labels: Labels {
                tenant: origin.account.tenant.clone(),
                class: ServiceTier::Default.name().into(),
                ..Labels::default()
            },
            account: origin.account,
            pace: Pace::new(accounting.now()),
            books,
            terms,
            closing: accounting.closing.subscribe(),
            outcome: Some(Outcome::Cancelled),
            span,
            is_admitted: false,
            reservation: None,
            refusal: None,
            held: None,
            caller_id: origin.caller_id,
            response_id: origin.response_id,
            deferral: origin.deferral,
            accounting: accounting.clone(),
        }
    }

    /// Has it booked on another replica of its model.
    pub fn move_to(&mut self, books: &Arc<Books>) {
        if !Arc::ptr_eq(&self.books, books) {
            (self.books, self.terms) = (books.clone(), books.terms());
        }
    }

    pub fn id(&self) -> Uuid {
        self.id
    }

    /// The id as its API writes it in a response.
    pub fn response_id(&self) -> &str {
        &self.response_id
    }

    /// Keeps `guard` until the request is booked, however slowly its client reads.
    pub fn hold(&mut self, guard: impl Send + Sync + 'static) {
        self.held = Some(Box::new(guard));
    }

    pub fn account(&self) -> &Account {
        &self.account
    }

    pub fn service_tier(&self) -> ServiceTier {
        self.service_tier
    }

    /// On the server's clock.
    pub fn arrived(&self) -> Duration {
        self.pace.arrived()
    }

    /// Counts the request against its tenant's quota, unless that is used up.
    pub fn admit(&mut self) -> Result<(), Error> {
        let (quotas, now) = (&self.accounting.quotas, jiff::Timestamp::now());
        quotas.begin(&self.account, self.id, self.arrived(), now)?;
        self.is_admitted = true;
        Ok(())
    }

    /// Keeps the most that `prompts` could cost out of the tenant's budgets until the request ends,
    /// unless they have no room for it.
    pub fn reserve(&self, prompts: &[PromptSize]) -> Result<(), Error> {
        (self.new_reservation()).map_or(Ok(()), |reservation| reservation.cover(prompts))
    }

    /// For a request of one choice whose length is left open. It reserves its prompt and first token
    /// now, and each later token with [`ChoiceUsage::reserve_next_token`].
    pub fn reserve_by_token(&mut self) -> Result<(), Error> {
        self.reservation = self.new_reservation().map(Arc::new);
        let size = PromptSize {
            prompt_tokens: self.prompt_tokens,
            choices: 1,
            output_tokens: 1,
        };
        (self.reservation.as_ref()).map_or(Ok(()), |reservation| reservation.cover(&[size]))
    }

    fn new_reservation(&self) -> Option<Reservation> {
        let shared = self
            .account
            .quota
            .has_budget()
            .then(|| self.books.catch_up())?;
        let stats = &shared.stats;
        Some(Reservation {
            accounting: self.accounting.clone(),
            terms: self.terms,
            account: self.account.clone(),
            id: self.id,
            service_tier: self.service_tier,
            step_time: stats.estimates.step_time,
            busy_usd_per_second: stats
                .energy
                .power(State::Busy, &stats.prices)
                .usd_per_second,
        })
    }

    /// Checks the request's user and tags, and keeps them for the ledger.
    pub fn set_labels(&mut self, request: &Request) -> Result<(), Error> {
        self.labels.user = labels::user(&request.user)?.into();
        self.labels.tags = labels::tags(&request.tags)?.into();
        Ok(())
    }

    /// Fails if the tenant may not use the tier that was asked for.
    pub fn set_service_tier(&mut self, asked: Option<&str>) -> Result<(), Error> {
        self.service_tier = (self.account.quota).service_tier(asked.unwrap_or_default())?;
        self.labels.class = self.service_tier.name().into();
        Ok(())
    }

    /// Puts the request's parameters in its trace. Call it once they have been checked.
    pub fn trace(&mut self, request: &Request) {
        self.span.iter_mut().for_each(|span| span.describe(request));
    }

    /// Has the request booked with `outcome` when this is dropped.
    pub fn refuse(&mut self, outcome: Outcome, error: &Error) {
        (self.outcome, self.refusal) = (Some(outcome), Some(error.kind));
    }

    /// Resolves when the server can wait for the request no longer.
    pub async fn abandoned(&mut self) {
        let _ = self.closing.wait_for(|&is_closing| is_closing).await;
    }

    /// The usage of a choice for which nothing has been done yet.
    pub fn unserved(&self) -> ChoiceUsage {
        ChoiceUsage {
            tokens: Tokens {
                prompt: self.prompt_tokens,
                ..Tokens::default()
            },
            pace: self.pace,
            priced: PricedUsage::default(),
            is_sibling: false,
            finish_reason: None,
            reservation: self.reservation.clone(),
        }
    }

    /// Books the request. For an answer, it then waits until the ledger has the receipt or is known
    /// not to take it. With a [`Deferral`], an answer is only priced here.
    pub async fn finish(mut self, outcome: Outcome, choices: &[ChoiceUsage]) -> Usage {
        self.outcome = None;
        if let Some(deferral) = self.deferral.take().filter(|_| outcome.is_answer()) {
            let pending = PendingBooking::new(self, outcome, choices);
            let usage = pending.usage();
            // If the caller has left, it is dropped here.
            let _ = deferral.send(pending.into());
            return usage;
        }
        let (committed, commit) = oneshot::channel();
        let mut bill = self.book(outcome, choices, move || committed.send(()).unwrap_or(()));
        drop(self);
        let commit = tokio::time::timeout(COMMIT_TIME_OUT, commit);
        bill.receipt.recorded = outcome.is_answer() && matches!(commit.await, Ok(Ok(())));
        Usage::from(&bill)
    }

    pub(crate) fn book(
        &mut self,
        outcome: Outcome,
        choices: &[ChoiceUsage],
        committed: impl FnOnce() + Send + 'static,
    ) -> Bill {
        let bill = self.bill(outcome, choices);
        self.record(outcome, choices, bill, committed);
        bill
    }

    pub(crate) fn bill(&self, outcome: Outcome, choices: &[ChoiceUsage]) -> Bill {
        let prices = &self.terms.prices;
        let (step_time, time_source, power) = {
            let stats = &self.books.catch_up().stats;
            let power = stats.energy.power(State::Busy, &stats.prices);
            (
                stats.estimates.step_time,
                stats.deployment.time_source,
                power,
            )
        };
        let biller = Biller {
            shape: &self.shape,
            prices,
            limits: self.terms.batch_limits,
            step_time: &step_time,
        };
        let bill_of = |choice: &ChoiceUsage| {
            let ChoiceUsage { priced, pace, .. } = choice;
            let mut tokens = choice.tokens;
            tokens.cached = priced.usage.cached_tokens;
            // The backend never reported its work, so no token is known to have been computed.
            if priced.usage.computed_tokens == 0 {
                tokens.output = 0;
            }
            let (latency, class) = ((pace, self.targets), &self.labels.class);
            match choice.is_sibling {
                true => biller.bill_sibling(tokens, priced, latency, class),
                false => biller.bill(tokens, priced, latency, class),
            }
        };
        let others = choices[1..].iter().map(bill_of);
        let mut bill = others.fold(bill_of(&choices[0]), Bill::and);
        bill.receipt.time_source = time_source;
        if bill.receipt.device_seconds == 0.0 {
            bill.receipt.energy_source = power.source;
        }
        bill.receipt.targets_met &= outcome.is_answer();
        let (class, pools) = (&self.labels.class, self.operation.pools());
        if pools {
            bill = bill.pooled();
            bill.charge(bill.answered_tokens(), prices, class);
        }
        // Or a caller could use the device for nothing, by leaving before each answer.
        if outcome.is_callers_doing() {
            let [prompt, cached, output] = std::array::from_fn(|kind| {
                choices.iter().map(|one| one.computed_tokens()[kind]).sum()
            });
            let tokens = [prompt, cached, if pools { 0.0 } else { output }];
            bill.charge(tokens, prices, class);
        }
        bill
    }

    pub(crate) fn record(
        &mut self,
        outcome: Outcome,
        choices: &[ChoiceUsage],
        bill: Bill,
        committed: impl FnOnce() + Send + 'static,
    ) {
        let accounting = &*self.accounting;
        let paid = choices.iter().map(|one| one.priced.prices);
        let prices = (paid.fold(MeanPrices::default(), MeanPrices::and)).over(self.terms.prices);
        let (tokens, ChoiceUsage { pace, priced, .. }) = (bill.tokens, &choices[0]);
        let model = self.books.catch_up().stats.deployment.model.clone();
        tracing::info!(
            id = %self.id.simple(),
            caller_id = self.caller_id,
            model,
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
        if self.is_admitted {
            let usd = bill.receipt.charge.unwrap_or(bill.cost);
            accounting
                .quotas
                .end(&self.labels.tenant, self.id, usd, now);
        }
        let (ended_ms, age) = (now.as_millisecond(), accounting.now() - self.pace.arrived());
        let entry = Entry {
            id: self.id,
            arrived_ms: ended_ms - age.as_millis() as i64,
            ended_ms,
            labels: std::mem::take(&mut self.labels),
            outcome: outcome.name().into(),
            cause: outcome.cause(self.refusal, pace.ttft().unwrap_or(age) > self.targets.ttft),
            prices,
            bill,
        };
        if let Some((traces, mut span)) = accounting.traces.as_ref().zip(self.span.take()) {
            span.finish_reasons = choices.iter().flat_map(|one| one.finish_reason).collect();
            let (arrived, now) = (self.pace.arrived(), accounting.now());
            let first_token = pace.ttft().map(|ttft| arrived + ttft);
            let moments = [Some(arrived), priced.usage.admitted, first_token];
            let ages = moments.map(|at| Some(now.saturating_sub(at?)));
            traces.write(span, &model, (&entry, outcome), ages);
        }
        self.books.add_request(entry, outcome, pace, committed);
    }
}

impl Drop for RequestTracker {
    fn drop(&mut self) {
        self.outcome
            .map(|outcome| self.book(outcome, &[self.unserved()], || ()));
    }
}
