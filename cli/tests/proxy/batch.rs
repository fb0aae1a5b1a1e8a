//! Files and batch jobs.

pub mod client;
mod crashes;
mod files;
mod fuzz;
mod limits;
mod lines;

use std::sync::atomic::Ordering::SeqCst;

use serde_json::{Value, json};

use crate::rig::*;
use crate::tokenizers::bytes;
use crate::upstreams::in_front_of;
use client::*;

#[tokio::test]
async fn a_job_gives_the_routes_answers_in_order_as_flex_and_the_ledger_agrees() {
    let inner = start(&bytes("héllo")).await;
    for (mut plan, route) in [
        (Plan::default(), CHAT),
        (Plan::default(), TEXT),
        (in_front_of(&[&inner], None), CHAT),
    ] {
        let folder = tempfile::tempdir().unwrap();
        plan.settings.ledger = Plan::with_ledger(folder.path()).settings.ledger;
        let server = plan.start(&bytes("héllo")).await;
        let body = chat(json!({"prompt": "Hi<go>", "service_tier": "priority"}));
        let direct = inner.ok(route, body.clone()).await;
        let line = |id: usize| json!({"custom_id": id.to_string(), "url": route, "body": body});
        let user = User::of(&server, "");
        let file = String::from_iter((0..300).map(|id| format!("{}\n", line(id))));
        let ended = user.ended(&user.submit(file, route, "24h").await).await;

        let counts = json!({"total": 300, "completed": 300, "failed": 0});
        assert_eq!(ended.job["request_counts"], counts);
        assert_eq!(ended.job["status"], "completed");
        assert!(ended.job["error_file_id"].is_null());
        for (id, answer) in ended.answers.iter().enumerate() {
            assert_eq!(answer["custom_id"], id.to_string());
            assert_eq!(answer["response"]["body"]["choices"], direct["choices"]);
        }
        ended.assert_billed_once(folder.path());
        let response = &ended.answers[7]["response"]["body"];
        let receipt = format!("/v1/receipts/{}", response["id"].as_str().unwrap());
        let receipt = user.get(&receipt).await.1;
        assert_eq!(receipt["service_tier"], "flex");
        assert_eq!(receipt["metadata"]["batch_id"], ended.job["id"]);
        assert_eq!(receipt["usage"]["receipt"], response["usage"]["receipt"]);
    }
}

#[tokio::test]
async fn a_cancelled_job_keeps_its_answers_and_lists_every_other_line() {
    let folder = tempfile::tempdir().unwrap();
    let server = Plan::with_ledger(folder.path()).start(&bytes("ok")).await;
    let user = User::of(&server, "");
    server.script.hold_at.store(12, SeqCst);
    let job = user.submit(prompts(500), TEXT, "24h").await;
    user.until(&job, |job| job["request_counts"]["completed"] != 0)
        .await;
    let cancel = format!("/v1/batches/{job}/cancel");
    assert_eq!(
        user.post(&cancel, json!({})).await.1["status"],
        "cancelling"
    );
    server.script.hold_at.store(0, SeqCst);
    let ended = user.ended(&job).await;
    assert_eq!(ended.job["status"], "cancelled");
    assert!(!ended.answers.is_empty() && !ended.errors.is_empty());
    assert!((ended.errors.iter()).all(|line| line["error"]["code"] == "batch_cancelled"));
    ended.assert_has_each_id(500);
    ended.assert_billed_once(folder.path());
    assert_eq!(user.post(&cancel, json!({})).await.0, 200);

    let finished = user.submit(prompts(1), TEXT, "24h").await;
    user.ended(&finished).await;
    let cancel = format!("/v1/batches/{finished}/cancel");
    assert_eq!(user.post(&cancel, json!({})).await.0, 400);
    let first = user.get("/v1/batches?limit=1").await.1;
    let next = user.get(&format!("/v1/batches?after={finished}")).await.1;
    let listed = |page: &Value| (page["last_id"].clone(), page["has_more"].clone());
    assert_eq!(listed(&first), (json!(finished), json!(true)));
    assert_eq!(listed(&next), (json!(job), json!(false)));
}

#[tokio::test]
async fn a_job_that_falls_behind_rises_in_class() {
    let folder = tempfile::tempdir().unwrap();
    let server = Plan::with_ledger(folder.path()).start(&bytes("ok")).await;
    let user = User::of(&server, "");
    server.script.hold_at.store(1, SeqCst);
    let job = user.submit(prompts(200), TEXT, "20s").await;
    user.until(&job, |job| job["at_risk"] == true).await;
    server.script.hold_at.store(0, SeqCst);
    let answers = user.ended(&job).await.answers;
    let count = |tier: &str| {
        let has_it = |line: &&Value| line["response"]["body"]["service_tier"] == tier;
        answers.iter().filter(has_it).count()
    };
    assert!(count("flex") > 0 && count("default") > 0);
}
