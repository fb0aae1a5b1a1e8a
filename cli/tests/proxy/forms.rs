//! Structured output, tool calls and reasoning.

use std::sync::atomic::Ordering::SeqCst;

use serde_json::{Value, json};

use crate::rig::*;
use crate::tokenizers::*;

/// Each names what brim looks for in a real template.
pub const TAGGED: &str = "{# <tool_call> <think> #}{{ tools | tojson }}{{ messages | tojson }}{{ mood }}<go>{{ opening }}";
const BARE: &str = "{# ipython #}<go>";

pub async fn with_template(template: &str, answer: &str) -> Running {
    let folder = folder(&byte_level(), &json!({"chat_template": template}));
    Plan {
        folder,
        ..Plan::default()
    }
    .start(&bytes(answer))
    .await
}

pub fn tools(more: Value) -> Value {
    let parameters = json!({"properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"enum": [1, 2]}}, "required": ["a"]});
    let tools = json!([{"type": "function", "function": {"name": "f", "parameters": parameters}}, {"type": "function", "function": {"name": "fg"}}]);
    merged(json!({"tools": tools}), &more)
}

pub fn held_to(schema: Value) -> Value {
    json!({"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}})
}

/// Reasoning, content, calls and the finish reason, which must be the same streamed and whole.
pub async fn sorted(
    server: &Server,
    more: Value,
) -> (String, String, Vec<(String, Value)>, String) {
    let body = merged(chat(json!({"seed": 1, "max_tokens": 2000})), &more);
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let whole = server.ok(CHAT, body.clone()).await["choices"][0].take();
    let (mut joined, mut calls, mut reason) = (
        [String::new(), String::new()],
        Vec::<[String; 2]>::new(),
        String::new(),
    );
    for event in server.stream(CHAT, body).await {
        let delta = &event["choices"][0]["delta"];
        joined[0] += &text(&delta["reasoning_content"]);
        joined[1] += &text(&delta["content"]);
        reason += &text(&event["choices"][0]["finish_reason"]);
        for piece in delta["tool_calls"].as_array().into_iter().flatten() {
            calls.extend(
                piece["id"]
                    .is_string()
                    .then(|| [text(&piece["function"]["name"]), String::new()]),
            );
            assert_eq!(piece["index"], calls.len() - 1);
            calls.last_mut().unwrap()[1] += &text(&piece["function"]["arguments"]);
        }
    }
    let message = &whole["message"];
    assert_eq!(
        joined,
        [
            text(&message["reasoning_content"]),
            text(&message["content"])
        ]
    );
    let whole_calls = message["tool_calls"].as_array().into_iter().flatten();
    assert!(
        whole_calls
            .map(|call| [
                text(&call["function"]["name"]),
                text(&call["function"]["arguments"])
            ])
            .eq(calls.clone())
    );
    assert_eq!(
        (&whole["finish_reason"], message["content"].is_null()),
        (&json!(reason), joined[1].is_empty() && !calls.is_empty())
    );
    let [reasoning, content] = joined;
    (
        reasoning,
        content,
        calls
            .into_iter()
            .map(|[name, arguments]| (name, arguments.parse().unwrap()))
            .collect(),
        reason,
    )
}

#[tokio::test]
async fn calls_and_reasoning_get_their_own_fields() {
    let call = |name| {
        format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {{\"a\": 1}}}}\n</tool_call>")
    };
    let calls = format!("So.\n{}\n{}", call("f"), call("fg"));
    let server = with_template(TAGGED, &format!("<think>\nHm.\n</think>\n\n{calls}")).await;
    let both = vec![
        ("f".into(), json!({"a": 1})),
        ("fg".into(), json!({"a": 1})),
    ];
    assert_eq!(
        sorted(&server, tools(json!({}))).await,
        (
            "Hm.".into(),
            "So.".into(),
            both.clone(),
            "tool_calls".into()
        )
    );
    assert_eq!(
        sorted(&server, tools(json!({"parallel_tool_calls": false})))
            .await
            .2,
        both[..1]
    );
    assert_eq!(
        sorted(&server, tools(json!({"tool_choice": "none"}))).await,
        ("Hm.".into(), calls, vec![], "stop".into())
    );
    let begun = json!({"chat_template_kwargs": {"opening": "<think>\n"}, "max_tokens": 2});
    assert_eq!(
        sorted(&server, begun).await,
        ("Hm".into(), "".into(), vec![], "length".into())
    );

    let server = with_template(BARE, r#"{"name": "f", "parameters": {"a": 1}}"#).await;
    assert_eq!(sorted(&server, tools(json!({}))).await.2, both[..1]);
}

#[tokio::test]
async fn the_template_gets_tools_calls_and_variables() {
    let server = with_template(TAGGED, "").await;
    let call = |arguments| json!({"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}});
    let messages = |arguments| json!([{"role": "assistant", "content": "", "tool_calls": [call(arguments)]}, {"role": "tool", "content": "2", "tool_call_id": "1"}]);
    let body = tools(
        json!({"messages": messages(json!("{\"a\": 1}")), "chat_template_kwargs": {"mood": "calm"}}),
    );
    let rendered = server
        .rendered(body.clone())
        .await
        .as_str()
        .unwrap()
        .replace(' ', "");
    assert_eq!(
        rendered,
        format!("{}{}calm<go>", body["tools"], messages(json!({"a": 1})))
    );
}

#[tokio::test]
async fn a_required_or_named_tool_is_called_whatever_the_model_wants() {
    let is_valid = |(name, arguments): &(String, Value)| match &**name {
        "f" => [json!({"a": 1}), json!({"a": 2})].contains(arguments),
        _ => name == "fg" && *arguments == json!({}),
    };
    for (template, wanted) in [
        (TEMPLATE, "No."),
        (TAGGED, "<think>Hm.</think>No."),
        (BARE, "No."),
    ] {
        let server = with_template(template, wanted).await;
        for seed in 0..8 {
            let (_, content, calls, reason) = sorted(
                &server,
                tools(json!({"tool_choice": "required", "seed": seed})),
            )
            .await;
            assert!(
                content.is_empty() && reason == "tool_calls" && calls.iter().all(is_valid),
                "{content} {calls:?} {reason}"
            );
            let named = json!({"tool_choice": {"type": "function", "function": {"name": "fg"}}, "seed": seed});
            assert_eq!(
                sorted(&server, tools(named)).await.2,
                [("fg".into(), json!({}))]
            );
        }
    }
}

#[tokio::test]
async fn a_strict_tool_is_held_to_its_schema_only_once_it_is_called() {
    let mut asked = tools(json!({}));
    asked["tools"][0]["function"]["strict"] = true.into();
    for (template, call) in [
        (
            TAGGED,
            "Yes <tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": 7}}\n</tool_call>",
        ),
        (BARE, r#"{"name": "f", "parameters": {"a": 7}}"#),
    ] {
        assert_eq!(
            sorted(&*with_template(template, "No {.").await, asked.clone())
                .await
                .1,
            "No {."
        );
        let calls = sorted(&*with_template(template, call).await, asked.clone())
            .await
            .2;
        assert!(
            calls.len() == 1 && [1, 2].contains(&calls[0].1["a"].as_u64().unwrap()),
            "{calls:?}"
        );
    }
}

#[tokio::test]
async fn llama_and_mistral_call_a_strict_tool_in_their_own_ways() {
    let mut asked = tools(json!({}));
    asked["tools"][0]["function"]["strict"] = true.into();
    let (llama, mistral) = (
        r#"{"name": "fg", "parameters": {}}"#,
        r#"{"name": "fg", "arguments": {}}"#,
    );
    for (source, marker, answer, count) in [
        ("ipython", "<|python_tag|>", format!("{llama}; {llama}"), 1),
        (
            "[TOOL_CALLS]",
            "[TOOL_CALLS]",
            format!("[{mistral}, {mistral}]"),
            2,
        ),
        ("[TOOL_CALLS]", "[TOOL_CALLS]", format!(" [{mistral}]"), 1),
    ] {
        let tokenizer = byte_level()
            .to_string()
            .replace("<s>", marker)
            .parse()
            .unwrap();
        let folder = folder(
            &tokenizer,
            &json!({"chat_template": format!("{{# {source} #}}<go>")}),
        );
        let server = Plan {
            folder,
            ..Plan::default()
        }
        .start(&[vec![START], bytes(&answer)].concat())
        .await;
        let (_, content, calls, _) = sorted(&server, asked.clone()).await;
        assert_eq!(
            (&*content, calls),
            ("", vec![("fg".into(), json!({})); count])
        );
        *server.script.answer.lock().unwrap() = bytes(" No [.");
        assert_eq!(sorted(&server, asked.clone()).await.1, " No [.");
    }
}

#[tokio::test]
async fn a_model_is_not_shown_tools_that_it_may_not_call() {
    let server = with_template(TAGGED, "").await;
    let prompt_tokens =
        async |more| server.ok(CHAT, chat(more)).await["usage"]["prompt_tokens"].as_u64();
    let without = prompt_tokens(json!({})).await;
    assert_eq!(
        prompt_tokens(tools(json!({"tool_choice": "none"}))).await,
        without
    );
    assert!(prompt_tokens(tools(json!({}))).await > without);
}

#[tokio::test]
async fn a_schema_leaves_room_for_reasoning_and_for_a_call() {
    let schema = held_to(
        json!({"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"], "additionalProperties": false}),
    );
    let (answer, call) = (r#"{"name": "Ann"}"#, r#"{"name": "fg", "parameters": {}}"#);
    let server = with_template(TAGGED, &format!("<think>Not JSON</think>\n\n{answer}")).await;
    assert_eq!(
        sorted(&server, schema.clone()).await,
        ("Not JSON".into(), answer.into(), vec![], "stop".into())
    );
    assert_eq!(
        sorted(&*with_template(BARE, answer).await, tools(schema.clone()))
            .await
            .1,
        answer
    );
    assert_eq!(
        sorted(&*with_template(BARE, call).await, tools(schema))
            .await
            .2,
        [("fg".into(), json!({}))]
    );
}

#[tokio::test]
async fn random_tokens_under_a_schema_make_valid_answers_beside_a_free_one() {
    let server = start(&bytes(&"x".repeat(50))).await;
    let pair = json!({"type": "array", "prefixItems": [{"type": "integer", "minimum": 3, "maximum": 9}, {"type": "string", "maxLength": 4}], "minItems": 2, "maxItems": 2});
    let free = server.spawn(CHAT, chat(json!({})));
    let answer = server
        .ok(
            CHAT,
            merged(chat(json!({"n": 20, "seed": 3})), &held_to(pair)),
        )
        .await;
    let text = |choice: &Value| choice["message"]["content"].as_str().unwrap().to_owned();
    let texts: std::collections::HashSet<_> = answer["choices"]
        .as_array()
        .unwrap()
        .iter()
        .map(text)
        .collect();
    assert!(texts.len() > 10);
    for text in texts {
        let (number, word): (u8, String) = serde_json::from_str(&text).unwrap();
        assert!(
            (3..=9).contains(&number) && word.chars().count() <= 4,
            "{text}"
        );
    }
    assert_eq!(text(&free.await.unwrap()["choices"][0]), "x".repeat(50));
    server.assert_empty().await;
}

#[tokio::test]
async fn a_schema_that_cannot_be_enforced_is_refused_with_the_cause() {
    let server = start(&[]).await;
    for (schema, words) in [
        (json!({"type": "array", "uniqueItems": true}), "uniqueItems"),
        (
            json!({"type": "integer", "minimum": 2, "maximum": 1}),
            "minimum",
        ),
        (json!({"$ref": "#/$defs/none"}), "/$defs/none"),
        (
            json!({"$ref": format!("{}/health", server.http)}),
            "/health",
        ),
        (json!({"description": "a".repeat(600_000)}), "524288 bytes"),
    ] {
        let error = server.refusal(CHAT, chat(held_to(schema)), 400).await;
        assert!(
            error["param"] == "response_format"
                && error["message"].as_str().unwrap().contains(words),
            "{error}"
        );
    }
    assert_eq!(server.script.steps.load(SeqCst), 0);
}

#[tokio::test]
async fn a_call_that_is_cut_off_is_neither_content_nor_called_whole() {
    let call = "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": 1}}\n</tool_call>";
    let server = with_template(TAGGED, call).await;
    let required = |more| tools(merged(json!({"tool_choice": "required"}), &more));
    assert_eq!(
        sorted(&server, required(json!({"stop": ["\n", "1"]})))
            .await
            .2,
        [("f".into(), json!({"a": 1}))]
    );
    assert_eq!(
        sorted(&server, required(json!({"max_tokens": 15}))).await,
        ("".into(), "".into(), vec![], "length".into())
    );
    let stopped = server.ok(CHAT, chat(tools(json!({"stop": "1"})))).await;
    assert_eq!(stopped["choices"][0]["finish_reason"], "stop");
}

#[tokio::test]
async fn a_mistake_in_a_tool_or_a_pattern_is_named() {
    let server = start(&[]).await;
    let pattern = json!({"type": "string", "pattern": "("});
    for (more, words) in [
        (held_to(pattern.clone()), "in a pattern, unclosed group"),
        (
            json!({"response_format": {"type": "json_object", "schema": pattern}}),
            "unclosed group",
        ),
        (
            json!({"tools": [{"function": {"name": "f", "parameters": {"type": "array"}}}]}),
            "tools[0]: its parameters",
        ),
        (
            tools(json!({"tool_choice": {"function": {"name": "h"}}})),
            "asks for h,",
        ),
    ] {
        let error = server.refusal(CHAT, chat(more), 400).await;
        assert!(
            error["message"].as_str().unwrap().contains(words),
            "{error}"
        );
    }
}
