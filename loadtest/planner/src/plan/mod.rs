//! How many of which device some traffic needs. Every figure comes from the simulator.

mod page;
mod sizing;

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::{Result, anyhow};
use brim_batcher::Settings;
use brim_meter::{PriceSource, Prices, Targets};
use serde_json::{Value, json};

use crate::device::Device;
use crate::traffic::Traffic;
use sizing::{Miss, Sizing};

pub struct Candidate {
    pub name: String,
    /// Or why the model doesn't fit it.
    pub device: Result<Device, String>,
    pub settings: Settings,
    /// Its prices if it were bought instead.
    pub owned: Option<Prices>,
    /// How many of it serve today.
    pub in_use: Option<usize>,
}

pub struct Plan {
    model: String,
    traffic: Traffic,
    options: Vec<(Candidate, Result<Sizing>)>,
}

impl Plan {
    /// `progress` is told the share that is done, from any thread.
    pub fn new(
        model: &str,
        traffic: Traffic,
        candidates: Vec<Candidate>,
        progress: impl Fn(f64) + Sync,
    ) -> Self {
        let (next, runs, sized) = (
            AtomicUsize::new(0),
            AtomicUsize::new(0),
            Mutex::new(Vec::new()),
        );
        let all_runs = sizing::RUNS
            * candidates
                .iter()
                .filter(|candidate| candidate.device.is_ok())
                .count();
        let ran = || progress((runs.fetch_add(1, Relaxed) + 1) as f64 / all_runs as f64);
        let work = || {
            while let index = next.fetch_add(1, Relaxed)
                && let Some(Candidate {
                    device,
                    owned,
                    settings,
                    ..
                }) = candidates.get(index)
            {
                let size = |device| sizing::size(device, *owned, *settings, &traffic, &ran);
                let sizing = (device.as_ref().map_err(|why| anyhow!("{why}"))).and_then(size);
                sized
                    .lock()
                    .map(|mut sized| sized.push((index, sizing)))
                    .unwrap_or(());
            }
        };
        let threads = std::thread::available_parallelism()
            .map_or(1, usize::from)
            .min(candidates.len());
        std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
        let mut sized = sized.into_inner().unwrap_or_default();
        sized.sort_by_key(|&(index, _)| index);
        let options = candidates
            .into_iter()
            .zip(sized.into_iter().map(|(_, sizing)| sizing))
            .collect();
        Self {
            model: model.into(),
            traffic,
            options,
        }
    }

    pub fn json(&self) -> Value {
        let (traffic, Targets { ttft, tpot }) = (&self.traffic, self.traffic.targets());
        let option = |(candidate, sizing): &(Candidate, Result<Sizing>)| {
            let device = candidate.device.as_ref().ok();
            json!({
                "name": candidate.name,
                "fits": device.is_some(),
                "basis": device.map(Device::basis),
                "tensor_parallel": device.map(|device| device.cards),
                "precision": device.and_then(|device| Some(device.precision?.name())),
                "price_source": device.map(|device| device.prices.source),
                "capital_source": candidate.owned.map(|owned| owned.source),
                "sizing": sizing.as_ref().ok(),
                "problem": sizing.as_ref().err().map(ToString::to_string),
                "nearest": sizing.as_ref().err().and_then(|error| error.downcast_ref::<Miss>()),
            })
        };
        json!({
            "format_version": 1,
            "model": self.model,
            "targets": {"ttft_ms": 1e3 * ttft.as_secs_f64(), "tpot_ms": 1e3 * tpot.as_secs_f64()},
            "traffic": {
                "requests": traffic.requests,
                "seconds": traffic.seconds,
                "growth": traffic.growth,
                "mean_rate": traffic.mean_rate,
                "peak_rate": traffic.peak_rate,
                "mean_prompt_tokens": traffic.tokens[0],
                "mean_completion_tokens": traffic.tokens[1],
            },
            "today": self.today().map(|(candidate, replicas, growth)| json!({"name": candidate.name, "replicas": replicas, "growth": growth})),
            "cheapest": self.cheapest().map(|(candidate, ..)| &candidate.name),
            "too_close_to_call": self.rivals().iter().map(|candidate| &*candidate.name).collect::<Value>(),
            "devices": self.options.iter().map(option).collect::<Value>(),
        })
    }

    /// Today's device, how many there are, and how many times the peak hour's traffic they can carry.
    fn today(&self) -> Option<(&Candidate, usize, f64)> {
        self.options.iter().find_map(|(candidate, sizing)| {
            let (replicas, rate) = (
                candidate.in_use?,
                sizing.as_ref().map_or(0.0, |sizing| sizing.sustained_rate),
            );
            Some((
                candidate,
                replicas,
                replicas as f64 * rate / self.traffic.peak_rate,
            ))
        })
    }

    fn sized(&self) -> impl Iterator<Item = (&Candidate, &Device, &Sizing)> {
        self.options.iter().filter_map(|(candidate, sizing)| {
            Some((
                candidate,
                candidate.device.as_ref().ok()?,
                sizing.as_ref().ok()?,
            ))
        })
    }

    /// The devices that fit the model but miss the targets.
    fn missed(&self) -> impl Iterator<Item = (&Candidate, &Miss)> {
        (self.options.iter()).filter_map(|(candidate, sizing)| {
            Some((candidate, sizing.as_ref().err()?.downcast_ref()?))
        })
    }

    fn cheapest(&self) -> Option<(&Candidate, &Device, &Sizing)> {
        self.sized()
            .min_by(|a, b| a.2.usd_per_hour.total_cmp(&b.2.usd_per_hour))
    }

    /// The others that could be cheaper than the cheapest, since their ranges overlap.
    fn rivals(&self) -> Vec<&Candidate> {
        let Some((cheapest, _, best)) = self.cheapest() else {
            return Vec::new();
        };
        let overlaps = |(candidate, _, sizing): &(&Candidate, &Device, &Sizing)| {
            !std::ptr::eq(*candidate, cheapest)
                && sizing.range.usd_per_hour[0] <= best.range.usd_per_hour[1]
        };
        self.sized().filter(overlaps).map(|each| each.0).collect()
    }
}

fn mark(source: PriceSource) -> &'static str {
    if source == PriceSource::Example {
        "*"
    } else {
        ""
    }
}
