//! Mutated lines, forms and requests for a job.

use reqwest::Method;
use serde_json::{Value, json};

use super::client::*;
use crate::fuzz::{SPLICES, mutate};
use crate::rig::*;
use crate::tokenizers::bytes;

fn spliced(text: String, random: &mut fastrand::Rng) -> Vec<u8> {
    let mut bytes = text.into_bytes();
    if random.u8(..3) == 0 {
        let start = random.usize(..bytes.len());
        let end = bytes.len().min(start + random.usize(..4));
        bytes.splice(start..end, random.choice(SPLICES).unwrap().bytes());
    }
    bytes
}

fn mutated(mut value: Value, random: &mut fastrand::Rng) -> Vec<u8> {
    (0..random.u8(..3)).for_each(|_| mutate(&mut value, random));
    spliced(value.to_string(), random)
}

#[tokio::test]
async fn no_mutation_is_a_server_error_and_every_line_has_one_result() {
    let folder = tempfile::tempdir().unwrap();
    let server = Plan::with_ledger(folder.path()).start(&bytes("ok")).await;
    let (user, random) = (User::of(&server, ""), &mut fastrand::Rng::with_seed(1));
    let lines = (0..1000).map(|id| mutated(line(id, json!({"n": 2})).parse().unwrap(), random));
    let file = Vec::from_iter(lines).join(&b'\n');
    let ended = user.ended(&user.submit(file, TEXT, "24h").await).await;
    assert!(ended.answers.len() > 100 && ended.errors.len() > 100);
    assert_eq!(ended.answers.len() + ended.errors.len(), 1000);
    assert!(!json!(ended.errors).to_string().contains("server_error"));
    ended.assert_billed_once(folder.path());

    let part = |name: &str| format!("--b\r\ncontent-disposition: form-data; name={name}\r\n\r\n");
    let upload = format!(
        "{}batch\r\n{}x\r\n--b--\r\n",
        part("purpose"),
        part("file; filename=a")
    );
    let new = json!({
        "input_file_id": id(user.upload(form("x", "a")).await),
        "endpoint": TEXT,
        "completion_window": "24h",
        "metadata": {"a": "b"},
        "output_expires_after": {"anchor": "created_at", "seconds": 3600},
    });
    let mut taken = [0; 2];
    for _ in 0..150 {
        let bodies = [
            spliced(upload.clone(), random),
            mutated(new.clone(), random),
        ];
        for (index, body) in bodies.into_iter().enumerate() {
            let request = (user.request(Method::POST, ["/v1/files", "/v1/batches"][index]))
                .header("content-type", "multipart/form-data; boundary=b");
            let (status, reply) = send(request.body(body)).await;
            assert!(status < 500, "{reply}");
            taken[index] += usize::from(status == 200);
        }
    }
    assert!(
        taken.iter().all(|count| (10..150).contains(count)),
        "{taken:?}"
    );
}
