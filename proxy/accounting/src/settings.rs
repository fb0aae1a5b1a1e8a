//! What accounting is told about the server and its models.

use brim_meter::{BatchLimits, Prices, Targets, TimeSource};
use brim_step::{Capacity, Ceilings, ModelShape, Precision};

use crate::account::Account;

/// For the whole server. A reload can change it.
#[derive(Default)]
pub struct Settings {
    pub tenants: Vec<Account>,
    /// Whether to refuse new requests while the ledger can't be written.
    pub needs_ledger: bool,
}

/// One model on one device, as far as they are known.
#[derive(Clone, Debug)]
pub struct Deployment {
    pub model: String,
    /// Which of the server's devices or upstreams it is on. `None` for its first local device.
    pub place: Option<String>,
    pub device: String,
    pub is_gpu: bool,
    /// What runs it, as a sentence, and whether that is a fallback.
    pub runs_on: Option<(String, bool)>,
    pub shape: ModelShape,
    /// Only brim's own engine tells it.
    pub precision: Option<Precision>,
    /// What an upstream doesn't tell of it is assumed.
    pub capacity: Option<Capacity>,
    /// With where they come from.
    pub peaks: Option<(Ceilings, &'static str)>,
    pub time_source: TimeSource,
    /// The commit of the model's files, and the branch, tag or commit that was asked for.
    pub revision: Option<String>,
    pub asked_revision: Option<String>,
    /// Each reason why a step may take no more work: its label, and its words for the dashboard.
    pub step_limits: Vec<(&'static str, &'static str)>,
}

impl Deployment {
    /// Before anything is known but the names.
    pub fn named(model: &str, place: Option<String>, device: &str) -> Self {
        Self {
            model: model.into(),
            place,
            device: device.into(),
            is_gpu: false,
            runs_on: None,
            shape: ModelShape::UNKNOWN,
            precision: None,
            capacity: None,
            peaks: None,
            time_source: TimeSource::Measured,
            revision: None,
            asked_revision: None,
            step_limits: Vec::new(),
        }
    }
}

/// For one model on one device. A reload can change them.
#[derive(Clone, Copy)]
pub struct Terms {
    pub prices: Prices,
    /// The batching policy's name.
    pub policy: &'static str,
    /// For requests that bring none.
    pub targets: Targets,
    /// What bounds the full batch behind `full_batch_cost`.
    pub batch_limits: BatchLimits,
}
