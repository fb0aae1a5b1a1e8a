//! The device that is written in candle's own operations, on the CPU.

use brim_engine::{InstructionSet, Options, Target};
use brim_step::*;
use serde_json::json;

use crate::checkpoints::with_config;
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
}

#[test]
fn a_sequence_whose_numbers_overflow_leaves_nothing_in_its_blocks_for_the_next() {
    let copy = with_config("bf16-tied", &json!({}));
    let path = copy.path().join("model.safetensors");
    let mut tensors = candle_core::safetensors::load(&path, &candle_core::Device::Cpu).unwrap();
    let table = tensors.get_mut("model.embed_tokens.weight").unwrap();
    let poison = (table.narrow(0, 0, 1).unwrap() * f64::NAN).unwrap();
    // The output head keeps the clean table.
    let head = table.clone();
    *table = table.slice_scatter0(&poison, 7).unwrap();
    tensors.insert("lm_head.weight".into(), head);
    candle_core::safetensors::save(&tensors, &path).unwrap();
    crate::checkpoints::edit(
        &copy.path().join("config.json"),
        &json!({"tie_word_embeddings": false}),
    );

    for target in [candle(false), cpu(InstructionSet::widest(), 1)] {
        let mut engine = brim_engine::load(copy.path(), &options(target)).unwrap();
        let clean = run_alone(&mut *engine, 0, &[1, 2], SCORED);
        assert!(clean.is_some());
        assert_eq!(run_alone(&mut *engine, 0, &[7; 12], SCORED), None);
        assert_eq!(
            run_alone(&mut *engine, 0, &[1, 2], SCORED),
            clean,
            "{target:?}"
        );
    }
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
