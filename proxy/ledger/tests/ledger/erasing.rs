use std::path::Path;
use std::time::Duration;

use brim_ledger::*;
use tempfile::tempdir;

use crate::rig::*;

fn erasure(user: &str) -> Erasure {
    Erasure {
        user: user.into(),
        tenant: None,
        keeps_tags: false,
        patience: Duration::from_secs(60),
    }
}

/// Another process reads them, since closing a file drops this one's locks on it.
fn holds(folder: &Path, text: &str) -> bool {
    let mut grep = std::process::Command::new("grep");
    let status = grep.args(["-rqF", text]).arg(folder).status().unwrap();
    assert!(status.code() < Some(2));
    status.success()
}

/// Four days of two tenants, each with users 0 to 59.
fn four_days(path: &Path) -> Writer {
    let (mut random, start) = (fastrand::Rng::with_seed(3), ms("2026-03-01T00:00Z"));
    let entries: Vec<_> = (0..1200)
        .map(|index| {
            let user = index % 60;
            let (name, tags) = (
                format!("<user-{user}>"),
                format!(r#"{{"mail":"<mail-{user}>"}}"#),
            );
            let labels = [["a", "b"][index / 600], "default", &name, &tags];
            entry(
                start + random.i64(0..4 * 1440 * MINUTE_MS),
                labels,
                random.f64(),
            )
        })
        .collect();
    write_run(path, ("one", "small"), start, 4 * 1440, &entries)
}

/// Each tenant's cost, from each level of totals.
fn costs(path: &Path) -> Vec<f64> {
    let period = Period::new(None, None, "Asia/Kolkata").unwrap();
    let reports = [
        "tenant,day",
        "tenant,user,day",
        "tenant,user,day,hour",
        "tenant,tag,day,hour",
    ]
    .map(|by| {
        let period = period.clone();
        json(
            &[path],
            Question {
                period,
                ..question(by)
            },
        )
    });
    let costs = |report| ["a", "b"].map(|tenant| sum(report, &[tenant, "2026-03-02"], "cost"));
    reports.iter().flat_map(costs).collect()
}

fn assert_same(found: Vec<f64>, expected: &[f64]) {
    assert!(expected.iter().all(|cost| *cost > 0.0));
    (found.iter().zip(expected)).for_each(|(found, expected)| assert_near(*found, *expected));
}

#[test]
fn an_erased_user_is_in_no_byte_of_the_files_and_the_money_stays() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("a.db");
    drop(four_days(&path));
    let before = costs(&path);
    let of_a = Erasure {
        tenant: Some("a".into()),
        keeps_tags: true,
        ..erasure("<user-8>")
    };
    assert_eq!(of_a.apply(&path).unwrap(), 10);
    let report = json(&[&path], question("tenant,user,tag:mail"));
    assert_eq!(sum(&report, &["<user-8>"], "requests"), 10.0);
    assert_eq!(sum(&report, &["<user-8>", "b"], "requests"), 10.0);
    assert_eq!(sum(&report, &["<mail-8>"], "requests"), 20.0);

    assert!(holds(folder.path(), "<user-7>") && holds(folder.path(), "<mail-7>"));
    assert_eq!(erasure("<user-7>").apply(&path).unwrap(), 20);
    assert!(!holds(folder.path(), "<user-7>") && !holds(folder.path(), "<mail-7>"));
    assert_same(costs(&path), &before);
}

#[test]
fn a_user_is_erased_from_an_older_format_and_an_upgrade_does_not_bring_them_back() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("a.db");
    drop(four_days(&path));
    let before = costs(&path);
    take_back_to_the_third_format(&path);
    assert_eq!(erasure("<user-7>").apply(&path).unwrap(), 20);
    drop(Writer::open(&options(&path)).unwrap());
    assert!(!holds(folder.path(), "<user-7>") && !holds(folder.path(), "<mail-7>"));
    assert_same(costs(&path), &before);
}

#[test]
fn a_user_is_erased_while_a_server_writes() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("a.db");
    let ((recorder, run), ann) = (
        start(&path),
        entry(now(), ["a", "default", "<ann>", ""], 1.0),
    );
    assert!(is_committed(&run, ann.clone()) && holds(folder.path(), "<ann>"));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for _ in 0..100 {
                assert!(is_committed(
                    &run,
                    entry(now(), ["a", "default", "bob", ""], 1.0)
                ));
            }
        });
        assert_eq!(erasure("<ann>").apply(&path).unwrap(), 1);
    });
    assert!(!holds(folder.path(), "<ann>"));
    assert_eq!(&*recorder.find(ann.id).unwrap().unwrap().0.labels.user, "");
    assert_near(
        sum(&json(&[&path], question("user")), &["requests"], "cost"),
        1.01,
    );
}

#[test]
fn an_erasure_that_a_reader_holds_up_says_so_and_can_be_finished() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("a.db");
    let _writer = four_days(&path);
    let reader = Ledgers::open(std::slice::from_ref(&path)).unwrap();
    let hasty = Erasure {
        patience: Duration::ZERO,
        ..erasure("<user-7>")
    };
    assert!(
        hasty
            .apply(&path)
            .unwrap_err()
            .to_string()
            .contains("run this again")
    );
    drop(reader);
    assert_eq!(hasty.apply(&path).unwrap(), 0);
    assert!(!holds(folder.path(), "<user-7>"));
}

#[test]
fn totals_lose_their_users_and_tags_after_400_days() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("a.db");
    let mut writer = four_days(&path);
    let before = costs(&path);
    let now = ms("2026-03-03T12:00Z") + 400 * 1440 * MINUTE_MS;
    assert!(writer.roll_up(now).unwrap());
    assert_same(costs(&path), &before);
    while writer.roll_up(now).unwrap() {}
    assert_same(costs(&path), &before);
    for by in ["user,tag,day", "user,tag,day,hour"] {
        let report = json(&[&path], question(by));
        let lines = report["lines"].as_array().unwrap().iter();
        for line in lines.filter(|line| line["line"] == "requests") {
            let is_old = line["day"].as_str() < Some("2026-03-03");
            assert_eq!([line["user"].is_null(), line["tag"].is_null()], [is_old; 2]);
        }
    }
}
