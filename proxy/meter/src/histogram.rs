//! Latencies in buckets that add up, so that any period's percentiles come from its parts.

use serde::{Deserialize, Serialize};

/// A percentile is then within 4.5%. The ledger stores buckets, so this never changes.
const BUCKETS_A_DOUBLING: f64 = 8.0;
/// From a microsecond to 12 days.
const LEAST_AND_MOST_MS: (f64, f64) = (1e-3, 1e9);

/// Bucket `n` holds the times from 2^(n/8) ms up to the next.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Histogram {
    first: i16,
    counts: Vec<u64>,
}

impl Histogram {
    pub fn record(&mut self, ms: f64) {
        let ms = ms.clamp(LEAST_AND_MOST_MS.0, LEAST_AND_MOST_MS.1);
        self.add_counts((ms.log2() * BUCKETS_A_DOUBLING).floor() as i16, &[1]);
    }

    pub fn add(&mut self, other: &Self) {
        if !other.counts.is_empty() {
            self.add_counts(other.first, &other.counts);
        }
    }

    /// The middle of the bucket at the nearest rank, in ms.
    pub fn percentile(&self, percent: u64) -> Option<f64> {
        let rank = (self.counts.iter().sum::<u64>() * percent).div_ceil(100);
        let mut seen = 0;
        let at = self.counts.iter().position(|count| {
            seen += count;
            seen >= rank.max(1)
        })?;
        Some(((f64::from(self.first) + at as f64 + 0.5) / BUCKETS_A_DOUBLING).exp2())
    }

    fn add_counts(&mut self, first: i16, counts: &[u64]) {
        if self.counts.is_empty() {
            self.first = first;
        } else if first < self.first {
            let zeros = std::iter::repeat_n(0, self.first.abs_diff(first).into());
            self.counts.splice(..0, zeros);
            self.first = first;
        }
        let at = usize::from(first.abs_diff(self.first));
        (self.counts).resize(self.counts.len().max(at + counts.len()), 0);
        for (sum, count) in self.counts[at..].iter_mut().zip(counts) {
            *sum += count;
        }
    }
}
