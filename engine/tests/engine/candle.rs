//! The device that is written in candle's own operations, on the CPU.

use brim_engine::{InstructionSet, Options, Target};
use brim_step::*;

use crate::checkpoints::assert_bad_logits_fail_only_their_sequence;
use crate::rig::*;
use crate::steps::differences;

fn candle(deterministic: bool) -> Target {
    Target {
        kernels: Some(Kernels::Candle),
        deterministic,
        ..cpu(InstructionSet::widest(), 2)
    }
}

#[test]
fn every_checkpoint_matches_transformers_and_torchs_count_of_flops() {
    for folder in CHECKPOINTS.map(folder) {
        let mut engine = brim_engine::load(&folder, &options(candle(false))).unwrap();
        let error = error_against_transformers(&mut *engine, &folder);
        assert!(error < 0.01, "{folder:?}: {error}");
        assert_flops_match_torch(&mut *engine, &folder);
    }
}

#[test]
fn deterministic_output_does_not_depend_on_the_batch() {
    for precision in Precision::ALL {
        let found = differences(&folder("mistral"), precision, candle(true), candle(true), 4);
        assert_eq!(found, 0, "{precision:?}");
    }
    for folder in ["gemma4-moe", "gpt-oss", "qwen3.5-moe"].map(folder) {
        assert_eq!(
            differences(&folder, Precision::Exact, candle(true), candle(true), 3),
            0
        );
    }
    crate::families::assert_saved_states_resume_exactly(candle(true));
}

#[test]
fn bad_logits_fail_only_their_sequence() {
    assert_bad_logits_fail_only_their_sequence(candle(true));
}

#[test]
fn auto_falls_to_candle_for_what_the_tuned_kernels_lack_and_says_why() {
    let load = |kernels| {
        let options = Options {
            precision: Precision::Fp8,
            ..options(Target {
                kernels,
                ..candle(false)
            })
        };
        brim_engine::load(&folder("bf16-tied"), &options)
            .map(|engine| engine.handshake().device.clone())
    };
    let execution = load(None).unwrap().execution;
    assert_eq!(
        (execution.kernels, execution.is_fallback),
        (Kernels::Candle, true)
    );
    assert!(
        execution.reason.contains("no FP8 arithmetic"),
        "{execution:?}"
    );
    let refusal = load(Some(Kernels::Tuned)).unwrap_err().to_string();
    assert!(refusal.contains("no FP8 arithmetic"), "{refusal}");
    assert!(!load(Some(Kernels::Candle)).unwrap().execution.is_fallback);
}

#[test]
fn an_eight_bit_kv_cache_is_refused() {
    let options = Options {
        kv_cache_int8: true,
        ..options(candle(false))
    };
    let error = brim_engine::load(&folder("bf16-tied"), &options)
        .err()
        .unwrap();
    assert!(
        format!("{error:#}").contains("no 8-bit KV cache"),
        "{error:#}"
    );
}
