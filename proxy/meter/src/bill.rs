//! Turns what a request used into its receipt.

use std::time::Duration;

use brim_step::ModelShape;
use serde::{Deserialize, Serialize};

use crate::latency::{Pace, Targets};

use crate::step_time::{BatchLimits, StepTime};
use crate::work::{Tokens, Work};

/// What one device costs and draws.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Prices {
    /// Energy included.
    pub usd_per_hour: f64,
    pub source: PriceSource,
    pub idle_watts: f64,
    pub busy_watts: f64,
}

impl Prices {
    pub const fn rented(
        usd_per_hour: f64,
        source: PriceSource,
        [idle_watts, busy_watts]: [f64; 2],
    ) -> Self {
        Self {
            usd_per_hour,
            source,
            idle_watts,
            busy_watts,
        }
    }

    pub fn usd(&self, seconds: f64) -> f64 {
        seconds * self.usd_per_hour / 3600.0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PriceSource {
    Configured,
    Example,
}

impl PriceSource {
    pub fn name(self) -> &'static str {
        match self {
            Self::Configured => "configured",
            Self::Example => "example",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EnergySource {
    Measured,
    Modelled,
}

impl EnergySource {
    pub fn name(self) -> &'static str {
        match self {
            Self::Measured => "measured",
            Self::Modelled => "modelled",
        }
    }
}

/// What a request has used so far.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tab {
    /// When it first joined a batch.
    pub admitted: Option<Duration>,
    pub cached_tokens: usize,
    /// Everything executed for it, useful or not.
    pub flops: u64,
    pub device_seconds: f64,
    pub joules: f64,
    /// At the prices in force at each step.
    pub cost: f64,
    /// Whether any of those joules were modelled.
    pub modelled_energy: bool,
}

/// `usage.receipt` in a response. Money is in US dollars.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Receipt {
    pub useful_flops: u64,
    pub wasted_flops: u64,
    pub saved_flops: u64,
    pub device_seconds: f64,
    pub joules: f64,
    pub energy_source: EnergySource,
    pub serial_cost: f64,
    pub full_batch_cost: f64,
    pub price_source: PriceSource,
    pub queue_ms: f64,
    pub ttft_ms: f64,
    /// Zero for a one-token answer.
    pub tpot_ms: f64,
    pub longest_gap_ms: f64,
    pub targets_met: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Biller {
    pub shape: ModelShape,
    pub prices: Prices,

    pub limits: BatchLimits,
}

impl Biller {
    /// `tokens.output` counts what was delivered; whatever else the tab holds was wasted.
    pub fn receipt(
        &self,
        tokens: Tokens,
        tab: &Tab,
        (pace, targets): (&Pace, Targets),
        step_time: &StepTime,
    ) -> Receipt {
        let needed = Work::of_request(tokens);
        let useful_flops = needed.flops(&self.shape);
        let serial = step_time.serial_seconds(tokens, &self.limits);
        let prompt_steps = (tokens.prompt - tokens.cached).div_ceil(self.limits.step_tokens);
        let steps = prompt_steps + tokens.output.saturating_sub(1);
        let full_batch = step_time.full_batch_seconds(needed, steps, &self.limits);
        let ms = |time: Option<Duration>| time.unwrap_or_default().as_micros() as f64 / 1e3;
        Receipt {
            useful_flops,
            wasted_flops: tab.flops - useful_flops,
            saved_flops: Work::positions(0, tokens.cached).flops(&self.shape),
            device_seconds: tab.device_seconds,
            joules: tab.joules,
            energy_source: if tab.modelled_energy {
                EnergySource::Modelled
            } else {
                EnergySource::Measured
            },
            serial_cost: self.prices.usd(serial),
            full_batch_cost: self.prices.usd(full_batch.min(serial)),
            price_source: self.prices.source,
            queue_ms: ms(tab.admitted.map(|at| at.saturating_sub(pace.arrived()))),
            ttft_ms: ms(pace.ttft()),
            tpot_ms: ms(pace.tpot(tokens.output)),
            longest_gap_ms: ms(Some(pace.longest_gap())),
            targets_met: pace.meets(targets, tokens.output),
        }
    }
}
