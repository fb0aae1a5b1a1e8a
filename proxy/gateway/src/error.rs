//! Why a request got no answer, in terms that both APIs can map to their own statuses.

use brim_batcher::Refusal;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Invalid,
    TooLarge,
    PromptTooLong,
    UnknownModel,
    NotFound,
    Unauthorized,
    NotAdmin,
    Forbidden,
    TimedOut,
    Crowded,
    QueueFull,
    /// These three have the seconds after which to try again.
    Overloaded(u64),
    RateLimited(u64),
    OverBudget(u64),
    Expired,
    LedgerFailing,
    Failed,
    Stopping,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: Kind,
    /// The request's field at fault.
    pub field: Option<String>,
    pub message: String,
}

impl Error {
    pub fn new(kind: Kind, message: impl Into<String>) -> Self {
        Self {
            kind,
            field: None,
            message: message.into(),
        }
    }

    pub fn in_field(kind: Kind, field: &str, problem: impl std::fmt::Display) -> Self {
        Self {
            kind,
            field: Some(field.into()),
            message: format!("{field}: {problem}"),
        }
    }

    pub fn invalid(field: &str, problem: impl std::fmt::Display) -> Self {
        Self::in_field(Kind::Invalid, field, problem)
    }

    pub fn stopping() -> Self {
        Self::new(Kind::Stopping, "the server is stopping")
    }

    pub fn crowded(connections: usize) -> Self {
        Self::new(
            Kind::Crowded,
            format!(
                "the server is at its limit of {connections} connections, server.max_connections"
            ),
        )
    }

    pub fn refused(field: &str, refusal: Refusal) -> Self {
        match refusal {
            Refusal::QueueFull { .. } => Self::new(Kind::QueueFull, refusal.to_string()),
            Refusal::Overloaded { overdue } => {
                Self::new(Kind::Overloaded(overdue.as_secs() + 1), refusal.to_string())
            }
            Refusal::PastContext { .. } | Refusal::PastPool { .. } => {
                Self::in_field(Kind::PromptTooLong, field, refusal)
            }
            Refusal::Empty | Refusal::UnknownToken { .. } => Self::invalid(field, refusal),
        }
    }
}

/// NaN is within no range.
pub fn within<T: PartialOrd + std::fmt::Display>(
    field: &str,
    value: Option<T>,
    range: impl std::ops::RangeBounds<T>,
    in_words: &str,
) -> Result<Option<T>, Error> {
    match value {
        Some(value) if !range.contains(&value) => Err(Error::invalid(
            field,
            format!("must be {in_words}, not {value}"),
        )),
        _ => Ok(value),
    }
}
