//! Works out the most that a request could cost, and keeps that much of its tenant's budgets for it.

use std::sync::Arc;

use brim_backend::Error;
use brim_meter::{StepTime, Tokens};
use uuid::Uuid;

use crate::account::{Account, ServiceTier};
use crate::accounting::Accounting;
use crate::settings::Terms;

/// One prompt of a request, and the most that may be generated from it.
#[derive(Clone, Copy)]
pub struct PromptSize {
    pub prompt_tokens: usize,
    pub choices: usize,
    /// For each choice.
    pub output_tokens: usize,
}

pub(crate) struct Reservation {
    pub accounting: Arc<Accounting>,
    pub terms: Terms,
    pub account: Account,
    pub id: Uuid,
    pub service_tier: ServiceTier,
    /// These two estimate a cost, where there are no rates.
    pub step_time: StepTime,
    pub busy_usd_per_second: f64,
}

impl Reservation {
    /// Replaces what was reserved before.
    pub fn cover(&self, prompts: &[PromptSize]) -> Result<(), Error> {
        let needed = prompts.iter().map(|&size| self.most_usd(size)).sum();
        let now = jiff::Timestamp::now();
        (self.accounting.quotas).reserve(&self.account, self.id, needed, now)
    }

    /// A cost is at its highest with no batch to share.
    fn most_usd(&self, size: PromptSize) -> f64 {
        let (prompt, output) = (size.prompt_tokens, size.output_tokens);
        if let Some(rates) = self.terms.prices.rates {
            let (prompt, output) = (prompt as f64, (size.choices * output) as f64);
            let charge = |cached| rates.charge([prompt, cached, output], self.service_tier.name());
            return charge(0.0).max(charge(prompt));
        }
        let seconds = |cached| {
            let tokens = Tokens {
                prompt,
                cached,
                output,
            };
            (self.step_time).serial_seconds(tokens, &self.terms.batch_limits)
        };
        let siblings = size.choices.saturating_sub(1) as f64;
        self.busy_usd_per_second * (seconds(0) + siblings * seconds(prompt.saturating_sub(1)))
    }
}
