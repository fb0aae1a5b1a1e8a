//! The routes of the HTTP addresses: the APIs, the operator's pages and the health probes.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::CONNECTION;
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::{from_fn, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use brim_backend::{Error, ErrorKind};
use serde_json::json;

use crate::gateway::Gateway;
use crate::listener::{Routes, too_many_connections};
use crate::openai::{self, ApiError};
use crate::{admin, anthropic, body, cors};

pub fn routes(gateway: &Arc<Gateway>, with_admin: bool) -> Routes {
    let routes = openai::routes(gateway).merge(admin::routes_beside_api(gateway, with_admin));
    let routes = routes.merge(anthropic::routes(gateway));
    let Routes { usual, over_limit } = with_health(gateway, routes);
    let cors = || from_fn_with_state(gateway.clone(), cors::allow);
    Routes {
        usual: usual
            .layer(from_fn(anthropic::reshape_errors))
            .layer(cors()),
        over_limit: over_limit
            .layer(from_fn(anthropic::reshape_errors))
            .layer(cors()),
    }
}

pub fn admin_routes(gateway: &Arc<Gateway>, is_private: bool) -> Routes {
    with_health(gateway, admin::routes(gateway, is_private))
}

/// A probe is answered even when there are too many connections.
fn with_health(gateway: &Arc<Gateway>, routes: Router<Arc<Gateway>>) -> Routes {
    let probe = |check: fn(&Gateway) -> Result<(), Error>| {
        get(move |State(gateway): State<Arc<Gateway>>| async move {
            check(&gateway)?;
            Ok::<_, ApiError>(Json(json!({"status": "ok"})))
        })
    };
    let health = Router::new()
        .route("/health", probe(Gateway::check_ready))
        .route("/health/live", probe(Gateway::check_live));
    let refuse = async |State(gateway): State<Arc<Gateway>>, request: Request| {
        body::discard(request.into_body().into_data_stream());
        let error = too_many_connections(gateway.settings().limits.connections);
        ([(CONNECTION, "close")], ApiError::from(error))
    };
    Routes {
        usual: (routes.merge(health.clone()).fallback(no_route))
            .method_not_allowed_fallback(wrong_method)
            .with_state(gateway.clone()),
        over_limit: health.fallback(refuse).with_state(gateway.clone()),
    }
}

/// A fault in the HTTP request itself, before it reaches an API.
fn rejection(status: StatusCode, message: String) -> Response {
    (
        status,
        ApiError::from(Error::new(ErrorKind::Invalid, message)),
    )
        .into_response()
}

async fn no_route(method: Method, uri: Uri) -> Response {
    let path = uri.path();
    let hint = match admin::PATHS.contains(&path) {
        true => "it is at the address in server.admin",
        false => "an OpenAI client's base URL should end in /v1",
    };
    let message = format!("there is no route {method} {path}; {hint}");
    rejection(StatusCode::NOT_FOUND, message)
}

async fn wrong_method(method: Method, uri: Uri) -> Response {
    rejection(
        StatusCode::METHOD_NOT_ALLOWED,
        format!("{} does not take {method}", uri.path()),
    )
}
