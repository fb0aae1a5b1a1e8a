//! Files as fine-tunes, converters and people leave them.

use std::fs;

use brim_step::ModelShape;
use candle_core::Tensor;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::checkpoints::*;
use crate::rig::*;

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

fn write(folder: &TempDir, file: &str, content: &Value) {
    fs::write(folder.path().join(file), content.to_string()).unwrap();
}

fn only_config(config: &Value) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    write(&folder, "config.json", config);
    folder
}

fn without(folder: TempDir, key: &str) -> TempDir {
    let mut config = read_json(&folder.path().join("config.json"));
    config.as_object_mut().unwrap().remove(key).unwrap();
    write(&folder, "config.json", &config);
    folder
}

fn end_tokens(folder: &TempDir) -> Vec<u32> {
    load(folder.path()).unwrap().handshake().end_tokens.clone()
}

#[test]
fn an_end_token_that_any_file_names_counts() {
    let copy = with_config("bf16-tied", &json!({"eos_token_id": [7, 3, 9999]}));
    write(
        &copy,
        "generation_config.json",
        &json!({"eos_token_id": 50}),
    );
    assert_eq!(end_tokens(&copy), [3, 7, 50]);
    fs::remove_file(copy.path().join("generation_config.json")).unwrap();
    assert_eq!(end_tokens(&copy), [3, 7]);

    let added = json!([{"id": 60, "content": "<|im_end|>"}]);
    for vocab in [
        json!({"a": 0, "</s>": 1}),
        json!([["a", 0.0], ["</s>", 0.0]]),
    ] {
        write(
            &copy,
            "tokenizer.json",
            &json!({"added_tokens": added, "model": {"vocab": vocab}}),
        );
        for (in_config, in_map, expected) in [
            (json!("<|im_end|>"), json!(null), &[3, 7, 60][..]),
            (json!(null), json!({"content": "<|im_end|>"}), &[3, 7, 60]),
            (
                json!({"content": "</s>"}),
                json!("<|im_end|>"),
                &[1, 3, 7, 60],
            ),
            (json!("<unknown>"), json!(null), &[3, 7]),
        ] {
            write(
                &copy,
                "tokenizer_config.json",
                &json!({"eos_token": in_config}),
            );
            write(
                &copy,
                "special_tokens_map.json",
                &json!({"eos_token": in_map}),
            );
            assert_eq!(end_tokens(&copy), expected);
        }
    }
}

#[test]
fn the_familys_end_token_is_taken_only_if_no_file_names_one() {
    let copy = without(with_config("bf16-tied", &json!({})), "eos_token_id");
    write(
        &copy,
        "generation_config.json",
        &json!({"eos_token_id": 50}),
    );
    assert_eq!(end_tokens(&copy), [50]);
    fs::remove_file(copy.path().join("generation_config.json")).unwrap();
    assert_eq!(end_tokens(&copy), [2]);
}

#[test]
fn a_saved_head_is_used_even_if_the_config_says_that_it_is_tied() {
    // Its reference is what transformers gives with the two apart.
    let apart = with_config("f16-wide-heads", &json!({"tie_word_embeddings": true}));
    edit_weights(&apart, |tensors| assert!(tensors.contains_key(HEAD)));
    assert!(error_of(&apart) < TOLERANCE);

    let tied = with_config("bf16-tied", &json!({}));
    edit_weights(&tied, |tensors| {
        tensors.insert(HEAD.into(), tensors[EMBEDDING].clone());
    });
    assert!(error_of(&tied) < TOLERANCE);
    edit_weights(&tied, |tensors| drop(tensors.remove(EMBEDDING)));
    assert!(error_of(&tied) < TOLERANCE);
}

/// The values are those of transformers 5.27's config classes.
#[test]
fn a_key_that_is_left_out_has_its_familys_default() {
    let sizes = |s: ModelShape| {
        [
            s.layers,
            s.intermediate,
            s.kv_heads,
            s.head_size,
            s.vocabulary,
            s.context,
        ]
    };
    for (kind, expected) in [
        ("llama", [32, 11008, 64, 16, 32000, 2048]),
        ("mistral", [32, 14336, 8, 16, 32000, 131_072]),
        ("qwen2", [32, 22016, 32, 16, 151_936, 32768]),
        ("qwen3", [32, 22016, 32, 128, 151_936, 32768]),
        ("smollm3", [36, 11008, 4, 16, 128_256, 32768]),
        ("phi3", [32, 8192, 64, 16, 32064, 4096]),
        ("gemma", [28, 24576, 16, 256, 256_000, 8192]),
        ("granite", [32, 11008, 64, 16, 32000, 2048]),
        ("olmo2", [32, 11008, 64, 16, 50304, 2048]),
    ] {
        let mut config =
            json!({"model_type": kind, "hidden_size": 1024, "num_attention_heads": 64});
        let shape =
            |config: &Value| brim_engine::read_dimensions(only_config(config).path()).unwrap();
        assert_eq!(sizes(shape(&config)), expected, "{kind}");
        config["num_key_value_heads"] = Value::Null;
        assert_eq!(shape(&config).kv_heads, 64);
    }
    assert!(brim_engine::read_dimensions(only_config(&json!({})).path()).is_err());

    let mistral = without(
        with_config("mistral", &json!({})),
        "max_position_embeddings",
    );
    assert_eq!(
        load(mistral.path()).unwrap().handshake().shape.context,
        131_072
    );
    let smollm3 = without(with_config("smollm3", &json!({})), "rope_parameters");
    let smollm3 = without(without(smollm3, "tie_word_embeddings"), "no_rope_layers");
    assert!(error_of(&smollm3) < TOLERANCE);
}

#[test]
fn each_family_decides_on_its_window_as_transformers_does() {
    let sliding = ["sliding_attention"; 32];
    for (config, window) in [
        (json!({"model_type": "mistral"}), Some(4096)),
        (
            json!({"model_type": "mistral", "sliding_window": null}),
            None,
        ),
        (json!({"model_type": "qwen2", "max_window_layers": 0}), None),
        (json!({"model_type": "qwen2", "layer_types": sliding}), None),
        (
            json!({"model_type": "qwen3", "use_sliding_window": true, "max_window_layers": 0}),
            Some(4096),
        ),
        (
            json!({"model_type": "smollm3", "use_sliding_window": true}),
            None,
        ),
        (
            json!({"model_type": "smollm3", "use_sliding_window": true, "sliding_window": 9, "no_rope_layer_interval": 1}),
            Some(9),
        ),
    ] {
        let shape = brim_engine::read_shape(only_config(&config).path());
        assert_eq!(shape.unwrap().window, window, "{config}");
    }
}

#[test]
fn an_empty_rope_scaling_does_not_hide_the_rotary_settings() {
    assert!(error_of(&with_config("f16-wide-heads", &json!({"rope_scaling": {}}))) < TOLERANCE);
}

#[test]
fn a_config_that_cannot_be_right_stops_start_up() {
    let old_form = |theta| json!({"rope_parameters": null, "rope_theta": theta});
    let llama3 =
        json!({"rope_type": "llama3", "factor": 8, "low_freq_factor": 4, "high_freq_factor": 1});
    for (checkpoint, changes, words) in [
        (
            "bf16-tied",
            json!({"num_hidden_layers": 1}),
            "num_hidden_layers is 1, but the weights",
        ),
        ("qwen2", json!({"num_hidden_layers": 1}), "have 2 layers"),
        ("bf16-tied", old_form(0.0), "rope_theta is 0"),
        ("bf16-tied", old_form(-1e4), "rope_theta is -10000"),
        ("bf16-tied", old_form(1e300), "rope_theta is inf"),
        (
            "qwen3",
            json!({"rope_parameters": {"rope_theta": 0}}),
            "rope_theta is 0",
        ),
        (
            "bf16-tied",
            json!({"rope_parameters": llama3}),
            "low_freq_factor is 4",
        ),
        (
            "bf16-tied",
            json!({"rope_scaling": {"type": "linear", "factor": 1e300}}),
            "positive factor",
        ),
        (
            "bf16-tied",
            json!({"rms_norm_eps": -1e-5}),
            "rms_norm_eps is -0.00001",
        ),
        (
            "bf16-tied",
            json!({"rms_norm_eps": 1e5}),
            "rms_norm_eps is 100000",
        ),
        (
            "bf16-tied",
            json!({"vocab_size": "101"}),
            "vocab_size: invalid type",
        ),
        (
            "smollm3",
            json!({"no_rope_layers": [1]}),
            "no_rope_layers lists 1 layers",
        ),
        (
            "smollm3",
            json!({"no_rope_layers": null, "no_rope_layer_interval": 0}),
            "no_rope_layer_interval is 0",
        ),
        (
            "smollm3",
            json!({"layer_types": ["full_attention"]}),
            "layer_types lists 1 layers",
        ),
        (
            "smollm3",
            json!({"layer_types": ["full_attention", "conv"]}),
            "layer_types has conv",
        ),
    ] {
        assert_refused(&with_config(checkpoint, &changes), &[words]);
    }
}

#[test]
fn one_weight_that_is_not_finite_stops_start_up() {
    use candle_core::DType::{BF16, F16, F32};
    for name in [
        EMBEDDING,
        "model.layers.1.mlp.up_proj.weight",
        "model.norm.weight",
    ] {
        for (dtype, bad) in [
            (BF16, f32::NAN),
            (F16, f32::INFINITY),
            (F32, f32::NEG_INFINITY),
        ] {
            let copy = with_config("bf16-tied", &json!({}));
            edit_weights(&copy, |tensors| {
                let tensor = tensors.get_mut(name).unwrap();
                let mut values = vec![0.5; tensor.elem_count()];
                *values.last_mut().unwrap() = bad;
                let changed = Tensor::from_vec(values, tensor.shape(), tensor.device());
                *tensor = changed.unwrap().to_dtype(dtype).unwrap();
            });
            assert_refused(&copy, &[name, "NaN or an infinity"]);
        }
    }
}
