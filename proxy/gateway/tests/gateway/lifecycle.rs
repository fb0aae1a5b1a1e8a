use std::sync::atomic::Ordering::SeqCst;

use brim_backend::Backend;
use brim_gateway::Stop;
use futures::FutureExt;
use serde_json::json;

use crate::rig::*;
use crate::scripted::Ending;

#[tokio::test]
async fn readiness_fails_once_every_backend_is_down_and_liveness_does_not() {
    let server = start().await;
    server.second.is_down.store(true, SeqCst);
    assert_eq!(server.get("/health").await.status(), 200);
    server.first.is_down.store(true, SeqCst);
    assert_eq!(server.get("/health").await.status(), 503);
    assert_eq!(server.get("/health/live").await.status(), 200);
}

#[tokio::test]
async fn a_drain_stops_the_backends_only_once_open_requests_have_ended() {
    let server = start().await;
    server.first.end_with(Ending::Hang);
    let open = server
        .post(TEXT, json!({"prompt": "Hi", "stream": true}))
        .await;
    server.stops.unbounded_send(Stop::Drain).unwrap();
    until("it is not ready", async || {
        server.get("/health").await.status() == 503
    })
    .await;
    assert_eq!(
        server.post(TEXT, json!({"prompt": "Hi"})).await.status(),
        503
    );
    assert!(server.first.stopped().now_or_never().is_none());
    drop(open);
    server.task.await.unwrap().unwrap();
    assert!(server.first.stopped().now_or_never().is_some());
}

#[tokio::test]
async fn a_backend_that_stops_by_itself_stops_the_server_and_the_other_backends() {
    let server = start().await;
    server.second.stop();
    server.task.await.unwrap().unwrap();
    assert!(server.first.stopped().now_or_never().is_some());
}
