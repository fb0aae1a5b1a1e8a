use std::collections::HashMap;
use std::fs;
use std::path::Path;

use brim_engine::{InstructionSet, Target};
use brim_step::{Step, TokenId};
use candle_core::Tensor;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::rig::*;

/// All of it comes from the f16 KV cache.
pub const TOLERANCE: f32 = 0.01;

fn copy(checkpoint: &str) -> TempDir {
    let copy = tempfile::tempdir().unwrap();
    for entry in folder(checkpoint).read_dir().unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), copy.path().join(entry.file_name())).unwrap();
    }
    copy
}

pub fn edit(file: &Path, changes: &Value) {
    let mut config = read_json(file);
    config
        .as_object_mut()
        .unwrap()
        .extend(changes.as_object().unwrap().clone());
    fs::write(file, config.to_string()).unwrap();
}

pub fn with_config(checkpoint: &str, changes: &Value) -> TempDir {
    let copy = copy(checkpoint);
    edit(&copy.path().join("config.json"), changes);
    copy
}

pub fn edit_weights(folder: &TempDir, change: impl FnOnce(&mut HashMap<String, Tensor>)) {
    let path = folder.path().join("model.safetensors");
    let mut tensors = candle_core::safetensors::load(&path, &candle_core::Device::Cpu).unwrap();
    change(&mut tensors);
    candle_core::safetensors::save(&tensors, &path).unwrap();
}

pub fn error_of(folder: &TempDir) -> f32 {
    error_against_transformers(&mut *load(folder.path()).unwrap(), folder.path())
}

#[track_caller]
pub fn assert_refused(folder: &TempDir, words: &[&str]) {
    let error = format!("{:#}", load(folder.path()).err().unwrap());
    assert!(
        words.iter().all(|word| error.contains(word)) && !error.contains('\n'),
        "{error}"
    );
}

#[test]
fn every_checkpoint_matches_transformers_on_every_instruction_set() {
    for folder in CHECKPOINTS.map(folder) {
        for set in InstructionSet::available() {
            let mut engine = brim_engine::load(&folder, &options(cpu(set, 2))).unwrap();
            let error = error_against_transformers(&mut *engine, &folder);
            // Products with blocks round their inputs to bytes.
            let most = TOLERANCE
                * if folder.ends_with("gpt-oss-mxfp4") {
                    5.0
                } else {
                    1.0
                };
            assert!(error < most, "{folder:?} on {set:?}: {error}");
            assert_flops_match_torch(&mut *engine, &folder);
        }
    }
}

#[test]
fn rotary_settings_in_the_old_form_give_the_same_output() {
    for (checkpoint, type_key) in [("f16-wide-heads", "rope_type"), ("f32-sharded", "type")] {
        let mut scaling =
            read_json(&folder(checkpoint).join("config.json"))["rope_parameters"].take();
        let fields = scaling.as_object_mut().unwrap();
        let (theta, kind) = (fields.remove("rope_theta"), fields.remove("rope_type"));
        fields.insert(type_key.into(), kind.unwrap());

        let old = json!({"rope_parameters": null, "rope_theta": theta, "rope_scaling": scaling});
        assert!(error_of(&with_config(checkpoint, &old)) < TOLERANCE);
        let unscaled = json!({"rope_parameters": null, "rope_theta": theta});
        assert!(error_of(&with_config(checkpoint, &unscaled)) > 10.0 * TOLERANCE);
    }
}

#[test]
fn no_family_matches_without_what_sets_it_apart() {
    let as_llama = json!({"architectures": ["LlamaForCausalLM"]});
    for (checkpoint, changes) in [
        ("mistral", json!({"sliding_window": null})),
        ("mistral", json!({"sliding_window": 38})),
        ("qwen2", as_llama.clone()),
        ("qwen3", as_llama),
        ("smollm3", json!({"no_rope_layers": [1, 1]})),
    ] {
        assert!(
            error_of(&with_config(checkpoint, &changes)) > 10.0 * TOLERANCE,
            "{checkpoint} {changes}"
        );
    }
}

#[test]
fn a_model_too_large_for_memory_is_refused_from_its_config_with_both_sizes() {
    let huge = with_config(
        "bf16-tied",
        &json!({"hidden_size": 65_536, "intermediate_size": 262_144, "num_hidden_layers": 4000}),
    );
    let error = brim_engine::check_fit(huge.path(), &options(cpu(InstructionSet::widest(), 1)))
        .unwrap_err()
        .to_string();
    assert!(
        error.contains("needs 393") && error.contains("MiB free"),
        "{error}"
    );
}

#[test]
fn what_is_not_supported_is_refused_by_name() {
    for (changes, words) in [
        (
            json!({"architectures": ["GPT2LMHeadModel"], "hidden_size": null}),
            ["GPT2LMHeadModel", "LlamaForCausalLM"],
        ),
        (
            json!({"quantization_config": {"quant_method": "awq"}}),
            ["quantization_config (awq)", "bf16"],
        ),
        (
            json!({"rope_parameters": {"rope_type": "yarn", "factor": 0}}),
            ["yarn", "factor"],
        ),
        (
            json!({"rope_scaling": {"type": "dynamic", "factor": 2}}),
            ["dynamic", "llama3"],
        ),
        (
            json!({"rope_scaling": {"type": "linear"}}),
            ["linear", "factor"],
        ),
        (
            json!({"partial_rotary_factor": 0.5}),
            ["partial_rotary_factor", "0.5"],
        ),
        (json!({"hidden_act": "gelu"}), ["gelu", "silu"]),
        (json!({"mlp_bias": true}), ["mlp_bias", "not support"]),
        (
            json!({"head_dim": 24}),
            ["head_dim is 24", "multiples of 16"],
        ),
        (
            json!({"num_key_value_heads": 0}),
            ["num_key_value_heads is 0", "1 to"],
        ),
        (json!({"intermediate_size": 64}), ["gate_proj", "[64, 32]"]),
        (
            json!({"tie_word_embeddings": false}),
            ["lack", "lm_head.weight"],
        ),
    ] {
        assert_refused(&with_config("bf16-tied", &changes), &words);
    }
}

#[test]
fn a_missing_or_cut_off_file_is_named_in_one_line() {
    for (checkpoint, file) in [
        ("bf16-tied", "config.json"),
        ("bf16-tied", "model.safetensors"),
        ("f32-sharded", "model-00002-of-00003.safetensors"),
    ] {
        let copy = copy(checkpoint);
        let path = copy.path().join(file);
        let bytes = fs::read(&path).unwrap();
        for kept in [bytes.len() - 9, 20, 0] {
            fs::write(&path, &bytes[..kept]).unwrap();
            assert_refused(&copy, &[file, "cut off", "download or copy it again"]);
        }
        fs::remove_file(&path).unwrap();
        assert_refused(&copy, &[file, "download or copy it again"]);
    }
}

pub const POISON: TokenId = 7;

/// One token's embedding is zero, which a norm with no epsilon turns into NaN.
pub fn poisoned() -> TempDir {
    let copy = with_config("bf16-tied", &json!({"rms_norm_eps": 0}));
    edit_weights(&copy, |tensors| {
        let table = tensors.get_mut("model.embed_tokens.weight").unwrap();
        let zeros = table.narrow(0, 0, 1).unwrap().zeros_like().unwrap();
        *table = table.slice_scatter0(&zeros, POISON as usize).unwrap();
    });
    copy
}

#[test]
fn logits_that_are_not_finite_fail_the_sequence_and_not_the_engine() {
    assert_bad_logits_fail_only_their_sequence(cpu(InstructionSet::widest(), 2));
}

/// `target` must give the same bits in any batch.
pub fn assert_bad_logits_fail_only_their_sequence(target: Target) {
    let copy = poisoned();
    let mut engine = brim_engine::load(copy.path(), &options(target)).unwrap();
    let alone = run_alone(&mut *engine, 0, &[1, 2], SCORED).unwrap();
    let mut step = Step::default();
    step.push(0, &[1, 2], &[1], Some(SCORED));
    step.push(0, &[POISON; 12], &[0], Some(SCORED));
    step.push(0, &[1, 2], &[2], Some(SCORED));
    assert_eq!(
        run(&mut *engine, &step).sampled,
        [Some(alone), None, Some(alone)]
    );
    // Nor does it leave anything in its block for the next owner.
    assert_eq!(run_alone(&mut *engine, 0, &[1, 2], SCORED), Some(alone));
}
