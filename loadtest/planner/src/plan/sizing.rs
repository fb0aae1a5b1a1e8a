//! How many of one device the traffic needs, and what they cost and draw.

use anyhow::{Result, bail};
use brim_batcher::Settings;
use brim_loadtest::{ErrorKind, GOOD_ATTAINMENT, Workload};
use brim_meter::{Prices, Totals, Work};
use serde::Serialize;

use super::traffic::Traffic;
use crate::device::Device;
use crate::simulator::{Simulated, Simulator};

/// Goodput is sought between the device's ceiling and this share of it, to about 2%.
const LOWEST_SHARE: f64 = 1.0 / 128.0;
const BISECTIONS: usize = 8;
/// The search, and a run at each of the mean and peak rates.
pub const RUNS: usize = BISECTIONS + 2;

#[derive(Clone, Debug, Serialize)]
pub struct Sizing {
    /// Requests a second on one device, with 90% on target.
    pub goodput: f64,
    /// Lower than that where the other tenth would pile up without end.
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
}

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
    let run =
        |sample: &Workload, rate: f64| simulator.run(&sample.at_rate(rate)).inspect(|_| ran());
    let (goodput, at_goodput) = goodput(ceiling(device, traffic), traffic, |rate| {
        run(&traffic.sample, rate)
    })?;
    let in_full_batches =
        at_goodput.prompt_full_batch_seconds + at_goodput.output_full_batch_seconds;
    let sustained_rate =
        goodput.min(traffic.sample.requests().unwrap_or(0) as f64 / in_full_batches);
    let replicas = (traffic.peak_rate / sustained_rate).ceil() as usize + 1;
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
        goodput,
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
    for _ in 0..BISECTIONS {
        let rate = f64::sqrt(low * high);
        let Simulated { run, totals, .. } = run(rate)?;
        let (records, groups) = (&run.records, traffic.sample.groups());
        let met = records.iter().filter(|record| record.met(groups)).count() as f64;
        if met >= GOOD_ATTAINMENT * records.len() as f64 {
            (low, best) = (rate, Some((rate, totals)));
        } else {
            high = rate;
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
        (None, None) => bail!(
            "it misses the targets even at {} requests a second",
            brim_display::number(high)
        ),
    }
}
