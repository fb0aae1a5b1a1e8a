//! What counts against a budget, and what is admitted under one.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use brim_batcher::Policy;
use brim_meter::Rates;
use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use reqwest::Response;
use serde_json::{Value, json};

use crate::rig::*;
use crate::tokenizers::bytes;

/// The tenant `one` has the budget, and every token is charged a dollar.
fn with_budget(mut plan: Plan, usd: f64) -> Plan {
    let settings = &mut plan.settings;
    settings.batching.policy = Policy::Fixed;
    settings.access = tenants(&["one"]);
    let account = settings.access.accounts.get_mut("one").unwrap();
    account.quota.max_usd_per_day = Some(usd);
    settings.prices.rates = Some(Rates {
        prompt: 1e6,
        cached: 1e6,
        output: 1e6,
        priority: 10.0,
        flex: 1.0,
    });
    plan
}

async fn ask(server: &Server, body: Value) -> Response {
    let route = body.get("messages").map_or(TEXT, |_| CHAT);
    let request = client().post(format!("{}{route}", server.http));
    request.bearer_auth("one").json(&body).send().await.unwrap()
}

fn sized(prompt: usize, output: usize, more: Value) -> Value {
    let body = json!({"prompt": vec![7; prompt], "max_tokens": output, "ignore_eos": true});
    merged(body, &more)
}

async fn assert_over_budget(server: &Server, body: Value) {
    let response = ask(server, body).await;
    assert_eq!(response.status(), 429);
    let error = &response.json::<Value>().await.unwrap()["error"];
    assert_eq!(error["code"], "insufficient_quota", "{error}");
    assert!(error["message"].to_string().contains("max_usd_per_day"));
}

#[tokio::test]
async fn a_caller_who_leaves_pays_for_what_was_computed_and_a_restart_remembers() {
    // In mid-answer, and then in mid-prompt.
    for (prompt, output, at_first, each_step) in [(10, 50_000, 10, 1), (64_000, 1, 0, 64)] {
        let folder = tempfile::tempdir().unwrap();
        let plan = || with_budget(Plan::with_ledger(folder.path()), (prompt + output) as f64);
        let (server, body) = (plan().start(&[]).await, sized(prompt, output, json!({})));
        *server.script.step_time.lock().unwrap() = Duration::from_millis(20);
        tokio::select! {
            response = ask(&server, body.clone()) => panic!("{response:?}"),
            () = server.until_step(3) => {}
        }
        (server.until_metric("requests_total", &["cancelled"], 1.0)).await;
        let computed = at_first + each_step * server.script.steps.load(SeqCst);
        assert_eq!(
            server.metric("charge_usd_total", &[]).await,
            computed as f64
        );
        assert_over_budget(&server, body.clone()).await;
        server.stop().await.unwrap();
        let restarted = plan().start(&[]).await;
        assert_over_budget(&restarted, body).await;
    }
}

#[tokio::test]
async fn a_caller_who_stops_reading_also_pays_for_the_tokens_that_waited() {
    let mut plan = with_budget(Plan::default(), 1e6);
    plan.settings.limits.reader_timeout = Duration::from_secs(1);
    let server = plan.start(&[]).await;
    let body = sized(10, 90_000, json!({"stream": true, "logprobs": 20}));
    let _unread = ask(&server, body).await;
    (server.until_metric("requests_total", &["stalled"], 1.0)).await;
    let computed = server.script.steps.load(SeqCst) as f64;
    assert!(server.metric("tokens_total", &["output"]).await < computed);
    assert_eq!(
        server.metric("charge_usd_total", &[]).await,
        10.0 + computed
    );
}

#[tokio::test]
async fn a_request_that_could_pass_the_budget_is_refused_before_any_step() {
    let server = with_budget(Plan::default(), 100.0).start(&[]).await;
    for body in [
        sized(4, 4, json!({"n": 128})),
        sized(4, 4, json!({"prompt": vec![[7; 4]; 13]})),
        sized(4, 97, json!({})),
        chat(json!({"messages": [{"role": "user", "content": "a".repeat(100)}]})),
        chat(json!({"n": 2})),
        chat(json!({"min_tokens": 200})),
        sized(4, 7, json!({"service_tier": "priority"})),
    ] {
        assert_over_budget(&server, body).await;
    }
    assert_eq!(server.script.steps.load(SeqCst), 0);
    let fits_exactly = sized(4, 24, json!({"n": 4}));
    assert_eq!(ask(&server, fits_exactly).await.status(), 200);
    assert_eq!(server.metric("charge_usd_total", &[]).await, 100.0);
}

#[tokio::test]
async fn with_no_rates_a_request_is_weighed_by_its_cost_alone() {
    // A step takes 2 ms by the model, at a cent a second: 500 steps fit.
    let mut plan = with_budget(Plan::default(), 0.01);
    plan.settings.prices.rates = None;
    let server = plan.start(&[]).await;
    assert_over_budget(&server, sized(4, 20, json!({"n": 128}))).await;
    assert_eq!(ask(&server, sized(4, 20, json!({}))).await.status(), 200);
}

#[tokio::test]
async fn open_requests_hold_their_share_of_the_budget_until_they_end() {
    let server = with_budget(Plan::default(), 100.0).start(&[]).await;
    server.script.hold_at.store(1, SeqCst);
    // Each could cost $33, and will cost $4.
    let one = || ask(&server, completion(json!({"max_tokens": 30})));
    let mut open: FuturesUnordered<_> = (0..10).map(|_| one()).collect();
    for _ in 0..7 {
        let refused = open.next().await.unwrap();
        assert_eq!(refused.status(), 429);
        assert_eq!(refused.headers()["retry-after"], "1");
    }
    server.script.hold_at.store(0, SeqCst);
    while let Some(served) = open.next().await {
        assert_eq!(served.status(), 200);
    }
    assert_eq!(one().await.status(), 200);
}

#[tokio::test]
async fn requests_with_no_max_tokens_run_side_by_side_and_end_where_the_budget_does() {
    let plan = with_budget(Plan::default(), 400.0);
    let server = plan.start(&bytes("Hello")).await;
    let ordinary = chat(json!({}));
    let answer: Value = ask(&server, ordinary.clone()).await.json().await.unwrap();
    assert_eq!(answer["choices"][0]["finish_reason"], "stop");

    // One of these alone would take seconds to spend the budget, so all four are open together.
    *server.script.step_time.lock().unwrap() = Duration::from_millis(20);
    let endless = chat(json!({"ignore_eos": true}));
    for response in join_all((0..4).map(|_| ask(&server, endless.clone()))).await {
        let answer: Value = response.json().await.unwrap();
        assert_eq!(answer["choices"][0]["finish_reason"], "length", "{answer}");
    }
    assert_eq!(server.metric("charge_usd_total", &[]).await, 400.0);
    assert_over_budget(&server, ordinary).await;
}
