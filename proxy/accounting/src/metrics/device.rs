//! The device's peaks and its own counters. A counter that isn't measured has no series at all.

use brim_meter::{EnergySource, State};
use brim_step::Counter;

use super::page::Page;
use crate::stats::Stats;

pub fn write(page: &Page, stats: &Stats) {
    if let Some((peaks, source)) = stats.deployment.peaks {
        let source = [("source", source)];
        let about = "The arithmetic ceiling behind MFU.";
        let flops = page.family("peak_flops_per_second", about);
        flops.set(&source, peaks.flops_per_second);
        let bytes = page.family("peak_bytes_per_second", "The memory bandwidth behind MBU.");
        bytes.set(&source, peaks.bytes_per_second);
    }

    let ages = page.family("counter_age_seconds", "How old each device reading is.");
    for (counter, reading) in Counter::ALL.into_iter().zip(stats.counters) {
        if let Some(reading) = reading {
            page.set(counter.name(), help(counter), reading.value);
            ages.set(&[("counter", counter.name())], reading.age.as_secs_f64());
        }
    }
    let is_measured =
        stats.energy.power(State::Busy, &stats.prices).source == EnergySource::Measured;
    let help = "1 while busy energy comes from a counter, 0 while it is modelled.";
    page.set("energy_measured", help, f64::from(is_measured));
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
