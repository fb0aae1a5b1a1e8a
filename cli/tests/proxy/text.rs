use brim_text::Tokenizer;
use serde_json::{Value, json};

use crate::rig::*;
use crate::tokenizers::{self, *};

fn plan(tokenizer: &Value, config: &Value) -> Plan {
    Plan {
        folder: folder(tokenizer, config),
        ..Plan::default()
    }
}

fn said(text: &str, reason: &str) -> (String, String) {
    (text.into(), reason.into())
}

#[tokio::test]
async fn a_stop_string_across_tokens_is_never_sent() {
    let server = start(&[" Hello", " the", "re. ST", "OP now", " world"].map(word)).await;
    assert_eq!(
        server.answer(json!({"stop": "STOP"})).await,
        said(" Hello there. ", "stop")
    );
    assert_eq!(
        server.answer(json!({"stop": ["now", "llo there"]})).await,
        said(" He", "stop")
    );
    assert_eq!(
        server.answer(json!({"stop": "now", "max_tokens": 4})).await,
        said(" Hello there. STOP ", "stop")
    );
    server.assert_empty().await;
}

#[tokio::test]
async fn held_text_is_sent_when_the_output_ends() {
    let server = start(&[" the", "re. ST"].map(word)).await;
    assert_eq!(
        server.answer(json!({"stop": "STOP"})).await,
        said(" there. ST", "stop")
    );
    assert_eq!(
        server
            .answer(json!({"stop": "there", "max_tokens": 1}))
            .await,
        said(" the", "length")
    );
}

#[tokio::test]
async fn chunks_hold_whole_characters_and_logprobs_hold_raw_bytes() {
    for tokenizer in [byte_level(), sentence_piece()] {
        let server = plan(&tokenizer, &config()).start(&bytes("🦀語")).await;
        let events = server.stream(CHAT, chat(json!({"logprobs": true}))).await;
        assert_eq!(texts(&events), ["", "", "", "", "🦀", "", "", "語", "", ""]);
        let raw = events[1..8]
            .iter()
            .map(|event| event["choices"][0]["logprobs"]["content"][0]["bytes"][0].clone());
        assert_eq!(raw.collect::<Value>(), json!("🦀語".as_bytes()));
        assert_eq!(
            server.answer(json!({"max_tokens": 6})).await,
            said("🦀\u{fffd}", "length")
        );
    }
}

#[tokio::test]
async fn a_leading_space_depends_on_what_came_before() {
    let server = plan(&sentence_piece(), &config())
        .start(&[" Hello", " world"].map(word))
        .await;
    assert_eq!(server.answer(json!({})).await.0, "Hello world");
    assert_eq!(
        server.ok(TEXT, completion(json!({}))).await["choices"][0]["text"],
        " Hello world"
    );
}

#[tokio::test]
async fn text_is_the_same_as_decoding_all_tokens_at_once() {
    let mut random = fastrand::Rng::with_seed(1);
    for tokenizer in [byte_level(), sentence_piece()] {
        let decoder: ::tokenizers::Tokenizer = tokenizer.to_string().parse().unwrap();
        let server = plan(&tokenizer, &config()).start(&[]).await;
        let parts = [
            vec![word(" Hello")],
            vec![word("re. ST")],
            vec![START],
            bytes(" "),
            bytes("é\n"),
            bytes("🦀"),
        ];
        for _ in 0..30 {
            let answer: Vec<_> = (0..6)
                .flat_map(|_| random.choice(&parts).unwrap().clone())
                .collect();
            let expected = decoder.decode(&answer, true).unwrap();
            *server.script.answer.lock().unwrap() = answer;
            assert_eq!(server.answer(json!({})).await.0, expected);
        }
    }
}

#[tokio::test]
async fn any_end_token_ends_the_output_unless_the_request_says_otherwise() {
    let server = start(&[word(" Hello"), OTHER_END, word(" world")]).await;
    assert_eq!(server.answer(json!({})).await, said(" Hello", "stop"));
    assert_eq!(
        server.answer(json!({"min_tokens": 4})).await,
        said(" Hellox worldx", "stop")
    );
    assert_eq!(
        server
            .answer(json!({"ignore_eos": true, "max_tokens": 5}))
            .await,
        said(" HelloEND world", "length")
    );
}

#[tokio::test]
async fn a_template_loads_from_its_file_a_string_or_a_named_list() {
    let named =
        json!([{"name": "tool_use", "template": "no"}, {"name": "default", "template": TEMPLATE}]);
    for (in_config, in_file) in [
        (json!(TEMPLATE), None),
        (named, None),
        (
            json!("no"),
            Some(("chat_template.jinja", TEMPLATE.to_owned())),
        ),
        (
            json!(null),
            Some((
                "chat_template.json",
                json!({"chat_template": TEMPLATE}).to_string(),
            )),
        ),
    ] {
        let plan = plan(
            &byte_level(),
            &json!({"bos_token": "<s>", "chat_template": in_config}),
        );
        if let Some((name, text)) = in_file {
            std::fs::write(plan.folder.path().join(name), text).unwrap();
        }
        assert_eq!(
            plan.start(&[]).await.rendered(chat(json!({}))).await,
            "<s>user: Hi;<go>"
        );
    }
}

#[tokio::test]
async fn a_raised_exception_or_a_missing_template_is_a_400() {
    let forbidden = chat(json!({"messages": [{"role": "user", "content": "forbidden"}]}));
    for (config, words) in [
        (config(), "Roles must alternate"),
        (json!({}), "no chat template"),
    ] {
        let server = plan(&byte_level(), &config).start(&[]).await;
        let error = server.refusal(CHAT, &forbidden, 400).await;
        assert!(
            error["message"].as_str().unwrap().contains(words),
            "{error}"
        );
    }
}

#[tokio::test]
async fn there_is_exactly_one_start_token_and_no_prompt_is_cut() {
    let server = plan(&sentence_piece(), &config()).start(&[]).await;
    assert_eq!(server.rendered(chat(json!({}))).await, "<s>user: Hi;<go>");
    for prompt in ["Hello", "<s>Hello"] {
        assert_eq!(server.rendered(json!({"prompt": prompt})).await, "<s>Hello");
    }
    assert_eq!(
        server
            .rendered(json!({"prompt": "Hello", "add_special_tokens": false}))
            .await,
        "Hello"
    );
}

#[test]
fn a_broken_tokenizer_file_is_named() {
    let ctc = merged(
        byte_level(),
        &json!({"decoder": {"type": "CTC", "pad_token": "<pad>", "word_delimiter_token": "|", "cleanup": true}}),
    );
    let error =
        |folder: &tempfile::TempDir| format!("{:#}", Tokenizer::load(folder.path()).err().unwrap());
    assert!(error(&folder(&ctc, &config())).contains("CTC"));
    for file in ["tokenizer.json", "tokenizer_config.json"] {
        let folder = tokenizers::folder(&byte_level(), &config());
        std::fs::write(folder.path().join(file), "{\"cut").unwrap();
        assert!(
            error(&folder).contains(file) && error(&folder).contains("download or copy it again")
        );
    }
}
