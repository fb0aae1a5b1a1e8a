use std::time::{Duration, Instant};

use brim_meter::{Tokens, Work};
use serde_json::{Value, json};

use crate::rig::*;
use crate::scripted::SHAPE;
use crate::tokenizers::bytes;

#[track_caller]
pub fn assert_near(found: f64, expected: f64, tolerance: f64) {
    assert!(
        (found / expected - 1.0).abs() <= tolerance,
        "{found} is not {expected}"
    );
}

fn flops(prompt: usize, cached: usize, output: usize) -> u64 {
    Work::of_request(Tokens {
        prompt,
        cached,
        output,
    })
    .flops(&SHAPE)
}

#[tokio::test]
async fn receipts_and_metrics_balance_with_wall_time() {
    let before = Instant::now();
    let server = start(&bytes("a stop string ends some of these answers early")).await;
    *server.script.step_time.lock().unwrap() = Duration::from_millis(20);
    let requests = (0..12).map(|i| {
        let prompt = format!("{}<go>", "shared words ".repeat(i));
        server.spawn(
            TEXT,
            json!({"prompt": prompt, "max_tokens": 10 + 3 * i, "stop": "answers"}),
        )
    });
    let usages: Vec<Value> = futures::future::join_all(requests)
        .await
        .into_iter()
        .map(|a| a.unwrap()["usage"].take())
        .collect();
    tokio::time::sleep(Duration::from_secs(1)).await;

    let metrics = server.metrics().await;
    let metric = |name, labels: &[&str]| sum(&metrics, name, labels).unwrap();
    let total = |pointer: &str| {
        usages
            .iter()
            .map(|usage| usage.pointer(pointer).unwrap().as_f64().unwrap())
            .sum::<f64>()
    };
    for (pointer, name, label) in [
        ("/receipt/device_seconds", "device_seconds_total", "busy"),
        ("/receipt/joules", "energy_joules_total", "busy"),
        ("/cost", "cost_usd_total", "busy"),
        ("/receipt/useful_flops", "flops_total", "useful"),
        ("/receipt/saved_flops", "flops_total", "saved"),
        ("/completion_tokens", "tokens_total", "output"),
        (
            "/prompt_tokens_details/cached_tokens",
            "tokens_total",
            "cached",
        ),
    ] {
        assert_near(total(pointer), metric(name, &[label]), 1e-9);
    }
    assert_near(
        total("/cost"),
        total("/receipt/device_seconds") * 0.01,
        1e-9,
    );
    assert_near(
        total("/receipt/joules"),
        total("/receipt/device_seconds") * 20.0,
        1e-9,
    );

    let wall = metric("uptime_seconds", &[]);
    assert!(wall > 1.0 && wall < before.elapsed().as_secs_f64());
    assert!(
        ["busy", "stalled", "idle"]
            .iter()
            .all(|state| metric("device_seconds_total", &[state]) > 0.0)
    );
    assert_near(metric("device_seconds_total", &[]), wall, 0.01);
    assert_near(metric("cost_usd_total", &[]), wall * 0.01, 0.01);

    let price = |basis| metric("cost_usd_per_million_tokens", &["output", basis]);
    assert!(
        price("full_batch") <= price("busy")
            && price("busy") < price("all_in")
            && price("busy") < price("serial")
    );
    let capacity_used = metric("capacity_used_ratio", &[]);
    assert!(
        capacity_used > 0.0 && capacity_used < metric("device_seconds_total", &["busy"]) / wall
    );
    assert!(metric("mfu_ratio", &[]) > 0.0 && metric("mbu_ratio", &[]) > 0.0);
    assert_eq!(metric("ttft_seconds_count", &[]), 12.0);
}

#[tokio::test]
async fn a_cache_hit_is_saved_and_never_useful() {
    let server = start(&[]).await;
    let body = json!({"prompt": vec![7; 64], "max_tokens": 5, "ignore_eos": true});
    for cached in [0, 48] {
        let usage = server.ok(TEXT, body.clone()).await["usage"].take();
        let receipt = &usage["receipt"];
        assert_eq!(usage["prompt_tokens_details"]["cached_tokens"], cached);
        assert_eq!(receipt["useful_flops"], flops(64, cached, 5));
        assert_eq!(
            receipt["saved_flops"],
            flops(64, 0, 5) - flops(64, cached, 5)
        );
        assert_eq!(
            (&receipt["wasted_flops"], &receipt["targets_met"]),
            (&json!(0), &json!(true))
        );
        assert_eq!(
            (&receipt["energy_source"], &receipt["price_source"]),
            (&json!("modelled"), &json!("configured"))
        );
    }
}

#[tokio::test]
async fn tokens_computed_past_a_stop_string_are_not_useful() {
    let server = start(&bytes("abcdefghijklmnopqrstuvwxyz")).await;
    let usage = server.ok(TEXT, completion(json!({"stop": "c"}))).await["usage"].take();
    let steps = server
        .script
        .steps
        .load(std::sync::atomic::Ordering::SeqCst);
    assert_eq!(usage["completion_tokens"], 3);
    assert_eq!(usage["receipt"]["useful_flops"], flops(3, 0, 3));
    assert_eq!(
        usage["receipt"]["wasted_flops"],
        flops(3, 0, steps) - flops(3, 0, 3)
    );
}

#[tokio::test]
async fn an_idle_server_has_no_cost_per_token_and_its_name_stays_text() {
    let mut plan = Plan::default();
    plan.settings.model_name = "a\"} 1\nbrim_x{\\".into();
    let metrics = plan.start(&[]).await.metrics().await;
    assert_eq!(sum(&metrics, "cost_usd_per_million_tokens", &[]), None);
    let mut samples = metrics.lines().filter(|line| !line.starts_with('#'));
    assert!(
        samples.all(|line| line.contains(r#"="a\"} 1\nbrim_x{\\""#)),
        "{metrics}"
    );
    assert_eq!(sum(&metrics, "capacity_used_ratio", &[]), Some(0.0));
}

#[tokio::test]
async fn counters_reach_metrics_and_receipts_only_while_they_are_measured() {
    let server = start(&[]).await;
    *server.script.step_time.lock().unwrap() = Duration::from_millis(20);
    let body = completion(json!({"ignore_eos": true, "max_tokens": 25}));
    let receipt = async || server.ok(TEXT, body.clone()).await["usage"]["receipt"].take();
    *server.script.watts.lock().unwrap() = Some(300.0);
    // Long enough to learn the idle power.
    tokio::time::sleep(Duration::from_secs(1)).await;
    receipt().await;
    let measured = receipt().await;
    assert_eq!(measured["energy_source"], "measured");
    assert_near(
        measured["joules"].as_f64().unwrap() / measured["device_seconds"].as_f64().unwrap(),
        300.0,
        0.1,
    );
    assert_eq!(server.metric("sm_occupancy_ratio", &[]).await, 0.25);
    assert_eq!(
        server
            .metric("counter_age_seconds", &["sm_occupancy_ratio"])
            .await,
        0.125
    );
    assert_eq!(sum(&server.metrics().await, "power_watts", &[]), None);

    *server.script.watts.lock().unwrap() = None;
    assert_eq!(receipt().await["energy_source"], "modelled");
    assert!(!server.metrics().await.contains("sm_occupancy_ratio"));
}

#[tokio::test]
async fn a_request_that_runs_alone_shows_no_gain_however_the_hosts_speed_changes() {
    let server = start(&[]).await;
    for step_ms in [0, 30, 1, 10, 0] {
        *server.script.step_time.lock().unwrap() = Duration::from_millis(step_ms);
        let body = json!({"prompt": vec![step_ms; 100], "max_tokens": 6, "ignore_eos": true});
        let usage = server.ok(TEXT, body).await["usage"].take();
        assert_eq!(usage["receipt"]["serial_cost"], usage["cost"]);
        assert!(usage["receipt"]["full_batch_cost"].as_f64() <= usage["cost"].as_f64());
    }
}

#[tokio::test]
async fn equal_replicas_have_one_fingerprint_and_another_commit_has_its_own() {
    let mut seen = Vec::new();
    for commit in ["a", "a", "b"] {
        let plan = Plan {
            commit: Some(commit.into()),
            ..Plan::default()
        };
        let mut answer = plan.start(&[]).await.ok(CHAT, chat(json!({}))).await;
        seen.push(answer["system_fingerprint"].take());
    }
    assert!(seen[0] == seen[1] && seen[1] != seen[2], "{seen:?}");
}
