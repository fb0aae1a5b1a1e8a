//! Draining, TLS, the routers' gauges, and an engine behind the seam.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use brim_gateway::{Stop, Tls};
use brim_link::{Remote, Source};
use brim_step::{Engine, Sampling, Step, StepResult};
use serde_json::json;
use tokio::net::TcpListener;

use crate::rig::*;
use crate::scripted::{Script, ScriptedEngine};

#[tokio::test]
async fn a_drain_refuses_new_requests_and_ends_open_ones_by_the_deadline() {
    for (drain_ms, tokens, finishes) in [(600_000, 40, true), (200, 50_000, false)] {
        let mut plan = Plan::default();
        plan.settings.limits.drain = Duration::from_millis(drain_ms);
        let server = plan.start(&[]).await;
        *server.script.step_time.lock().unwrap() = Duration::from_millis(2);
        server.script.hold_at.store(5, SeqCst);
        let open = server
            .post(
                TEXT,
                completion(json!({"stream": true, "ignore_eos": true, "max_tokens": tokens})),
            )
            .await;
        server.stops.unbounded_send(Stop::Drain).unwrap();
        until("it is not ready", async || {
            server.get("/health").await.status() == 503
        })
        .await;
        assert_eq!(server.get("/health/live").await.status(), 200);
        server.refusal(TEXT, completion(json!({})), 503).await;
        server.script.hold_at.store(0, SeqCst);

        let events = events(open).await;
        assert_eq!(
            events[events.len() - 2]["choices"][0]["finish_reason"] == "length",
            finishes
        );
        server.task.await.unwrap().unwrap();
    }
}

#[tokio::test]
async fn an_idle_http2_connection_gives_up_its_place_and_an_open_stream_ends_first() {
    let mut plan = Plan::default();
    plan.settings.limits.connections = 1;
    plan.settings.limits.header_timeout = Duration::from_millis(500);
    let server = plan.start(&[]).await;
    *server.script.step_time.lock().unwrap() = Duration::from_millis(50);
    let client = reqwest::Client::builder()
        .http2_prior_knowledge()
        .build()
        .unwrap();
    let body = completion(json!({"stream": true, "ignore_eos": true, "max_tokens": 20}));
    let open = client
        .post(format!("{}{TEXT}", server.http))
        .json(&body)
        .send()
        .await
        .unwrap();
    assert_eq!(events(open).await.last(), Some(&json!("[DONE]")));
    until("another may connect", async || {
        server.get("/v1/models").await.status() == 200
    })
    .await;
}

#[tokio::test]
async fn a_step_that_never_ends_fails_liveness_and_does_not_hold_up_a_stop() {
    let mut plan = Plan::default();
    plan.settings.step_timeout = Duration::from_millis(50);
    let server = plan.start(&[]).await;
    server.script.hold_at.store(1, SeqCst);
    let (open, script) = (
        server.spawn(TEXT, completion(json!({}))),
        server.script.clone(),
    );
    server.until_step(1).await;
    until("it is not live", async || {
        server.get("/health/live").await.status() == 503
    })
    .await;
    assert!(server.stop().await.is_err());
    assert_eq!(open.await.unwrap()["error"]["type"], "server_error");
    script.hold_at.store(0, SeqCst);
}

#[tokio::test]
async fn with_tls_a_client_that_trusts_the_certificate_is_served_and_a_plain_one_is_not() {
    let (mut plan, made) = (
        Plan::default(),
        rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap(),
    );
    let (chain, key) = (
        plan.folder.path().join("chain.pem"),
        plan.folder.path().join("key.pem"),
    );
    std::fs::write(&chain, made.cert.pem()).unwrap();
    std::fs::write(&key, made.signing_key.serialize_pem()).unwrap();
    assert!(format!("{:#}", Tls::load(&key, &chain).unwrap_err()).contains("chain.pem"));
    plan.settings.tls = Some(Tls::load(&chain, &key).unwrap());
    let server = plan.start(&[]).await;

    let trusting = || {
        reqwest::Client::builder()
            .tls_certs_only([reqwest::Certificate::from_der(made.cert.der()).unwrap()])
    };
    for client in [trusting(), trusting().http1_only()] {
        let request = client
            .build()
            .unwrap()
            .post(server.http.replace("http:", "https:") + TEXT);
        assert_eq!(
            request
                .json(&completion(json!({})))
                .send()
                .await
                .unwrap()
                .status(),
            200
        );
    }
    assert!(reqwest::get(&server.http).await.is_err());
}

#[tokio::test]
async fn routers_find_the_gauges_that_they_poll() {
    let mut plan = Plan::default();
    (
        plan.capacity.kv_blocks,
        plan.settings.batching.max_sequences,
    ) = (8, 1);
    let server = plan.start(&[]).await;
    *server.script.step_time.lock().unwrap() = Duration::from_millis(20);
    server.script.hold_at.store(12, SeqCst);
    let _open = [(); 3].map(|()| server.spawn(TEXT, completion(json!({"ignore_eos": true}))));
    server.until_step(12).await;
    let models: serde_json::Value = server.get("/v1/models").await.json().await.unwrap();
    assert_eq!(models["data"][0]["max_model_len"], 8 * 16);
    let metrics = server.metrics().await;
    for line in [
        r#"vllm:num_requests_running{model_name="owner/model"} 1"#,
        r#"vllm:num_requests_waiting{model_name="owner/model"} 2"#,
        r#"vllm:kv_cache_usage_perc{model_name="owner/model"} 0.125"#,
        r#"vllm:cache_config_info{block_size="16",model_name="owner/model",num_gpu_blocks="8"} 1"#,
    ] {
        assert!(
            metrics.lines().any(|found| found == line),
            "{line} in {metrics}"
        );
    }
    server.script.hold_at.store(0, SeqCst);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_engine_serves_only_the_latest_proxy_that_has_its_token() {
    let (listener, script) = (
        TcpListener::bind("127.0.0.1:0").await.unwrap(),
        Arc::<Script>::default(),
    );
    let (url, patience) = (
        format!("http://{}", listener.local_addr().unwrap()),
        Duration::from_secs(600),
    );
    let engine = Box::new(ScriptedEngine::new(
        Plan::default().capacity,
        script.clone(),
    ));
    let address = listener.local_addr().unwrap();
    drop(listener);
    // It starts after its proxy.
    let served = tokio::spawn(async move {
        tokio::time::sleep(Duration::from_millis(200)).await;
        brim_link::serve(
            engine,
            brim_hub::Weights::default(),
            TcpListener::bind(address).await?,
            "secret",
            patience,
        )
        .await
    });
    let open = |token: &str| {
        Remote::open(
            Source::Url {
                url: url.clone(),
                token: token.into(),
            },
            patience,
        )
    };
    assert!(format!("{:#}", open("guess").err().unwrap()).contains("BRIM_ENGINE_TOKEN"));

    let (mut step, result) = (Step::default(), &mut StepResult::default());
    step.push(0, &[1], &[0], Some(Sampling::GREEDY));
    let (mut first, mut second) = (open("secret").unwrap(), open("secret").unwrap());
    assert!(first.run(&step, result).is_err() && second.run(&step, result).is_ok());
    assert_eq!(script.steps.load(SeqCst), 1);
    assert_eq!(
        std::iter::repeat_with(|| first.epoch())
            .take(6000)
            .flatten()
            .next(),
        Some(1)
    );

    script.broken.store(true, SeqCst);
    assert!(first.run(&step, result).is_err());
    assert_eq!(
        format!("{:#}", served.await.unwrap().unwrap_err()),
        "the engine failed: the device is gone"
    );
}
