use serde::Deserialize;
use serde_json::{Value, json};

use crate::rig::*;

const TOLERANCE: f32 = 0.05;
/// The greedy token must match wherever the reference's best leads its second by more.
const MARGIN: f32 = 0.1;

/// Written by `scripts/make_references.py`.
#[derive(Deserialize)]
struct Reference {
    model: String,
    /// The last case's prompt is this chat.
    chat: Value,
    cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    prompt: Vec<u32>,
    steps: Vec<Vec<(u32, f32)>>,
}

async fn assert_matches_transformers(reference: &str, flags: &[&str]) {
    let reference: Reference = serde_json::from_str(reference).unwrap();
    let server = Server::start(&[&["--model", &reference.model], flags].concat()).await;
    let mut worst = 0.0_f32;
    for Case { prompt, steps } in &reference.cases {
        let (mut known, mut steps) = (prompt.clone(), &steps[..]);
        while !steps.is_empty() {
            for found in server.generate(greedy(&known, steps.len())).await.logprobs {
                let expected = steps.split_off_first().unwrap();
                for (token, logprob) in expected {
                    let same = found
                        .top
                        .iter()
                        .find(|entry| entry.token_id == *token)
                        .unwrap();
                    worst = worst.max((same.logprob - logprob).abs());
                }
                known.push(expected[0].0);
                // After a near tie that went the other way, go on from the reference's token.
                if found.chosen.unwrap().token_id != expected[0].0 {
                    assert!(
                        expected[0].1 - expected[1].1 <= MARGIN,
                        "at position {}",
                        known.len()
                    );
                    break;
                }
            }
        }
    }
    println!(
        "{}, {flags:?}: log-probabilities are within {worst}",
        reference.model
    );
    assert!(worst <= TOLERANCE);

    let tokenize = http_client().post(server.http.replace("/v1", "/tokenize"));
    let tokenized = tokenize
        .json(&json!({"messages": reference.chat}))
        .send()
        .await
        .unwrap();
    assert_eq!(
        tokenized.json::<Value>().await.unwrap()["tokens"],
        json!(reference.cases.last().unwrap().prompt)
    );
}

#[tokio::test]
async fn smollm2_135m_matches_transformers() {
    assert_matches_transformers(
        include_str!("../references/SmolLM2-135M.json"),
        &["--kernels=tuned"],
    )
    .await;
}

#[tokio::test]
async fn smollm2_135m_matches_transformers_on_candle() {
    // `adaptive` would cut the prompts into chunks of a few tokens, which candle is slow at.
    let flags = ["--kernels=candle", "--policy=fixed"];
    assert_matches_transformers(include_str!("../references/SmolLM2-135M.json"), &flags).await;
}

#[tokio::test]
#[ignore = "downloads 720 MB; CI runs it"]
async fn smollm2_360m_matches_transformers() {
    assert_matches_transformers(
        include_str!("../references/SmolLM2-360M.json"),
        &["--kernels=tuned"],
    )
    .await;
}

#[tokio::test]
async fn a_receipt_gives_the_worked_example_exactly() {
    let server = Server::start(&[]).await;
    let usage = server
        .generate(greedy(&Vec::from_iter(500..628), 128))
        .await
        .usage
        .unwrap();
    let receipt = usage.receipt.unwrap();
    assert_eq!(
        (
            receipt.useful_flops,
            receipt.wasted_flops,
            receipt.saved_flops
        ),
        (63_649_677_312, 0, 0)
    );
    assert_eq!(receipt.price_source, "example");
}
