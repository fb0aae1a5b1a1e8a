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

#[tokio::test]
async fn a_run_keeps_the_revision_that_was_asked_for_and_its_commit() {
    let (folder, commit) = (tempfile::tempdir().unwrap(), "ab".repeat(20));
    let cache = folder.path().join("models--acme--small");
    let snapshot = cache.join("snapshots").join(&commit);
    for made in [&snapshot, &cache.join("refs")] {
        std::fs::create_dir_all(made).unwrap();
    }
    std::fs::write(cache.join("refs/v2"), &commit).unwrap();
    let config = format!("{}/config.json", TINY[1]);
    std::fs::copy(config, snapshot.join("config.json")).unwrap();

    let ledger = folder.path().join("brim.db").display().to_string();
    let model = ["--model=acme/small", "--revision=v2", "--random-weights"];
    let variables = [
        ("HF_HUB_CACHE", folder.path().to_str().unwrap()),
        ("HF_HUB_OFFLINE", "1"),
    ];
    let flags = [&model[..], &["--ledger", &ledger]].concat();
    let server = Server::start_with(&flags, &variables).await;
    server.generate(greedy(&[5], 1)).await;

    let query = "SELECT asked_revision, revision FROM runs";
    let run: (String, String) = (rusqlite::Connection::open(&ledger).unwrap())
        .query_row(query, [], |row| row.try_into())
        .unwrap();
    assert_eq!(run, ("v2".into(), commit.clone()));
    let report = json(&[&["report", "--json", "--by=revision", "--ledger", &ledger]]);
    assert_eq!(report["lines"][0]["revision"], commit);
}

#[test]
fn a_released_ledger_is_billed_by_flags_as_typed_and_loses_an_erased_user() {
    let folder = tempfile::tempdir().unwrap();
    let ledger = folder.path().join("brim.db").display().to_string();
    let released = include_str!("../../../proxy/ledger/tests/fixtures/ledger-1.sql");
    (rusqlite::Connection::open(&ledger)
        .unwrap()
        .execute_batch(released))
    .unwrap();
    let bill = |[from, to, invoice, by]: [&'static str; 4]| {
        let flags = ["--from", from, "--to", to, "--invoice", invoice, "--by", by];
        [&["report", "--spread", "--ledger", &ledger][..], &flags].concat()
    };
    let clean = bill(["2026-12", "2027-01", "1440", "tenant"]);
    assert_fails(&clean, "the ledgers cover under 0.1% of the period");
    let told = ["--allow-partial", "--format", "JSON"];
    let typed = bill(["Dec 2026", "1st January 2027", "$1,440.00", "Tenants"]);
    let billed = |flags: &[&str]| {
        let mut report = json(&[flags, &told]);
        let total = report["lines"][0]["total_cost"].as_f64().unwrap();
        assert!((total - 1440.0).abs() < 1e-6);
        ["from", "to", "requests"].map(|field| report[field].take())
    };
    let before = billed(&clean);
    assert_eq!(billed(&typed), before);

    let said = printed(&[&["erase", "--user", "user-1", "--ledger", &ledger]]);
    assert!(said.contains("from 2 requests"), "{said}");
    assert_eq!(billed(&clean), before);
    let bytes = std::fs::read(&ledger).unwrap();
    let text = String::from_utf8_lossy(&bytes);
    assert!(text.contains("user-0") && !text.contains("user-1"));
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
