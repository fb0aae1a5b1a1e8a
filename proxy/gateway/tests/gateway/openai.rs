use brim_accounting::{Account, Quota};
use brim_backend::{ErrorKind, Input};
use brim_gateway::{Role, Settings, hash_key};
use serde_json::{Value, json};

use crate::rig::*;
use crate::scripted::Ending;

#[tokio::test]
async fn a_chat_reaches_the_backend_as_sent_and_its_answer_ends_in_a_receipt() {
    let server = start().await;
    let messages = json!([{"role": "developer", "content": "Hi"}]);
    let body =
        json!({"messages": messages, "temperature": 0.5, "stop": "x", "max_completion_tokens": 9});
    let answer = server.json(CHAT, body).await;
    assert_eq!(answer["choices"][0]["message"]["content"], "Hello world");
    assert_eq!(answer["choices"][0]["finish_reason"], "stop");
    assert_eq!(answer["usage"]["total_tokens"], 5);
    assert_eq!(answer["usage"]["receipt"]["price_source"], "example");
    assert_eq!(server.booked("stop").await, 1.0);

    let request = server.first.requests.lock().unwrap().remove(0);
    let [Input::Chat(chat)] = &request.inputs[..] else {
        panic!("it is not one chat");
    };
    assert_eq!(
        json!(chat.messages),
        json!([{"role": "system", "content": "Hi"}])
    );
    assert_eq!(
        (request.sampling.temperature, request.max_tokens),
        (Some(0.5), Some(9))
    );
    assert_eq!(request.stop, ["x"]);
}

#[tokio::test]
async fn a_stream_has_a_chunk_for_each_event_and_then_the_usage() {
    let body = json!({"prompt": "Hi", "stream": true, "stream_options": {"include_usage": true}});
    let events = events(start().await.post(TEXT, body).await).await;
    let texts = events[..3].iter().map(|event| &event["choices"][0]["text"]);
    assert_eq!(texts.collect::<Vec<_>>(), ["Hello", " world", ""]);
    assert_eq!(events[3]["usage"]["completion_tokens"], 2);
    assert_eq!(events[4..], ["[DONE]"]);
}

#[tokio::test]
async fn logprobs_need_no_token_ids() {
    let body = json!({"prompt": "Hi", "logprobs": 0});
    let answer = start().await.json(TEXT, body).await;
    let logprobs = &answer["choices"][0]["logprobs"];
    assert_eq!(logprobs["tokens"], json!(["Hello", " world"]));
    assert_eq!(logprobs["token_logprobs"], json!([-0.5, -0.5]));
    assert_eq!(logprobs["text_offset"], json!([0, 5]));
}

#[tokio::test]
async fn a_request_goes_to_the_backend_that_has_its_model() {
    let server = start().await;
    for (asked, model, text) in [
        (Value::Null, "first", "Hello world"),
        ("second".into(), "second", "Bonjour"),
    ] {
        let answer = server
            .json(TEXT, json!({"model": asked, "prompt": "Hi"}))
            .await;
        assert_eq!(answer["model"], model);
        assert_eq!(answer["choices"][0]["text"], text);
        let body = json!({"model": asked, "tokens": [1]});
        assert_eq!(
            server.json("/detokenize", body).await["prompt"],
            format!("{model} [1]")
        );
    }
    let unknown = server
        .json(TEXT, json!({"model": "third", "prompt": "Hi"}))
        .await;
    assert_eq!(
        unknown["error"]["message"],
        "model: third is not served here; this server has first, second"
    );
    let models: Value = server.get("/v1/models").await.json().await.unwrap();
    assert_eq!(models["data"][1]["id"], "second");
}

#[tokio::test]
async fn an_error_is_the_status_before_the_first_event_and_the_last_chunk_after_it() {
    let server = start().await;
    let body = json!({"prompt": "Hi", "stream": true});
    server
        .first
        .end_with(Ending::Fail(ErrorKind::Overloaded(7)));
    let events = events(server.post(TEXT, body.clone()).await).await;
    assert_eq!(events[2]["error"]["code"], "overloaded");
    assert_eq!(events[3..], ["[DONE]"]);

    server.first.pieces.lock().unwrap().clear();
    let response = server.post(TEXT, body).await;
    assert_eq!(response.status(), 429);
    assert_eq!(response.headers()["retry-after"], "7");
}

#[tokio::test]
async fn a_client_that_leaves_drops_the_stream_and_is_booked_once() {
    let server = start().await;
    server.first.end_with(Ending::Hang);
    let open = server
        .post(TEXT, json!({"prompt": "Hi", "stream": true}))
        .await;
    assert_eq!(server.booked("cancelled").await, 0.0);
    drop(open);
    until("it is booked", async || {
        server.booked("cancelled").await == 1.0
    })
    .await;
}

#[tokio::test]
async fn a_request_with_no_key_a_bad_body_or_no_quota_left_reaches_no_backend() {
    let mut settings = Settings::default();
    let account = Account {
        tenant: "one".into(),
        quota: Quota {
            requests_per_minute: Some(1.0),
            ..Quota::default()
        },
        ..Account::default()
    };
    settings.access.accounts.insert("one".into(), account);
    (settings.access.keys).insert(hash_key("key"), Role::Tenant("one".into()));
    let server = start_with(settings).await;
    for (key, prompt, status) in [
        ("wrong", json!("Hi"), 401),
        ("key", json!(true), 400),
        ("key", json!("Hi"), 429),
    ] {
        let request = server.request(TEXT, json!({"prompt": prompt}));
        assert_eq!(
            request.bearer_auth(key).send().await.unwrap().status(),
            status
        );
    }
    assert!(server.first.requests.lock().unwrap().is_empty());
    assert_eq!(server.booked("invalid").await, 2.0);
    assert_eq!(server.booked("refused").await, 1.0);
}

#[tokio::test]
async fn every_response_and_every_chunk_has_its_backends_fingerprint() {
    let server = start().await;
    let chat = json!({"messages": [{"role": "user", "content": "Hi"}]});
    for (route, mut body) in [(CHAT, chat), (TEXT, json!({"prompt": "Hi"}))] {
        let whole = server.json(route, body.clone()).await;
        assert_eq!(whole["system_fingerprint"], "scripted");
        body["stream"] = true.into();
        body["stream_options"] = json!({"include_usage": true});
        let events = events(server.post(route, body).await).await;
        assert!(events.len() > 4);
        for chunk in &events[..events.len() - 1] {
            assert_eq!(chunk["system_fingerprint"], "scripted", "{chunk}");
        }
    }
}
