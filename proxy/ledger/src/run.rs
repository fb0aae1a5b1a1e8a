//! A run is one model on one device or upstream replica, for as long as one server has it there.

use brim_meter::{Prices, Profile};

/// Tells one server's runs apart. A file gives them ids of its own.
pub type RunKey = u64;

#[derive(Clone, Debug)]
pub struct About {
    pub model: String,
    pub device: String,
    /// Which of the server's devices or upstreams it runs on; `None` for its first local device.
    pub place: Option<String>,
    /// The commit of the model's files.
    pub revision: Option<String>,
    /// The branch, tag or commit that was asked for.
    pub asked_revision: Option<String>,
    pub prices: Prices,
    /// `None` if the shape or the peaks are not known.
    pub profile: Option<Profile>,
}

/// A run as a commit is to leave it.
#[derive(Clone, Debug)]
pub struct RunRecord {
    pub key: RunKey,
    pub about: About,
    pub started_ms: i64,
    /// `None` while it goes on.
    pub ended_ms: Option<i64>,
}
