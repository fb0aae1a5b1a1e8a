//! Keys, classes, targets, overload and reloads.

mod budgets;

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use brim_accounting::{Quota, ServiceTier};
use brim_batcher::{Overload, Policy};
use serde_json::{Value, json};

use crate::rig::*;

async fn send(server: &Server, headers: &[(&str, &str)], more: Value) -> reqwest::Response {
    let request = client()
        .post(format!("{}{TEXT}", server.http))
        .json(&completion(more));
    headers
        .iter()
        .fold(request, |request, &(name, value)| {
            request.header(name, value)
        })
        .send()
        .await
        .unwrap()
}

#[tokio::test]
async fn a_key_names_the_tenant_and_a_reload_changes_the_keys() {
    let mut plan = Plan::default();
    plan.settings.access = tenants(&["a\"b"]);
    let mut settings = plan.settings.clone();
    let server = plan.start(&[]).await;
    let status = async |key| {
        send(&server, &[("authorization", key)], json!({}))
            .await
            .status()
            .as_u16()
    };
    assert_eq!(
        [
            status("bearer a\"b").await,
            status("Bearer two").await,
            status("a\"b").await
        ],
        [200, 401, 401]
    );
    assert_eq!(
        server.metric("requests_total", &["a\\\"b", "stop"]).await,
        1.0
    );
    assert!(server.metric("cost_usd_total", &["a\\\"b"]).await > 0.0);

    server
        .reloads
        .unbounded_send(Err(anyhow::anyhow!("a bad file")))
        .unwrap();
    server.until_metric("config_reload_failed", &[], 1.0).await;
    assert_eq!(status("Bearer a\"b").await, 200);
    settings.access = tenants(&["two"]);
    server.reloads.unbounded_send(Ok(settings)).unwrap();
    server.until_metric("config_reload_failed", &[], 0.0).await;
    assert_eq!(
        [status("Bearer a\"b").await, status("Bearer two").await],
        [401, 200]
    );
}

#[tokio::test]
async fn headers_set_a_requests_targets_and_service_tier_its_class() {
    let server = start(&[]).await;
    for (ttft, met) in [("600000", true), ("0.001", false)] {
        let answer: Value = send(&server, &[("X-SLO-TTFT-ms", ttft)], json!({}))
            .await
            .json()
            .await
            .unwrap();
        assert_eq!(answer["usage"]["receipt"]["targets_met"], met);
    }
    for bad in ["0", "-1", "NaN", "1s", "1e30", ""] {
        let answer: Value = send(&server, &[("x-slo-tpot-ms", bad)], json!({}))
            .await
            .json()
            .await
            .unwrap();
        assert_eq!(answer["error"]["param"], "x-slo-tpot-ms", "{bad}");
    }
    for (tier, class) in [
        ("flex", "flex"),
        ("Priority", "priority"),
        ("fast", "priority"),
        ("ultrafast", "priority"),
        ("auto", "default"),
        ("scale", "default"),
        ("default", "default"),
    ] {
        assert_eq!(
            server
                .ok(TEXT, completion(json!({"service_tier": tier})))
                .await["service_tier"],
            class
        );
    }
    assert_eq!(
        server
            .refusal(TEXT, completion(json!({"service_tier": "gold"})), 400)
            .await["param"],
        "service_tier"
    );
}

#[tokio::test]
async fn overload_is_a_429_and_too_long_a_wait_is_a_503() {
    for (overload, status) in [(Overload::Refuse, 429), (Overload::Queue, 503)] {
        let mut plan = Plan::default();
        let batching = &mut plan.settings.batching;
        (
            batching.overload,
            batching.max_sequences,
            batching.max_queue_time,
        ) = (overload, 1, Duration::from_secs(1));
        let server = plan.start(&[]).await;
        *server.script.step_time.lock().unwrap() = Duration::from_millis(20);
        let long = server.spawn(
            TEXT,
            completion(json!({"ignore_eos": true, "max_tokens": 50_000})),
        );
        server.until_step(20).await;
        let response = send(&server, &[("x-slo-ttft-ms", "200")], json!({})).await;
        assert_eq!(response.status(), status);
        assert!(
            response.headers()["retry-after"]
                .to_str()
                .unwrap()
                .parse::<u64>()
                .unwrap()
                >= 1
        );
        assert!(server.metric("steps_total", &["demand"]).await >= 19.0);
        long.abort();
    }
}

#[tokio::test]
async fn a_reload_changes_batching_and_prices_under_open_requests() {
    let mut plan = Plan::default();
    plan.settings.batching.policy = Policy::Serial;
    let mut settings = plan.settings.clone();
    let server = plan.start(&[]).await;
    *server.script.step_time.lock().unwrap() = Duration::from_millis(5);
    server.script.hold_at.store(20, SeqCst);
    let body = completion(json!({"ignore_eos": true, "max_tokens": 40}));
    let requests = [(); 3].map(|()| server.spawn(TEXT, body.clone()));
    server.until_step(20).await;
    (settings.batching.policy, settings.prices.usd_per_hour) = (Policy::Adaptive, 0.0);
    server.reloads.unbounded_send(Ok(settings)).unwrap();
    until("the policy changed", async || {
        server.metrics().await.contains("policy=\"adaptive\"")
    })
    .await;
    server.script.hold_at.store(0, SeqCst);

    let mut costs = Vec::new();
    for request in requests {
        let usage = request.await.unwrap()["usage"].take();
        assert_eq!(usage["completion_tokens"], 40);
        costs.push(usage["cost"].as_f64().unwrap());
    }
    assert!(server.script.steps.load(SeqCst) < 120);
    assert_eq!(
        costs.iter().filter(|&&cost| cost > 0.0).count(),
        1,
        "only steps before the change cost anything"
    );
}

#[tokio::test]
async fn a_limit_that_a_reload_loosens_or_tightens_applies_to_the_next_request() {
    let quota = |change: fn(&mut Quota)| {
        let mut quota = Quota::default();
        change(&mut quota);
        quota
    };
    let mut plan = Plan::default();
    plan.settings.access = tenants(&["one"]);
    let mut settings = plan.settings.clone();
    let server = plan.start(&[]).await;
    let changes = [
        (quota(|q| q.requests_per_minute = Some(0.1)), [200, 429]),
        (quota(|q| q.requests_per_minute = Some(6e3)), [200, 200]),
        (quota(|q| q.max_concurrent = Some(0)), [429, 429]),
        (quota(|q| q.max_concurrent = Some(1)), [200, 200]),
        (quota(|q| q.max_usd_per_month = Some(1e-12)), [429, 429]),
        (quota(|q| q.max_usd_per_month = Some(1e3)), [200, 200]),
        (
            quota(|q| q.classes = Some(vec![ServiceTier::Flex])),
            [403, 403],
        ),
    ];
    for (seconds, (quota, statuses)) in (1000..).zip(changes) {
        settings.access.accounts.get_mut("one").unwrap().quota = quota.clone();
        settings.batching.targets.ttft = Duration::from_secs(seconds);
        server.reloads.unbounded_send(Ok(settings.clone())).unwrap();
        (server.until_metric("target_seconds", &["ttft"], seconds as f64)).await;
        for status in statuses {
            let key = [("authorization", "Bearer one")];
            let response = send(&server, &key, json!({"service_tier": "fast"})).await;
            assert_eq!(response.status(), status, "{quota:?}");
        }
    }
}

#[tokio::test]
async fn flex_requests_are_left_out_of_attainment_whether_served_or_refused() {
    let mut plan = Plan::default();
    plan.settings.access = tenants(&["one"]);
    let account = plan.settings.access.accounts.get_mut("one").unwrap();
    account.quota.requests_per_minute = Some(3.0);
    let server = plan.start(&[]).await;
    for (tier, ttft, status) in [
        ("default", "600000", 200),
        ("flex", "600000", 200),
        ("flex", "0.001", 200),
        ("flex", "600000", 429),
    ] {
        let headers = [("authorization", "Bearer one"), ("x-slo-ttft-ms", ttft)];
        let response = send(&server, &headers, json!({"service_tier": tier})).await;
        assert_eq!(response.status(), status);
    }
    assert_eq!(server.metric("requests_total", &[]).await, 4.0);
    assert_eq!(server.metric("requests_with_targets_total", &[]).await, 1.0);
    assert_eq!(server.metric("requests_on_target_total", &[]).await, 1.0);
    let page = server.get("/").await.text().await.unwrap();
    assert!(page.contains("<b>100%</b> met both"), "{page}");
}
