//! One server with several runs at once.

use std::path::Path;

use brim_ledger::*;
use brim_meter::State;
use rusqlite::Connection;
use rusqlite::types::FromSql;
use tempfile::tempdir;

use crate::rig::*;

/// Of the model's run, if the file has one.
fn column<T: FromSql>(path: &Path, model: &str, name: &str) -> Option<T> {
    let query = format!("SELECT (SELECT {name} FROM runs WHERE model = ?)");
    let connection = Connection::open(path).unwrap();
    (connection.query_row(&query, [model], |row| row.get(0))).unwrap()
}

fn commits(path: &Path, model: &str) -> i64 {
    column(path, model, "commits").unwrap_or(0)
}

#[test]
fn each_run_has_its_own_model_and_replica() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("a.db");
    let (recorder, small) = start(&path);
    let large = recorder.begin_run(about_at("large", "http://10.0.0.1:8000"));
    for (run, model, replica, seconds) in [
        (&small, "small", "one", 1.0),
        (&large, "large", "one -> http://10.0.0.1:8000", 2.0),
    ] {
        let entry = entry(now(), ["a", "default", "", ""], seconds);
        run.time(time(State::Stalled, 3.0 * seconds));
        assert!(is_committed(run, entry.clone()));
        let found = recorder.find(entry.id).unwrap().unwrap();
        assert_eq!((&*found.1, &*found.2), (model, replica));
    }
    // A report needs a run that took some time.
    let asked = now();
    until(|| now() > asked);
    recorder.close();
    let report = json(&[&path], question("model,replica"));
    for (replica, seconds) in [("one", 1.0), ("one -> http://10.0.0.1:8000", 2.0)] {
        let of = |line| sum(&report, &[line, replica], "device_seconds");
        assert_near(of("requests"), seconds);
        assert_near(of("stalled"), 3.0 * seconds);
    }
}

#[test]
fn a_run_learns_its_device_revision_and_profile_late() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("a.db");
    let recorder = Recorder::start(options(&path)).unwrap();
    let run = recorder.begin_run(About {
        device: String::new(),
        profile: None,
        ..about("small")
    });
    until(|| commits(&path, "small") > 0);
    let text = |name| column::<String>(&path, "small", name);
    assert_eq!(text("revision"), None);
    assert_eq!(text("profile").unwrap(), "");

    run.describe(About {
        device: "H100".into(),
        revision: Some("abc123".into()),
        asked_revision: Some("v2".into()),
        ..about("small")
    });
    assert!(record(&run, "a"));
    assert_eq!(
        ["device", "revision", "asked_revision"].map(|name| text(name).unwrap()),
        ["H100", "abc123", "v2"]
    );
    let stored: brim_meter::Profile = serde_json::from_str(&text("profile").unwrap()).unwrap();
    assert_eq!(stored, profile("small"));
}

#[test]
fn a_run_that_is_dropped_is_written_whole_and_then_left_alone() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("a.db");
    let (recorder, small) = start(&path);
    let large = recorder.begin_run(about("large"));
    large.time(time(State::Idle, 7.0));
    let before = now();
    drop(large);
    let after = now();
    assert!(record(&small, "a"));
    let written = commits(&path, "large");

    until(|| now() > after);
    recorder.close();
    let ended = |model| column::<i64>(&path, model, "ended_ms").unwrap();
    assert!((before..=after).contains(&ended("large")) && ended("small") > after);
    assert_eq!(commits(&path, "large"), written);
    let report = json(&[&path], question("model"));
    assert_near(sum(&report, &["idle", "large"], "device_seconds"), 7.0);
}

#[test]
fn an_idle_run_is_not_written_with_each_receipt_but_is_written_while_they_go_on() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("a.db");
    let (recorder, small) = start(&path);
    let large = recorder.begin_run(about("large"));
    until(|| commits(&path, "large") > 0);
    for _ in 0..50 {
        large.time(time(State::Idle, 1.0));
        assert!(record(&small, "a"));
    }
    assert!(commits(&path, "small") >= 50 && commits(&path, "large") < 25);

    let asked = now();
    until(|| record(&small, "a") && column::<i64>(&path, "large", "ended_ms") > Some(asked));
    let report = json(&[&path], question("model"));
    assert_near(sum(&report, &["idle", "large"], "device_seconds"), 50.0);
}

#[test]
fn a_run_that_is_busy_is_written_with_anothers_receipt() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("a.db");
    let (recorder, small) = start(&path);
    let large = recorder.begin_run(about("large"));
    until(|| commits(&path, "large") > 0);
    let begun = now();
    until(|| now() > begun);
    large.time(time(State::Busy, 2.0));
    assert!(record(&small, "a"));
    let report = json(&[&path], question("model"));
    assert_near(sum(&report, &["in_flight", "large"], "device_seconds"), 2.0);
}

#[test]
fn the_last_server_is_known_by_its_own_port_and_never_by_a_places() {
    let folder = tempdir().unwrap();
    let options = Options {
        replica: "host:8000".into(),
        ..options(&folder.path().join("a.db"))
    };
    let recorder = Recorder::start(options.clone()).unwrap();
    drop(recorder.begin_run(about_at("large", "http://10.0.0.1:9000")));
    recorder.close();
    assert_eq!(
        [":8000", ":9000"].map(|port| options.last_replica(port).unwrap()),
        [Some("host:8000".into()), None]
    );
}
