//! The histograms. Unlike the other series, they live in one recorder for the server's whole life.

use brim_ledger::Entry;
use brim_meter::Pace;
use metrics::{Histogram, Recorder};
use metrics_exporter_prometheus::{BuildError, Matcher, PrometheusBuilder, PrometheusHandle};

use super::page::{METADATA, key};
use crate::reporter::StepStats;

pub struct Histograms {
    /// It keeps each sample until its next render or upkeep.
    pub handle: PrometheusHandle,
    ttft: Histogram,
    tpot: Histogram,
    tokens: Histogram,
    sequences: Histogram,
    budget_seconds: Histogram,
    budget_tokens: Histogram,
    error: Histogram,
}

impl Histograms {
    pub fn new(model: &str) -> Result<Self, BuildError> {
        let doubling = |first: f64, count| (0..count).map(|n| first * f64::from(1 << n)).collect();
        let errors = vec![
            0.01, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1.0,
        ];
        let all: [(_, _, Vec<f64>); 7] = [
            (
                "brim_ttft_seconds",
                "From arrival to the first token.",
                doubling(0.005, 16),
            ),
            (
                "brim_tpot_seconds",
                "A request's mean time between tokens.",
                doubling(0.001, 13),
            ),
            ("brim_step_tokens", "Tokens in a step.", doubling(1.0, 14)),
            (
                "brim_step_sequences",
                "Sequences in a step.",
                doubling(1.0, 11),
            ),
            (
                "brim_step_budget_seconds",
                "The time that deadlines left a step.",
                doubling(0.001, 13),
            ),
            (
                "brim_step_budget_tokens",
                "The tokens that a step was allowed.",
                doubling(1.0, 14),
            ),
            (
                "brim_step_time_error_ratio",
                "How far a step's predicted time was from the real one.",
                errors,
            ),
        ];
        let mut builder = PrometheusBuilder::new();
        for (name, _, bounds) in &all {
            builder = builder.set_buckets_for_metric(Matcher::Full(name.to_string()), bounds)?;
        }
        let recorder = builder.build_recorder();
        let [
            ttft,
            tpot,
            tokens,
            sequences,
            budget_seconds,
            budget_tokens,
            error,
        ] = all.map(|(name, help, _)| {
            recorder.describe_histogram(name.into(), None, help.into());
            recorder.register_histogram(&key(name, &[("model", model)]), &METADATA)
        });
        Ok(Self {
            handle: recorder.handle(),
            ttft,
            tpot,
            tokens,
            sequences,
            budget_seconds,
            budget_tokens,
            error,
        })
    }

    pub fn add_step(&self, step: &StepStats) {
        self.tokens.record(step.tokens as f64);
        self.sequences.record(step.sequences as f64);
        if step.budget_seconds.is_finite() {
            self.budget_seconds.record(step.budget_seconds);
        }
        self.budget_tokens.record(step.budget_tokens as f64);
        self.error.record(step.estimates.last_error);
    }

    pub fn add_request(&self, entry: &Entry, pace: &Pace) {
        let output = entry.bill.tokens.output;
        for (histogram, time) in [(&self.ttft, pace.ttft()), (&self.tpot, pace.tpot(output))] {
            if let Some(time) = time.filter(|_| output > 0) {
                histogram.record(time);
            }
        }
    }
}
