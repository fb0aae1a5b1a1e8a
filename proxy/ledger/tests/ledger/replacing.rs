//! What an operator may do to the files of a ledger that is in use.

use std::path::Path;
use std::process::Command;

use brim_ledger::*;
use tempfile::tempdir;

use crate::rig::*;

fn shell(folder: &Path, script: &str) {
    let mut shell = Command::new("sh");
    let status = shell.args(["-ec", script]).current_dir(folder).status();
    assert!(status.unwrap().success(), "{script}");
}

/// Of those that a crash would leave.
fn requests<const N: usize>(folder: &Path, tenants: [&str; N]) -> [f64; N] {
    shell(folder, "rm -rf crash; cp -RL live crash; rm -f crash/*-shm");
    let path = folder.join("crash/a.db");
    let connection = rusqlite::Connection::open(&path).unwrap();
    let verdict = connection.query_row("PRAGMA integrity_check", [], |row| row.get::<_, String>(0));
    assert_eq!(verdict.unwrap(), "ok");
    let report = json(&[&path], question("tenant"));
    tenants.map(|tenant| sum(&report, &[tenant], "requests"))
}

/// live/a.db has a request of `early` and one of `late`. copy.db is a backup from between them.
/// other.db is a larger ledger of another server, and first.db one in the first format.
fn serve(folder: &Path) -> (Recorder, Run) {
    shell(folder, "mkdir live");
    write_first_format(&folder.join("first.db"));
    let entries = [(); 300].map(|()| entry(5, ["other", "default", "", ""], 0.1));
    write_run(&folder.join("other.db"), ("two", "small"), 0, 1, &entries);
    let (recorder, run) = start(&folder.join("live/a.db"));
    assert!(record(&run, "early"));
    let connection = rusqlite::Connection::open(folder.join("live/a.db")).unwrap();
    (connection.execute("VACUUM INTO ?", [folder.join("copy.db").to_str()])).unwrap();
    drop(connection);
    assert!(record(&run, "late"));
    (recorder, run)
}

#[test]
fn later_receipts_are_in_the_file_that_has_the_path() {
    for (script, kept) in [
        ("mv copy.db live/a.db", Some([1.0, 0.0, 0.0])),
        ("mv other.db live/a.db", Some([0.0, 0.0, 300.0])),
        ("mv first.db live/a.db", Some([0.0; 3])),
        ("rm live/*; cp copy.db live/a.db", Some([1.0, 0.0, 0.0])),
        (
            "rm live/*-*; cp other.db live/a.db",
            Some([0.0, 0.0, 300.0]),
        ),
        (
            "mv live old; mkdir live; cp copy.db live/a.db",
            Some([1.0, 0.0, 0.0]),
        ),
        ("rm live/a.db-wal", Some([1.0, 1.0, 0.0])),
        ("rm live/a.db-shm", Some([1.0, 1.0, 0.0])),
        ("rm live/*-*", Some([1.0, 1.0, 0.0])),
        (": > live/a.db-shm", Some([1.0, 1.0, 0.0])),
        ("touch -t 200001010000 live/a.db", Some([1.0, 1.0, 0.0])),
        // What is left depends on which pages the WAL held.
        (": > live/a.db-wal", None),
        ("cp copy.db live/a.db", None),
        ("cp other.db live/a.db", None),
    ] {
        let folder = tempdir().unwrap();
        let (folder, (recorder, run)) = (folder.path(), serve(folder.path()));
        shell(folder, script);
        let next = entry(now(), ["next", "default", "", ""], 1.0);
        assert!(is_committed(&run, next.clone()), "{script}");
        assert!(recorder.find(next.id).unwrap().is_some(), "{script}");
        let [next, found @ ..] = requests(folder, ["next", "early", "late", "other"]);
        assert_eq!((next, found), (1.0, kept.unwrap_or(found)), "{script}");
        recorder.close();
        assert_eq!(requests(folder, ["next"]), [1.0], "{script}");
    }
}

#[test]
fn it_is_failing_until_a_ledger_is_at_the_path_again() {
    for script in [
        "rm live/a.db",
        "rm -r live",
        "mv live old",
        ": > live/a.db",
        "for file in live/*; do : > $file; done",
        "echo no database > live/a.db",
        "head -c 20000 other.db > part; mv part live/a.db",
    ] {
        let folder = tempdir().unwrap();
        let (folder, (recorder, run)) = (folder.path(), serve(folder.path()));
        shell(folder, script);
        assert!(!record(&run, "next") && recorder.is_failing(), "{script}");
        shell(folder, "mkdir -p live; cp copy.db live/a.db");
        until_written(&recorder);
        assert_eq!(requests(folder, ["early", "next"]), [1.0; 2], "{script}");
    }
}

#[test]
fn a_ledger_that_is_moved_away_is_whole_and_the_rest_goes_to_a_new_one_at_shutdown() {
    let folder = tempdir().unwrap();
    let (folder, (recorder, run)) = (folder.path(), serve(folder.path()));
    shell(folder, "mv live/a.db old.db");
    assert!(!record(&run, "next"));
    recorder.close();
    let paths = ["old.db", "copy.db", "live/a.db"].map(|name| folder.join(name));
    let report = json(&paths.each_ref().map(|path| &**path), question("tenant"));
    for tenant in ["early", "late", "next"] {
        assert_eq!(sum(&report, &[tenant], "requests"), 1.0, "{tenant}");
    }
}

#[test]
fn each_of_a_servers_runs_goes_on_in_a_restored_file_and_counts_once() {
    let folder = tempdir().unwrap();
    let (folder, (recorder, small)) = (folder.path(), serve(folder.path()));
    let large = recorder.begin_run(about_at("large", "cuda:1"));
    assert!(record(&large, "late"));
    let connection = rusqlite::Connection::open(folder.join("live/a.db")).unwrap();
    (connection.execute("VACUUM INTO ?", [folder.join("old.db").to_str()])).unwrap();
    drop(connection);
    shell(folder, "mv copy.db live/a.db");
    assert!(record(&small, "next") && record(&large, "next"));
    recorder.close();
    let paths = ["old.db", "live/a.db"].map(|name| folder.join(name));
    let report = json(&paths.each_ref().map(|path| &**path), question("model"));
    assert_eq!(
        ["small", "large"].map(|model| sum(&report, &[model], "requests")),
        [3.0, 2.0]
    );
}

#[test]
fn a_server_that_stops_leaves_a_restored_file_as_it_is() {
    let folder = tempdir().unwrap();
    let (folder, path) = (folder.path(), folder.path().join("live/a.db"));
    drop(serve(folder));
    let writer = write_run(&path, ("one", "small"), 0, 1, &[]);
    shell(folder, "mv other.db live/a.db");
    drop(writer);
    assert_eq!(requests(folder, ["other", "early"]), [300.0, 0.0]);
}

#[test]
fn two_servers_can_share_a_file() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("a.db");
    let servers = [start(&path), start(&path)];
    // Enough for each to checkpoint under the other.
    assert!((0..600).all(|index| record(&servers[index % 3 % 2].1, "a")));
    let connection = rusqlite::Connection::open(&path).unwrap();
    let query = "SELECT count(*), count(DISTINCT run) FROM requests";
    let counts: (u32, u32) = connection
        .query_row(query, [], |row| row.try_into())
        .unwrap();
    assert_eq!(counts, (600, 2));
    assert!(
        std::fs::metadata(folder.path().join("a.db-wal"))
            .unwrap()
            .len()
            < 5 << 20
    );
}
