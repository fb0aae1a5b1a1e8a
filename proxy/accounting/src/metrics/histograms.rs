//! The histograms. Unlike the other series, they last for the server's whole life.

use brim_ledger::Entry;
use brim_meter::Pace;
use metrics::{Histogram, Label, Recorder};
use metrics_exporter_prometheus::{BuildError, PrometheusBuilder, PrometheusRecorder};

use super::page::{METADATA, key, labels};
use crate::reports::StepStats;
use crate::settings::Deployment;

pub struct Histograms {
    /// Each has a recorder of its own, for its own buckets. A recorder keeps every sample until
    /// its next render or upkeep.
    recorders: Vec<PrometheusRecorder>,
    /// For TTFT and TPOT, with a series for each tenant and class that has had an answer.
    by_tenant: [(&'static str, PrometheusRecorder); 2],
    labels: Vec<Label>,
    ttft: Histogram,
    tpot: Histogram,
    tokens: Histogram,
    sequences: Histogram,
    budget_seconds: Histogram,
    budget_tokens: Histogram,
    error: Histogram,
}

impl Histograms {
    pub fn new(deployment: &Deployment) -> Result<Self, BuildError> {
        let mut recorders = Vec::new();
        let mut add = |name: &str, help: &'static str, bounds: Vec<f64>| {
            let name = format!("brim_{name}");
            let recorder = recorder(&name, help, bounds)?;
            let histogram =
                recorder.register_histogram(&key(&name, &labels(deployment)), &METADATA);
            recorders.push(recorder);
            Ok::<_, BuildError>(histogram)
        };
        let doubling = |first: f64, count| (0..count).map(|n| first * f64::from(1 << n)).collect();
        let (ttft_bounds, tpot_bounds) = (|| doubling(0.005, 16), || doubling(0.001, 13));
        let errors = [
            0.01, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1.0,
        ];
        let ttft = "From arrival to the first token.";
        let tpot = "A request's mean time between tokens.";
        let seconds = "The time that deadlines left a step.";
        let tokens = "The tokens that a step was allowed.";
        let error = "How far a step's predicted time was from the real one.";
        let named = |name, help, bounds| Ok::<_, BuildError>((name, recorder(name, help, bounds)?));
        Ok(Self {
            by_tenant: [
                named("brim_tenant_ttft_seconds", ttft, ttft_bounds())?,
                named("brim_tenant_tpot_seconds", tpot, tpot_bounds())?,
            ],
            labels: key("", &labels(deployment)).labels().cloned().collect(),
            ttft: add("ttft_seconds", ttft, ttft_bounds())?,
            tpot: add("tpot_seconds", tpot, tpot_bounds())?,
            tokens: add("step_tokens", "Tokens in a step.", doubling(1.0, 14))?,
            sequences: add("step_sequences", "Sequences in a step.", doubling(1.0, 11))?,
            budget_seconds: add("step_budget_seconds", seconds, doubling(0.001, 13))?,
            budget_tokens: add("step_budget_tokens", tokens, doubling(1.0, 14))?,
            error: add("step_time_error_ratio", error, errors.into())?,
            recorders,
        })
    }

    pub fn run_upkeep(&self) {
        self.all().for_each(|one| one.handle().run_upkeep());
    }

    pub fn render(&self) -> String {
        self.all().map(|one| one.handle().render()).collect()
    }

    fn all(&self) -> impl Iterator<Item = &PrometheusRecorder> {
        (self.recorders.iter()).chain(self.by_tenant.iter().map(|(_, recorder)| recorder))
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
        let whose = [
            ("class", &*entry.labels.class),
            ("tenant", &*entry.labels.tenant),
        ];
        let times = [(&self.ttft, pace.ttft()), (&self.tpot, pace.tpot(output))];
        for ((histogram, time), (name, recorder)) in times.into_iter().zip(&self.by_tenant) {
            if let Some(time) = time.filter(|_| entry.bill.is_answered()) {
                histogram.record(time);
                let key = key(name, &whose).with_extra_labels(self.labels.clone());
                recorder.register_histogram(&key, &METADATA).record(time);
            }
        }
    }
}

fn recorder(
    name: &str,
    help: &'static str,
    bounds: Vec<f64>,
) -> Result<PrometheusRecorder, BuildError> {
    let recorder = PrometheusBuilder::new()
        .set_buckets(&bounds)?
        .build_recorder();
    recorder.describe_histogram(name.to_owned().into(), None, help.into());
    Ok(recorder)
}
