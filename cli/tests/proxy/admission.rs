//! A request is admitted whole, and an answer that has begun ends within a limit.

use std::time::Duration;

use brim_batcher::Overload;
use futures::StreamExt;
use serde_json::json;

use crate::rig::*;
use crate::tokenizers::*;

#[tokio::test]
async fn more_choices_than_the_queue_holds_are_all_served() {
    let mut plan = Plan::default();
    plan.settings.batching.max_queue = 16;
    let server = plan.start(&bytes("ab")).await;
    for more in [json!({"n": 128}), json!({"prompt": vec!["<go>"; 128]})] {
        let events = server.stream(TEXT, completion(more)).await;
        let finished = events
            .iter()
            .filter(|event| event["choices"][0]["finish_reason"] == "stop");
        assert_eq!(finished.count(), 128);
    }
}

#[tokio::test]
async fn an_idle_server_that_refuses_overload_serves_a_list_of_long_prompts() {
    let mut plan = Plan::default();
    plan.settings.batching.overload = Overload::Refuse;
    plan.settings.batching.targets.ttft = Duration::from_secs(1);
    let server = plan.start(&[]).await;
    let prompts: Vec<_> = (0..32).map(|token| vec![token; 3000]).collect();
    let answer = server
        .ok(TEXT, json!({"prompt": prompts, "max_tokens": 1}))
        .await;
    assert_eq!(answer["usage"]["completion_tokens"], 32);
}

#[tokio::test]
async fn one_requests_choices_leave_the_queue_to_others() {
    let mut plan = Plan::default();
    plan.settings.batching.max_queue = 1;
    let server = plan.start(&[]).await;
    *server.script.step_time.lock().unwrap() = Duration::from_millis(2);
    let endless = completion(json!({"n": 100, "ignore_eos": true, "max_tokens": 90_000}));
    let first = server.spawn(TEXT, endless);
    server.until_metric("requests_waiting", &[], 92.0).await;
    let second = server.spawn(TEXT, completion(json!({})));
    until("the second is queued or served", async || {
        second.is_finished() || server.metric("requests_waiting", &[]).await == 93.0
    })
    .await;
    first.abort();
    assert_eq!(second.await.unwrap()["choices"][0]["finish_reason"], "stop");
}

#[tokio::test]
async fn a_flex_stream_behind_steady_load_gets_keep_alives_and_then_an_end() {
    let mut plan = Plan::default();
    plan.settings.batching.max_sequences = 1;
    plan.settings.batching.max_queue_time = Duration::from_secs(7);
    let server = plan.start(&[]).await;
    *server.script.step_time.lock().unwrap() = Duration::from_millis(5);
    let endless = completion(json!({"ignore_eos": true, "max_tokens": 90_000}));
    let flex = merged(
        endless.clone(),
        &json!({"service_tier": "flex", "stream": true}),
    );
    let stream = server.post(TEXT, flex).await.bytes_stream();
    let load = server.spawn(TEXT, endless);
    let pieces: Vec<_> = stream.map(Result::unwrap).collect().await;
    let text = String::from_utf8(pieces.concat()).unwrap();
    let (_, after_keep_alive) = text.rsplit_once("\n\n:").unwrap();
    assert!(
        after_keep_alive.contains("queue_timeout") && text.ends_with("[DONE]\n\n"),
        "{after_keep_alive}"
    );
    assert!(!load.is_finished());
    load.abort();
}
