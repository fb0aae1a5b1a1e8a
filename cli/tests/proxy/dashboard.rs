//! What the dashboard says in each state. `scripts/check_dashboard.py` drives it in a browser.

use std::time::Duration;

use brim_batcher::Policy;
use brim_meter::Rates;
use futures::future::join_all;
use serde_json::{Value, json};

use crate::rig::*;

async fn page(server: &Server, query: &str) -> String {
    server.get(&format!("/{query}")).await.text().await.unwrap()
}

/// The section with that id.
fn card<'a>(page: &'a str, id: &str) -> &'a str {
    let (_, rest) = page.split_once(&format!("<section id=\"{id}\"")).unwrap();
    rest.split_once("</section>").unwrap().0
}

async fn send(server: &Server, count: usize, ttft_ms: &str) -> Vec<Value> {
    let one = async |index| {
        let body = json!({"prompt": [index + 1, 2, 3], "max_tokens": 20, "ignore_eos": true});
        let request = client().post(format!("{}{TEXT}", server.http)).json(&body);
        let request = (request.bearer_auth("one").header("x-slo-ttft-ms", ttft_ms))
            .header("x-slo-tpot-ms", "600000");
        request.send().await.unwrap().json().await.unwrap()
    };
    join_all((0..count).map(one)).await
}

#[tokio::test]
async fn missed_targets_come_first_and_more_traffic_is_then_never_the_advice() {
    for (ttft_ms, is_missing) in [("600000", false), ("0.001", true)] {
        let server = start(&[]).await;
        send(&server, 4, ttft_ms).await;
        // Idle time is then the largest loss.
        tokio::time::sleep(Duration::from_secs(2)).await;
        let page = page(&server, "").await;
        let at = |id| page.find(card(&page, id)).unwrap();
        assert_eq!(at("targets") < at("cost"), is_missing);
        let advice = card(&page, "advice");
        assert_eq!(advice.contains("more traffic"), !is_missing, "{advice}");
        assert!(advice.contains("a month at stake"), "{advice}");
        assert!(card(&page, "cost").contains("gain from batching"));
    }
}

#[tokio::test]
async fn a_queue_of_late_requests_is_a_miss_before_any_of_them_ends() {
    let mut plan = Plan::default();
    plan.settings.batching.policy = Policy::Adaptive;
    plan.settings.batching.max_sequences = 1;
    let server = plan.start(&[]).await;
    send(&server, 1, "600000").await;
    *server.script.step_time.lock().unwrap() = Duration::from_secs(1);
    let says_so = async || page(&server, "").await.contains("late ones still wait");
    tokio::select! {
        _ = send(&server, 5, "0.001") => panic!("the queue drained"),
        () = until("the page counts the queue", says_so) => {}
    }
}

#[tokio::test]
async fn callers_who_give_up_once_late_are_a_miss_unless_they_are_flex() {
    for (tier, is_missing) in [("default", true), ("flex", false)] {
        let server = start(&[]).await;
        send(&server, 1, "600000").await;
        *server.script.step_time.lock().unwrap() = Duration::from_millis(20);
        let body =
            json!({"stream": true, "ignore_eos": true, "max_tokens": 1000, "service_tier": tier});
        let request = client()
            .post(format!("{}{TEXT}", server.http))
            .json(&completion(body));
        drop(
            request
                .header("x-slo-ttft-ms", "0.001")
                .send()
                .await
                .unwrap(),
        );
        (server.until_metric("requests_total", &["cancelled"], 1.0)).await;
        let page = page(&server, "").await;
        assert_eq!(
            card(&page, "advice").contains("50% of requests are late"),
            is_missing
        );
    }
}

#[tokio::test]
async fn a_quotas_refusals_are_no_missed_targets_and_claim_no_measured_energy() {
    let folder = tempfile::tempdir().unwrap();
    let mut plan = Plan::with_ledger(folder.path());
    plan.settings.access = tenants(&["one"]);
    let account = plan.settings.access.accounts.get_mut("one").unwrap();
    account.quota.requests_per_minute = Some(2.0);
    let server = plan.start(&[]).await;
    send(&server, 7, "600000").await;
    let page = page(&server, "").await;
    let targets = card(&page, "targets");
    assert!(
        targets.contains("<b>100%</b>") && targets.contains("5 refused by a quota"),
        "{targets}"
    );

    let request = client()
        .post(format!("{}{TEXT}", server.http))
        .bearer_auth("one");
    let refused = request.json(&completion(json!({}))).send().await.unwrap();
    let id = refused.headers()["x-request-id"].to_str().unwrap();
    let request = client()
        .get(format!("{}/v1/receipts/{id}", server.http))
        .bearer_auth("one");
    let receipt: Value = request.send().await.unwrap().json().await.unwrap();
    assert_eq!(receipt["cause"], "quota");
    assert_eq!(receipt["usage"]["receipt"]["energy_source"], "modelled");
}

#[tokio::test]
async fn under_the_serial_policy_the_limit_is_the_policy() {
    let mut plan = Plan::default();
    plan.settings.batching.policy = Policy::Serial;
    let server = plan.start(&[]).await;
    *server.script.step_time.lock().unwrap() = Duration::from_millis(5);
    send(&server, 6, "600000").await;
    assert!(server.metric("steps_total", &["policy"]).await > 0.0);
    assert_eq!(server.metric("steps_total", &["max_sequences"]).await, 0.0);
    let page = page(&server, "").await;
    assert!(page.contains("<span>The serial policy</span>") && !page.contains("max_sequences"));
    assert!(card(&page, "cost").contains("<b>1.0×</b>"));
}

#[tokio::test]
async fn a_budgets_remainder_is_the_same_for_its_tenant_the_metrics_and_the_page() {
    let mut plan = Plan::default();
    plan.settings.access = tenants(&["one"]);
    let account = plan.settings.access.accounts.get_mut("one").unwrap();
    account.quota.max_usd_per_month = Some(25.0);
    plan.settings.prices.rates = Some(Rates {
        prompt: 1e6,
        cached: 1e6,
        output: 1e6,
        priority: 1.0,
        flex: 1.0,
    });
    let server = plan.start(&[]).await;
    send(&server, 1, "600000").await;
    let request = client()
        .get(format!("{}/v1/budgets", server.http))
        .bearer_auth("one");
    let budget = request.send().await.unwrap().json::<Value>().await.unwrap()["data"][0].take();
    assert_eq!(
        [
            &budget["usd"],
            &budget["spent_usd"],
            &budget["remaining_usd"]
        ],
        [25.0, 23.0, 2.0]
    );
    assert_eq!(
        server
            .metric("budget_remaining_usd", &["month", "one"])
            .await,
        2.0
    );
    assert_eq!(server.metric("budget_usd", &["month", "one"]).await, 25.0);
    for name in ["tenant_ttft_seconds_count", "tenant_tpot_seconds_count"] {
        assert_eq!(server.metric(name, &["default", "one"]).await, 1.0);
    }
    assert!(
        page(&server, "")
            .await
            .contains("one has only 8% left of its $25.00 for the month")
    );
}

#[tokio::test]
async fn a_step_that_beats_the_probe_raises_the_peak() {
    let server = start(&[]).await;
    send(&server, 4, "600000").await;
    let (metrics, page) = (server.metrics().await, page(&server, "").await);
    let figure = |name, labels| sum(&metrics, name, labels).unwrap();
    let reached = figure("flops_total", &["useful"]) / figure("device_seconds_total", &["busy"]);
    assert!(reached <= figure("peak_flops_per_second", &["probe"]));
    assert!(page.contains("Steps on the roofline") && !page.contains("seem faster"));
}

#[tokio::test]
async fn a_period_that_cannot_be_shown_says_why() {
    let server = start(&[]).await;
    assert!(
        page(&server, "?period=Day")
            .await
            .contains("History needs a ledger")
    );
    assert!(
        page(&server, "?period=week")
            .await
            .contains("now, hour, day or month")
    );
    assert!(
        page(&server, "?model=Other")
            .await
            .contains("has that model or tenant")
    );
}
