//! A server that ends at the worst moments.

use std::fs;
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;

use rusqlite::Connection;

use super::client::*;
use crate::rig::*;
use crate::tokenizers::bytes;

const STORE: &str = "brim.jobs/jobs.db";

/// What a crash would leave of a database that is in use.
fn copy(name: &str, from: &Path, to: &Path) {
    let (database, copy) = (Connection::open(from.join(name)).unwrap(), to.join(name));
    database.execute("VACUUM INTO ?", [copy.to_str()]).unwrap();
}

#[tokio::test]
async fn after_a_crash_a_stored_answer_stands_only_if_it_was_booked() {
    let folders = [(); 3].map(|()| tempfile::tempdir().unwrap());
    let [live, before_booking, after_booking] = folders.each_ref().map(|folder| folder.path());
    let server = Plan::with_ledger(live).start(&bytes("first")).await;
    let user = User::of(&server, "");
    server.script.hold_at.store(1, SeqCst);
    let job = user.submit(prompts(1), TEXT, "24h").await;
    server.until_step(1).await;
    let ledger = Connection::open(live.join("brim.db")).unwrap();
    ledger.execute_batch("BEGIN IMMEDIATE").unwrap();
    server.script.hold_at.store(0, SeqCst);
    until("the answer is stored", async || {
        let store = Connection::open(live.join(STORE)).unwrap();
        store
            .prepare("SELECT 1 FROM unsettled")
            .unwrap()
            .exists([])
            .unwrap()
    })
    .await;
    let shown = user.until(&job, |_| true).await;
    assert_eq!(shown["request_counts"]["completed"], 0);
    for image in [before_booking, after_booking] {
        let files = image.join("brim.jobs/files");
        fs::create_dir_all(&files).unwrap();
        for entry in fs::read_dir(live.join("brim.jobs/files"))
            .unwrap()
            .map(Result::unwrap)
        {
            fs::copy(entry.path(), files.join(entry.file_name())).unwrap();
        }
        copy(STORE, live, image);
    }
    copy("brim.db", live, before_booking);
    ledger.execute_batch("ROLLBACK").unwrap();
    user.ended(&job).await.assert_billed_once(live);
    copy("brim.db", live, after_booking);

    for (image, text) in [(before_booking, "second"), (after_booking, "first")] {
        let server = Plan::with_ledger(image).start(&bytes("second")).await;
        let ended = User::of(&server, "").ended(&job).await;
        assert_eq!(
            ended.answers[0]["response"]["body"]["choices"][0]["text"],
            text
        );
        ended.assert_has_each_id(1);
        ended.assert_billed_once(image);
    }
}

#[tokio::test]
async fn a_job_goes_on_after_a_stop_and_no_two_servers_run_it() {
    let folder = tempfile::tempdir().unwrap();
    let old = Plan::with_ledger(folder.path()).start(&bytes("ok")).await;
    old.script.hold_at.store(12, SeqCst);
    let user = User::of(&old, "");
    let job = user.submit(prompts(600), TEXT, "24h").await;
    user.until(&job, |job| job["request_counts"]["completed"] != 0)
        .await;

    let new = Plan::with_ledger(folder.path()).start(&bytes("ok")).await;
    let (status, refusal) = User::of(&new, "").get("/v1/batches").await;
    assert!(
        status == 503 && refusal.to_string().contains("another server"),
        "{refusal}"
    );
    let script = old.script.clone();
    old.stops.unbounded_send(brim_gateway::Stop::Now).unwrap();
    until("it is stopping", async || {
        user.get("/health").await.0 == 503
    })
    .await;
    script.hold_at.store(0, SeqCst);
    old.task.await.unwrap().unwrap();
    drop(user);

    let ended = User::of(&new, "").ended(&job).await;
    assert!(ended.errors.is_empty() && new.script.steps.load(SeqCst) > 0);
    ended.assert_has_each_id(600);
    ended.assert_billed_once(folder.path());
}
