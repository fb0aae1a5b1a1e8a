//! A run's figures. Quantities that a receipt has keep the receipt's names.

use std::collections::BTreeMap;
use std::time::Duration;

use brim_meter::percentile;
use brim_meter::{Tokens, Work};
use brim_step::ModelShape;
use serde::Serialize;

use crate::client::{ErrorKind, Receipt, Usage};
use crate::run::{Record, Run};
use crate::workload::Workload;

/// The upper ends of the bands of prompt length, but for the last.
const PROMPT_BANDS: [usize; 5] = [128, 512, 2048, 8192, 32_768];

/// What a server's answers don't tell.
#[derive(Clone, Copy, Debug, Default)]
pub struct Valuation {
    pub usd_per_hour: Option<f64>,
    pub peak_flops_per_second: Option<f64>,
    /// For the FLOPs of a server that gives no receipts.
    pub shape: Option<ModelShape>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Summary {
    /// Requests a second that were offered; absent in a closed loop.
    pub rate: Option<f64>,
    pub requests: usize,
    pub failed: usize,
    pub unfinished: usize,
    /// Whether Ctrl-C ended the run.
    pub interrupted: bool,
    pub errors: BTreeMap<ErrorKind, Errors>,
    pub seconds: f64,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    pub requests_per_second: f64,
    pub output_tokens_per_second: f64,
    pub ttft_ms: Option<Spread>,
    pub tpot_ms: Option<Spread>,
    pub longest_gap_ms: Option<Spread>,
    pub latency_ms: Option<Spread>,
    /// Of the requests that have targets, the share that met both. A failure is a miss.
    pub attainment: Option<f64>,
    pub attainment_by_prompt_tokens: Vec<Attainment>,
    pub attainment_by_group: Vec<Attainment>,
    /// Absent for a server that gives no receipts.
    #[serde(flatten)]
    pub bill: Option<Bill>,
    pub usd_per_hour: Option<f64>,
    pub price_source: Option<String>,
    /// The device's price for the whole run, idle time and prompts included, over the output tokens.
    pub usd_per_million_output_tokens: Option<f64>,
    pub mfu: Option<f64>,
    pub generator_lag_ms: Lag,
}

#[derive(Clone, Debug, Serialize)]
pub struct Errors {
    pub count: usize,
    pub first: String,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Spread {
    pub mean: f64,
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub max: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Attainment {
    pub name: String,
    pub requests: usize,
    pub attainment: f64,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Lag {
    pub mean: f64,
    pub max: f64,
}

/// The sum of the receipts.
#[derive(Clone, Debug, Serialize)]
pub struct Bill {
    pub useful_flops: Option<f64>,
    pub device_seconds: f64,
    pub joules: f64,
    pub energy_source: String,
    pub cost: f64,
    pub serial_cost: f64,
    pub full_batch_cost: f64,
}

pub fn ms(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e3
}

impl Summary {
    pub fn new(run: &Run, workload: &Workload, valuation: &Valuation) -> Self {
        let (records, seconds, groups) =
            (&run.records, run.elapsed.as_secs_f64(), workload.groups());
        let usages: Vec<_> = records.iter().flat_map(|record| &record.outcome).collect();
        let mut errors = BTreeMap::new();
        for failure in records
            .iter()
            .filter_map(|record| record.outcome.as_ref().err())
        {
            errors
                .entry(failure.kind)
                .or_insert_with(|| Errors {
                    count: 0,
                    first: failure.message.clone(),
                })
                .count += 1;
        }
        let sum = |count: fn(&Usage) -> usize| {
            usages
                .iter()
                .map(|usage| count(usage))
                .fold(0, usize::saturating_add)
        };
        let completion_tokens = sum(|usage| usage.completion_tokens);
        let spread = |time: fn(&Record) -> Option<Duration>| Spread::new(&sorted_ms(records, time));
        let attainment = |name: String, member: &dyn Fn(&Record) -> bool| {
            let met: Vec<_> = records
                .iter()
                .filter(|r| groups[r.group].has_targets() && member(r))
                .map(|r| r.met(groups))
                .collect();
            let attainment = met.iter().filter(|&&met| met).count() as f64 / met.len() as f64;
            (!met.is_empty()).then_some(Attainment {
                name,
                requests: met.len(),
                attainment,
            })
        };
        let band = |record: &Record| {
            record
                .prompt_tokens
                .map(|tokens| PROMPT_BANDS.partition_point(|&end| end < tokens))
        };

        let bill = Bill::new(&usages);
        let receipt = usages.first().and_then(|usage| usage.receipt.as_ref());
        let (usd_per_second, price_source) =
            match (valuation.usd_per_hour, bill.as_ref().zip(receipt)) {
                (Some(usd_per_hour), _) => Some((usd_per_hour / 3600.0, "given".into())),
                (None, billed) => billed.map(|(bill, receipt)| {
                    (
                        bill.cost / bill.device_seconds,
                        receipt.price_source.clone(),
                    )
                }),
            }
            .unzip();
        let counted = || {
            valuation
                .shape
                .map(|shape| usages.iter().map(|usage| flops(usage, &shape)).sum())
        };
        let useful_flops = bill
            .as_ref()
            .and_then(|bill| bill.useful_flops)
            .or_else(counted);
        Self {
            rate: workload.rate(),
            requests: records.len(),
            failed: records.len() - usages.len(),
            unfinished: run.unfinished,
            interrupted: run.interrupted,
            errors,
            seconds,
            prompt_tokens: sum(|usage| usage.prompt_tokens),
            cached_tokens: sum(Usage::cached_tokens),
            completion_tokens,
            requests_per_second: usages.len() as f64 / seconds,
            output_tokens_per_second: completion_tokens as f64 / seconds,
            ttft_ms: spread(|record| record.pace.ttft()),
            tpot_ms: spread(Record::tpot),
            longest_gap_ms: spread(|record| Some(record.pace.longest_gap())),
            latency_ms: spread(|record| Some(record.latency())),
            attainment: attainment(String::new(), &|_| true).map(|all| all.attainment),
            attainment_by_prompt_tokens: (0..=PROMPT_BANDS.len())
                .map(Some)
                .chain([None])
                .filter_map(|index| attainment(band_name(index), &|r| band(r) == index))
                .collect(),
            attainment_by_group: (groups.iter().enumerate())
                .filter_map(|(index, group)| attainment(group.name.clone(), &|r| r.group == index))
                .collect(),
            bill,
            usd_per_hour: usd_per_second.map(|usd| usd * 3600.0),
            price_source,
            usd_per_million_output_tokens: (usd_per_second.filter(|_| completion_tokens > 0))
                .map(|price| price * seconds / completion_tokens as f64 * 1e6),
            mfu: useful_flops
                .zip(valuation.peak_flops_per_second)
                .map(|(flops, peak)| flops / seconds / peak),
            generator_lag_ms: Lag {
                mean: ms(run.lag.0),
                max: ms(run.lag.1),
            },
        }
    }

    /// Whether the generator was late by enough to show in the latencies.
    pub fn generator_fell_behind(&self) -> bool {
        self.generator_lag_ms.mean > 10.0 || self.generator_lag_ms.max > 500.0
    }
}

/// A real prompt that failed was never counted, so it has no band.
fn band_name(index: Option<usize>) -> String {
    let Some(index) = index else {
        return "uncounted".into();
    };
    let start = index.checked_sub(1).map_or(0, |below| PROMPT_BANDS[below]);
    PROMPT_BANDS
        .get(index)
        .map_or(format!("over {start}"), |end| {
            format!("{} to {end}", start + 1)
        })
}

fn flops(usage: &Usage, shape: &ModelShape) -> f64 {
    // A count past the context is the server's mistake, and would overflow.
    let [prompt, output] =
        [usage.prompt_tokens, usage.completion_tokens].map(|count| count.min(shape.context));
    Work::of_request(Tokens {
        prompt,
        cached: usage.cached_tokens().min(prompt),
        output,
    })
    .within(shape.window)
    .flops(shape) as f64
}

/// One time for each answered request, in order.
pub fn sorted_ms(records: &[Record], time: fn(&Record) -> Option<Duration>) -> Vec<f64> {
    let mut times: Vec<_> = records
        .iter()
        .filter(|record| record.outcome.is_ok())
        .filter_map(time)
        .map(ms)
        .collect();
    times.sort_by(f64::total_cmp);
    times
}

impl Spread {
    fn new(sorted: &[f64]) -> Option<Self> {
        Some(Self {
            mean: sorted.iter().sum::<f64>() / sorted.len() as f64,
            p50: percentile(sorted, 50)?,
            p90: percentile(sorted, 90)?,
            p99: percentile(sorted, 99)?,
            max: percentile(sorted, 100)?,
        })
    }
}

impl Bill {
    fn new(usages: &[&Usage]) -> Option<Self> {
        let receipts: Vec<_> = usages
            .iter()
            .map(|usage| usage.receipt.as_ref())
            .collect::<Option<_>>()?;
        let sum = |field: fn(&Receipt) -> f64| receipts.iter().map(|receipt| field(receipt)).sum();
        // If any was modelled, the sum is.
        let modelled = receipts
            .iter()
            .find(|receipt| receipt.energy_source != "measured");
        Some(Self {
            useful_flops: receipts
                .iter()
                .map(|receipt| Some(receipt.useful_flops? as f64))
                .sum(),
            device_seconds: sum(|r| r.device_seconds),
            joules: sum(|r| r.joules),
            energy_source: modelled.or(receipts.first())?.energy_source.clone(),
            cost: usages.iter().map(|usage| usage.cost).sum::<Option<f64>>()?,
            serial_cost: sum(|r| r.serial_cost),
            full_batch_cost: sum(|r| r.full_batch_cost),
        })
    }
}
