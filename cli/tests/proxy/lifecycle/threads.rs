//! What the health checks say once a thread that serving needs has died.

use std::sync::Arc;

use brim_accounting::{Accounting, Estimates, StepReporter, StepStats};
use brim_batcher::Batcher;
use brim_gateway::{Gateway, Listeners, Stop};
use brim_runtime::Runtime;
use brim_workers::Workers;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::rig::*;

/// Wired as `brim::serve` does, but so that the test can reach the threads. Gives the server's URL.
async fn serve(plan: Plan, at_start: fn(&StepReporter, Estimates)) -> (String, Arc<Accounting>) {
    let (settings, lender) = (plan.settings, start(&[]).await);
    lender.stops.unbounded_send(Stop::Now).unwrap();
    let model = lender.task.await.unwrap().unwrap();
    let (engine, workers) = (model.engine.handshake().clone(), Workers::default());
    let batcher = Batcher::new(engine.clone(), settings.batching, model.step_time.clone());
    let deployment = brim_runtime::deployment("model", &engine, &batcher);
    let (estimates, ledger) = (deployment.estimates, settings.ledger.clone());
    let (accounting, reporter) =
        Accounting::start(deployment, settings.accounting(&engine), ledger).unwrap();
    at_start(&reporter, estimates);
    let (runtime, _) = Runtime::start(
        "model".into(),
        model,
        batcher,
        settings.runtime(),
        reporter,
        workers.clone(),
    )
    .unwrap();
    let books = accounting.clone();
    let gateway = Gateway::new(vec![runtime], books, workers, settings.gateway());
    let bind = async || TcpListener::bind("127.0.0.1:0").await.unwrap();
    let listeners = Listeners {
        http: bind().await,
        grpc: bind().await,
        admin: None,
    };
    let url = format!("http://{}", listeners.http.local_addr().unwrap());
    tokio::spawn(async move {
        brim_gateway::serve(&gateway, listeners, futures::stream::pending()).await
    });
    (url, accounting)
}

async fn until_both_checks_name(url: &str, cause: &str) {
    for route in ["/health/live", "/health"] {
        until("the check failed", async || {
            let response = client().get(format!("{url}{route}")).send().await.unwrap();
            response.status() == 503 && response.text().await.unwrap().contains(cause)
        })
        .await;
    }
}

#[tokio::test]
async fn a_dead_accounting_thread_fails_both_health_checks() {
    let (url, _) = serve(Plan::default(), |reporter, estimates| {
        // There is no such limit, so the thread panics.
        reporter.step(StepStats {
            limit: usize::MAX,
            tokens: 1,
            sequences: 1,
            budget_seconds: 1.0,
            budget_tokens: 1,
            totals: Default::default(),
            usd_by_tenant: Vec::new(),
            estimates,
        });
    })
    .await;
    until_both_checks_name(&url, "accounting thread").await;
}

#[tokio::test]
async fn a_dead_ledger_thread_fails_both_health_checks() {
    let folder = tempfile::tempdir().unwrap();
    let (url, accounting) = serve(Plan::with_ledger(folder.path()), |_, _| ()).await;
    let request = client().post(format!("{url}{TEXT}"));
    let response = request.json(&completion(json!({}))).send().await.unwrap();
    let answer: Value = response.json().await.unwrap();
    let live = client().get(format!("{url}/health/live")).send().await;
    assert_eq!(live.unwrap().status(), 200);

    let (ledger, id) = (accounting.ledger().unwrap(), answer["id"].as_str().unwrap());
    let id = id.trim_start_matches("cmpl-").parse().unwrap();
    let (mut entry, ..) = ledger.find(id).unwrap().unwrap();
    entry.id = Default::default();
    ledger.request(entry, || panic!("on the ledger's thread"));
    until_both_checks_name(&url, "ledger's thread").await;
}
