//! What accounting is told about the server.

use std::sync::Arc;

use brim_meter::{BatchLimits, Prices, Targets};
use brim_step::Handshake;

use crate::reporter::{Estimates, SchedulerStats};

/// The model and the device, as they are at start-up.
pub struct Deployment {
    pub model: String,
    pub engine: Handshake,
    pub estimates: Estimates,
    pub scheduler: SchedulerStats,
    /// Each reason why a step may take no more work: its label, and its words for the dashboard.
    pub step_limits: Vec<(&'static str, &'static str)>,
}

/// What a reload can change.
pub struct Settings {
    pub prices: Prices,
    /// The batching policy's name.
    pub policy: &'static str,
    /// For requests that bring none.
    pub targets: Targets,
    /// What bounds the full batch behind `full_batch_cost`.
    pub batch_limits: BatchLimits,
    pub tenants: Vec<Arc<str>>,
    /// Whether to refuse new requests while the ledger can't be written.
    pub needs_ledger: bool,
}
