//! Whole forward passes through the GPU's launch code and kernels, on the emulator.

use brim_engine::{Options, Precision, Target};
use brim_meter::Work;
use brim_step::*;

use crate::rig::*;
use crate::steps::differences;

const FAST: Target = Target::Emulator {
    deterministic: false,
};
const DETERMINISTIC: Target = Target::Emulator {
    deterministic: true,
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
    for precision in [Precision::Exact, Precision::Int8] {
        assert_eq!(
            differences(&folder, precision, DETERMINISTIC, DETERMINISTIC, 3),
            0
        );
    }
    assert!(differences(&folder, Precision::Exact, FAST, FAST, 2) > 0);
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
fn the_pool_sizes_itself_and_bad_logits_fail_only_their_sequence() {
    let copy =
        crate::checkpoints::with_config("bf16-tied", &serde_json::json!({"rms_norm_eps": -1e30}));
    let mut engine = brim_engine::load(
        copy.path(),
        &Options {
            kv_cache_mib: None,
            ..options(FAST)
        },
    )
    .unwrap();
    // The emulated card has 64 MiB to spare, and a block takes 2 KiB.
    assert!((32_000..32_768).contains(&engine.handshake().capacity.kv_blocks));
    assert_eq!(run_alone(&mut *engine, 0, &[1, 2, 3], SCORED), None);
}

#[test]
fn the_check_passes_and_explains_every_missing_counter() {
    let check = brim_engine::check(FAST, None).unwrap();
    // With room to spare, since a card rounds a little differently.
    assert!(
        check.kernels.iter().all(|k| k.error < k.tolerance / 2.0),
        "{:?}",
        check.kernels
    );
    assert!(check.device.measured.bytes_per_second > 0.0 && check.device.rated.is_none());
    assert!(check.counters.len() == 8 && check.counters.iter().all(|(_, value)| value.is_err()));
}
