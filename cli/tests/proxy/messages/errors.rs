//! Refusals and failures, in Anthropic's shape.

use crate::scripted::NOT_FINITE;
use brim_accounting::Quota;

use super::*;

#[tokio::test]
async fn bad_input_is_refused_with_its_place_and_cause() {
    let server = start(&[]).await;
    let said = |content: Value| json!({"messages": [{"role": "user", "content": content}]});
    let result =
        |content: Value| json!({"type": "tool_result", "tool_use_id": "a", "content": content});
    let prefill = json!([{"role": "assistant", "content": "a"}]);
    for (more, start) in [
        (json!({"messages": []}), "messages: must have at least one"),
        (
            json!({"messages": [{"role": "tool", "content": "a"}]}),
            "messages[0].role: unknown variant",
        ),
        (said(json!(null)), "messages[0].content: is required"),
        (
            said(json!(7)),
            "messages[0].content: must be a string or a list",
        ),
        (
            said(json!([{"type": "text"}])),
            "messages[0].content[0].text: must be",
        ),
        (
            said(json!([result(json!([{"type": "image"}]))])),
            "messages[0].content[0].content[0]: a block of type image",
        ),
        (
            said(json!([{"type": "document", "citations": {"enabled": true}}])),
            "messages[0].content[0].citations:",
        ),
        (
            said(vec![result(json!("")); 10_001].into()),
            "messages: is over the limit",
        ),
        (json!({"max_tokens": -1}), "max_tokens: must be at least 0"),
        (
            json!({"stop_sequences": ["a".repeat(2000)]}),
            "stop_sequences: has 1 strings",
        ),
        (
            json!({"metadata": {"user_id": "a".repeat(300)}}),
            "metadata.user_id: it is over",
        ),
        (
            json!({"tools": [{"type": "web_search_20250305"}]}),
            "tools[0]: a tool of type web_search_20250305",
        ),
        (
            json!({"tools": [{"name": "f"}]}),
            "tools[0]: needs an input_schema",
        ),
        (
            with_tools(json!({"tool_choice": {"type": "tool", "name": "h"}})),
            "tool_choice: asks for h",
        ),
        (
            with_tools(json!({"tool_choice": {"type": "any"}, "messages": prefill})),
            "tool_choice: can't constrain",
        ),
        (
            json!({"mcp_servers": [{}]}),
            "mcp_servers: is not supported",
        ),
        (
            json!({"thread": {"type": "continue"}}),
            "thread: is not supported",
        ),
        (json!({"container": "a"}), "container: is not supported"),
    ] {
        let error = server.refusal(MESSAGES, chat(more), 400).await;
        assert_eq!(error["type"], "invalid_request_error");
        assert!(
            error["message"].as_str().unwrap().starts_with(start),
            "{error}"
        );
    }
}

#[tokio::test]
async fn refusals_by_the_key_check_the_router_and_limits_have_anthropics_shape() {
    let mut plan = Plan::default();
    plan.settings.access = tenants(&["one", "slow"]);
    plan.settings.access.accounts.get_mut("slow").unwrap().quota = Quota {
        requests_per_minute: Some(1.0),
        ..Quota::default()
    };
    let server = plan.start(&[]).await;
    let (one, slow) = (("x-api-key", "one"), ("x-api-key", "slow"));
    for (route, headers, status, class) in [
        (MESSAGES, &[][..], 401, "authentication_error"),
        (
            COUNT,
            &[("x-api-key", "wrong")],
            401,
            "authentication_error",
        ),
        (
            MESSAGES,
            &[one, ("x-brim-tenant", "slow")],
            403,
            "permission_error",
        ),
        (
            MESSAGES,
            &[one, ("x-slo-ttft-ms", "soon")],
            400,
            "invalid_request_error",
        ),
        ("/v1/messages/batches", &[one], 404, "not_found_error"),
        (
            MESSAGES,
            &[slow, ("authorization", "Bearer other")],
            200,
            "",
        ),
        (MESSAGES, &[slow], 429, "rate_limit_error"),
    ] {
        let response = send(&server, route, headers, chat(json!({}))).await;
        assert_eq!(response.status(), status, "{headers:?}");
        assert_eq!(
            response.headers().contains_key("retry-after"),
            status == 429
        );
        let id = response.headers().get("request-id").cloned();
        let body: Value = response.json().await.unwrap();
        match id.as_ref().map(|id| id.to_str().unwrap()) {
            id if status == 200 => assert_eq!(body["id"], format!("msg_{}", id.unwrap())),
            id => assert_eq!(
                json!([body["type"], body["error"]["type"], body["request_id"]]),
                json!(["error", class, id])
            ),
        }
    }
}

#[tokio::test]
async fn a_failure_in_a_stream_is_its_last_event() {
    let server = start(&[bytes("a"), vec![NOT_FINITE]].concat()).await;
    let events = server.stream(MESSAGES, chat(json!({}))).await;
    assert_eq!(events[2]["delta"]["text"], "a");
    assert_eq!(
        (events.len(), &events[3]["error"]["type"]),
        (4, &json!("api_error"))
    );
}
