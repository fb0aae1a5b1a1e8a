//! The device's own counters as metrics. One that isn't measured has no sample at all.

use brim_meter::{EnergyMeter, EnergySource, Prices, State};
use brim_step::{Counter, Counters};
use prometheus::{Gauge, GaugeVec, Result};

use super::maker::Maker;

pub struct DeviceGauges {
    /// Families with no labels, since only a family can be empty.
    values: Vec<GaugeVec>,
    ages: GaugeVec,
    measured: Gauge,
}

fn help(counter: Counter) -> &'static str {
    match counter {
        Counter::SmOccupancy => "Resident warps over the most that fit.",
        Counter::SmActive => "The share of multiprocessors that were busy.",
        Counter::TensorActive => "The share of time that the tensor cores were busy.",
        Counter::DramActive => "The share of memory bandwidth in use.",
        Counter::PowerWatts => "The device's measured power.",
        Counter::EnergyJoules => "The device's own energy counter, from when brim first read it.",
        Counter::MemoryUsedBytes => "The device's memory in use.",
        Counter::Throttled => "1 while power or heat holds the clocks down.",
    }
}

impl DeviceGauges {
    pub fn new(make: &Maker) -> Result<Self> {
        Ok(Self {
            values: Counter::ALL
                .iter()
                .map(|&c| make.gauges(c.name(), help(c), &[]))
                .collect::<Result<_>>()?,
            ages: make.gauges(
                "counter_age_seconds",
                "How old each device reading is.",
                &["counter"],
            )?,
            measured: make.gauge(
                "energy_measured",
                "1 while busy energy comes from a counter, 0 while it is modelled.",
            )?,
        })
    }

    pub fn show(&self, counters: &Counters, energy: &EnergyMeter, prices: &Prices) {
        self.ages.reset();
        for ((counter, family), reading) in Counter::ALL.iter().zip(&self.values).zip(counters) {
            family.reset();
            if let Some(reading) = reading {
                family.with_label_values::<&str>(&[]).set(reading.value);
                self.ages
                    .with_label_values(&[counter.name()])
                    .set(reading.age.as_secs_f64());
            }
        }
        self.measured
            .set((energy.power(State::Busy, prices).source == EnergySource::Measured).into());
    }
}
