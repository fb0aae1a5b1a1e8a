use std::path::{Path, PathBuf};

use brim_engine::{DeviceId, InstructionSet, Options, Target};
use brim_meter::Work;
use brim_step::*;
use serde_json::Value;

pub const CHECKPOINTS: [&str; 23] = [
    "bf16-tied",
    "f16-wide-heads",
    "f32-sharded",
    "gemma3",
    "gemma4",
    "gemma4-moe",
    "gemma4-unified",
    "gpt-oss",
    "gpt-oss-mxfp4",
    "granite",
    "granite-moe",
    "ministral3",
    "mistral",
    "mixtral",
    "phi3",
    "qwen2",
    "qwen2-yarn",
    "qwen3",
    "qwen3-moe",
    "qwen3.5",
    "qwen3.5-moe",
    "seed-oss",
    "smollm3",
];

pub const SCORED: Sampling = Sampling {
    logprobs: Some(MAX_TOP_LOGPROBS as u8),
    ..Sampling::GREEDY
};

pub fn folder(checkpoint: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/checkpoints")
        .join(checkpoint)
}

pub fn cpu(instruction_set: InstructionSet, threads: usize) -> Target {
    Target {
        device: Some(DeviceId::Cpu),
        kernels: Some(Kernels::Tuned),
        instruction_set,
        threads,
        ..Target::default()
    }
}

pub fn options(target: Target) -> Options {
    Options {
        target,
        precision: Default::default(),
        kv_cache_int8: false,
        kv_cache_mib: Some(8),
        max_step_tokens: 256,
        max_sequences: 32,
        random_weights: false,
        dcgm_url: None,
    }
}

pub fn load(folder: &Path) -> anyhow::Result<Box<dyn Engine>> {
    brim_engine::load(folder, &options(cpu(InstructionSet::widest(), 1)))
}

pub fn run(engine: &mut dyn Engine, step: &Step) -> StepResult {
    let mut result = StepResult::default();
    engine.run(step, &mut result).unwrap();
    result
}

/// Runs one chunk of a sequence that has the pool to itself.
pub fn run_alone(
    engine: &mut dyn Engine,
    start: usize,
    tokens: &[TokenId],
    sampling: Sampling,
) -> Option<Sampled> {
    let mut step = Step::default();
    step.push(start, tokens, &Vec::from_iter(0..16), Some(sampling));
    step.set_own_caches(&engine.handshake().shape, 0);
    run(engine, &step).sampled[0]
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

/// The largest difference from transformers in a top token's log-probability.
pub fn error_against_transformers(engine: &mut dyn Engine, folder: &Path) -> f32 {
    let mut worst = 0.0_f32;
    for case in read_json(&folder.join("reference.json"))["cases"]
        .as_array()
        .unwrap()
    {
        let mut tokens: Vec<TokenId> = serde_json::from_value(case["prompt"].clone()).unwrap();
        let steps: Vec<Vec<(TokenId, f32)>> =
            serde_json::from_value(case["steps"].clone()).unwrap();
        let mut start = 0;
        for expected in steps {
            let found = run_alone(engine, start, &tokens, SCORED).unwrap();
            for &(token, logprob) in &expected {
                let same = found.top.iter().find(|scored| scored.token == token);
                worst = worst
                    .max(same.map_or(f32::INFINITY, |scored| (scored.logprob - logprob).abs()));
            }
            start += tokens.len();
            tokens = vec![expected[0].0];
        }
    }
    worst
}

/// The meter's FLOPs for a prompt must be torch's less the masked pairs. It gives that prompt's step.
pub fn assert_meter_matches_torch(shape: &ModelShape, folder: &Path) -> Step {
    let (costs, mut step) = (shape.costs(), Step::default());
    step.push(
        0,
        &Vec::from_iter((0..150).map(|at| at % 101)),
        &Vec::from_iter(0..10),
        Some(SCORED),
    );
    step.set_own_caches(shape, 0);
    let masked =
        |window: usize| 150 * 150 - (1..=150).map(|reach| window.min(reach)).sum::<usize>();
    let masked = costs.full.pair_flops * masked(150)
        + costs.windowed.pair_flops * masked(shape.window.unwrap_or(0));
    let counted = read_json(&folder.join("reference.json"))["flops_of_150_tokens"]
        .as_u64()
        .unwrap()
        - masked as u64;
    // torch's convolution also runs over the padding after the last position.
    let slack = if costs.state_bytes > 0 {
        counted / 1000
    } else {
        0
    };
    let ours = Work::of_step(&step, shape).flops(shape);
    assert!(
        ours.abs_diff(counted) <= slack,
        "{folder:?}: {ours}, not {counted}"
    );
    step
}

/// So must the FLOPs that the kernels report.
pub fn assert_flops_match_torch(engine: &mut dyn Engine, folder: &Path) {
    let shape = engine.handshake().shape;
    let step = assert_meter_matches_torch(&shape, folder);
    assert_eq!(
        run(engine, &step).flops,
        Work::of_step(&step, &shape).flops(&shape),
        "{folder:?}"
    );
}
