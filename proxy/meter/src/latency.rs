//! Latency, defined once for the server and the load tester.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Targets {
    pub ttft: Duration,
    pub tpot: Duration,
}

/// When a request's tokens came. Times count from any one fixed moment.
#[derive(Clone, Copy, Debug)]
pub struct Pace {
    arrived: Duration,
    first_and_last: Option<(Duration, Duration)>,
    longest_gap: Duration,
}

impl Pace {
    pub fn new(arrived: Duration) -> Self {
        Self {
            arrived,
            first_and_last: None,
            longest_gap: Duration::ZERO,
        }
    }

    pub fn arrived(&self) -> Duration {
        self.arrived
    }

    pub fn token(&mut self, at: Duration) {
        let (_, last) = self.first_and_last.get_or_insert((at, at));
        self.longest_gap = self.longest_gap.max(at.saturating_sub(*last));
        *last = at;
    }

    pub fn ttft(&self) -> Option<Duration> {
        Some(self.first_and_last?.0.saturating_sub(self.arrived))
    }

    /// The mean gap between `tokens` tokens; one token has none.
    pub fn tpot(&self, tokens: usize) -> Option<Duration> {
        let (first, last) = self.first_and_last?;
        (tokens > 1).then(|| last.saturating_sub(first).div_f64((tokens - 1) as f64))
    }

    pub fn longest_gap(&self) -> Duration {
        self.longest_gap
    }

    pub fn meets(&self, targets: Targets, tokens: usize) -> bool {
        self.ttft().is_some_and(|ttft| ttft <= targets.ttft)
            && self.tpot(tokens).is_none_or(|tpot| tpot <= targets.tpot)
    }
}

/// By nearest rank, so always a time that was seen.
pub fn percentile(sorted: &[f64], percent: usize) -> Option<f64> {
    sorted
        .get((sorted.len() * percent).div_ceil(100).saturating_sub(1))
        .copied()
}
