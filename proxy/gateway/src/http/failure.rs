//! Errors in OpenAI's shape.

use axum::Json;
use axum::http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::error::{Error, Kind};

fn status_and_code(kind: Kind) -> (StatusCode, Option<&'static str>) {
    match kind {
        Kind::Invalid => (StatusCode::BAD_REQUEST, None),
        Kind::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, None),
        Kind::PromptTooLong => (StatusCode::BAD_REQUEST, Some("context_length_exceeded")),
        Kind::UnknownModel => (StatusCode::NOT_FOUND, Some("model_not_found")),
        Kind::QueueFull => (StatusCode::TOO_MANY_REQUESTS, Some("queue_full")),
        Kind::Unauthorized | Kind::NotAdmin => (StatusCode::UNAUTHORIZED, Some("invalid_api_key")),
        Kind::Forbidden => (StatusCode::FORBIDDEN, Some("forbidden")),
        Kind::TimedOut => (StatusCode::REQUEST_TIMEOUT, None),
        Kind::Crowded => (
            StatusCode::SERVICE_UNAVAILABLE,
            Some("too_many_connections"),
        ),
        Kind::RateLimited(_) => (StatusCode::TOO_MANY_REQUESTS, Some("rate_limit_exceeded")),
        Kind::OverBudget(_) => (StatusCode::TOO_MANY_REQUESTS, Some("insufficient_quota")),
        Kind::Overloaded(_) => (StatusCode::TOO_MANY_REQUESTS, Some("overloaded")),
        Kind::Expired => (StatusCode::SERVICE_UNAVAILABLE, Some("queue_timeout")),
        Kind::NotFound => (StatusCode::NOT_FOUND, Some("not_found")),
        Kind::LedgerFailing => (StatusCode::SERVICE_UNAVAILABLE, Some("ledger_failing")),
        Kind::Failed => (StatusCode::INTERNAL_SERVER_ERROR, None),
        Kind::Stopping => (StatusCode::SERVICE_UNAVAILABLE, None),
    }
}

pub fn body(error: &Error) -> Value {
    let (status, code) = status_and_code(error.kind);
    let class = match status {
        StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
        _ if status.is_server_error() => "server_error",
        _ => "invalid_request_error",
    };
    json!({"error": {"message": error.message, "type": class, "param": error.field, "code": code}})
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let advice = match self.kind {
            Kind::QueueFull
            | Kind::Expired
            | Kind::LedgerFailing
            | Kind::Crowded
            | Kind::Stopping => Some([(RETRY_AFTER, "1".into())]),
            Kind::Overloaded(seconds) | Kind::RateLimited(seconds) | Kind::OverBudget(seconds) => {
                Some([(RETRY_AFTER, seconds.to_string())])
            }
            Kind::Unauthorized => Some([(WWW_AUTHENTICATE, "Bearer".into())]),
            Kind::NotAdmin => Some([(WWW_AUTHENTICATE, "Basic realm=\"brim\"".into())]),
            _ => None,
        };
        (status_and_code(self.kind).0, advice, Json(body(&self))).into_response()
    }
}

/// A fault in the HTTP request itself, before it reaches the service.
fn rejection(status: StatusCode, message: String) -> Response {
    (status, Json(body(&Error::new(Kind::Invalid, message)))).into_response()
}

pub async fn no_route(method: Method, uri: Uri) -> Response {
    let path = uri.path();
    let hint = match path {
        "/" | "/metrics" | "/profile" => "it is at the address in server.admin",
        _ => "an OpenAI client's base URL should end in /v1",
    };
    let message = format!("there is no route {method} {path}; {hint}");
    rejection(StatusCode::NOT_FOUND, message)
}

pub async fn wrong_method(method: Method, uri: Uri) -> Response {
    rejection(
        StatusCode::METHOD_NOT_ALLOWED,
        format!("{} does not take {method}", uri.path()),
    )
}
