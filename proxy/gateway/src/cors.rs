//! Lets pages on the listed origins call the API from a browser, by the Fetch standard's CORS protocol.
//!
//! No response allows credentials. A page sends its key as a header, which needs none.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use axum::extract::{Request, State};
use axum::http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN,
    ACCESS_CONTROL_EXPOSE_HEADERS, ACCESS_CONTROL_MAX_AGE, ACCESS_CONTROL_REQUEST_HEADERS,
    ACCESS_CONTROL_REQUEST_METHOD, ORIGIN, VARY,
};
use axum::http::{HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use brim_backend::{Error, ErrorKind};
use url::{Position, Url};

use crate::admin;
use crate::gateway::Gateway;
use crate::openai::ApiError;

const ANY: &str = "*";
/// The longest that Chromium keeps a preflight's answer.
const PREFLIGHT_SECONDS: &str = "7200";

/// An origin as a browser writes it, or `*`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CorsOrigin(String);

impl CorsOrigin {
    /// Capitals, a default port and a last slash are dropped, since a browser sends none.
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim();
        if text == ANY {
            return Ok(Self(ANY.into()));
        }
        let url = Url::parse(text).ok().filter(Url::has_host);
        let url = url.with_context(|| {
            format!("{text:?} is not an origin, such as \"https://app.example.com\", or \"*\"")
        })?;
        let host = &url[Position::BeforeHost..Position::AfterPort];
        let origin = format!("{}://{host}", url.scheme());
        ensure!(
            !host.contains(['*', ',']),
            "{text:?} is a pattern; list each origin, or use \"*\" for all"
        );
        ensure!(
            url.as_str().trim_end_matches('/') == origin,
            "{text:?} has more than a scheme, a host and a port; use {origin:?}"
        );
        Ok(Self(origin))
    }
}

/// It is outside the check of the key, since a preflight has none and a page must read a 401.
pub async fn allow(State(gateway): State<Arc<Gateway>>, request: Request, next: Next) -> Response {
    let settings = gateway.settings();
    let listed = &settings.limits.cors_origins;
    if listed.is_empty() || admin::PATHS.contains(&request.uri().path()) {
        return next.run(request).await;
    }
    let origin = request.headers().get(ORIGIN).cloned();
    let is_preflight = request.method() == Method::OPTIONS
        && origin.is_some()
        && (request.headers()).contains_key(ACCESS_CONTROL_REQUEST_METHOD);
    let allowed = origin.filter(|origin| listed.iter().any(|one| one.0 == ANY || one.0 == *origin));
    let mut response = match (is_preflight, &allowed) {
        (true, Some(_)) => preflight(&request),
        (true, None) => {
            let message = "this page's origin is not in server.cors_origins";
            ApiError::from(Error::new(ErrorKind::Forbidden, message)).into_response()
        }
        (false, _) => next.run(request).await,
    };
    let headers = response.headers_mut();
    headers.append(VARY, ORIGIN.into());
    if let Some(origin) = allowed {
        let exposed = HeaderValue::from_static("x-request-id, retry-after, www-authenticate");
        headers.insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(ACCESS_CONTROL_EXPOSE_HEADERS, exposed);
    }
    response
}

/// It allows whatever headers are asked for: clients add their own, and `*` leaves out `Authorization`.
fn preflight(request: &Request) -> Response {
    let fixed = [
        (ACCESS_CONTROL_ALLOW_METHODS, "GET, POST, DELETE"),
        (ACCESS_CONTROL_MAX_AGE, PREFLIGHT_SECONDS),
        (VARY, "access-control-request-headers"),
    ];
    let asked = request.headers().get(ACCESS_CONTROL_REQUEST_HEADERS);
    let asked = asked.map(|names| [(ACCESS_CONTROL_ALLOW_HEADERS, names.clone())]);
    (StatusCode::NO_CONTENT, fixed, asked, ()).into_response()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_origin_is_kept_as_a_browser_writes_it() {
        for (typed, sent) in [
            (" HTTPS://App.Example.com:443/", "https://app.example.com"),
            ("http://localhost:3000", "http://localhost:3000"),
            ("http://[::1]:3000/", "http://[::1]:3000"),
            ("https://bücher.example", "https://xn--bcher-kva.example"),
            ("chrome-extension://abc", "chrome-extension://abc"),
        ] {
            assert_eq!(CorsOrigin::parse(typed).unwrap().0, sent);
        }
    }

    #[test]
    fn what_no_browser_would_send_is_refused_with_its_cause() {
        for (typed, cause) in [
            ("", "not an origin"),
            ("null", "not an origin"),
            ("app.example.com", "not an origin"),
            ("localhost:3000", "not an origin"),
            ("https://*.example.com", "a pattern"),
            ("https://a.example/chat", "use \"https://a.example\""),
            ("https://me@a.example", "use \"https://a.example\""),
        ] {
            let error = CorsOrigin::parse(typed).unwrap_err().to_string();
            assert!(error.contains(cause), "{typed}: {error}");
        }
    }
}
