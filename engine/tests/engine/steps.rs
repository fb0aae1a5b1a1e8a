use std::path::Path;

use brim_engine::{InstructionSet, Options, Target};
use brim_meter::Work;
use brim_step::*;
use fastrand::Rng;

use crate::rig::*;

const LEN: usize = 100;

fn sampling(sequence: usize) -> Sampling {
    Sampling {
        temperature: (sequence % 2) as f32,
        top_p: 0.9,
        seed: sequence as u64,
        ..SCORED
    }
}

/// Runs the sequences together in random chunks on shuffled blocks, and gives each sample with its
/// sequence and position.
fn run_ragged(
    engine: &mut dyn Engine,
    sequences: &[Vec<TokenId>],
    random: &mut Rng,
) -> Vec<(usize, usize, Sampled)> {
    let Handshake {
        shape, capacity, ..
    } = engine.handshake().clone();
    let pool = shape
        .window
        .map_or(capacity.kv_blocks, |_| capacity.window_blocks);
    let mut blocks = Vec::from_iter(0..pool as BlockId);
    random.shuffle(&mut blocks);
    let (mut done, mut samples) = (vec![0; sequences.len()], Vec::new());
    while done.iter().any(|&done| done < LEN) {
        let (mut step, mut wanted) = (Step::default(), Vec::new());
        for (index, table) in blocks
            .chunks(LEN.div_ceil(BLOCK_TOKENS))
            .enumerate()
            .take(sequences.len())
        {
            let count = [0, 1, 1, 1, 2, 5, 16, 31][random.usize(..8)]
                .min(LEN - done[index])
                .min(256 - step.tokens.len());
            if count > 0 {
                let sampling = (random.u8(..4) > 0).then(|| sampling(index));
                step.push(
                    done[index],
                    &sequences[index][done[index]..][..count],
                    table,
                    sampling,
                );
                step.set_own_caches(&shape, index as StateId);
                done[index] += count;
                let drafts = usize::from(
                    sampling.is_some() && wanted.len() + 3 + sequences.len() - index <= 32,
                ) * random.usize(..count.min(4));
                step.chunks.last_mut().unwrap().drafts = drafts;
                wanted.extend(
                    (done[index] - 1 - drafts..done[index])
                        .filter(|_| sampling.is_some())
                        .map(|position| (index, position)),
                );
            }
        }
        if !step.chunks.is_empty() {
            let result = run(engine, &step);
            let work = Work::of_step(&step, &engine.handshake().shape);
            assert_eq!(
                result.flops,
                work.flops(&engine.handshake().shape),
                "the engine's own count differs"
            );
            samples.extend(
                wanted
                    .into_iter()
                    .zip(result.sampled)
                    .map(|((i, p), s)| (i, p, s.unwrap())),
            );
        }
    }
    samples
}

/// How many samples differ between `count` sequences decoded alone and the same in ragged batches.
pub fn differences(
    folder: &Path,
    precision: Precision,
    alone_on: Target,
    together_on: Target,
    count: usize,
) -> usize {
    let (mut random, options) = (Rng::with_seed(1), |target| Options {
        precision,
        ..options(target)
    });
    let sequences: Vec<Vec<_>> = (0..count)
        .map(|_| (0..LEN).map(|_| random.u32(..101)).collect())
        .collect();
    let mut engine = brim_engine::load(folder, &options(together_on)).unwrap();
    let together = run_ragged(&mut *engine, &sequences, &mut random);

    let mut engine = brim_engine::load(folder, &options(alone_on)).unwrap();
    let mut alone = Vec::new();
    for (index, tokens) in sequences.iter().enumerate() {
        let decode =
            |at: usize| run_alone(&mut *engine, at, &tokens[at..=at], sampling(index)).unwrap();
        alone.push(Vec::from_iter((0..LEN).map(decode)));
    }
    together
        .iter()
        .filter(|(index, position, sampled)| *sampled != alone[*index][*position])
        .count()
}

#[test]
fn output_is_bit_for_bit_the_same_however_it_is_batched() {
    let assert_same = |checkpoint, set, precision, count| {
        let found = differences(
            &folder(checkpoint),
            precision,
            cpu(set, 1),
            cpu(set, 3),
            count,
        );
        assert_eq!(found, 0, "{checkpoint} on {set:?}, {precision:?}");
    };
    for checkpoint in CHECKPOINTS {
        assert_same(checkpoint, InstructionSet::widest(), Precision::Exact, 16);
    }
    for set in InstructionSet::available() {
        for precision in [
            Precision::Exact,
            Precision::Int8,
            Precision::Bf16,
            Precision::Int16,
        ] {
            assert_same("f16-wide-heads", set, precision, 32);
            assert_same("gemma4-moe", set, precision, 8);
            assert_same("qwen3.5-moe", set, precision, 8);
        }
    }
}

#[test]
fn four_bits_with_an_eight_bit_kv_cache_pass_the_start_up_test_of_batch_invariance() {
    for set in InstructionSet::available() {
        let options = Options {
            precision: Precision::Int4,
            kv_cache_int8: true,
            ..options(Target {
                deterministic: true,
                ..cpu(set, 2)
            })
        };
        let engine = brim_engine::load(&folder("mistral"), &options).unwrap();
        let handshake = engine.handshake();
        assert!(handshake.shape.kv_int8 && !handshake.device.execution.is_fallback);
    }
}

#[test]
fn a_prompt_scored_at_once_equals_one_read_token_by_token() {
    let mut engine = load(&folder("mistral")).unwrap();
    let (mut tokens, mut expected) = (vec![5], Vec::new());
    for at in 0..30 {
        let next = run_alone(&mut *engine, at, &tokens[at..], SCORED)
            .unwrap()
            .top[at % 7];
        tokens.push(next.token);
        expected.push(next);
    }
    let mut step = Step::default();
    step.push(0, &tokens[..30], &[20, 21], Some(SCORED));
    step.set_own_caches(&engine.handshake().shape, 0);
    step.score(30, Some(tokens[30]));
    let found = run(&mut *engine, &step).sampled;
    assert_eq!(
        Vec::from_iter(found.iter().map(|s| s.unwrap().chosen)),
        expected
    );
}

#[test]
fn sampled_tokens_follow_the_models_probabilities() {
    let mut engine = load(&folder("bf16-tied")).unwrap();
    let top = run_alone(&mut *engine, 0, &[5], SCORED).unwrap().top;
    let (temperature, top_k, draws) = (2.0, 4, 4000);
    let mut counts = [0.0; 4];
    for seed in 0..draws {
        let sampling = Sampling {
            temperature,
            top_k,
            seed,
            ..Sampling::GREEDY
        };
        let token = run_alone(&mut *engine, 0, &[5], sampling)
            .unwrap()
            .chosen
            .token;
        counts[top.iter().position(|scored| scored.token == token).unwrap()] += 1.0;
    }
    let weights = top.map(|scored| (scored.logprob / temperature).exp());
    for (count, weight) in counts.iter().zip(weights) {
        let expected = weight / weights[..4].iter().sum::<f32>();
        assert!(
            (count / draws as f32 - expected).abs() < 0.025,
            "{counts:?}"
        );
    }
}

#[test]
fn temperature_or_top_p_near_zero_is_greedy_with_finite_logprobs() {
    let mut engine = load(&folder("bf16-tied")).unwrap();
    let greedy = run_alone(&mut *engine, 0, &[5, 9], SCORED).unwrap();
    assert!(greedy.top.iter().all(|scored| scored.logprob.is_finite()));
    for (temperature, top_p) in [(1e-40, 1.0), (2e-5, 1.0), (1.0, 1e-30), (100.0, 0.0)] {
        for seed in 0..20 {
            let sampling = Sampling {
                temperature,
                top_p,
                seed,
                ..SCORED
            };
            assert_eq!(run_alone(&mut *engine, 0, &[5, 9], sampling), Some(greedy));
        }
    }
}

#[test]
fn a_step_that_would_reach_outside_the_engines_memory_is_refused() {
    let mut engine = load(&folder("bf16-tied")).unwrap();
    let past_pool = engine.handshake().capacity.kv_blocks as BlockId;
    let step = |start, tokens: &[TokenId], blocks: &[BlockId]| {
        let mut step = Step::default();
        step.push(start, tokens, blocks, None);
        step
    };
    let mut uncovered = step(0, &[1], &[0]);
    uncovered.tokens.push(1);
    let guessing = |drafts| {
        let mut step = Step::default();
        step.push(0, &[1; 40], &[0, 1, 2], Some(SCORED));
        step.chunks[0].drafts = drafts;
        step
    };
    for (step, words) in [
        (guessing(32), "samples 33 rows"),
        (guessing(40), "nothing but drafts"),
        (Step::default(), "0 tokens"),
        (step(0, &[1; 257], &[0; 17]), "257 tokens"),
        (step(0, &[101], &[0]), "vocabulary"),
        (step(0, &[1], &[past_pool]), "pool"),
        (step(16, &[1], &[0]), "room for 16"),
        (step(256, &[1], &[0; 17]), "room for 256"),
        (uncovered, "cover"),
        (step(0, &[1; 17], &[3, 3]), "twice to block 3"),
    ] {
        let error = engine
            .run(&step, &mut StepResult::default())
            .unwrap_err()
            .to_string();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn a_scrambled_step_is_run_or_refused_and_never_breaks_the_engine() {
    let (mut engine, mut random) = (
        load(&folder("bf16-tied")).unwrap(),
        fastrand::Rng::with_seed(1),
    );
    let mut ran = 0;
    for _ in 0..20_000 {
        let mut step = Step::default();
        step.push(14, &[1, 2, 3], &[0, 1], Some(SCORED));
        step.push(0, &[4], &[2], Some(SCORED));
        let number = random
            .choice([0, 1, 2, 3, 4, 16, 255, 256, 1 << 31, usize::MAX])
            .unwrap();
        let real = random
            .choice([0.0, -1.0, 1e-30, 0.5, 1e30, f32::NAN, f32::INFINITY])
            .unwrap();
        let chunk = &mut step.chunks[random.usize(..2)];
        match random.u8(..9) {
            0 => chunk.start = number,
            1 => chunk.tokens.start = number,
            2 => chunk.tokens.end = number,
            3 => chunk.blocks.start = number,
            4 => chunk.blocks.end = number,
            5 => chunk.drafts = number,
            6 => step.blocks[random.usize(..3)] = number as BlockId,
            7 => {
                chunk.sampling = Some(Sampling {
                    temperature: real,
                    top_k: number as u32,
                    ..SCORED
                })
            }
            _ => {
                chunk.sampling = Some(Sampling {
                    temperature: 1.0,
                    top_p: real,
                    logprobs: Some(number as u8),
                    ..SCORED
                })
            }
        }
        match engine.run(&step, &mut StepResult::default()) {
            Ok(()) => ran += 1,
            Err(error) => assert!(error.is::<InvalidStep>(), "{error}"),
        }
    }
    assert!((2000..18_000).contains(&ran), "{ran}");
}
