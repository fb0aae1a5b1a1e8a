//! The slow loop: finds the number of rows past which a step is no cheaper.
//!
//! Step time gives one answer, the knee. While steps of that size leave occupancy short of its
//! target and still rising, the size doubles. That search only goes up, and starts again only after
//! a lasting change, so readings that are noisy, flat or stale can't make the size swing.

use std::time::Duration;

use brim_meter::{StepTime, Work};
use brim_step::Reading;

use crate::settings::Occupancy;

/// Seconds between looks. A GPU's counters are averages over about half of this.
const PERIOD: f64 = 0.5;
/// A reading tells of the present size only if full steps took this share of its period.
const MOSTLY: f64 = 0.7;
const READINGS_A_VERDICT: usize = 8;
/// Doubling the rows is worth this gain in throughput. It stays worth half of it.
const WORTHWHILE: f64 = 0.02;
/// Occupancy that rises by less than this share on a doubling has reached its plateau.
const RISE: f64 = 0.05;
/// The search starts again when occupancy is off by this share for this many verdicts in a row.
const CHANGE: f64 = 0.25;
const LASTING: usize = 3;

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
    /// With the level at half the present size.
    Growing(Option<Level>),
    /// With the verdicts in a row that have been far from that level.
    Settled(Level, usize),
}

#[derive(Default)]
struct Period {
    start: f64,
    work: Work,
    full_seconds: f64,
    full_flops: f64,
}

pub struct Governor {
    target: Occupancy,
    most_rows: usize,
    /// `None` on a GPU. A CPU has no occupancy, so its share of this peak stands in.
    peak_flops: Option<f64>,
    knee: usize,
    grown: usize,
    search: Search,
    period: Period,
    readings: Vec<f64>,
    /// A reading that was taken before this is no news.
    news_after: f64,
}

impl Governor {
    pub fn new(
        target: Occupancy,
        most_rows: usize,
        peak_flops: Option<f64>,
        model: &StepTime,
    ) -> Self {
        let mut governor = Self {
            target,
            most_rows,
            peak_flops,
            knee: 1,
            grown: 0,
            search: Search::Growing(None),
            period: Period::default(),
            readings: Vec::new(),
            news_after: 0.0,
        };
        governor.find_knee(
            model,
            Work {
                rows: 1,
                ..Work::NONE
            },
        );
        governor
    }

    pub fn enough_rows(&self) -> usize {
        match self.target {
            Occupancy::Ignored => self.most_rows,
            _ => self.knee.max(self.grown).min(self.most_rows),
        }
    }

    pub fn step(&mut self, work: Work, flops: u64, elapsed: Duration) {
        self.period.work = self.period.work + work;
        if work.rows as usize >= self.enough_rows() {
            self.period.full_seconds += elapsed.as_secs_f64();
            self.period.full_flops += flops as f64;
        }
    }

    pub fn look(&mut self, occupancy: Option<Reading>, model: &StepTime, now: f64) {
        if now < self.period.start + PERIOD {
            return;
        }
        let period = std::mem::replace(
            &mut self.period,
            Period {
                start: now,
                ..Period::default()
            },
        );
        let before = self.enough_rows();
        if period.full_seconds < MOSTLY * (now - period.start) {
            self.news_after = now + PERIOD / 2.0;
        } else if let Some(peak) = self.peak_flops {
            self.readings
                .push(period.full_flops / period.full_seconds / peak);
        } else if let Some(Reading { value, age }) = occupancy
            && now - age.as_secs_f64() > self.news_after
        {
            self.news_after = now - age.as_secs_f64() + PERIOD / 10.0;
            self.readings.push(value);
        }
        if self.readings.len() >= READINGS_A_VERDICT {
            self.judge(Level::of(&self.readings));
            self.readings.clear();
        }
        if period.work.rows > 0 {
            self.find_knee(model, period.work);
        }
        if self.enough_rows() != before {
            self.readings.clear();
            self.news_after = now + PERIOD / 2.0;
        }
    }

    fn judge(&mut self, level: Level) {
        self.search = match self.search {
            Search::Growing(below) => {
                let reached =
                    matches!(self.target, Occupancy::Ratio(target) if level.mean >= target);
                let rising = below.is_none_or(|below| level.is_above(below, RISE));
                if reached || !rising || self.enough_rows() == self.most_rows {
                    Search::Settled(level, 0)
                } else {
                    self.grown = 2 * self.enough_rows();
                    Search::Growing(Some(level))
                }
            }
            Search::Settled(at, _)
                if !level.is_above(at, CHANGE) && !at.is_above(level, CHANGE) =>
            {
                Search::Settled(at, 0)
            }
            Search::Settled(at, changed) if changed + 1 < LASTING => {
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
                WORTHWHILE / 2.0
            } else {
                WORTHWHILE
            };
            2.0 * seconds(rows / 2) / seconds(rows) >= 1.0 + least
        };
        let sizes = (1..=self.most_rows.next_power_of_two().ilog2()).map(|power| 1 << power);
        self.knee = sizes.rev().find(worthwhile).unwrap_or(1);
    }
}
