//! The engine in a process of its own.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use brim_grpc::GenerateResponse;
use brim_grpc::inference_client::InferenceClient;
use futures::future::join_all;
use tonic::Streaming;

use crate::rig::*;

const TOKEN: (&str, &str) = ("BRIM_ENGINE_TOKEN", "a secret that is long enough");

fn signal(name: &str, process: &str) -> bool {
    Command::new("sh")
        .args(["-c", &format!("kill -s {name} {process} 2>&-")])
        .status()
        .unwrap()
        .success()
}

/// Sampled, so that a token out of place would change all that follow.
async fn open(server: &Server, count: u32, tokens: usize) -> Vec<Streaming<GenerateResponse>> {
    let client = InferenceClient::connect(server.grpc.replace("grpc:", "http:"))
        .await
        .unwrap();
    let one = async |index: u32| {
        let mut request = greedy(&vec![index + 1; 20 + index as usize], tokens);
        (request.temperature, request.seed, request.logprobs) =
            (Some(1.0), Some(index.into()), None);
        client
            .clone()
            .generate_stream(request)
            .await
            .unwrap()
            .into_inner()
    };
    join_all((0..count).map(one)).await
}

/// Reads up to `most` more messages of each stream into its answer.
async fn read(
    streams: &mut [Streaming<GenerateResponse>],
    answers: &mut Vec<GenerateResponse>,
    most: usize,
) {
    answers.resize(streams.len(), GenerateResponse::default());
    join_all(
        streams
            .iter_mut()
            .zip(answers)
            .map(async |(stream, answer)| {
                for _ in 0..most {
                    let Some(message) = stream.message().await.unwrap() else {
                        break;
                    };
                    answer.token_ids.extend(message.token_ids);
                    answer.usage = message.usage;
                }
            }),
    )
    .await;
}

async fn assert_undisturbed(server: &Server, answers: &[GenerateResponse], tokens: usize) {
    let mut undisturbed = Vec::new();
    read(
        &mut open(server, answers.len() as u32, tokens).await,
        &mut undisturbed,
        usize::MAX,
    )
    .await;
    let receipt = |answer: &GenerateResponse| answer.usage.clone().unwrap().receipt.unwrap();
    for (answer, undisturbed) in answers.iter().zip(&undisturbed) {
        assert_eq!(
            (answer.token_ids.len(), &answer.token_ids),
            (tokens, &undisturbed.token_ids)
        );
        let (ours, theirs) = (receipt(answer), receipt(undisturbed));
        assert_eq!(
            ours.useful_flops + ours.saved_flops,
            theirs.useful_flops + theirs.saved_flops
        );
        assert!(ours.wasted_flops_by_cause.unwrap().recomputed > 0);
        assert_eq!(theirs.wasted_flops_by_cause.unwrap().recomputed, 0);
    }
}

#[tokio::test]
async fn sixteen_streams_outlive_twenty_kills_of_the_engine_and_a_freeze() {
    let config = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &config,
        "[engine]\nprocess = 'child'\nstep_timeout_ms = 5000\n",
    )
    .unwrap();
    let mut server =
        Server::start(&[&TINY[..], &["--config", config.path().to_str().unwrap()]].concat()).await;
    let engine = |server: &Server| {
        server
            .log
            .lock()
            .unwrap()
            .rsplit("pid=")
            .next()
            .unwrap()
            .lines()
            .next()
            .unwrap()
            .to_owned()
    };
    let (mut streams, mut answers) = (open(&server, 16, 2000).await, Vec::new());
    for loss in 1..=21 {
        // Each kill follows some progress, or it would be held against the requests.
        let mark = server.metric("step_tokens_sum").await;
        let reading = async {
            loop {
                read(&mut streams, &mut answers, 1).await;
            }
        };
        let killing = async {
            while server.metric("step_tokens_sum").await < mark + 16.0 {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            assert!(signal(
                if loss == 10 { "STOP" } else { "KILL" },
                &engine(&server)
            ));
            server
                .until_metric("engine_restarts_total", loss.into())
                .await;
        };
        tokio::select! { () = reading => {}, () = killing => {} }
    }
    read(&mut streams, &mut answers, usize::MAX).await;
    assert_undisturbed(&server, &answers, 2000).await;
    assert_eq!(server.metric("kv_cache_usage_ratio").await, 0.0);

    // The log ends only when both processes have closed it.
    server.process.kill().unwrap();
    server.log_reader.take().unwrap().join().unwrap();
}

struct Engine(Child, String);

impl Engine {
    fn start(address: &str, model: &[&str]) -> Self {
        let mut command = brim(&[&["engine", "--listen", address], model].concat());
        let mut process = command
            .env(TOKEN.0, TOKEN.1)
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let url = BufReader::new(process.stdout.take().unwrap())
            .lines()
            .next();
        Self(process, url.unwrap().unwrap())
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let _ = self.0.kill().and(self.0.wait());
    }
}

#[tokio::test]
async fn a_proxy_waits_unready_for_its_engine_and_then_goes_on() {
    assert_fails(&["engine", "--listen", "127.0.0.1:0"], "BRIM_ENGINE_TOKEN");
    let engine = Engine::start("127.0.0.1:0", &TINY);
    let url = engine.1.clone();
    let server =
        Server::start_with(&[&TINY[..], &["--engine-process", &url]].concat(), &[TOKEN]).await;
    let (mut streams, mut answers) = (open(&server, 8, 3000).await, Vec::new());
    drop(engine);
    server.until_metric("engine_up", 0.0).await;
    assert!(
        server.get("/health").await.contains("the engine is down")
            && server.get("/health/live").await.contains("ok")
    );

    let _engine = Engine::start(url.trim_start_matches("http://"), &TINY);
    read(&mut streams, &mut answers, usize::MAX).await;
    assert_undisturbed(&server, &answers, 3000).await;
}

#[tokio::test]
async fn an_engine_on_other_weights_of_the_same_shape_is_refused_naming_both() {
    const ORIGINAL: &str = "../engine/tests/checkpoints/bf16-tied";
    let folders = [0, 1].map(|change: u8| {
        let folder = tempfile::tempdir().unwrap();
        let read = |file| std::fs::read(format!("{ORIGINAL}/{file}")).unwrap();
        let mut weights = read("model.safetensors");
        // The lowest bit of the last weight.
        *weights.iter_mut().nth_back(1).unwrap() ^= change;
        std::fs::write(folder.path().join("model.safetensors"), weights).unwrap();
        std::fs::write(folder.path().join("config.json"), read("config.json")).unwrap();
        folder
    });
    let [same, other] = folders
        .each_ref()
        .map(|folder| folder.path().to_str().unwrap());
    let engine = Engine::start("127.0.0.1:0", &["--model", same]);
    let url = engine.1.clone();
    for model in [
        &["--model", other][..],
        &["--model", ORIGINAL, "--random-weights"],
    ] {
        let serve = [
            "serve",
            "--http=127.0.0.1:0",
            "--grpc=127.0.0.1:0",
            "--engine-process",
            &url,
        ];
        let output = brim(&serve)
            .args(model)
            .env(TOKEN.0, TOKEN.1)
            .output()
            .unwrap();
        let error = String::from_utf8_lossy(&output.stderr);
        let names = [
            format!("has the weights of {same} (SHA-256"),
            format!("is for those of {}", model[1]),
        ];
        assert!(
            !output.status.success() && names.iter().all(|name| error.contains(name)),
            "{error}"
        );
    }

    // A copy has the same weights, and no others can take their place later.
    let server =
        Server::start_with(&["--model", ORIGINAL, "--engine-process", &url], &[TOKEN]).await;
    drop(engine);
    server.until_metric("engine_up", 0.0).await;
    let _engine = Engine::start(url.trim_start_matches("http://"), &["--model", other]);
    let refusal = format!("the engine now has the weights of {other}");
    while !server.log.lock().unwrap().contains(&refusal) {
        assert_eq!(server.metric("engine_up").await, 0.0);
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

#[tokio::test]
async fn a_made_key_opens_the_server_whose_json_log_holds_neither_it_nor_the_prompt() {
    let (made, config) = (
        json(&[&["key", "--tenant", "a \"b\"", "--json"]]),
        tempfile::NamedTempFile::new().unwrap(),
    );
    std::fs::write(&config, made["config"].as_str().unwrap()).unwrap();
    let flags = [
        "--log-format=json",
        "--engine-process=child",
        "--config",
        config.path().to_str().unwrap(),
    ];
    let mut server = Server::start_with(&flags, &[("BRIM_LOG", "warn,brim=trace")]).await;
    let key = made["key"].as_str().unwrap();
    let request = http_client()
        .post(format!("{}/completions", server.http))
        .bearer_auth(key);
    let body = serde_json::json!({"prompt": "a private matter", "stream": true, "max_tokens": 30, "ignore_eos": true});
    let response = request
        .header("x-request-id", "theirs")
        .json(&body)
        .send()
        .await
        .unwrap();
    let id = response.headers()["x-request-id"]
        .to_str()
        .unwrap()
        .to_owned();
    assert!(signal("TERM", &server.process.id().to_string()));
    assert!(
        response
            .text()
            .await
            .unwrap()
            .contains(r#""finish_reason":"length""#)
    );
    assert!(
        tokio::task::spawn_blocking({
            let reader = server.log_reader.take().unwrap();
            move || reader.join().is_ok()
        })
        .await
        .unwrap()
            && server.process.wait().unwrap().success()
    );

    let log = server.log.lock().unwrap();
    let lines: Vec<serde_json::Value> = log
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    assert!(
        lines.iter().any(|line| line["id"] == id
            && line["caller_id"] == "theirs"
            && line["tenant"] == "a \"b\""),
        "{log}"
    );
    assert!(!log.contains(key) && !log.contains("private"));
}
