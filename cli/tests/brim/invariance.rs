use brim_grpc::{GenerateRequest, GenerateResponse};
use futures::future::join_all;

use crate::rig::*;

/// Odd ones are sampled with a seed.
fn request(index: u32) -> GenerateRequest {
    let prompt: Vec<_> = (0..20 + index)
        .map(|i| 300 + (index * 131 + i * 17) % 5000)
        .collect();
    GenerateRequest {
        temperature: Some(f64::from(index % 2)),
        top_p: Some(0.95),
        seed: Some(index.into()),
        ..greedy(&prompt, 40)
    }
}

fn assert_same(found: &[GenerateResponse], alone: &[GenerateResponse], how: &str) {
    for (found, alone) in found.iter().zip(alone) {
        assert!(
            found.token_ids == alone.token_ids && found.logprobs == alone.logprobs,
            "{how}"
        );
    }
}

fn receipts(answers: &[GenerateResponse]) -> impl Iterator<Item = &brim_grpc::Receipt> {
    answers
        .iter()
        .map(|answer| answer.usage.as_ref().unwrap().receipt.as_ref().unwrap())
}

#[tokio::test]
async fn tokens_and_logprobs_are_identical_however_a_request_is_served() {
    let together = async |server: &Server, count| {
        join_all((0..count).map(|i| server.generate(request(i)))).await
    };
    let alone = together(&Server::start(&["--policy", "serial"]).await, 6).await;

    let server = Server::start(&[]).await;
    assert_same(&together(&server, 32).await, &alone, "among 31 others");
    let cached = together(&server, 6).await;
    assert!(receipts(&cached).all(|receipt| receipt.saved_flops > 0));
    assert_same(&cached, &alone, "after a cache hit");
    drop(server);

    let chunked = together(
        &Server::start(&["--max-step-tokens", "7", "--threads", "1"]).await,
        6,
    )
    .await;
    assert_same(&chunked, &alone, "in chunks, on one thread");

    let preempted = together(&Server::start(&["--kv-cache-mib", "4"]).await, 6).await;
    assert!(receipts(&preempted).any(|receipt| receipt.wasted_flops > 0));
    assert_same(&preempted, &alone, "preempted");
}

#[tokio::test]
async fn speculation_changes_no_token_at_either_precision() {
    let passage = &include_str!("../../../LICENSE")[450..900]
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ");
    let ask = |temperature| GenerateRequest {
        messages: vec![brim_grpc::Message {
            role: "user".into(),
            content: format!("Repeat this text exactly:\n\n{passage}"),
            ..Default::default()
        }],
        temperature: Some(temperature),
        seed: Some(1),
        ..greedy(&[], 48)
    };
    for precision in ["exact", "int8"] {
        let mut answers = Vec::new();
        // Only the adaptive policy guesses.
        for policy in ["serial", "adaptive"] {
            let server = Server::start(&["--precision", precision, "--policy", policy]).await;
            answers.push([
                server.generate(ask(0.0)).await.logprobs,
                server.generate(ask(0.5)).await.logprobs,
            ]);
            // Only an accepted draft token lets a step give a request more than one token.
            let steps = server.metric("step_sequences_count").await;
            assert_eq!(
                steps < 2.0 * 48.0,
                policy == "adaptive",
                "{policy} took {steps} steps at {precision}"
            );
        }
        assert_eq!(answers[0], answers[1]);
    }
}

#[tokio::test]
async fn eight_bits_are_compared_with_their_loss_in_quality() {
    let _machine = MACHINE.lock().await;
    let text = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&text, &include_str!("../../../LICENSE")[..4000]).unwrap();
    let flags = [
        "compare",
        "--json",
        "--int8",
        "--clients",
        "2",
        "--requests",
        "2",
        "--output-tokens",
        "2",
        "--quality-text",
    ];
    let quality = &json(&[&flags, &[text.path().to_str().unwrap()]])["targets"][3]["quality"];
    assert!(
        (1e-5..0.01).contains(&quality["mean_kl_divergence"].as_f64().unwrap()),
        "{quality}"
    );
    assert!(
        quality["same_top_token"].as_f64().unwrap() > 0.9,
        "{quality}"
    );
}
