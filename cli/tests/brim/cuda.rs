//! The program as it ships, on the fake CUDA libraries. `scripts/check_cuda` builds those, and runs this.

use std::collections::BTreeSet;
use std::fs;

use brim_grpc::inference_client::InferenceClient;
use brim_grpc::{GenerateRequest, GenerateResponse};
use futures::future::join_all;
use serde_json::Value;
use tempfile::TempDir;

use crate::rig::*;

const MODEL: &str = "../engine/tests/checkpoints/f16-wide-heads";
const COUNTERS: &str =
    "gpm 1 metric3 25 metric2 93 metric5 40 metric10 75 mw 600500 mj 1 bytes 4096 reasons 0";
/// From the CPU's log-probabilities: twice what transformers' own bf16 is from its f32 on this model.
const BF16_ERROR: f32 = 0.25;
/// What FP8 itself costs this model on average. A last-bit difference sends a few numbers to the next FP8
/// value, so single tokens scatter as widely between two right FP8 runs as they do from the exact model.
const FP8_MEAN_ERROR: f32 = 0.21;

/// A copy of the libraries, with a state of its own. `engine/emulator/state.h` lists what that may say.
struct Card(TempDir);

impl Card {
    fn new(state: &str) -> Self {
        let card = Self(tempfile::tempdir().unwrap());
        let built = std::env::var("FAKE_CUDA").expect("scripts/check_cuda runs these tests");
        for library in [
            "libcuda.so.1",
            "libcublas.so",
            "libcublasLt.so",
            "libnvidia-ml.so.1",
        ] {
            fs::copy(format!("{built}/{library}"), card.0.path().join(library)).unwrap();
        }
        std::os::unix::fs::symlink("libcuda.so.1", card.0.path().join("libcuda.so")).unwrap();
        card.forget_calls();
        card.stage(state);
        card
    }

    fn stage(&self, state: &str) {
        let new = self.0.path().join("new");
        fs::write(&new, format!("{state} {COUNTERS}")).unwrap();
        fs::rename(new, self.0.path().join("state")).unwrap();
    }

    fn forget_calls(&self) {
        fs::write(self.0.path().join("calls"), "").unwrap();
    }

    /// Kernels, products and graphs, in the order of their launches.
    fn calls(&self) -> Vec<String> {
        let calls = fs::read_to_string(self.0.path().join("calls")).unwrap();
        calls.lines().map(Into::into).collect()
    }

    fn libraries(&self) -> (&str, &str) {
        ("LD_LIBRARY_PATH", self.0.path().to_str().unwrap())
    }

    async fn serve(&self, config: &str, flags: &[&str]) -> Server {
        let path = self.0.path().join("brim.toml");
        fs::write(&path, config).unwrap();
        let own = ["--model", MODEL, "--config", path.to_str().unwrap()];
        let variables = [
            self.libraries(),
            ("BRIM_DEVICE", "cuda"),
            ("BRIM_KV_CACHE_MIB", "8"),
        ];
        Server::start_with(&[&own, flags].concat(), &variables).await
    }

    /// Whether it succeeded, and what it printed and logged.
    fn run(&self, arguments: &[&str]) -> (bool, String, String) {
        let output = brim(arguments).envs([self.libraries()]).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        (
            output.status.success(),
            text(output.stdout),
            text(output.stderr),
        )
    }
}

/// Prompts from one token to several blocks, so that steps mix them with decodes.
fn requests() -> Vec<GenerateRequest> {
    let prompt = |len: u32| Vec::from_iter((1..=len).map(|index| index * len % 101));
    [1, 7, 18, 40, 75, 130]
        .map(|len| greedy(&prompt(len), 12))
        .into()
}

async fn answers(server: &Server, requests: &[GenerateRequest]) -> Vec<GenerateResponse> {
    join_all(
        requests
            .iter()
            .map(|request| server.generate(request.clone())),
    )
    .await
}

/// For each token, its difference from the CPU in log-probability, or in how far it is from the best.
/// The CPU is given each token as it was answered, so a near tie that went the other way doesn't count.
async fn errors_against_cpu(
    flags: &[&str],
    requests: &[GenerateRequest],
    found: &[GenerateResponse],
) -> Vec<f32> {
    let (cpu, mut errors) = (
        Server::start(&[&["--model", MODEL], flags].concat()).await,
        Vec::new(),
    );
    for (request, found) in requests.iter().zip(found) {
        assert_eq!(found.logprobs.len(), request.max_tokens.unwrap() as usize);
        let mut known = request.prompt_token_ids.clone();
        for chosen in found
            .logprobs
            .iter()
            .map(|entry| entry.chosen.clone().unwrap())
        {
            let top = cpu.generate(greedy(&known, 1)).await.logprobs.remove(0).top;
            let same = top.iter().find(|entry| entry.token_id == chosen.token_id);
            let expected = same.map_or(f32::NEG_INFINITY, |entry| entry.logprob);
            errors.push(
                (expected - chosen.logprob)
                    .abs()
                    .max((top[0].logprob - expected) / 2.0),
            );
            known.push(chosen.token_id);
        }
    }
    errors
}

fn largest(errors: &[f32]) -> f32 {
    errors.iter().copied().fold(0.0, f32::max)
}

fn mean(errors: &[f32]) -> f32 {
    errors.iter().sum::<f32>() / errors.len() as f32
}

async fn error_against_cpu(requests: &[GenerateRequest], found: &[GenerateResponse]) -> f32 {
    largest(&errors_against_cpu(&[], requests, found).await)
}

fn assert_nothing_was_refused(server: &Server) {
    let log = server.log.lock().unwrap();
    assert!(!log.contains("fake CUDA"), "{log}");
}

#[test]
fn the_check_passes_and_launches_every_kernel_that_there_is() {
    // Ada has FP8, but no kernels that apply its scales.
    let (hopper, ada) = (Card::new(""), Card::new("capability 89"));
    for card in [&hopper, &ada] {
        let (passed, printed, log) = card.run(&["check", "--device=cuda", "--json"]);
        assert!(passed && !log.contains("fake CUDA"), "{printed}{log}");
        let found: Value = serde_json::from_str(&printed).unwrap();
        assert_eq!(found["uses"]["kernels"], "tuned");
        assert_eq!(found["counters"]["sm_occupancy_ratio"]["value"], 0.25);
        assert!(
            ["FP8 product", "8-bit product", "4-bit product", "graphs"]
                .iter()
                .all(|name| printed.contains(name))
        );
    }
    let names = include_str!("../../../engine/kernels/names.txt").lines();
    let launched = BTreeSet::from_iter(ada.calls());
    assert_eq!(
        Vec::from_iter(names.filter(|name| !launched.contains(*name))),
        [""; 0]
    );
    assert!(hopper.calls().contains(&"scaled_fp8_gemm".into()));
}

#[tokio::test]
async fn mixed_and_graphed_steps_give_the_cpus_answers_at_each_precision() {
    for (state, precision, product, most) in [
        ("", "exact", "gemm", BF16_ERROR),
        ("", "int8", "multiply_bytes", 2.0 * BF16_ERROR),
        ("", "int4", "multiply_nibbles", 2.0 * BF16_ERROR),
        ("", "fp8", "scaled_fp8_gemm", FP8_MEAN_ERROR),
        ("no_outer_scales 1", "fp8", "scale_products", FP8_MEAN_ERROR),
    ] {
        let (card, flags) = (Card::new(state), ["--precision", precision]);
        let server = card
            .serve(
                "[batching]\npolicy = 'fixed'\nmax_step_tokens = 100",
                &flags,
            )
            .await;
        card.forget_calls();
        let found = answers(&server, &requests()).await;
        let calls = card.calls();
        assert!(calls.contains(&"graph".into()));
        assert!(calls.iter().any(|call| call.starts_with(product)));
        // A mixed step launches attention twice in a layer: for its decodes, and for its prompts.
        let attention: Vec<_> = calls
            .iter()
            .filter(|call| *call != "merge_splits")
            .collect();
        assert!(
            attention
                .windows(2)
                .any(|two| two[0].starts_with("attend") && two[0] == two[1])
        );
        assert!(
            server
                .log
                .lock()
                .unwrap()
                .contains("tuned kernels run on Emulated GPU")
        );
        assert_nothing_was_refused(&server);
        drop(server);
        let errors = errors_against_cpu(&flags, &requests(), &found).await;
        let (error, mean) = (largest(&errors), mean(&errors));
        println!("{precision} {state}: within {error} of the CPU, and {mean} on average");
        assert!(if precision == "fp8" {
            mean < most
        } else {
            error < most
        });
    }
}

#[tokio::test]
async fn steps_with_draft_tokens_are_graphs_and_change_no_answer() {
    let card = Card::new("");
    let server = card.serve("[engine]\ndeterministic = true", &[]).await;
    // Once a greedy answer is part of the prompt, the next one often quotes it.
    let mut prompt = vec![5];
    prompt.extend(server.generate(greedy(&prompt, 150)).await.token_ids);
    let quoting = [greedy(&prompt, 80)];
    let steps = server.metric("step_tokens_count").await;
    card.forget_calls();
    let found = answers(&server, &quoting).await;
    let steps = (server.metric("step_tokens_count").await - steps) as usize;
    let graphs = card.calls().iter().filter(|call| *call == "graph").count();
    println!("80 tokens in {steps} steps, with {graphs} graphs");
    assert!(steps < 70 && graphs + 6 >= steps);
    assert_nothing_was_refused(&server);
    drop(server);

    let config = "[engine]\ndeterministic = true\ngraphs = false\n[batching]\nspeculation = false";
    card.forget_calls();
    let plain = answers(&card.serve(config, &[]).await, &quoting).await;
    assert!(!card.calls().contains(&"graph".into()));
    assert_eq!(found[0].logprobs, plain[0].logprobs);
    assert!(error_against_cpu(&quoting, &found).await < BF16_ERROR);
}

#[tokio::test]
async fn a_pool_past_four_gib_serves_in_the_proxys_own_process() {
    let card = Card::new("");
    let server = card
        .serve("", &["--kv-cache-mib=10000", "--engine-process=same"])
        .await;
    let found = answers(&server, &requests()).await;
    assert_nothing_was_refused(&server);
    drop(server);
    assert!(error_against_cpu(&requests(), &found).await < BF16_ERROR);
}

#[tokio::test]
async fn each_failure_at_start_up_ends_in_a_fallback_that_says_why() {
    let (cpu, gpu) = (
        "tuned kernels run on CPU",
        "tuned kernels run on Emulated GPU",
    );
    for (state, engine, device, runs, why) in [
        ("cards 0", "", "auto", cpu, "CUDA found no usable card"),
        ("capability 75", "", "auto", cpu, "compute capability 7.5"),
        (
            "driver 12080",
            "",
            "auto",
            cpu,
            "the driver is for CUDA 12.8",
        ),
        (
            "bad_kernel 1",
            "",
            "cuda",
            cpu,
            "the norm kernel failed its self-test",
        ),
        ("allocation_mib 7", "", "cuda", cpu, "out of memory"),
        ("blas_memory 1", "", "cuda", cpu, "ALLOC_FAILED"),
        (
            "batch_variant 1",
            "deterministic = true",
            "cuda",
            cpu,
            "depends on its batch",
        ),
        (
            "capture 1",
            "",
            "cuda",
            gpu,
            "graphs are off: a capture failed",
        ),
        (
            "graph_memory 1",
            "",
            "cuda",
            gpu,
            "graphs are off: a capture failed",
        ),
        (
            "replay 1",
            "",
            "cuda",
            gpu,
            "graphs are off: a replay differed",
        ),
    ] {
        let card = Card::new(state);
        let server = card
            .serve(&format!("[engine]\n{engine}"), &["--device", device])
            .await;
        let (found, log) = (
            answers(&server, &requests()[..3]).await,
            server.log.lock().unwrap().clone(),
        );
        let said: Vec<_> = log.lines().filter(|line| line.contains(why)).collect();
        assert!(said.len() == 1 && said[0].contains(runs), "{state}: {log}");
        let page = server.get("/").await;
        assert!(page.contains(runs) && page.contains(why), "{state}");
        drop(server);
        assert!(
            error_against_cpu(&requests(), &found).await < BF16_ERROR,
            "{state}"
        );
    }
}

#[test]
fn what_was_asked_for_by_name_is_refused_and_not_replaced() {
    let serve = [
        "serve",
        "--model",
        MODEL,
        "--http=127.0.0.1:0",
        "--grpc=127.0.0.1:0",
        "--device=cuda",
    ];
    for (state, flags, words) in [
        ("cards 0", &[][..], "there is no cuda:0"),
        ("capability 75", &["--kernels=tuned"], "bf16 needs 8.0"),
        (
            "capability 80",
            &["--kernels=tuned", "--precision=fp8"],
            "FP8 needs 8.9",
        ),
        ("", &["--kernels=candle"], "--features candle-cuda"),
        ("", &["--kv-cache-mib=20000"], "lower it"),
    ] {
        let (passed, _, log) = Card::new(state).run(&[&serve, flags].concat());
        assert!(!passed && log.contains(words), "{log}");
    }
    let (passed, printed, _) = Card::new("replay 1").run(&["check", "--device=cuda"]);
    assert!(
        !passed
            && printed
                .lines()
                .any(|line| line.contains("graphs") && line.contains("FAILED"))
    );
}

#[tokio::test]
async fn a_head_size_with_no_kernel_falls_back_and_a_mig_slice_is_found() {
    let card = Card::new("mig 1 slice_bytes 512");
    let mut config: Value =
        serde_json::from_slice(&fs::read(format!("{MODEL}/config.json")).unwrap()).unwrap();
    config["head_dim"] = 48.into();
    fs::write(card.0.path().join("config.json"), config.to_string()).unwrap();
    let flags = [
        "--random-weights",
        "--device=cuda",
        "--model",
        card.libraries().1,
    ];
    let server = Server::start_with(&flags, &[card.libraries()]).await;
    let log = server.log.lock().unwrap().clone();
    assert!(
        log.contains("run on CPU") && log.contains("head_dim is 48"),
        "{log}"
    );
    drop(server);

    let server = card.serve("", &[]).await;
    server.until_metrics_have("brim_memory_used_bytes{").await;
    assert_eq!(server.metric("memory_used_bytes").await, 512.0);
    assert!(!server.metrics().await.contains("brim_power_watts{"));
}

#[tokio::test]
async fn each_failure_in_mid_stream_ends_in_the_undisturbed_answer() {
    for (state, restarts, logged) in [
        ("lost 1", 1.0, "lost the engine"),
        ("blas_memory 1 capture 1", 1.0, "lost the engine"),
        ("capture 1", 0.0, "graphs are off from now on"),
        ("graph_memory 1", 0.0, "graphs are off from now on"),
        ("replay 1", 0.0, "graphs are off from now on"),
    ] {
        let card = Card::new("");
        let config =
            "[engine]\ndeterministic = true\n[batching]\npolicy = 'fixed'\nprefix_cache = false";
        let server = card.serve(config, &["--max-sequences=64"]).await;
        let mut long = greedy(&[3, 4, 5], 200);
        (long.temperature, long.seed) = (Some(1.0), Some(1));
        let undisturbed = server.generate(long.clone()).await.token_ids;
        let mut client = InferenceClient::connect(server.grpc.replace("grpc:", "http:"))
            .await
            .unwrap();
        let mut stream = client.generate_stream(long).await.unwrap().into_inner();
        let mut tokens = stream.message().await.unwrap().unwrap().token_ids;

        card.stage(state);
        // A size of step that has no graph yet.
        let newcomers = vec![greedy(&[9], 6); 20];
        let mending = async {
            while !server.log.lock().unwrap().contains(logged) {
                tokio::time::sleep(std::time::Duration::from_millis(5)).await;
            }
            card.stage("");
        };
        let both = futures::future::join(answers(&server, &newcomers), mending);
        let (others, ()) = tokio::time::timeout(std::time::Duration::from_secs(120), both)
            .await
            .expect(state);
        while let Some(message) = stream.message().await.unwrap() {
            tokens.extend(message.token_ids);
        }
        assert_eq!(tokens, undisturbed, "{state}");
        let alone = server.generate(newcomers[0].clone()).await.token_ids;
        assert!(
            others.iter().all(|other| other.token_ids == alone),
            "{state}"
        );
        assert_eq!(
            server.metric("engine_restarts_total").await,
            restarts,
            "{state}"
        );
    }
}
