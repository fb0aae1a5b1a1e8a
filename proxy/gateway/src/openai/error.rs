//! Errors in OpenAI's shape.

use axum::http::StatusCode;
use axum::http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use brim_backend::{Error, ErrorKind};
use serde_json::{Value, json};

/// An error that can be an HTTP response.
pub struct ApiError(Error);

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

pub fn status_and_code(kind: ErrorKind) -> (StatusCode, Option<&'static str>) {
    match kind {
        ErrorKind::Invalid => (StatusCode::BAD_REQUEST, None),
        ErrorKind::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, None),
        ErrorKind::PromptTooLong => (StatusCode::BAD_REQUEST, Some("context_length_exceeded")),
        ErrorKind::UnknownModel => (StatusCode::NOT_FOUND, Some("model_not_found")),
        ErrorKind::QueueFull => (StatusCode::TOO_MANY_REQUESTS, Some("queue_full")),
        ErrorKind::Unauthorized | ErrorKind::NotAdmin => {
            (StatusCode::UNAUTHORIZED, Some("invalid_api_key"))
        }
        ErrorKind::Forbidden => (StatusCode::FORBIDDEN, Some("forbidden")),
        ErrorKind::TimedOut => (StatusCode::REQUEST_TIMEOUT, None),
        ErrorKind::TooManyConnections => (
            StatusCode::SERVICE_UNAVAILABLE,
            Some("too_many_connections"),
        ),
        ErrorKind::RateLimited(_) => (StatusCode::TOO_MANY_REQUESTS, Some("rate_limit_exceeded")),
        ErrorKind::OverBudget(_) => (StatusCode::TOO_MANY_REQUESTS, Some("insufficient_quota")),
        ErrorKind::Overloaded(_) => (StatusCode::TOO_MANY_REQUESTS, Some("overloaded")),
        ErrorKind::Expired => (StatusCode::SERVICE_UNAVAILABLE, Some("queue_timeout")),
        ErrorKind::NotFound => (StatusCode::NOT_FOUND, Some("not_found")),
        ErrorKind::LedgerFailing => (StatusCode::SERVICE_UNAVAILABLE, Some("ledger_failing")),
        ErrorKind::Failed => (StatusCode::INTERNAL_SERVER_ERROR, None),
        ErrorKind::Stopping => (StatusCode::SERVICE_UNAVAILABLE, None),
        ErrorKind::Upstream { status, .. } => (
            StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY),
            Some("upstream_error"),
        ),
    }
}

pub fn body(error: &Error) -> Value {
    if let Some(verbatim) = &error.verbatim {
        return (**verbatim).clone();
    }
    let (status, code) = status_and_code(error.kind);
    let class = match status {
        StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
        _ if status.is_server_error() => "server_error",
        _ => "invalid_request_error",
    };
    json!({"error": {"message": error.message, "type": class, "param": error.field, "code": code}})
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let error = self.0;
        let advice = match error.kind {
            ErrorKind::QueueFull
            | ErrorKind::Expired
            | ErrorKind::LedgerFailing
            | ErrorKind::TooManyConnections
            | ErrorKind::Stopping => Some([(RETRY_AFTER, "1".into())]),
            ErrorKind::Overloaded(seconds)
            | ErrorKind::RateLimited(seconds)
            | ErrorKind::Upstream {
                retry_after: Some(seconds),
                ..
            }
            | ErrorKind::OverBudget(seconds) => Some([(RETRY_AFTER, seconds.to_string())]),
            ErrorKind::Unauthorized => Some([(WWW_AUTHENTICATE, "Bearer".into())]),
            ErrorKind::NotAdmin => Some([(WWW_AUTHENTICATE, "Basic realm=\"brim\"".into())]),
            _ => None,
        };
        let (status, body) = (status_and_code(error.kind).0, Json(body(&error)));
        // The error rides along, so that another API can put it in its own shape.
        (status, advice, Extension(error), body).into_response()
    }
}
