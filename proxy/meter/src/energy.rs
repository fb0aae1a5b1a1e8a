//! Joules for each stretch of time.
//!
//! A receipt is final before the energy counter's next sample, so time is booked at the latest
//! measured watts for its state. What that misses is kept as a correction of its own.

use serde::{Deserialize, Serialize};

use crate::prices::{Prices, UnitPrices};
use crate::totals::State;

/// Seconds in a state over which its measured power is averaged. The counter moves in jumps.
const MEMORY_SECONDS: f64 = 2.0;
/// An interval that is busy for less than this share of its time measures the idle power.
const MAX_BUSY_WHEN_IDLE: f64 = 0.01;
/// Over less time than this, one jump of the counter would read as an absurd power.
const MIN_INTERVAL_SECONDS: f64 = 0.2;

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

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Power {
    pub watts: f64,
    pub source: EnergySource,
    /// What a second at that power costs.
    pub usd_per_second: f64,
    pub prices: UnitPrices,
}

#[derive(Clone, Copy, Debug, Default)]
struct Average {
    joules: f64,
    seconds: f64,
}

impl Average {
    fn add(&mut self, joules: f64, seconds: f64) {
        let kept = (-seconds / MEMORY_SECONDS).exp();
        self.joules = self.joules * kept + joules;
        self.seconds = self.seconds * kept + seconds;
    }
}

/// What was booked since the counter last moved.
#[derive(Clone, Copy, Debug, Default)]
struct Interval {
    counter: f64,
    busy_seconds: f64,
    other_seconds: f64,
    joules: f64,
}

#[derive(Clone, Debug, Default)]
pub struct EnergyMeter {
    busy: Average,
    idle: Average,
    /// `None` while there is no counter.
    interval: Option<Interval>,
}

impl EnergyMeter {
    /// Modelled until the counter has seen the state, and again if the counter goes away.
    pub fn power(&self, state: State, prices: &Prices) -> Power {
        let (average, modelled) = match state.is_working() {
            true => (self.busy, prices.busy_watts),
            false => (self.idle, prices.idle_watts),
        };
        let (watts, source) = match self.interval.is_some() && average.seconds > 0.0 {
            true => (
                (average.joules / average.seconds).max(0.0),
                EnergySource::Measured,
            ),
            false => (modelled, EnergySource::Modelled),
        };
        Power {
            watts,
            source,
            usd_per_second: prices.usd(1.0, watts),
            prices: prices.units(),
        }
    }

    /// Gives the power at which to book `seconds` in `state`.
    pub fn spend(&mut self, state: State, seconds: f64, prices: &Prices) -> Power {
        let power = self.power(state, prices);
        if let Some(interval) = &mut self.interval {
            interval.joules += seconds * power.watts;
            match state.is_working() {
                true => interval.busy_seconds += seconds,
                false => interval.other_seconds += seconds,
            }
        }
        power
    }

    /// Takes the counter's latest value, which never goes back. Returns the correction: the joules
    /// counted less the joules booked.
    pub fn observe(&mut self, counter: Option<f64>, prices: &Prices) -> f64 {
        let mut correction = 0.0;
        if let (Some(counter), Some(interval)) = (counter, self.interval) {
            let (joules, seconds) = (
                counter - interval.counter,
                interval.busy_seconds + interval.other_seconds,
            );
            if joules <= 0.0 || seconds < MIN_INTERVAL_SECONDS {
                return 0.0;
            }
            correction = joules - interval.joules;
            if interval.busy_seconds < MAX_BUSY_WHEN_IDLE * seconds {
                self.idle.add(joules, seconds);
            } else {
                let while_idle = interval.other_seconds * self.power(State::Idle, prices).watts;
                self.busy.add(joules - while_idle, interval.busy_seconds);
            }
        }
        self.interval = counter.map(|counter| Interval {
            counter,
            ..Interval::default()
        });
        correction
    }
}
