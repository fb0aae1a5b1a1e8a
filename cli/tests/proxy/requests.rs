use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use brim_step::Sampling;
use serde_json::{Value, json};

use crate::rig::*;
use crate::scripted::NOT_FINITE;
use crate::tokenizers::*;

#[tokio::test]
async fn nulls_neutral_values_and_unknown_fields_are_accepted() {
    let server = start(&bytes("ok")).await;
    let optional = "model max_tokens max_completion_tokens min_tokens temperature top_p top_k seed logprobs top_logprobs \
        stop stream_options ignore_eos n tools tool_choice response_format logit_bias presence_penalty user";
    let nulls: Value = optional
        .split_whitespace()
        .map(|field| (field, Value::Null))
        .collect();
    for more in [
        nulls,
        json!({"stop": []}),
        json!({"stop": ""}),
        json!({"stop": ["a", "b"], "seed": -1, "top_k": -1}),
        json!({"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}, "logit_bias": {}}),
        json!({"n": 1, "presence_penalty": 0, "frequency_penalty": 0.0, "repetition_penalty": 1.0, "seed": u64::MAX}),
        json!({"user": "u", "store": false, "metadata": {"a": [1]}, "something_new": 3}),
    ] {
        assert_eq!(server.answer(more).await.0, "ok");
    }
}

#[tokio::test]
async fn other_spellings_of_messages_equal_the_plain_form() {
    let server = start(&[]).await;
    let messages = json!([
        {"role": "developer", "content": [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief"}]},
        {"role": "assistant", "content": null, "tool_calls": [], "refusal": null},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    ]);
    assert_eq!(
        server.rendered(json!({"messages": messages})).await,
        "<s>system: Be\nbrief;assistant: ;user: Hi;<go>"
    );
}

#[tokio::test]
async fn a_prompt_is_text_token_ids_or_a_list_of_one() {
    let server = start(&bytes("abcdefghijklmnopqrstuvwxyz")).await;
    for prompt in [
        json!("a<go>"),
        json!(["a<go>"]),
        json!([97, GO]),
        json!([[97, GO]]),
    ] {
        let answer = server.ok(TEXT, json!({"prompt": prompt})).await;
        assert_eq!(answer["choices"][0]["text"], "abcdefghijklmnop");
        assert_eq!(answer["usage"]["prompt_tokens"], 2);
    }
}

#[tokio::test]
async fn sampling_settings_reach_the_engine_and_every_request_has_a_seed() {
    let server = start(&[]).await;
    let seen = async |more| {
        server.ok(CHAT, chat(more)).await;
        server.script.last_sampling.lock().unwrap().unwrap()
    };
    let given = json!({"temperature": 0.5, "top_k": 7, "top_p": 0.25, "min_p": 0.125, "seed": 9, "logprobs": true, "top_logprobs": 3});
    let expected = Sampling {
        temperature: 0.5,
        top_k: 7,
        top_p: 0.25,
        min_p: 0.125,
        seed: 9,
        logprobs: Some(3),
        may_end: true,
    };
    assert_eq!(seen(given).await, expected);
    let (first, second) = (seen(json!({})).await, seen(json!({})).await);
    assert!(first.temperature == 1.0 && first.seed != second.seed);
}

#[tokio::test]
async fn a_bad_or_unsupported_field_is_a_400_that_names_it() {
    let server = start(&[]).await;
    let message = |message: Value| json!({"messages": [message]});
    let image = json!([{"type": "image_url", "image_url": {"url": "data:,"}}]);
    let in_chat = [
        ("n", json!({"n": 129})),
        ("best_of", json!({"best_of": 2})),
        ("echo", json!({"echo": true})),
        ("tools[0]", json!({"tools": [{"type": "function"}]})),
        (
            "tools[0]",
            json!({"tools": [{"function": {"name": "a\" | \"b"}}]}),
        ),
        ("tool_choice", json!({"tool_choice": "required"})),
        (
            "response_format.type",
            json!({"response_format": {"type": "yaml"}}),
        ),
        (
            "ignore_eos",
            json!({"response_format": {"type": "json_object"}, "ignore_eos": true}),
        ),
        ("presence_penalty", json!({"presence_penalty": 2.5})),
        ("repetition_penalty", json!({"repetition_penalty": 0})),
        ("logit_bias", json!({"logit_bias": {"5": 101}})),
        ("logit_bias", json!({"logit_bias": {"272": 1}})),
        (
            "chat_template_kwargs",
            json!({"chat_template_kwargs": {"messages": []}}),
        ),
        ("max_tokens", json!({"max_tokens": 0})),
        ("max_tokens", json!({"max_tokens": -1})),
        ("max_tokens", json!({"max_tokens": "ten"})),
        ("max_completion_tokens", json!({"max_completion_tokens": 0})),
        ("min_tokens", json!({"min_tokens": 5, "max_tokens": 4})),
        ("temperature", json!({"temperature": -0.1})),
        ("top_p", json!({"top_p": 1.5})),
        ("top_k", json!({"top_k": -2})),
        (
            "top_logprobs",
            json!({"logprobs": true, "top_logprobs": 21}),
        ),
        ("stop[0]", json!({"stop": [1]})),
        ("stop", json!({"stop": vec!["a"; 65]})),
        ("messages", json!({"messages": []})),
        ("messages", json!({"messages": null})),
        (
            "messages[0].role",
            message(json!({"role": "robot", "content": "a"})),
        ),
        ("messages[0].content", message(json!({"role": "user"}))),
        (
            "messages[0].content",
            message(json!({"role": "user", "content": image})),
        ),
        (
            "messages[0].tool_calls[0]",
            message(json!({"role": "assistant", "tool_calls": [{}]})),
        ),
    ];
    let prompts = [
        json!(""),
        json!([]),
        json!([VOCABULARY]),
        json!([-1]),
        json!(["a", ""]),
        json!(vec!["a"; 129]),
        Value::Null,
    ];
    let cases = (in_chat
        .into_iter()
        .map(|(field, more)| (CHAT, field, chat(more).to_string())))
    .chain(prompts.map(|prompt| (TEXT, "prompt", json!({"prompt": prompt}).to_string())))
    .chain([
        (
            TEXT,
            "echo",
            json!({"prompt": vec![1; 500], "echo": true, "n": 100, "logprobs": 20}).to_string(),
        ),
        (
            TEXT,
            "temperature",
            r#"{"prompt": "a", "temperature": NaN}"#.into(),
        ),
        (
            "/tokenize",
            "documents",
            chat(json!({"documents": [{}]})).to_string(),
        ),
        (
            "/detokenize",
            "tokens",
            json!({"tokens": [VOCABULARY]}).to_string(),
        ),
    ]);
    for (route, field, body) in cases {
        let error = server.refusal(route, &body, 400).await;
        assert_eq!(
            (&error["param"], &error["type"]),
            (&json!(field), &json!("invalid_request_error")),
            "{body}"
        );
        assert!(
            error["message"].as_str().unwrap().starts_with(field),
            "{error}"
        );
    }
    assert_eq!(server.script.steps.load(SeqCst), 0);
}

#[tokio::test]
async fn other_mistakes_get_an_error_in_openais_shape() {
    let server = start(&[]).await;
    let nested = format!("{{\"prompt\": {}", "[".repeat(10_000));
    for (route, body, status, words) in [
        (CHAT, "{\"messages\": [".into(), 400, "EOF"),
        (CHAT, "7".into(), 400, "a JSON object"),
        (
            CHAT,
            format!("{} and more", chat(json!({}))),
            400,
            "trailing",
        ),
        (CHAT, nested, 400, "100 levels of nesting"),
        (
            CHAT,
            chat(json!({"model": "gpt-4"})).to_string(),
            404,
            "this server has owner/model",
        ),
        (
            TEXT,
            json!({"prompt": "a".repeat(2 << 20)}).to_string(),
            400,
            "context of 100000",
        ),
        (TEXT, " ".repeat((16 << 20) + 1), 413, "16 MiB"),
        ("/chat/completions", "{}".into(), 404, "/v1"),
        ("/metrics", "{}".into(), 405, "POST"),
    ] {
        let error = server.refusal(route, body, status).await;
        assert!(
            error["message"].as_str().unwrap().contains(words),
            "{error}"
        );
    }
}

#[tokio::test]
async fn a_stream_has_a_role_then_tokens_then_usage_then_done() {
    let server = start(&bytes("ab")).await;
    let events = server
        .stream(
            CHAT,
            chat(json!({"stream_options": {"include_usage": true}})),
        )
        .await;
    let [role, a, b, _end_token, finish, usage, done] = &events[..] else {
        panic!("{events:?}");
    };
    assert_eq!(
        role["choices"][0]["delta"],
        json!({"role": "assistant", "content": ""})
    );
    assert_eq!(
        a["choices"],
        json!([{"index": 0, "delta": {"content": "a"}, "logprobs": null, "finish_reason": null}])
    );
    assert_eq!(
        (&b["object"], &b["id"], &b["usage"]),
        (&json!("chat.completion.chunk"), &usage["id"], &Value::Null)
    );
    assert_eq!(finish["choices"][0]["finish_reason"], "stop");
    assert_eq!(
        (&usage["choices"], &usage["usage"]["completion_tokens"]),
        (&json!([]), &json!(3))
    );
    assert_eq!(done, "[DONE]");

    let options =
        json!({"stream_options": {"include_usage": true, "continuous_usage_stats": true}});
    let events = server.stream(TEXT, completion(options)).await;
    let counts = events
        .iter()
        .filter_map(|event| event["usage"]["completion_tokens"].as_u64());
    assert_eq!(counts.collect::<Vec<_>>(), [1, 2, 3, 3, 3]);
    assert!(
        server
            .stream(CHAT, chat(json!({})))
            .await
            .iter()
            .all(|event| event.get("usage").is_none())
    );
}

#[tokio::test]
async fn the_role_chunk_waits_for_the_first_token() {
    let server = start(&bytes("a")).await;
    server.script.hold_at.store(1, SeqCst);
    let mut response = Box::pin(server.post(CHAT, chat(json!({"stream": true}))));
    assert!(
        tokio::time::timeout(Duration::from_millis(300), &mut response)
            .await
            .is_err()
    );
    server.script.hold_at.store(0, SeqCst);
    assert_eq!(texts(&events(response.await).await).concat(), "a");
}

#[tokio::test]
async fn a_failure_mid_stream_is_an_error_event() {
    let server = start(&[97, NOT_FINITE]).await;
    let events = server.stream(CHAT, chat(json!({}))).await;
    assert_eq!(texts(&events).concat(), "a");
    assert_eq!(events[2]["error"]["type"], "server_error");
    assert_eq!(
        server.refusal(CHAT, chat(json!({})), 500).await["type"],
        "server_error"
    );
    assert_eq!(server.metric("requests_total", &["failed"]).await, 2.0);
    server.assert_empty().await;
}

#[tokio::test]
async fn text_completions_give_logprobs_in_their_own_shape() {
    let server = start(&bytes("éa")).await;
    let answer = server
        .ok(TEXT, completion(json!({"logprobs": 2, "max_tokens": 3})))
        .await;
    let logprobs = &answer["choices"][0]["logprobs"];
    assert_eq!(
        logprobs["tokens"],
        json!(["bytes:\\xc3", "bytes:\\xa9", "a"])
    );
    assert_eq!(logprobs["token_logprobs"], json!([-0.5, -0.5, -0.5]));
    assert_eq!(logprobs["top_logprobs"][2], json!({"a": -0.5, "b": -1.5}));
    assert_eq!(logprobs["text_offset"], json!([0, 1, 1]));
}

#[tokio::test]
async fn the_model_is_listed_and_the_server_is_healthy() {
    let server = start(&[]).await;
    let list: Value = server.get("/v1/models").await.json().await.unwrap();
    assert_eq!(list["data"][0]["id"], "owner/model");
    assert_eq!(
        server
            .get("/v1/models/owner/model")
            .await
            .json::<Value>()
            .await
            .unwrap(),
        list["data"][0]
    );
    assert_eq!(server.get("/v1/models/other").await.status(), 404);
    assert_eq!(server.get("/health").await.status(), 200);
}
