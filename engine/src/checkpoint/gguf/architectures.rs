//! llama.cpp's architectures. Each is a function that reads its own keys, and names its family in `config`.
//!
//! The converter leaves some settings out. They get the published models' values, as in llama.cpp.

use anyhow::{Context, Result, ensure};

use super::files::Files;
use super::metadata::{Metadata, flags};
use super::rope::FACTORS;
use crate::checkpoint::config::{LayerSettings, Rope, Settings};

type Read = fn(&Metadata, &Files, &mut Settings) -> Result<&'static str>;

pub struct Architecture {
    name: &'static str,
    pub read: Read,
    /// Whether the converter reorders the rows of queries and keys, to put each rotated pair side by side.
    pub is_paired: bool,
}

const SERVED: &[Architecture] = &[
    paired("llama", llama),
    paired("mistral3", llama),
    paired("smollm3", smollm3),
    paired("granite", granite),
    paired("granitemoe", granite),
    plain("qwen2", |metadata, _, settings| {
        unwindowed(metadata, settings).and(Ok("qwen2"))
    }),
    plain("qwen3", |metadata, _, settings| {
        unwindowed(metadata, settings).and(Ok("qwen3"))
    }),
    plain("qwen3moe", qwen3_moe),
    plain("qwen35", qwen3_5),
    plain("qwen35moe", qwen3_5),
    plain("gemma3", gemma3),
    plain("gemma4", gemma4),
    plain("gpt-oss", gpt_oss),
    plain("phi3", phi3),
];
const COUNTED: &[Architecture] = &[plain("deepseek2", deepseek), plain("glm4moe", glm4_moe)];
/// A guess, which holds only if the file has as many weights as it implies.
const OTHER: Architecture = plain("", |metadata, _, settings| {
    Ok(if experts(metadata, settings)? {
        "mixtral"
    } else {
        "llama"
    })
});

const fn plain(name: &'static str, read: Read) -> Architecture {
    Architecture {
        name,
        read,
        is_paired: false,
    }
}

const fn paired(name: &'static str, read: Read) -> Architecture {
    Architecture {
        is_paired: true,
        ..plain(name, read)
    }
}

impl Architecture {
    pub fn served(name: &str) -> Result<&'static Self> {
        SERVED
            .iter()
            .find(|each| each.name == name)
            .with_context(|| {
                let all = Vec::from_iter(SERVED.iter().map(|each| each.name)).join(", ");
                format!("its architecture is {name:.100}; brim supports {all}")
            })
    }

    pub fn counted(name: &str) -> &'static Self {
        SERVED
            .iter()
            .chain(COUNTED)
            .find(|each| each.name == name)
            .unwrap_or(&OTHER)
    }
}

/// Whether it has any.
fn experts(metadata: &Metadata, settings: &mut Settings) -> Result<bool> {
    settings.num_experts = metadata.count("expert_count")?;
    settings.num_experts_per_tok = metadata.count("expert_used_count")?.unwrap_or(0);
    settings.moe_intermediate_size = metadata.layer_count("expert_feed_forward_length", 0)?;
    Ok(settings.num_experts > Some(0))
}

fn window(metadata: &Metadata) -> Result<Option<usize>> {
    Ok(metadata
        .count("attention.sliding_window")?
        .filter(|&window| window > 0))
}

/// For a family whose files don't say which layers a window is for.
fn unwindowed(metadata: &Metadata, settings: &Settings) -> Result<()> {
    ensure!(
        window(metadata)?.is_none_or(|window| window >= settings.max_position_embeddings),
        "it sets {}, which brim does not support",
        metadata.key("attention.sliding_window")
    );
    Ok(())
}

fn layer_types(other: &str, is_other: impl IntoIterator<Item = bool>) -> Vec<String> {
    let kind = |is_other| if is_other { other } else { "full_attention" }.to_owned();
    is_other.into_iter().map(kind).collect()
}

/// Gives each layer's flag. The file lists them, or states a period that ends in a full layer.
fn sliding_layers(
    metadata: &Metadata,
    settings: &mut Settings,
    usual_period: usize,
) -> Result<Vec<bool>> {
    let layers = settings.num_hidden_layers;
    let by_period = |period| Vec::from_iter((1..=layers).map(|nth| !nth.is_multiple_of(period)));
    let stated = metadata.get("attention.sliding_window_pattern", |value| {
        value
            .as_usize()
            .map(by_period)
            .or_else(|| Some(flags(value)?.get(..layers)?.to_vec()))
    })?;
    let is_sliding = stated.unwrap_or_else(|| by_period(usual_period));
    settings.sliding_window = window(metadata)?;
    settings.layer_types = Some(layer_types("sliding_attention", is_sliding.iter().copied()));
    Ok(is_sliding)
}

/// Also Mistral and Mixtral.
fn llama(metadata: &Metadata, _: &Files, settings: &mut Settings) -> Result<&'static str> {
    settings.sliding_window = window(metadata)?;
    Ok(if experts(metadata, settings)? {
        "mixtral"
    } else {
        "mistral"
    })
}

fn phi3(metadata: &Metadata, _: &Files, settings: &mut Settings) -> Result<&'static str> {
    settings.sliding_window = window(metadata)?;
    Ok("phi3")
}

fn smollm3(metadata: &Metadata, _: &Files, settings: &mut Settings) -> Result<&'static str> {
    unwindowed(metadata, settings)?;
    let is_rotated = metadata.flags("attention.rope_pattern")?;
    settings.no_rope_layers = is_rotated.map(|all| all.into_iter().map(u8::from).collect());
    settings.no_rope_layer_interval = 4;
    Ok("smollm3")
}

fn granite(metadata: &Metadata, _: &Files, settings: &mut Settings) -> Result<&'static str> {
    ensure!(
        metadata.flag("rope.scaling.finetuned")? != Some(false),
        "{} is false, which turns rotation off; brim does not support that",
        metadata.key("rope.scaling.finetuned")
    );
    let usual = (settings.head_size() as f32).sqrt().recip();
    settings.attention_multiplier = metadata.number("attention.scale")?.unwrap_or(usual);
    settings.embedding_multiplier = metadata.number("embedding_scale")?.unwrap_or(1.0);
    settings.residual_multiplier = metadata.number("residual_scale")?.unwrap_or(1.0);
    settings.logits_scaling = metadata.needed("logit_scale", Metadata::number)?;
    Ok(if experts(metadata, settings)? {
        "granitemoe"
    } else {
        "granite"
    })
}

fn qwen3_moe(metadata: &Metadata, _: &Files, settings: &mut Settings) -> Result<&'static str> {
    experts(metadata, settings)?;
    (settings.norm_topk_prob, settings.decoder_sparse_step) = (Some(true), 1);
    Ok("qwen3_moe")
}

fn qwen3_5(metadata: &Metadata, _: &Files, settings: &mut Settings) -> Result<&'static str> {
    let needed = |name| metadata.needed(name, Metadata::count);
    settings.linear_conv_kernel_dim = needed("ssm.conv_kernel")?;
    settings.linear_key_head_dim = needed("ssm.state_size")?;
    settings.linear_num_key_heads = needed("ssm.group_count")?;
    settings.linear_num_value_heads = needed("ssm.time_step_rank")?;
    settings.linear_value_head_dim =
        needed("ssm.inner_size")? / settings.linear_num_value_heads.max(1);
    settings.full_attention_interval = metadata.count("full_attention_interval")?.unwrap_or(4);
    let (is_recurrent, layers) = (
        metadata.flags("attention.recurrent_layers")?,
        settings.num_hidden_layers,
    );
    settings.layer_types =
        is_recurrent.map(|all| layer_types("linear_attention", all.into_iter().take(layers)));
    if !experts(metadata, settings)? {
        return Ok("qwen3_5_text");
    }
    settings.shared_expert_intermediate_size = needed("expert_shared_feed_forward_length")?;
    Ok("qwen3_5_moe_text")
}

/// Gives the sliding layers' flags.
fn gemma(metadata: &Metadata, settings: &mut Settings) -> Result<Vec<bool>> {
    settings.hidden_activation = Some("gelu_pytorch_tanh".into());
    settings.rope_local_base_freq = Some(metadata.number("rope.freq_base_swa")?.unwrap_or(1e4));
    settings.final_logit_softcapping = metadata
        .number("final_logit_softcapping")?
        .filter(|&cap| cap != 0.0);
    sliding_layers(metadata, settings, 6)
}

fn gemma3(metadata: &Metadata, _: &Files, settings: &mut Settings) -> Result<&'static str> {
    /// Only this size doesn't scale its queries by the head's size.
    const LAYERS_OF_27B: usize = 62;
    gemma(metadata, settings)?;
    settings.query_pre_attn_scalar = match settings.num_hidden_layers {
        LAYERS_OF_27B => settings.hidden_size / settings.num_attention_heads.max(1),
        _ => settings.head_size(),
    } as f32;
    Ok("gemma3_text")
}

fn gemma4(metadata: &Metadata, files: &Files, settings: &mut Settings) -> Result<&'static str> {
    files.find(FACTORS)?;
    let is_sliding = gemma(metadata, settings)?;
    let sliding_size = metadata.needed("attention.key_length_swa", Metadata::count)?;
    metadata.expect("attention.value_length_swa", sliding_size)?;
    metadata.expect("rope.dimension_count_swa", sliding_size)?;
    let own = is_sliding.iter().enumerate().map(|(layer, &is_sliding)| {
        let own = LayerSettings {
            head_dim: is_sliding.then_some(sliding_size),
            num_key_value_heads: metadata.layer_count("attention.head_count_kv", layer)?,
        };
        Ok((layer.to_string(), own))
    });
    settings.per_layer_config = Some(own.collect::<Result<_>>()?);
    // Only the tensors tell.
    let first_full = is_sliding.iter().position(|is_sliding| !is_sliding);
    settings.attention_k_eq_v = first_full.is_some_and(|layer| {
        files.has(&format!("blk.{layer}.attn_k.weight"))
            && !files.has(&format!("blk.{layer}.attn_v.weight"))
    });
    let last_inner = metadata.layer_count("feed_forward_length", is_sliding.len() - 1)?;
    settings.use_double_wide_mlp = last_inner > Some(settings.intermediate_size);
    settings.num_kv_shared_layers = metadata.count("attention.shared_kv_layers")?.unwrap_or(0);
    settings.hidden_size_per_layer_input = metadata
        .count("embedding_length_per_layer_input")?
        .unwrap_or(0);
    settings.vocab_size_per_layer_input = settings.vocab_size;
    settings.enable_moe_block = experts(metadata, settings)?;
    Ok("gemma4_text")
}

fn gpt_oss(metadata: &Metadata, _: &Files, settings: &mut Settings) -> Result<&'static str> {
    experts(metadata, settings)?;
    sliding_layers(metadata, settings, 2)?;
    (settings.swiglu_alpha, settings.swiglu_limit) = (1.702, 7.0);
    // Older files don't state it.
    settings.rope_scaling = Some(Rope {
        truncate: Some(false),
        ..Rope::default()
    });
    Ok("gpt_oss")
}

fn glm4_moe(metadata: &Metadata, _: &Files, settings: &mut Settings) -> Result<&'static str> {
    experts(metadata, settings)?;
    settings.first_k_dense_replace = metadata.count("leading_dense_block_count")?.unwrap_or(0);
    settings.n_shared_experts = metadata.count("expert_shared_count")?.unwrap_or(0);
    Ok("glm4_moe")
}

/// Also GLM-4.7-Flash.
fn deepseek(metadata: &Metadata, files: &Files, settings: &mut Settings) -> Result<&'static str> {
    glm4_moe(metadata, files, settings)?;
    let needed = |name| metadata.needed(name, Metadata::count);
    // Newer files give the usual keys to the latent vector, as if it were one KV head.
    let size = |newer, older| metadata.count(newer)?.map_or_else(|| needed(older), Ok);
    let key_size = size("attention.key_length_mla", "attention.key_length")?;
    settings.v_head_dim = size("attention.value_length_mla", "attention.value_length")?;
    settings.qk_rope_head_dim = needed("rope.dimension_count")?;
    settings.qk_nope_head_dim = key_size.saturating_sub(settings.qk_rope_head_dim);
    settings.q_lora_rank = metadata
        .count("attention.q_lora_rank")?
        .filter(|&rank| rank > 0);
    settings.kv_lora_rank = needed("attention.kv_lora_rank")?;
    (settings.head_dim, settings.num_key_value_heads) = (Some(settings.qk_rope_head_dim), None);
    Ok("deepseek_v3")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_gemma_3_27b_scales_its_queries_by_its_hidden_size() {
        let files = Files::open("tests/gguf/converted/gemma3/model.gguf".as_ref()).unwrap();
        // The published 12B and 27B.
        for (layers, hidden, heads, head_size, scalar) in
            [(48, 3840, 16, 256, 256.0), (62, 5376, 32, 128, 168.0)]
        {
            let mut settings = Settings {
                num_hidden_layers: layers,
                hidden_size: hidden,
                num_attention_heads: heads,
                head_dim: Some(head_size),
                ..Settings::default()
            };
            gemma3(&Metadata::of(&files.header).unwrap(), &files, &mut settings).unwrap();
            assert_eq!(settings.query_pre_attn_scalar, scalar);
        }
    }
}
