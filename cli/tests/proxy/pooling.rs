//! Embeddings and reranking, with the real engine on small checkpoints, beside a scripted chat model.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use brim_engine::{DeviceId, Options, Target};
use brim_meter::Rates;
use brim_runtime::Model;
use brim_server::{Lent, Source};
use brim_text::Tokenizer;
use serde_json::{Value, json};

use crate::batch::client::User;
use crate::fuzz::mutate;
use crate::rig::*;
use crate::tokenizers::bytes;
use crate::upstreams::in_front_of;

const EMBEDDINGS: &str = "/v1/embeddings";
const RERANK: &str = "/v1/rerank";

fn folder(name: &str) -> PathBuf {
    Path::new("../engine/tests/checkpoints/pooling").join(name)
}

fn reference(name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(folder(name).join("reference.json")).unwrap()).unwrap()
}

fn each(list: &Value, field: &str) -> Vec<Value> {
    list.as_array()
        .unwrap()
        .iter()
        .map(|item| item[field].clone())
        .collect()
}

fn numbers(list: &Value) -> Vec<f64> {
    serde_json::from_value(list.clone()).unwrap()
}

fn with(mut plan: Plan, names: &[&str]) -> Plan {
    let options = Options {
        target: Target {
            device: Some(DeviceId::Cpu),
            threads: 1,
            ..Target::default()
        },
        precision: Default::default(),
        kv_cache_int8: false,
        kv_cache_mib: None,
        max_step_tokens: 64,
        max_sequences: 8,
        random_weights: false,
        dcgm_url: None,
    };
    for name in names {
        let loaded = Model {
            engine: brim_engine::load(&folder(name), &options).unwrap(),
            tokenizer: Arc::new(Tokenizer::load(&folder(name)).unwrap()),
            ..plan.load(&Arc::default())
        };
        let source = Source::Local(plan.settings.local(Arc::new(Lent::new(loaded))));
        plan.settings.other_models.push(model(name, source));
    }
    plan
}

#[tokio::test]
async fn texts_get_the_vectors_and_the_token_counts_of_sentence_transformers() {
    let names = ["bert", "xlm-roberta", "qwen3-last", "qwen3-mean"];
    let server = with(Plan::default(), &names).start(&[]).await;
    for name in names {
        let cases = &reference(name)["cases"];
        let body =
            json!({"model": name, "input": each(cases, "text"), "truncate_prompt_tokens": -1});
        let answer = server.ok(EMBEDDINGS, body).await;
        let vectors = each(&answer["data"], "embedding");
        for (found, expected) in vectors.iter().zip(each(cases, "vector")) {
            let (found, expected) = (numbers(found), numbers(&expected));
            assert!(
                found.len() == 32
                    && found
                        .iter()
                        .zip(expected)
                        .all(|(a, b)| (a - b).abs() < 0.01),
                "{name}"
            );
        }
        let tokens: usize = each(cases, "tokens")
            .iter()
            .map(|ids| numbers(ids).len())
            .sum();
        let counts = ["prompt_tokens", "total_tokens", "completion_tokens"]
            .map(|count| &answer["usage"][count]);
        assert_eq!(counts, [tokens, tokens, 0]);
        let by_ids = server
            .ok(
                EMBEDDINGS,
                json!({"model": name, "input": each(cases, "tokens")}),
            )
            .await;
        assert_eq!(by_ids["data"], answer["data"]);
        let is_cached = by_ids["usage"]["prompt_tokens_details"]["cached_tokens"] != 0;
        assert_eq!(is_cached, name == "qwen3-last");
    }
    server.assert_empty().await;
}

#[tokio::test]
async fn documents_come_back_best_first_with_the_scores_of_sentence_transformers() {
    let names = ["bert-reranker", "xlm-roberta-reranker"];
    let server = with(Plan::default(), &names).start(&[]).await;
    for (name, route) in names.into_iter().zip([RERANK, "/v2/rerank"]) {
        let (query, cases) = (&reference(name)["query"], &reference(name)["cases"]);
        let body = json!({"model": name, "query": query, "documents": each(cases, "text")});
        let answer = server.ok(route, body.clone()).await;
        let scores = numbers(&each(&answer["results"], "relevance_score").into());
        assert!(scores.len() == 4 && scores.is_sorted_by(|a, b| a >= b));
        for (result, score) in answer["results"].as_array().unwrap().iter().zip(scores) {
            let case = &cases[result["index"].as_u64().unwrap() as usize];
            assert_eq!(result["document"]["text"], case["text"]);
            assert!(
                (score - numbers(&case["vector"])[0]).abs() < 0.005,
                "{name}"
            );
        }
        let flops: f64 = numbers(&each(cases, "flops").into()).iter().sum();
        let receipt = &answer["usage"]["receipt"];
        assert_eq!(
            [&receipt["useful_flops"], &receipt["wasted_flops"]],
            [flops as u64, 0]
        );

        let fewer = json!({"documents": cases, "top_n": 2, "return_documents": false});
        let best = server.ok(route, merged(body.clone(), &fewer)).await["results"].take();
        assert_eq!(each(&best, "index"), each(&answer["results"], "index")[..2]);
        assert!(best[0].get("document").is_none());
        let cut = server
            .ok(route, merged(body, &json!({"max_tokens_per_doc": 1})))
            .await;
        assert_eq!(
            cut["usage"]["prompt_tokens"],
            4 * (numbers(&cases[0]["tokens"]).len() - usize::from(route != RERANK))
        );
    }
}

#[tokio::test]
async fn fewer_dimensions_are_the_first_ones_at_length_one() {
    let server = with(Plan::default(), &["bert"]).start(&[]).await;
    let embed = async |dimensions: usize| {
        let body = json!({"model": "bert", "input": "sell", "dimensions": dimensions});
        numbers(&server.ok(EMBEDDINGS, body).await["data"][0]["embedding"])
    };
    let (whole, cut) = (embed(32).await, embed(2).await);
    let expected = [whole[0], whole[1]].map(|value| value / whole[0].hypot(whole[1]));
    assert!(cut.len() == 2 && cut.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-6));
}

#[tokio::test]
async fn a_bad_request_names_its_field_and_its_cause() {
    let server = with(Plan::default(), &["bert", "bert-reranker"])
        .start(&[])
        .await;
    let embed = |more| {
        (
            EMBEDDINGS,
            merged(json!({"model": "bert", "input": "a"}), &more),
        )
    };
    let rerank = |more| {
        (
            RERANK,
            merged(
                json!({"model": "bert-reranker", "query": "a", "documents": ["b"]}),
                &more,
            ),
        )
    };
    for ((route, body), field, words) in [
        (
            embed(json!({"input": [2, 9, 9, 3], "truncate_prompt_tokens": 3})),
            "input[0]",
            "only text can be cut",
        ),
        (
            embed(json!({"input": ["a", "b ".repeat(119)]})),
            "input[1]",
            "has 121 tokens",
        ),
        (
            embed(json!({"input": [[9, 10, 11]]})),
            "input[0]",
            "check_embedding_ctx_length=False",
        ),
        (
            embed(json!({"input": [2, 900, 3]})),
            "input[0]",
            "token id 900",
        ),
        (embed(json!({"input": []})), "input", "1 to 2048"),
        (
            embed(json!({"input": vec!["a"; 2049]})),
            "input",
            "not 2049",
        ),
        (
            embed(json!({"input": "a".repeat(2 << 20)})),
            "input[0]",
            "the limit is 1048576",
        ),
        (
            embed(json!({"input": ["a", 1]})),
            "input",
            "must be a string",
        ),
        (
            embed(json!({"dimensions": 33})),
            "dimensions",
            "from 1 to 32",
        ),
        (
            embed(json!({"encoding_format": "int8"})),
            "encoding_format",
            "base64",
        ),
        (
            embed(json!({"truncate_prompt_tokens": 2})),
            "input[0]",
            "the model adds 2",
        ),
        (
            embed(json!({"truncate_prompt_tokens": 0})),
            "truncate_prompt_tokens",
            "not 0",
        ),
        (
            embed(json!({"model": "owner/model"})),
            "model",
            "/v1/chat/completions",
        ),
        (
            embed(json!({"model": "bert-reranker"})),
            "model",
            "/v1/rerank",
        ),
        (rerank(json!({"model": "bert"})), "model", "/v1/embeddings"),
        (rerank(json!({"documents": []})), "documents", "empty"),
        (
            rerank(json!({"documents": [{"title": "b"}]})),
            "documents[0]",
            "text",
        ),
        (
            rerank(json!({"max_tokens_per_doc": 0})),
            "max_tokens_per_doc",
            "at least 1",
        ),
        (
            (CHAT, chat(json!({"model": "bert"}))),
            "model",
            "/v1/embeddings",
        ),
    ] {
        let error = server.refusal(route, &body, 400).await;
        assert!(
            error["param"] == field && error["message"].as_str().unwrap().contains(words),
            "{error}"
        );
    }
    assert_eq!(server.metric("steps_total", &[]).await, 0.0);
}

#[tokio::test]
async fn prompt_tokens_are_charged_and_kept_and_a_caller_who_leaves_is_booked_once() {
    let folder = tempfile::tempdir().unwrap();
    let mut plan = Plan::with_ledger(folder.path());
    plan.settings.prices.rates = Some(Rates {
        prompt: 1e6,
        cached: 1e6,
        output: 5e6,
        priority: 1.0,
        flex: 1.0,
    });
    let server = with(plan, &["bert"]).start(&bytes("ok")).await;
    let body = json!({"model": "bert", "input": ["ab", "c"], "user": "u"});
    let answer = server.ok(EMBEDDINGS, body.clone()).await;
    assert_eq!(answer["usage"]["receipt"]["charge"], 7.0);
    let stored = server
        .get(&format!("/v1/receipts/{}", answer["id"].as_str().unwrap()))
        .await;
    assert_eq!(
        stored.json::<Value>().await.unwrap()["usage"],
        answer["usage"]
    );

    // The chat model holds the device, so the inputs wait.
    server.script.hold_at.store(1, SeqCst);
    let chat = server.spawn(CHAT, chat(json!({})));
    server.until_step(1).await;
    let leaving = server.spawn(EMBEDDINGS, body);
    tokio::time::sleep(std::time::Duration::from_millis(200)).await;
    leaving.abort();
    tokio::time::sleep(std::time::Duration::from_millis(200)).await;
    server.script.hold_at.store(0, SeqCst);
    assert_eq!(
        chat.await.unwrap()["choices"][0]["message"]["content"],
        "ok"
    );
    server.until_metric("requests_total", &["bert"], 2.0).await;
    server.assert_empty().await;
    assert_eq!(
        server.metric("tokens_total", &["bert", "output"]).await,
        0.0
    );
}

#[tokio::test]
async fn an_upstream_and_a_batch_job_give_the_same_results() {
    for (name, route, field) in [
        ("bert", EMBEDDINGS, "data"),
        ("bert-reranker", RERANK, "results"),
    ] {
        let (folder, mut plan) = (tempfile::tempdir().unwrap(), Plan::default());
        plan.settings.model_name.clear();
        let mut plan = with(plan, &[name]);
        plan.settings.other_models[0].name = Some("owner/model".into());
        let inner = plan.start(&[]).await;
        let mut plan = in_front_of(&[&inner], None);
        plan.settings.ledger = Plan::with_ledger(folder.path()).settings.ledger;
        let outer = plan.start(&[]).await;

        let texts = json!(["sell", "a copy of it", "b"]);
        let body = json!({"input": texts, "dimensions": 8, "encoding_format": "base64", "query": "a", "documents": texts, "top_n": 2});
        let (direct, through) = (
            inner.ok(route, body.clone()).await,
            outer.ok(route, body.clone()).await,
        );
        assert_eq!(through[field], direct[field]);
        assert_eq!(
            through["usage"]["total_tokens"],
            direct["usage"]["total_tokens"]
        );
        let receipt = &through["usage"]["receipt"];
        assert!(
            receipt["device_seconds"].as_f64() > Some(0.0) && receipt.get("useful_flops").is_none()
        );
        let bad = merged(body.clone(), &json!({"truncate_prompt_tokens": 0}));
        assert_eq!(
            outer.refusal(route, &bad, 400).await,
            inner.refusal(route, &bad, 400).await
        );

        let (user, line) = (
            User::of(&outer, ""),
            json!({"custom_id": "1", "url": route, "body": body}),
        );
        let ended = user
            .ended(&user.submit(line.to_string(), route, "24h").await)
            .await;
        assert_eq!(ended.answers[0]["response"]["body"][field], direct[field]);
        assert_eq!(
            ended.job["usage"]["input_tokens"],
            direct["usage"]["total_tokens"]
        );
    }
}

#[tokio::test]
async fn no_mutation_of_a_request_is_a_server_error() {
    let server = with(Plan::default(), &["bert", "xlm-roberta-reranker"])
        .start(&[])
        .await;
    let cut = json!({"truncate_prompt_tokens": 9, "truncation_side": "left", "user": "u", "metadata": {"a": "b"}});
    let seeds = [
        (
            EMBEDDINGS,
            json!({"model": "bert", "input": ["a b c d e f g h i j", ""], "dimensions": 4, "add_special_tokens": true}),
        ),
        (
            EMBEDDINGS,
            json!({"model": "bert", "input": [[2, 9, 3]], "encoding_format": "base64"}),
        ),
        (
            RERANK,
            json!({"model": "xlm-roberta-reranker", "query": "abc def", "documents": ["g", {"text": "h"}], "top_n": 1, "max_tokens_per_doc": 5}),
        ),
    ];
    let (mut random, mut answered) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..1500 {
        let (route, body) = random.choice(&seeds).unwrap().clone();
        let mut body = merged(body, &cut);
        (0..random.u8(1..3)).for_each(|_| mutate(&mut body, &mut random));
        let status = server.post(route, &body).await.status();
        assert!(!status.is_server_error(), "{body}");
        answered += usize::from(status == 200);
    }
    assert!((100..1400).contains(&answered), "{answered}");
    server.assert_empty().await;
}

#[tokio::test]
async fn a_reranker_cuts_the_end_that_it_is_told_to() {
    let server = with(Plan::default(), &["bert-reranker"]).start(&[]).await;
    let score = async |document: String, side: &str| {
        let body = json!({"model": "bert-reranker", "query": "a", "documents": [document], "truncation_side": side});
        server.ok(RERANK, body).await["results"][0]["relevance_score"].take()
    };
    let [first, last] = ["b ", "c "].map(|word| word.repeat(200));
    assert_eq!(
        score(first.clone() + &last, "left").await,
        score(last.clone(), "right").await
    );
    assert_eq!(
        score(first.clone() + &last, "right").await,
        score(first, "left").await
    );
}

#[tokio::test]
async fn requests_past_the_queue_are_refused_while_the_device_is_held() {
    let mut plan = Plan::default();
    (
        plan.settings.batching.max_queue,
        plan.settings.batching.max_sequences,
    ) = (1, 1);
    let server = with(plan, &["bert"]).start(&[]).await;
    server.script.hold_at.store(1, SeqCst);
    let _chat = server.spawn(CHAT, chat(json!({})));
    server.until_step(1).await;
    let sent =
        [(); 3].map(|()| server.spawn(EMBEDDINGS, json!({"model": "bert", "input": ["a", "b"]})));
    let (first, ..) = futures::future::select_all(sent).await;
    server.script.hold_at.store(0, SeqCst);
    assert!(
        first.unwrap()["error"]["message"]
            .as_str()
            .unwrap()
            .contains("max_queue is 1")
    );
}
