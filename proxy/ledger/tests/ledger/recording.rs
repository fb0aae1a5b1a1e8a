use std::time::Duration;

use brim_ledger::*;
use brim_meter::TimeSource;
use tempfile::tempdir;

use crate::rig::*;

#[test]
fn a_row_comes_back_as_it_went_in_until_it_is_rolled_up() {
    let folder = tempdir().unwrap();
    let (recorder, run) = start(&folder.path().join("a.db"));
    let [old, mut new] = [now() - 7_200_000, now()]
        .map(|at| entry(at, ["a'); --", "flex", "ann\0é", r#"{"a":"b"}"#], 0.5));
    new.bill.receipt.useful_flops = (1 << 60) + 1;
    assert!(is_committed(&run, old.clone()) && is_committed(&run, new.clone()));
    new.bill.receipt.recorded = true;
    assert_eq!(
        recorder.find(new.id).unwrap(),
        Some((new, "small".into(), "one".into()))
    );
    assert_eq!(recorder.find(old.id).unwrap(), None);
}

#[test]
fn a_row_says_whether_its_flops_are_known_and_its_time_was_measured() {
    let folder = tempdir().unwrap();
    let (recorder, run) = start(&folder.path().join("a.db"));
    for expected in [(false, TimeSource::Measured), (true, TimeSource::Estimated)] {
        let mut entry = entry(now(), ["a", "default", "", ""], 0.5);
        (entry.bill.receipt.has_flops, entry.bill.receipt.time_source) = expected;
        assert!(is_committed(&run, entry.clone()));
        let receipt = recorder.find(entry.id).unwrap().unwrap().0.bill.receipt;
        assert_eq!((receipt.has_flops, receipt.time_source), expected);
    }
}

#[test]
fn while_it_cannot_write_it_keeps_every_tenants_total_and_only_so_many_rows() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("a.db");
    let ((recorder, run), other) = (start(&path), rusqlite::Connection::open(&path).unwrap());
    other
        .execute_batch(
            "CREATE TRIGGER full BEFORE UPDATE ON runs BEGIN SELECT RAISE(FAIL, 'full'); END",
        )
        .unwrap();
    let first = entry(now(), ["a", "default", "", ""], 1.0);
    assert!(!is_committed(&run, first.clone()) && recorder.is_failing());
    // These begin and end while it is failing, and share its room for rows.
    let places = ["cuda:1", "cuda:2", "cuda:3", "cuda:4", "cuda:5"];
    let runs = places.map(|place| recorder.begin_run(about_at("large", place)));
    let second = entry(now(), ["b", "default", "", ""], 1.0);
    assert!(!is_committed(&runs[1], second.clone()));
    for (id, expected) in [
        (first.id, ("small", "one")),
        (second.id, ("large", "one -> cuda:2")),
    ] {
        let (found, model, replica) = recorder.find(id).unwrap().unwrap();
        assert!(!found.bill.receipt.recorded);
        assert_eq!((&*model, &*replica), expected);
    }
    for index in 2..50_000 {
        let labels = Labels {
            tenant: ["a", "b"][index % 2].into(),
            user: index.to_string().into(),
            ..first.labels.clone()
        };
        assert!(!is_committed(
            &runs[index % 5],
            Entry {
                id: uuid::Uuid::new_v4(),
                labels,
                ..first.clone()
            }
        ));
    }
    drop(runs);
    assert_eq!(recorder.unwritten_requests(), 50_000.0);

    other.busy_timeout(Duration::from_secs(60)).unwrap();
    other.execute_batch("DROP TRIGGER full").unwrap();
    until_written(&recorder);
    let rows: usize = other
        .query_row("SELECT count(*) FROM requests", [], |row| row.get(0))
        .unwrap();
    assert!((10_000..=20_000).contains(&rows), "{rows}");
    let report = json(&[&path], question("tenant,user,replica"));
    assert_near(sum(&report, &["a"], "cost"), 250.0);
    assert_near(sum(&report, &["b"], "cost"), 250.0);
    assert_eq!(sum(&report, &["one -> cuda:5"], "requests"), 10_000.0);
}

#[test]
fn it_starts_beside_another_programs_lock_with_its_name_and_budgets() {
    for lock in [
        "BEGIN; SELECT count(*) FROM runs",
        "BEGIN IMMEDIATE",
        "BEGIN EXCLUSIVE",
    ] {
        let folder = tempdir().unwrap();
        let path = folder.path().join("a?#%41.db");
        write_first_format(&path);
        let other = rusqlite::Connection::open(&path).unwrap();
        other.execute_batch(lock).unwrap();

        assert_eq!(options(&path).last_replica("e").unwrap().unwrap(), "one");
        let (recorder, run) = start(&path);
        let spent = recorder
            .spent_since(jiff::Timestamp::UNIX_EPOCH, |_| true)
            .unwrap();
        assert_near(1e6 * spent[0].1, 3.3);
        assert!(!record(&run, "a"));
        assert!(recorder.is_failing() && !recorder.has_died());

        drop(other);
        until_written(&recorder);
        assert_eq!(
            json(&[&path], question("tenant"))["requests"]["requests"],
            4
        );
    }
}

#[test]
fn a_thread_that_died_is_told_from_one_that_was_closed() {
    let folder = tempdir().unwrap();
    let [(closed, _run), (dying, run)] =
        ["a.db", "b.db"].map(|name| start(&folder.path().join(name)));
    closed.close();
    assert!(!closed.has_died());
    run.request(entry(now(), ["a", "default", "", ""], 1.0), || panic!());
    assert!((0..3000).any(|_| {
        std::thread::sleep(Duration::from_millis(10));
        dying.has_died()
    }));
}

#[test]
fn a_replica_is_known_again_by_its_port() {
    let folder = tempdir().unwrap();
    let options = options(&folder.path().join("a.db"));
    for replica in ["a:8000", "b:8000", "b:18000"] {
        write_run(&options.path, (replica, "small"), 0, 1, &[]);
    }
    assert_eq!(
        [":8000", ":9000"].map(|port| options.last_replica(port).unwrap()),
        [Some("b:8000".into()), None]
    );
}
