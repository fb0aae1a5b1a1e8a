//! Chat histories as agents write them, under templates that have no place for parts of them.

use brim_text::Tokenizer;
use serde_json::{Value, json};

use crate::rig::*;
use crate::tokenizers::*;

/// Shows everything, after `checks` have run on each message `m`.
async fn with_checks(checks: &str) -> Running {
    let template = "{{ tools | map(attribute='function.name') | join if tools }}{% for m in messages %}CHECKS[{{ m.role }} {{ m.content }}\
        {% for c in m.tool_calls or [] %}{{ c.id }}:{{ c.function.arguments | tojson }}{% endfor %}{{ m.tool_call_id }}]{% endfor %}";
    let folder = folder(
        &byte_level(),
        &json!({"chat_template": template.replace("CHECKS", checks)}),
    );
    Plan {
        folder,
        ..Plan::default()
    }
    .start(&[])
    .await
}

fn refuse_if(condition: &str) -> String {
    format!("{{{{ raise_exception('No') if {condition} }}}}")
}

fn say(role: &str, content: impl Into<Value>) -> Value {
    json!({"role": role, "content": content.into()})
}

fn calls(calls: &[(&str, &str)]) -> Value {
    let call = |(id, arguments): &(&str, &str)| json!({"id": id, "type": "function", "function": {"name": "f", "arguments": arguments}});
    json!({"role": "assistant", "content": null, "tool_calls": calls.iter().map(call).collect::<Value>()})
}

fn result(id: &str, content: &str) -> Value {
    json!({"role": "tool", "tool_call_id": id, "content": content})
}

#[tokio::test]
async fn an_assistants_other_parts_are_read_or_left_out() {
    let server = with_checks("{{ m.reasoning_content }}").await;
    let parts = json!([
        {"type": "thinking", "thinking": "hm", "signature": "x"},
        {"type": "refusal", "refusal": "No."},
        {"type": "tool_use", "id": "1", "input": {}},
        "Sorry.",
    ]);
    let custom = json!({"id": "c", "type": "custom", "custom": {"name": "f", "input": "ls"}});
    let messages = json!([
        say("assistant", parts),
        {"role": "assistant", "refusal": "Never.", "audio": {"id": "a"}},
        {"role": "assistant", "tool_calls": [custom]},
        {"role": "function", "name": "f", "content": null},
    ]);
    assert_eq!(
        server.rendered(json!({"messages": messages})).await,
        "hm[assistant No.\nSorry.][assistant Never.][assistant c:{\"input\": \"ls\"}][tool ]"
    );
}

#[tokio::test]
async fn half_a_character_is_served() {
    let server = start(&[]).await;
    let response = server.post("/tokenize", r#"{"prompt": "a\ud83d"}"#).await;
    assert_eq!(
        response.json::<Value>().await.unwrap()["tokens"],
        json!(bytes("a\u{fffd}"))
    );
}

#[tokio::test]
async fn a_chat_that_the_template_refuses_is_changed_as_little_as_will_do() {
    let user = || say("user", "Hi");
    let parallel = json!([
        user(),
        calls(&[("call_a", "{\"a\": 1}"), ("call_b", "{\"cut")]),
        result("call_b", "B"),
        result("call_a", "A")
    ]);
    for (condition, messages, expected) in [
        (
            "m.tool_call_id and m.tool_call_id | length != 9",
            parallel.clone(),
            r#"[user Hi][assistant 000000001:{"a": 1}000000002:{}][tool B000000002][tool A000000001]"#,
        ),
        (
            "m.tool_calls and m.tool_calls | length > 1",
            parallel,
            r#"[user Hi][assistant 000000001:{"a": 1}][tool A000000001][assistant 000000002:{}][tool B000000002]"#,
        ),
        (
            "m.tool_calls and not m.tool_calls[0].id",
            json!([user(), {"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}}, say("function", "A")]),
            "[user Hi][assistant 000000001:{}][tool A000000001]",
        ),
        (
            "loop.index > 1 and m.role in ['system', loop.previtem.role]",
            json!([
                say("system", "a"),
                say("developer", "b"),
                user(),
                say("system", "c")
            ]),
            "[system a\nb][user Hi\nc]",
        ),
        (
            "(m.role == 'user') != (loop.index is odd)",
            json!([say("system", "a"), user()]),
            "[user a\nHi]",
        ),
        (
            "(m.role == 'user') != (loop.index is odd)",
            json!([say("assistant", "Hello"), user()]),
            "[user ...][assistant Hello][user Hi]",
        ),
    ] {
        let server = with_checks(&refuse_if(condition)).await;
        assert_eq!(
            server.rendered(json!({"messages": messages})).await,
            expected,
            "{condition}"
        );
    }
}

#[tokio::test]
async fn a_template_that_knows_no_tools_is_shown_them_and_the_earlier_calls() {
    let tools = json!([{"type": "function", "function": {"name": "f"}}]);
    let messages = json!([
        say("user", "Hi"),
        calls(&[("1", "{\"a\": 1}")]),
        result("1", "A")
    ]);
    let prompt = start(&[])
        .await
        .rendered(json!({"messages": messages, "tools": tools}))
        .await;
    let prompt = prompt.as_str().unwrap();
    assert!(
        prompt.starts_with("<s>system: ") && prompt.contains(r#""function": {"name": "f"}"#),
        "{prompt}"
    );
    let history = "user: Hi;assistant: <tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": 1}}\n</tool_call>;tool: A;<go>";
    assert!(prompt.ends_with(history), "{prompt}");
}

#[tokio::test]
async fn a_value_that_a_template_would_blow_up_is_refused() {
    let deep = (0..90).fold(json!(vec![0; 100_000]), |inner, _| json!([inner]));
    for (checks, body) in [
        (
            "{% set _ = x | tojson(indent=4) %}",
            chat(json!({"chat_template_kwargs": {"x": deep}})),
        ),
        (
            "{% for _ in range(5000) %}{{ x }}{% endfor %}",
            chat(json!({"chat_template_kwargs": {"x": "a".repeat(1 << 20)}})),
        ),
    ] {
        let error = with_checks(checks).await.refusal(CHAT, body, 400).await;
        assert!(
            error["message"].as_str().unwrap().contains("32 MiB"),
            "{error}"
        );
    }
}

#[test]
fn a_template_that_uses_an_unknown_name_stops_start_up() {
    for template in [
        "{{ mystery() }}",
        "{{ messages | mystery }}",
        "{{ 'a'.mystery() }}",
    ] {
        let folder = folder(&byte_level(), &json!({"chat_template": template}));
        let error = format!("{:#}", Tokenizer::load(folder.path()).err().unwrap());
        assert!(
            error.contains("chat template") && error.contains("mystery"),
            "{error}"
        );
    }
}
