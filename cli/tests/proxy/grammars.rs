//! Schemas, patterns and grammars: their limits, and vLLM's fields for them.

use std::sync::atomic::Ordering::SeqCst;

use futures::future::join_all;
use serde_json::{Map, Value, json};

use crate::forms::{held_to, sorted};
use crate::rig::*;
use crate::tokenizers::*;

fn record(name: &str, schema: Value) -> Value {
    json!({"type": "object", "properties": {name: schema}, "required": [name], "additionalProperties": false})
}

/// Each definition is `link` of a reference to the next. The last is `null`.
pub fn chain(length: usize, link: fn(Value) -> Value) -> Value {
    let to = |number: usize| json!({"$ref": format!("#/$defs/d{number}")});
    let each = (0..length).map(|number| (format!("d{number}"), link(to(number + 1))));
    let mut definitions: Map<_, _> = each.collect();
    definitions.insert(format!("d{length}"), json!({"type": "null"}));
    merged(record("a", to(0)), &json!({"$defs": definitions}))
}

pub fn nested(next: Value) -> Value {
    record("a", next)
}

pub fn wide(count: usize, are_required: bool) -> Value {
    let each = (0..count).map(|number| (format!("p{number}"), json!({"type": "string"})));
    let properties: Map<_, _> = each.collect();
    let required: Vec<_> = properties.keys().filter(|_| are_required).collect();
    json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false})
}

async fn assert_refused(server: &Server, more: Value, field: &str, words: &str) {
    let error = server.refusal(CHAT, chat(more), 400).await;
    let message = error["message"].as_str().unwrap();
    assert!(
        error["param"] == field && message.contains(words),
        "{words}: {error}"
    );
}

#[tokio::test]
async fn a_chain_of_250_definitions_is_answered() {
    let server = start(&[]).await;
    let text = sorted(&server, held_to(chain(250, nested))).await.1;
    let expected = format!("{}null{}", r#"{"a":"#.repeat(251), "}".repeat(251));
    assert_eq!(text.replace(' ', ""), expected);
}

#[tokio::test]
async fn the_deepest_and_widest_schemas_that_are_let_through_fit_the_stack() {
    let server = start(&[]).await;
    let within_wide = merged(wide(4000, true), &json!({"allOf": [{"type": "object"}]}));
    for schema in [
        chain(495, nested),
        chain(990, |next| next),
        chain(495, |next| json!({"type": "array", "items": next})),
        chain(495, |next| json!({"anyOf": [next, {"type": "boolean"}]})),
        wide(5000, true),
        wide(1000, false),
        within_wide,
    ] {
        let body = merged(chat(json!({"max_tokens": 8})), &held_to(schema));
        let answer = server.ok(CHAT, body).await;
        let text = answer["choices"][0]["message"]["content"].as_str().unwrap();
        assert!(text.starts_with('{'), "{text}");
    }
}

#[tokio::test]
async fn a_schema_past_a_limit_is_refused_before_any_token() {
    let server = start(&[]).await;
    let string = |pattern: &str| json!({"type": "string", "pattern": pattern});
    let either = json!({"anyOf": [{"minLength": 1}, {"maxLength": 9}, {"type": "string"}]});
    for (schema, words) in [
        (chain(3000, nested), "1000 levels"),
        (chain(3000, |next| next), "1000 levels"),
        (wide(7000, true), "the limit is 5000"),
        (wide(7000, false), "the limit is 5000"),
        (wide(2000, false), "the limit is 1000"),
        (
            chain(60, |next| json!({"allOf": [next, next]})),
            "units of work",
        ),
        (json!({"allOf": vec![either; 40]}), "units of work"),
        (json!({"$ref": "#"}), "requires itself"),
        (nested(json!({"$ref": "#"})), "requires itself"),
        (string(&"a".repeat(9000)), "the limit is 8192"),
        (
            string(&format!("{}a{}", "(".repeat(99), "){1,999}".repeat(99))),
            "32 levels",
        ),
        (string("^(a{1,999}){1,999}$"), "too"),
        (
            json!({"type": "integer", "multipleOf": 123_456_789}),
            "multipleOf",
        ),
    ] {
        assert_refused(&server, held_to(schema), "response_format", words).await;
    }
    assert_eq!(server.script.steps.load(SeqCst), 0);
}

#[tokio::test]
async fn one_tenants_32_heavy_schemas_take_no_step_from_another() {
    let mut plan = Plan::default();
    plan.settings.access = tenants(&["greedy", "other"]);
    let server = plan.start(&bytes("x")).await;
    let (client, url) = (client(), format!("{}{CHAT}", server.http));
    let status = async |key: &str, body: Value| {
        let request = client.post(&url).bearer_auth(key).body(body.to_string());
        request.send().await.unwrap().status().as_u16()
    };
    let heavy = chat(held_to(wide(2000, false)));
    let greedy = join_all((0..32).map(|_| status("greedy", heavy.clone())));
    let answers = tokio::join!(greedy, status("other", chat(json!({"max_tokens": 1}))));
    assert_eq!(answers, (vec![400; 32], 200));
    assert_eq!(server.script.steps.load(SeqCst), 1);
}

#[tokio::test]
async fn keys_given_by_a_pattern_never_fail_in_mid_answer() {
    let server = start(&bytes(r#"{"k": 1, "k"#)).await;
    let keyed = |pattern: &str| {
        held_to(
            json!({"type": "object", "patternProperties": {pattern: {}}, "additionalProperties": false}),
        )
    };
    for (pattern, keys) in [("^k$", &["k"][..]), ("^(k|ab)$", &["k", "ab"][..])] {
        for seed in 0..4 {
            let text = sorted(&server, merged(keyed(pattern), &json!({"seed": seed})))
                .await
                .1;
            let answer: Map<_, _> = serde_json::from_str(&text).unwrap();
            assert!(
                answer.contains_key("k") && answer.keys().all(|key| keys.contains(&&**key)),
                "{text}"
            );
        }
    }
    // The pattern's only key is taken by a property.
    let mut taken = keyed("^k$");
    taken["response_format"]["json_schema"]["schema"]["properties"] = json!({"k": {}});
    for more in [taken, keyed("^[a&&b]$")] {
        assert_refused(&server, more, "response_format", "no text can match").await;
    }
}

#[tokio::test]
async fn a_tagged_union_behind_references_is_enforced_with_its_tag() {
    let server = start(&bytes("{}")).await;
    let union = |tags: [&str; 2]| {
        let [a, b] = tags.map(|tag| {
            merged(
                record("kind", json!({"const": tag})),
                &json!({"required": []}),
            )
        });
        held_to(
            json!({"oneOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}], "$defs": {"a": a, "b": b}}),
        )
    };
    let text = sorted(&server, union(["cat", "dog"]))
        .await
        .1
        .replace(' ', "");
    assert!(
        [r#"{"kind":"cat"}"#, r#"{"kind":"dog"}"#].contains(&&*text),
        "{text}"
    );
    assert_refused(
        &server,
        union(["cat", "cat"]),
        "response_format",
        "may overlap",
    )
    .await;
}

#[tokio::test]
async fn a_huge_text_of_few_tokens_is_refused_before_it_is_tokenized() {
    let tokenizer = byte_level().to_string().replace("<s>", &"a".repeat(100));
    let plan = Plan {
        folder: folder(&tokenizer.parse().unwrap(), &config()),
        ..Plan::default()
    };
    let body = json!({"prompt": "a".repeat(5 << 20), "truncate_prompt_tokens": 8});
    let error = plan.start(&[]).await.refusal(TEXT, body, 400).await;
    let message = error["message"].as_str().unwrap();
    assert!(message.contains("the limit is 4194304"), "{error}");
}

#[tokio::test]
async fn a_json_schema_with_no_schema_is_any_object() {
    let server = start(&bytes(r#"{"a": [1]} and more"#)).await;
    let format = json!({"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}});
    assert_eq!(
        server.answer(format).await,
        (r#"{"a": [1]}"#.into(), "stop".into())
    );
}

#[tokio::test]
async fn vllms_constraints_hold_under_their_old_and_new_names() {
    let server = start(&bytes("((no")).await;
    let schema = json!({"const": [1]});
    for (kind, value, expected) in [
        ("json", schema.clone(), "[1]"),
        ("json", schema.to_string().into(), "[1]"),
        ("regex", json!(r"a/\.{2}"), "a/.."),
        ("choice", json!(["(no\"", "yes"]), "(no\""),
        (
            "grammar",
            json!("root ::= \"(\" word # a note\nword ::= [x]{2}"),
            "(xx",
        ),
        (
            "grammar",
            json!(r#"root ::= "(" root ")" | "no""#),
            "((no))",
        ),
        (
            "grammar",
            json!("start: \"(\" start \")\" | WORD\nWORD: /no/"),
            "((no))",
        ),
    ] {
        let old = json!({format!("guided_{kind}"): value});
        for more in [old, json!({"structured_outputs": {kind: value}})] {
            let answer = server.answer(more.clone()).await;
            assert_eq!(answer, (expected.into(), "stop".into()), "{more}");
        }
    }
    let text = server
        .ok(TEXT, completion(json!({"guided_choice": ["yes"]})))
        .await;
    assert_eq!(text["choices"][0]["text"], "yes");

    *server.script.answer.lock().unwrap() = bytes(r#"{"a":1,"b":2}"#);
    let open = json!({"type": "object", "properties": {"a": {"const": 1}}});
    for (options, expected) in [
        (json!({"json_object": true}), r#"{"a":1,"b":2}"#),
        (json!({"json": open}), r#"{"a":1,"b":2}"#),
        (
            json!({"json": open, "disable_additional_properties": true}),
            r#"{"a":1}"#,
        ),
    ] {
        assert_eq!(
            server
                .answer(json!({"structured_outputs": options}))
                .await
                .0,
            expected
        );
    }
}

#[tokio::test]
async fn a_mistake_in_one_of_vllms_constraints_is_named() {
    let server = start(&[]).await;
    for (field, value, words) in [
        ("guided_regex", json!("("), "unclosed group"),
        ("guided_choice", json!([]), "no choices"),
        ("guided_json", json!("{"), "EOF"),
        ("guided_grammar", json!("root ::= other"), "no rule other"),
        (
            "guided_grammar",
            json!(r#"root ::= "a" root"#),
            "can never end",
        ),
        ("guided_grammar", json!("start: %json {}"), "line 1"),
        (
            "guided_grammar",
            json!(format!("start: {}", r#""a"{1,999} "#.repeat(99))),
            "units of work",
        ),
        (
            "structured_outputs",
            json!({"regex": "a", "choice": ["a"]}),
            "only one",
        ),
        (
            "structured_outputs",
            json!({"structural_tag": "{}"}),
            "not supported",
        ),
    ] {
        assert_refused(&server, json!({field: value}), field, words).await;
    }
}
