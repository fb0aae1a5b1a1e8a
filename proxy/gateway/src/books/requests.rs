//! Totals over the requests that have ended, by tenant.

use brim_meter::Pace;
use prometheus::{CounterVec, Histogram, Opts, Result};

use super::maker::Maker;
use crate::service::Usage;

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

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}

const TOKENS: [&str; 3] = ["prompt", "cached", "output"];
const FLOPS: [&str; 3] = ["useful", "wasted", "saved"];

pub struct RequestMetrics {
    requests: CounterVec,
    on_target: CounterVec,
    tokens: CounterVec,
    flops: CounterVec,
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
        self.on_target.with_label_values(&[tenant]);
        for (family, values) in [
            (&self.requests, &Outcome::NAMES[..]),
            (&self.tokens, &TOKENS),
            (&self.flops, &FLOPS),
        ] {
            values
                .iter()
                .for_each(|value| drop(family.with_label_values(&[tenant, value])));
        }
    }

    pub fn outcome(&self, tenant: &str, outcome: Outcome) {
        self.requests
            .with_label_values(&[tenant, outcome.name()])
            .inc();
    }

    pub fn usage(
        &self,
        tenant: &str,
        Usage {
            tokens, receipt, ..
        }: &Usage,
        pace: &Pace,
    ) {
        let add = |family: &CounterVec, kinds: [&str; 3], amounts: [f64; 3]| {
            for (kind, amount) in kinds.into_iter().zip(amounts) {
                family.with_label_values(&[tenant, kind]).inc_by(amount);
            }
        };
        add(
            &self.flops,
            FLOPS,
            [
                receipt.useful_flops,
                receipt.wasted_flops,
                receipt.saved_flops,
            ]
            .map(|flops| flops as f64),
        );
        if tokens.output > 0 {
            add(
                &self.tokens,
                TOKENS,
                [tokens.prompt - tokens.cached, tokens.cached, tokens.output]
                    .map(|count| count as f64),
            );
            self.on_target
                .with_label_values(&[tenant])
                .inc_by(receipt.targets_met.into());
            for (histogram, time) in [
                (&self.ttft, pace.ttft()),
                (&self.tpot, pace.tpot(tokens.output)),
            ] {
                time.inspect(|time| histogram.observe(time.as_secs_f64()));
            }
        }
    }
}
