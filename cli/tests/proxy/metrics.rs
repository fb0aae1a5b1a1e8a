use std::time::Duration;

use brim_meter::PriceSource;
use eventsource_stream::Eventsource;
use futures::StreamExt;
use serde_json::json;

use crate::rig::*;

/// What brim 0.1.0 gave after one request, with `--served-model-name owner/model`.
const RELEASED: &str = include_str!("metrics-0.1.0.txt");

fn without_values(page: &str) -> Vec<&str> {
    (page.lines())
        .map(|line| match line.rsplit_once(' ') {
            Some((series, _)) if !line.starts_with('#') => series,
            _ => line,
        })
        .collect()
}

#[tokio::test]
async fn the_page_has_the_released_series_types_help_and_labels_in_the_same_order() {
    let mut plan = Plan::default();
    plan.capacity.kv_blocks = 8192;
    plan.settings.prices.source = PriceSource::Example;
    let server = plan.start(&[]).await;
    let body = json!({"prompt": [1, 2, 3], "max_tokens": 4, "ignore_eos": true});
    server.ok(TEXT, body).await;

    let version = concat!("version=\"", env!("CARGO_PKG_VERSION"));
    let released = (RELEASED.replace("CPU (AVX-512, 2 threads)", "scripted"))
        .replace("version=\"0.1.0", version);
    let page = server.metrics().await;
    // New series may come between the released ones.
    let mut lines = without_values(&page).into_iter();
    for wanted in without_values(&released) {
        assert!(lines.any(|line| line == wanted), "no {wanted} in order");
    }
    for name in [
        "requests_total",
        "tokens_total",
        "steps_total",
        "step_tokens_bucket",
        "ttft_seconds_count",
        "engine_up",
    ] {
        assert_eq!(sum(&page, name, &[]), sum(RELEASED, name, &[]), "{name}");
    }
}

#[tokio::test]
async fn a_client_never_holds_a_token_whose_step_the_metrics_lack() {
    let server = start(&[]).await;
    *server.script.step_time.lock().unwrap() = Duration::from_millis(30);
    let body = completion(json!({"stream": true, "ignore_eos": true, "max_tokens": 20}));
    let mut tokens = server.post(TEXT, body).await.bytes_stream().eventsource();
    for held in 1..=20 {
        tokens.next().await.unwrap().unwrap();
        assert!(server.metric("steps_total", &[]).await >= f64::from(held));
    }
}
