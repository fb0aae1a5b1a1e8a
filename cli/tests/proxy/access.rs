//! Which key opens what, and each tenant's limits.

mod cors;

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use brim_accounting::{Quota, ServiceTier};
use brim_gateway::{Access, Role, hash_key};
use brim_grpc::GenerateRequest;
use brim_grpc::inference_client::InferenceClient;
use serde_json::{Value, json};
use tonic::Code;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use crate::rig::*;

/// None, a wrong one, a tenant's, the admin's, and a gateway's with no tenant named.
const KEYS: [&str; 5] = ["", "wrong", "one", "admin", "gateway"];

fn everyone() -> Access {
    let mut access = tenants(&["one", "two"]);
    access.keys.extend([
        (hash_key("admin"), Role::Admin),
        (hash_key("gateway"), Role::Gateway),
    ]);
    access
}

async fn with(server: &Server, key: &str, headers: &[(&str, &str)], more: Value) -> (u16, Value) {
    let mut request = client()
        .post(format!("{}{TEXT}", server.http))
        .bearer_auth(key);
    for &(name, value) in headers {
        request = request.header(name, value);
    }
    let response = request.json(&completion(more)).send().await.unwrap();
    (response.status().as_u16(), response.json().await.unwrap())
}

fn limited(mut plan: Plan, quota: Quota) -> Plan {
    plan.settings.access = everyone();
    plan.settings.access.accounts.get_mut("one").unwrap().quota = quota;
    plan
}

#[tokio::test]
async fn every_route_and_rpc_takes_the_keys_that_it_should() {
    let folder = tempfile::tempdir().unwrap();
    let server = limited(Plan::with_ledger(folder.path()), Quota::default())
        .start(&[])
        .await;
    let (_, answer) = with(&server, "one", &[], json!({})).await;
    let stored = crate::responses::stored_for(&server, "one").await;
    let (open, anyone, admin, tenant) = (
        [200; 5],
        [401, 401, 200, 200, 200],
        [401, 401, 403, 200, 403],
        [401, 401, 200, 403, 403],
    );
    let table = [
        (CHAT, tenant),
        (TEXT, tenant),
        ("/v1/responses", tenant),
        ("/v1/responses/input_tokens", tenant),
        ("/v1/responses/{response_id}", tenant),
        ("/v1/responses/{response_id}/input_items", tenant),
        ("/v1/models", anyone),
        ("/v1/models/{name}", anyone),
        ("/v1/receipts/{id}", [401, 401, 200, 200, 403]),
        ("/v1/budgets", tenant),
        ("/tokenize", anyone),
        ("/detokenize", anyone),
        ("/v1/messages", tenant),
        ("/v1/messages/count_tokens", anyone),
        ("/health", open),
        ("/health/live", open),
        ("/openapi.json", open),
        ("/", admin),
        ("/metrics", [200, 401, 403, 200, 403]),
        ("/profile", admin),
        // The model generates, so a key that gets past the door is told so.
        ("/v1/embeddings", [401, 401, 400, 403, 403]),
        ("/v1/rerank", [401, 401, 400, 403, 403]),
        ("/v2/rerank", [401, 401, 400, 403, 403]),
        ("/rerank", [401, 401, 400, 403, 403]),
        ("/v1/files", [401, 401, 400, 403, 403]),
        ("/v1/files/{id}", [401, 401, 404, 403, 403]),
        ("/v1/files/{id}/content", [401, 401, 404, 403, 403]),
        ("/v1/batches", [401, 401, 400, 403, 403]),
        ("/v1/batches/{id}", [401, 401, 404, 403, 403]),
        ("/v1/batches/{id}/cancel", [401, 401, 404, 403, 403]),
    ];
    let document: Value = server.get("/openapi.json").await.json().await.unwrap();
    assert!(
        document["paths"]
            .as_object()
            .unwrap()
            .keys()
            .eq(table.map(|(route, _)| route))
    );
    for (route, expected) in table {
        let path = route
            .replace("{name}", "owner/model")
            .replace("{response_id}", &stored)
            .replace("{id}", answer["id"].as_str().unwrap());
        for (key, expected) in KEYS.into_iter().zip(expected) {
            let (client, url) = (client(), format!("{}{path}", server.http));
            let request = match document["paths"][route]["post"].is_object() {
                true if route.starts_with("/v1/responses") => {
                    client.post(url).json(&json!({"input": "Hi"}))
                }
                true => client
                    .post(url)
                    .json(&chat(json!({"prompt": "Hi<go>", "tokens": [1]}))),
                false => client.get(url),
            };
            let request = if key.is_empty() {
                request
            } else {
                request.bearer_auth(key)
            };
            assert_eq!(
                request.send().await.unwrap().status(),
                expected,
                "{route} with {key:?}"
            );
        }
    }

    let channel = server.channel().await;
    let (mut client, mut health) = (
        InferenceClient::new(channel.clone()),
        HealthClient::new(channel),
    );
    let codes = [
        Code::Unauthenticated,
        Code::Unauthenticated,
        Code::Ok,
        Code::PermissionDenied,
        Code::PermissionDenied,
    ];
    for (key, expected) in KEYS.into_iter().zip(codes) {
        let prompt = GenerateRequest {
            prompt: "Hi<go>".into(),
            ..Default::default()
        };
        let found = [
            client.generate(keyed(prompt.clone(), key)).await.err(),
            client.generate_stream(keyed(prompt, key)).await.err(),
            health
                .check(keyed(HealthCheckRequest::default(), key))
                .await
                .err(),
            health
                .watch(keyed(HealthCheckRequest::default(), key))
                .await
                .err(),
        ];
        assert_eq!(
            found.map(|error| error.map_or(Code::Ok, |status| status.code())),
            [expected, expected, Code::Ok, Code::Ok]
        );
    }
}

fn keyed<T>(message: T, key: &str) -> tonic::Request<T> {
    let mut request = tonic::Request::new(message);
    if !key.is_empty() {
        request
            .metadata_mut()
            .insert("authorization", format!("Bearer {key}").parse().unwrap());
    }
    request
}

#[tokio::test]
async fn only_a_gateway_names_the_tenant_and_no_tenant_hits_anothers_cache() {
    let server = limited(Plan::default(), Quota::default()).start(&[]).await;
    let long = json!({"prompt": format!("{}<go>", "a".repeat(40))});
    for (key, tenant, status, cached) in [
        ("one", "one", 200, json!(0)),
        ("gateway", "one", 200, json!(32)),
        ("gateway", "two", 200, json!(0)),
        ("gateway", "three", 403, Value::Null),
        ("one", "two", 403, Value::Null),
        ("admin", "two", 403, Value::Null),
    ] {
        let (found, answer) = with(&server, key, &[("x-brim-tenant", tenant)], long.clone()).await;
        assert_eq!(
            (
                found,
                &answer["usage"]["prompt_tokens_details"]["cached_tokens"]
            ),
            (status, &cached),
            "{key} as {tenant}"
        );
    }
}

#[tokio::test]
async fn the_dashboard_shows_single_receipts_only_where_tenants_cant_look() {
    let page = async |url: &str| {
        let request = client().get(url).basic_auth("anyone", Some("admin"));
        request.send().await.unwrap().text().await.unwrap()
    };
    for (access, has_admin_address, shown) in [
        (tenants(&["one"]), false, false),
        (everyone(), false, true),
        (tenants(&["one"]), true, true),
    ] {
        let mut plan = Plan {
            has_admin_address,
            ..Plan::default()
        };
        plan.settings.access = access;
        let folder = tempfile::tempdir().unwrap();
        plan.settings.ledger = Plan::with_ledger(folder.path()).settings.ledger;
        let server = plan.start(&[]).await;
        let (_, answer) = with(&server, "one", &[], json!({"user": "ann"})).await;
        let id = answer["id"].as_str().unwrap();
        let page = page(&format!("{}/?find={id}", server.admin)).await;
        for words in ["Recent receipts", ">ann<", &id["cmpl-".len()..]] {
            assert_eq!(page.contains(words), shown, "{words}");
        }
        assert_eq!(
            server.get("/profile").await.status() == 404,
            has_admin_address
        );
    }
}

#[tokio::test]
async fn a_tenant_gets_only_its_classes_and_no_tighter_a_target_than_it_may() {
    let quota = Quota {
        classes: Some(vec![ServiceTier::Flex]),
        min_tpot: Some(Duration::from_millis(50)),
        ..Quota::default()
    };
    let server = limited(Plan::default(), quota).start(&[]).await;
    assert_eq!(
        with(&server, "one", &[], json!({})).await.1["service_tier"],
        "flex"
    );
    for (key, tier, header, ms, status) in [
        ("one", "flex", "x-slo-tpot-ms", "50", 200),
        ("one", "default", "x-slo-tpot-ms", "50", 403),
        ("one", "flex", "x-slo-tpot-ms", "49", 403),
        ("one", "flex", "x-llm-d-slo-tpot-ms", "49", 403),
        ("two", "priority", "x-llm-d-slo-tpot-ms", "49", 200),
    ] {
        assert_eq!(
            with(&server, key, &[(header, ms)], json!({"service_tier": tier}))
                .await
                .0,
            status,
            "{key} {tier} {header} {ms}"
        );
    }
}

#[tokio::test]
async fn a_tenant_past_its_rate_or_concurrency_gets_a_429_and_others_dont() {
    let quota = Quota {
        requests_per_minute: Some(2.0),
        max_concurrent: Some(1),
        ..Quota::default()
    };
    let server = limited(Plan::default(), quota).start(&[]).await;
    let refusal = async || {
        let (status, answer) = with(&server, "one", &[], json!({})).await;
        assert_eq!(status, 429);
        answer["error"]["message"].to_string()
    };
    server.script.hold_at.store(1, SeqCst);
    let (first, ()) = tokio::join!(with(&server, "one", &[], json!({})), async {
        server.until_step(1).await;
        assert!(refusal().await.contains("max_concurrent of 1"));
        server.script.hold_at.store(0, SeqCst);
    });
    assert_eq!(
        [first.0, with(&server, "one", &[], json!({})).await.0],
        [200, 200]
    );
    assert!(refusal().await.contains("requests_per_minute of 2"));
    assert_eq!(with(&server, "two", &[], json!({})).await.0, 200);
}

#[tokio::test]
async fn a_spent_budget_outlives_a_restart() {
    let folder = tempfile::tempdir().unwrap();
    // It is a tenth of a second of the device.
    let quota = Quota {
        max_usd_per_month: Some(1e-3),
        ..Quota::default()
    };
    for first_status in [200, 429] {
        let server = limited(Plan::with_ledger(folder.path()), quota.clone())
            .start(&[])
            .await;
        *server.script.step_time.lock().unwrap() = Duration::from_millis(101);
        let short = || json!({"max_tokens": 1});
        assert_eq!(with(&server, "one", &[], short()).await.0, first_status);
        assert_eq!(
            with(&server, "one", &[], short()).await.1["error"]["code"],
            "insufficient_quota"
        );
        server.stop().await.unwrap();
    }
}

#[tokio::test]
async fn one_tenants_stalled_uploads_leave_room_for_anothers() {
    use tokio::io::AsyncWriteExt;
    let server = limited(Plan::default(), Quota::default()).start(&[]).await;
    let head =
        "POST /tokenize HTTP/1.1\r\nauthorization: Bearer one\r\ncontent-length: 16000000\r\n\r\n";
    let mut stalled = Vec::new();
    for _ in 0..12 {
        let mut socket = tokio::net::TcpStream::connect(server.http.trim_start_matches("http://"))
            .await
            .unwrap();
        socket
            .write_all(format!("{head}{}", " ".repeat(70_000)).as_bytes())
            .await
            .unwrap();
        stalled.push(socket);
    }
    let large = json!({"other": "a".repeat(100_000)});
    assert_eq!(with(&server, "two", &[], large).await.0, 200);
    let is_still_waiting = |socket: &tokio::net::TcpStream| socket.try_read(&mut [0]).is_err();
    assert!(stalled.iter().all(is_still_waiting));
}

#[tokio::test]
async fn a_reload_cannot_take_away_the_last_tenant_or_the_last_admin_key() {
    for access in [
        Access {
            accounts: Default::default(),
            ..everyone()
        },
        tenants(&["one"]),
    ] {
        let server = limited(Plan::default(), Quota::default()).start(&[]).await;
        let settings = Settings {
            access,
            ..Plan::default().settings
        };
        server.reloads.unbounded_send(Ok(settings)).unwrap();
        until("it is refused", async || {
            let asked = client().get(format!("{}/metrics", server.http));
            let metrics = asked
                .bearer_auth("admin")
                .send()
                .await
                .unwrap()
                .text()
                .await
                .unwrap();
            sum(&metrics, "config_reload_failed", &[]) == Some(1.0)
        })
        .await;
        assert_eq!(with(&server, "", &[], json!({})).await.0, 401);
        assert_eq!(server.get("/profile").await.status(), 401);
    }
}

#[tokio::test]
async fn with_no_key_the_apis_address_gives_the_routers_gauges_and_nothing_else() {
    for has_admin_address in [true, false] {
        let plan = Plan {
            has_admin_address,
            ..Plan::default()
        };
        let server = limited(plan, Quota::default()).start(&[]).await;
        let page = server.metrics().await;
        let series = page.lines().filter(|line| !line.starts_with('#'));
        let names: Vec<_> = series.flat_map(|line| line.split('{').next()).collect();
        let polled = [
            "vllm:cache_config_info",
            "vllm:kv_cache_usage_perc",
            "vllm:num_requests_running",
            "vllm:num_requests_waiting",
        ];
        assert_eq!(names, polled);

        let whole = || client().get(format!("{}/metrics", server.admin));
        let keyless = whole().send().await.unwrap().status();
        assert_eq!(keyless == 401, has_admin_address);
        let whole = whole().bearer_auth("admin").send().await.unwrap();
        let whole = whole.text().await.unwrap();
        assert!(whole.contains("brim_tokens_total") && whole.contains(&page));
    }
}
