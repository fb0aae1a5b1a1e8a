//! How many of one device the traffic needs, and what they cost and draw.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use brim_batcher::Settings;
use brim_loadtest::{ErrorKind, GOOD_ATTAINMENT, Record, Workload, sorted_ms};
use brim_meter::{Prices, Totals, Work, percentile};
use serde::Serialize;

use crate::device::Device;
use crate::simulator::{Simulated, Simulator};
use crate::traffic::Traffic;

/// Goodput is sought between the device's ceiling and this share of it, to about 2%.
const LOWEST_SHARE: f64 = 1.0 / 128.0;
const BISECTIONS: usize = 8;
/// Attainment below this is a clear miss.
const FAR_OFF: f64 = 0.75;
/// The search, saturation, the slow end of the range, and a run at each of the mean and peak rates.
pub const RUNS: usize = BISECTIONS + 4;

#[derive(Clone, Debug, Serialize)]
pub struct Sizing {
    /// Requests a second that one device can keep up, with 90% on target. The JSON has it by both names.
    pub goodput: f64,
    pub sustained_rate: f64,
    pub output_tokens_per_second: f64,
    /// For the peak hour, the spare included.
    pub replicas: usize,
    pub usd_per_hour: f64,
    /// For that fleet under this traffic, idle time included.
    pub usd_per_million_tokens: PerKind,
    pub usd_per_million_tokens_if_full: PerKind,
    pub mean_kw: f64,
    pub peak_kw: f64,
    pub nameplate_kw: Option<f64>,
    /// Owning is cheaper if a device is needed for more than this share of all hours.
    pub own_above_utilisation: Option<f64>,
    pub range: Range,
    /// Whether a device at the slow end of its range would miss the targets even at the low end's rate.
    pub targets_are_near_its_limit: bool,
}

/// The least and the most of each figure, for a device as much slower or faster as its basis allows.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Range {
    pub sustained_rate: [f64; 2],
    pub output_tokens_per_second: [f64; 2],
    pub replicas: [usize; 2],
    pub usd_per_hour: [f64; 2],
}

/// How near a device came, at the lowest rate that was tried.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Miss {
    pub rate: f64,
    pub attainment: f64,
    /// The 90th percentiles of the requests that got that far.
    pub ttft_ms: Option<f64>,
    pub tpot_ms: Option<f64>,
}

impl std::fmt::Display for Miss {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let rate = brim_display::number(self.rate);
        write!(f, "it misses the targets even at {rate} requests a second")
    }
}

impl std::error::Error for Miss {}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct PerKind {
    pub prompt: f64,
    pub output: f64,
}

/// `ran` is called after each simulation.
pub fn size(
    device: &Device,
    owned: Option<Prices>,
    settings: Settings,
    traffic: &Traffic,
    ran: &dyn Fn(),
) -> Result<Sizing> {
    let simulator = Simulator::new(device.clone(), settings);
    let traffic = &traffic.for_batch(settings.limits(&device.handshake).sequences);
    let run =
        |sample: &Workload, rate: f64| simulator.run(&sample.at_rate(rate)).inspect(|_| ran());
    let (goodput, at_goodput) = goodput(ceiling(device, traffic), traffic, |rate| {
        run(&traffic.sample, rate)
    })?;
    // A short sample can be on target at any rate, since it is over before a queue builds up.
    let sustained_rate = goodput.min(simulator.saturated_rate(&traffic.sample)?);
    ran();
    let with_spare = |rate: f64| (traffic.peak_rate / rate).ceil() as usize + 1;
    let replicas = with_spare(sustained_rate);
    let [low, high] = [-1.0, 1.0].map(|sign| sustained_rate * (1.0 + sign * device.uncertainty()));
    let slowest = Simulator::new(device.at_its_slowest(), settings);
    let when_slow = slowest.run(&traffic.sample.at_rate(low))?.run;
    ran();
    let watts = |rate: f64| {
        run(&traffic.short_sample, rate / replicas as f64)
            .map(|Simulated { totals, .. }| totals.per_second(totals.joules()))
    };
    let mean_watts = watts(traffic.mean_rate)?;
    let peak_watts = watts(traffic.peak_rate)?.max(mean_watts);

    let an_hour = |prices: &Prices, watts: f64| prices.usd(3600.0, 3600.0 * watts);
    let for_prompts = at_goodput.prompt_seconds / at_goodput.busy_seconds;
    let per_million = |usd_per_hour: f64, rate: f64| {
        let usd = 1e6 * usd_per_hour / 3600.0 / rate;
        PerKind {
            prompt: usd * for_prompts / traffic.tokens[0],
            output: usd * (1.0 - for_prompts) / traffic.tokens[1],
        }
    };
    let usd_per_hour = replicas as f64 * an_hour(&device.prices, mean_watts);
    // What is owned is paid for in every hour, and what is rented only in those that it is needed.
    let own_above = |owned: Prices| {
        owned.usd_per_hour
            / (device.prices.usd_per_hour - (an_hour(&owned, mean_watts) - owned.usd_per_hour))
    };
    Ok(Sizing {
        goodput: sustained_rate,
        sustained_rate,
        output_tokens_per_second: sustained_rate * traffic.tokens[1],
        replicas,
        usd_per_hour,
        usd_per_million_tokens: per_million(usd_per_hour, traffic.mean_rate),
        usd_per_million_tokens_if_full: per_million(
            an_hour(&device.prices, device.prices.busy_watts),
            sustained_rate,
        ),
        mean_kw: replicas as f64 * mean_watts / 1e3,
        peak_kw: replicas as f64 * peak_watts / 1e3,
        nameplate_kw: device
            .nameplate_watts
            .map(|watts| replicas as f64 * watts / 1e3),
        own_above_utilisation: owned
            .map(own_above)
            .map(|share| if share < 0.0 { f64::MAX } else { share }),
        range: Range {
            sustained_rate: [low, high],
            output_tokens_per_second: [low, high].map(|rate| rate * traffic.tokens[1]),
            replicas: [high, low].map(with_spare),
            usd_per_hour: [high, low]
                .map(|rate| usd_per_hour * with_spare(rate) as f64 / replicas as f64),
        },
        targets_are_near_its_limit: when_slow.attainment(traffic.sample.groups()) < FAR_OFF,
    })
}

/// Requests a second if every step were huge, and prompts were free as far as the cache could make them.
fn ceiling(device: &Device, traffic: &Traffic) -> f64 {
    const ROWS: usize = 1 << 14;
    let a_row = device.step_seconds(Work {
        rows: ROWS as u64,
        ..Work::NONE
    }) / ROWS as f64;
    1.0 / (a_row * (traffic.tokens[0] / 4.0 + traffic.tokens[1]))
}

fn goodput(
    ceiling: f64,
    traffic: &Traffic,
    run: impl Fn(f64) -> Result<Simulated>,
) -> Result<(f64, Totals)> {
    let (mut low, mut high, mut best, mut rejected) = (LOWEST_SHARE * ceiling, ceiling, None, None);
    let mut miss = None;
    for _ in 0..BISECTIONS {
        let rate = f64::sqrt(low * high);
        let Simulated { run, totals, .. } = run(rate)?;
        let records = &run.records;
        let attainment = run.attainment(traffic.sample.groups());
        if attainment >= GOOD_ATTAINMENT {
            (low, best) = (rate, Some((rate, totals)));
        } else {
            let p90 =
                |time: fn(&Record) -> Option<Duration>| percentile(&sorted_ms(records, time), 90);
            high = rate;
            miss = Some(Miss {
                rate,
                attainment,
                ttft_ms: p90(|record| record.pace.ttft()),
                tpot_ms: p90(Record::tpot),
            });
        }
        let failures = records
            .iter()
            .filter_map(|record| record.outcome.as_ref().err());
        let too_long: Vec<_> = failures
            .filter(|failure| failure.kind == ErrorKind::Rejected)
            .collect();
        if too_long.len() as f64 > (1.0 - GOOD_ATTAINMENT) * records.len() as f64 {
            rejected = Some(too_long[0].message.clone());
            break;
        }
    }
    match (best, rejected) {
        (Some(best), _) => Ok(best),
        (None, Some(why)) => bail!("over a tenth of the requests can't be served: {why}"),
        (None, None) => Err(miss.context("no rate was tried")?.into()),
    }
}
