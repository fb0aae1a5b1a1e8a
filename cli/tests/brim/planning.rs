//! Plans and audits, through the binary.

use std::io::{BufRead, BufReader, Write};

use crate::rig::*;

const LLAMA: [&str; 2] = ["--model", "../configs/shapes/llama-3.1-8b"];

#[test]
fn a_plan_takes_its_devices_from_a_file_and_says_what_is_wrong_with_one() {
    let folder = tempfile::tempdir().unwrap();
    let [trace, devices, page] = ["trace.csv", "devices.toml", "plan.html"]
        .map(|name| folder.path().join(name).display().to_string());
    let rows = (0..600).map(|i| format!("2026-12-01 10:{:02}:{:02},500,20\n", i / 60, i % 60));
    std::fs::write(
        &trace,
        format!(
            "TIMESTAMP,ContextTokens,GeneratedTokens\n{}",
            rows.collect::<String>()
        ),
    )
    .unwrap();
    let plan = [&["plan", "--trace", &trace][..], &LLAMA].concat();

    let text = printed(&[
        &plan,
        &[
            "--devices",
            "../configs/devices.toml",
            "--today",
            "h100",
            "--replicas",
            "3",
            "--html",
            &page,
        ],
    ]);
    assert!(
        text.starts_with("Today's 3 × H100 (roofline model) can absorb")
            && text
                .contains("2 × Another card, at $0.900 an hour (roofline model, configured price)"),
        "{text}"
    );
    assert!(
        std::fs::read_to_string(page)
            .unwrap()
            .contains("Nameplate kW")
    );
    for (file, words) in [
        ("[[devices]]\ntflops = 100", "number 1: give it one of"),
        (
            "[[devices]]\ngpus = 'L4'",
            "nearest valid key is devices.gpu",
        ),
    ] {
        std::fs::write(&devices, file).unwrap();
        assert_fails(&[&plan[..], &["--devices", &devices]].concat(), words);
    }
    assert_fails(
        &[
            &plan[..],
            &[
                "--profile",
                "../loadtest/planner/tests/fixtures/profile-1.json",
            ],
        ]
        .concat(),
        "another shape",
    );
}

#[test]
fn an_audit_only_reads_metrics_and_outlasts_a_server_that_goes_away() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        let mut counts = [0, 0];
        for stream in listener.incoming().map(Result::unwrap) {
            let request: Vec<_> = BufReader::new(&stream)
                .lines()
                .map(Result::unwrap)
                .take_while(|line| !line.is_empty())
                .collect();
            // The exporter is read by another client.
            let count = &mut counts[usize::from(request.iter().any(|line| line.contains("ureq")))];
            *count += 1;
            let (tokens, joules) = (if *count <= 2 { 900 } else { 7 }, 1000 * *count);
            let page = format!(
                "vllm:prompt_tokens_total {tokens}\nvllm:generation_tokens_total {tokens}\nvllm:num_requests_running 1\n\
                 DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION{{gpu=\"1\"}} {joules}\nDCGM_FI_PROF_SM_OCCUPANCY{{gpu=\"0\"}} 0.5\n\
                 DCGM_FI_PROF_SM_OCCUPANCY{{gpu=\"1\"}} 0.25\n"
            );
            if request[0].starts_with("GET /metrics ") && *count != 5 {
                let _ = write!(
                    &stream,
                    "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n{page}"
                );
            }
        }
    });
    let flags = [
        "audit",
        "--json",
        "--seconds",
        "3",
        "--gpu",
        "H100",
        "--devices",
        "2",
        "--gpu-index",
        "1",
        "--url",
        &url,
        "--dcgm-url",
        &url,
    ];
    let audit = json(&[&flags, &LLAMA]);
    assert!(
        audit["device"] == "2 × H100"
            && audit["measured"]["sm_occupancy"] == 0.25
            && audit["energy_source"] == "measured",
        "{audit}"
    );
    assert!(
        audit["measured"]["completion_tokens"] == 7 && audit["measured"]["restarts"] == 1,
        "{audit}"
    );
}
