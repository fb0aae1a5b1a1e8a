//! Checkpoints that llmcompressor and auto-round wrote, from `scripts/make_quantised.py`.

use std::fs;
use std::path::{Path, PathBuf};

use brim_engine::{InstructionSet, Target};
use brim_step::{Kernels, Precision};
use safetensors::SafeTensors;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::checkpoints::{assert_refused, error_of, with_config};
use crate::rig::*;
use crate::steps::differences;

const FIXTURES: [&str; 16] = [
    "auto-round-mixed",
    "auto-round-v2",
    "awq",
    "ct-fp8-block",
    "ct-fp8-channel",
    "ct-mixed",
    "ct-mxfp4",
    "ct-reordered",
    "ct-w4a16",
    "ct-w4a16-asymmetric",
    "ct-w8a16",
    "ct-w8a8",
    "fp8",
    "gptq-4",
    "gptq-8",
    "gptq-reordered",
];

/// For products in f32. The KV cache is f16, and so are weights that brim has widened.
const EXACT: f32 = 0.02;
/// What a wrong nibble order, or a 4-bit zero point that is off by one, must pass.
const WRONG: f32 = 2.0;
const DOWN: &str = "model.layers.0.mlp.down_proj";
const GROUP: &str = "/config_groups/group_0";
const WEIGHTS: &str = "/config_groups/group_0/weights";

fn fixture(name: &str) -> PathBuf {
    folder("quantised").join(name)
}

/// The tuned kernels round the inputs of blocks to 8 bits. The script did the same in torch, with
/// coarser scales, and saved how far that moved the answers. Twice that allows for other luck in rounding.
fn tuned_tolerance(name: &str) -> f32 {
    let saved = &read_json(&fixture(name).join("reference.json"))["int8_inputs_error"];
    match name.contains("fp8") {
        true => EXACT,
        false => 2.0 * saved.as_f64().unwrap() as f32,
    }
}

fn candle() -> Target {
    Target {
        kernels: Some(Kernels::Candle),
        ..cpu(InstructionSet::widest(), 1)
    }
}

fn error_on(target: Target, folder: &Path) -> f32 {
    let mut engine = brim_engine::load(folder, &options(target)).unwrap();
    error_against_transformers(&mut *engine, folder)
}

/// A copy in which `changes` are made to the part of `quantization_config` at `pointer`.
fn with_settings(name: &str, pointer: &str, changes: &Value) -> TempDir {
    let mut settings = read_json(&fixture(name).join("config.json"))["quantization_config"].take();
    let part = settings.pointer_mut(pointer).unwrap().as_object_mut();
    part.unwrap().extend(changes.as_object().unwrap().clone());
    let changes = json!({"quantization_config": settings});
    with_config(&format!("quantised/{name}"), &changes)
}

/// A copy in which the bytes of one of the MLP's tensors are changed.
fn with_bytes(name: &str, part: &str, change: impl FnOnce(&mut [u8])) -> TempDir {
    let copy = with_settings(name, "", &json!({}));
    let path = copy.path().join("model.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    let (header, metadata) = SafeTensors::read_metadata(&bytes).unwrap();
    let (start, end) = metadata
        .info(&format!("{DOWN}.{part}"))
        .unwrap()
        .data_offsets;
    change(&mut bytes[8 + header..][start..end]);
    fs::write(path, bytes).unwrap();
    copy
}

#[test]
fn every_format_matches_its_own_tool_on_candle() {
    for name in FIXTURES {
        let error = error_on(candle(), &fixture(name));
        assert!(error < EXACT, "{name}: {error}");
    }
}

#[test]
fn every_format_matches_its_own_tool_on_every_instruction_set() {
    for name in FIXTURES {
        let tolerance = tuned_tolerance(name);
        assert!(tolerance < WRONG / 3.0, "{name}: {tolerance}");
        for set in InstructionSet::available() {
            let error = error_on(cpu(set, 2), &fixture(name));
            assert!(error < tolerance, "{name} on {set:?}: {error}");
        }
    }
}

#[test]
fn output_of_quantised_weights_is_the_same_in_any_batch() {
    for name in ["awq", "ct-mixed", "ct-w4a16", "ct-w8a8"] {
        for set in InstructionSet::available() {
            let found = differences(
                &fixture(name),
                Precision::Exact,
                cpu(set, 1),
                cpu(set, 3),
                4,
            );
            assert_eq!(found, 0, "{name} on {set:?}");
        }
    }
}

#[test]
fn one_packing_is_read_under_each_of_its_names() {
    for (name, changes) in [
        (
            "auto-round-v2",
            json!({"quant_method": "gptq", "checkpoint_format": "gptq_v2"}),
        ),
        ("auto-round-v2", json!({"packing_format": "auto_round"})),
        (
            "awq",
            json!({"quant_method": "auto-round", "packing_format": "auto_round:auto_awq"}),
        ),
        ("awq", json!({"version": "GEMM"})),
        (
            "auto-round-mixed",
            json!({"quant_method": "gptq", "dynamic": {"+:.*down_proj": {"bits": 3, "group_size": 64}, "-:.*o_proj": {}}}),
        ),
        (
            "ct-w4a16",
            json!({"sparsity_config": {"format": "dense", "sparsity_structure": "2:4"}}),
        ),
    ] {
        let error = error_on(candle(), with_settings(name, "", &changes).path());
        assert!(error < EXACT, "{name} {changes}: {error}");
    }
}

#[test]
fn a_wrong_zero_point_nibble_order_or_column_order_is_far_outside_the_tolerances() {
    let swap_nibbles = |bytes: &mut [u8]| {
        for byte in bytes {
            *byte = byte.rotate_left(4);
        }
    };
    let one_group = |bytes: &mut [u8]| bytes.fill(0);
    for (fault, copy) in [
        (
            "v1 as v2",
            with_settings("gptq-4", "", &json!({"checkpoint_format": "gptq_v2"})),
        ),
        (
            "v2 as v1",
            with_settings("auto-round-v2", "", &json!({"quant_method": "gptq"})),
        ),
        ("AWQ's nibbles", with_bytes("awq", "qweight", swap_nibbles)),
        (
            "packed nibbles",
            with_bytes("ct-w4a16", "weight_packed", swap_nibbles),
        ),
        ("g_idx", with_bytes("gptq-reordered", "g_idx", one_group)),
    ] {
        let error = error_of(&copy);
        assert!(error > WRONG, "{fault}: {error}");
    }
}

#[test]
fn the_memory_that_a_model_needs_follows_the_format_in_its_config() {
    let needed_mib = |checkpoint: &str| {
        let huge =
            json!({"hidden_size": 65_536, "intermediate_size": 262_144, "num_hidden_layers": 4000});
        let copy = with_config(&format!("quantised/{checkpoint}"), &huge);
        let options = options(cpu(InstructionSet::widest(), 1));
        let error = brim_engine::check_fit(copy.path(), &options)
            .unwrap_err()
            .to_string();
        let figure = error.split("needs ").nth(1).unwrap().split(' ').next();
        figure.unwrap().replace(',', "").parse::<f64>().unwrap()
    };
    let widened = needed_mib("fp8");
    for (name, bits) in [
        ("ct-w4a16", 4.0..6.0),
        ("awq", 4.0..8.0),
        ("gptq-8", 8.0..12.0),
        ("gptq-reordered", 15.9..16.1),
    ] {
        let found = 16.0 * needed_mib(name) / widened;
        assert!(bits.contains(&found), "{name}: {found}");
    }
}

#[test]
fn a_format_that_cannot_be_read_is_refused_by_name_from_the_config_alone() {
    for (name, pointer, changes, word) in [
        (
            "awq",
            "",
            json!({"quant_method": "bitsandbytes"}),
            "(bitsandbytes)",
        ),
        ("awq", "", json!({"version": "gemv"}), "gemv"),
        ("awq", "", json!({"backend": "llm-awq"}), "llm-awq"),
        ("awq", "", json!({"bits": 8}), "bits is 8"),
        (
            "gptq-4",
            "",
            json!({"checkpoint_format": "marlin"}),
            "marlin",
        ),
        (
            "gptq-4",
            "",
            json!({"is_marlin_format": true}),
            "is_marlin_format",
        ),
        ("gptq-4", "", json!({"pack_dtype": "int16"}), "int16"),
        ("gptq-4", "", json!({"group_size": 0}), "group_size is 0"),
        (
            "gptq-4",
            "",
            json!({"dynamic": {"+:.*up_proj": {"bits": 5}}}),
            "up_proj: bits is 5",
        ),
        (
            "auto-round-v2",
            "",
            json!({"packing_format": "auto_round:mlx"}),
            "mlx",
        ),
        ("auto-round-v2", "", json!({"data_type": "nv_fp"}), "nv_fp"),
        ("auto-round-v2", "", json!({"act_bits": 8}), "act_bits is 8"),
        ("fp8", "", json!({"fmt": "e5m2"}), "e5m2"),
        (
            "fp8",
            "",
            json!({"weight_block_size": [0, 128]}),
            "weight_block_size",
        ),
        (
            "ct-w4a16",
            "",
            json!({"sparsity_config": {"format": "sparse-24-bitmask"}}),
            "sparse-24-bitmask",
        ),
        (
            "ct-w4a16",
            "",
            json!({"transform_config": {"config_groups": {"u": {}}}}),
            "transform_config",
        ),
        (
            "ct-w4a16",
            "",
            json!({"kv_cache_scheme": {"num_bits": 8}}),
            "kv_cache_scheme",
        ),
        (
            "ct-w4a16",
            "",
            json!({"config_groups": {}}),
            "no config_groups",
        ),
        (
            "ct-w4a16",
            GROUP,
            json!({"format": "marlin-24"}),
            "marlin-24",
        ),
        (
            "ct-w4a16",
            GROUP,
            json!({"output_activations": {"num_bits": 8}}),
            "output_activations",
        ),
        (
            "ct-w4a16",
            WEIGHTS,
            json!({"strategy": "tensor_group"}),
            "tensor_group",
        ),
        (
            "ct-mxfp4",
            GROUP,
            json!({"format": "nvfp4-pack-quantized"}),
            "nvfp4",
        ),
        (
            "ct-mxfp4",
            WEIGHTS,
            json!({"symmetric": false}),
            "symmetric is false",
        ),
    ] {
        let copy = with_settings(name, pointer, &changes);
        fs::remove_file(copy.path().join("model.safetensors")).unwrap();
        assert_refused(&copy, &["quantization_config", word]);
    }
}

#[test]
fn tensors_that_disagree_with_the_config_are_named() {
    for (name, pointer, changes, words) in [
        (
            "gptq-4",
            "",
            json!({"bits": 8}),
            ["_proj", "qweight has shape"],
        ),
        (
            "awq",
            "",
            json!({"group_size": 16}),
            ["groups of 16", "scales has shape"],
        ),
        (
            "awq",
            "",
            json!({"quant_method": "gptq"}),
            ["_proj", "qweight has shape"],
        ),
        (
            "fp8",
            "",
            json!({"weight_block_size": [16, 16]}),
            ["_proj", "weight_scale_inv has shape"],
        ),
        (
            "ct-w8a8",
            "",
            json!({"quant_method": "fp8"}),
            ["weight is I8", "F8_E4M3"],
        ),
        (
            "ct-w8a8",
            WEIGHTS,
            json!({"num_bits": 4}),
            ["_proj", "too large for 4 bits"],
        ),
        (
            "ct-w4a16",
            WEIGHTS,
            json!({"symmetric": false}),
            ["lack", "weight_zero_point"],
        ),
        (
            "ct-w4a16",
            WEIGHTS,
            json!({"actorder": "group"}),
            ["lack", "weight_g_idx"],
        ),
        (
            "ct-w4a16-asymmetric",
            WEIGHTS,
            json!({"symmetric": true}),
            ["weight_zero_point", "symmetric"],
        ),
    ] {
        assert_refused(&with_settings(name, pointer, &changes), &words);
    }
}

#[test]
fn a_damaged_scale_group_or_weight_is_named() {
    // With every bit set, each kind of float is NaN, and a whole number is -1.
    for (name, part, words) in [
        ("awq", "scales", "scales holds NaN"),
        ("ct-w4a16", "weight_scale", "weight_scale holds NaN"),
        ("ct-mxfp4", "weight_scale", "weight_scale holds inf"),
        ("fp8", "weight_scale_inv", "weight_scale_inv holds NaN"),
        ("fp8", "weight", "it holds NaN"),
        ("gptq-4", "g_idx", "g_idx names group -1"),
    ] {
        let copy = with_bytes(name, part, |bytes| bytes[..4].fill(0xff));
        assert_refused(&copy, &[DOWN, words]);
    }
    let past_the_end = with_bytes("gptq-4", "g_idx", |bytes| bytes[0] = 6);
    assert_refused(&past_the_end, &[DOWN, "group 6, but there are 6 groups"]);
}
