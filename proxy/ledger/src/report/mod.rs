//! Who spent what in a period. A report's lines sum to what the hardware cost.

mod cell;
mod coverage;
mod data;
mod dimension;
mod focus;
mod gather;
mod item;
mod lines;
mod page;

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use brim_meter::{PriceSource, Prices, Rates, Totals, ratio};
use rayon::prelude::*;

use crate::period::Period;
use crate::reader::Ledgers;
use crate::schema::MS_A_MINUTE;
use crate::sums::Sums;
pub use dimension::Dimension;
pub use focus::{Billing, FocusBasis};
pub use page::{costs_table, verdict, waterfall_tables};

/// Less time than this is what rounding leaves.
const NEGLIGIBLE_SECONDS: f64 = 1e-6;

#[derive(Clone, Debug)]
pub struct Question {
    pub by: Vec<Dimension>,
    pub period: Period,
    /// Whether what no request used is shared among the requests, by their cost.
    pub spread: bool,
    pub invoice_usd: Option<f64>,
    /// Whether an invoice may be spread over a period that the ledgers hardly cover.
    pub allows_partial: bool,
    /// To use in place of those that were in force.
    pub prices: Option<Prices>,
    pub rates: Option<Rates>,
    /// If it is for a FOCUS export.
    pub focus: Option<FocusBasis>,
    pub now_ms: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Kind {
    Requests,
    /// Busy time less the requests that ended: a request is booked whole, when it ends.
    InFlight,
    Stalled,
    Idle,
    /// Used by requests that reached an upstream without going through brim. No tenant pays for it.
    Bypassed,
    EnergyCorrection,
    Unobserved,
    InvoiceDifference,
}

impl Kind {
    fn name(self) -> &'static str {
        [
            "requests",
            "in_flight",
            "stalled",
            "idle",
            "bypassed",
            "energy_correction",
            "unobserved",
            "invoice_difference",
        ][self as usize]
    }
}

struct Line {
    kind: Kind,
    minutes: Range<i64>,
    /// One for each dimension. Empty where it has none.
    values: Box<[Arc<str>]>,
    sums: Sums,
    /// The requests that are not flex. Only those count in `sums.targets_met`.
    with_targets: f64,
    /// Its share of what was spread.
    overhead: f64,
}

impl Line {
    fn usd(&self) -> f64 {
        self.sums.cost + self.overhead
    }
}

pub struct Report {
    question: Question,
    lines: Vec<Line>,
    /// Unobserved time and the invoice's difference count as idle.
    totals: Totals,
    /// Of the requests alone.
    requests: Sums,
    price_source: PriceSource,
    energy_source: &'static str,
    minutes: Range<i64>,
    /// The share of the period in which a server was recording.
    coverage: f64,
    /// The total, before any invoice.
    recorded_usd: f64,
}

impl Report {
    pub fn new(ledgers: &Ledgers, mut question: Question) -> Result<Self> {
        let mut seen = HashSet::new();
        (question.by).extend_from_slice(question.focus.map_or(&[], FocusBasis::dimensions));
        (question.by).retain(|dimension| seen.insert(dimension.name()));
        let gather::Gathered {
            lines,
            mut totals,
            has_example_price,
            covered_ms,
            ..
        } = gather::gather(ledgers, &question)?;
        let mut lines = lines.into_vec();
        let covered = covered_ms.context("the ledgers have no record in that period")?;
        let minutes = question
            .period
            .from
            .unwrap_or(covered.start.div_euclid(MS_A_MINUTE))
            ..question
                .period
                .to
                .unwrap_or(covered.end.div_euclid(MS_A_MINUTE) + 1);
        let ms = |minute: Option<i64>, or| minute.map_or(or, |minute| minute * MS_A_MINUTE);
        let (from, to) = (question.period.from, question.period.to);
        let coverage = coverage::of(ledgers, ms(from, covered.start)..ms(to, covered.end));
        lines.retain(|Line { kind, sums, .. }| match kind {
            Kind::Requests => sums.requests > 0.0,
            Kind::EnergyCorrection => sums.joules != 0.0,
            _ => sums.device_seconds.abs() > NEGLIGIBLE_SECONDS,
        });
        let (energy_source, mut requests) = (totals.energy_source().name(), Sums::default());
        for line in &mut lines {
            line.minutes = line.minutes.start.max(minutes.start)..line.minutes.end.min(minutes.end);
            match line.kind {
                Kind::Requests => {
                    // A difference of totals may leave a rounding error below zero.
                    line.sums = line.sums.map(|amount| amount.max(0.0));
                    requests += line.sums;
                }
                Kind::Unobserved => {
                    totals.idle_seconds += line.sums.device_seconds;
                    totals.idle_usd += line.sums.cost;
                }
                _ => {}
            }
        }
        let recorded_usd: f64 = lines.iter().map(Line::usd).sum();
        if let Some(invoice) = question.invoice_usd {
            let mut cost = invoice - recorded_usd;
            // A smaller invoice means that every hour was cheaper than the config said.
            let factor = ratio(invoice, totals.usd()).unwrap_or(1.0).min(1.0);
            for usd in [
                &mut totals.busy_usd,
                &mut totals.stalled_usd,
                &mut totals.idle_usd,
                &mut totals.bypassed_usd,
                &mut totals.correction_usd,
            ] {
                *usd *= factor;
            }
            totals.idle_usd += invoice - totals.usd();
            if question.spread {
                // Or the tenants would get the saving on hours that they don't pay for.
                for line in lines.iter_mut().filter(|line| line.kind == Kind::Bypassed) {
                    line.overhead = line.sums.cost * (factor - 1.0);
                    cost -= line.overhead;
                }
            }
            lines.push(Line {
                kind: Kind::InvoiceDifference,
                minutes: minutes.clone(),
                values: vec![Arc::default(); question.by.len() + usize::from(question.spread)]
                    .into(),
                sums: Sums {
                    cost,
                    ..Sums::default()
                },
                with_targets: 0.0,
                overhead: 0.0,
            });
        }
        if question.spread {
            spread(&mut lines);
        }
        lines.par_sort_unstable_by(|a, b| {
            (a.minutes.start, a.kind, &a.values).cmp(&(b.minutes.start, b.kind, &b.values))
        });
        // Spreading kept models apart, and a period's ragged ends were read apart.
        lines.dedup_by(|line, kept| {
            let is_same = (line.kind, &line.values) == (kept.kind, &kept.values);
            if is_same {
                kept.sums += line.sums;
                kept.with_targets += line.with_targets;
                kept.overhead += line.overhead;
            }
            is_same
        });
        let price_source = if has_example_price {
            PriceSource::Example
        } else {
            PriceSource::Configured
        };
        let report = Self {
            question,
            lines,
            totals,
            requests,
            price_source,
            energy_source,
            minutes,
            coverage,
            recorded_usd,
        };
        report.check_coverage()?;
        Ok(report)
    }

    fn requests_with_targets(&self) -> f64 {
        self.lines.iter().map(|line| line.with_targets).sum()
    }

    /// For a million prompt and output tokens, with cached ones free and every class alike.
    fn break_even_rates(&self) -> Option<[f64; 2]> {
        let (
            Self {
                totals, requests, ..
            },
            million,
        ) = (self, 1e6 * self.totals.own_usd());
        let for_prompts = ratio(
            totals.prompt_seconds,
            totals.prompt_seconds + totals.output_seconds,
        )?;
        Some([
            ratio(
                million * for_prompts,
                requests.prompt_tokens - requests.cached_tokens,
            )?,
            ratio(million * (1.0 - for_prompts), requests.completion_tokens)?,
        ])
    }

    pub fn has_charges(&self) -> bool {
        self.requests.charge > 0.0
    }
}

/// A model's overheads go to its own requests over the whole period, so that a tenant's total is the
/// same however the report is grouped. Those of a model with no requests go to all. Bypassed time stays
/// on its own lines.
fn spread(lines: &mut Vec<Line>) {
    let model = |line: &Line| line.values.last().cloned().unwrap_or_default();
    let mut models: HashMap<Arc<str>, [f64; 2]> = HashMap::new();
    for line in lines.iter().filter(|line| line.kind != Kind::Bypassed) {
        models.entry(model(line)).or_default()[usize::from(line.kind != Kind::Requests)] +=
            line.sums.cost;
    }
    let used: f64 = models.values().map(|[used, _]| used).sum();
    let unclaimed = models
        .values()
        .filter(|[used, _]| *used == 0.0)
        .map(|[_, overhead]| overhead)
        .sum();
    lines.retain_mut(|line| {
        if line.kind == Kind::Requests {
            let [own, overhead] = models[&model(line)];
            line.overhead = line.sums.cost
                * (ratio(overhead, own).unwrap_or(0.0) + ratio(unclaimed, used).unwrap_or(0.0));
        }
        line.values = line.values[..line.values.len() - 1].into();
        matches!(line.kind, Kind::Requests | Kind::Bypassed) || used == 0.0
    });
}
