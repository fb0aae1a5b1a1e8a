//! What the health checks say once a thread that serving needs has died.

use brim_accounting::StepStats;
use brim_ledger::About;
use serde_json::json;

use crate::rig::*;

async fn until_both_checks_name(server: &Server, cause: &str) {
    for route in ["/health/live", "/health"] {
        until("the check failed", async || {
            let response = server.get(route).await;
            response.status() == 503 && response.text().await.unwrap().contains(cause)
        })
        .await;
    }
}

#[tokio::test]
async fn a_dead_accounting_thread_fails_both_health_checks() {
    let server = start().await;
    // There is no such limit, so the thread panics.
    server.books.step(StepStats {
        limit: usize::MAX,
        tokens: 1,
        sequences: 1,
        budget_seconds: 1.0,
        budget_tokens: 1,
        estimates: Default::default(),
    });
    until_both_checks_name(&server, "accounting thread").await;
}

#[tokio::test]
async fn a_dead_ledger_thread_fails_both_health_checks() {
    let folder = tempfile::tempdir().unwrap();
    let options = brim_ledger::Options {
        path: folder.path().join("brim.db"),
        ..Default::default()
    };
    let server = start_with_ledger(Default::default(), Some(options)).await;
    let answer = server.json(TEXT, json!({"prompt": "Hi"})).await;
    assert_eq!(server.get("/health/live").await.status(), 200);

    let (ledger, id) = (
        server.accounting.ledger().unwrap(),
        answer["id"].as_str().unwrap(),
    );
    let id = id.trim_start_matches("cmpl-").parse().unwrap();
    let (mut entry, model, _) = ledger.find(id).unwrap().unwrap();
    entry.id = Default::default();
    let run = ledger.begin_run(About {
        model,
        device: "scripted".into(),
        place: None,
        revision: None,
        asked_revision: None,
        prices: terms().prices,
        profile: None,
    });
    run.request(entry, || panic!("on the ledger's thread"));
    until_both_checks_name(&server, "ledger's thread").await;
}
