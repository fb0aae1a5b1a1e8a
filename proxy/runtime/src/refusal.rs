//! The batcher's refusals as errors for the client.

use brim_backend::{Error, ErrorKind};
use brim_batcher::Refusal;

/// `field` is the request's field that holds the prompt.
pub fn refused(field: &str, refusal: Refusal) -> Error {
    match refusal {
        Refusal::QueueFull { .. } => Error::new(ErrorKind::QueueFull, refusal.to_string()),
        Refusal::Overloaded { overdue } => Error::new(
            ErrorKind::Overloaded(overdue.as_secs() + 1),
            refusal.to_string(),
        ),
        Refusal::PastContext { .. } | Refusal::PastPool { .. } => {
            Error::in_field(ErrorKind::PromptTooLong, field, refusal)
        }
        Refusal::Empty | Refusal::UnknownToken { .. } => Error::invalid(field, refusal),
    }
}
