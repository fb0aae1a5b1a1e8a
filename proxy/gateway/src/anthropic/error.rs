//! Errors in Anthropic's shape, with its statuses.

use axum::body::Body;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::CONTENT_LENGTH;
use axum::middleware::Next;
use axum::response::Response;
use brim_backend::{Error, ErrorKind};
use serde_json::{Value, json};

use super::routes::MESSAGES;
use crate::openai::status_and_code;

const OVERLOADED: u16 = 529;
/// The backends' names for fields that have another name in this API.
const FIELDS: [(&str, &str); 3] = [
    ("stop", "stop_sequences"),
    ("user", "metadata.user_id"),
    ("prompt", "messages"),
];
/// How vLLM, SGLang, llama.cpp and brim say that a prompt does not fit.
const OVERFLOWS: [&str; 3] = ["context length", "context size", "context_length_exceeded"];

/// It wraps the whole router, so it also covers refusals that come before a route is reached.
pub async fn reshape(request: Request, next: Next) -> Response {
    let is_ours = request.uri().path().starts_with(MESSAGES);
    let mut response = next.run(request).await;
    if !is_ours {
        return response;
    }
    let id = response.headers().get("x-request-id").cloned();
    if let Some(error) = response.extensions_mut().remove::<Error>() {
        let status = status(&error, response.status());
        let mut body = body(&error, status);
        body["request_id"] = id.as_ref().and_then(|id| id.to_str().ok()).into();
        *response.status_mut() = status;
        *response.body_mut() = Body::from(body.to_string());
        response.headers_mut().remove(CONTENT_LENGTH);
    }
    if let Some(id) = id {
        response.headers_mut().insert("request-id", id);
    }
    response
}

/// For a failure after a stream has begun.
pub fn event(error: &Error) -> Value {
    body(error, status(error, status_and_code(error.kind).0))
}

/// Anthropic keeps 429 for the caller's own rate limit.
fn status(error: &Error, usual: StatusCode) -> StatusCode {
    match error.kind {
        ErrorKind::QueueFull
        | ErrorKind::Overloaded(_)
        | ErrorKind::Expired
        | ErrorKind::TooManyConnections => StatusCode::from_u16(OVERLOADED).unwrap_or(usual),
        ErrorKind::OverBudget(_) => StatusCode::PAYMENT_REQUIRED,
        _ => usual,
    }
}

fn body(error: &Error, status: StatusCode) -> Value {
    let class = match status.as_u16() {
        401 => "authentication_error",
        402 => "billing_error",
        403 => "permission_error",
        404 => "not_found_error",
        408 | 504 => "timeout_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        OVERLOADED => "overloaded_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    };
    json!({"type": "error", "error": {"type": class, "message": message(error)}})
}

fn message(error: &Error) -> String {
    let renamed = FIELDS.iter().find_map(|(theirs, ours)| {
        let problem = error.message.strip_prefix(theirs)?;
        (error.field.as_deref() == Some(*theirs)).then(|| format!("{ours}{problem}"))
    });
    let message = renamed.unwrap_or_else(|| error.message.clone());
    match is_overflow(error) {
        // Agents compact their history when they read these words.
        true => format!("prompt is too long: {message}"),
        false => message,
    }
}

fn is_overflow(error: &Error) -> bool {
    match error.kind {
        ErrorKind::PromptTooLong => true,
        ErrorKind::Upstream { status: 400, .. } => {
            let said = error.verbatim.as_deref().map(Value::to_string);
            let said = said.as_ref().unwrap_or(&error.message);
            OVERFLOWS.iter().any(|words| said.contains(words))
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_server_a_rate_limit_and_a_budget_are_told_apart() {
        for (kind, code, class) in [
            (ErrorKind::QueueFull, 529, "overloaded_error"),
            (ErrorKind::Overloaded(3), 529, "overloaded_error"),
            (ErrorKind::TooManyConnections, 529, "overloaded_error"),
            (ErrorKind::RateLimited(3), 429, "rate_limit_error"),
            (ErrorKind::OverBudget(3), 402, "billing_error"),
            (ErrorKind::Stopping, 503, "api_error"),
        ] {
            let error = Error::new(kind, "no");
            assert_eq!(status(&error, status_and_code(kind).0), code);
            assert_eq!(event(&error)["error"]["type"], class);
        }
    }
}
