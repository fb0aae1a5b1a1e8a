//! Bad lines, and files as people save them.

use serde_json::{Value, json};

use super::client::*;
use crate::rig::*;
use crate::tokenizers::bytes;

#[tokio::test]
async fn a_bad_line_fails_alone_with_its_number_and_cause() {
    let folder = tempfile::tempdir().unwrap();
    let server = Plan::with_ledger(folder.path()).start(&bytes("ok")).await;
    let good = |id: &str| line(id, json!({}));
    let bad: [(Vec<u8>, Option<&str>, &str); 12] = [
        (good("a")[..30].into(), None, "not valid JSON"),
        ("[1]".into(), None, "not a JSON object"),
        (
            r#"{"custom_id": 1, "body": {}}"#.into(),
            None,
            "custom_id must be",
        ),
        (r#"{"custom_id": "b"}"#.into(), Some("b"), "body must be"),
        (
            good("first").into(),
            None,
            "line 1 has the custom_id \"first\"",
        ),
        (good("c").replace("POST", "GET").into(), Some("c"), "method"),
        (
            good("d").replace(TEXT, CHAT).into(),
            Some("d"),
            "endpoint is",
        ),
        (
            line("e", json!({"stream": true})).into(),
            Some("e"),
            "stream",
        ),
        (
            line("f", json!({"model": "x"})).into(),
            Some("f"),
            "not served here",
        ),
        (line("g", json!({"top_p": 7})).into(), Some("g"), "top_p"),
        (
            b"{\"custom_id\": \"h\", \"body\": {\"prompt\": \"\xe9\"}}".into(),
            Some("h"),
            "UTF-8",
        ),
        (vec![b'x'; (16 << 20) + 1], None, "16 MiB"),
    ];
    let mut file = vec![good("first").into_bytes(), Vec::new()];
    file.extend(bad.iter().map(|(line, ..)| line.clone()));
    file.push(good("last").into());
    let user = User::of(&server, "");
    let ended = user
        .ended(&user.submit(file.join(&b'\n'), TEXT, "24h").await)
        .await;
    assert_eq!(ended.job["status"], "completed");
    assert!((ended.answers.iter().map(|line| &line["custom_id"])).eq(["first", "last"].iter()));
    assert_eq!(ended.errors.len(), bad.len());
    for ((found, (_, id, cause)), number) in ended.errors.iter().zip(&bad).zip(3..) {
        let message = found["error"]["message"].as_str().unwrap();
        assert!(
            message.starts_with(&format!("line {number}: ")) && message.contains(cause),
            "{message}"
        );
        assert_eq!(
            (found["custom_id"].as_str(), &found["error"]["line"]),
            (*id, &json!(number))
        );
    }
    ended.assert_billed_once(folder.path());
}

#[tokio::test]
async fn a_file_gives_the_same_answers_however_it_was_saved() {
    let folder = tempfile::tempdir().unwrap();
    let server = Plan::with_ledger(folder.path()).start(&bytes("ok")).await;
    let user = User::of(&server, "");
    let echoed = |id| line(id, json!({"prompt": format!("é語{id}<go>"), "echo": true})) + "\n";
    let clean = String::from_iter((0..3).map(echoed));
    let answers = async |file: Vec<u8>| {
        let ended = user.ended(&user.submit(file, TEXT, "24h").await).await;
        ended.assert_has_each_id(3);
        let choices = |line: &Value| line["response"]["body"]["choices"].clone();
        Vec::from_iter(ended.answers.iter().map(choices))
    };
    let expected = answers(clean.clone().into()).await;
    assert_eq!(expected.len(), 3);
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    for file in [
        windows.clone().into(),
        format!("\n{}", clean.replace('\n', " \n\n\t\n")).into(),
        clean.trim_end().into(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ] {
        assert_eq!(answers(file).await, expected);
    }
}

#[tokio::test]
async fn a_file_with_no_lines_or_too_many_fails_whole() {
    let folder = tempfile::tempdir().unwrap();
    let server = Plan::with_ledger(folder.path()).start(&[]).await;
    let user = User::of(&server, "");
    for (file, cause) in [
        ("\r\n ".into(), "only blank"),
        ("{}\n".repeat(50_001), "50000 lines"),
    ] {
        let job = user.ended(&user.submit(file, TEXT, "24h").await).await.job;
        assert!(
            job["status"] == "failed" && job["errors"].to_string().contains(cause),
            "{job}"
        );
    }
}

#[tokio::test]
async fn an_answer_holds_no_character_that_a_reader_would_take_for_the_end_of_its_line() {
    let (folder, ends) = (
        tempfile::tempdir().unwrap(),
        "\r\u{b}\u{c}\u{1c}\u{85}\u{2028}\u{2029}",
    );
    let server = Plan::with_ledger(folder.path()).start(&bytes(ends)).await;
    let user = User::of(&server, "");
    let ended = user
        .ended(
            &user
                .submit(line(ends, json!({"max_tokens": 20})), TEXT, "24h")
                .await,
        )
        .await;
    assert_eq!(
        ended.answers[0]["response"]["body"]["choices"][0]["text"],
        ends
    );
    let file = user
        .content(ended.job["output_file_id"].as_str().unwrap())
        .await;
    assert!(
        !file.contains(|character| ends.contains(character)),
        "{file}"
    );
}
