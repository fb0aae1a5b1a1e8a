//! The sizes that brim supports. The names are those of `config.json`.

use anyhow::{Result, ensure};
use brim_step::ModelShape;

use crate::model::{Mixer, Model};

/// Kernels work in whole vectors of up to this many values.
const WIDTH_MULTIPLE: usize = 16;
pub const MAX_HEAD_SIZE: usize = 512;
/// Of a recurrent layer's keys and values.
pub const MAX_RECURRENT_SIZE: usize = 128;
/// These are far above any real model, and low enough that no product of sizes overflows.
const MAX_SIZE: usize = 1 << 24;
const MAX_COUNT: usize = 1 << 12;
const MAX_EXPERTS: usize = 1 << 10;
const MAX_EXPERT_WEIGHTS: usize = 1 << 36;

fn check(key: &str, value: usize, multiple: usize, most: usize) -> Result<()> {
    ensure!(
        (1..=most).contains(&value),
        "{key} is {value}; brim supports 1 to {most}"
    );
    ensure!(
        value.is_multiple_of(multiple),
        "{key} is {value}; brim supports multiples of {multiple}"
    );
    Ok(())
}

fn check_heads(heads: usize, kv_heads: usize, size: usize) -> Result<()> {
    check("num_key_value_heads", kv_heads, 1, MAX_COUNT)?;
    check("num_attention_heads", heads, kv_heads, MAX_COUNT)?;
    check("head_dim", size, WIDTH_MULTIPLE, MAX_HEAD_SIZE)
}

pub fn check_layer_count(layers: usize) -> Result<usize> {
    check("num_hidden_layers", layers, 1, MAX_COUNT).and(Ok(layers))
}

pub fn check_shape(shape: &ModelShape) -> Result<()> {
    check_layer_count(shape.layers)?;
    check("hidden_size", shape.hidden, WIDTH_MULTIPLE, MAX_SIZE)?;
    check(
        "intermediate_size",
        shape.intermediate,
        WIDTH_MULTIPLE,
        MAX_SIZE,
    )?;
    check_heads(shape.heads, shape.kv_heads, shape.head_size)?;
    check("vocab_size", shape.vocabulary, 1, MAX_SIZE)?;
    check("max_position_embeddings", shape.context, 1, MAX_SIZE)
}

#[rustfmt::skip]
pub fn check_layers(model: &Model) -> Result<()> {
    if let Some(width) = model.layer_embedding {
        check("hidden_size_per_layer_input", width, WIDTH_MULTIPLE, MAX_COUNT)?;
    }
    for layer in &model.layers {
        match &layer.mixer {
            Mixer::Attention(each) => {
                check_heads(each.heads, each.kv_heads, each.head_size)?;
                ensure!(each.window != Some(0), "sliding_window is 0; brim supports 1 or more, or null");
            }
            Mixer::DeltaNet(net) => {
                check("linear_num_key_heads", net.key_heads, 1, MAX_COUNT)?;
                check("linear_num_value_heads", net.value_heads, net.key_heads, MAX_COUNT)?;
                check("linear_key_head_dim", net.key_size, WIDTH_MULTIPLE, MAX_RECURRENT_SIZE)?;
                check("linear_value_head_dim", net.value_size, WIDTH_MULTIPLE, MAX_RECURRENT_SIZE)?;
            }
            Mixer::Latent(latent) => {
                check("q_lora_rank", latent.query_rank.unwrap_or(1), 1, MAX_SIZE)?;
                check("kv_lora_rank", latent.kv_rank, 1, MAX_SIZE)?;
                check("qk_rope_head_dim", latent.rotated_size, 1, MAX_HEAD_SIZE)?;
                check("qk_nope_head_dim", latent.unrotated_size, 1, MAX_HEAD_SIZE)?;
                check("v_head_dim", latent.value_size, 1, MAX_HEAD_SIZE)?;
            }
        }
        if let Some(mlp) = layer.mlp {
            check("the MLP's intermediate size", mlp.inner, WIDTH_MULTIPLE, MAX_SIZE)?;
        }
        if let Some(experts) = layer.experts {
            check("the count of experts", experts.count, 1, MAX_EXPERTS)?;
            check("num_experts_per_tok", experts.active, 1, experts.count)?;
            let most = MAX_EXPERT_WEIGHTS / model.shape.hidden;
            check("an expert's intermediate size", experts.inner, WIDTH_MULTIPLE, most.min(MAX_SIZE))?;
        }
    }
    Ok(())
}

pub fn check_token_types(types: usize) -> Result<usize> {
    check("type_vocab_size", types, 1, MAX_COUNT).and(Ok(types))
}

pub fn check_epsilon(key: &str, epsilon: f32) -> Result<f32> {
    ensure!(
        (0.0..1.0).contains(&epsilon),
        "{key} is {epsilon}; it must be from 0 to below 1"
    );
    Ok(epsilon)
}

pub fn check_theta(theta: f32) -> Result<f32> {
    ensure!(
        (1.0..=f32::MAX).contains(&theta),
        "rope_theta is {theta}; it must be a finite number from 1 up"
    );
    Ok(theta)
}

/// For a multiplier or a limit.
pub fn check_positive(key: &str, value: f32) -> Result<f32> {
    ensure!(
        value > 0.0 && value.is_finite(),
        "{key} is {value}; it must be a positive number"
    );
    Ok(value)
}
