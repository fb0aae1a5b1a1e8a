use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use brim_batcher::Policy;
use serde_json::{Value, json};

use crate::rig::*;
use crate::tokenizers::bytes;

fn endless(more: Value) -> Value {
    merged(
        completion(json!({"ignore_eos": true, "max_tokens": 90_000})),
        &more,
    )
}

fn serial() -> Plan {
    let mut plan = Plan::default();
    plan.settings.batching.policy = Policy::Serial;
    plan
}

fn with_pool(kv_blocks: usize) -> Plan {
    let mut plan = Plan::default();
    plan.capacity.kv_blocks = kv_blocks;
    plan
}

fn alphabet(len: usize) -> String {
    ('a'..='z').cycle().take(len).collect()
}

#[tokio::test]
async fn work_stops_and_is_booked_when_a_running_client_leaves() {
    for stream in [false, true] {
        let server = start(&[]).await;
        server.script.hold_at.store(5, SeqCst);
        let client = server.spawn(TEXT, endless(json!({"stream": stream})));
        server.until_step(5).await;
        tokio::time::sleep(Duration::from_millis(200)).await;
        client.abort();
        tokio::time::sleep(Duration::from_millis(500)).await;
        server.script.hold_at.store(0, SeqCst);

        server
            .until_metric("requests_total", &["cancelled"], 1.0)
            .await;
        assert!(server.script.steps.load(SeqCst) <= 6);
        assert!(server.metric("flops_total", &["wasted"]).await > 0.0);
        assert_eq!(
            server.metric("tokens_total", &["output"]).await,
            if stream { 4.0 } else { 0.0 }
        );
        assert_eq!(
            server.metric("flops_total", &["useful"]).await > 0.0,
            stream
        );
        server.assert_empty().await;
    }
}

#[tokio::test]
async fn a_queued_client_that_leaves_costs_nothing() {
    for stream in [false, true] {
        let server = serial().start(&[]).await;
        *server.script.step_time.lock().unwrap() = Duration::from_millis(2);
        let running = server.spawn(TEXT, endless(json!({})));
        server.until_step(1).await;
        let queued = server.spawn(TEXT, endless(json!({"stream": stream})));
        server.until_metric("requests_waiting", &[], 1.0).await;
        queued.abort();
        server
            .until_metric("requests_total", &["cancelled"], 1.0)
            .await;
        assert_eq!(server.metric("flops_total", &[]).await, 0.0);
        running.abort();
        server
            .until_metric("requests_total", &["cancelled"], 2.0)
            .await;
        server.assert_empty().await;
    }
}

#[tokio::test]
async fn a_client_that_stops_reading_waits_alone_and_can_go_on() {
    let answer = alphabet(30_000);
    let server = serial().start(&bytes(&answer)).await;
    let body = completion(json!({"stream": true, "logprobs": 20, "max_tokens": 30_000}));
    let unread = server.post(TEXT, body).await;
    // Under `serial` this can run only once the first request has been set aside.
    assert_eq!(
        server.ok(TEXT, completion(json!({"max_tokens": 3}))).await["choices"][0]["text"],
        "abc"
    );
    assert_eq!(server.metric("requests_total", &[]).await, 1.0);
    assert_eq!(texts(&events(unread).await).concat(), answer);
    server.assert_empty().await;
}

#[tokio::test]
async fn a_client_that_never_reads_is_dropped_after_the_time_out() {
    let mut plan = Plan::default();
    plan.settings.limits.reader_timeout = Duration::from_millis(500);
    let server = plan.start(&[]).await;
    let unread = server
        .post(TEXT, endless(json!({"stream": true, "logprobs": 20})))
        .await;
    server
        .until_metric("requests_total", &["stalled"], 1.0)
        .await;
    server.assert_empty().await;
    assert!(server.script.steps.load(SeqCst) < 45_000);
    let events = events(unread).await;
    let message = &events[events.len() - 2]["error"]["message"];
    assert!(
        message.as_str().unwrap().contains("read nothing"),
        "{message}"
    );
}

#[tokio::test]
async fn a_prompt_that_can_never_fit_is_refused_even_while_the_engine_is_held() {
    let server = with_pool(4).start(&[]).await;
    server.script.hold_at.store(1, SeqCst);
    let held = server.spawn(TEXT, completion(json!({})));
    server.until_step(1).await;
    for (tokens, limit) in [(65, "64"), (100_001, "100000")] {
        let error = server
            .refusal(TEXT, json!({"prompt": vec![1; tokens]}), 400)
            .await;
        let message = error["message"].as_str().unwrap();
        assert!(
            message.contains(&tokens.to_string()) && message.contains(limit),
            "{message}"
        );
        assert_eq!(error["code"], "context_length_exceeded");
    }
    server.script.hold_at.store(0, SeqCst);
    held.await.unwrap();
}

#[tokio::test]
async fn a_full_pool_preempts_and_every_request_still_gets_its_answer() {
    let answer = alphabet(100);
    let server = with_pool(12).start(&bytes(&answer)).await;
    *server.script.step_time.lock().unwrap() = Duration::from_millis(5);
    let clients = ["a", "b", "c", "d"]
        .map(|own| server.spawn(TEXT, completion(json!({"prompt": format!("{own}<go>")}))));
    for client in clients {
        assert_eq!(client.await.unwrap()["choices"][0]["text"], answer);
    }
    assert!(server.metric("preemptions_total", &[]).await > 0.0);
    assert!(server.metric("flops_total", &["wasted"]).await > 0.0);
    server.assert_empty().await;
}

#[tokio::test]
async fn one_sequence_that_fills_the_pool_ends_with_length() {
    let answer = with_pool(2)
        .start(&[])
        .await
        .ok(TEXT, endless(json!({})))
        .await;
    assert_eq!(answer["choices"][0]["finish_reason"], "length");
    assert_eq!(answer["usage"]["total_tokens"], 33);
}

#[tokio::test]
async fn a_full_queue_is_a_429_with_retry_after() {
    let mut plan = serial();
    plan.settings.batching.max_queue = 1;
    let server = plan.start(&[]).await;
    *server.script.step_time.lock().unwrap() = Duration::from_millis(2);
    let running = server.spawn(TEXT, endless(json!({})));
    server.until_metric("requests_running", &[], 1.0).await;
    let clients = [running, server.spawn(TEXT, endless(json!({})))];
    server.until_metric("requests_waiting", &[], 1.0).await;
    for stream in [false, true] {
        let response = server
            .post(TEXT, completion(json!({"stream": stream})))
            .await;
        assert_eq!(
            (
                response.status().as_u16(),
                &response.headers()["retry-after"]
            ),
            (429, &1.into())
        );
    }
    assert_eq!(server.metric("requests_total", &["refused"]).await, 2.0);
    clients.iter().for_each(|client| client.abort());
}

#[tokio::test]
async fn open_streams_hear_of_a_broken_engine_or_a_stopping_server() {
    for broken in [true, false] {
        let server = start(&[]).await;
        *server.script.step_time.lock().unwrap() = Duration::from_millis(2);
        let response = server.post(TEXT, endless(json!({"stream": true}))).await;
        server.script.broken.store(broken, SeqCst);
        if !broken {
            server
                .stops
                .unbounded_send(brim_gateway::Stop::Now)
                .unwrap();
        }
        let events = events(response).await;
        assert_eq!(events[events.len() - 2]["error"]["type"], "server_error");
        let error = server
            .task
            .await
            .unwrap()
            .err()
            .map(|error| format!("{error:#}"));
        assert_eq!(
            error.as_deref(),
            broken.then_some("the engine failed: the device is gone")
        );
    }
}
