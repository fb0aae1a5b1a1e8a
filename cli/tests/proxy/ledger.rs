use std::path::Path;
use std::time::Duration;

use brim_ledger::{Ledgers, Period, Question, Report};
use brim_meter::{Ownership, Prices, Rates};
use serde_json::{Value, json};

use crate::receipts::assert_near;
use crate::rig::*;
use crate::tokenizers::bytes;

fn report(folder: &Path) -> Value {
    let question = Question {
        by: Vec::new(),
        period: Period::new(None, None, "UTC").unwrap(),
        spread: false,
        invoice_usd: None,
        allows_partial: false,
        prices: None,
        rates: None,
        focus: None,
        now_ms: 0,
    };
    let mut written = Vec::new();
    Report::new(&Ledgers::open(&[folder.join("brim.db")]).unwrap(), question)
        .unwrap()
        .write_json(&mut written)
        .unwrap();
    serde_json::from_slice(&written).unwrap()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

#[tokio::test]
async fn receipts_the_ledger_and_metrics_agree_after_a_mixed_run() {
    let folder = tempfile::tempdir().unwrap();
    let mut plan = Plan::with_ledger(folder.path());
    plan.capacity.kv_blocks = 14;
    plan.settings.prices.rates = Some(Rates {
        prompt: 2.0,
        cached: 1.0,
        output: 8.0,
        priority: 3.0,
        flex: 0.5,
    });
    let mut settings = plan.settings.clone();
    let server = plan.start(&[]).await;
    *server.script.step_time.lock().unwrap() = Duration::from_millis(2);

    let mut usages = Vec::new();
    for round in 0..2 {
        let ask = |i: u32| json!({"prompt": ([vec![7; 33], vec![i; 4]].concat()), "max_tokens": 70, "ignore_eos": true, "service_tier": "priority"});
        for answer in futures::future::join_all((0..5).map(|i| server.spawn(TEXT, ask(i)))).await {
            usages.push(answer.unwrap()["usage"].take());
        }
        let mut left = server
            .post(
                TEXT,
                merged(ask(9), &json!({"stream": true, "max_tokens": 180})),
            )
            .await;
        let first = String::from_utf8(left.chunk().await.unwrap().unwrap().into()).unwrap();
        drop(left);
        server
            .until_metric("requests_total", &["cancelled"], f64::from(round + 1))
            .await;
        let id = first.split('"').nth(3).unwrap();
        let mut found: Value = server
            .get(&format!("/v1/receipts/{id}"))
            .await
            .json()
            .await
            .unwrap();
        assert_eq!(found["outcome"], "cancelled");
        usages.push(found["usage"].take());

        settings.prices.usd_per_hour *= 2.0;
        settings.batching.targets.ttft += Duration::from_secs(1);
        server.reloads.unbounded_send(Ok(settings.clone())).unwrap();
        server
            .until_metric("target_seconds", &["ttft"], f64::from(601 + round))
            .await;
    }
    server.refusal(TEXT, json!({"prompt": ""}), 400).await;
    let metrics = server.metrics().await;
    server.stop().await.unwrap();

    let report = report(folder.path());
    assert_eq!(report["requests"]["requests"], 13);
    for (pointer, field, name, labels) in [
        ("/cost", "cost", "cost_usd_total", &["busy"][..]),
        (
            "/completion_tokens",
            "completion_tokens",
            "tokens_total",
            &["output"],
        ),
        (
            "/prompt_tokens_details/cached_tokens",
            "cached_tokens",
            "tokens_total",
            &["cached"],
        ),
        (
            "/receipt/device_seconds",
            "device_seconds",
            "device_seconds_total",
            &["busy"],
        ),
        (
            "/receipt/joules",
            "joules",
            "energy_joules_total",
            &["busy"],
        ),
        (
            "/receipt/useful_flops",
            "useful_flops",
            "flops_total",
            &["useful"],
        ),
        (
            "/receipt/wasted_flops",
            "wasted_flops",
            "flops_total",
            &["wasted"],
        ),
        (
            "/receipt/wasted_flops_by_cause/recomputed",
            "recomputed_flops",
            "wasted_flops_total",
            &["recomputed"],
        ),
        (
            "/receipt/saved_cost",
            "saved_cost",
            "saved_cost_usd_total",
            &[],
        ),
        ("/receipt/charge", "charge", "charge_usd_total", &[]),
    ] {
        let held: f64 = usages
            .iter()
            .map(|usage| number(usage.pointer(pointer).unwrap()))
            .sum();
        assert_near(number(&report["requests"][field]), held, 1e-9);
        assert_near(sum(&metrics, name, labels).unwrap(), held, 1e-9);
    }
    assert!(
        report["lines"]
            .as_array()
            .unwrap()
            .iter()
            .all(|line| line["line"] != "in_flight")
    );
    assert_near(
        sum(&metrics, "device_seconds_total", &[]).unwrap(),
        sum(&metrics, "uptime_seconds", &[]).unwrap(),
        0.01,
    );
    for (usage, usd_a_second) in [(&usages[0], 0.01), (&usages[6], 0.02)] {
        let cached = number(&usage["prompt_tokens_details"]["cached_tokens"]);
        assert_near(
            number(&usage["cost"]),
            usd_a_second * number(&usage["receipt"]["device_seconds"]),
            1e-9,
        );
        assert_near(
            number(&usage["receipt"]["charge"]),
            3e-6 * (2.0 * (37.0 - cached) + cached + 8.0 * 70.0),
            1e-9,
        );
        assert_eq!(usage["receipt"]["recorded"], true);
    }
}

#[tokio::test]
async fn an_owned_device_is_paid_for_by_its_hours_and_its_energy() {
    let folder = tempfile::tempdir().unwrap();
    let mut plan = Plan::with_ledger(folder.path());
    let owned = Ownership {
        capital_usd: 8760.0,
        lifetime_years: 2.0,
        cost_of_capital: 0.0,
        ops_usd_per_year: 0.0,
        usd_per_kwh: 2.0,
        pue: 1.5,
        host_watts: 100.0,
    };
    plan.settings.prices = Prices::owned(owned, [5.0, 20.0]);
    let server = plan.start(&[]).await;
    *server.script.step_time.lock().unwrap() = Duration::from_millis(20);
    *server.script.watts.lock().unwrap() = Some(300.0);
    server
        .ok(
            TEXT,
            completion(json!({"ignore_eos": true, "max_tokens": 30})),
        )
        .await;
    server.stop().await.unwrap();

    let report = report(folder.path());
    let lines = report["lines"].as_array().unwrap();
    let total = |field| lines.iter().map(|line| number(&line[field])).sum::<f64>();
    assert!(lines.iter().any(|line| line["line"] == "energy_correction"));
    let hours = total("device_seconds") / 3600.0;
    assert_near(
        total("cost"),
        0.5 * hours + 3.0 * (total("joules") / 3.6e6 + 0.1 * hours),
        1e-9,
    );
}

#[tokio::test]
async fn a_receipt_is_found_by_its_own_tenant_only_and_holds_no_text() {
    let folder = tempfile::tempdir().unwrap();
    let mut plan = Plan::with_ledger(folder.path());
    plan.settings.access = tenants(&["<b>", "other"]);
    let (server, client) = (plan.start(&bytes("a secret answer")).await, client());
    let body = json!({"messages": [{"role": "user", "content": "a secret question"}], "stream": true, "user": "ann", "metadata": {"b": 2, "a": "x", "c": null}});
    let events = events(
        client
            .post(format!("{}{CHAT}", server.http))
            .bearer_auth("<b>")
            .json(&body)
            .send()
            .await
            .unwrap(),
    )
    .await;
    let url = format!(
        "{}/v1/receipts/{}",
        server.http,
        events[0]["id"].as_str().unwrap()
    );

    let found: Value = client
        .get(&url)
        .bearer_auth("<b>")
        .send()
        .await
        .unwrap()
        .json()
        .await
        .unwrap();
    assert_eq!(
        [&found["tenant"], &found["user"], &found["metadata"]],
        [&json!("<b>"), &json!("ann"), &json!({"a": "x", "b": "2"})]
    );
    assert!(
        found["usage"]["completion_tokens"] == 16 && found["usage"]["receipt"]["recorded"] == true
    );
    assert_eq!(
        client
            .get(&url)
            .bearer_auth("other")
            .send()
            .await
            .unwrap()
            .status(),
        404
    );
    assert_eq!(client.get(&url).send().await.unwrap().status(), 401);
    for file in folder.path().read_dir().unwrap() {
        assert!(
            !String::from_utf8_lossy(&std::fs::read(file.unwrap().path()).unwrap())
                .contains("secret")
        );
    }
    let dashboard = server.get("/").await.text().await.unwrap();
    assert!(dashboard.contains("&lt;b&gt;") && !dashboard.contains("ann<"));
}

#[tokio::test]
async fn labels_past_their_limits_are_refused_by_name() {
    let server = start(&[]).await;
    let tags = |count: usize| {
        (0..count)
            .map(|i| (format!("{i:é>64}"), "é".repeat(512)))
            .collect::<Value>()
    };
    server
        .ok(
            TEXT,
            completion(json!({"user": "é".repeat(256), "metadata": tags(16)})),
        )
        .await;
    for (more, field) in [
        (json!({"user": "é".repeat(257)}), "user"),
        (json!({"metadata": tags(17)}), "metadata"),
        (json!({"metadata": {"a": "é".repeat(513)}}), "metadata"),
        (json!({"metadata": "a"}), "metadata"),
    ] {
        assert_eq!(
            server.refusal(TEXT, completion(more), 400).await["param"],
            field
        );
    }
}

#[tokio::test]
async fn a_ledger_that_cannot_be_written_is_served_through_or_refused_and_then_catches_up() {
    for needs_ledger in [false, true] {
        let folder = tempfile::tempdir().unwrap();
        let mut plan = Plan::with_ledger(folder.path());
        plan.settings.needs_ledger = needs_ledger;
        let server = plan.start(&[]).await;
        server.metrics().await;
        let other = rusqlite::Connection::open(folder.path().join("brim.db")).unwrap();
        other
            .execute_batch(
                "CREATE TRIGGER full BEFORE UPDATE ON runs BEGIN SELECT RAISE(FAIL, 'full'); END",
            )
            .unwrap();

        assert_eq!(
            server.ok(TEXT, completion(json!({}))).await["usage"]["receipt"]["recorded"],
            false
        );
        server.until_metric("ledger_failing", &[], 1.0).await;
        assert_eq!(
            server.post(TEXT, completion(json!({}))).await.status(),
            if needs_ledger { 503 } else { 200 }
        );
        assert_eq!(server.metric("ledger_unwritten_requests", &[]).await, 2.0);

        other.execute_batch("DROP TRIGGER full").unwrap();
        server
            .until_metric("ledger_unwritten_requests", &[], 0.0)
            .await;
        server.ok(TEXT, completion(json!({}))).await;
        server
            .until_metric("ledger_unwritten_requests", &[], 0.0)
            .await;
        assert_eq!(report(folder.path())["requests"]["requests"], 3);
    }
}

#[tokio::test]
async fn an_engine_that_panics_loses_no_open_streams_work() {
    let folder = tempfile::tempdir().unwrap();
    let server = Plan::with_ledger(folder.path()).start(&[]).await;
    *server.script.step_time.lock().unwrap() = Duration::from_millis(2);
    let stream = server
        .post(
            TEXT,
            completion(json!({"stream": true, "ignore_eos": true, "max_tokens": 90_000})),
        )
        .await;
    server
        .script
        .panics
        .store(true, std::sync::atomic::Ordering::SeqCst);
    let delivered = texts(&events(stream).await).len();
    assert!(server.task.await.unwrap().is_err());
    assert_eq!(
        report(folder.path())["requests"]["completion_tokens"],
        delivered
    );
}
