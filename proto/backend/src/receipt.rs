//! What a request used and cost, as the client is told.

use serde::Serialize;

#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// Cached tokens included.
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    pub cost: f64,
    pub receipt: Receipt,
}

/// Money is in US dollars.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Receipt {
    pub useful_flops: u64,
    pub wasted_flops: u64,
    pub wasted_flops_by_cause: Waste,
    pub saved_flops: u64,
    pub device_seconds: f64,
    pub joules: f64,
    pub energy_source: &'static str,
    pub serial_cost: f64,
    pub full_batch_cost: f64,
    pub saved_cost: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub charge: Option<f64>,
    pub price_source: &'static str,
    pub queue_ms: f64,
    pub ttft_ms: f64,
    pub tpot_ms: f64,
    pub longest_gap_ms: f64,
    pub targets_met: bool,
    /// Whether the ledger holds it.
    pub recorded: bool,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Waste {
    pub padding: u64,
    pub recomputed: u64,
    pub rejected: u64,
    pub undelivered: u64,
}
