//! Calls from pages on other origins.

use reqwest::{Method, RequestBuilder, Response};
use serde_json::json;

use super::limited;
use crate::rig::*;

const PAGE: &str = "https://app.example.com";

async fn allowing(origins: &[&str]) -> Running {
    let mut config = brim_config::Config::default();
    config.server.cors_origins = Some(origins.iter().map(|&one| one.into()).collect());
    let mut plan = limited(Plan::default(), Default::default());
    plan.settings.limits = brim_config::settings::limits(&config).unwrap();
    plan.start(&[]).await
}

fn from(origin: &str, server: &Server, method: Method, route: &str) -> RequestBuilder {
    let request = client().request(method, format!("{}{route}", server.http));
    request.header("origin", origin)
}

async fn preflight(origin: &str, server: &Server, route: &str) -> Response {
    from(origin, server, Method::OPTIONS, route)
        .header("access-control-request-method", "POST")
        .header("access-control-request-headers", "authorization,x-own")
        .send()
        .await
        .unwrap()
}

fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    let value = response.headers().get(format!("access-control-{name}"))?;
    value.to_str().ok()
}

#[tokio::test]
async fn a_listed_origin_passes_its_preflight_and_reads_answers_streams_and_errors() {
    for listed in ["HTTPS://app.example.com/", "*"] {
        let server = allowing(&["http://localhost:3000", listed]).await;
        let asked = preflight(PAGE, &server, CHAT).await;
        assert_eq!(asked.status(), 204);
        assert_eq!(
            ["origin", "methods", "headers"].map(|name| header(&asked, &format!("allow-{name}"))),
            [PAGE, "GET, POST, DELETE", "authorization,x-own"].map(Some)
        );
        for (route, key, more, status) in [
            (CHAT, "one", json!({}), 200),
            (CHAT, "one", json!({"stream": true}), 200),
            (CHAT, "one", json!({"n": 0}), 400),
            (CHAT, "wrong", json!({}), 401),
            ("/chat/completions", "one", json!({}), 404),
            ("/v1/models", "one", json!({}), 405),
        ] {
            let request = from(PAGE, &server, Method::POST, route).bearer_auth(key);
            let response = request.json(&chat(more)).send().await.unwrap();
            assert_eq!(response.status(), status);
            assert_eq!(header(&response, "allow-origin"), Some(PAGE), "{status}");
            assert_eq!(header(&response, "allow-credentials"), None);
            assert_eq!(response.headers()["vary"], "origin");
            let exposed = header(&response, "expose-headers").unwrap();
            assert!(exposed.contains("x-request-id") && exposed.contains("retry-after"));
        }
    }
}

#[tokio::test]
async fn no_other_origin_is_allowed_and_none_may_read_the_operators_pages() {
    for (listed, origin, route) in [
        (&[][..], PAGE, "/v1/models"),
        (&[PAGE], "https://app.example.com.example", "/v1/models"),
        (&[PAGE], "http://app.example.com", "/v1/models"),
        (&[PAGE], "null", "/v1/models"),
        (&["*"], PAGE, "/"),
        (&["*"], PAGE, "/metrics"),
        (&["*"], PAGE, "/profile"),
    ] {
        let server = allowing(listed).await;
        let request = from(origin, &server, Method::GET, route).bearer_auth("admin");
        let response = request.send().await.unwrap();
        assert_eq!(response.status(), 200);
        for response in [response, preflight(origin, &server, route).await] {
            assert_eq!(header(&response, "allow-origin"), None, "{origin} {route}");
        }
    }
}
