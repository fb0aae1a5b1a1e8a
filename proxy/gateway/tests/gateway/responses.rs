//! The Responses API, when its backend fails or its client leaves.

use brim_backend::ErrorKind;
use serde_json::json;

use crate::rig::{events, start, until};
use crate::scripted::Ending;

const RESPONSES: &str = "/v1/responses";

#[tokio::test]
async fn a_failure_is_a_status_or_ends_the_stream_and_nothing_is_stored() {
    let server = start().await;
    server.first.end_with(Ending::Fail(ErrorKind::Failed));
    assert_eq!(
        server
            .post(RESPONSES, json!({"input": "Hi"}))
            .await
            .status(),
        500
    );

    let body = json!({"input": "Hi", "stream": true});
    let events = events(server.post(RESPONSES, body).await).await;
    let [.., error, failed] = &events[..] else {
        panic!("{events:?}");
    };
    assert_eq!(
        [&error["type"], &failed["type"]],
        ["error", "response.failed"]
    );
    let response = &failed["response"];
    assert_eq!(
        [&error["message"], &response["error"]["message"]],
        ["as scripted"; 2]
    );
    assert_eq!(response["output"][0]["content"][0]["text"], "Hello world");
    assert_eq!(response["output"][0]["status"], "incomplete");
    let route = format!("{RESPONSES}/{}", response["id"].as_str().unwrap());
    assert_eq!(server.get(&route).await.status(), 404);
}

#[tokio::test]
async fn a_client_that_leaves_a_stream_cancels_its_request() {
    let server = start().await;
    server.first.end_with(Ending::Hang);
    let body = json!({"input": "Hi", "stream": true});
    let response = server.post(RESPONSES, body).await;
    assert_eq!(server.accounting.open_requests(), 1);
    drop(response);
    until("it was cancelled", async || {
        server.booked("cancelled").await == 1.0
    })
    .await;
}
