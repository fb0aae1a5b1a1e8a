//! Several answers to one request, echoed prompts, and what steers the choice of a token.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use brim_meter::{Tokens, Work};
use serde_json::{Value, json};

use crate::rig::*;
use crate::scripted::{NOT_FINITE, SHAPE};
use crate::tokenizers::*;

fn each(answer: &Value, field: &str) -> Value {
    answer["choices"]
        .as_array()
        .unwrap()
        .iter()
        .map(|choice| choice[field].clone())
        .collect()
}

#[tokio::test]
async fn choices_share_their_prompt_which_is_computed_and_billed_once() {
    for prefix_cache in [true, false] {
        let mut plan = Plan::default();
        plan.settings.batching.prefix_cache = prefix_cache;
        let server = plan.start(&bytes("ab")).await;
        let answer = server
            .ok(TEXT, json!({"prompt": "p".repeat(199) + "<go>", "n": 4}))
            .await;
        assert_eq!(
            (each(&answer, "text"), each(&answer, "index")),
            (json!(vec!["ab"; 4]), json!([0, 1, 2, 3]))
        );
        let (usage, receipt) = (&answer["usage"], &answer["usage"]["receipt"]);
        assert_eq!(
            [
                &usage["prompt_tokens"],
                &usage["prompt_tokens_details"]["cached_tokens"],
                &usage["completion_tokens"]
            ],
            [200, 0, 12]
        );
        let flops = |cached| {
            Work::of_request(Tokens {
                prompt: 200,
                cached,
                output: 3,
            })
            .flops(&SHAPE)
        };
        // Each further choice computes the prompt's last, partial block again.
        let again = Work::positions(192, 8).flops(&SHAPE);
        assert_eq!(receipt["useful_flops"], flops(0) + 3 * (flops(192) - again));
        assert_eq!(
            [
                &receipt["wasted_flops"],
                &receipt["wasted_flops_by_cause"]["recomputed"]
            ],
            [3 * again; 2]
        );
        assert_eq!(server.metric("requests_total", &[]).await, 1.0);
        assert!(
            (server.metric("cost_usd_total", &["busy"]).await / usage["cost"].as_f64().unwrap()
                - 1.0)
                .abs()
                < 1e-9
        );
        server.assert_empty().await;
    }
}

#[tokio::test]
async fn a_list_of_prompts_is_answered_in_order_whole_or_streamed() {
    let server = start(&bytes("abc")).await;
    let body = json!({"prompt": ["<go>", [GO, 0, 0]], "n": 2, "max_tokens": 3, "stream_options": {"include_usage": true}});
    let answer = server.ok(TEXT, body.clone()).await;
    assert_eq!(each(&answer, "text"), json!(["abc", "abc", "c", "c"]));
    assert_eq!(
        each(&answer, "finish_reason"),
        json!(["length", "length", "stop", "stop"])
    );

    let events = server.stream(TEXT, body).await;
    for index in 0..4 {
        let own: Vec<_> = events
            .iter()
            .filter(|event| event["choices"][0]["index"] == index)
            .cloned()
            .collect();
        assert_eq!(answer["choices"][index]["text"], texts(&own).concat());
        assert_eq!(
            answer["choices"][index]["finish_reason"],
            own[own.len() - 1]["choices"][0]["finish_reason"]
        );
    }
    let usage = &events[events.len() - 2]["usage"];
    assert_eq!(
        [&usage["prompt_tokens"], &usage["completion_tokens"]],
        [4, 10]
    );
}

#[tokio::test]
async fn a_failure_or_a_caller_who_leaves_ends_every_choice_and_is_booked_once() {
    let server = start(&[NOT_FINITE]).await;
    *server.script.step_time.lock().unwrap() = Duration::from_millis(2);
    let endless =
        json!({"prompt": ["<go>a", "<go>"], "n": 3, "ignore_eos": true, "max_tokens": 90_000});
    server.refusal(TEXT, &endless, 500).await;
    server.assert_empty().await;

    server.script.answer.lock().unwrap().clear();
    let caller = server.spawn(TEXT, endless);
    server.until_metric("requests_running", &[], 6.0).await;
    caller.abort();
    server
        .until_metric("requests_total", &["cancelled"], 1.0)
        .await;
    assert_eq!(server.metric("requests_total", &[]).await, 2.0);
    server.assert_empty().await;
}

#[tokio::test]
async fn echo_scores_every_prompt_token_even_when_the_prompt_is_cached() {
    let server = start(&bytes("z")).await;
    let prompt = "é".repeat(50) + "<go>";
    server.ok(TEXT, json!({"prompt": prompt})).await;
    for (max_tokens, said) in [(1, "z"), (0, "")] {
        let body = json!({"prompt": prompt, "echo": true, "logprobs": 1, "n": 2, "max_tokens": max_tokens});
        let answer = server.ok(TEXT, body.clone()).await;
        assert_eq!(each(&answer, "text"), json!(vec![prompt.clone() + said; 2]));
        let scores: Value = [None]
            .into_iter()
            .chain(vec![Some(-0.5); 100 + max_tokens])
            .collect();
        assert_eq!(answer["choices"][0]["logprobs"]["token_logprobs"], scores);
        assert_eq!(
            answer["choices"][0]["logprobs"],
            answer["choices"][1]["logprobs"]
        );
        assert_eq!(answer["usage"]["prompt_tokens_details"]["cached_tokens"], 0);
        let events = server.stream(TEXT, merged(body, &json!({"n": 1}))).await;
        assert_eq!(texts(&events).concat(), prompt.clone() + said);
    }
}

#[tokio::test]
async fn biases_and_penalties_reach_the_engine() {
    let server = start(&bytes("aab")).await;
    let body = json!({"prompt": [GO], "logit_bias": {"98": 3}, "presence_penalty": 1, "frequency_penalty": 0.5, "repetition_penalty": 2});
    server.ok(TEXT, body).await;
    let last = server.script.last_adjustments.lock().unwrap();
    let found: Vec<_> = last
        .iter()
        .map(|change| (change.token, change.damping, change.shift))
        .collect();
    assert_eq!(found, [(98, 2.0, 1.5), (GO, 2.0, 0.0), (97, 2.0, -2.0)]);
}

#[tokio::test]
async fn the_models_generation_config_gives_what_a_request_leaves_out() {
    let plan = Plan::default();
    let file = plan.folder.path().join("generation_config.json");
    std::fs::write(&file, r#"{"top_p": 7}"#).unwrap();
    let error = format!(
        "{:#}",
        brim_runtime::GenerationConfig::load(plan.folder.path()).unwrap_err()
    );
    assert!(
        error.contains("generation_config.json") && error.contains("top_p"),
        "{error}"
    );

    std::fs::write(&file, r#"{"do_sample": true, "temperature": 0.5, "top_k": 20, "top_p": 0.75, "eos_token_id": [1]}"#).unwrap();
    let server = plan.start(&[]).await;
    server.ok(CHAT, chat(json!({"top_k": 0}))).await;
    let seen = server.script.last_sampling.lock().unwrap().unwrap();
    assert_eq!((seen.temperature, seen.top_k, seen.top_p), (0.5, 0, 0.75));
    assert_eq!(server.script.steps.load(SeqCst), 1);
}

#[tokio::test]
async fn echoed_offsets_count_the_special_tokens_that_the_text_spells_and_no_others() {
    let folder = crate::tokenizers::folder(&crate::tokenizers::sentence_piece(), &json!({}));
    let server = Plan {
        folder,
        ..Plan::default()
    }
    .start(&[])
    .await;
    let body = json!({"prompt": "a<go>bc", "echo": true, "logprobs": 0, "max_tokens": 0});
    let answer = server.ok(TEXT, body).await;
    assert_eq!(
        answer["choices"][0]["logprobs"]["text_offset"],
        json!([0, 0, 1, 5, 6])
    );
}
