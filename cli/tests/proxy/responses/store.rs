//! Stored responses: continuing, reading and deleting them, and who may.

use reqwest::Method;
use serde_json::{Value, json};

use super::{RESPONSES, asking, list};
use crate::rig::*;
use crate::tokenizers::bytes;

async fn send(server: &Server, key: &str, method: Method, path: &str, body: Value) -> (u16, Value) {
    let request = client().request(method, format!("{}{RESPONSES}{path}", server.http));
    let response = request.bearer_auth(key).json(&body).send().await.unwrap();
    (response.status().as_u16(), response.json().await.unwrap())
}

async fn create(server: &Server, key: &str, more: Value) -> (u16, Value) {
    send(server, key, Method::POST, "", asking(more)).await
}

async fn get(server: &Server, key: &str, path: &str) -> (u16, Value) {
    send(server, key, Method::GET, &format!("/{path}"), Value::Null).await
}

async fn delete(server: &Server, key: &str, id: &str) -> u16 {
    let path = format!("/{id}");
    send(server, key, Method::DELETE, &path, Value::Null)
        .await
        .0
}

fn id(response: &Value) -> &str {
    response["id"].as_str().unwrap()
}

/// The id of a new response.
pub async fn stored_for(server: &Server, key: &str) -> String {
    id(&create(server, key, json!({})).await.1).into()
}

fn texts(page: &Value) -> Vec<&str> {
    let items = list(&page["data"]).iter();
    items
        .map(|item| item["content"][0]["text"].as_str().unwrap())
        .collect()
}

#[tokio::test]
async fn a_response_continues_its_whole_chain_without_the_old_instructions() {
    let server = start(&bytes("Yes")).await;
    let (_, first) = create(&server, "", json!({"input": "a", "instructions": "Old"})).await;
    let body = json!({"input": "b", "previous_response_id": id(&first)});
    let mut events = server.stream(RESPONSES, asking(body)).await;
    let second = events.pop().unwrap()["response"].take();
    assert_eq!(get(&server, "", id(&second)).await, (200, second.clone()));

    assert_eq!(delete(&server, "", id(&first)).await, 200);
    assert_eq!(get(&server, "", id(&first)).await.0, 404);
    let body = json!({"input": "c", "previous_response_id": id(&second)});
    let (_, third) = create(&server, "", body).await;
    let prompt = "user: a;assistant: Yes;user: b;assistant: Yes;user: c;";
    // The start token and the one that opens the answer.
    assert_eq!(third["usage"]["input_tokens"], prompt.len() + 2);

    let page =
        async |query: &str| get(&server, "", &format!("{}/input_items?{query}", id(&third))).await;
    assert_eq!(texts(&page("").await.1), ["c", "Yes", "b", "Yes", "a"]);
    let (_, start) = page("order=asc&limit=3").await;
    let (_, rest) = page(&format!(
        "order=asc&limit=2&after={}",
        start["last_id"].as_str().unwrap()
    ))
    .await;
    assert_eq!(
        (texts(&start), texts(&rest)),
        (vec!["a", "Yes", "b"], vec!["Yes", "c"])
    );
    assert_eq!([&start["has_more"], &rest["has_more"]], [true, false]);
    for query in ["limit=0", "limit=101", "limit=x", "order=up", "after=msg_1"] {
        assert_eq!(page(query).await.0, 400, "{query}");
    }
    assert_eq!(
        get(&server, "", &format!("{}?stream=true", id(&third)))
            .await
            .0,
        400
    );
}

#[tokio::test]
async fn a_reference_stands_for_its_item_and_no_two_items_share_an_id() {
    let server = start(&bytes("Yes")).await;
    let (_, first) = create(&server, "", json!({})).await;
    let reference = json!({"type": "item_reference", "id": first["output"][0]["id"]});
    let (_, second) = create(&server, "", json!({"input": [reference, reference]})).await;
    let (_, page) = get(&server, "", &format!("{}/input_items", id(&second))).await;
    assert_eq!(texts(&page), ["Yes", "Yes"]);
    assert_ne!(page["first_id"], page["last_id"]);
}

#[tokio::test]
async fn no_tenant_can_tell_that_anothers_response_exists() {
    let mut plan = Plan::default();
    plan.settings.access = tenants(&["one", "two"]);
    let server = plan.start(&bytes("Yes")).await;
    let (_, response) = create(&server, "one", json!({})).await;
    let attempts = async |key| {
        let chained = json!({"previous_response_id": id(&response)});
        [
            get(&server, key, id(&response)).await,
            get(&server, key, &format!("{}/input_items", id(&response))).await,
            create(&server, key, chained.clone()).await,
            send(&server, key, Method::POST, "/input_tokens", chained).await,
            create(
                &server,
                key,
                json!({"input": [{"id": response["output"][0]["id"]}]}),
            )
            .await,
        ]
    };
    let of_other = attempts("two").await;
    assert!(
        of_other
            .iter()
            .map(|(status, _)| *status)
            .eq([404, 404, 400, 400, 400])
    );
    assert_eq!(delete(&server, "two", id(&response)).await, 404);
    assert_eq!(delete(&server, "wrong", id(&response)).await, 401);
    assert_eq!(attempts("one").await.map(|(status, _)| status), [200; 5]);
    assert_eq!(delete(&server, "one", id(&response)).await, 200);
    assert_eq!(attempts("one").await, of_other);
}

#[tokio::test]
async fn a_response_says_whether_it_was_stored() {
    for (bytes, store, is_stored) in [
        (1 << 20, true, true),
        (1 << 20, false, false),
        (100, true, false),
        (0, true, false),
    ] {
        let mut plan = Plan::default();
        plan.settings.limits.response_store_bytes = bytes;
        let server = plan.start(&[]).await;
        let (_, response) = create(&server, "", json!({"store": store})).await;
        assert_eq!(response["store"], is_stored);
        assert_eq!(get(&server, "", id(&response)).await.0 == 200, is_stored);
    }
}

#[tokio::test]
async fn references_cannot_grow_a_conversation_past_its_limit() {
    let server = start(&bytes(&"a".repeat(1600))).await;
    let (_, first) = create(&server, "", json!({"max_output_tokens": 1600})).await;
    let input = vec![json!({"id": first["output"][0]["id"]}); 10_000];
    let (status, refusal) = create(&server, "", json!({"input": input})).await;
    let message = refusal["error"]["message"].as_str().unwrap();
    assert!(status == 400 && message.contains("16 MiB"), "{message}");
}
