//! Why a request got no answer, in terms that each API maps to its own statuses.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    Invalid,
    TooLarge,
    PromptTooLong,
    UnknownModel,
    NotFound,
    Unauthorized,
    NotAdmin,
    Forbidden,
    TimedOut,
    TooManyConnections,
    QueueFull,
    /// This and the next two hold the seconds after which to try again.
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
    pub kind: ErrorKind,
    /// The request's field at fault.
    pub field: Option<String>,
    pub message: String,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            field: None,
            message: message.into(),
        }
    }

    pub fn in_field(kind: ErrorKind, field: &str, problem: impl std::fmt::Display) -> Self {
        Self {
            kind,
            field: Some(field.into()),
            message: format!("{field}: {problem}"),
        }
    }

    pub fn invalid(field: &str, problem: impl std::fmt::Display) -> Self {
        Self::in_field(ErrorKind::Invalid, field, problem)
    }

    pub fn stopping() -> Self {
        Self::new(ErrorKind::Stopping, "the server is stopping")
    }
}

/// Checks that `value`, if given, is in `range`. NaN is in no range.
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
