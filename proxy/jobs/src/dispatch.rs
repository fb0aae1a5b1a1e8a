//! The seam between the runner and whatever answers a line.

use brim_accounting::PendingBooking;
use brim_backend::Error;
use futures::future::BoxFuture;
use serde_json::Value;
use serde_json::value::RawValue;
use tokio_util::sync::CancellationToken;

pub trait Dispatch: Send + Sync {
    fn send(&self, call: Call) -> BoxFuture<'_, Reply>;
}

/// One attempt at one line.
pub struct Call {
    pub tenant: String,
    pub job_id: String,
    pub endpoint: String,
    pub body: Vec<u8>,
    /// Whether spare capacity has been too little for the job's window.
    pub is_at_risk: bool,
    /// The job has expired or been cancelled, so a line that is not sent yet must not be.
    pub closed: CancellationToken,
    /// The job has been cancelled, so a line with no token yet is given up too.
    pub cancelled: CancellationToken,
}

pub enum Reply {
    Answer(Box<RawValue>, Box<PendingBooking>),
    /// With the status and the body that its route would have given.
    Error(Error, u16, Value),
    /// Its job closed first.
    Withdrawn,
}
