//! Totals over the requests that have ended, by tenant.

use brim_ledger::{Entry, Sums};
use brim_meter::Pace;
use prometheus::{CounterVec, Histogram, Opts, Result};

use super::maker::Maker;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Stop,
    Length,
    Cancelled,
    Stalled,
    Refused,
    Expired,
    Invalid,
    Failed,
}

impl Outcome {
    const NAMES: [&str; 8] = [
        "stop",
        "length",
        "cancelled",
        "stalled",
        "refused",
        "expired",
        "invalid",
        "failed",
    ];

    pub fn is_answer(self) -> bool {
        matches!(self, Self::Stop | Self::Length)
    }

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}

const TOKENS: [&str; 3] = ["prompt", "cached", "output"];
const FLOPS: [&str; 3] = ["useful", "wasted", "saved"];
const CAUSES: [&str; 4] = ["padding", "recomputed", "rejected", "undelivered"];

pub struct RequestMetrics {
    requests: CounterVec,
    on_target: CounterVec,
    tokens: CounterVec,
    flops: CounterVec,
    waste: CounterVec,
    charge: CounterVec,
    saved: CounterVec,
    ttft: Histogram,
    tpot: Histogram,
}

impl RequestMetrics {
    pub fn new(make: &Maker) -> Result<Self> {
        let family =
            |name, help, labels: &[&str]| make.add(CounterVec::new(Opts::new(name, help), labels));
        Ok(Self {
            requests: family(
                "requests_total",
                "Requests that ended.",
                &["tenant", "outcome"],
            )?,
            on_target: family(
                "requests_on_target_total",
                "Answers that met both latency targets.",
                &["tenant"],
            )?,
            tokens: family(
                "tokens_total",
                "Tokens of answered requests. Cached tokens are not counted as prompt.",
                &["tenant", "kind"],
            )?,
            flops: family(
                "flops_total",
                "FLOPs of requests that ended.",
                &["tenant", "kind"],
            )?,
            waste: family(
                "wasted_flops_total",
                "Wasted FLOPs of requests that ended.",
                &["tenant", "cause"],
            )?,
            charge: family(
                "charge_usd_total",
                "Charges by the price list.",
                &["tenant"],
            )?,
            saved: family(
                "saved_cost_usd_total",
                "An estimate of what cached tokens would have cost.",
                &["tenant"],
            )?,
            ttft: make.histogram(
                "ttft_seconds",
                "From arrival to the first token.",
                0.005,
                16,
            )?,
            tpot: make.histogram(
                "tpot_seconds",
                "A request's mean time between tokens.",
                0.001,
                13,
            )?,
        })
    }

    /// Starts a tenant's counters at zero, so that its first request shows as a rise.
    pub fn introduce(&self, tenant: &str) {
        for family in [&self.on_target, &self.charge, &self.saved] {
            family.with_label_values(&[tenant]);
        }
        for (family, values) in [
            (&self.requests, &Outcome::NAMES[..]),
            (&self.tokens, &TOKENS),
            (&self.flops, &FLOPS),
            (&self.waste, &CAUSES),
        ] {
            values
                .iter()
                .for_each(|value| drop(family.with_label_values(&[tenant, value])));
        }
    }

    /// One with no valid key belongs to no tenant, and to no ledger.
    pub fn unauthorized(&self) {
        self.requests
            .with_label_values(&["", Outcome::Invalid.name()])
            .inc();
    }

    pub fn ended(&self, entry: &Entry, sums: &Sums, pace: &Pace) {
        let tenant = &*entry.labels.tenant;
        self.requests
            .with_label_values(&[tenant, &entry.outcome])
            .inc();
        let add = |family: &CounterVec, kinds: &[&str], amounts: &[f64]| {
            for (kind, &amount) in kinds.iter().zip(amounts) {
                family.with_label_values(&[tenant, kind]).inc_by(amount);
            }
        };
        add(
            &self.flops,
            &FLOPS,
            &[sums.useful_flops, sums.wasted_flops(), sums.saved_flops],
        );
        add(
            &self.waste,
            &CAUSES,
            &[
                sums.padding_flops,
                sums.recomputed_flops,
                sums.rejected_flops,
                sums.undelivered_flops,
            ],
        );
        add(
            &self.tokens,
            &TOKENS,
            &[
                sums.prompt_tokens - sums.cached_tokens,
                sums.cached_tokens,
                sums.completion_tokens,
            ],
        );
        for (family, amount) in [
            (&self.on_target, sums.targets_met),
            (&self.charge, sums.charge),
            (&self.saved, sums.saved_cost),
        ] {
            family.with_label_values(&[tenant]).inc_by(amount);
        }
        let output = entry.bill.tokens.output;
        for (histogram, time) in [(&self.ttft, pace.ttft()), (&self.tpot, pace.tpot(output))] {
            time.filter(|_| output > 0)
                .inspect(|time| histogram.observe(time.as_secs_f64()));
        }
    }
}
