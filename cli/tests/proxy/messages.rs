//! Anthropic's Messages API, and the tags that an agent's conversation gets.

mod errors;

use eventsource_stream::Eventsource;
use futures::StreamExt;
use reqwest::Response;
use serde_json::{Value, json};

use crate::forms::{TAGGED, with_template};
use crate::rig::*;
use crate::tokenizers::bytes;
use crate::upstreams::in_front_of;

const MESSAGES: &str = "/v1/messages";
const COUNT: &str = "/v1/messages/count_tokens";
const CALLS: &str = "<think>Hm</think>On it<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": 1}}\n</tool_call>\n\
    <tool_call>\n{\"name\": \"g\", \"arguments\": {}}\n</tool_call>";

fn with_tools(more: Value) -> Value {
    let schema = json!({"type": "object", "properties": {"a": {"enum": [1]}}});
    let tools =
        json!([{"name": "f", "input_schema": schema}, {"name": "g", "input_schema": schema}]);
    merged(json!({"tools": tools}), &more)
}

fn text(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

fn tool_use(name: &str, input: Value) -> Value {
    json!({"type": "tool_use", "id": "toolu_", "name": name, "input": input})
}

async fn send(server: &Server, route: &str, headers: &[(&str, &str)], body: Value) -> Response {
    let request = client().post(format!("{}{route}", server.http)).json(&body);
    let request = (headers.iter()).fold(request, |request, (name, value)| {
        request.header(*name, *value)
    });
    request.send().await.unwrap()
}

/// Puts a stream's message together, and holds its events to their names and their order.
async fn streamed(server: &Server, body: Value) -> Value {
    let body = merged(body, &json!({"stream": true}));
    let mut events = server
        .post(MESSAGES, body)
        .await
        .bytes_stream()
        .eventsource();
    let (mut message, mut blocks, mut input) = (Value::Null, Vec::<Value>::new(), String::new());
    let mut last = String::new();
    while let Some(Ok(event)) = events.next().await {
        let mut data: Value = event.data.parse().unwrap();
        assert_eq!(data["type"], event.event);
        match (&*last, &*event.event) {
            (_, "ping") => continue,
            ("", "message_start") => message = data["message"].take(),
            ("message_start" | "content_block_stop", "content_block_start") => {
                blocks.push(data["content_block"].take());
            }
            ("content_block_start" | "content_block_delta", "content_block_delta") => {
                let (block, delta) = (blocks.last_mut().unwrap(), &data["delta"]);
                match delta["type"].as_str().unwrap().trim_end_matches("_delta") {
                    "input_json" => input += delta["partial_json"].as_str().unwrap(),
                    key => {
                        let parts = [&block[key], &delta[key]].map(|part| part.as_str().unwrap());
                        block[key] = parts.concat().into();
                    }
                }
            }
            ("content_block_delta", "content_block_stop") => {
                if let Ok(input) = std::mem::take(&mut input).parse() {
                    blocks.last_mut().unwrap()["input"] = input;
                }
            }
            ("message_start" | "content_block_stop", "message_delta") => {
                message = merged(message, &data["delta"]);
                message["usage"] = data["usage"].take();
            }
            ("message_delta", "message_stop") => {}
            _ => panic!("{data} came after {last}"),
        }
        if event.event.starts_with("content_block") {
            assert_eq!(data["index"], blocks.len() - 1);
        }
        last = event.event;
    }
    assert_eq!(last, "message_stop");
    merged(message, &json!({"content": blocks}))
}

/// The content, stop reason and stop sequence, which must be the same streamed and whole.
async fn answer(server: &Server, more: Value) -> Value {
    let body = merged(chat(json!({"max_tokens": 500})), &more);
    let whole = server.ok(MESSAGES, body.clone()).await;
    let [whole, streamed] = [whole, streamed(server, body).await].map(|mut message| {
        assert!(message["usage"]["cost"].is_number());
        for block in message["content"].as_array_mut().unwrap() {
            if let Some(id) = block["id"].as_str() {
                block["id"] = id[..6].into();
            }
        }
        json!([
            message["content"],
            message["stop_reason"],
            message["stop_sequence"]
        ])
    });
    assert_eq!(whole, streamed);
    whole
}

/// A template that raises its chat as an error, to show what it was given.
async fn mirror() -> Running {
    let shown = "[messages, (tools or []) | map(attribute='function.name') | list, enable_thinking, reasoning_effort]";
    let template = format!(
        "{{% if cue %}}{{{{ raise_exception({shown} | map('default', none) | list | tojson) }}}}{{% endif %}}{TAGGED}"
    );
    with_template(&template, "").await
}

async fn given(server: &Server, more: Value) -> Value {
    let body = merged(chat(json!({"chat_template_kwargs": {"cue": true}})), &more);
    let error = server.refusal(COUNT, body, 400).await;
    let (_, json) = error["message"]
        .as_str()
        .unwrap()
        .split_once("them: ")
        .unwrap();
    json.parse().unwrap()
}

#[tokio::test]
async fn thinking_text_and_calls_are_blocks_here_and_behind_an_upstream() {
    let inner = with_template(TAGGED, CALLS).await;
    let outer = in_front_of(&[&inner], None).start(&[]).await;
    let thinking = json!({"type": "thinking", "thinking": "Hm", "signature": "brim"});
    let (f, g) = (tool_use("f", json!({"a": 1})), tool_use("g", json!({})));
    for server in [&inner, &outer] {
        assert_eq!(
            answer(server, with_tools(json!({}))).await,
            json!([[thinking, text("On it"), f, g], "tool_use", null])
        );
        let one = json!({"tool_choice": {"type": "auto", "disable_parallel_tool_use": true}});
        assert_eq!(
            answer(server, with_tools(one)).await[0],
            json!([thinking, text("On it"), f])
        );
        let none = answer(server, with_tools(json!({"tool_choice": {"type": "none"}}))).await;
        assert_eq!(none[1], "end_turn");
        let cut = answer(server, with_tools(json!({"max_tokens": 65}))).await;
        assert_eq!(
            (&cut[0][2], &cut[1]),
            (&tool_use("f", json!({})), &json!("max_tokens"))
        );
    }
}

#[tokio::test]
async fn a_forced_tool_and_a_schema_hold_the_answer() {
    let server = with_template(TAGGED, "No").await;
    let named = json!({"tool_choice": {"type": "tool", "name": "g"}});
    let called = answer(
        &server,
        merged(
            with_tools(named),
            &json!({"tools": [
        {"name": "f", "input_schema": {}},
        {"name": "g", "input_schema": {"properties": {"a": {"const": 1}}, "required": ["a"]}},
    ], "chat_template_kwargs": {"opening": "</think>"}}),
        ),
    )
    .await;
    assert_eq!(
        called,
        json!([[tool_use("g", json!({"a": 1}))], "tool_use", null])
    );

    let server = start(&bytes("No")).await;
    let format = json!({"type": "json_schema", "schema": {"const": 7}});
    for more in [
        json!({"output_config": {"format": format}}),
        json!({"output_format": format}),
    ] {
        assert_eq!(answer(&server, more).await[0], json!([text("7")]));
    }
}

#[tokio::test]
async fn the_stop_reason_says_what_ended_the_answer() {
    let server = start(&bytes(" a b c")).await;
    for (more, expected) in [
        (json!({}), json!([[text(" a b c")], "end_turn", null])),
        (
            json!({"stop_sequences": ["c", " b"]}),
            json!([[text(" a")], "stop_sequence", " b"]),
        ),
        (
            json!({"stop_sequences": ["cd"]}),
            json!([[text(" a b c")], "end_turn", null]),
        ),
        (
            json!({"max_tokens": 1}),
            json!([[text(" ")], "max_tokens", null]),
        ),
        (json!({"max_tokens": 0}), json!([[], "max_tokens", null])),
    ] {
        assert_eq!(answer(&server, more).await, expected);
    }

    let mut plan = Plan::default();
    plan.capacity.kv_blocks = 4;
    let small = plan.start(&bytes(&"a".repeat(200))).await;
    let outer = in_front_of(&[&small], None).start(&[]).await;
    for server in [&small, &outer] {
        assert_eq!(
            answer(server, json!({})).await[1],
            "model_context_window_exceeded"
        );
        let long = chat(json!({"system": "a".repeat(100)}));
        let error = server.refusal(MESSAGES, long, 400).await;
        assert!(
            error["message"]
                .as_str()
                .unwrap()
                .starts_with("prompt is too long"),
            "{error}"
        );
    }
}

#[tokio::test]
async fn a_history_reaches_the_template_as_a_chat() {
    let server = mirror().await;
    let result = json!({"type": "tool_result", "tool_use_id": "toolu_", "is_error": true, "content": [text("no")]});
    let calling = json!({"messages": [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm", "signature": "x"}, {"type": "redacted_thinking"}]},
        {"role": "assistant", "content": [tool_use("f", json!({"a": 1}))]},
        {"role": "user", "content": [text("So?"), result]},
    ]});
    let call = json!({"id": "toolu_", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}});
    assert_eq!(
        given(&server, calling).await[0],
        json!([
            {"role": "assistant", "content": "", "reasoning_content": "Hm", "tool_calls": [call]},
            {"role": "tool", "content": "Error: no", "tool_call_id": "toolu_"},
            {"role": "user", "content": "So?"},
        ])
    );

    let document =
        json!({"type": "document", "title": "T", "source": {"type": "text", "data": "D"}});
    let reminded = json!({
        "system": [text("x-anthropic-billing-header: cch=1;"), text("A"), text("B")],
        "messages": [
            {"role": "user", "content": [document]},
            {"role": "system", "content": "Gone", "clear_at": "next_user_message"},
            {"role": "user", "content": "Hi"},
            {"role": "system", "content": "Kept", "clear_at": "next_user_message"},
        ],
    });
    assert_eq!(
        given(&server, reminded).await[0],
        json!([{"role": "system", "content": "A\nB"}, {"role": "user", "content": "T\nD\nHi\nKept"}])
    );
}

#[tokio::test]
async fn thinking_and_effort_reach_the_template_and_omitted_thinking_comes_back() {
    let server = mirror().await;
    for (mode, is_enabled) in [("disabled", false), ("enabled", true), ("adaptive", true)] {
        let more = json!({"thinking": {"type": mode}, "output_config": {"effort": "low"}});
        let given = given(&server, more).await;
        assert_eq!((&given[2], &given[3]), (&json!(is_enabled), &json!("low")));
    }
    let thinker = with_template(TAGGED, "<think>Hm</think>Yes").await;
    let omitted = json!({"thinking": {"type": "adaptive", "display": "omitted"}});
    let content = answer(&thinker, omitted).await[0].take();
    assert_eq!(content[0]["thinking"], "");
    let messages =
        json!([{"role": "assistant", "content": content}, {"role": "user", "content": "Why?"}]);
    assert_eq!(
        given(&server, json!({"messages": messages})).await[0][0]["reasoning_content"],
        "Hm"
    );
}

#[tokio::test]
async fn a_deferred_tool_is_shown_once_a_result_names_it() {
    let server = mirror().await;
    let tools = json!([{"name": "f", "input_schema": {}}, {"name": "g", "input_schema": {}, "defer_loading": true}]);
    assert_eq!(
        given(&server, json!({"tools": tools})).await[1],
        json!(["f"])
    );
    let found = json!({"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "g"}]});
    let more = json!({"tools": tools, "messages": [{"role": "user", "content": [found]}]});
    assert_eq!(given(&server, more).await[1], json!(["f", "g"]));
}

#[tokio::test]
async fn a_last_turn_of_the_assistant_is_continued_unless_it_is_empty() {
    let server = start(&[]).await;
    for (prefill, prompt) in [
        ("It is", "<s>user: Hi;assistant: It is"),
        ("", "<s>user: Hi;<go>"),
    ] {
        let messages =
            json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": prefill}]);
        let counted = server.ok(COUNT, json!({"messages": messages})).await;
        let expected = server.ok("/tokenize", json!({"prompt": prompt})).await;
        assert_eq!(counted, json!({"input_tokens": expected["count"]}));
    }
}

#[tokio::test]
async fn cache_reads_and_other_input_add_up_to_the_count() {
    let server = start(&bytes("Yes")).await;
    let body = chat(json!({"system": "a".repeat(20), "service_tier": "flex"}));
    let count = server.ok(COUNT, body.clone()).await["input_tokens"]
        .as_u64()
        .unwrap();
    let warming = merged(body.clone(), &json!({"max_tokens": 0}));
    assert_eq!(
        server.ok(MESSAGES, warming).await["usage"]["input_tokens"],
        count
    );
    let usage = streamed(&server, body).await["usage"].take();
    assert_eq!(
        json!([
            usage["input_tokens"],
            usage["cache_read_input_tokens"],
            usage["output_tokens"],
            usage["service_tier"]
        ]),
        json!([count - 32, 32, 4, "batch"])
    );
}

#[tokio::test]
async fn an_agents_conversation_is_a_tag_on_any_route_and_never_displaces_the_users_own() {
    let folder = tempfile::tempdir().unwrap();
    let server = Plan::with_ledger(folder.path()).start(&[]).await;
    let claude = [
        ("x-claude-code-session-id", "s"),
        ("x-claude-code-agent-id", "a"),
    ];
    let codex = [("session-id", "s"), ("thread-id", "s")];
    let packed = json!({"device_id": "d", "account_uuid": "", "session_id": "t"}).to_string();
    let full = Value::from_iter((0..16).map(|key| (key.to_string(), "v")));
    for (route, headers, metadata, user, tags) in [
        (
            MESSAGES,
            &claude[..],
            json!({"user_id": "u", "team": "x"}),
            json!("u"),
            json!({"conversation": "s", "agent": "a", "team": "x"}),
        ),
        (
            MESSAGES,
            &[],
            json!({"user_id": packed}),
            json!("d"),
            json!({"conversation": "t"}),
        ),
        (
            CHAT,
            &codex,
            json!({}),
            json!(null),
            json!({"conversation": "s"}),
        ),
        (
            CHAT,
            &codex,
            json!({"conversation": "own"}),
            json!(null),
            json!({"conversation": "own"}),
        ),
        (CHAT, &codex, full.clone(), json!(null), full.clone()),
    ] {
        let response = send(&server, route, headers, chat(json!({"metadata": metadata}))).await;
        let answer: Value = response.json().await.unwrap();
        let route = format!("/v1/receipts/{}", answer["id"].as_str().unwrap());
        let receipt: Value = server.get(&route).await.json().await.unwrap();
        assert_eq!((&receipt["user"], &receipt["metadata"]), (&user, &tags));
    }
}
