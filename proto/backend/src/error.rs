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
    /// An upstream's own refusal or failure, or the lack of an answer from it.
    Upstream {
        status: u16,
        retry_after: Option<u64>,
    },
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    /// The request's field at fault.
    pub field: Option<String>,
    pub message: String,
    /// An upstream's error as it sent it, for a client of the same API.
    pub verbatim: Option<Box<serde_json::Value>>,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            field: None,
            message: message.into(),
            verbatim: None,
        }
    }

    pub fn in_field(kind: ErrorKind, field: &str, problem: impl std::fmt::Display) -> Self {
        Self {
            field: Some(field.into()),
            ..Self::new(kind, format!("{field}: {problem}"))
        }
    }

    pub fn invalid(field: &str, problem: impl std::fmt::Display) -> Self {
        Self::in_field(ErrorKind::Invalid, field, problem)
    }

    pub fn expired() -> Self {
        let message =
            "the request waited longer than batching.max_queue_ms for its turn; try again later";
        Self::new(ErrorKind::Expired, message)
    }

    pub fn stalled(reader_timeout: std::time::Duration) -> Self {
        let message =
            format!("the client read nothing for {reader_timeout:?}, so its request was dropped");
        Self::new(ErrorKind::Failed, message)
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
