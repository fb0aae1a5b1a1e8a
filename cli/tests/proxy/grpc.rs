use std::time::Duration;

use brim_grpc::inference_client::InferenceClient;
use brim_grpc::{GenerateRequest, Message};
use futures::StreamExt;
use serde_json::json;
use tonic::{Code, Request};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use crate::rig::*;
use crate::tokenizers::*;

fn prompt() -> GenerateRequest {
    GenerateRequest {
        prompt: "Hi<go>".into(),
        ..Default::default()
    }
}

#[tokio::test]
async fn both_calls_give_the_answer_and_usage_that_http_gives() {
    let server = start(&bytes("héllo!")).await;
    let mut client = InferenceClient::new(server.channel().await);
    let request = GenerateRequest {
        messages: vec![Message {
            role: "user".into(),
            content: "Hi".into(),
            ..Default::default()
        }],
        stop: vec!["!".into()],
        logprobs: Some(2),
        ..Default::default()
    };
    let whole = client.generate(request.clone()).await.unwrap().into_inner();
    assert_eq!(
        (whole.text.as_str(), whole.finish_reason.as_str()),
        ("héllo", "stop")
    );
    assert_eq!((whole.logprobs.len(), whole.logprobs[0].top.len()), (7, 2));

    let stream = client.generate_stream(request).await.unwrap().into_inner();
    let messages: Vec<_> = stream.map(Result::unwrap).collect().await;
    assert_eq!(
        messages.iter().map(|m| m.text.as_str()).collect::<String>(),
        "héllo"
    );
    let http = server.ok(CHAT, chat(json!({"stop": "!"}))).await["usage"].take();
    for usage in [whole.usage, messages[7].usage.clone()].map(Option::unwrap) {
        assert_eq!(http["total_tokens"], usage.total_tokens);
        assert_eq!(
            http["receipt"]["useful_flops"],
            usage.receipt.unwrap().useful_flops
        );
        assert!(usage.cost > 0.0);
    }
}

#[tokio::test]
async fn a_bad_request_gets_a_status_that_names_the_field() {
    let server = start(&[]).await;
    let mut client = InferenceClient::new(server.channel().await);
    for (request, code, field) in [
        (GenerateRequest::default(), Code::InvalidArgument, "prompt"),
        (
            GenerateRequest {
                prompt_token_ids: vec![1],
                ..prompt()
            },
            Code::InvalidArgument,
            "prompt",
        ),
        (
            GenerateRequest {
                temperature: Some(f64::NAN),
                ..prompt()
            },
            Code::InvalidArgument,
            "temperature",
        ),
        (
            GenerateRequest {
                max_tokens: Some(0),
                ..prompt()
            },
            Code::InvalidArgument,
            "max_tokens",
        ),
        (
            GenerateRequest {
                model: "other".into(),
                ..prompt()
            },
            Code::NotFound,
            "model",
        ),
    ] {
        let status = client.generate(request).await.unwrap_err();
        assert!(
            status.code() == code && status.message().starts_with(field),
            "{status}"
        );
    }
}

#[tokio::test]
async fn a_deadline_or_a_dropped_stream_cancels_the_request() {
    let server = start(&[]).await;
    *server.script.step_time.lock().unwrap() = Duration::from_millis(2);
    let mut client = InferenceClient::new(server.channel().await);
    let endless = GenerateRequest {
        ignore_eos: true,
        ..prompt()
    };
    let with_deadline = || {
        let mut request = Request::new(endless.clone());
        request.set_timeout(Duration::from_secs(1));
        request
    };

    assert!(client.generate(with_deadline()).await.is_err());
    server
        .until_metric("requests_total", &["cancelled"], 1.0)
        .await;
    let messages: Vec<_> = client
        .generate_stream(with_deadline())
        .await
        .unwrap()
        .into_inner()
        .collect()
        .await;
    assert_eq!(
        messages.last().unwrap().as_ref().unwrap_err().code(),
        Code::DeadlineExceeded
    );
    server
        .until_metric("requests_total", &["cancelled"], 2.0)
        .await;
    drop(client.generate_stream(endless.clone()).await.unwrap());
    server
        .until_metric("requests_total", &["cancelled"], 3.0)
        .await;
    server.assert_empty().await;
}

#[tokio::test]
async fn health_reports_serving() {
    let server = start(&[]).await;
    let mut client = HealthClient::new(server.channel().await);
    for service in ["", "brim.v1.Inference"] {
        let health = client
            .check(HealthCheckRequest {
                service: service.into(),
            })
            .await
            .unwrap();
        assert_eq!(health.into_inner().status(), ServingStatus::Serving);
    }
}

#[tokio::test]
async fn more_large_calls_than_there_is_room_for_share_one_connection() {
    let server = start(&[]).await;
    let client = InferenceClient::new(server.channel().await);
    let request = GenerateRequest {
        user: "a".repeat(400_000),
        ..prompt()
    };
    let call = async |_| {
        client
            .clone()
            .generate(request.clone())
            .await
            .unwrap_err()
            .code()
    };
    assert_eq!(
        futures::future::join_all((0..100).map(call)).await,
        [Code::InvalidArgument; 100]
    );
}

#[tokio::test]
async fn a_call_with_no_key_can_send_only_a_small_message() {
    let server = start(&[]).await;
    let request = HealthCheckRequest {
        service: "a".repeat(5000),
    };
    let refusal = HealthClient::new(server.channel().await)
        .check(request)
        .await
        .unwrap_err();
    assert_eq!(refusal.code(), Code::OutOfRange);
}

#[tokio::test]
async fn choices_and_an_echo_come_whole_or_streamed() {
    let server = start(&bytes("ab")).await;
    let mut client = InferenceClient::new(server.channel().await);
    let request = GenerateRequest {
        n: Some(3),
        echo: true,
        logprobs: Some(0),
        ..prompt()
    };
    let whole = client.generate(request.clone()).await.unwrap().into_inner();
    assert_eq!((&*whole.text, whole.choices.len()), ("Hi<go>ab", 3));
    assert_eq!(
        (whole.prompt_token_ids.len(), whole.prompt_logprobs.len()),
        (3, 2)
    );
    assert_eq!(whole.usage.unwrap().completion_tokens, 9);
    let stream = client.generate_stream(request).await.unwrap().into_inner();
    let messages: Vec<_> = stream.map(Result::unwrap).collect().await;
    for choice in whole.choices {
        let own = messages
            .iter()
            .filter(|message| message.index == choice.index);
        assert_eq!(
            own.map(|message| &*message.text).collect::<String>(),
            choice.text
        );
    }
}

#[tokio::test]
async fn a_tool_is_called_and_its_result_goes_back() {
    let server = start(&[]).await;
    let mut client = InferenceClient::new(server.channel().await);
    let say = |role: &str| Message {
        role: role.into(),
        ..Default::default()
    };
    let mut request = GenerateRequest {
        messages: vec![say("user")],
        tools: vec![brim_grpc::Tool {
            name: "f".into(),
            parameters: json!({"properties": {"a": {"const": 1}}, "required": ["a"]}).to_string(),
            ..Default::default()
        }],
        tool_choice: "f".into(),
        ..Default::default()
    };
    let called = client.generate(request.clone()).await.unwrap().into_inner();
    let [call] = &called.tool_calls[..] else {
        panic!("{called:?}");
    };
    assert_eq!((&*called.finish_reason, &*call.name), ("tool_calls", "f"));
    assert_eq!(call.arguments.replace(' ', ""), r#"{"a":1}"#);

    let (mut asked, mut result) = (say("assistant"), say("tool"));
    (asked.tool_calls, result.tool_call_id) = (vec![call.clone()], call.id.clone());
    request.messages.extend([asked, result]);
    let again = client.generate(request).await.unwrap().into_inner();
    let sent = json!({"id": call.id, "function": {"name": "f", "arguments": call.arguments}});
    let function = json!({"name": "f", "description": "", "parameters": {"properties": {"a": {"const": 1}}, "required": ["a"]}});
    let over_http = json!({
        "messages": [
            {"role": "user", "content": ""},
            {"role": "assistant", "tool_calls": [sent]},
            {"role": "tool", "tool_call_id": call.id, "content": ""},
        ],
        "tools": [{"type": "function", "function": function}],
    });
    assert_eq!(
        server.ok("/tokenize", over_http).await["count"],
        again.usage.unwrap().prompt_tokens
    );
}
