//! Tools as libraries write them, and each kind of `tool_choice`.

use serde_json::{Value, json};

use crate::forms::{TAGGED, sorted, tools, with_template};
use crate::grammars::{chain, nested, wide};
use crate::rig::*;
use crate::tokenizers::*;

const TERSE: &str = "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}<go>";

fn call(name: &str, arguments: &str) -> String {
    format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>")
}

fn named(name: &str) -> Value {
    json!({"type": "function", "function": {"name": name}})
}

fn allowed(mode: &str, name: &str) -> Value {
    json!({"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [named(name)]}})
}

fn offered(parameters: &Value, choice: Value) -> Value {
    let tool = json!({"type": "function", "function": {"name": "f", "parameters": parameters}});
    json!({"tools": [tool, named("g")], "tool_choice": choice})
}

#[tokio::test]
async fn a_tool_that_is_not_strict_is_called_whatever_its_keywords() {
    let server = with_template(TERSE, &call("f", r#"{"a": "ab"}"#)).await;
    let string = |more| merged(json!({"type": "string"}), &more);
    for schema in [
        string(json!({"pattern": r"^(?!\.)(?=a)\w+$"})),
        string(json!({"pattern": r"\b(a)\1?b"})),
        string(json!({"pattern": "("})),
        string(json!({"pattern": "^(a{1,999}){1,999}b$"})),
        string(json!({"format": "path", "not": {"const": "x"}, "if": {}})),
        string(json!({"minLength": 5, "maxLength": 2})),
        string(json!({"minLength": "2", "required": true, "enum": "ab"})),
        json!({"oneOf": [{"type": "string"}, {"maxLength": 9}]}),
        json!({"type": "str"}),
        json!({"enum": []}),
        json!({"$ref": "#/$defs/none"}),
        json!({"$ref": "#/properties/a"}),
        json!("string"),
    ] {
        let closed = nested(schema);
        let open = merged(closed.clone(), &json!({"additionalProperties": true}));
        for (parameters, choice) in [
            (&closed, json!("auto")),
            (&closed, json!("required")),
            (&closed, allowed("auto", "f")),
            (&open, named("f")),
        ] {
            let body = chat(offered(parameters, choice));
            let answer = server.ok(CHAT, body).await;
            let function = &answer["choices"][0]["message"]["tool_calls"][0]["function"];
            assert_eq!(function["arguments"], r#"{"a": "ab"}"#, "{parameters}");
        }
    }
}

#[tokio::test]
async fn a_tool_past_a_limit_is_refused_only_if_it_is_strict() {
    let server = with_template(TERSE, &call("f", "{}")).await;
    for parameters in [wide(7000, true), wide(7000, false), chain(3000, nested)] {
        let mut body = merged(
            chat(json!({"max_tokens": 60})),
            &offered(&parameters, named("f")),
        );
        let answer = server.ok(CHAT, body.clone()).await;
        assert_eq!(
            answer["choices"][0]["message"]["tool_calls"][0]["function"]["name"],
            "f"
        );
        body["tools"][0]["function"]["strict"] = true.into();
        let error = server.refusal(CHAT, body, 400).await;
        let message = error["message"].as_str().unwrap();
        assert!(
            message.contains("in f, ") && message.contains("limit"),
            "{error}"
        );
    }
}

#[tokio::test]
async fn a_forced_call_keeps_its_arguments_in_the_models_order() {
    let arguments = r#"{"c": {"any": [1]}, "b": 7, "a": "x"}"#;
    let server = with_template(TERSE, &call("f", arguments)).await;
    let properties = json!({"a": {"type": "string", "pattern": "(?=x)"}, "b": {"enum": [7]}, "c": {"type": "object"}});
    let asked = offered(
        &json!({"properties": properties, "required": ["b"]}),
        named("f"),
    );
    assert_eq!(
        sorted(&server, asked.clone()).await.2,
        [("f".into(), arguments.parse().unwrap())]
    );
    // One argument's pattern is skipped, and the others are still enforced.
    *server.script.answer.lock().unwrap() = bytes(&call("f", r#"{"b": 8}"#));
    assert_eq!(
        sorted(&server, asked).await.2,
        [("f".into(), json!({"b": 7}))]
    );
}

#[tokio::test]
async fn allowed_tools_shows_every_tool_and_calls_only_those_allowed() {
    let server = with_template(TAGGED, "No.").await;
    let choosing = |choice: Value| tools(json!({"tool_choice": choice}));
    let (_, content, calls, _) = sorted(&server, choosing(allowed("auto", "fg"))).await;
    assert_eq!((&*content, calls), ("No.", vec![]));
    let only_fg =
        |calls: Vec<(String, Value)>| !calls.is_empty() && calls.iter().all(|call| call.0 == "fg");
    assert!(only_fg(
        sorted(&server, choosing(allowed("required", "fg"))).await.2
    ));
    *server.script.answer.lock().unwrap() = bytes(&call("f", r#"{"a": 1}"#));
    assert!(only_fg(
        sorted(&server, choosing(allowed("auto", "fg"))).await.2
    ));

    let prompt_tokens = async |choice| {
        server.ok(CHAT, chat(choosing(choice))).await["usage"]["prompt_tokens"].take()
    };
    assert_eq!(
        prompt_tokens(allowed("auto", "fg")).await,
        prompt_tokens(json!("auto")).await
    );
    let error = server
        .refusal(CHAT, chat(choosing(allowed("auto", "h"))), 400)
        .await;
    assert_eq!(error["param"], "tool_choice");
}

#[tokio::test]
async fn a_newer_mistral_calls_by_name_between_special_tokens() {
    let tokenizer = byte_level().to_string().replace("<s>", "[TOOL_CALLS]");
    let config = json!({"chat_template": "{# [TOOL_CALLS] [ARGS] #}<go>"});
    let plan = Plan {
        folder: folder(&tokenizer.parse().unwrap(), &config),
        ..Plan::default()
    };
    let calls = [
        vec![START],
        bytes(r#"f[ARGS]{"a": 2}"#),
        vec![START],
        bytes("fg[ARGS]{}"),
    ]
    .concat();
    let server = plan.start(&[bytes("So."), calls.clone()].concat()).await;
    let both = vec![("f".into(), json!({"a": 2})), ("fg".into(), json!({}))];
    let mut strict = tools(json!({}));
    strict["tools"][0]["function"]["strict"] = true.into();
    for asked in [tools(json!({})), strict] {
        let expected = ("".into(), "So.".into(), both.clone(), "tool_calls".into());
        assert_eq!(sorted(&server, asked).await, expected);
    }
    *server.script.answer.lock().unwrap() = calls;
    assert_eq!(
        sorted(&server, tools(json!({"tool_choice": "required"})))
            .await
            .2,
        both
    );
    *server.script.answer.lock().unwrap() = bytes("No.");
    assert_eq!(
        sorted(&server, tools(json!({"tool_choice": named("fg")})))
            .await
            .2,
        both[1..]
    );
}
