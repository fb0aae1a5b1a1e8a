use std::path::Path;

use brim_ledger::*;
use brim_meter::State;
use tempfile::tempdir;

use crate::rig::*;

const SPANS: [Span; 3] = [Span::Hour, Span::Day, Span::Month];

/// Its reader, with nothing rolled up and no run of its own.
fn history(path: &Path, span: Span, filter: Filter, now_ms: i64) -> History {
    let options = Options {
        keep: std::time::Duration::MAX,
        ..options(path)
    };
    Recorder::start(options)
        .unwrap()
        .history(span, filter, now_ms)
        .unwrap()
}

/// Three days up to now, of two models and two tenants. One model was stopped for 20 minutes of the last hour.
fn three_days(path: &Path, end: i64) -> Vec<Entry> {
    let (mut random, start) = (fastrand::Rng::with_seed(4), end - 3 * 1440 * MINUTE_MS);
    let runs = [
        (("one", "small"), start, 3 * 1440 - 40),
        (("one", "small"), end - 20 * MINUTE_MS, 20),
        (("two", "large"), start, 3 * 1440),
    ];
    let mut all = Vec::new();
    for (names, start, minutes) in runs {
        let entries = Vec::from_iter((0..300).map(|_| {
            let labels = [
                ["a", "b"][random.usize(..2)],
                "default",
                ["ann", ""][random.usize(..2)],
                r#"{"k":"v"}"#,
            ];
            let mut entry = entry(
                start + random.i64(0..minutes * MINUTE_MS),
                labels,
                random.f64(),
            );
            entry.bill.receipt.ttft_ms = 1000.0 * random.f64();
            entry.bill.receipt.targets_met = entry.bill.receipt.ttft_ms < 800.0;
            entry
        }));
        write_run(path, names, start, minutes, &entries);
        all.extend(entries);
    }
    all
}

fn assert_agrees_with_the_report_and_the_rows(path: &Path, entries: &[Entry], end: i64) {
    for span in SPANS {
        let all = history(path, span, Filter::default(), end);
        let from = jiff::Timestamp::from_millisecond(all.start_ms)
            .unwrap()
            .to_string();
        let question = Question {
            period: Period::new(Some(&from), None, "UTC").unwrap(),
            ..question("tenant,model")
        };
        let report = json(&[path], question);
        assert_near(all.whole.time.usd(), sum(&report, &[], "total_cost"));
        assert_near(all.unobserved_usd, 12.0);
        assert_near(all.tenants["a"].sums.cost, sum(&report, &["a"], "cost"));
        assert_near(
            all.models["large"].time.usd(),
            sum(&report, &["large"], "cost"),
        );
        assert_near(
            all.points.iter().map(|point| point.sums.requests).sum(),
            sum(&report, &[], "requests"),
        );

        let within = entries
            .iter()
            .filter(|entry| entry.ended_ms >= all.start_ms);
        let mut times = Vec::from_iter(within.map(|entry| entry.bill.receipt.ttft_ms));
        times.sort_by(f64::total_cmp);
        let (outcomes, exact) = (
            &all.whole.outcomes,
            brim_meter::percentile(&times, 90).unwrap(),
        );
        assert!((outcomes.ttft.percentile(90).unwrap() / exact - 1.0).abs() < 0.045);
        assert_eq!(
            outcomes.count(&[Ending::Met]),
            sum(&report, &[], "targets_met")
        );
        assert_eq!(outcomes.total(), times.len() as f64);

        let filter = Filter {
            model: Some("small".into()),
            tenant: Some("b".into()),
        };
        let part = history(path, span, filter, end);
        assert_near(part.whole.sums.cost, sum(&report, &["small", "b"], "cost"));
        assert_near(
            part.tenants["a"].sums.cost,
            sum(&report, &["small", "a"], "cost"),
        );
    }
}

#[test]
fn a_history_has_the_reports_totals_and_the_rows_latencies_before_and_after_an_upgrade() {
    let (folder, end) = (tempdir().unwrap(), now() / MINUTE_MS * MINUTE_MS);
    let path = folder.path().join("a.db");
    let entries = three_days(&path, end);
    assert_agrees_with_the_report_and_the_rows(&path, &entries, end);

    let reports = || {
        ["user,day", "tag,hour"].map(|by| {
            let period = Period::new(None, None, "Pacific/Chatham").unwrap();
            let report = json(
                &[&path],
                Question {
                    period,
                    ..question(by)
                },
            );
            let lines = report["lines"].as_array().unwrap().iter();
            Vec::from_iter(lines.map(|line| (1e6 * line["cost"].as_f64().unwrap()).round()))
        })
    };
    let before = reports();
    take_back_to_the_third_format(&path);
    assert_eq!(reports(), before);
    assert_agrees_with_the_report_and_the_rows(&path, &entries, end);
    assert_eq!(reports(), before);
}

#[test]
fn a_ledger_of_the_first_format_shows_as_history_even_with_its_rows_gone() {
    for has_rows in [true, false] {
        let folder = tempdir().unwrap();
        let path = folder.path().join("a.db");
        write_first_format(&path);
        let connection = rusqlite::Connection::open(&path).unwrap();
        connection
            .execute("DELETE FROM requests WHERE NOT ?", [has_rows])
            .unwrap();
        drop(connection);
        let report = json(&[&path], question("tenant"));
        let month = history(
            &path,
            Span::Month,
            Filter::default(),
            ms("2026-12-30T00:00Z"),
        );
        assert_eq!(month.whole.sums.requests, 3.0);
        assert_eq!(month.whole.time.usd(), report["total_cost"]);
        let counts =
            [Ending::Met, Ending::Flex].map(|ending| month.whole.outcomes.count(&[ending]));
        assert_eq!(counts, if has_rows { [2.0, 1.0] } else { [0.0; 2] });
    }
}

#[test]
fn only_what_no_history_reads_is_rolled_up() {
    let (folder, end) = (tempdir().unwrap(), now() / MINUTE_MS * MINUTE_MS);
    let path = folder.path().join("a.db");
    let entries = three_days(&path, end);
    let keeping_rows = Options {
        keep: std::time::Duration::MAX,
        ..options(&path)
    };
    let mut writer = Writer::open(&keeping_rows).unwrap();
    while writer.roll_up(end).unwrap() {}
    drop(writer);
    assert_agrees_with_the_report_and_the_rows(&path, &entries, end);
    let oldest = "SELECT min(minute) FROM (SELECT level, minute FROM totals UNION SELECT level, minute FROM outcomes) WHERE level = 5";
    let connection = rusqlite::Connection::open(&path).unwrap();
    let oldest: i64 = connection.query_row(oldest, [], |row| row.get(0)).unwrap();
    assert!(oldest >= end / MINUTE_MS - 120);
}

#[test]
fn a_points_time_is_wall_time_however_many_devices_ran() {
    let mut history = History::new(Filter::default(), MINUTE_MS, 1, MINUTE_MS);
    for (names, seconds) in [
        (["a", "gpu"], 20.0),
        (["b", "gpu"], 20.0),
        (["c", "cpu"], 30.0),
    ] {
        history.add_time(0, names, time(State::Idle, seconds));
    }
    assert_eq!(
        [0, 1].map(|point| history.recorded_seconds(point)),
        [40.0, 0.0]
    );
}

#[test]
fn flex_that_finds_no_room_is_no_overload() {
    for (class, ending) in [
        ("default", Ending::Overloaded),
        ("flex", Ending::FlexTurnedAway),
    ] {
        for (outcome, cause) in [("expired", None), ("refused", Some(Cause::Overload))] {
            let entry = Entry {
                outcome: outcome.into(),
                cause,
                ..entry(0, ["a", class, "", ""], 0.0)
            };
            assert_eq!(entry.ending(), ending);
        }
    }
}
