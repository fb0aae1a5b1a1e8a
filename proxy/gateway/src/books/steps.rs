//! What the batcher holds, how it sized each step, and how well it foresaw it.

use brim_batcher::{Accuracy, Budget, Limit, Load};
use brim_step::Step;
use prometheus::{Counter, Gauge, Histogram, Opts, Result};

use super::maker::Maker;

pub struct StepMetrics {
    kv_blocks: usize,
    running: Gauge,
    waiting: Gauge,
    kv_usage: Gauge,
    preemptions: Counter,
    enough_tokens: Gauge,
    tokens: Histogram,
    sequences: Histogram,
    budget_seconds: Histogram,
    budget_tokens: Histogram,
    limits: [Counter; Limit::NAMES.len()],
    errors: Histogram,
    margin: Gauge,
}

impl StepMetrics {
    pub fn new(make: &Maker, kv_blocks: usize) -> Result<Self> {
        let errors = vec![
            0.01, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1.0,
        ];
        Ok(Self {
            kv_blocks,
            running: make.gauge("requests_running", "Requests that hold KV blocks.")?,
            waiting: make.gauge("requests_waiting", "Requests queued, preempted or paused.")?,
            kv_usage: make.gauge(
                "kv_cache_usage_ratio",
                "The share of KV blocks that requests hold.",
            )?,
            preemptions: make.add(Counter::new(
                "preemptions_total",
                "Times that a request gave up its KV blocks.",
            ))?,
            enough_tokens: make.gauge(
                "step_enough_tokens",
                "The step size past which tokens are no cheaper.",
            )?,
            tokens: make.histogram("step_tokens", "Tokens in a step.", 1.0, 14)?,
            sequences: make.histogram("step_sequences", "Sequences in a step.", 1.0, 11)?,
            budget_seconds: make.histogram(
                "step_budget_seconds",
                "The time that deadlines left a step.",
                0.001,
                13,
            )?,
            budget_tokens: make.histogram(
                "step_budget_tokens",
                "The tokens that a step was allowed.",
                1.0,
                14,
            )?,
            limits: make.counters(
                Opts::new("steps_total", "Steps, by why they took no more work."),
                "limit",
                Limit::NAMES,
            )?,
            errors: make.histogram_of(
                "step_time_error_ratio",
                "How far a step's predicted time was from the real one.",
                errors,
            )?,
            margin: make.gauge(
                "step_time_margin_ratio",
                "What predictions are multiplied by before a deadline.",
            )?,
        })
    }

    pub fn step(&self, step: &Step, budget: Budget, accuracy: Accuracy) {
        self.tokens.observe(step.tokens.len() as f64);
        self.sequences.observe(step.chunks.len() as f64);
        if budget.seconds.is_finite() {
            self.budget_seconds.observe(budget.seconds);
        }
        self.budget_tokens.observe(budget.tokens as f64);
        self.limits[budget.limit as usize].inc();
        self.errors.observe(accuracy.last_error);
        self.margin.set(accuracy.margin);
    }

    pub fn load(&self, load: Load) {
        self.running.set(load.running as f64);
        self.waiting.set(load.waiting as f64);
        self.kv_usage
            .set(load.held_blocks as f64 / self.kv_blocks as f64);
        self.preemptions
            .inc_by(load.preemptions as f64 - self.preemptions.get());
        self.enough_tokens.set(load.enough_tokens as f64);
    }
}
