//! A real model on candle's own operations.

use brim_grpc::inference_client::InferenceClient;
use futures::future::{join, join_all};
use serde_json::{Value, json};

use crate::rig::*;

/// 128 tokens in and 128 out, as worked out in the manual.
const FLOPS: u64 = 63_649_677_312;

fn prompt(client: u32) -> Vec<u32> {
    Vec::from_iter((500 + 200 * client..).take(128))
}

/// Each of these gives how many messages it got, and the receipt's useful and wasted FLOPs.
async fn over_http(server: &Server, client: u32) -> (usize, [u64; 2]) {
    let body = json!({
        "prompt": prompt(client), "max_tokens": 128, "ignore_eos": true, "temperature": 0,
        "stream": true, "stream_options": {"include_usage": true},
    });
    let request = http_client().post(format!("{}/completions", server.http));
    let text = request
        .json(&body)
        .send()
        .await
        .unwrap()
        .text()
        .await
        .unwrap();
    let events = text.lines().filter_map(|line| line.strip_prefix("data: "));
    let chunks: Vec<Value> = events
        .filter_map(|data| serde_json::from_str(data).ok())
        .collect();
    let receipt = &chunks.last().unwrap()["usage"]["receipt"];
    let flops = ["useful_flops", "wasted_flops"].map(|name| receipt[name].as_u64().unwrap());
    (chunks.len(), flops)
}

async fn over_grpc(server: &Server, client: u32) -> (usize, [u64; 2]) {
    let mut grpc = InferenceClient::connect(server.grpc.replace("grpc:", "http:"))
        .await
        .unwrap();
    let mut stream = grpc
        .generate_stream(greedy(&prompt(client), 128))
        .await
        .unwrap()
        .into_inner();
    let (mut messages, mut usage) = (0, None);
    while let Some(message) = stream.message().await.unwrap() {
        (messages, usage) = (messages + 1, message.usage);
    }
    let receipt = usage.unwrap().receipt.unwrap();
    (messages, [receipt.useful_flops, receipt.wasted_flops])
}

#[tokio::test]
async fn sixteen_streams_are_batched_and_get_exact_receipts() {
    let config = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &config,
        "[engine]\nkernels = 'candle'\n[batching]\npolicy = 'fixed'",
    )
    .unwrap();
    let server = Server::start(&["--config", config.path().to_str().unwrap()]).await;
    let (http, grpc) = join(
        join_all((0..8).map(|client| over_http(&server, client))),
        join_all((8..16).map(|client| over_grpc(&server, client))),
    )
    .await;
    for (messages, flops) in http.into_iter().chain(grpc) {
        assert!(messages > 8, "{messages}");
        assert_eq!(flops, [FLOPS, 0]);
    }
    assert!(server.metric("step_tokens_count").await < 256.0);

    let said = "candle kernels run on CPU (candle";
    assert_eq!(server.log.lock().unwrap().matches(said).count(), 1);
    let page = server.get("/").await;
    assert!(page.contains(said) && page.contains("because engine.kernels asks for them"));
}
