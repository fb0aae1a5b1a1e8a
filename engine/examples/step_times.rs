//! Times steps of several shapes, for work on the kernels.
//!
//! `cargo run --release -p brim-engine --example step_times -- MODEL [WORD...]`
//!
//! The model is a folder or a .gguf file. A word is an instruction set, a precision, `cuda`, `candle`,
//! `kv8` for an 8-bit KV cache, `real` to read the weights, or a shape to time in place of the usual
//! ones: `32x1@192` is 32 sequences with 1 new token each, after 192 positions.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use brim_engine::{DeviceId, InstructionSet, Options, Target};
use brim_meter::Work;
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

fn parse_shape(word: &str) -> Option<(usize, usize, usize)> {
    let (sequences, rest) = word.split_once('x')?;
    let (tokens, start) = rest.split_once('@').unwrap_or((rest, "0"));
    Some((
        sequences.parse().ok()?,
        tokens.parse().ok()?,
        start.parse().ok()?,
    ))
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let model = PathBuf::from(arguments.next().context("give a model's folder or file")?);
    let words: Vec<_> = arguments.collect();
    let has = |name: &str| words.iter().any(|word| word.eq_ignore_ascii_case(name));
    let mut shapes: Vec<_> = words.iter().filter_map(|word| parse_shape(word)).collect();
    if shapes.is_empty() {
        shapes.extend(SHAPES);
    }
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
        kv_cache_int8: has("kv8"),
        kv_cache_mib: (!has("cuda")).then_some(4096),
        max_step_tokens: shapes.iter().fold(0, |most, s| most.max(s.0 * s.1)),
        max_sequences: shapes.iter().fold(0, |most, s| most.max(s.0)),
        random_weights: !has("real"),
        dcgm_url: None,
    };
    let began = Instant::now();
    let mut engine = brim_engine::load(&model, &options)?;
    println!("loaded in {:.2?}", began.elapsed());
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
    let (shape, capacity) = (engine.handshake().shape, engine.handshake().capacity);
    let pool = shape
        .window
        .map_or(capacity.kv_blocks, |_| capacity.window_blocks);
    for (sequences, tokens, start) in shapes {
        let mut step = Step::default();
        let blocks = (start + tokens).div_ceil(BLOCK_TOKENS) as u32;
        if sequences * blocks as usize > pool {
            println!("{sequences:>3} x {tokens:>3} after {start:>4}: the KV pool is too small");
            continue;
        }
        for sequence in 0..sequences as u32 {
            let table: Vec<_> = (sequence * blocks..).take(blocks as usize).collect();
            // Varied, so that rows go to different experts.
            let token = |at: u32| (sequence * 131 + at) * 7919 % shape.vocabulary as u32;
            let prompt = Vec::from_iter((0..tokens as u32).map(token));
            step.push(start, &prompt, &table, Some(Sampling::GREEDY));
            step.set_own_caches(&shape, sequence);
        }
        let work = Work::of_step(&step, &shape);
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
            "{sequences:>3} x {tokens:>3} after {start:>4}: {:>7.2} ms (best {:>7.2}), {:>3.0}% of peak, {:>3.0}% of bandwidth",
            median * 1e3,
            times[0] * 1e3,
            100.0 * result.flops as f64 / median / peak,
            100.0
                * Work {
                    experts: result.experts,
                    ..work
                }
                .step_bytes(&shape) as f64
                / median
                / bandwidth
        );
    }
    Ok(())
}
