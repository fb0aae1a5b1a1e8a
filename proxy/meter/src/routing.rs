//! How many experts a step touches, summed over the layers.
//!
//! If each row chose its experts at random, `n` rows would miss a given one with probability
//! `(1 - active / count)^n`. Real routers have favourites, so `n` rows act as `n^(1 - skew)` would.

use brim_step::ExpertCosts;

use crate::totals::ratio;
use crate::work::Work;

/// At 1, every row would go to the same experts.
pub const MAX_SKEW: f64 = 0.9;
/// How far one step moves the skew toward the value that explains it.
const LEARNING_RATE: f64 = 0.05;
/// A step says little if a whole unit of skew would change its share of the experts by less than this.
const LEAST_SLOPE: f64 = 0.1;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Routing {
    all: f64,
    /// That one row touches.
    pub active: f64,
    /// The logarithm of the chance that a row misses a given expert.
    log_miss: f64,
}

impl Routing {
    pub fn of(experts: ExpertCosts) -> Self {
        let miss = 1.0 - experts.active as f64 / experts.count as f64;
        Self {
            all: (experts.layers * experts.count) as f64,
            active: (experts.layers * experts.active) as f64,
            log_miss: miss.max(f64::EPSILON).ln(),
        }
    }

    pub fn expected(&self, rows: f64, skew: f64) -> f64 {
        match rows > 1.0 {
            true => (-self.all * (self.log_miss * rows.powf(1.0 - skew)).exp_m1()).max(self.active),
            false => self.active,
        }
    }

    /// By that many times `work`. If its own count is known, the expectation is scaled to meet it.
    pub fn touched(&self, work: Work, copies: f64, skew: f64) -> f64 {
        let further = |copies| self.expected(work.rows as f64 * copies, skew) - self.active;
        let scale = match work.experts {
            0 => None,
            seen => ratio((seen as f64 - self.active).max(0.0), further(1.0)),
        };
        (self.active + scale.unwrap_or(1.0) * further(copies)).min(self.all)
    }

    /// The skew after a step that has run, by a damped Newton step.
    pub fn learn(&self, work: Work, skew: f64) -> f64 {
        if work.experts == 0 || work.rows < 2 {
            return skew;
        }
        let rows = work.rows as f64;
        let log_missed = self.log_miss * rows.powf(1.0 - skew);
        let slope = log_missed.exp() * log_missed * rows.ln();
        let error = (work.experts as f64 - self.expected(rows, skew)) / self.all;
        let change = error * slope / (slope.powi(2) + LEAST_SLOPE.powi(2));
        (skew + LEARNING_RATE * change).clamp(0.0, MAX_SKEW)
    }
}
