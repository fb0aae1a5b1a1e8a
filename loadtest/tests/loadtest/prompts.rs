//! Files of real requests.

use brim_loadtest::*;
use serde_json::{Value, json};

use crate::mock::*;

/// The bodies that a server gets, less each prompt's tag.
async fn replayed(file: &str) -> Vec<Value> {
    let trace = Trace::parse("trace", file).unwrap();
    let (mock, requests) = (Mock::start(1, |_| one_token_after(0)).await, trace.len());
    mock.measure(Workload {
        source: Source::Trace(trace.into(), group()),
        ..one_by_one(requests)
    })
    .await;
    let tag = regex::Regex::new(r"\[[0-9a-f]{6}\] ").unwrap();
    let untagged = |(_, body): &(_, Value)| {
        let body = body.to_string();
        assert_eq!(tag.find_iter(&body).count(), 1, "{body}");
        serde_json::from_str(&tag.replace(&body, "")).unwrap()
    };
    mock.seen.lock().unwrap().iter().map(untagged).collect()
}

#[tokio::test]
async fn a_chat_with_tools_calls_and_parts_is_replayed_as_written() {
    let call = json!({"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": "{}"}});
    let written = json!({
        "messages": [
            {"role": "user", "name": "ann", "content": [{"type": "text", "text": "Is it cold?"}]},
            {"role": "assistant", "content": null, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "call_1", "content": "3 °C"},
        ],
        "tools": [{"type": "function", "function": {"name": "weather", "parameters": {"Type": 1}}}],
        "tool_choice": "none",
        "response_format": {"type": "json_object"},
        "max_tokens": 9,
    });
    let in_a_batch =
        json!({"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": written});
    for file in [&written, &in_a_batch] {
        let sent = &replayed(&file.to_string()).await[0];
        for (name, value) in written.as_object().unwrap() {
            assert_eq!(&sent[name], value, "{name}");
        }
    }
}

#[test]
fn fields_that_are_not_replayed_are_named() {
    let file = r#"{"id": 1, "model": "m", "messages": [], "tools": [], "n": 2, "seed": null}
        {"prompt": "a", "temperature": 1}"#;
    assert_eq!(
        Trace::parse("trace", file).unwrap().warnings,
        [r#"these fields of the trace are not sent: ["n", "temperature"]"#]
    );
}

#[test]
fn an_array_or_indented_objects_are_the_same_prompts_as_lines() {
    let [a, b] = ["a", "b"].map(|prompt| json!({"prompt": prompt}));
    let lines = Trace::parse("trace", &format!("{a}\n{b}")).unwrap();
    for file in [
        json!([a, b]).to_string(),
        format!("{:#}\r\n", json!([a, b])),
        format!("{a:#}\n{b:#}"),
        json!(["a", "b"]).to_string(),
    ] {
        assert_eq!(Trace::parse("trace", &file).unwrap(), lines, "{file}");
    }
    for (file, words) in [
        (
            "[\n{\"prompt\": \"a\"},\n{\"text\": \"b\"}]",
            "line 3: it has none of",
        ),
        ("[\n{\"prompt\": \"a\"},\n]", "at line 3"),
        (
            "{\"prompt\": \"a\"}\n{\"prompt\": \"b\"\n{\"prompt\": \"c\"}",
            "line 2: it does not",
        ),
        (
            "{\"messages\": [{\"content\": \"a\"}]}",
            "message 1 has no role",
        ),
        ("[]", "no requests"),
        ("// Mine\n[{\"prompt\": \"a\"}]", "line 1: it does not"),
        (
            r#"{"conversations": [{"from": "me", "value": "a"}]}"#,
            "from human or user",
        ),
    ] {
        let error = format!("{:#}", Trace::parse("trace", file).unwrap_err());
        assert!(error.contains(words), "{error}");
    }
}

#[tokio::test]
async fn each_sharegpt_conversation_gives_its_first_question() {
    let conversation = |turns: &[(&str, &str)]| {
        let turns = turns
            .iter()
            .map(|(from, value)| json!({"from": from, "value": value}));
        json!({"id": "x", "conversations": turns.collect::<Value>()})
    };
    let file = json!([
        conversation(&[
            ("system", "Be brief."),
            ("human", "Why?"),
            ("gpt", "Just because."),
            ("human", "Oh")
        ]),
        conversation(&[]),
        conversation(&[("gpt", "…as I said."), ("human", "Go on"), ("bing", "No")]),
    ]);
    let warnings = Trace::parse("trace", &file.to_string()).unwrap().warnings;
    assert!(warnings[0].starts_with("1 of 3 conversations are left out"));
    let sent = replayed(&file.to_string()).await;
    assert_eq!(
        Value::from_iter(
            sent.iter()
                .map(|body| json!([body["messages"], body["max_tokens"]]))
        ),
        json!([
            [[{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}], 4],
            [[{"role": "user", "content": "Go on"}], 1],
        ])
    );
}

#[test]
fn prompts_are_read_in_utf_16_and_never_sent_with_damaged_letters() {
    let (file, text) = (
        tempfile::NamedTempFile::new().unwrap(),
        "\n{\"prompt\": \"café\"}",
    );
    let read = |bytes: Vec<u8>| {
        std::fs::write(&file, bytes).unwrap();
        Trace::read(file.path()).map_err(|error| format!("{error:#}"))
    };
    let utf_16 = format!("\u{feff}{text}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    assert_eq!(read(utf_16).unwrap(), read(text.into()).unwrap());
    let latin_1 = text.chars().map(|letter| letter as u8).collect();
    assert!(read(latin_1).unwrap_err().contains("line 2 is not UTF-8"));
}
