//! Encoders, rerankers and decoders that pool, on small checkpoints that sentence-transformers saved.

use std::fs;
use std::path::PathBuf;

use brim_engine::{InstructionSet, Options, Target};
use brim_meter::Work;
use brim_step::*;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::checkpoints::{assert_refused, edit, edit_weights};
use crate::rig::*;

pub const POOLERS: [&str; 6] = [
    "bert",
    "bert-reranker",
    "qwen3-last",
    "qwen3-mean",
    "xlm-roberta",
    "xlm-roberta-reranker",
];
/// Set by the f16 keys and values. It is a share of a vector's largest number, or of 1 for a score.
const TOLERANCE: f32 = 4e-3;

fn pooler(name: &str) -> PathBuf {
    folder("pooling").join(name)
}

fn cases(name: &str) -> Vec<Value> {
    serde_json::from_value(read_json(&pooler(name).join("reference.json"))["cases"].take()).unwrap()
}

fn tokens(case: &Value) -> Vec<TokenId> {
    serde_json::from_value(case["tokens"].clone()).unwrap()
}

fn step_of(cases: &[Value]) -> Step {
    let mut step = Step::default();
    for (first, case) in (0..).step_by(8).zip(cases) {
        step.push(
            0,
            &tokens(case),
            &Vec::from_iter(first..first + 8),
            Some(Sampling::GREEDY),
        );
        step.set_second_text(
            case["second_text"]
                .as_u64()
                .map(|position| position as usize),
        );
    }
    step
}

/// With all the cases in one step.
fn error_of(engine: &mut dyn Engine, name: &str) -> f32 {
    let cases = cases(name);
    let expected = cases
        .iter()
        .flat_map(|case| case["vector"].as_array().unwrap());
    let expected = Vec::from_iter(expected.map(|value| value.as_f64().unwrap() as f32));
    let found = run(engine, &step_of(&cases)).pooled;
    assert!(found.len() == expected.len() && found.iter().all(|value| value.is_finite()));
    let least = if expected.len() == cases.len() {
        1.0
    } else {
        0.0
    };
    let largest = expected
        .iter()
        .fold(least, |most, value| value.abs().max(most));
    let errors = found
        .iter()
        .zip(&expected)
        .map(|(a, b)| (a - b).abs() / largest);
    errors.fold(0.0, f32::max)
}

fn load_on(name: &str, target: Target, precision: Precision) -> Box<dyn Engine> {
    let options = Options {
        precision,
        max_step_tokens: 512,
        ..options(target)
    };
    brim_engine::load(&pooler(name), &options).unwrap()
}

pub fn assert_all_match(target: Target, tolerance: f32) {
    for name in POOLERS {
        let mut engine = load_on(name, target, Precision::Exact);
        let (error, shape) = (error_of(&mut *engine, name), engine.handshake().shape);
        assert!(error < tolerance, "{name} on {target:?}: {error}");
        for case in cases(name) {
            // torch also multiplies the pairs that a causal mask hides.
            let (length, step) = (tokens(&case).len(), step_of(std::slice::from_ref(&case)));
            let hidden = usize::from(!shape.is_bidirectional()) * length * (length - 1) / 2;
            let torchs =
                case["flops"].as_u64().unwrap() - (hidden * shape.costs().full.pair_flops) as u64;
            let ours = [
                Work::of_step(&step, &shape).flops(&shape),
                run(&mut *engine, &step).flops,
            ];
            assert_eq!(ours, [torchs; 2], "{name}");
        }
    }
}

pub fn assert_independent_of_the_batch(target: Target, precision: Precision) {
    for name in POOLERS {
        let (mut engine, cases) = (load_on(name, target, precision), cases(name));
        let alone = Vec::from_iter(
            cases
                .chunks(1)
                .flat_map(|one| run(&mut *engine, &step_of(one)).pooled),
        );
        assert_eq!(
            run(&mut *engine, &step_of(&cases)).pooled,
            alone,
            "{name} in {precision:?}"
        );
    }
}

fn copy(name: &str) -> TempDir {
    let copy = tempfile::tempdir().unwrap();
    for part in ["", "1_Pooling"] {
        fs::create_dir_all(copy.path().join(part)).unwrap();
        let files = fs::read_dir(pooler(name).join(part))
            .into_iter()
            .flatten()
            .flatten();
        for file in files.filter(|file| file.path().is_file()) {
            fs::copy(file.path(), copy.path().join(part).join(file.file_name())).unwrap();
        }
    }
    copy
}

#[test]
fn vectors_scores_and_flops_match_sentence_transformers_on_every_cpu_device() {
    for set in InstructionSet::available() {
        assert_all_match(cpu(set, 2), TOLERANCE);
    }
    let candle = Target {
        kernels: Some(Kernels::Candle),
        ..cpu(InstructionSet::widest(), 1)
    };
    assert_all_match(candle, TOLERANCE);
    assert_independent_of_the_batch(
        Target {
            deterministic: true,
            ..candle
        },
        Precision::Exact,
    );
}

#[test]
fn a_vector_is_bit_for_bit_the_same_in_any_batch_at_each_precision() {
    for (precision, tolerance) in [
        (Precision::Exact, TOLERANCE),
        (Precision::Int16, TOLERANCE),
        (Precision::Bf16, 0.1),
        (Precision::Int8, 0.1),
    ] {
        let target = cpu(InstructionSet::widest(), 2);
        assert_independent_of_the_batch(target, precision);
        let error = error_of(&mut *load_on("bert", target, precision), "bert");
        assert!(error < tolerance, "{precision:?}: {error}");
    }
}

#[test]
fn only_a_decoder_that_pools_its_last_token_takes_a_prompt_in_chunks() {
    for name in ["qwen3-last", "qwen3-mean", "bert"] {
        let (mut engine, case) = (load(&pooler(name)).unwrap(), cases(name).remove(3));
        let (tokens, blocks) = (tokens(&case), Vec::from_iter(0..8));
        let whole = run(&mut *engine, &step_of(&[case])).pooled;
        let (mut first, mut second, mut result) =
            (Step::default(), Step::default(), StepResult::default());
        first.push(0, &tokens[..40], &blocks, None);
        second.push(40, &tokens[40..], &blocks, Some(Sampling::GREEDY));
        assert!(run(&mut *engine, &first).pooled.is_empty());
        match engine.run(&second, &mut result) {
            Ok(()) => assert_eq!((name, result.pooled), ("qwen3-last", whole)),
            Err(error) => assert!(name != "qwen3-last" && error.is::<InvalidStep>(), "{error}"),
        }
    }
}

#[test]
fn files_as_older_versions_saved_them_give_the_same_vectors() {
    let old = copy("bert");
    let flags = json!({"word_embedding_dimension": 32, "pooling_mode_cls_token": false, "pooling_mode_mean_tokens": true});
    fs::write(
        old.path().join("1_Pooling/config.json"),
        format!("\u{feff}{flags}"),
    )
    .unwrap();
    edit(
        &old.path().join("sentence_bert_config.json"),
        &json!({"max_seq_length": 125}),
    );
    edit_weights(&old, |tensors| {
        let rename = |name: String| {
            format!("bert.{name}")
                .replace("Norm.weight", "Norm.gamma")
                .replace("Norm.bias", "Norm.beta")
        };
        *tensors = tensors
            .drain()
            .map(|(name, tensor)| (rename(name), tensor))
            .collect();
    });
    let mut engine = load(old.path()).unwrap();
    assert_eq!(engine.handshake().shape.context, 125);
    assert!(error_of(&mut *engine, "bert") < TOLERANCE);
}

#[test]
fn what_brim_would_compute_wrongly_is_refused_by_name() {
    for (name, file, changes, word) in [
        (
            "bert",
            "config.json",
            json!({"hidden_act": "relu"}),
            "hidden_act is relu",
        ),
        (
            "bert",
            "config.json",
            json!({"position_embedding_type": "relative_key"}),
            "relative_key",
        ),
        (
            "bert",
            "config.json",
            json!({"architectures": ["BertForTokenClassification"]}),
            "BertForTokenClassification",
        ),
        (
            "bert",
            "config.json",
            json!({"type_vocab_size": 0}),
            "type_vocab_size is 0",
        ),
        (
            "bert",
            "1_Pooling/config.json",
            json!({"pooling_mode": ["mean", "max"]}),
            "max",
        ),
        (
            "bert-reranker",
            "config.json",
            json!({"id2label": {"0": "a", "1": "b"}}),
            "2 labels",
        ),
        (
            "xlm-roberta",
            "config.json",
            json!({"pad_token_id": 500}),
            "max_position_embeddings",
        ),
        (
            "qwen3-last",
            "config.json",
            json!({"is_causal": false}),
            "is_causal",
        ),
    ] {
        let changed = copy(name);
        edit(&changed.path().join(file), &changes);
        assert_refused(&changed, &[word]);
    }
    let (dense, module) = (
        copy("bert"),
        json!([{"path": "2_Dense", "type": "sentence_transformers.models.Dense"}]),
    );
    fs::write(dense.path().join("modules.json"), module.to_string()).unwrap();
    assert_refused(&dense, &["a Dense module"]);
}
