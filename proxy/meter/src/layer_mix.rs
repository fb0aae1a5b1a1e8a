//! Weighs a model's kinds of layer against one another, so that step time needs one term for attention
//! and one for cache reads. Measurements could hardly tell a term for each kind apart.

use brim_step::ModelShape;

use crate::routing::Routing;
use crate::totals::ratio;
use crate::work::{Work, read_bytes};

/// The default is a dense model with no window and no state.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LayerMix {
    pub window: Option<usize>,
    pub routing: Option<Routing>,
    pub needs_whole_prompts: bool,
    /// The windowed layers' shares of a pair's FLOPs, and of a position's bytes.
    windowed_pairs: f64,
    windowed_reads: f64,
    /// A state's bytes over a position's.
    state_reads: f64,
}

impl LayerMix {
    pub fn of(shape: &ModelShape) -> Self {
        let costs = shape.costs();
        let kinds = [costs.full, costs.windowed];
        let reads = kinds.map(|layers| read_bytes(shape, layers) as f64);
        let windowed_share =
            |[full, windowed]: [f64; 2]| ratio(windowed, full + windowed).unwrap_or(0.0);
        Self {
            window: shape.window,
            routing: costs.experts.map(Routing::of),
            needs_whole_prompts: shape.needs_whole_prompts(),
            windowed_pairs: windowed_share(kinds.map(|layers| layers.pair_flops as f64)),
            windowed_reads: windowed_share(reads),
            state_reads: costs.state_bytes as f64 / (reads[0] + reads[1]).max(1.0),
        }
    }

    /// Its pairs, its cache reads and its samples, the first two as if every layer had them.
    pub fn weigh(&self, work: Work) -> [f64; 3] {
        if self.window.is_none() && self.state_reads == 0.0 {
            return [work.pairs, work.kv_reads, work.samples].map(|count| count as f64);
        }
        [
            work.pairs as f64 - self.windowed_pairs * work.pairs_past_window as f64,
            work.kv_reads as f64 - self.windowed_reads * work.reads_past_window as f64
                + self.state_reads * work.state_moves() as f64,
            work.samples as f64,
        ]
    }
}
