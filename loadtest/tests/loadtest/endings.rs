//! Which requests count as answered, and which are held to targets.

use std::time::Duration;

use brim_loadtest::*;
use serde_json::{Value, json};

use crate::mock::*;

fn ending(reason: &str) -> Value {
    let mut end = end(1);
    end["choices"][0]["finish_reason"] = reason.into();
    end
}

#[tokio::test]
async fn a_stream_that_the_server_gives_up_or_that_has_no_token_is_a_failure() {
    let mock = Mock::start(1, |number| {
        let usage = json!({"prompt_tokens": 10, "completion_tokens": 1});
        let first = json!({"choices": [{"text": "a"}], "usage": usage});
        let chunks = match number {
            0 => vec![first, ending("abort")],
            1 => vec![first, ending("error")],
            2 => vec![first, json!({"object": "error", "message": "broke"})],
            3 => vec![
                first,
                json!("event: error\ndata: {\"message\": \"broke\"}\n\n"),
            ],
            4 => vec![end(0)],
            5 => vec![first, ending("tool_calls")],
            6 => vec![first, ending("content_filter")],
            _ => vec![first, ending("stop")],
        };
        Ok((chunks.into_iter().chain([json!("[DONE]")]))
            .map(|chunk| (0, chunk))
            .collect())
    })
    .await;
    let result = result(&mock.measure(one_by_one(10)).await);
    let errors = &result["errors"];
    assert_eq!(result["attainment"], 0.5);
    assert_eq!(result["completion_tokens"], 5);
    assert_eq!(
        errors["server_error"],
        json!({"count": 4, "first": "the answer's finish_reason is \"abort\""})
    );
    assert_eq!(
        errors["broken_stream"],
        json!({"count": 1, "first": "the answer has no token"})
    );
}

#[tokio::test]
async fn an_empty_finish_reason_ends_nothing() {
    let mock = Mock::start(1, |_| Ok(vec![(0, text("a")), (0, ending(""))])).await;
    let result = result(&mock.measure(one_by_one(1)).await);
    assert_eq!(result["errors"]["broken_stream"]["count"], 1);
}

#[tokio::test]
async fn keep_alives_are_no_tokens_and_put_off_no_time_out() {
    let mock = Mock::start(2, |number| {
        let keep_alive = |ms| (ms, json!(": keep-alive\n\n"));
        Ok(match number {
            0 => vec![keep_alive(0), (0, text("a")), keep_alive(0), (0, end(1))],
            _ => (0..400).map(|beat| keep_alive(50 * beat)).collect(),
        })
    })
    .await;
    let impatient = Connection {
        silence: Duration::from_secs(1),
        ..Connection::to(&mock.url)
    };
    let target = Target::connect("mock", &impatient, Valuation::default());
    let report = measure(&session(one_by_one(2)), &[target.await.unwrap()]).await;
    let result = result(&report);
    assert_eq!(
        [&result["failed"], &result["errors"]["timeout"]["count"]],
        [1, 1]
    );
    let mut rows = Vec::new();
    report.write_csv(&mut rows).unwrap();
    let timed_out = String::from_utf8(rows)
        .unwrap()
        .lines()
        .last()
        .unwrap()
        .to_owned();
    assert!(
        timed_out.contains("timeout,10,,,,,"),
        "it has a TTFT: {timed_out}"
    );
}

#[tokio::test]
async fn flex_requests_count_in_attainment_only_with_targets_of_their_own() {
    for (sends_targets, groups) in [(false, 1), (true, 2)] {
        let mock = Mock::start(1, |_| one_token_after(1)).await;
        let mut flex = Group {
            name: "offline".into(),
            service_tier: Some("flex".into()),
            sends_targets,
            ..group()
        };
        flex.targets.ttft = Duration::ZERO;
        let workload = Workload {
            source: Source::Synthetic(vec![group(), flex]),
            ..one_by_one(20)
        };
        let result = result(&mock.measure(workload).await);
        assert_eq!(result["attainment"] == 1.0, !sends_targets, "{result}");
        assert_eq!(
            result["attainment_by_group"].as_array().unwrap().len(),
            groups
        );
        assert_eq!(result["completion_tokens"], 20);
    }
}
