//! Whole forward passes through the CUDA binding and the kernels, on the fake libraries.

use brim_engine::{DeviceId, InstructionSet, Options, Target};
use brim_meter::Work;
use brim_step::*;

use crate::rig::*;
use crate::steps::differences;

const FAST: Target = Target {
    device: Some(DeviceId::Cuda(0)),
    kernels: Some(Kernels::Tuned),
    instruction_set: InstructionSet::Portable,
    threads: 1,
    deterministic: false,
    graphs: true,
};
const DETERMINISTIC: Target = Target {
    deterministic: true,
    ..FAST
};

#[test]
fn every_checkpoint_is_within_twice_the_error_of_transformers_own_bf16() {
    for folder in CHECKPOINTS.map(folder) {
        let mut engine = brim_engine::load(&folder, &options(FAST)).unwrap();
        let error = error_against_transformers(&mut *engine, &folder);
        let theirs = read_json(&folder.join("reference.json"))["bf16_error"]
            .as_f64()
            .unwrap() as f32;
        println!("{folder:?}: {error}, against {theirs}");
        assert!(error <= 2.0 * theirs);
        assert_flops_match_torch(&mut *engine, &folder);
    }
}

#[test]
fn deterministic_output_does_not_depend_on_the_batch() {
    let folder = folder("f16-wide-heads");
    for precision in Precision::ALL {
        assert_eq!(
            differences(&folder, precision, DETERMINISTIC, DETERMINISTIC, 3),
            0
        );
    }
    assert!(differences(&folder, Precision::Exact, FAST, FAST, 2) > 0);
}

#[test]
fn embeddings_and_scores_match_sentence_transformers_to_the_rounding_of_bf16() {
    crate::pooling::assert_all_match(FAST, 0.05);
    crate::pooling::assert_independent_of_the_batch(DETERMINISTIC, Precision::Exact);
}

#[test]
fn deterministic_output_holds_with_experts_windows_and_states() {
    for folder in ["gemma4-moe", "gpt-oss-mxfp4", "qwen3.5-moe"].map(folder) {
        assert_eq!(
            differences(&folder, Precision::Exact, DETERMINISTIC, DETERMINISTIC, 2),
            0
        );
    }
    crate::families::assert_saved_states_resume_exactly(DETERMINISTIC);
}

#[test]
fn a_replayed_graph_equals_a_direct_run_and_reports_its_padding() {
    let mut engine = brim_engine::load(&folder("bf16-tied"), &options(FAST)).unwrap();
    let shape = engine.handshake().shape;
    let decodes = |tokens: &[TokenId]| {
        let mut step = Step::default();
        (0..)
            .zip(tokens)
            .for_each(|(block, &token)| step.push(0, &[token], &[block], Some(SCORED)));
        step
    };
    let direct = run(&mut *engine, &decodes(&[1, 2, 3, 4, 5, 6, 7, 8]));
    // The second step of a size is captured, and later ones reuse its graph with other rows.
    let captured = run(&mut *engine, &decodes(&[8, 7, 6, 5, 4, 3, 2]));
    let replayed = run(&mut *engine, &decodes(&[4, 5, 6, 7, 8]));
    assert!(captured.sampled.iter().eq(direct.sampled[1..].iter().rev()));
    assert_eq!(replayed.sampled, direct.sampled[3..]);

    let row = Work::of_chunk(&decodes(&[1]).chunks[0]).flops(&shape);
    let counts = [direct, captured, replayed].map(|result| (result.flops, result.padding_flops));
    assert_eq!(counts, [(8 * row, 0), (7 * row, row), (5 * row, 3 * row)]);
}

#[test]
fn steps_with_draft_tokens_are_replayed_as_graphs_and_equal_direct_runs() {
    let load = |graphs| {
        brim_engine::load(
            &folder("qwen3"),
            &options(Target {
                graphs,
                ..DETERMINISTIC
            }),
        )
        .unwrap()
    };
    let (mut replaying, mut direct) = (load(true), load(false));
    let mut starts = [0; 3];
    // All are padded to eight rows, however the drafts fall.
    for drafts in [[1, 0, 3], [0, 4, 0], [2, 0, 0], [0, 0, 5]] {
        let mut step = Step::default();
        for ((first, start), drafts) in (0..).step_by(2).zip(&mut starts).zip(drafts) {
            step.push(*start, &[first + 3], &[first, first + 1], Some(SCORED));
            step.add_drafts(&[9, 8, 7, 6, 5][..drafts]);
            *start += 1 + drafts;
        }
        let [replayed, expected] =
            [&mut replaying, &mut direct].map(|engine| run(&mut **engine, &step));
        assert_eq!(
            (replayed.sampled, replayed.flops),
            (expected.sampled, expected.flops)
        );
    }
}

#[test]
fn a_pool_past_four_gib_is_addressed_correctly() {
    let folder = folder("f16-wide-heads");
    let large = Options {
        kv_cache_mib: Some(13 << 10),
        ..options(FAST)
    };
    let mut engine = brim_engine::load(&folder, &large).unwrap();
    let Handshake {
        shape, capacity, ..
    } = engine.handshake().clone();
    // With 32-bit offsets, these blocks of a layer would be one and the same.
    let apart = (4 << 30) / (BLOCK_TOKENS * shape.kv_bytes_per_position() / shape.layers);
    assert!(apart + 2 < capacity.kv_blocks);
    let tables =
        [0, apart, capacity.kv_blocks - 2].map(|first| [first as BlockId, first as BlockId + 1]);
    let answers = |engine: &mut dyn Engine, tables: [[BlockId; 2]; 3]| {
        [(0, 20), (20, 1)].map(|(start, count)| {
            let mut step = Step::default();
            for (token, table) in (1..).zip(&tables) {
                step.push(start, &vec![token; count], table, Some(SCORED));
            }
            run(engine, &step).sampled
        })
    };
    assert_eq!(
        answers(&mut *engine, tables),
        answers(&mut *engine, [[2, 3], [4, 5], [6, 7]])
    );
}

#[test]
fn the_host_is_free_while_a_step_runs() {
    let mut engine = brim_engine::load(&folder("bf16-tied"), &options(FAST)).unwrap();
    let (mut step, mut result, mut calls) = (Step::default(), StepResult::default(), 0);
    step.push(0, &[1, 2, 3], &[0], Some(SCORED));
    engine
        .run_overlapped(&step, &mut result, &mut || calls += 1)
        .unwrap();
    assert_eq!(
        (calls, result.sampled),
        (1, run(&mut *engine, &step).sampled)
    );
}

#[test]
fn the_pool_sizes_itself_and_bad_logits_fail_only_their_sequence() {
    let copy = crate::checkpoints::poisoned();
    let mut engine = brim_engine::load(
        copy.path(),
        &Options {
            kv_cache_mib: None,
            ..options(Target {
                device: Some(DeviceId::Cuda(1)),
                ..FAST
            })
        },
    )
    .unwrap();
    // The second emulated card has 64 MiB to spare, and a block takes 2 KiB.
    assert!((32_000..32_768).contains(&engine.handshake().capacity.kv_blocks));
    let prompt = [1, 2, crate::checkpoints::POISON];
    assert_eq!(run_alone(&mut *engine, 0, &prompt, SCORED), None);
    crate::checkpoints::assert_bad_logits_fail_only_their_sequence(DETERMINISTIC);
}

#[test]
fn the_check_passes_and_explains_every_missing_counter() {
    let check = brim_engine::check(FAST, None).unwrap();
    // With room to spare, since a card rounds a little differently. Graphs must be exact.
    assert!(
        check.kernels.iter().all(|k| k.error <= k.tolerance / 2.0),
        "{:?}",
        check.kernels
    );
    assert!(check.device.measured.bytes_per_second > 0.0 && check.device.rated.is_none());
    assert!(check.counters.len() == 8 && check.counters.iter().all(|(_, value)| value.is_err()));
}
