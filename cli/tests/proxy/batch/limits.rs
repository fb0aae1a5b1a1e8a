//! A job under its tenant's limits, and on a server that can't take it.

use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;

use brim_accounting::{Quota, ServiceTier};
use serde_json::json;

use super::client::*;
use crate::rig::*;
use crate::tokenizers::bytes;

async fn limited(folder: &Path, quota: Quota) -> (Running, User) {
    let mut plan = Plan::with_ledger(folder);
    plan.settings.access = tenants(&["one"]);
    plan.settings.access.accounts.get_mut("one").unwrap().quota = quota;
    let server = plan.start(&bytes("ok")).await;
    let user = User::of(&server, "one");
    (server, user)
}

#[tokio::test]
async fn a_job_leaves_half_of_the_rate_to_its_tenant_and_expires_with_the_rest() {
    let folder = tempfile::tempdir().unwrap();
    let quota = Quota {
        requests_per_minute: Some(6.0),
        classes: Some(vec![ServiceTier::Default]),
        ..Quota::default()
    };
    let (_server, user) = limited(folder.path(), quota).await;
    let ended = user
        .ended(&user.submit(prompts(50), TEXT, "4s").await)
        .await;
    assert_eq!(ended.job["status"], "expired");
    assert_eq!(ended.answers.len(), 3);
    assert!((ended.errors.iter()).all(|line| line["error"]["code"] == "batch_expired"));
    ended.assert_has_each_id(50);
    ended.assert_billed_once(folder.path());
    assert_eq!(user.post(TEXT, completion(json!({}))).await.0, 200);
}

#[tokio::test]
async fn a_spent_budget_is_waited_for_only_if_it_starts_again_in_time() {
    let folder = tempfile::tempdir().unwrap();
    let quota = Quota {
        max_usd_per_day: Some(0.0),
        ..Quota::default()
    };
    let (server, user) = limited(folder.path(), quota).await;
    let job = user.submit(prompts(2), TEXT, "2d").await;
    let names_budget =
        |job: &serde_json::Value| job["waiting_for"].to_string().contains("max_usd_per_day");
    assert_eq!(
        user.until(&job, names_budget).await["status"],
        "in_progress"
    );
    let errors = user
        .ended(&user.submit(prompts(1), TEXT, "5s").await)
        .await
        .errors;
    assert_eq!(errors[0]["error"]["code"], "insufficient_quota");
    assert_eq!(server.script.steps.load(SeqCst), 0);
}

#[tokio::test]
async fn a_full_queue_only_slows_a_job() {
    let folder = tempfile::tempdir().unwrap();
    let mut plan = Plan::with_ledger(folder.path());
    plan.settings.batching.max_queue = 4;
    let server = plan.start(&bytes("ok")).await;
    let user = User::of(&server, "");
    *server.script.step_time.lock().unwrap() = std::time::Duration::from_millis(20);
    let job = user.submit(prompts(80), TEXT, "24h").await;
    let ended = user.ended(&job).await;
    assert_eq!(ended.answers.len(), 80);
    assert!(server.metric("requests_total", &["refused"]).await > 0.0);
    ended.assert_billed_once(folder.path());
}

#[tokio::test]
async fn a_line_that_the_engine_fails_on_is_tried_three_times() {
    let folder = tempfile::tempdir().unwrap();
    let plan = Plan::with_ledger(folder.path());
    let server = plan.start(&[crate::scripted::NOT_FINITE]).await;
    let user = User::of(&server, "");
    let errors = user
        .ended(&user.submit(prompts(1), TEXT, "24h").await)
        .await
        .errors;
    assert_eq!(errors[0]["response"]["status_code"], 500);
    assert_eq!(server.metric("requests_total", &["failed"]).await, 3.0);
}
