//! A host that misbehaves: its standard streams, its limits, and a config that is half saved.

use std::fs::File;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use serde_json::{Value, json};

use crate::rig::*;

/// A server whose log may not say where it listens.
struct Unheard {
    process: Child,
    url: String,
    client: reqwest::Client,
}

impl Unheard {
    async fn start(mut command: Command, flags: &[&str], log: Stdio) -> Self {
        let free = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let address = free.local_addr().unwrap().to_string();
        drop(free);
        command.args(["serve", "--http", &address, "--grpc", "127.0.0.1:0"]);
        let mut server = Self {
            process: command.args(TINY).args(flags).stderr(log).spawn().unwrap(),
            url: format!("http://{address}"),
            client: http_client(),
        };
        while server.get("/health").await.is_err() {
            assert_eq!(server.process.try_wait().unwrap(), None);
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        server
    }

    async fn get(&self, route: &str) -> reqwest::Result<String> {
        let request = self.client.get(format!("{}{route}", self.url));
        request.send().await?.text().await
    }

    async fn complete(&self, prompt: &[u32]) -> Value {
        let request = self.client.post(format!("{}/v1/completions", self.url));
        let body = json!({"prompt": prompt, "max_tokens": 1});
        let answer = request.timeout(Duration::from_secs(60)).json(&body).send();
        answer.await.unwrap().json().await.unwrap()
    }

    async fn has(&self, name: &str) -> bool {
        let metrics = self.get("/metrics").await.unwrap();
        let line = metrics.lines().find(|line| line.starts_with(name));
        !line.unwrap().ends_with(" 0")
    }

    fn stop(mut self) {
        signal(&self.process, "TERM");
        assert!(self.process.wait().unwrap().success());
    }
}

impl Drop for Unheard {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn signal(process: &Child, name: &str) {
    let script = format!("kill -{name} {}", process.id());
    assert!(
        Command::new("sh")
            .args(["-c", &script])
            .status()
            .unwrap()
            .success()
    );
}

fn full() -> Stdio {
    File::options()
        .write(true)
        .open("/dev/full")
        .unwrap()
        .into()
}

fn with_no_reader() -> Stdio {
    std::io::pipe().unwrap().1.into()
}

#[tokio::test]
async fn a_log_that_cannot_be_written_stops_neither_a_server_nor_its_engine() {
    let _machine = MACHINE.lock().await;
    for log in [full(), with_no_reader()] {
        let mut command = brim(&[]);
        command.env("BRIM_LOG", "debug");
        let server = Unheard::start(command, &["--engine-process", "child"], log).await;
        for _ in 0..2 {
            assert_eq!(server.complete(&[5]).await["usage"]["completion_tokens"], 1);
        }
        assert!(server.has("brim_log_lines_dropped_total").await);
        server.stop();
    }
}

#[tokio::test]
async fn a_log_that_nobody_reads_is_dropped_and_counted() {
    let _machine = MACHINE.lock().await;
    let server = Unheard::start(brim(&[]), &[], Stdio::piped()).await;
    for round in 0.. {
        if server.has("brim_log_lines_dropped_total").await {
            assert!(round > 1, "a short pause must lose nothing");
            break;
        }
        assert!(round < 100);
        for _ in 0..500 {
            assert!(server.complete(&[]).await["error"].is_object());
        }
    }
    assert_eq!(server.complete(&[5]).await["usage"]["completion_tokens"], 1);
    server.stop();
}

#[test]
fn output_that_cannot_be_written_is_an_error_and_no_panic() {
    for arguments in [
        &["key", "--bare"][..],
        &["key", "--admin"],
        &["key", "--admin", "--json"],
        &["completions", "bash"],
        &["report", "--ledger", "none.db"],
    ] {
        for sink in [full, with_no_reader] {
            let status = brim(arguments).stdout(sink()).stderr(sink()).status();
            assert_eq!(status.unwrap().code(), Some(1), "{arguments:?}");
        }
    }
}

#[tokio::test]
async fn a_limit_on_file_size_is_a_full_disk() {
    let (_machine, folder) = (MACHINE.lock().await, tempfile::tempdir().unwrap());
    let mut limited = Command::new("sh");
    limited.args([
        "-c",
        r#"ulimit -f 400; exec "$0" "$@""#,
        env!("CARGO_BIN_EXE_brim"),
    ]);
    let ledger = folder.path().join("brim.db").display().to_string();
    let flags = ["--ledger", &ledger, "--device", "cpu"];
    let server = Unheard::start(limited, &flags, Stdio::null()).await;
    let mut answers = 1;
    while server.complete(&[5]).await["usage"]["receipt"]["recorded"]
        .as_bool()
        .unwrap()
    {
        answers += 1;
        assert!(answers < 1000);
    }
    assert_eq!(server.complete(&[5]).await["usage"]["completion_tokens"], 1);
    server.stop();
    let report = json(&[&["report", "--json", "--ledger", &ledger]]);
    assert!(report["requests"]["requests"].as_u64() >= Some(answers - 1));
}

#[tokio::test]
async fn a_config_in_the_middle_of_a_save_leaves_the_prices_until_a_hang_up_asks() {
    let (file, cost) = (
        tempfile::NamedTempFile::new().unwrap(),
        "[cost]\nusd_per_hour = 2\n",
    );
    let whole = format!("{cost}[rates]\nprompt = 1\noutput = 25\n");
    std::fs::write(&file, &whole).unwrap();
    let flags = ["--config", file.path().to_str().unwrap()];
    let server = Server::start(&[&TINY[..], &flags].concat()).await;
    let charge = async || {
        let request = http_client().post(format!("{}/completions", server.http));
        let answer = request
            .json(&json!({"prompt": [5], "max_tokens": 1}))
            .send();
        let answer: Value = answer.await.unwrap().json().await.unwrap();
        answer["usage"]["receipt"]["charge"].as_f64()
    };
    let before = charge().await.unwrap();
    for part in ["", whole.trim_end_matches("5\n"), cost] {
        for (text, has_failed) in [(&*whole, 0.0), (part, 1.0)] {
            std::fs::write(&file, text).unwrap();
            server
                .until_metric("config_reload_failed", has_failed)
                .await;
            assert_eq!(charge().await, Some(before), "{text}");
        }
    }
    signal(&server.process, "HUP");
    server.until_metric("config_reload_failed", 0.0).await;
    assert_eq!(charge().await, None);
}
