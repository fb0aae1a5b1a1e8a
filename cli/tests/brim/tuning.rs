//! Reloading the config, and simulating from a profile.

use crate::rig::*;

#[tokio::test]
async fn the_config_reloads_when_it_changes_and_a_bad_one_is_kept_out() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let server =
        Server::start(&[&TINY[..], &["--config", file.path().to_str().unwrap()]].concat()).await;
    let failed = |value| format!("brim_config_reload_failed{{model=\"{}\"}} {value}", TINY[1]);
    for (config, shown) in [
        ("[batching]\npolicy = 'serial'", "policy=\"serial\"".into()),
        ("[batching]\npolcy = 'fixed'", failed(1)),
        (
            "[batching]\npolicy = 'serial'\nmax_step_tokens = 2048",
            failed(0),
        ),
        ("[batching]\nmax_step_tokens = 4096", failed(1)),
    ] {
        std::fs::write(&file, config).unwrap();
        server.until_metrics_have(&shown).await;
        assert!(server.metrics().await.contains("policy=\"serial\""));
    }
}

#[tokio::test]
#[cfg(unix)]
async fn a_hang_up_does_not_stop_the_server() {
    let server = Server::start(&TINY).await;
    let hang_up = format!("kill -HUP {}", server.process.id());
    assert!(
        std::process::Command::new("sh")
            .args(["-c", &hang_up])
            .status()
            .unwrap()
            .success()
    );
    assert_eq!(server.generate(greedy(&[5], 4)).await.token_ids.len(), 4);
}

#[tokio::test]
async fn a_running_servers_profile_drives_the_simulator() {
    let server = Server::start(&TINY).await;
    server.generate(greedy(&[5], 40)).await;
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, server.get("/profile").await).unwrap();
    let simulate = ["simulate", "--profile", file.path().to_str().unwrap()];
    let report = json(&[
        &simulate,
        &["--json", "--policy", "fixed", "--max-sequences", "1,8"],
    ]);
    assert!(
        report["device"]
            .as_str()
            .unwrap()
            .ends_with("simulated from a measured profile")
    );
    assert!(
        report["targets"][1]["name"] == "fixed 8/256"
            && report["targets"][1]["result"]["completion_tokens"] == 64 * 128
    );

    assert_fails(
        &[&simulate[..], &["--max-step-tokens", "4096"]].concat(),
        "buffers hold 2048",
    );
    let mut profile: serde_json::Value =
        serde_json::from_str(&server.get("/profile").await).unwrap();
    profile["peaks"]["bytes_per_second"] = 0.into();
    std::fs::write(&file, profile.to_string()).unwrap();
    assert_fails(&simulate, "peaks.bytes_per_second of 0 is impossible");
    std::fs::write(&file, "{\"format_version\": 99}").unwrap();
    assert_fails(&simulate, "from a later brim");
}

#[test]
fn a_gpu_that_was_never_measured_is_marked_as_modelled() {
    let simulate = [
        "simulate",
        "--model",
        "../configs/shapes/llama-3.1-8b",
        "--gpu",
    ];
    assert!(printed(&[&simulate, &["h100"]]).contains("H100, simulated from a roofline model"));
    assert_fails(&[&simulate[..], &["H9000"]].concat(), "must be one of L4");
}

#[tokio::test]
#[cfg(unix)]
async fn a_config_from_a_pipe_is_read_once_and_holds() {
    let folder = tempfile::tempdir().unwrap();
    let pipe = folder.path().join("pipe");
    assert!(
        std::process::Command::new("mkfifo")
            .arg(&pipe)
            .status()
            .unwrap()
            .success()
    );
    let flags = [&TINY[..], &["--config", pipe.to_str().unwrap()]].concat();
    let written = pipe.clone();
    std::thread::spawn(|| std::fs::write(written, "[batching]\npolicy = 'serial'"));
    assert!(
        Server::start(&flags)
            .await
            .metrics()
            .await
            .contains("policy=\"serial\"")
    );
}
