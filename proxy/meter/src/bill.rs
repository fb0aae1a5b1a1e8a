//! Turns what a request used into its receipt.

use std::time::Duration;

use brim_step::ModelShape;
use serde::{Deserialize, Serialize};

use crate::energy::EnergySource;
use crate::latency::{Pace, Targets};
use crate::limits::BatchLimits;
use crate::prices::{PriceSource, Prices};
use crate::step_time::StepTime;
use crate::totals::ratio;
use crate::usage::PricedUsage;
use crate::work::{Tokens, Work};

/// `usage.receipt` in a response. Money is in US dollars.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Receipt {
    /// If not, the four counts of FLOPs are 0, and a response leaves them out.
    #[serde(skip)]
    pub has_flops: bool,
    pub useful_flops: u64,
    pub wasted_flops: u64,
    pub wasted_flops_by_cause: Waste,
    pub saved_flops: u64,
    pub device_seconds: f64,
    pub time_source: TimeSource,
    pub joules: f64,
    pub energy_source: EnergySource,
    pub serial_cost: f64,
    pub full_batch_cost: f64,
    /// What its cached tokens would have cost in a full batch.
    pub saved_cost: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub charge: Option<f64>,
    pub price_source: PriceSource,
    pub queue_ms: f64,
    pub ttft_ms: f64,
    /// Zero for a one-token answer.
    pub tpot_ms: f64,
    pub longest_gap_ms: f64,
    pub targets_met: bool,
    /// Whether the ledger holds it.
    pub recorded: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TimeSource {
    /// From brim's own steps.
    #[default]
    Measured,
    /// From the timing of an upstream's streams.
    Estimated,
}

impl TimeSource {
    pub fn name(self) -> &'static str {
        ["measured", "estimated"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Waste {
    pub padding: u64,
    /// After a preemption or the loss of the engine, or for another choice of one prompt.
    pub recomputed: u64,
    /// On draft tokens that the model rejected.
    pub rejected: u64,
    /// Past a stop string, or for a caller who left.
    pub undelivered: u64,
}

/// All that is booked for one request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bill {
    pub tokens: Tokens,
    /// Whether it was answered with vectors or scores, and so with no token.
    pub is_pooled: bool,
    pub cost: f64,
    pub receipt: Receipt,
    /// The prompt, cached and output tokens that its `charge` is for.
    pub charged_tokens: Option<[f64; 3]>,
    /// The times behind the receipt's three estimates, from which they can be priced again.
    pub serial_seconds: f64,
    pub full_batch_seconds: f64,
    pub saved_seconds: f64,
}

impl Bill {
    /// Sums the bills for two choices of one request. Each latency is the worse of the two.
    pub fn and(mut self, other: Self) -> Self {
        macro_rules! add {
            ($($($field:ident).+),*) => { $(self.$($field).+ += other.$($field).+;)* };
        }
        add!(
            tokens.prompt,
            tokens.cached,
            tokens.output,
            cost,
            serial_seconds,
            full_batch_seconds,
            saved_seconds
        );
        add!(
            receipt.useful_flops,
            receipt.wasted_flops,
            receipt.saved_flops,
            receipt.device_seconds,
            receipt.joules
        );
        add!(
            receipt.wasted_flops_by_cause.padding,
            receipt.wasted_flops_by_cause.recomputed
        );
        add!(
            receipt.wasted_flops_by_cause.rejected,
            receipt.wasted_flops_by_cause.undelivered
        );
        self.price_estimates();
        self.charged_tokens = (self.charged_tokens.zip(other.charged_tokens))
            .map(|(ours, theirs)| std::array::from_fn(|kind| ours[kind] + theirs[kind]));
        let (ours, theirs) = (&mut self.receipt, other.receipt);
        ours.charge = ours
            .charge
            .zip(theirs.charge)
            .map(|(ours, theirs)| ours + theirs);
        ours.queue_ms = ours.queue_ms.max(theirs.queue_ms);
        ours.ttft_ms = ours.ttft_ms.max(theirs.ttft_ms);
        ours.tpot_ms = ours.tpot_ms.max(theirs.tpot_ms);
        ours.longest_gap_ms = ours.longest_gap_ms.max(theirs.longest_gap_ms);
        ours.targets_met &= theirs.targets_met;
        if theirs.energy_source == EnergySource::Modelled {
            ours.energy_source = theirs.energy_source;
        }
        self
    }

    /// Estimates are priced as its own time was, so that they compare with its cost.
    fn price_estimates(&mut self) {
        let (cost, receipt) = (self.cost, &mut self.receipt);
        let own = receipt.device_seconds;
        let usd = |seconds| cost * ratio(seconds, own).unwrap_or(0.0);
        receipt.serial_cost = usd(self.serial_seconds);
        receipt.full_batch_cost = usd(self.full_batch_seconds);
        receipt.saved_cost = usd(self.saved_seconds);
    }

    /// Replaces its charge.
    pub fn charge(&mut self, tokens: [f64; 3], prices: &Prices, class: &str) {
        self.charged_tokens = prices.rates.map(|_| tokens);
        self.receipt.charge = prices.rates.map(|rates| rates.charge(tokens, class));
    }

    /// For a bill that counted each of its vectors as one token of output.
    pub fn pooled(mut self) -> Self {
        self.is_pooled = std::mem::take(&mut self.tokens.output) > 0;
        self
    }

    pub fn is_answered(&self) -> bool {
        self.tokens.output > 0 || self.is_pooled
    }

    /// Prompt, cached and output. A request that got nothing has none.
    pub fn answered_tokens(&self) -> [f64; 3] {
        let Tokens {
            prompt,
            cached,
            output,
        } = self.tokens;
        [prompt, cached, output].map(|count| {
            if self.is_answered() {
                count as f64
            } else {
                0.0
            }
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Biller<'a> {
    pub shape: &'a ModelShape,
    /// The prices in force when the request arrived.
    pub prices: &'a Prices,
    pub limits: BatchLimits,
    pub step_time: &'a StepTime,
}

impl Biller<'_> {
    /// Bills a second or later choice of a request. The first choice's bill pays for the prompt.
    pub fn bill_sibling(
        &self,
        tokens: Tokens,
        priced: &PricedUsage,
        timing: (&Pace, Targets),
        class: &str,
    ) -> Bill {
        let mut priced = *priced;
        if tokens.output > 0 {
            let unshared = Work::positions(tokens.cached, tokens.prompt - tokens.cached);
            priced.usage.recomputed_flops += unshared.within(self.shape.window).flops(self.shape);
        }
        let mut bill = self.bill(
            Tokens {
                cached: tokens.prompt,
                ..tokens
            },
            &priced,
            timing,
            class,
        );
        (
            bill.tokens.prompt,
            bill.tokens.cached,
            bill.receipt.saved_flops,
        ) = (0, 0, 0);
        (bill.saved_seconds, bill.receipt.saved_cost) = (0.0, 0.0);
        bill.charge(bill.answered_tokens(), self.prices, class);
        bill
    }

    /// `tokens.output` counts what was delivered; whatever else was executed was wasted.
    pub fn bill(
        &self,
        tokens: Tokens,
        priced: &PricedUsage,
        (pace, targets): (&Pace, Targets),
        class: &str,
    ) -> Bill {
        let Self {
            shape,
            prices,
            limits,
            step_time,
        } = self;
        let usage = &priced.usage;
        let if_answered = |count: usize| if tokens.output > 0 { count } else { 0 };
        let scores = Work {
            samples: if_answered(usage.scored_tokens) as u64,
            ..Work::NONE
        };
        let needed = Work::of_request(tokens).within(shape.window) + scores;
        let saved = Work::positions(0, if_answered(tokens.cached)).within(shape.window);
        let in_full_batches = |work, prompt: usize, decodes: usize| {
            step_time.full_batch_seconds(
                work,
                (prompt.div_ceil(limits.step_tokens) + decodes).max(1),
                limits,
            )
        };
        // The model knows only the usual speed. The request's own steps bound what batching gave it.
        let (own, unbatched) = (usage.device_seconds, usage.unbatched_seconds);
        let modelled = step_time.serial_seconds(tokens, limits) + step_time.beside_rows(scores);
        let serial_seconds = modelled.max(own.min(unbatched)).min(own.max(unbatched));
        let full_batch_seconds = in_full_batches(
            needed,
            tokens.prompt - tokens.cached,
            tokens.output.saturating_sub(1),
        )
        .min(serial_seconds.min(own));
        let saved_seconds = in_full_batches(saved, tokens.cached, 0);

        let wasted_flops = usage.flops - needed.flops(shape);
        let ms = |time: Option<Duration>| time.unwrap_or_default().as_micros() as f64 / 1e3;
        let receipt = Receipt {
            has_flops: shape.is_known(),
            useful_flops: needed.flops(shape),
            wasted_flops,
            wasted_flops_by_cause: Waste {
                padding: usage.padding_flops,
                recomputed: usage.recomputed_flops,
                rejected: usage.rejected_flops,
                undelivered: wasted_flops
                    - usage.padding_flops
                    - usage.recomputed_flops
                    - usage.rejected_flops,
            },
            saved_flops: saved.flops(shape),
            device_seconds: usage.device_seconds,
            time_source: TimeSource::Measured,
            joules: priced.joules,
            energy_source: if priced.modelled_energy {
                EnergySource::Modelled
            } else {
                EnergySource::Measured
            },
            serial_cost: 0.0,
            full_batch_cost: 0.0,
            saved_cost: 0.0,
            charge: None,
            price_source: prices.source,
            queue_ms: ms(usage.admitted.map(|at| at.saturating_sub(pace.arrived()))),
            ttft_ms: ms(pace.ttft()),
            tpot_ms: ms(pace.tpot(tokens.output)),
            longest_gap_ms: ms(Some(pace.longest_gap())),
            targets_met: pace.meets(targets, tokens.output),
            recorded: false,
        };
        let mut bill = Bill {
            tokens,
            is_pooled: false,
            cost: priced.cost,
            receipt,
            charged_tokens: None,
            serial_seconds,
            full_batch_seconds,
            saved_seconds,
        };
        bill.price_estimates();
        bill.charge(bill.answered_tokens(), prices, class);
        bill
    }
}
