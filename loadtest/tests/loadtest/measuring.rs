use std::collections::HashSet;
use std::time::Duration;

use brim_loadtest::*;
use serde_json::json;

use crate::mock::*;

#[tokio::test]
async fn a_role_or_an_empty_chunk_is_not_the_first_token() {
    let mock = Mock::start(1, |_| {
        let delta = |delta| json!({"choices": [{"delta": delta}]});
        let role = delta(json!({"role": "assistant", "content": ""}));
        Ok(vec![
            (0, role),
            (0, text("")),
            (400, delta(json!({"content": "a"}))),
            (400, end(1)),
        ])
    })
    .await;
    assert_ms(
        &result(&mock.measure(one_by_one(1)).await)["ttft_ms"]["p50"],
        400.0,
    );
}

#[tokio::test]
async fn tokens_are_counted_from_usage_and_not_from_chunks() {
    let mock = Mock::start(1, |_| {
        Ok(vec![
            (0, text("a")),
            (300, text("")),
            (900, text("b c d")),
            (1800, end(4)),
        ])
    })
    .await;
    let result = result(&mock.measure(one_by_one(1)).await);
    assert_eq!(result["completion_tokens"], 4);
    assert!(
        (250.0..400.0).contains(&result["tpot_ms"]["p50"].as_f64().unwrap()),
        "{result}"
    );
    assert!(
        (750.0..1200.0).contains(&result["longest_gap_ms"]["max"].as_f64().unwrap()),
        "{result}"
    );
    assert_ms(&result["latency_ms"]["max"], 1800.0);
}

#[tokio::test]
async fn latency_counts_from_when_a_request_was_due() {
    // The queue forms in the server, and then behind the tester's own cap.
    for (seats, clients) in [(1, None), (10, Some(1))] {
        let mock = Mock::start(seats, |_| one_token_after(200)).await;
        let workload = Workload {
            arrivals: Arrivals::Random {
                rate: 10.0,
                burstiness: 0.0,
            },
            clients,
            ..one_by_one(10)
        };
        let result = result(&mock.measure(workload).await);
        assert_ms(&result["latency_ms"]["mean"], 650.0);
        assert_ms(&result["ttft_ms"]["max"], 1100.0);
    }
}

#[tokio::test]
async fn failures_are_misses_and_are_shown_by_kind() {
    let mock = Mock::start(9, |number| match number {
        0 | 1 => Err(429),
        2 => Err(400),
        3 => Err(500),
        4 => Ok(vec![
            (0, text("a")),
            (0, json!({"error": {"message": "broke"}})),
        ]),
        5 => Ok(vec![(0, text("cut off"))]),
        6 => one_token_after(60_000),
        _ => one_token_after(0),
    })
    .await;
    let impatient = Connection {
        silence: Duration::from_secs(1),
        ..Connection::to(&mock.url)
    };
    let target = Target::connect("mock", &impatient, Valuation::default())
        .await
        .unwrap();
    let report = measure(&session(one_by_one(10)), &[target]).await;
    let result = result(&report);
    assert_eq!(
        (&result["attainment"], &result["failed"]),
        (&json!(0.3), &json!(7))
    );
    let counts = [
        "refused",
        "rejected",
        "server_error",
        "broken_stream",
        "timeout",
    ]
    .map(|kind| result["errors"][kind]["count"].clone());
    assert_eq!(counts, [2, 1, 2, 1, 1]);
    assert!(
        report.text().contains("2 refused, the first with HTTP 429")
            && report.text().contains("3 of 10")
    );
}

#[tokio::test]
async fn prompts_never_repeat_between_runs_unless_asked() {
    let mock = Mock::start(1, |_| one_token_after(0)).await;
    let session = Session {
        repeats: 2,
        ..session(one_by_one(5))
    };
    for _ in 0..2 {
        measure(&session, &[mock.target("a").await, mock.target("b").await]).await;
    }
    assert_eq!(
        mock.prompts()
            .iter()
            .map(|prompt| &prompt[..4])
            .collect::<HashSet<_>>()
            .len(),
        40
    );

    let again = Session {
        prompt_seed: Some(7),
        repeats: 1,
        ..session
    };
    measure(&again, &[mock.target("a").await, mock.target("b").await]).await;
    assert_eq!(mock.prompts()[40..45], mock.prompts()[45..]);
}

#[tokio::test]
async fn groups_share_their_prefixes_and_send_their_own_key_class_and_targets() {
    let mock = Mock::start(1, |_| one_token_after(0)).await;
    let shared = Group {
        name: "shared".into(),
        prefix_tokens: 20,
        prefixes: 2,
        api_key: Some("own".into()),
        service_tier: Some("flex".into()),
        sends_targets: true,
        ..group()
    };
    let workload = Workload {
        source: Source::Synthetic(vec![group(), shared]),
        ..one_by_one(40)
    };
    let connection = Connection {
        api_key: Some("common".into()),
        ..Connection::to(&format!("http://{}/v1/", mock.url))
    };
    let target = Target::connect("mock", &connection, Valuation::default())
        .await
        .unwrap();
    let result = result(&measure(&session(workload), &[target]).await);
    assert_eq!(result["attainment_by_group"][1]["name"], "shared");

    let long: Vec<_> = mock
        .prompts()
        .into_iter()
        .filter(|prompt| prompt.len() == 30)
        .collect();
    assert_eq!(
        long.iter()
            .map(|prompt| &prompt[..20])
            .collect::<HashSet<_>>()
            .len(),
        2
    );
    assert_eq!(long.iter().collect::<HashSet<_>>().len(), long.len());
    for (headers, body) in mock.seen.lock().unwrap().iter() {
        let is_shared = body["prompt"].as_array().unwrap().len() == 30;
        assert_eq!(
            headers["authorization"],
            if is_shared {
                "Bearer own"
            } else {
                "Bearer common"
            }
        );
        assert_eq!(
            [
                headers.contains_key("x-slo-ttft-ms"),
                body["service_tier"] == "flex"
            ],
            [is_shared; 2]
        );
    }
}

#[tokio::test]
async fn a_sweep_finds_the_rate_that_the_server_can_carry() {
    // Two seats of 100 ms carry 20 a second. With evenly spaced arrivals, the 18th of 20 requests
    // waits under 200 ms up to 26.7 a second.
    let mock = Mock::start(2, |_| one_token_after(100)).await;
    let mut group = group();
    group.targets.ttft = Duration::from_millis(300);
    let workload = Workload {
        source: Source::Synthetic(vec![group]),
        arrivals: Arrivals::Random {
            rate: 16.0,
            burstiness: 0.0,
        },
        clients: None,
        ..one_by_one(20)
    };
    let mut report = Report::new("Test", &workload, true);
    session(workload)
        .sweep(&[mock.target("mock").await], &mut report)
        .await
        .unwrap();
    let target = report.json()["targets"][0].take();
    assert!(
        (18.0..26.7).contains(&target["goodput"].as_f64().unwrap()),
        "{}",
        report.text()
    );
    assert_eq!(target["result"]["rate"], target["goodput"]);
    assert!(
        report
            .html()
            .unwrap()
            .contains("per million output tokens, against load")
    );
    assert_eq!(report.breaches(&"goodput>=30".parse().unwrap()).len(), 1);
}

#[tokio::test]
async fn an_interrupted_run_reports_what_finished() {
    let mock = Mock::start(9, |number| {
        one_token_after(if number < 3 { 0 } else { 600_000 })
    })
    .await;
    let (interrupt, stop) = tokio::sync::watch::channel(false);
    let on_progress = move |_: &str, progress: Progress| _ = interrupt.send(progress.ended == 3);
    let session = Session {
        stop,
        repeats: 2,
        on_progress: Box::new(on_progress),
        ..session(one_by_one(100))
    };
    let result = result(&measure(&session, &[mock.target("mock").await]).await);
    assert_eq!(
        [
            &result["requests"],
            &result["unfinished"],
            &result["failed"]
        ],
        [3, 1, 0]
    );
}

#[tokio::test]
async fn a_generator_that_falls_behind_says_so() {
    let mock = Mock::start(1, |_| one_token_after(900)).await;
    let block_the_runtime = |_: &str, progress: Progress| {
        std::thread::sleep(Duration::from_millis(600 * progress.in_flight as u64))
    };
    let session = Session {
        on_progress: Box::new(block_the_runtime),
        ..session(one_by_one(1))
    };
    assert!(
        measure(&session, &[mock.target("mock").await])
            .await
            .text()
            .contains("generator itself fell behind")
    );
}

#[tokio::test]
async fn done_ends_a_request_even_if_the_stream_stays_open() {
    let mock = Mock::start(9, |_| {
        Ok(vec![
            (0, text("a")),
            (0, end(1)),
            (0, json!("[DONE]")),
            (600_000, text("")),
        ])
    })
    .await;
    assert_eq!(
        result(&mock.measure(one_by_one(2)).await)["completion_tokens"],
        2
    );
}

#[tokio::test]
async fn a_rate_that_was_interrupted_between_requests_is_not_goodput() {
    let mock = Mock::start(9, |_| one_token_after(0)).await;
    let (interrupt, stop) = tokio::sync::watch::channel(false);
    let on_progress = move |_: &str, progress: Progress| _ = interrupt.send(progress.ended > 0);
    let workload = Workload {
        arrivals: Arrivals::Random {
            rate: 0.01,
            burstiness: 0.0,
        },
        ..one_by_one(5)
    };
    let mut report = Report::new("Test", &workload, true);
    let session = Session {
        stop,
        on_progress: Box::new(on_progress),
        ..session(workload)
    };
    session
        .sweep(&[mock.target("mock").await], &mut report)
        .await
        .unwrap();
    assert!(
        result(&report)["attainment"] == 1.0 && report.json()["targets"][0]["goodput"].is_null()
    );
}
