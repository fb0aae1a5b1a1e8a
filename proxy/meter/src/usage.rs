//! What each request has used, and what that cost.
//!
//! The batcher counts a request's time and FLOPs. Power and prices change from step to step, so the
//! [`CostMeter`] prices each step's seconds as they are reported.

use std::collections::HashMap;
use std::time::Duration;

use crate::energy::{EnergySource, Power};
use crate::prices::MeanPrices;

/// A request's device time and FLOPs so far.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RequestUsage {
    /// When it first joined a batch.
    pub admitted: Option<Duration>,
    pub cached_tokens: usize,
    /// The positions that have been computed or found in the cache, the output's included.
    pub computed_tokens: usize,
    /// Prompt tokens whose log-probabilities were asked for.
    pub scored_tokens: usize,
    /// Everything executed for it, the next three included.
    pub flops: u64,
    pub padding_flops: u64,
    pub recomputed_flops: u64,
    pub rejected_flops: u64,
    pub device_seconds: f64,
    /// What its part of each step would have taken as a step of its own, at that step's speed.
    pub unbatched_seconds: f64,
}

/// A request's usage, with the energy and the money that its device time took.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PricedUsage {
    pub usage: RequestUsage,
    pub joules: f64,
    /// In US dollars, at the prices in force at each step.
    pub cost: f64,
    pub prices: MeanPrices,
    /// Whether any of the joules were modelled.
    pub modelled_energy: bool,
}

impl PricedUsage {
    /// Adds the energy and the cost of `seconds` at `power`.
    pub fn add(&mut self, seconds: f64, power: Power) {
        self.joules += seconds * power.watts;
        self.cost += seconds * power.usd_per_second;
        self.prices = (self.prices).and(MeanPrices::of(seconds, power.watts, power.prices));
        self.modelled_energy |= power.source == EnergySource::Modelled;
    }
}

/// The running energy and cost of the requests in flight, by request id.
#[derive(Debug, Default)]
pub struct CostMeter {
    requests: HashMap<u64, PricedUsage>,
}

impl CostMeter {
    /// Takes each request's seconds in a step that ran at `power`.
    pub fn add_step(&mut self, shares: &[(u64, f64)], power: Power) {
        for &(id, seconds) in shares {
            self.requests.entry(id).or_default().add(seconds, power);
        }
    }

    /// Prices a request that has ended, and forgets it. Its last step must have been added.
    pub fn finish(&mut self, id: u64, usage: RequestUsage) -> PricedUsage {
        let priced = self.requests.remove(&id).unwrap_or_default();
        PricedUsage { usage, ..priced }
    }
}
