//! What a device costs its owner, and what its tokens are sold for.

use serde::{Deserialize, Serialize};

const HOURS_A_YEAR: f64 = 8760.0;
pub const JOULES_A_KWH: f64 = 3.6e6;

/// For one device.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Prices {
    /// The rent, or capital and operations.
    pub usd_per_hour: f64,
    /// The tariff times PUE. Zero where the rent covers energy.
    pub usd_per_kwh: f64,
    /// Paid for beside the device's own joules.
    pub host_watts: f64,
    pub source: PriceSource,
    /// These two model the power where there is no energy counter.
    pub idle_watts: f64,
    pub busy_watts: f64,
    pub rates: Option<Rates>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ownership {
    pub capital_usd: f64,
    pub lifetime_years: f64,
    /// A yearly rate, such as 0.08.
    pub cost_of_capital: f64,
    pub ops_usd_per_year: f64,
    pub usd_per_kwh: f64,
    pub pue: f64,
    pub host_watts: f64,
}

impl Prices {
    /// From the prices and power of one device to those of `count`.
    pub fn times(self, count: f64) -> Self {
        Self {
            usd_per_hour: count * self.usd_per_hour,
            host_watts: count * self.host_watts,
            idle_watts: count * self.idle_watts,
            busy_watts: count * self.busy_watts,
            ..self
        }
    }

    pub const fn rented(
        usd_per_hour: f64,
        source: PriceSource,
        [idle_watts, busy_watts]: [f64; 2],
    ) -> Self {
        Self {
            usd_per_hour,
            usd_per_kwh: 0.0,
            host_watts: 0.0,
            source,
            idle_watts,
            busy_watts,
            rates: None,
        }
    }

    /// Capital is an annuity, paid at the end of each year.
    pub fn owned(owned: Ownership, watts: [f64; 2]) -> Self {
        let (rate, years) = (owned.cost_of_capital, owned.lifetime_years);
        let a_year = match rate > 0.0 {
            true => owned.capital_usd * rate / -(-years * rate.ln_1p()).exp_m1(),
            false => owned.capital_usd / years,
        };
        Self {
            usd_per_kwh: owned.usd_per_kwh * owned.pue,
            host_watts: owned.host_watts,
            ..Self::rented(
                (a_year + owned.ops_usd_per_year) / HOURS_A_YEAR,
                PriceSource::Configured,
                watts,
            )
        }
    }

    pub fn units(&self) -> UnitPrices {
        UnitPrices {
            usd_per_hour: self.usd_per_hour,
            usd_per_kwh: self.usd_per_kwh,
            host_watts: self.host_watts,
        }
    }

    /// The cost of `seconds` in which the device itself drew `joules`.
    pub fn usd(&self, seconds: f64, joules: f64) -> f64 {
        seconds * self.usd_per_hour / 3600.0
            + (joules + seconds * self.host_watts) / JOULES_A_KWH * self.usd_per_kwh
    }
}

/// The part of [`Prices`] that turns seconds and joules into dollars.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct UnitPrices {
    pub usd_per_hour: f64,
    pub usd_per_kwh: f64,
    pub host_watts: f64,
}

/// The mean prices of some steps, weighted so that their seconds and joules cost the same at the mean.
/// A price that never changed stays exact.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct MeanPrices {
    seconds: f64,
    /// The device's and the host's.
    joules: f64,
    mean: UnitPrices,
}

impl MeanPrices {
    pub fn of(seconds: f64, watts: f64, prices: UnitPrices) -> Self {
        Self {
            seconds,
            joules: seconds * (watts + prices.host_watts),
            mean: prices,
        }
    }

    pub fn and(self, other: Self) -> Self {
        let mix = |price: fn(&UnitPrices) -> f64, weight: fn(&Self) -> f64| {
            let (ours, theirs) = (price(&self.mean), price(&other.mean));
            match weight(&self) > 0.0 {
                true => ours + (theirs - ours) * weight(&other) / (weight(&self) + weight(&other)),
                false if other.seconds > 0.0 => theirs,
                false => ours,
            }
        };
        Self {
            seconds: self.seconds + other.seconds,
            joules: self.joules + other.joules,
            mean: UnitPrices {
                usd_per_hour: mix(|of| of.usd_per_hour, |of| of.seconds),
                usd_per_kwh: mix(|of| of.usd_per_kwh, |of| of.joules),
                host_watts: mix(|of| of.host_watts, |of| of.seconds),
            },
        }
    }

    /// `prices`, with the mean in place of their own if any step has run.
    pub fn over(self, prices: Prices) -> Prices {
        match self.seconds > 0.0 {
            true => Prices {
                usd_per_hour: self.mean.usd_per_hour,
                usd_per_kwh: self.mean.usd_per_kwh,
                host_watts: self.mean.host_watts,
                ..prices
            },
            false => prices,
        }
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

/// A price list: dollars for a million tokens, and a multiplier for two of the classes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rates {
    pub prompt: f64,
    pub cached: f64,
    pub output: f64,
    pub priority: f64,
    pub flex: f64,
}

impl Rates {
    pub fn multiplier(&self, class: &str) -> f64 {
        match class {
            "priority" => self.priority,
            "flex" => self.flex,
            _ => 1.0,
        }
    }

    /// `prompt` includes `cached`.
    pub fn charge(&self, [prompt, cached, output]: [f64; 3], class: &str) -> f64 {
        let listed = (prompt - cached) * self.prompt + cached * self.cached + output * self.output;
        self.multiplier(class) * listed / 1e6
    }
}
