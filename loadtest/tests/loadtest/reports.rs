use brim_loadtest::*;

use crate::mock::*;

#[tokio::test]
async fn a_price_and_a_shape_give_cost_and_mfu_for_a_server_with_no_receipts() {
    let mock = Mock::start(1, |_| Ok(vec![(50, text("a")), (50, end(3))])).await;
    let shape = brim_step::ModelShape {
        layers: 1,
        hidden: 1,
        intermediate: 1,
        heads: 1,
        kv_heads: 1,
        head_size: 1,
        vocabulary: 5,
        context: 100,
        weight_bytes: 2,
        ..brim_step::ModelShape::UNKNOWN
    };
    let valuation = Valuation {
        usd_per_hour: Some(3.6),
        peak_flops_per_second: Some(1e6),
        shape: Some(shape),
    };
    let target = Target::connect("mock", &Connection::to(&mock.url), valuation)
        .await
        .unwrap();
    let result = result(&measure(&session(one_by_one(2)), &[target]).await);
    let [seconds, usd, mfu] = ["seconds", "usd_per_million_output_tokens", "mfu"]
        .map(|key| result[key].as_f64().unwrap());
    assert!((usd / (0.001 * seconds / 6.0 * 1e6) - 1.0).abs() < 1e-9);
    // Twelve positions of seven weights, 78 attention pairs, and three tokens from the head.
    assert!(
        (mfu * seconds * 1e6 - 2.0 * (2.0 * 12.0 * 7.0 + 4.0 * 78.0 + 2.0 * 3.0 * 5.0)).abs()
            < 1e-6
    );
}

#[tokio::test]
async fn a_servers_words_stay_text_in_every_output() {
    let mock = Mock::start(1, |number| match number % 2 {
        0 => Ok(vec![(
            0,
            serde_json::json!({"error": {"message": "=1+1 <b>\u{1b}[2J"}}),
        )]),
        _ => one_token_after(5),
    })
    .await;
    let session = Session {
        repeats: 2,
        ..session(one_by_one(2))
    };
    let report = measure(
        &session,
        &[mock.target("@a<i>").await, mock.target("b").await],
    )
    .await;

    let html = report.html().unwrap();
    assert!(
        html.contains("&lt;script&gt;alert(1)")
            && html.contains("=1+1 &lt;b&gt;")
            && html.contains("<svg")
    );
    assert!(!html.contains("<script") && !html.contains("@a<i>") && !html.contains("1 <b>"));
    let text = report.text();
    assert!(
        !text.contains('\u{1b}')
            && text.contains("range over repeats")
            && text.contains("Gain over")
    );

    let mut csv = Vec::new();
    report.write_csv(&mut csv).unwrap();
    let rows: Vec<_> = csv::Reader::from_reader(&csv[..])
        .into_records()
        .map(Result::unwrap)
        .collect();
    assert_eq!(
        (rows.len(), &rows[0][0], &rows[0][5], &rows[1][5]),
        (8, "'@a<i>", "server_error", "answered")
    );
    assert!(rows[0][15].starts_with("'=1+1"));
    assert_eq!(report.json()["format_version"], 1);
    assert_eq!(report.json()["targets"][1]["model"], MODEL);
}

#[tokio::test]
async fn thresholds_hold_or_break_and_an_unknown_figure_breaks() {
    let report = Mock::start(1, |_| one_token_after(20))
        .await
        .measure(one_by_one(2))
        .await;
    for (condition, holds) in [
        ("attainment >= 90%", true),
        ("failed=0", true),
        ("TTFT_ms.p99<60000", true),
        ("ttft_ms.p50<=10", false),
        ("mfu>0", false),
    ] {
        assert_eq!(
            report.breaches(&condition.parse().unwrap()).is_empty(),
            holds,
            "{condition}"
        );
    }
    for (condition, words) in [
        ("ttft<5", "ttft_ms.p99"),
        ("failed", "a sign"),
        ("attainment>90", "90%"),
    ] {
        assert!(
            condition.parse::<Threshold>().unwrap_err().contains(words),
            "{condition}"
        );
    }
}

#[tokio::test]
async fn attainment_is_given_by_prompt_length() {
    let mock = Mock::start(1, |number| {
        if number == 0 {
            one_token_after(0)
        } else {
            Err(400)
        }
    })
    .await;
    let trace = Trace::parse("t", "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-01-01 00:00:00,10,1\n2024-01-01 00:00:01,3000,1").unwrap();
    let result = result(
        &mock
            .measure(Workload {
                source: Source::Trace(trace.into(), group()),
                ..one_by_one(2)
            })
            .await,
    );
    let expected = serde_json::json!([
        {"name": "1 to 128", "requests": 1, "attainment": 1.0},
        {"name": "2049 to 8192", "requests": 1, "attainment": 0.0},
    ]);
    assert_eq!(result["attainment_by_prompt_tokens"], expected);
}

#[tokio::test]
async fn a_sweep_in_which_no_server_meets_the_targets_names_no_winner() {
    let mock = Mock::start(9, |_| one_token_after(5)).await;
    let mut group = group();
    group.targets.ttft = std::time::Duration::from_millis(1);
    let workload = Workload {
        source: Source::Synthetic(vec![group]),
        arrivals: Arrivals::Random {
            rate: 2000.0,
            burstiness: 0.0,
        },
        clients: None,
        ..one_by_one(2)
    };
    let targets = [mock.target("a").await, mock.target("b").await];
    let mut report = Report::new("Test", &workload, true);
    session(workload)
        .sweep(&targets, &mut report)
        .await
        .unwrap();
    for page in [report.text(), report.html().unwrap()] {
        assert!(
            page.contains("Neither a nor b met the targets") && !page.contains("carried"),
            "{page}"
        );
    }
}
