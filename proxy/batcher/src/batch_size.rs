//! The slow loop: finds the batch size, in rows, past which a token gets no cheaper.
//!
//! It starts at the knee of the step-time curve, and doubles the size while occupancy is below its
//! target and still rising. The search only goes up, and restarts only after a lasting change. So
//! readings that are noisy, flat or stale can't make the size oscillate.

use std::time::Duration;

use brim_meter::{StepTime, Work};
use brim_step::{DeviceKind, Handshake, Reading};

use crate::settings::{Occupancy, Settings};

/// Seconds between updates. A GPU's counters are averages over about half of this.
const PERIOD: f64 = 0.5;
/// A reading counts only if full steps took this share of its period.
const MIN_FULL_SHARE: f64 = 0.7;
const READINGS_PER_LEVEL: usize = 8;
/// A doubling must raise throughput by this share. Half of that is enough to keep one.
const MIN_GAIN: f64 = 0.02;
/// Occupancy that rises by less than this share on a doubling has reached its plateau.
const MIN_RISE: f64 = 0.05;
/// The search starts again when occupancy is off by this share for this many levels in a row.
const RESTART_CHANGE: f64 = 0.25;
const RESTART_AFTER: usize = 3;

/// A mean of readings, and its standard error.
#[derive(Clone, Copy, Debug)]
struct Level {
    mean: f64,
    error: f64,
}

impl Level {
    fn of(readings: &[f64]) -> Self {
        let count = readings.len() as f64;
        let mean = readings.iter().sum::<f64>() / count;
        let squares: f64 = readings.iter().map(|value| (value - mean).powi(2)).sum();
        Self {
            mean,
            error: (squares / (count - 1.0) / count).sqrt(),
        }
    }

    /// By more than `share`, and by more than noise explains.
    fn is_above(self, other: Self, share: f64) -> bool {
        self.mean > other.mean * (1.0 + share) + 2.0 * self.error.hypot(other.error)
    }
}

#[derive(Clone, Copy, Debug)]
enum Search {
    /// Holds the level that was measured at half the present size.
    Growing(Option<Level>),
    /// Holds the final level, and how many in a row have since been far from it.
    Settled(Level, usize),
}

#[derive(Default)]
struct Period {
    start: f64,
    work: Work,
    full_seconds: f64,
    full_flops: f64,
}

pub struct BatchSizeTuner {
    target: Occupancy,
    max_rows: usize,
    /// `None` on a GPU. A CPU has no occupancy, so its share of this peak stands in.
    peak_flops: Option<f64>,
    knee: usize,
    grown: usize,
    search: Search,
    period: Period,
    readings: Vec<f64>,
    /// Readings taken before this time are stale, and are ignored.
    fresh_after: f64,
}

impl BatchSizeTuner {
    pub(crate) fn of_engine(engine: &Handshake, settings: &Settings, model: &StepTime) -> Self {
        let is_cpu = matches!(engine.device.kind, DeviceKind::Cpu { .. });
        Self {
            peak_flops: is_cpu.then_some(engine.device.peaks().0.flops_per_second),
            ..Self::new(
                settings.occupancy,
                settings.limits(engine).step_tokens,
                model,
            )
        }
    }

    /// It goes by readings of occupancy, and by the model alone where there are none.
    pub fn new(target: Occupancy, max_rows: usize, model: &StepTime) -> Self {
        let mut tuner = Self {
            target,
            max_rows,
            peak_flops: None,
            knee: 1,
            grown: 0,
            search: Search::Growing(None),
            period: Period::default(),
            readings: Vec::new(),
            fresh_after: 0.0,
        };
        tuner.find_knee(model, Work::of_rows(1));
        tuner
    }

    pub fn saturation_rows(&self) -> usize {
        match self.target {
            Occupancy::Ignored => self.max_rows,
            _ => self.knee.max(self.grown).min(self.max_rows),
        }
    }

    pub fn observe_step(&mut self, work: Work, flops: u64, elapsed: Duration) {
        self.period.work = self.period.work + work;
        if work.rows as usize >= self.saturation_rows() {
            self.period.full_seconds += elapsed.as_secs_f64();
            self.period.full_flops += flops as f64;
        }
    }

    pub fn update(&mut self, occupancy: Option<Reading>, model: &StepTime, now: f64) {
        if now < self.period.start + PERIOD {
            return;
        }
        let period = std::mem::take(&mut self.period);
        self.period.start = now;
        let before = self.saturation_rows();
        if period.full_seconds < MIN_FULL_SHARE * (now - period.start) {
            self.fresh_after = now + PERIOD / 2.0;
        } else if let Some(peak) = self.peak_flops {
            self.readings
                .push(period.full_flops / period.full_seconds / peak);
        } else if let Some(Reading { value, age }) = occupancy
            && now - age.as_secs_f64() > self.fresh_after
        {
            self.fresh_after = now - age.as_secs_f64() + PERIOD / 10.0;
            self.readings.push(value);
        }
        if self.readings.len() >= READINGS_PER_LEVEL {
            self.advance_search(Level::of(&self.readings));
            self.readings.clear();
        }
        if period.work.rows > 0 {
            self.find_knee(model, period.work);
        }
        if self.saturation_rows() != before {
            self.readings.clear();
            self.fresh_after = now + PERIOD / 2.0;
        }
    }

    fn advance_search(&mut self, level: Level) {
        self.search = match self.search {
            Search::Growing(below) => {
                let reached =
                    matches!(self.target, Occupancy::Ratio(target) if level.mean >= target);
                let rising = below.is_none_or(|below| level.is_above(below, MIN_RISE));
                if reached || !rising || self.saturation_rows() == self.max_rows {
                    Search::Settled(level, 0)
                } else {
                    self.grown = 2 * self.saturation_rows();
                    Search::Growing(Some(level))
                }
            }
            Search::Settled(at, _)
                if !level.is_above(at, RESTART_CHANGE) && !at.is_above(level, RESTART_CHANGE) =>
            {
                Search::Settled(at, 0)
            }
            Search::Settled(at, changed) if changed + 1 < RESTART_AFTER => {
                Search::Settled(at, changed + 1)
            }
            Search::Settled(..) => {
                self.grown = 0;
                Search::Growing(None)
            }
        };
    }

    /// The largest power of two of rows that is worth its last doubling, for work like `mix`.
    fn find_knee(&mut self, model: &StepTime, mix: Work) {
        let seconds = |rows: usize| model.predict_copies(mix, rows as f64 / mix.rows as f64);
        let worthwhile = |&rows: &usize| {
            let least = if rows <= self.knee {
                MIN_GAIN / 2.0
            } else {
                MIN_GAIN
            };
            2.0 * seconds(rows / 2) / seconds(rows) >= 1.0 + least
        };
        let sizes = (1..=self.max_rows.next_power_of_two().ilog2()).map(|power| 1 << power);
        self.knee = sizes.rev().find(worthwhile).unwrap_or(1);
    }
}
