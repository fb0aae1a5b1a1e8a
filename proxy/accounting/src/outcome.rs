//! How a request ended, as the metrics and the ledger name it.

use brim_backend::ErrorKind;
use brim_ledger::Cause;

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

    /// `is_late` says whether its first token came, or would have come, after its target.
    pub(crate) fn cause(self, error: Option<ErrorKind>, is_late: bool) -> Option<Cause> {
        if self.is_callers_doing() {
            return is_late.then_some(Cause::Late);
        }
        match error.filter(|_| self == Self::Refused)? {
            ErrorKind::RateLimited(_) | ErrorKind::OverBudget(_) => Some(Cause::Quota),
            ErrorKind::QueueFull | ErrorKind::Overloaded(_) | ErrorKind::Upstream { .. } => {
                Some(Cause::Overload)
            }
            ErrorKind::LedgerFailing | ErrorKind::Stopping => Some(Cause::Unavailable),
            _ => None,
        }
    }

    pub(crate) fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}
