//! How a request ended, as the metrics and the ledger name it.

use brim_backend::ErrorKind;
use brim_ledger::Refusal;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Stop,
    Length,
    Cancelled,
    /// The client stopped reading.
    Stalled,
    Refused,
    /// It waited too long in the queue.
    Expired,
    Invalid,
    Failed,
}

impl Outcome {
    pub(crate) const NAMES: [&str; 8] = [
        "stop",
        "length",
        "cancelled",
        "stalled",
        "refused",
        "expired",
        "invalid",
        "failed",
    ];

    pub(crate) fn is_answer(self) -> bool {
        matches!(self, Self::Stop | Self::Length)
    }

    /// Whether the caller gave the request up.
    pub(crate) fn is_callers_doing(self) -> bool {
        matches!(self, Self::Cancelled | Self::Stalled)
    }

    pub(crate) fn refusal(self, error: Option<ErrorKind>) -> Option<Refusal> {
        match error.filter(|_| self == Self::Refused)? {
            ErrorKind::RateLimited(_) | ErrorKind::OverBudget(_) => Some(Refusal::Quota),
            ErrorKind::QueueFull | ErrorKind::Overloaded(_) | ErrorKind::Upstream { .. } => {
                Some(Refusal::Overload)
            }
            ErrorKind::LedgerFailing | ErrorKind::Stopping => Some(Refusal::Unavailable),
            _ => None,
        }
    }

    pub(crate) fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}
