//! Times steps of several shapes, for work on the kernels.
//!
//! `cargo run --release -p brim-engine --example step_times -- FOLDER [avx2|cuda] [int8|fp8] [candle]`

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use brim_engine::{DeviceId, InstructionSet, Options, Target};
use brim_step::{BLOCK_TOKENS, Kernels, Precision, Sampling, Step, StepResult};

/// Sequences, new tokens in each, and the positions before them.
const SHAPES: [(usize, usize, usize); 11] = [
    (1, 1, 192),
    (2, 1, 192),
    (4, 1, 192),
    (8, 1, 192),
    (16, 1, 192),
    (32, 1, 192),
    (64, 1, 192),
    (8, 1, 2000),
    (1, 128, 0),
    (4, 128, 0),
    (1, 256, 1792),
];

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let folder = PathBuf::from(arguments.next().context("give a model's folder")?);
    let words: Vec<_> = arguments.collect();
    let has = |name: &str| words.iter().any(|word| word.eq_ignore_ascii_case(name));
    let instruction_set =
        (InstructionSet::available().into_iter()).find(|set| has(&format!("{set:?}")));
    let options = Options {
        target: Target {
            device: Some(if has("cuda") {
                DeviceId::Cuda(0)
            } else {
                DeviceId::Cpu
            }),
            kernels: Some(if has("candle") {
                Kernels::Candle
            } else {
                Kernels::Tuned
            }),
            instruction_set: instruction_set.unwrap_or_else(InstructionSet::widest),
            ..Target::default()
        },
        precision: (Precision::ALL.into_iter().find(|each| has(each.name()))).unwrap_or_default(),
        kv_cache_mib: None,
        max_step_tokens: 512,
        max_sequences: 64,
        random_weights: true,
        dcgm_url: None,
    };
    let mut engine = brim_engine::load(&folder, &options)?;
    let device = engine.handshake().device.clone();
    let peak = device.measured.flops_per_second;
    let bandwidth = device.measured.bytes_per_second;
    println!(
        "{}: {:.0} GFLOP/s, {:.1} GB/s",
        device.name,
        peak / 1e9,
        bandwidth / 1e9
    );

    let mut result = StepResult::default();
    for (sequences, tokens, start) in SHAPES {
        let mut step = Step::default();
        let blocks = (start + tokens).div_ceil(BLOCK_TOKENS) as u32;
        for sequence in 0..sequences as u32 {
            let table: Vec<_> = (sequence * blocks..).take(blocks as usize).collect();
            step.push(start, &vec![100; tokens], &table, Some(Sampling::GREEDY));
        }
        let mut times = Vec::new();
        while times.len() < 3 || times.iter().sum::<f64>() < 0.7 {
            engine
                .run(&step, &mut result)
                .map_err(|error| anyhow!(error))?;
            times.push(result.elapsed.as_secs_f64());
        }
        times.sort_by(f64::total_cmp);
        let median = times[times.len() / 2];
        println!(
            "{sequences:>3} x {tokens:>3} after {start:>4}: {:>7.2} ms (best {:>7.2}), {:>3.0}% of peak",
            median * 1e3,
            times[0] * 1e3,
            100.0 * result.flops as f64 / median / peak
        );
    }
    Ok(())
}
