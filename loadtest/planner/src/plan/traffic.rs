//! Recorded traffic, reduced to what sizes a fleet: its mean, its peak hour, and a sample of that hour.

use anyhow::{Context, Result, ensure};
use brim_ledger::Arrival;
use brim_loadtest::{Arrivals, Extent, Group, Length, Source, Trace, Workload};
use brim_meter::Targets;

const HOUR: f64 = 3600.0;
/// A peak hour is replayed as this many evenly spaced stretches, which keep its bursts and its drift.
const STRETCHES: usize = 10;
const STRETCH_REQUESTS: usize = 500;
/// Fewer say nothing about a rate.
const FEWEST_REQUESTS: usize = 20;

#[derive(Clone, Debug)]
pub struct Traffic {
    pub(super) name: String,
    pub(super) requests: usize,
    pub(super) seconds: f64,
    /// The rates are this many times those recorded.
    pub(super) growth: f64,
    pub(super) mean_rate: f64,
    pub(super) peak_rate: f64,
    /// A request's mean prompt and output.
    pub(super) tokens: [f64; 2],
    pub(super) sample: Workload,
    /// Enough to tell how busy a device is.
    pub(super) short_sample: Workload,
}

impl Traffic {
    /// A trace at `growth` times its own rate.
    pub fn replay(trace: Trace, targets: Targets, growth: f64) -> Result<Self> {
        let group = Group {
            name: "all".into(),
            share: 1.0,
            prompt_tokens: Length::fixed(1),
            output_tokens: Length::fixed(1),
            prefix_tokens: 0,
            prefixes: 1,
            targets,
            sends_targets: false,
            service_tier: None,
            api_key: None,
        };
        Self::of(Workload {
            extent: Extent::Requests(trace.len()),
            source: Source::Trace(trace.into(), group),
            arrivals: Arrivals::Replay { speed: growth },
            clients: None,
            seed: 0,
        })
    }

    /// `workload` replays a whole trace, at the speed to plan for.
    pub fn of(workload: Workload) -> Result<Self> {
        let Source::Trace(trace, group) = &workload.source else {
            anyhow::bail!("a plan needs a trace or a ledger");
        };
        ensure!(
            trace.len() >= FEWEST_REQUESTS,
            "{} has {} requests; a plan needs {FEWEST_REQUESTS}",
            trace.name,
            trace.len()
        );
        let mean_rate = workload.rate().with_context(|| {
            format!(
                "{} has no timestamps that differ, so it has no rate",
                trace.name
            )
        })?;
        let (totals, span) = (workload.totals()?, trace.span());
        ensure!(
            totals.prompt_tokens > 0,
            "a plan needs counts of tokens, and {} has real prompts",
            trace.name
        );
        let peak = trace.busiest(HOUR);
        // An hour with only a few requests in it is no sample.
        let peak = if peak.len() < FEWEST_REQUESTS || peak.span() == 0.0 {
            (**trace).clone()
        } else {
            peak
        };
        let replay = |trace: Trace| Workload {
            source: Source::Trace(trace.into(), group.clone()),
            ..workload.clone()
        };
        Ok(Self {
            name: trace.name.clone(),
            requests: trace.len(),
            seconds: span,
            mean_rate,
            peak_rate: replay(peak.clone()).rate().unwrap_or(0.0).max(mean_rate),
            growth: mean_rate * span / (trace.len() - 1) as f64,
            tokens: [totals.prompt_tokens, totals.output_tokens]
                .map(|tokens| tokens as f64 / totals.requests as f64),
            short_sample: replay(peak.clone().sample(STRETCHES, STRETCH_REQUESTS / 10)),
            sample: replay(peak.sample(STRETCHES, STRETCH_REQUESTS)),
        })
    }

    /// A request that got no answer is taken to have wanted one of the mean length.
    pub fn trace_of(arrivals: &[Arrival]) -> Result<Trace> {
        let answers = || {
            arrivals
                .iter()
                .map(|arrival| arrival.output_tokens as usize)
                .filter(|&tokens| tokens > 0)
        };
        let usual = answers()
            .sum::<usize>()
            .checked_div(answers().count())
            .context(
                "the ledger has no answered request in that period, of a model that generates text",
            )?;
        let first = arrivals[0].at_ms;
        let request = |a: &Arrival| {
            let output = if a.output_tokens > 0 {
                a.output_tokens as usize
            } else {
                usual
            };
            (
                (a.at_ms - first) as f64 / 1e3,
                brim_meter::Tokens {
                    prompt: a.prompt_tokens as usize,
                    cached: a.cached_tokens as usize,
                    output,
                },
            )
        };
        Ok(Trace::of_counts(
            "the ledger",
            arrivals.iter().map(request).collect(),
        ))
    }
}
