//! What a server tells its operator's tools: traces, and the log.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::mpsc;
use std::time::Duration;

use brim_grpc::inference_client::InferenceClient;
use serde_json::{Value, json};

use crate::rig::*;

/// Takes OTLP over HTTP, and hands on each body.
fn collector() -> (String, mpsc::Receiver<Vec<u8>>) {
    let (listener, (sender, bodies)) = (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for socket in listener.incoming() {
            let mut reader = BufReader::new(socket.unwrap());
            let head = (&mut reader).lines().map_while(Result::ok);
            let head = head.take_while(|line| !line.is_empty());
            let length =
                head.filter_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
            let mut body = vec![0; length.last().unwrap_or(0)];
            let _ = reader.read_exact(&mut body);
            let _ = write!(
                reader.get_mut(),
                "HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n"
            );
            let _ = sender.send(body);
        }
    });
    (url, bodies)
}

/// A protobuf field of under 128 bytes.
fn field(number: u8, bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let bytes = bytes.as_ref();
    [&[number << 3 | 2, bytes.len() as u8], bytes].concat()
}

/// OTLP's `KeyValue`, from an `AnyValue`, in which field 1 is a string and field 5 an array.
fn attribute(key: &str, value: Vec<u8>) -> Vec<u8> {
    [field(1, key), field(2, value)].concat()
}

#[tokio::test]
async fn a_span_has_the_id_that_its_caller_got_and_a_finish_reason_for_each_choice() {
    let (url, bodies) = collector();
    let variables = [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", &*url),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf"),
        ("OTEL_BSP_SCHEDULE_DELAY", "10"),
    ];
    let server = Server::start_with(&[], &variables).await;
    let post = async |route: &str, body: Value| {
        let request = http_client().post(format!("{}{route}", server.http));
        let response = request.json(&body).send().await.unwrap();
        let answer: Value = response.json().await.unwrap();
        answer["id"].as_str().expect("an answer").to_owned()
    };
    let text = json!({"prompt": [1], "n": 3, "max_tokens": 2, "ignore_eos": true});
    let chat = json!({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1});
    let ids = [
        post("/completions", text).await,
        post("/chat/completions", chat).await,
        server.generate(greedy(&[1], 1)).await.id,
    ];
    let mut wanted = Vec::from(ids.map(|id| attribute("gen_ai.response.id", field(1, id))));
    let reasons = field(5, field(1, field(1, "length")).repeat(3));
    wanted.push(attribute("gen_ai.response.finish_reasons", reasons));
    while let Some(first) = wanted.first() {
        let body = bodies.recv_timeout(Duration::from_secs(60));
        let body = body.unwrap_or_else(|_| panic!("no span has {}", first.escape_ascii()));
        wanted.retain(|one| !body.windows(one.len()).any(|window| window == one));
    }
}

#[tokio::test]
async fn wrong_keys_are_logged_with_their_address_but_not_each_and_never_the_key() {
    let config = tempfile::NamedTempFile::new().unwrap();
    let made = json(&[&["key", "--tenant", "one", "--json"]]);
    std::fs::write(&config, made["config"].as_str().unwrap()).unwrap();
    let flags = [&TINY[..], &["--config", config.path().to_str().unwrap()]].concat();
    for over_grpc in [false, true] {
        let (server, http) = (Server::start(&flags).await, http_client());
        let grpc = InferenceClient::connect(server.grpc.replace("grpc:", "http:"));
        let mut grpc = grpc.await.unwrap();
        for _ in 0..100 {
            if over_grpc {
                let mut request = tonic::Request::new(greedy(&[1], 1));
                let key = "Bearer sk-mistyped".parse().unwrap();
                request.metadata_mut().insert("authorization", key);
                grpc.generate(request).await.unwrap_err();
            } else {
                let request = http.get(format!("{}/models", server.http));
                let response = request.bearer_auth("sk-mistyped").send().await.unwrap();
                assert_eq!(response.status(), 401);
            }
        }
        // The log is in order, so this request's line comes after theirs.
        let request = http.post(format!("{}/completions", server.http));
        let request = request.bearer_auth(made["key"].as_str().unwrap());
        request.body("{}").send().await.unwrap();
        let read = || server.log.lock().unwrap().clone();
        let wait = || std::thread::sleep(Duration::from_millis(10));
        let mut logs = (0..6000).map(|_| read()).inspect(|_| wait());
        let log = logs.find(|log| log.contains("request ended")).unwrap();
        let is_about_it = |line: &&str| line.contains("wrong API key peer=127.0.0.1:");
        let lines = log.lines().filter(is_about_it).count();
        assert!(
            (1..50).contains(&lines) && !log.contains("mistyped"),
            "{log}"
        );
    }
}

#[test]
fn an_origin_that_no_browser_would_send_stops_the_start() {
    let config = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&config, "[server]\ncors_origins = ['app.example.com']").unwrap();
    let arguments = ["serve", "--config", config.path().to_str().unwrap()];
    let words = "server.cors_origins: \"app.example.com\" is not an origin";
    assert_fails(&arguments, words);
}
