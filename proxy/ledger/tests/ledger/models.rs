//! Reports and plans over several models, and over upstreams.

use std::path::Path;

use brim_ledger::*;
use brim_meter::{Prices, State, Totals};
use serde_json::Value;
use tempfile::tempdir;

use crate::formats::rows;
use crate::rig::*;

const START: &str = "2026-12-01T00:00Z";

/// A run of `seconds` from the start of a minute. Its requests take 10 s each, and are from the tenant "MODEL-team".
fn write(path: &Path, about: About, [minute, seconds]: [i64; 2], requests: u32, mut rest: Totals) {
    let (start, mut backlog) = (ms(START) + minute * MINUTE_MS, Backlog::default());
    let tenant = format!("{}-team", about.model);
    for _ in 0..requests {
        backlog.add_request(0, entry(start, [&tenant, "default", "", ""], 10.0));
        rest += time(State::Busy, 10.0);
        rest += Totals {
            prompt_seconds: 2.5,
            output_seconds: 7.5,
            demand_seconds: 10.0,
            ..Totals::default()
        };
    }
    backlog.add_time(0, start, rest);
    let mut writer = Writer::open(&options(path)).unwrap();
    (writer.commit(&one_run(about, start), &backlog, start + 1000 * seconds)).unwrap();
}

/// A minute with 10 s of one request, 20 s idle, and 30 s of other traffic.
fn write_upstream(path: &Path) {
    let mut rest = Totals {
        estimated_seconds: 10.0,
        uncounted_seconds: 10.0,
        ..time(State::Idle, 20.0)
    };
    rest += time(State::Bypassed, 30.0);
    write(path, about_at("large", "http://a:1"), [0, 60], 1, rest);
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

#[test]
fn models_that_share_a_device_pay_for_its_time_and_its_gaps_once() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("a.db");
    let idle = time(State::Idle, 15.0);
    // A crash leaves their ends a little apart. The third was removed long before it.
    for (minute, small_seconds) in [(0, 57), (2, 60)] {
        write(&path, about("small"), [minute, small_seconds], 1, idle);
        write(&path, about("large"), [minute, 60], 2, idle);
    }
    write(&path, about("removed"), [0, 20], 0, Totals::default());

    for (to, unobserved) in [(None, 60.0), (Some("2026-12-01T00:05"), 180.0)] {
        let ask = |spread| Question {
            period: Period::new(None, to, "UTC").unwrap(),
            spread,
            ..question("tenant,model")
        };
        let report = json(&[&path], ask(false));
        assert_near(sum(&report, &[], "device_seconds"), 120.0 + unobserved);
        let spread = json(&[&path], ask(true));
        for (model, busy) in [("small", 20.0), ("large", 40.0)] {
            let share = unobserved / 2.0;
            assert_near(
                sum(&report, &["unobserved", model], "device_seconds"),
                share,
            );
            assert_near(
                sum(&spread, &[model], "total_cost"),
                0.01 * (busy + 30.0 + share),
            );
        }
    }
}

#[test]
fn bypassed_time_is_in_the_total_and_no_tenant_pays_for_it() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("a.db");
    write_upstream(&path);
    let doubled = Prices {
        usd_per_hour: 72.0,
        ..PRICES
    };
    for (prices, invoice_usd, tenant, bypassed) in [
        (None, None, 0.3, 0.3),
        (Some(doubled), None, 0.6, 0.6),
        (None, Some(1.0), 0.7, 0.3),
        (None, Some(0.2), 0.1, 0.1),
    ] {
        let ask = |spread| Question {
            prices,
            invoice_usd,
            spread,
            ..question("tenant")
        };
        let [apart, spread] = [false, true].map(|spread| json(&[&path], ask(spread)));
        assert_near(sum(&spread, &["large-team"], "total_cost"), tenant);
        assert_near(sum(&spread, &["bypassed"], "total_cost"), bypassed);
        for report in [apart, spread] {
            assert_near(sum(&report, &["bypassed"], "device_seconds"), 30.0);
            assert_near(number(&report["total_cost"]), tenant + bypassed);
            let rate = &report["break_even_rates"]["output"];
            assert_near(number(rate), 1e6 * 0.75 * tenant / 10.0);
            let part = &report["diagnosis"]["waterfall"][0];
            assert_eq!(part["part"], "bypassed");
            assert_near(number(&part["usd"]), bypassed);
        }
    }
}

#[test]
fn a_model_that_has_only_bypassed_time_puts_it_on_no_other_models_tenants() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("a.db");
    let bypassed = time(State::Bypassed, 60.0);
    write(&path, about_at("large", "http://a:1"), [0, 60], 0, bypassed);
    write(&path, about("small"), [0, 60], 1, time(State::Idle, 50.0));
    let report = json(
        &[&path],
        Question {
            spread: true,
            ..question("tenant")
        },
    );
    for line in ["small-team", "bypassed"] {
        assert_near(sum(&report, &[line], "total_cost"), 0.6);
    }
}

#[test]
fn every_format_says_whether_the_split_of_time_is_estimated() {
    let folder = tempdir().unwrap();
    let [local, upstream] = ["a.db", "b.db"].map(|name| folder.path().join(name));
    write(&local, about("small"), [0, 60], 1, time(State::Idle, 50.0));
    write_upstream(&upstream);
    for (path, source) in [(&local, "measured"), (&upstream, "estimated")] {
        let data = json(&[path], question("tenant"));
        assert_eq!(
            [&data["time_source"], &data["lines"][0]["time_source"]],
            [source; 2]
        );
        let report = report(
            &[path],
            Question {
                focus: Some(FocusBasis::Cost),
                ..question("tenant")
            },
        );
        let (mut csv, mut focus) = (Vec::new(), Vec::new());
        report.write_csv(&mut csv).unwrap();
        report.write_focus(&billing(), &mut focus).unwrap();
        for (written, column) in [(&csv, "time_source"), (&focus, "x_TimeSource")] {
            let header = std::str::from_utf8(written).unwrap().lines().next();
            assert_eq!(header.unwrap().rsplit(',').next(), Some(column));
            assert!(rows(written).iter().all(|row| row[column] == source));
        }

        let (text, is_upstream) = (report.text().unwrap(), source == "estimated");
        assert_eq!(text.contains("estimated split of time"), is_upstream);
        assert_eq!(text.contains("Warning: the FLOPs leave out"), is_upstream);
        let is_bypassed_usage = |row: &std::collections::HashMap<String, String>| {
            row["x_Line"] == "bypassed" && row["ConsumedQuantity"] == "30.0"
        };
        assert_eq!(rows(&focus).iter().any(is_bypassed_usage), is_upstream);
    }
}

#[test]
fn a_plan_is_for_the_busiest_of_the_last_models_that_have_a_profile() {
    let folder = tempdir().unwrap();
    let (path, none) = (folder.path().join("a.db"), Totals::default());
    let planned = || {
        let ledgers = Ledgers::open(std::slice::from_ref(&path)).unwrap();
        let period = question("day").period;
        let hardware = ledgers.hardware(&period).unwrap();
        (
            hardware.map(|(profile, replicas)| (profile.model, replicas)),
            ledgers.arrivals(&period).unwrap().len(),
        )
    };
    let unknown = About {
        profile: None,
        ..about_at("unknown", "http://a:1")
    };
    write(&path, unknown, [1, 120], 5, none);
    assert_eq!(planned(), (None, 5));

    write(&path, about("earlier"), [0, 60], 6, none);
    assert_eq!(planned(), (Some(("earlier".into(), 1)), 6));

    // A reload leaves two runs of one model on one replica for a while.
    for place in ["cuda:1", "cuda:1", "cuda:2"] {
        write(&path, about_at("large", place), [1, 59], 1, none);
    }
    write(&path, about("small"), [1, 60], 2, none);
    assert_eq!(planned(), (Some(("large".into(), 2)), 3));

    let mut busiest = about("embedder");
    let pooling =
        serde_json::json!({"method": "Mean", "is_bidirectional": true, "has_classifier": false});
    busiest.profile.as_mut().unwrap().shape.pooling = serde_json::from_value(pooling).unwrap();
    write(&path, busiest, [1, 60], 5, none);
    assert_eq!(planned(), (Some(("large".into(), 2)), 3));
}
