//! What each family's markup does to a prompt.

use brim_backend::{Chat, Message};
use serde_json::{Value, json};

use super::{GEMMA, PHI, XML, markup, tokenizer};
use crate::Reasoning;

fn prompt(template: &str, messages: Value) -> String {
    let read = |message: &Value| {
        let mut extra = message.as_object().unwrap().clone();
        let [role, content] = ["role", "content"].map(|key| extra.shift_remove(key).unwrap());
        let message = Message::new(0, role.as_str().unwrap(), content.as_str().unwrap().into());
        Message {
            extra,
            ..message.unwrap()
        }
    };
    let chat = Chat {
        messages: messages.as_array().unwrap().iter().map(read).collect(),
        tools: Some(vec![json!({"function": {"name": "f"}})]),
        ..Chat::default()
    };
    tokenizer(template).render(&chat).unwrap().0
}

#[test]
fn a_history_goes_where_the_template_looks_for_it() {
    let call = |id: &str| json!({"id": id, "function": {"name": "f", "arguments": {"a": id}}});
    let messages = json!([{"role": "assistant", "content": "So.", "reasoning_content": "Hm.", "tool_calls": [call("1"), call("2")]}]);
    let calls =
        r#"[{"name": "f", "arguments": {"a": "1"}}, {"name": "f", "arguments": {"a": "2"}}]"#;
    let first_call = "{% if m.tool_calls %}{{ m.tool_calls[0].function.arguments.a }}{% endif %}";
    let parts = "{% if m.content is string %}{{ m.content }}{% else %}[THINK]{{ m.content[0].thinking }}{% endif %}";
    let each = |body: &str| format!("{{% for m in messages %}}{body};{{% endfor %}}");
    let with_tools = |body: &str| each(body) + "{{ tools[0].function.name if tools }}";
    for (template, expected) in [
        (
            with_tools(&["{{ m.thinking }}|{{ m.content }}|", first_call].concat()),
            "Hm.\nSo.||1;||2;f".into(),
        ),
        (
            with_tools(&[parts, first_call].concat()),
            "[THINK]Hm.[/THINK]So.1;2;f".into(),
        ),
        (
            with_tools("{# <|tool_call|> <think> #}{{ m.content }}"),
            format!("So.\n<|tool_call|>{calls};f"),
        ),
        (
            each("{{ m.content }}{{ m.tools + '<|/tool|>' if m.tools }}"),
            format!(
                "You can call these functions:[{{\"name\": \"f\"}}]<|/tool|>;So.\n<|tool_call|>{calls}<|/tool_call|>;"
            ),
        ),
    ] {
        assert_eq!(prompt(&template, messages.clone()), expected);
    }
}

#[test]
fn the_prompts_end_says_whether_reasoning_has_begun() {
    for (family, end, expected) in [
        (XML, "<think>\n", Reasoning::Begun),
        (XML, "<think>\n\n</think>\n\n", Reasoning::Never),
        (GEMMA, "<|channel>thought\n", Reasoning::Begun),
        (GEMMA, "<|channel>thought\n<channel|>", Reasoning::Never),
        (GEMMA, "model\n", Reasoning::Maybe),
        (PHI, "<think>", Reasoning::Never),
    ] {
        assert_eq!(markup(family).reasoning_after(end, None), expected);
    }
}
