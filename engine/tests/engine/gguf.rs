//! Models in GGUF files.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;

use brim_engine::{InstructionSet, Options, Target};
use brim_step::*;
use candle_core::DType;
use serde_json::json;
use tempfile::tempdir;

use crate::allocation::{LARGEST, runs_alone};
use crate::checkpoints::TOLERANCE;
use crate::gguf_writer::Converted;
use crate::rig::*;

/// Products with blocks round their inputs to 8 bits.
const BLOCKS_TOLERANCE: f32 = 0.15;

/// Written by the `gguf` package, in five block types.
fn mixed() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/gguf/mixed.gguf")
}

fn tuned() -> Options {
    options(cpu(InstructionSet::widest(), 1))
}

fn candle() -> Options {
    options(Target {
        kernels: Some(Kernels::Candle),
        ..tuned().target
    })
}

#[track_caller]
pub fn assert_refused(path: &Path, words: &str) {
    let error = format!("{:#}", load(path).err().unwrap());
    assert!(error.contains(words) && !error.contains('\n'), "{error}");
}

/// A file leaves every fourth layer unrotated, so two layers that add nothing go before the second.
fn with_four_layers(mut model: Converted) -> Converted {
    for (name, tensor) in model.tensors.clone() {
        if let Some(name) = name.strip_prefix("blk.1.") {
            let zeros = tensor.zeros_like().unwrap();
            for (layer, tensor) in [(1, zeros.clone()), (2, zeros), (3, tensor)] {
                model.tensors.insert(format!("blk.{layer}.{name}"), tensor);
            }
        }
    }
    model.with(&json!({"smollm3.block_count": 4}))
}

#[test]
fn a_model_matches_transformers_whole_or_split() {
    for checkpoint in [
        "bf16-tied",
        "f16-wide-heads",
        "f32-sharded",
        "mistral",
        "qwen2",
        "qwen3",
        "smollm3",
    ] {
        let model = match checkpoint {
            "smollm3" => with_four_layers(Converted::from(checkpoint)),
            _ => Converted::from(checkpoint),
        };
        for parts in [1, 3] {
            let files = tempdir().unwrap();
            let mut engine = load(&model.write(files.path(), parts)).unwrap();
            let error = error_against_transformers(&mut *engine, &folder(checkpoint));
            assert!(error < TOLERANCE, "{checkpoint} in {parts}: {error}");
            assert_eq!(engine.handshake().shape.stored, None);
        }
    }
}

#[test]
fn a_file_of_mixed_blocks_matches_transformers_reading_of_it() {
    let tuned = (InstructionSet::available().into_iter())
        .map(|set| (options(cpu(set, 2)), BLOCKS_TOLERANCE));
    for (options, tolerance) in tuned.chain([(candle(), TOLERANCE)]) {
        let mut engine = brim_engine::load(&mixed(), &options).unwrap();
        let error = error_against_transformers(&mut *engine, mixed().parent().unwrap());
        assert!(error < tolerance, "{:?}: {error}", options.target);
    }
}

#[test]
fn bytes_are_counted_in_the_format_in_use() {
    // Rows of Q4_K, Q5_K and Q6_K, then of Q8_0 and Q4_0.
    let (layers, head) = (96 * 144 + 16 * 176 + 16 * 210 + 256 * (34 + 18), 64 * 210);
    let in_file = brim_engine::read_dimensions(&mixed()).unwrap();
    let total = layers + head;
    assert_eq!(
        in_file.stored,
        Some(StoredBytes {
            experts: 0,
            layers,
            head,
            total
        })
    );
    let work = brim_meter::Work {
        rows: 1,
        samples: 1,
        ..Default::default()
    };
    assert_eq!(work.step_bytes(&in_file), total as u64);

    let loaded = load(&mixed()).unwrap().handshake().shape;
    assert!(loaded.has_dimensions_of(&in_file));
    assert!((total..2 * total).contains(&loaded.bytes_of_weights(true)));

    let int4 = Options {
        precision: Precision::Int4,
        ..tuned()
    };
    let rounded = brim_engine::load(&folder("mistral"), &int4)
        .unwrap()
        .handshake()
        .shape;
    let bits = 8.0 * rounded.layer_bytes() as f64 / rounded.layer_weights() as f64;
    assert!((4.5..=5.0).contains(&bits), "{bits}");
}

#[test]
fn a_header_is_enough_to_describe_a_model_but_not_to_load_it() {
    let (files, bytes) = (tempdir().unwrap(), fs::read(mixed()).unwrap());
    let path = files.path().join("cut.GGUF");
    for kept in [bytes.len() - 1, 2000] {
        fs::write(&path, &bytes[..kept]).unwrap();
        brim_engine::check_fit(&path, &tuned()).unwrap();
        assert_eq!(brim_engine::read_shape(&path).unwrap().hidden, 256);
        assert_refused(&path, "cut.GGUF is cut off");
    }
}

#[test]
fn a_scale_that_is_not_finite_is_refused_with_its_tensor() {
    let (files, mut bytes) = (tempdir().unwrap(), fs::read(mixed()).unwrap());
    let tensors = brim_gguf::Header::read(&mixed()).unwrap().tensors;
    let tensor = tensors
        .iter()
        .find(|each| each.name.contains("ffn_up"))
        .unwrap();
    bytes[tensor.offset as usize + 5 * 144 + 3] = 0x7c;
    let path = files.path().join("model.gguf");
    fs::write(&path, bytes).unwrap();
    assert_refused(&path, "can't use blk.0.ffn_up.weight");
    assert_refused(&path, "NaN or an infinity");
}

#[test]
fn what_is_not_supported_is_refused_by_name() {
    let files = tempdir().unwrap();
    for (changes, words) in [
        (
            json!({"general.architecture": "gemma2"}),
            "gemma2; brim supports llama",
        ),
        (
            json!({"llama.expert_count": 8, "llama.expert_used_count": 2}),
            "lacks the tensor blk.0.ffn_down_exps",
        ),
        (
            json!({"llama.expert_weights_scale": 2.5}),
            "sets llama.expert_weights_scale",
        ),
        (
            json!({"prism.hadamard.version": 1}),
            "sets prism.hadamard.version",
        ),
        (
            json!({"llama.rope.scaling.type": "dynamic"}),
            "scaling is dynamic",
        ),
        (
            json!({"llama.rope.dimension_count": 8}),
            "rope.dimension_count is 8",
        ),
        (
            json!({"llama.final_logit_softcapping": 30.0}),
            "sets llama.final_logit_softcapping",
        ),
        (
            json!({"llama.context_length": null}),
            "no llama.context_length",
        ),
        (
            json!({"llama.block_count": "two"}),
            "llama.block_count is not valid",
        ),
        (json!({"llama.block_count": 3}), "lacks the tensor blk.2."),
        (json!({"llama.block_count": 1}), "has the tensor blk.1."),
        (json!({"llama.feed_forward_length": 64}), "implies [32, 64]"),
    ] {
        let model = Converted::from("bf16-tied").with(&changes);
        assert_refused(&model.write(files.path(), 1), words);
    }
    let mut model = Converted::from("bf16-tied");
    let norm = model.tensors.get_mut("output_norm.weight").unwrap();
    *norm = norm.to_dtype(DType::F64).unwrap();
    assert_refused(
        &model.write(files.path(), 1),
        "output_norm.weight is of type F64",
    );
}

#[test]
fn a_split_model_needs_every_part_under_its_own_name() {
    let files = tempdir().unwrap();
    let first = Converted::from("bf16-tied").write(files.path(), 2);
    let (second, renamed) = (
        &brim_gguf::parts(&first)[1],
        files.path().join("renamed.gguf"),
    );
    assert_refused(second, "give the first");
    fs::copy(&first, &renamed).unwrap();
    assert_refused(&renamed, "must end in -00001-of-00002.gguf");
    fs::remove_file(second).unwrap();
    assert_refused(&first, "model-00002-of-00002.gguf");
}

#[test]
fn another_architectures_work_is_counted_if_it_is_dense_and_gated() {
    let (files, mut model) = (tempdir().unwrap(), Converted::from("bf16-tied"));
    let renamed = |(key, value): (String, _)| (key.replace("llama", "gemma2"), value);
    model.metadata = model.metadata.into_iter().map(renamed).collect();
    let mut model = model.with(&json!({"general.architecture": "gemma2"}));
    assert_eq!(
        brim_engine::read_dimensions(&model.write(files.path(), 2)).unwrap(),
        brim_engine::read_dimensions(&folder("bf16-tied")).unwrap()
    );
    model.tensors.retain(|name, _| !name.contains("ffn_gate"));
    let error = brim_engine::read_dimensions(&model.write(files.path(), 1)).unwrap_err();
    assert!(format!("{error:#}").contains("gated MLP"), "{error:#}");
}

#[test]
fn end_tokens_are_those_named_and_the_control_tokens_that_end_a_turn() {
    let files = tempdir().unwrap();
    let model = Converted::from("bf16-tied").with(&json!({
        "tokenizer.ggml.tokens": ["<|im_start|>", "<|im_end|>", "</s>", "<|eom_id|>"],
        "tokenizer.ggml.token_type": [3, 3, 1, 3],
        "tokenizer.ggml.eos_token_id": 9,
        "tokenizer.ggml.eot_token_id": 7,
        "tokenizer.ggml.eom_token_id": 500,
    }));
    let path = model.write(files.path(), 1);
    assert_eq!(
        brim_engine::read_end_tokens(&path, 101).unwrap(),
        [1, 3, 7, 9]
    );
    assert_eq!(load(&path).unwrap().handshake().end_tokens, [1, 3, 7, 9]);
}

#[test]
fn each_chat_format_has_its_own_end_tokens() {
    let files = tempdir().unwrap();
    for (texts, kinds, expected) in [
        (
            ["</s>", "<end_of_turn>", "<turn|>", "<|tool_response>"],
            [4, 3, 3, 4],
            &[1, 2, 3][..],
        ),
        (
            ["<|return|>", "<|end|>", "<|call|>", "<|start|>"],
            [3; 4],
            &[0, 2],
        ),
        (["<|user|>", "<|end|>", "a", "b"], [3, 3, 1, 1], &[1]),
    ] {
        let vocabulary =
            json!({"tokenizer.ggml.tokens": texts, "tokenizer.ggml.token_type": kinds});
        let path = Converted::from("bf16-tied")
            .with(&vocabulary)
            .write(files.path(), 1);
        assert_eq!(brim_engine::read_end_tokens(&path, 101).unwrap(), expected);
    }
}

#[test]
fn any_form_of_a_model_is_judged_against_any_other() {
    let (files, mut random) = (tempdir().unwrap(), fastrand::Rng::with_seed(0));
    let tokens = Vec::from_iter((0..256).map(|_| random.u32(..101)));
    let judge = |path: &Path| {
        brim_engine::quality_against((&folder("mistral"), &candle()), (path, &tuned()), &tokens)
    };
    let same = judge(&Converted::from("mistral").write(files.path(), 1)).unwrap();
    assert!(
        same.positions == 127 && same.mean_kl_divergence.abs() < 1e-4,
        "{same:?}"
    );
    assert!(judge(&folder("qwen3")).unwrap().mean_kl_divergence > 0.1);
    let error = judge(&mixed()).unwrap_err().to_string();
    assert!(error.contains("can't be compared"), "{error}");
}

#[test]
fn a_mutated_file_causes_no_panic_and_no_huge_allocation() {
    if !runs_alone("gguf::a_mutated_file_causes_no_panic_and_no_huge_allocation") {
        return;
    }
    let (files, whole) = (tempdir().unwrap(), fs::read(mixed()).unwrap());
    let header_bytes = brim_gguf::Header::read(&mixed()).unwrap().tensors[0].offset as usize;
    let (path, mut random) = (files.path().join("model.gguf"), fastrand::Rng::with_seed(0));
    // A load's own largest buffer is the one that measures bandwidth.
    load(&mixed()).unwrap();
    let usual = LARGEST.load(Relaxed).max(16 << 20);
    let (mut described, mut loaded) = (0, 0);
    for round in 0..3000 {
        let mut bytes = whole.clone();
        for _ in 0..random.usize(1..3) {
            let at = random.usize(..header_bytes);
            match random.u8(..4) {
                0 => bytes[at] ^= 1 << random.u8(..8),
                1 => bytes[at] = random.u8(..48),
                2 => bytes[at..at + 4].fill([0, 0xff][random.usize(..2)]),
                _ => bytes[random.usize(..whole.len())] = random.u8(..),
            }
        }
        if round % 10 == 0 {
            bytes.truncate(random.usize(..2 * header_bytes));
        }
        fs::write(&path, bytes).unwrap();
        let _ = brim_engine::read_dimensions(&path);
        if brim_engine::read_shape(&path).is_ok() {
            described += 1;
            // A load measures the device, which takes a while.
            if described % 200 == 0
                && let Ok(mut engine) = load(&path)
            {
                let mut step = Step::default();
                step.push(0, &[1, 2], &[0], Some(SCORED));
                loaded += usize::from(engine.run(&step, &mut StepResult::default()).is_ok());
            }
        }
        assert!(LARGEST.load(Relaxed) <= usual, "round {round}");
    }
    assert!(
        (100..2000).contains(&described) && loaded > 0,
        "{described} {loaded}"
    );
}
