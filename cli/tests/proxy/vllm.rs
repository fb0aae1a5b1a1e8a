//! The fields that people who move from vLLM send.

use serde_json::{Value, json};

use crate::rig::*;
use crate::tokenizers::*;

#[tokio::test]
async fn a_stop_token_ends_the_answer_and_is_kept_only_if_asked() {
    let server = start(&bytes("abcd")).await;
    let stop = |more| merged(json!({"stop_token_ids": [99], "max_tokens": 9}), &more);
    for (more, text) in [
        (json!({}), "ab"),
        (json!({"ignore_eos": true}), "ab"),
        (json!({"include_stop_str_in_output": true}), "abc"),
    ] {
        assert_eq!(
            server.answer(stop(more)).await,
            (text.into(), "stop".into())
        );
    }
    let (text, _) = server
        .answer(stop(json!({"min_tokens": 4, "seed": 1})))
        .await;
    assert!(
        text.starts_with("ab") && text.ends_with('d') && !text.contains('c'),
        "{text}"
    );
    let kept = json!({"stop": "bc", "include_stop_str_in_output": true});
    assert_eq!(server.answer(kept).await.0, "abc");
}

#[tokio::test]
async fn a_stop_string_may_spell_out_a_special_token() {
    let server = start(
        &[
            bytes("a\n"),
            vec![START],
            bytes("b"),
            vec![START],
            bytes("user!"),
        ]
        .concat(),
    )
    .await;
    for (more, text) in [
        (json!({"stop": "<s>"}), "a\n"),
        (json!({"stop": "\n<s>"}), "a"),
        (json!({"stop": ["<s>user", "x"]}), "a\nb"),
        (
            json!({"stop": "<s>user", "include_stop_str_in_output": true}),
            "a\nb<s>user",
        ),
        (json!({"stop": "<s>never"}), "a\nbuser!"),
        (json!({"stop": "<"}), "a\nbuser!"),
        (json!({"stop": "\nb"}), "a"),
        (json!({"skip_special_tokens": false}), "a\n<s>b<s>user!"),
    ] {
        assert_eq!(server.answer(more.clone()).await.0, text, "{more}");
    }
}

#[tokio::test]
async fn banned_tokens_are_never_sampled() {
    let server = start(&bytes("abcbc")).await;
    let allowed = json!({"allowed_token_ids": [120, 121], "max_tokens": 20, "seed": 1});
    let (text, _) = server.answer(allowed).await;
    assert_eq!((text.len(), text.trim_matches(['x', 'y'])), (20, ""));
    let words = json!({"bad_words": ["abc"], "allowed_token_ids": [97, 98, 99, END], "seed": 2, "min_tokens": 3});
    let (text, _) = server.answer(words).await;
    assert!(
        ["aba", "abb"].contains(&&text[..3]) && !text.contains("abc"),
        "{text}"
    );
}

#[tokio::test]
async fn bans_give_way_to_a_grammar_that_needs_the_token() {
    let server = start(&[]).await;
    let body = json!({"guided_choice": ["yes"], "bad_words": ["e"], "seed": 1});
    assert_eq!(server.answer(body).await.0, "yes");
}

#[tokio::test]
async fn prompt_logprobs_come_in_vllms_shape_and_change_nothing_else() {
    let server = start(&bytes("z")).await;
    let body = json!({"prompt": "ab<go>", "prompt_logprobs": 2, "logprobs": 1, "max_tokens": 1});
    let choice = server.ok(TEXT, body).await["choices"][0].take();
    let entry = |logprob: f64, rank: u8, text: &str| json!({"logprob": logprob, "rank": rank, "decoded_token": text});
    assert_eq!(choice["prompt_logprobs"][0], Value::Null);
    assert_eq!(
        choice["prompt_logprobs"][1],
        json!({"98": entry(-0.5, 1, "b"), "99": entry(-1.5, 2, "c")})
    );
    assert_eq!(choice["text"], "z");
    assert_eq!(choice["logprobs"]["top_logprobs"], json!([{"z": -0.5}]));

    let answer = server.ok(CHAT, chat(json!({"prompt_logprobs": 0}))).await;
    assert_eq!(
        answer["usage"]["prompt_tokens"],
        answer["prompt_logprobs"].as_array().unwrap().len()
    );
    assert_eq!(answer["choices"][0]["logprobs"], Value::Null);
}

#[tokio::test]
async fn a_prompt_is_truncated_from_either_side() {
    let server = start(&[]).await;
    let cut = async |more| {
        let body = merged(
            json!({"prompt": "abcdef", "echo": true, "max_tokens": 0}),
            &more,
        );
        server.ok(TEXT, body).await["choices"][0]["text"].take()
    };
    assert_eq!(cut(json!({"truncate_prompt_tokens": 2})).await, "ef");
    assert_eq!(
        cut(json!({"truncate_prompt_tokens": 2, "truncation_side": "right"})).await,
        "ab"
    );
    assert_eq!(cut(json!({"truncate_prompt_tokens": 7})).await, "abcdef");
    let long =
        json!({"prompt": "a".repeat(150_000), "truncate_prompt_tokens": -1, "max_tokens": 99_990});
    assert_eq!(server.ok(TEXT, long).await["usage"]["prompt_tokens"], 10);
}

#[tokio::test]
async fn a_chat_can_end_in_or_after_its_final_message() {
    for (filter, continued) in [
        ("", "[user Hi][assistant So, "),
        ("| trim", "[user Hi][assistant So,"),
    ] {
        let template = "{% for m in messages %}[{{ m.role }} {{ m.content FILTER }}]{% endfor %}{{ '<go>' if add_generation_prompt }}";
        let folder = folder(
            &byte_level(),
            &json!({"chat_template": template.replace("FILTER", filter)}),
        );
        let server = Plan {
            folder,
            ..Plan::default()
        }
        .start(&[])
        .await;
        let messages =
            json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "So, "}]);
        let render = |more| server.rendered(merged(json!({"messages": messages}), &more));
        assert_eq!(
            render(json!({"continue_final_message": true})).await,
            continued
        );
        assert_eq!(
            render(json!({"add_generation_prompt": false})).await,
            format!("{continued}]")
        );
        assert_eq!(render(json!({})).await, format!("{continued}]<go>"));
    }
}

#[tokio::test]
async fn requests_with_different_salts_share_no_cached_blocks() {
    let server = start(&[]).await;
    for (salt, cached) in [
        (Some("a"), 0),
        (Some("b"), 0),
        (None, 0),
        (Some("a"), 32),
        (None, 32),
    ] {
        let answer = server
            .ok(TEXT, json!({"prompt": "p".repeat(40), "cache_salt": salt}))
            .await;
        assert_eq!(
            answer["usage"]["prompt_tokens_details"]["cached_tokens"], cached,
            "{salt:?}"
        );
    }
}

#[tokio::test]
async fn a_value_that_cannot_be_served_is_a_400_that_names_it() {
    let server = start(&[]).await;
    server
        .ok(
            CHAT,
            chat(json!({"priority": 0, "bad_words": [], "allowed_token_ids": []})),
        )
        .await;
    for (field, more) in [
        ("priority", json!({"priority": -1})),
        ("stop_token_ids", json!({"stop_token_ids": [VOCABULARY]})),
        (
            "allowed_token_ids",
            json!({"allowed_token_ids": [VOCABULARY]}),
        ),
        (
            "allowed_token_ids",
            json!({"allowed_token_ids": [END], "min_tokens": 1}),
        ),
        ("bad_words", json!({"bad_words": [" "]})),
        ("prompt_logprobs", json!({"prompt_logprobs": -1})),
        (
            "prompt_logprobs",
            json!({"prompt_logprobs": 1, "stream": true}),
        ),
        (
            "truncate_prompt_tokens",
            json!({"truncate_prompt_tokens": 0}),
        ),
        (
            "truncate_prompt_tokens",
            json!({"truncate_prompt_tokens": -1, "max_tokens": 100_000}),
        ),
        (
            "continue_final_message",
            json!({"continue_final_message": true, "add_generation_prompt": true}),
        ),
    ] {
        assert_eq!(server.refusal(CHAT, chat(more), 400).await["param"], field);
    }
}

#[tokio::test]
async fn a_prompt_that_cannot_fit_gets_the_words_that_clients_trim_by() {
    let mut plan = Plan::default();
    plan.capacity.kv_blocks = 10;
    let server = plan.start(&[]).await;
    for prompt in [
        json!(vec![1; 200]),
        json!(vec![1; 100_000]),
        json!("a".repeat(2 << 20)),
    ] {
        let error = server.refusal(TEXT, json!({"prompt": prompt}), 400).await;
        let message = error["message"].as_str().unwrap();
        assert!(
            message.contains("this model's maximum context length is"),
            "{message}"
        );
    }
}

#[tokio::test]
async fn reasoning_has_both_its_names_and_every_response_a_fingerprint() {
    let folder = folder(
        &byte_level(),
        &json!({"chat_template": "{# <think> #}<go>"}),
    );
    let server = Plan {
        folder,
        ..Plan::default()
    }
    .start(&bytes("<think>hm</think>so"))
    .await;
    let whole = server.ok(CHAT, chat(json!({}))).await;
    let message = &whole["choices"][0]["message"];
    assert_eq!(
        [&message["reasoning"], &message["reasoning_content"]],
        ["hm"; 2]
    );
    let events = server.stream(CHAT, chat(json!({}))).await;
    let pieces = events
        .iter()
        .filter_map(|event| event["choices"][0]["delta"]["reasoning"].as_str());
    assert_eq!(pieces.collect::<String>(), "hm");
    assert!(
        whole["system_fingerprint"]
            .as_str()
            .unwrap()
            .starts_with("brim-")
    );
    assert_eq!(events[3]["system_fingerprint"], whole["system_fingerprint"]);
}
