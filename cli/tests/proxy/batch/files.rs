//! Uploads, and who may see them.

use std::path::Path;
use std::time::Duration;

use brim_jobs::Options;
use reqwest::Method;
use reqwest::multipart::Form;
use serde_json::json;

use super::client::*;
use crate::rig::*;

fn stored(folder: &Path) -> usize {
    folder.join("brim.jobs/files").read_dir().unwrap().count()
}

#[tokio::test]
async fn a_tenant_sees_nothing_of_anothers() {
    let folder = tempfile::tempdir().unwrap();
    let mut plan = Plan::with_ledger(folder.path());
    plan.settings.access = tenants(&["one", "two"]);
    let server = plan.start(&[]).await;
    let [one, two, stranger] = ["one", "two", "wrong"].map(|key| User::of(&server, key));
    let file = id(one.upload(form(prompts(1), "in.jsonl")).await);
    let new = json!({"input_file_id": file, "endpoint": TEXT});
    let job = id(one.post("/v1/batches", new.clone()).await);
    let output = one.ended(&job).await.job["output_file_id"].take();
    for (user, status) in [(&two, 404), (&stranger, 401)] {
        for (method, route) in [
            (Method::GET, format!("files/{file}")),
            (Method::GET, format!("files/{file}/content")),
            (
                Method::GET,
                format!("files/{}/content", output.as_str().unwrap()),
            ),
            (Method::DELETE, format!("files/{file}")),
            (Method::GET, format!("batches/{job}")),
            (Method::POST, format!("batches/{job}/cancel")),
            (Method::POST, "batches".into()),
        ] {
            let request = user.request(method, &format!("/v1/{route}")).json(&new);
            assert_eq!(send(request).await.0, status, "{route}");
        }
    }
    for (route, count) in [
        ("/v1/files", 2),
        ("/v1/files?purpose=batch", 1),
        ("/v1/batches", 1),
    ] {
        assert_eq!(
            one.get(route).await.1["data"].as_array().unwrap().len(),
            count
        );
        assert_eq!(two.get(route).await.1["data"], json!([]));
        assert_eq!(stranger.get(route).await.0, 401);
    }
}

#[tokio::test]
async fn nothing_is_written_before_an_upload_and_a_name_is_only_text() {
    let folder = tempfile::tempdir().unwrap();
    let server = Plan::with_ledger(folder.path()).start(&[]).await;
    let user = User::of(&server, "");
    let new = json!({"input_file_id": "../brim.db", "endpoint": TEXT});
    assert_eq!(user.post("/v1/batches", new).await.0, 404);
    assert_eq!(user.get("/v1/files").await.0, 200);
    assert_eq!(user.delete("file-0").await, 404);
    assert!(!folder.path().join("brim.jobs").exists());

    let (_, file) = user.upload(form("text", "../../é.jsonl")).await;
    assert_eq!(file["filename"], "../../é.jsonl");
    assert_eq!(user.content(file["id"].as_str().unwrap()).await, "text");
    assert!(!folder.path().join("é.jsonl").exists());
    assert_eq!(user.get("/v1/files/..%2Fjobs.db/content").await.0, 404);
}

#[tokio::test]
async fn a_bad_upload_names_its_cause_and_leaves_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let mut plan = Plan::with_ledger(folder.path());
    plan.jobs = Some(Options {
        max_stored_bytes: 1 << 20,
        ..Options::beside(&folder.path().join("brim.db"))
    });
    let server = plan.start(&[]).await;
    let user = User::of(&server, "");
    let kept = id(user.upload(form(vec![0; 600_000], "a")).await);
    for (form, status, cause) in [
        (form(vec![0; 600_000], "a"), 413, "jobs.max_stored_mib"),
        (form("", "a"), 400, "file: is empty"),
        (form("x", &"a".repeat(513)), 400, "512 characters"),
        (form("x", "a").text("purpose", "vision"), 400, "not vision"),
        (form("x", "a").text("file", "y"), 400, "twice"),
        (
            form("x", "a").text("expires_after[seconds]", "0"),
            400,
            "above 0",
        ),
        (
            form("x", "a").text("other", "y".repeat(5 << 20)),
            413,
            "4 MiB",
        ),
        (
            Form::new().text("purpose", "batch"),
            400,
            "file: is required",
        ),
        (Form::new().text("file", "x"), 400, "purpose: is required"),
    ] {
        let (found, error) = user.upload(form).await;
        assert!(
            found == status && error.to_string().contains(cause),
            "{error}"
        );
        assert_eq!(stored(folder.path()), 1);
    }
    assert_eq!(user.delete(&kept).await, 200);
    assert_eq!(stored(folder.path()), 0);
    id(user.upload(form(vec![0; 600_000], "a")).await);
}

#[tokio::test]
async fn files_and_ended_jobs_go_when_their_time_is_up() {
    let folder = tempfile::tempdir().unwrap();
    let mut plan = Plan::with_ledger(folder.path());
    plan.jobs = Some(Options {
        keep: Duration::from_secs(3),
        ..Options::beside(&folder.path().join("brim.db"))
    });
    let server = plan.start(&[]).await;
    let user = User::of(&server, "");
    user.submit(prompts(1), TEXT, "24h").await;
    until("all is gone", async || {
        // A deletion makes it sweep now.
        user.delete(&id(user.upload(form("x", "a")).await)).await;
        user.get("/v1/batches").await.1["data"] == json!([]) && stored(folder.path()) == 0
    })
    .await;
}
