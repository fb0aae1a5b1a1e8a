//! What bounds a batch.

use std::time::Duration;

use crate::work::Work;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BatchLimits {
    pub sequences: usize,
    pub step_tokens: usize,
    pub kv_positions: usize,
    /// `None` if the model has no windowed layer.
    pub window_positions: Option<usize>,
    /// `None` if it has no recurrent layer.
    pub states: Option<usize>,
    pub step_time: Duration,
}

impl BatchLimits {
    /// How many times `work` the pools hold, if each of its chunks grows by `growth` positions.
    pub fn copies_in_pools(&self, work: Work, growth: f64) -> f64 {
        let room =
            |pool: Option<usize>, used: f64| pool.map_or(f64::INFINITY, |size| size as f64 / used);
        let held = work.kv_reads as f64 + growth * work.chunks as f64;
        room(Some(self.kv_positions), held)
            .min(room(self.window_positions, work.window_reads() as f64))
            .min(room(self.states, work.chunks as f64))
    }
}
