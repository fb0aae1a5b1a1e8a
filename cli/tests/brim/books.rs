//! The ledger and reports, through the binary.

use serde_json::{Value, json};

use crate::rig::*;

#[tokio::test]
async fn every_receipt_that_a_client_holds_outlives_a_kill() {
    let folder = tempfile::tempdir().unwrap();
    let ledger = folder.path().join("brim.db").display().to_string();
    let flags = [&TINY[..], &["--ledger", &ledger, "--replica", "one"]].concat();
    let mut held: Vec<Value> = Vec::new();
    for kill in 0..20 {
        let (server, client) = (Server::start(&flags).await, http_client());
        let (answers, mut answered) = tokio::sync::mpsc::unbounded_channel();
        for tokens in 1..=16 {
            let request = client
                .post(format!("{}/completions", server.http))
                .json(&json!({"prompt": [5, 6], "max_tokens": tokens, "ignore_eos": true}));
            let answers = answers.clone();
            tokio::spawn(async move {
                while let Ok(answer) =
                    async { request.try_clone().unwrap().send().await?.json().await }.await
                {
                    answers.send(answer).unwrap();
                }
            });
        }
        for _ in 0..20 + 3 * kill {
            held.extend(answered.recv().await);
        }
        drop((server, answers));
        while let Some(answer) = answered.recv().await {
            held.push(answer);
        }
    }

    let server = Server::start(&flags).await;
    for answer in &held {
        let found: Value = serde_json::from_str(
            &server
                .get(&format!("/v1/receipts/{}", answer["id"].as_str().unwrap()))
                .await,
        )
        .unwrap();
        assert_eq!(found["usage"], answer["usage"]);
    }
    let report = json(&[&["report", "--json", "--ledger", &ledger, "--ledger", &ledger]]);
    let booked = report["requests"]["requests"].as_u64().unwrap() as usize;
    assert!(
        (held.len()..=held.len() + 20 * 16).contains(&booked),
        "{booked} against {}",
        held.len()
    );
    assert!(
        report["lines"]
            .as_array()
            .unwrap()
            .iter()
            .any(|line| line["line"] == "unobserved")
    );

    let plan = json(&[&["plan", "--json", "--ledger", &ledger, "--gpu", "L4"]]);
    assert!(
        plan["traffic"]["requests"] == booked
            && plan["devices"][0]["basis"] == "measured profile"
            && plan["today"]["replicas"] == 1
    );
}

#[test]
fn a_question_that_cannot_be_answered_says_why() {
    let config = tempfile::NamedTempFile::new().unwrap();
    let reprice = ["--reprice", config.path().to_str().unwrap()];
    for (text, flags, words) in [
        (
            "",
            &["--ledger", "none.db"][..],
            "can't read the ledger none.db",
        ),
        ("", &["--by", "team"], "must be among tenant, model"),
        ("", &["--time-zone", "Paris"], "such as Europe/Paris"),
        (
            "",
            &["--from", "2026-12-02", "--to", "2026-12-02"],
            "--to must be later",
        ),
        ("", &reprice, "sets no price"),
        (
            "[cost]\nusd_per_hour = 1\npue = 1.2",
            &reprice,
            "keep one kind",
        ),
        ("[rates]\nflex_multiplier = 0.5", &reprice, "no rate"),
        (
            "[cost]\nusd_per_kwh = 1",
            &reprice,
            "set cost.capital_usd too",
        ),
    ] {
        std::fs::write(&config, text).unwrap();
        assert_fails(&[&["report"], flags].concat(), words);
    }
    assert_fails(
        &[
            "serve",
            "--http",
            "127.0.0.1:0",
            "--grpc",
            "127.0.0.1:0",
            "--ledger",
            "no/such/brim.db",
        ],
        "can't use the ledger",
    );
}
