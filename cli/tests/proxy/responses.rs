//! The Responses API: its items, events and refusals.

mod store;

use serde_json::{Value, json};

use crate::forms::{TAGGED, with_template};
use crate::rig::*;
use crate::tokenizers::bytes;

pub use store::stored_for;

const RESPONSES: &str = "/v1/responses";

fn asking(more: Value) -> Value {
    merged(json!({"input": "Hi", "max_output_tokens": 1000}), &more)
}

fn call(name: &str, arguments: &str) -> String {
    format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>")
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

/// Without the ids, which differ in each response.
fn output(response: &Value) -> Value {
    let mut items = response["output"].clone();
    for item in items.as_array_mut().unwrap() {
        (item.as_object_mut().unwrap()).retain(|name, _| !name.ends_with("id"));
    }
    items
}

/// The events' types with no repeats, and the response, which the events and a whole answer must agree on.
async fn streamed(server: &Server, body: Value) -> (String, Value) {
    let events = server.stream(RESPONSES, body.clone()).await;
    let response = &events[events.len() - 1]["response"];
    assert_eq!(output(response), output(&server.ok(RESPONSES, body).await));
    for (number, event) in events.iter().enumerate() {
        assert_eq!(event["sequence_number"], number);
    }
    for (index, item) in list(&response["output"]).iter().enumerate() {
        let own = Vec::from_iter(events.iter().filter(|event| event["output_index"] == index));
        let [added, between @ .., done] = &own[..] else {
            panic!("{own:?}");
        };
        assert_eq!((&added["item"]["id"], &done["item"]), (&item["id"], item));
        assert!(between.iter().all(|event| event["item_id"] == item["id"]));
        let text: String = own
            .iter()
            .filter_map(|event| event["delta"].as_str())
            .collect();
        let places = [
            &item["content"][0]["text"],
            &item["arguments"],
            &item["input"],
        ];
        assert_eq!(Some(&*text), places.into_iter().find_map(Value::as_str));
    }
    let mut kinds = Vec::from_iter(events.iter().map(|event| event["type"].as_str().unwrap()));
    kinds.dedup();
    (kinds.join(" ").replace("response.", ""), response.clone())
}

#[tokio::test]
async fn reasoning_words_and_calls_are_items_with_openais_events() {
    let answer = format!(
        "<think>Hm.</think>Sure.{}\n{}",
        call("n__f", r#"{"a": 1}"#),
        call("patch", r#"{"input": "x\ny"}"#)
    );
    let server = with_template(TAGGED, &answer).await;
    let grammar = json!({"type": "grammar", "syntax": "regex", "definition": "x.*"});
    let function =
        json!({"type": "function", "name": "f", "parameters": {"properties": {"a": {}}}});
    let tools = json!([
        {"type": "namespace", "name": "n", "description": "N", "tools": [function]},
        {"type": "custom", "name": "patch", "format": grammar},
        {"type": "web_search"},
    ]);
    let body = asking(json!({"tools": tools, "text": {"verbosity": "low"}}));
    let (kinds, response) = streamed(&server, body).await;
    let expected = "created in_progress \
        output_item.added content_part.added reasoning_text.delta reasoning_text.done content_part.done output_item.done \
        output_item.added content_part.added output_text.delta output_text.done content_part.done output_item.done \
        output_item.added function_call_arguments.delta function_call_arguments.done output_item.done \
        output_item.added custom_tool_call_input.delta custom_tool_call_input.done output_item.done completed";
    assert_eq!(kinds, expected);
    let words = json!({"type": "output_text", "text": "Sure.", "annotations": [], "logprobs": []});
    let expected = json!([
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}], "status": "completed"},
        {"type": "message", "role": "assistant", "content": [words], "status": "completed"},
        {"type": "function_call", "namespace": "n", "name": "f", "arguments": r#"{"a": 1}"#, "status": "completed"},
        {"type": "custom_tool_call", "name": "patch", "input": "x\ny", "status": "completed"},
    ]);
    assert_eq!(output(&response), expected);
    assert_eq!(
        response["ignored"],
        json!(["text.verbosity", "tools[1].format", "tools[2]"])
    );
    assert_eq!(list(&response["tools"]), &list(&tools)[..2]);
    assert_eq!(
        response["usage"]["output_tokens_details"]["reasoning_tokens"],
        3
    );
}

#[tokio::test]
async fn an_answer_that_is_cut_short_is_incomplete() {
    let server = start(&bytes("Hello")).await;
    let (kinds, response) = streamed(&server, asking(json!({"max_output_tokens": 2}))).await;
    assert!(kinds.ends_with("output_item.done incomplete"), "{kinds}");
    assert_eq!(
        response["incomplete_details"]["reason"],
        "max_output_tokens"
    );
    assert_eq!(response["output"][0]["status"], "incomplete");
    assert_eq!(response["output"][0]["content"][0]["text"], "He");
}

#[tokio::test]
async fn log_probabilities_are_those_of_the_messages_own_tokens() {
    let server = with_template(TAGGED, "<think>Hm.</think>Yes").await;
    let body = asking(json!({"include": ["message.output_text.logprobs"], "top_logprobs": 2}));
    let (_, response) = streamed(&server, body).await;
    let scored = list(&response["output"][1]["content"][0]["logprobs"]);
    assert!(
        scored
            .iter()
            .map(|entry| &entry["token"])
            .eq(["Y", "e", "s"]),
        "{scored:?}"
    );
    assert_eq!(list(&scored[0]["top_logprobs"]).len(), 2);
}

#[tokio::test]
async fn items_become_the_prompt_that_the_same_chat_does() {
    let server = with_template(TAGGED, "").await;
    let function = json!({"name": "f", "description": "F", "parameters": {"type": "object"}});
    let called = |id| json!({"id": id, "function": {"name": "f", "arguments": "{}"}});
    let messages = json!([
        {"role": "system", "content": "Be brief.\n\nBe kind."},
        {"role": "user", "content": "a\nb"},
        {"role": "assistant", "reasoning_content": "Hm.", "content": "Wait.", "tool_calls": [called("1"), called("2")]},
        {"role": "tool", "tool_call_id": "1", "content": "one"},
        {"role": "tool", "tool_call_id": "2", "content": "two"},
    ]);
    let text = |kind, text| json!({"type": kind, "text": text});
    let input = json!([
        {"role": "developer", "content": "Be kind."},
        {"type": "message", "role": "user", "content": [text("input_text", "a"), text("input_text", "b")]},
        {"type": "reasoning", "summary": [], "content": [text("reasoning_text", "Hm.")]},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
        {"role": "assistant", "content": [text("output_text", "Wait.")]},
        {"type": "function_call", "call_id": "2", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "one"},
        {"type": "function_call_output", "call_id": "2", "output": [text("input_text", "two")]},
    ]);
    let tools = json!([{"type": "function", "function": function}]);
    let chat = server
        .ok(CHAT, json!({"messages": messages, "tools": tools}))
        .await;
    let tool = merged(json!({"type": "function"}), &function);
    let body = json!({"instructions": "Be brief.", "input": input, "tools": [tool]});
    let counted = server.ok("/v1/responses/input_tokens", body.clone()).await;
    let usage = server.ok(RESPONSES, body).await["usage"].take();
    let tokens = chat["usage"]["prompt_tokens"].as_u64().unwrap();
    assert_eq!(
        [&usage["input_tokens"], &counted["input_tokens"]],
        [tokens; 2]
    );
    // Only the same tokens hit the cache, up to the last whole block.
    assert_eq!(
        usage["input_tokens_details"]["cached_tokens"],
        (tokens - 1) / 16 * 16
    );
}

#[tokio::test]
async fn a_response_is_booked_with_its_class_and_labels() {
    let folder = tempfile::tempdir().unwrap();
    let server = Plan::with_ledger(folder.path()).start(&bytes("Hi")).await;
    let labels = json!({"user": "ann", "metadata": {"team": "a"}, "service_tier": "flex"});
    let response = server.ok(RESPONSES, asking(labels.clone())).await;
    let route = format!("/v1/receipts/{}", response["id"].as_str().unwrap());
    let kept: Value = server.get(&route).await.json().await.unwrap();
    for (name, value) in labels.as_object().unwrap() {
        assert_eq!([&kept[name], &response[name]], [value; 2]);
    }
    assert!(response["usage"]["cost"].as_f64().unwrap() > 0.0);
    assert_eq!(kept["usage"]["cost"], response["usage"]["cost"]);
}

#[tokio::test]
async fn a_refusal_names_the_field_as_the_client_wrote_it() {
    let server = start(&[]).await;
    let function = |name| json!({"type": "function", "name": name});
    let namespace = |tools| json!({"type": "namespace", "name": "n", "tools": tools});
    let image = json!({"type": "input_image", "image_url": "data:,"});
    let schema = |schema| json!({"format": {"type": "json_schema", "schema": schema}});
    let cases = [
        (json!({"input": null}), "input", "required"),
        (json!({"input": 1}), "input", "a string or a list"),
        (
            json!({"input": "forbidden"}),
            "input",
            "Roles must alternate",
        ),
        (
            json!({"input": vec![json!({}); 10_001]}),
            "input",
            "limit of 10000",
        ),
        (
            json!({"input": [{"role": "tool", "content": ""}]}),
            "input[0].role",
            "tool",
        ),
        (
            json!({"input": [{"role": "user", "content": [image]}]}),
            "input[0].content[0]",
            "input_image",
        ),
        (
            json!({"input": [{"type": "mcp_call"}]}),
            "input[0].type",
            "mcp_call",
        ),
        (json!({"input": [{"id": "msg_1"}]}), "input[0].id", "msg_1"),
        (
            json!({"input": [{"type": "function_call_output", "call_id": "c", "output": ""}]}),
            "input[0].call_id",
            "no earlier call",
        ),
        (
            json!({"tools": [{"type": "file_search"}]}),
            "tools[0].type",
            "file_search",
        ),
        (
            json!({"tools": [{"type": "web_search"}, namespace(json!([function("a b")]))]}),
            "tools[1].tools[0]",
            "needs a name",
        ),
        (
            json!({"tools": vec![namespace(json!(vec![function("f"); 300])); 2]}),
            "tools",
            "limit of 512",
        ),
        (
            json!({"tools": [function("f")], "tool_choice": function("g")}),
            "tool_choice",
            "not in tools",
        ),
        (
            json!({"tool_choice": {"type": "web_search"}}),
            "tool_choice.type",
            "web_search",
        ),
        (
            json!({"text": schema(Value::Null)}),
            "text.format.schema",
            "required",
        ),
        (
            json!({"text": schema(json!({"$ref": "#/none"}))}),
            "text.format",
            "enforced",
        ),
        (
            json!({"max_output_tokens": 0}),
            "max_output_tokens",
            "at least 1",
        ),
        (
            json!({"reasoning": {"effort": 1}}),
            "reasoning.effort",
            "a string",
        ),
        (json!({"temperature": -1}), "temperature", "-1"),
        (
            json!({"include": ["everything"]}),
            "include[0]",
            "everything",
        ),
        (json!({"background": true}), "background", "not support"),
        (
            json!({"conversation": "conv_1"}),
            "conversation",
            "previous_response_id",
        ),
        (json!({"truncation": "auto"}), "truncation", "not support"),
        (
            json!({"moderation": {"model": "m"}}),
            "moderation",
            "not support",
        ),
        (json!({"n": 2}), "n", "one answer"),
    ];
    for (more, field, cause) in &cases {
        let error = server.refusal(RESPONSES, asking(more.clone()), 400).await;
        let message = error["message"].as_str().unwrap();
        assert_eq!(error["param"], *field, "{error}");
        assert!(
            message.starts_with(&format!("{field}: ")) && message.contains(cause),
            "{error}"
        );
    }
    let booked = server.until_metric("requests_total", &["invalid"], cases.len() as f64);
    booked.await;
    let neutral =
        json!({"background": false, "truncation": "disabled", "n": 1, "context_management": []});
    assert_eq!(
        server.ok(RESPONSES, asking(neutral)).await["ignored"],
        json!([])
    );
}
