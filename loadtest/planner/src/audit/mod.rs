//! Estimates for another server, from its counters. Its steps can't be seen, so they are taken to
//! be those of equal requests at its mean batch size, stretched to fill the time that it was busy.
//!
//! Each data-parallel engine is a device, so the totals' seconds are summed over the engines.

mod polling;
mod watch;

use anyhow::{Result, anyhow};
use brim_batcher::{Settings, calibrate};
use brim_display::{Page, Table, number, percent, scaled};
use brim_meter::{
    Diagnosis, EnergyMeter, EnergySource, Held, Losses, Observed, State, TokenKind, Totals, Work,
    ratio,
};
use serde_json::{Value, json};

use crate::device::Device;
pub use watch::{Counted, Watch};

/// Parts of the waterfall that metrics don't show. Their time is in kernel efficiency.
const UNSEEN: [&str; 2] = ["Host-bound", "Wasted work"];

pub struct Audit {
    counted: Counted,
    device: Device,
    totals: Totals,
    occupancy: Option<f64>,
}

impl Audit {
    /// `device` is one engine's. `joules`, for all engines, and `occupancy` are from the devices' own
    /// counters, where there are any.
    pub fn new(
        counted: Counted,
        device: Device,
        settings: &Settings,
        joules: Option<f64>,
        occupancy: Option<f64>,
    ) -> Result<Self> {
        let mut totals = steps(&counted, &device, settings)?;
        let busy = totals.prompt_seconds + totals.output_seconds;
        let all = counted.engine_seconds();
        for (state, seconds) in [(State::Busy, busy), (State::Idle, all - busy)] {
            let mut power = EnergyMeter::default().power(state, &device.prices);
            if let Some(joules) = joules {
                (power.watts, power.source) = (joules / all, EnergySource::Measured);
                power.usd_per_second = device.prices.usd(1.0, power.watts);
            }
            totals += Totals::of_time(state, seconds, power, device.prices.source);
        }
        Ok(Self {
            counted,
            device,
            totals,
            occupancy,
        })
    }

    pub fn json(&self) -> Value {
        let (
            Self {
                counted,
                totals,
                device,
                ..
            },
            peaks,
        ) = (self, self.device.handshake.device.peaks().0);
        json!({
            "format_version": 1,
            "server": counted.server,
            "model": device.model,
            "device": device.handshake.device.name,
            "basis": device.basis(),
            "price_source": totals.price_source(),
            "energy_source": totals.energy_source(),
            "measured": {
                "seconds": counted.seconds,
                "prompt_tokens": (counted.prompt_tokens + counted.cached_tokens) as u64,
                "cached_tokens": counted.cached_tokens as u64,
                "completion_tokens": counted.output_tokens as u64,
                "restarts": counted.restarts,
                "engines": counted.engines,
                "sm_occupancy": self.occupancy,
            },
            "estimates": {
                "requests": counted.requests.round() as u64,
                "useful_flops": totals.useful_flops(),
                "mfu": totals.mfu(&peaks),
                "mean_batch": self.mean_batch(),
                "headroom": self.headroom(),
                "cost": totals.usd(),
                "device": totals.figures(),
                "diagnosis": Diagnosis::of(totals),
            },
            "warnings": counted.warnings,
        })
    }

    pub fn text(&self) -> String {
        let (
            Self {
                counted,
                totals,
                device,
                ..
            },
            (peaks, _),
        ) = (self, self.device.handshake.device.peaks());
        let tokens = [
            counted.prompt_tokens + counted.cached_tokens,
            counted.cached_tokens,
            counted.output_tokens,
        ];
        let figures = [
            Some((
                "Tokens: prompt, cached, output",
                "counted",
                tokens.map(|count| count.to_string()).join(", "),
            )),
            Some((
                "Useful FLOPs",
                "estimate",
                scaled(totals.useful_flops(), "FLOP"),
            )),
            Some(("MFU", "estimate", percent(totals.mfu(&peaks)))),
            (counted.engines > 1).then(|| {
                (
                    "Data-parallel engines",
                    "counted",
                    counted.engines.to_string(),
                )
            }),
            self.mean_batch()
                .map(|batch| ("Mean batch", "estimate", number(batch))),
            Some(("Busy", "estimate", percent(totals.busy_share()))),
            Some(("Headroom", "estimate", percent(self.headroom()))),
            self.occupancy
                .map(|occupancy| ("SM occupancy", "measured", percent(occupancy))),
            Some((
                "Mean watts",
                totals.energy_source().name(),
                number(totals.joules() / counted.seconds),
            )),
        ];
        let figures = figures
            .into_iter()
            .flatten()
            .map(|(name, kind, value)| [name.into(), kind.into(), value]);
        let diagnosis = Diagnosis::of(totals);
        let costs = Table {
            title: format!("Estimated costs ({} price)", totals.price_source().name()),
            ..brim_ledger::costs_table(totals)
        };
        let mut tables = vec![
            Table::new("", 2, &["Figure", "Kind", "Value"]).with(figures),
            costs,
        ];
        tables.extend(brim_ledger::waterfall_tables(&diagnosis));
        tables
            .iter_mut()
            .flat_map(|table| &mut table.rows)
            .filter(|row| UNSEEN.contains(&&*row[0]))
            .for_each(|row| row[1..].fill("not seen".into()));
        let setting = format!(
            "{} for {:.0} s, serving {} on {} (from a {}, with 16-bit weights; {} price)",
            counted.server,
            counted.seconds,
            device.model,
            device.handshake.device.name,
            device.basis(),
            totals.price_source().name()
        );
        Page {
            setting: vec![setting],
            tables,
            footer: brim_ledger::verdict(&diagnosis),
            warnings: counted.warnings.clone(),
            ..Page::default()
        }
        .text()
    }

    fn mean_batch(&self) -> Option<f64> {
        ratio(self.counted.running_seconds, self.counted.busy_seconds)
    }

    fn headroom(&self) -> f64 {
        (1.0 - self.totals.capacity_used()).max(0.0)
    }
}

fn steps(counted: &Counted, device: &Device, settings: &Settings) -> Result<Totals> {
    let (engine, mut totals) = (&device.handshake, Totals::default());
    if counted.requests == 0.0 {
        return Ok(totals);
    }
    let fitted = calibrate(&mut device.engine(0)).map_err(|error| anyhow!(error))?;
    let (model, mut limits) = (fitted.current(), settings.limits(engine));
    let [fresh, cached, output] = [
        counted.prompt_tokens,
        counted.cached_tokens,
        counted.output_tokens,
    ]
    .map(|tokens| tokens / counted.requests);
    let batch = ratio(counted.running_seconds, counted.busy_seconds)
        .unwrap_or(1.0)
        .max(1.0);
    let whole = |count: f64| (count.round() as usize).clamp(1, engine.shape.context);
    let prompt = Work {
        samples: 1,
        ..Work::positions(cached as usize % engine.shape.context, whole(fresh))
    }
    .within(engine.shape.window);
    let decode = Work::decode(whole(cached + fresh + output / 2.0), engine.shape.window);
    let sequences = (batch.round() as usize).min(1 << 16);
    // Each kind of step, the requests in it, and how many such steps there were.
    let kinds = [
        (
            TokenKind::Prompt,
            prompt,
            1,
            counted.prompt_tokens / prompt.rows as f64,
        ),
        (
            TokenKind::Output,
            decode.times(sequences as u64),
            sequences,
            (counted.output_tokens - counted.requests).max(0.0) / sequences as f64,
        ),
    ];
    let predicted: f64 = kinds
        .iter()
        .map(|&(_, work, _, count)| count * model.predict(work))
        .sum();
    // Requests that came and went between two readings were never seen running.
    let busy = if counted.busy_seconds > 0.0 {
        counted.busy_seconds
    } else {
        predicted.min(counted.engine_seconds())
    };
    let scale = ratio(busy, predicted).unwrap_or(0.0);

    // The target is for the server's steps, which take that many times the model's.
    limits.step_time = limits.step_time.div_f64(scale.max(1e-3));
    let losses = Losses {
        model,
        limits: &limits,
        most_rows: limits.step_tokens,
        shape: &engine.shape,
        peaks: Some(engine.device.peaks().0),
    };
    for (kind, work, sequences, count) in kinds {
        let seconds = scale * model.predict(work);
        let mut step = losses.split(Observed {
            work,
            sequences,
            seconds,
            starved_seconds: 0.0,
            demand: 1.0 + ratio(counted.waiting_seconds, counted.running_seconds).unwrap_or(0.0),
            held: if counted.waiting_for_kv_seconds > counted.waiting_seconds / 2.0 {
                Held::ByKv
            } else {
                Held::ByLimit
            },
        });
        (step.steps, step.step_sequences) = (1.0, sequences as f64);
        (step.flops, step.bytes) = (
            work.flops(&engine.shape) as f64,
            work.step_bytes(&engine.shape) as f64,
        );
        let [_, in_step, in_full_batch, alone] = step.of_kind(kind);
        *in_step = seconds;
        *in_full_batch = scale * model.full_batch_seconds(work, sequences, &limits);
        *alone = scale * sequences as f64 * model.predict_copies(work, 1.0 / sequences as f64);
        totals += step * count;
    }
    (totals.prompt_tokens, totals.output_tokens) = (counted.prompt_tokens, counted.output_tokens);
    Ok(totals)
}
