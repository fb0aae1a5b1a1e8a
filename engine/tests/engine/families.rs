//! What sets the newer families apart: experts, mixed windows and recurrent states.

use brim_step::*;
use serde_json::json;

use crate::checkpoints::{TOLERANCE, assert_refused, error_of, with_config};
use crate::rig::*;

#[test]
fn no_family_matches_without_any_one_of_its_settings() {
    let rope = |checkpoint: &str, key: &str, value| {
        let mut rope = read_json(&folder(checkpoint).join("config.json"))["rope_parameters"].take();
        rope[key] = value;
        json!({"rope_parameters": rope})
    };
    for (checkpoint, changes) in [
        ("granite", json!({"embedding_multiplier": 5})),
        ("granite", json!({"residual_multiplier": 0.5})),
        ("granite", json!({"attention_multiplier": 0.25})),
        ("granite", json!({"logits_scaling": 1.5})),
        ("granite-moe", json!({"num_experts_per_tok": 3})),
        ("qwen3-moe", json!({"norm_topk_prob": true})),
        (
            "qwen3-moe",
            json!({"use_sliding_window": true, "sliding_window": 20, "max_window_layers": 2}),
        ),
        (
            "qwen2-yarn",
            json!({"layer_types": ["sliding_attention", "sliding_attention"]}),
        ),
        ("qwen2-yarn", rope("qwen2-yarn", "truncate", json!(false))),
        (
            "qwen2-yarn",
            rope("qwen2-yarn", "attention_factor", json!(1)),
        ),
        (
            "qwen3.5",
            rope("qwen3.5", "partial_rotary_factor", json!(0.5)),
        ),
        ("gemma4", json!({"final_logit_softcapping": null})),
        ("gemma4", json!({"hidden_activation": "silu"})),
        ("gemma4", json!({"sliding_window": 20})),
        ("gpt-oss", json!({"swiglu_limit": 7})),
        ("phi3", json!({"original_max_position_embeddings": 256})),
    ] {
        let error = error_of(&with_config(checkpoint, &changes));
        assert!(error > 2.0 * TOLERANCE, "{checkpoint} {changes}: {error}");
    }
}

#[test]
fn gemmas_settings_as_they_were_first_published_give_the_same_output() {
    let mut text = read_json(&folder("gemma3").join("config.json"))["text_config"].take();
    (text["rope_parameters"], text["layer_types"]) = (json!(null), json!(null));
    text["rope_scaling"] = json!({"rope_type": "linear", "factor": 8});
    text["sliding_window_pattern"] = json!(2);
    assert!(error_of(&with_config("gemma3", &json!({"text_config": text}))) < TOLERANCE);
    let heads =
        json!({"per_layer_config": null, "global_head_dim": 32, "num_global_key_value_heads": 1});
    assert!(error_of(&with_config("gemma4-moe", &heads)) < TOLERANCE);
}

#[test]
fn settings_that_no_kernel_could_run_are_refused_by_name() {
    for (checkpoint, changes, word) in [
        (
            "mixtral",
            json!({"num_experts_per_tok": 5}),
            "num_experts_per_tok is 5",
        ),
        (
            "mixtral",
            json!({"num_local_experts": 5}),
            "implies [5, 32]",
        ),
        (
            "granite",
            json!({"residual_multiplier": 0}),
            "residual_multiplier is 0",
        ),
        (
            "qwen3.5",
            json!({"linear_conv_kernel_dim": 3}),
            "linear_conv_kernel_dim is 3",
        ),
        (
            "qwen3.5",
            json!({"linear_num_value_heads": 3}),
            "linear_num_value_heads is 3",
        ),
        (
            "gemma4",
            json!({"num_kv_shared_layers": 3}),
            "no earlier layer",
        ),
        (
            "gemma4",
            json!({"use_bidirectional_attention": "all"}),
            "use_bidirectional_attention",
        ),
        (
            "gpt-oss",
            json!({"layer_types": ["chunked_attention", "full_attention"]}),
            "chunked_attention",
        ),
        ("phi3", json!({"head_dim": 32}), "long_factor"),
    ] {
        assert_refused(&with_config(checkpoint, &changes), &[word]);
    }
}

#[test]
fn the_work_of_deepseek_and_glm_is_counted_as_torch_counts_it() {
    for name in ["deepseek-v2", "deepseek-v3", "glm4-moe", "glm4-moe-lite"] {
        let folder = folder("counted").join(name);
        let shape = brim_engine::read_dimensions(&folder).unwrap();
        assert_meter_matches_torch(&shape, &folder);
        assert_eq!(
            read_json(&folder.join("reference.json"))["layer_weights"],
            shape.layer_weights()
        );
        // Three layers, each with a latent vector and its rotated part, or with a key and a value.
        let cached = if name == "glm4-moe" { 2 * 16 } else { 24 + 16 };
        assert_eq!(shape.kv_bytes_per_position(), 3 * cached * 2);
        assert!(brim_engine::read_shape(&folder).is_err());
    }
}

#[test]
fn a_step_says_how_many_experts_it_read() {
    let mut engine = load(&folder("granite-moe")).unwrap();
    let mut experts = |tokens: &[TokenId]| {
        let mut step = Step::default();
        step.push(0, tokens, &Vec::from_iter(0..7), None);
        run(&mut *engine, &step).experts
    };
    // Two layers, in which a row uses two of five.
    assert_eq!((experts(&[7]), experts(&[7; 9])), (4, 4));
    assert_eq!(experts(&Vec::from_iter(0..100)), 10);
}

/// `target` must give the same bits in any batch.
pub fn assert_saved_states_resume_exactly(target: brim_engine::Target) {
    let mut engine = brim_engine::load(&folder("qwen3.5"), &options(target)).unwrap();
    let tokens = Vec::from_iter((0..40).map(|at| at * 7 % 101));
    let expected = run_alone(&mut *engine, 0, &tokens, SCORED);
    let mut go_on = |start: usize, from, saves: &[(usize, StateId)]| {
        let mut step = Step::default();
        step.push(start, &tokens[start..], &[0, 1, 2], Some(SCORED));
        step.set_states(
            from,
            saves.iter().map(|&(rows, state)| Save { rows, state }),
        );
        run(&mut *engine, &step).sampled[0]
    };
    assert_eq!(go_on(0, 0, &[(1, 1), (16, 2), (39, 3), (40, 4)]), expected);
    // Three times, since a GPU then makes a graph of the step, and checks it.
    for (start, from) in [(1, 1), (16, 2), (16, 2), (39, 3), (39, 3), (39, 3)] {
        assert_eq!(go_on(start, from, &[(40 - start, 5)]), expected);
    }
    assert_eq!(go_on(16, 2, &[(2, 2), (24, 6)]), expected);
    assert_eq!(go_on(18, 2, &[(22, 2)]), expected);
    assert_ne!(go_on(16, 1, &[(24, 5)]), expected);
}

#[test]
fn a_sequence_goes_on_exactly_from_any_saved_state() {
    assert_saved_states_resume_exactly(cpu(brim_engine::InstructionSet::widest(), 2));
}

#[test]
fn a_step_whose_windows_or_states_are_wrong_is_refused() {
    let refusal = |checkpoint: &str, change: &dyn Fn(&mut Step)| {
        let (mut engine, mut step) = (load(&folder(checkpoint)).unwrap(), Step::default());
        for (state, table) in [(0, [0, 1, 2]), (1, [3, 4, 5])] {
            step.push(40, &[1, 2], &table, None);
            step.set_own_caches(&engine.handshake().shape, state);
        }
        run(&mut *engine, &step);
        change(&mut step);
        engine
            .run(&step, &mut StepResult::default())
            .unwrap_err()
            .to_string()
    };
    for (error, words) in [
        (
            refusal("gemma3", &|step| step.chunks[1].window_blocks.end -= 1),
            "1 of the 2 window blocks",
        ),
        (
            refusal("gemma3", &|step| step.window_blocks[0] = BlockId::MAX),
            "outside the pool",
        ),
        (
            refusal("gemma3", &|step| step.window_blocks[3] = 2),
            "twice to block 2",
        ),
        (
            refusal("gemma3", &|step| {
                step.set_states(0, [Save { rows: 9, state: 0 }])
            }),
            "has none",
        ),
        (
            refusal("qwen3.5", &|step| step.saves[0].rows = 1),
            "after its last row",
        ),
        (
            refusal("qwen3.5", &|step| step.saves[0].state = 1),
            "twice to state 1",
        ),
        (
            refusal("qwen3.5", &|step| step.saves[0].state = StateId::MAX),
            "outside the pool",
        ),
        (
            refusal("qwen3.5", &|step| step.chunks[0].state = StateId::MAX),
            "outside the pool",
        ),
        (
            refusal("qwen3.5", &|step| step.chunks[0].state = 1),
            "another chunk starts from",
        ),
        (
            refusal("qwen3.5", &|step| step.chunks[0].saves = 0..2),
            "out of order",
        ),
    ] {
        assert!(error.contains(words), "{error}");
    }
}
