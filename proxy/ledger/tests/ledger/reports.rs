use std::path::Path;

use brim_ledger::*;
use brim_meter::{Ownership, Prices, Rates};
use tempfile::tempdir;

use crate::rig::*;

/// Two hours across midnight in UTC, a gap of half an hour, and another half hour: $108 in all.
pub fn three_hours(path: &Path) -> Writer {
    let start = ms("2026-11-30T23:00Z");
    let at = |minute| start + minute * MINUTE_MS + 5;
    let first = [
        entry(
            at(10),
            ["search", "default", "ann", r#"{"app":"web","env":"prod"}"#],
            10.0,
        ),
        entry(at(70), ["search", "flex", "bob", r#"{"app":"a;b"}"#], 20.0),
    ];
    write_run(path, ("one", "small"), start, 120, &first);
    write_run(
        path,
        ("one", "small"),
        at(150) - 5,
        30,
        &[entry(at(160), ["=1+1", "priority", "<b>", ""], 30.0)],
    )
}

#[test]
fn the_lines_sum_to_wall_time_at_the_price_however_they_are_grouped() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("a.db");
    three_hours(&path);
    for by in [
        "tenant",
        "model,class",
        "user,day",
        "tag,hour",
        "tag:app,replica,tenant",
    ] {
        let report = json(&[&path], question(by));
        assert_near(sum(&report, &[], "cost"), 108.0);
        for (line, seconds) in [
            ("requests", 60.0),
            ("stalled", 150.0),
            ("idle", 8790.0),
            ("unobserved", 1800.0),
            ("in_flight", 0.0),
        ] {
            assert_near(sum(&report, &[line], "device_seconds"), seconds);
        }
        let parts = report["diagnosis"]["waterfall"].as_array().unwrap().iter();
        assert_near(parts.map(|part| part["usd"].as_f64().unwrap()).sum(), 108.0);
    }
    let report = json(&[&path], question("tag:app,day"));
    assert_near(sum(&report, &["web", "2026-11-30"], "cost"), 0.1);
    assert_near(sum(&report, &["a;b", "2026-12-01"], "cost"), 0.2);

    let rates = &report["break_even_rates"];
    assert_near(rates["prompt"].as_f64().unwrap(), 1e6 * 27.0 / (3.0 * 68.0));
    assert_near(rates["output"].as_f64().unwrap(), 1e6 * 81.0 / 30.0);
}

#[test]
fn days_and_hours_are_those_of_the_time_zone() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("a.db");
    // Paris turns its clocks back at 01:00 UTC.
    let start = ms("2026-10-24T18:00Z");
    let entries = [14, 15, 6 * 60, 7 * 60]
        .map(|minute| entry(start + minute * MINUTE_MS, ["a", "default", "ann", ""], 1.0));
    write_run(&path, ("one", "small"), start, 30 * 60, &entries);
    let in_zone = |by, zone| {
        json(
            &[&path],
            Question {
                period: Period::new(None, None, zone).unwrap(),
                ..question(by)
            },
        )
    };

    assert_near(
        sum(
            &in_zone("day", "Europe/Paris"),
            &["2026-10-25"],
            "device_seconds",
        ),
        25.0 * 3600.0,
    );
    for hour in ["2026-10-25T02:00+02:00", "2026-10-25T02:00+01:00"] {
        assert_eq!(
            sum(&in_zone("hour", "Europe/Paris"), &[hour], "requests"),
            1.0
        );
    }
    assert_eq!(
        sum(
            &in_zone("user,day", "Asia/Kathmandu"),
            &["2026-10-24"],
            "requests"
        ),
        1.0
    );
}

#[test]
fn any_period_gives_what_its_rows_sum_to() {
    let (folder, mut random) = (tempdir().unwrap(), fastrand::Rng::with_seed(6));
    let (path, start, minutes) = (
        folder.path().join("a.db"),
        ms("2026-03-01T00:00Z"),
        4 * 1440,
    );
    let entries: Vec<_> = (0..600)
        .map(|_| {
            entry(
                start + random.i64(0..minutes * MINUTE_MS),
                ["a", "default", ["ann", "bob"][random.usize(..2)], ""],
                random.f64(),
            )
        })
        .collect();
    write_run(&path, ("one", "small"), start, minutes, &entries);
    for zone in [
        "Asia/Kolkata",
        "America/Los_Angeles",
        "Pacific/Kiritimati",
        "Etc/GMT+12",
        "Pacific/Chatham",
        "Asia/Tokyo",
    ] {
        let period = Period::new(None, None, zone).unwrap();
        let mut expected = std::collections::HashMap::<_, f64>::new();
        for entry in &entries {
            let day = jiff::Timestamp::from_millisecond(entry.ended_ms)
                .unwrap()
                .to_zoned(period.zone.clone())
                .date();
            *expected
                .entry((day.to_string(), &*entry.labels.user))
                .or_default() += entry.bill.cost;
        }
        let report = json(
            &[&path],
            Question {
                period,
                ..question("user,day")
            },
        );
        expected
            .iter()
            .for_each(|((day, user), cost)| assert_near(sum(&report, &[day, user], "cost"), *cost));
        assert_eq!(
            report["lines"]
                .as_array()
                .unwrap()
                .iter()
                .filter(|line| line["line"] == "requests")
                .count(),
            expected.len()
        );
    }
    for round in 0..40 {
        let from = random.i64(0..minutes);
        let to = minutes.min(from + 1 + random.i64(0..[20, 200, minutes][round % 3]));
        let [from_ms, to_ms] = [from, to].map(|minute| start + minute * MINUTE_MS);
        let [from_text, to_text] =
            [from_ms, to_ms].map(|ms| jiff::Timestamp::from_millisecond(ms).unwrap().to_string());
        let period = Period::new(Some(&from_text), Some(&to_text), "UTC").unwrap();
        let report = json(
            &[&path],
            Question {
                period,
                // The same prices must change nothing.
                prices: (round % 4 < 2).then_some(PRICES),
                ..question(["user", "tenant"][round % 2])
            },
        );
        let within = entries
            .iter()
            .filter(|entry| (from_ms..to_ms).contains(&entry.ended_ms));
        assert_near(
            sum(&report, &["requests"], "cost"),
            within.clone().map(|entry| entry.bill.cost).sum(),
        );
        assert_near(
            1e3 * sum(&report, &["requests"], "serial_cost"),
            within
                .map(|entry| 1e3 * entry.bill.receipt.serial_cost)
                .sum(),
        );
        assert_near(sum(&report, &[], "cost"), 0.6 * (to - from) as f64);
    }
}

#[test]
fn a_run_in_two_files_counts_once_from_its_later_copy() {
    let folder = tempdir().unwrap();
    let [live, backup, other] =
        ["live.db", "backup.db", "other.db"].map(|name| folder.path().join(name));
    let (mut writer, end) = (three_hours(&live), ms("2026-12-01T02:00Z"));
    rusqlite::Connection::open(&live)
        .unwrap()
        .execute("VACUUM INTO ?", [backup.to_str()])
        .unwrap();
    let mut later = Backlog::default();
    later.add_request(0, entry(end - 1, ["search", "default", "", ""], 1.0));
    writer
        .commit(&one_run(about("small"), end - 30 * MINUTE_MS), &later, end)
        .unwrap();
    write_run(
        &other,
        ("two", "small"),
        end - 60 * MINUTE_MS,
        60,
        &[entry(end - 1, ["ads", "default", "", ""], 1.0)],
    );

    for paths in [
        [&*live, &backup, &other, &live],
        [&other, &other, &live, &backup],
    ] {
        let report = json(&paths, question("tenant"));
        assert_eq!(report["requests"]["requests"], 5);
        assert_near(sum(&report, &[], "cost"), 144.0);
    }
}

#[test]
fn spreading_keeps_a_models_idle_time_with_its_own_tenants_and_meets_the_invoice() {
    let folder = tempdir().unwrap();
    let (path, start) = (folder.path().join("a.db"), ms("2026-12-01T00:00Z"));
    three_hours(&path);
    write_run(
        &path,
        ("two", "large"),
        start,
        60,
        &[entry(start, ["search", "default", "", ""], 40.0)],
    );
    for by in ["tenant", "tenant,hour"] {
        let report = json(
            &[&path],
            Question {
                spread: true,
                invoice_usd: Some(154.0),
                ..question(by)
            },
        );
        assert_near(sum(&report, &["=1+1"], "total_cost"), 54.0 + 3.0);
        assert_near(sum(&report, &["search"], "total_cost"), 54.0 + 36.0 + 7.0);
        assert_near(sum(&report, &[], "total_cost"), 154.0);
    }
    let report = json(
        &[&path],
        Question {
            invoice_usd: Some(100.0),
            ..question("tenant")
        },
    );
    assert_near(sum(&report, &["invoice_difference"], "cost"), -44.0);
}

#[test]
fn an_invoice_is_not_spread_unasked_over_a_period_that_is_hardly_covered() {
    let folder = tempdir().unwrap();
    let (path, start) = (folder.path().join("a.db"), ms("2026-12-29T10:00Z"));
    let entries = [entry(start, ["a", "default", "", ""], 1.0)];
    // The same 13 minutes on two replicas are still 13 minutes.
    write_run(&path, ("one", "small"), start, 13, &entries);
    write_run(&path, ("two", "small"), start + MINUTE_MS, 10, &[]);
    let ask = |[from, to]: [&str; 2], spread, allows_partial| Question {
        period: Period::new(Some(from), Some(to), "UTC").unwrap(),
        spread,
        invoice_usd: Some(1440.0),
        allows_partial,
        now_ms: start + 13 * MINUTE_MS,
        ..question("tenant")
    };
    let (month, ledgers) = (
        ["2026-12", "2027-01"],
        Ledgers::open(std::slice::from_ref(&path)).unwrap(),
    );
    let error = Report::new(&ledgers, ask(month, true, false))
        .err()
        .unwrap()
        .to_string();
    assert!(
        error.contains("cover under 0.1%") && error.contains("--allow-partial"),
        "{error}"
    );
    for (spread, allows_partial) in [(true, true), (false, false)] {
        let report = json(&[&path], ask(month, spread, allows_partial));
        assert_near(report["coverage"].as_f64().unwrap(), 13.0 / (31.0 * 1440.0));
        assert_near(sum(&report, &[], "total_cost"), 1440.0);
        assert!(report["warnings"][0].as_str().unwrap().contains("cover"));
    }
    let text = |to| {
        report(&[&path], ask(["2026-12-29T10:00", to], true, false))
            .text()
            .unwrap()
    };
    assert!(text("2026-12-29T10:20").contains("Warning: the ledgers cover 65.0%"));
    let whole = text("2026-12-29T10:13");
    assert!(
        !whole.contains("ledgers cover") && whole.contains("account for only $15.00"),
        "{whole}"
    );
}

#[test]
fn a_tag_that_no_request_has_is_named() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("a.db");
    three_hours(&path);
    let warnings = |by| report(&[&path], question(by)).warnings();
    assert!(warnings("Tenants, TAG: app").is_empty());
    assert!(warnings("tenant,tag:App")[0].contains("no request has the tag App"));
}

#[test]
fn a_period_is_repriced_from_its_seconds_joules_and_tokens() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("a.db");
    three_hours(&path);
    let owned = Ownership {
        capital_usd: 8760.0,
        lifetime_years: 1.0,
        cost_of_capital: 0.0,
        ops_usd_per_year: 0.0,
        usd_per_kwh: 2.0,
        pue: 1.5,
        host_watts: 100.0,
    };
    let rates = Rates {
        prompt: 1e3,
        cached: 1e2,
        output: 1e4,
        priority: 2.0,
        flex: 0.5,
    };
    let report = json(
        &[&path],
        Question {
            prices: Some(Prices::owned(owned, [0.0; 2])),
            rates: Some(rates),
            ..question("class")
        },
    );
    let kwh = (60.0 * 20.0 + 8940.0 * 5.0 + 9000.0 * 100.0) / 3.6e6;
    assert_near(sum(&report, &[], "cost"), 3.0 + 3.0 * kwh);
    assert_near(
        sum(&report, &["priority"], "cost"),
        30.0 / 3600.0 + 3.0 * 30.0 * 120.0 / 3.6e6,
    );
    assert_near(
        sum(&report, &["flex"], "charge"),
        0.5 * (0.068 + 0.0032 + 0.1),
    );
}

#[test]
fn rolling_up_changes_no_total() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("a.db");
    let mut writer = three_hours(&path);
    let reports = || ["tenant", "user,tag,hour", "user"].map(|by| json(&[&path], question(by)));
    let before = reports();
    assert!(!writer.roll_up(ms("2026-12-01T02:00Z")).unwrap());
    assert_eq!(reports(), before);

    let ledgers = Ledgers::open(std::slice::from_ref(&path)).unwrap();
    assert_eq!(ledgers.arrivals(&question("day").period).unwrap().len(), 1);
    let period = Period::new(Some("2026-11-30T23:05"), None, "UTC").unwrap();
    let error = Report::new(
        &ledgers,
        Question {
            period,
            ..question("tenant")
        },
    )
    .err()
    .unwrap();
    assert!(error.to_string().contains("rolled up"), "{error}");
}

#[test]
fn a_replica_is_unobserved_to_the_end_of_the_period_but_not_past_now() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("a.db");
    three_hours(&path);
    let period = Period::new(Some("2026-12"), Some("2027-01"), "UTC").unwrap();
    let report = json(
        &[&path],
        Question {
            period,
            now_ms: ms("2026-12-03T00:00Z"),
            ..question("day")
        },
    );
    assert_near(sum(&report, &[], "cost"), 48.0 * 36.0);
    assert_near(
        sum(&report, &["2026-12-02", "unobserved"], "cost"),
        24.0 * 36.0,
    );
}
