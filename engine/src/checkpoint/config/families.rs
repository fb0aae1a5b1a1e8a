//! The model families. Each is a function that turns a Llama's list of layers into its own.
//!
//! To add one: list it here and in `defaults.json`, and add a test checkpoint with `scripts/make_references.py`.

use anyhow::{Context, Result, bail, ensure};

use super::limits::check_positive;
use super::settings::{LayerSettings, Settings};
use crate::model::{
    Activation, CONVOLUTION, DeltaNet, Experts, HeadNorms, Keys, Latent, Mixer, Mlp, Model,
};

type Adapt = fn(&Settings, &mut Model) -> Result<()>;

pub struct Family {
    pub model_type: &'static str,
    /// `None` if brim can count its work for another server, but not run it.
    architecture: Option<&'static str>,
    pub adapt: Adapt,
    /// Whether transformers heeds `partial_rotary_factor` for it.
    pub may_rotate_part: bool,
}

const FAMILIES: &[Family] = &[
    served("llama", "LlamaForCausalLM", llama),
    served("mistral", "MistralForCausalLM", mistral),
    served("ministral3", "Ministral3ForCausalLM", mistral),
    served("mixtral", "MixtralForCausalLM", mixtral),
    served("qwen2", "Qwen2ForCausalLM", qwen2),
    served("qwen3", "Qwen3ForCausalLM", qwen3),
    served("qwen3_moe", "Qwen3MoeForCausalLM", qwen3_moe),
    served("qwen3_5_text", "Qwen3_5ForCausalLM", qwen3_5).rotating_part(),
    served("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", qwen3_5_moe).rotating_part(),
    served("smollm3", "SmolLM3ForCausalLM", smollm3),
    served("granite", "GraniteForCausalLM", granite),
    served("granitemoe", "GraniteMoeForCausalLM", granite_moe),
    served("gemma3_text", "Gemma3ForCausalLM", gemma3),
    served("gemma4_text", "Gemma4ForCausalLM", gemma4),
    served("gemma4_unified_text", "Gemma4UnifiedForCausalLM", gemma4),
    served("gpt_oss", "GptOssForCausalLM", gpt_oss),
    served("phi3", "Phi3ForCausalLM", mistral).rotating_part(),
    served("seed_oss", "SeedOssForCausalLM", seed_oss),
    counted("gemma", llama),
    counted("olmo2", llama),
    counted("glm4_moe", shared_experts),
    counted("glm4_moe_lite", deepseek),
    counted("deepseek_v2", deepseek),
    counted("deepseek_v3", deepseek),
];

const fn counted(model_type: &'static str, adapt: Adapt) -> Family {
    Family {
        model_type,
        architecture: None,
        adapt,
        may_rotate_part: false,
    }
}

const fn served(model_type: &'static str, architecture: &'static str, adapt: Adapt) -> Family {
    Family {
        architecture: Some(architecture),
        ..counted(model_type, adapt)
    }
}

impl Family {
    const fn rotating_part(self) -> Self {
        Self {
            may_rotate_part: true,
            ..self
        }
    }

    /// By its architecture or its model type.
    pub fn counted(name: &str) -> Result<&'static Self> {
        let is_named = |each: &&Self| each.model_type == name || each.architecture == Some(name);
        FAMILIES.iter().find(is_named).with_context(|| {
            let kinds = Vec::from_iter(FAMILIES.iter().map(|each| each.model_type)).join(", ");
            format!("it is of type {name}; brim can count the work of {kinds}")
        })
    }

    pub fn served(name: &str) -> Result<&'static Self> {
        let found = Self::counted(name)
            .ok()
            .filter(|found| found.architecture.is_some());
        found.with_context(|| {
            let all = Vec::from_iter(FAMILIES.iter().filter_map(|each| each.architecture));
            format!(
                "its architecture is {name}; brim supports {}, and encoders of the types {}",
                all.join(", "),
                super::encoder::MODEL_TYPES.join(", ")
            )
        })
    }
}

/// Whether a layer is the last of a run of so many.
fn ends_run(layer: usize, key: &str, interval: usize) -> Result<bool> {
    ensure!(interval > 0, "{key} is 0; it must be 1 or more");
    Ok((layer + 1).is_multiple_of(interval))
}

fn only_experts(model: &mut Model, experts: Experts) {
    for layer in &mut model.layers {
        (layer.mlp, layer.experts) = (None, Some(experts));
    }
}

fn llama(_: &Settings, _: &mut Model) -> Result<()> {
    Ok(())
}

fn mistral(settings: &Settings, model: &mut Model) -> Result<()> {
    settings.slide(model, |_| true)
}

fn mixtral(settings: &Settings, model: &mut Model) -> Result<()> {
    only_experts(model, settings.experts());
    mistral(settings, model)
}

fn qwen_windows(settings: &Settings, model: &mut Model) -> Result<()> {
    match settings.use_sliding_window {
        true => settings.slide(model, |layer| layer >= settings.max_window_layers),
        false => Ok(()),
    }
}

fn qwen2(settings: &Settings, model: &mut Model) -> Result<()> {
    for (_, attention) in model.attentions_mut() {
        (attention.has_bias, attention.has_output_bias) = (true, false);
    }
    qwen_windows(settings, model)
}

fn qwen3(settings: &Settings, model: &mut Model) -> Result<()> {
    for (_, attention) in model.attentions_mut() {
        attention.norms = HeadNorms::QueriesAndKeys;
    }
    qwen_windows(settings, model)
}

fn qwen3_moe(settings: &Settings, model: &mut Model) -> Result<()> {
    let experts = Experts {
        is_renormalised: settings.norm_topk_prob == Some(true),
        ..settings.experts()
    };
    for (index, layer) in model.layers.iter_mut().enumerate() {
        if ends_run(index, "decoder_sparse_step", settings.decoder_sparse_step)?
            && !settings.mlp_only_layers.contains(&index)
        {
            (layer.mlp, layer.experts) = (None, Some(experts));
        }
    }
    qwen3(settings, model)?;
    // Here transformers takes no notice of `max_window_layers`.
    settings.slide(model, |_| settings.use_sliding_window)
}

/// Also Qwen3.6.
fn qwen3_5(settings: &Settings, model: &mut Model) -> Result<()> {
    let (kernel, interval) = (
        settings.linear_conv_kernel_dim,
        settings.full_attention_interval,
    );
    ensure!(
        kernel == CONVOLUTION,
        "linear_conv_kernel_dim is {kernel}; brim supports {CONVOLUTION}"
    );
    ensure!(
        !settings.attention_bias,
        "attention_bias is set, which brim does not support for Qwen3.5"
    );
    let usual = |layer: usize| !(layer + 1).is_multiple_of(interval);
    let is_recurrent = settings.layers_of_kind("linear_attention", usual)?;
    for (layer, is_recurrent) in model.layers.iter_mut().zip(is_recurrent) {
        if is_recurrent {
            layer.mixer = Mixer::DeltaNet(DeltaNet {
                key_heads: settings.linear_num_key_heads,
                value_heads: settings.linear_num_value_heads,
                key_size: settings.linear_key_head_dim,
                value_size: settings.linear_value_head_dim,
                is_tiled: false,
            });
        }
    }
    for (_, attention) in model.attentions_mut() {
        (attention.norms, attention.has_gate) = (HeadNorms::QueriesAndKeys, true);
    }
    model.gain_offset = 1.0;
    Ok(())
}

fn qwen3_5_moe(settings: &Settings, model: &mut Model) -> Result<()> {
    let shared = Mlp {
        inner: settings.shared_expert_intermediate_size,
        has_gate: true,
    };
    for layer in &mut model.layers {
        (layer.mlp, layer.experts) = (Some(shared), Some(settings.experts()));
    }
    qwen3_5(settings, model)
}

fn smollm3(settings: &Settings, model: &mut Model) -> Result<()> {
    let mut is_unrotated = Vec::new();
    for (layer, attention) in model.attentions_mut() {
        is_unrotated.push(match &settings.no_rope_layers {
            Some(rotated) => settings.for_each_layer("no_rope_layers", rotated)?[layer] == 0,
            None => ends_run(
                layer,
                "no_rope_layer_interval",
                settings.no_rope_layer_interval,
            )?,
        });
        attention.rotary.dimensions *= usize::from(!is_unrotated[layer]);
    }
    settings.slide(model, |layer| {
        settings.use_sliding_window && is_unrotated[layer]
    })
}

fn granite(settings: &Settings, model: &mut Model) -> Result<()> {
    let scale = check_positive("attention_multiplier", settings.attention_multiplier)?;
    for (_, attention) in model.attentions_mut() {
        attention.scale = scale * (attention.head_size as f32).sqrt();
    }
    // Granite multiplies all that is added to the residual stream. Keeping the stream divided by that
    // number gives the same norms, and costs nothing.
    let residual = check_positive("residual_multiplier", settings.residual_multiplier)?;
    model.norm_epsilon /= residual * residual;
    model.embedding_scale =
        check_positive("embedding_multiplier", settings.embedding_multiplier)? / residual;
    model.logit_scale = check_positive("logits_scaling", settings.logits_scaling)?.recip();
    Ok(())
}

fn granite_moe(settings: &Settings, model: &mut Model) -> Result<()> {
    only_experts(model, settings.experts());
    granite(settings, model)
}

fn gemma(settings: &Settings, model: &mut Model) -> Result<()> {
    (model.has_post_norms, model.embedding_scale) = (true, (settings.hidden_size as f32).sqrt());
    settings.slide(model, |layer| {
        !(layer + 1).is_multiple_of(settings.sliding_window_pattern)
    })
}

fn gemma3(settings: &Settings, model: &mut Model) -> Result<()> {
    let scalar = check_positive("query_pre_attn_scalar", settings.query_pre_attn_scalar)?;
    for (_, attention) in model.attentions_mut() {
        attention.norms = HeadNorms::QueriesAndKeys;
        attention.scale = (attention.head_size as f32 / scalar).sqrt();
    }
    model.gain_offset = 1.0;
    gemma(settings, model)
}

fn gemma4(settings: &Settings, model: &mut Model) -> Result<()> {
    ensure!(
        !settings.attention_bias,
        "attention_bias is set, which brim does not support for Gemma 4"
    );
    gemma(settings, model)?;
    let layers = settings.num_hidden_layers;
    let first_shared = layers.saturating_sub(settings.num_kv_shared_layers);
    let global = LayerSettings {
        head_dim: Some(settings.global_head_dim),
        num_key_value_heads: settings
            .num_global_key_value_heads
            .filter(|_| settings.attention_k_eq_v),
    };
    // The last full and the last sliding layer that have their own keys, with their heads.
    let mut owners = [None; 2];
    for (layer, attention) in model.attentions_mut() {
        attention.window = attention.window.filter(|_| layer + 1 < layers);
        let is_sliding = attention.window.is_some();
        let own = match &settings.per_layer_config {
            Some(all) => {
                (all.iter().find(|(key, _)| key.parse() == Ok(layer))).map(|(_, own)| *own)
            }
            None => (!is_sliding).then_some(global),
        };
        attention.head_size = own
            .and_then(|own| own.head_dim)
            .unwrap_or(attention.head_size);
        attention.kv_heads = own
            .and_then(|own| own.num_key_value_heads)
            .unwrap_or(attention.kv_heads);
        (attention.norms, attention.scale) = (HeadNorms::All, (attention.head_size as f32).sqrt());
        let (owner, heads) = (
            &mut owners[usize::from(is_sliding)],
            (attention.kv_heads, attention.head_size),
        );
        attention.keys = match *owner {
            _ if layer < first_shared => {
                *owner = Some((layer, heads));
                if settings.attention_k_eq_v && !is_sliding {
                    Keys::AlsoValues
                } else {
                    Keys::Own
                }
            }
            Some((earlier, theirs)) if theirs == heads => Keys::OfLayer(earlier),
            _ => bail!("layer {layer} shares keys and values, but no earlier layer is of its kind"),
        };
    }
    let experts = Experts {
        has_own_norms: true,
        ..settings.experts()
    };
    for (index, layer) in model.layers.iter_mut().enumerate() {
        let is_wide = settings.use_double_wide_mlp && index >= first_shared;
        layer.mlp = Some(Mlp::plain(
            settings.intermediate_size << usize::from(is_wide),
        ));
        layer.experts = settings.enable_moe_block.then_some(experts);
    }
    model.has_layer_scales = true;
    model.layer_embedding = Some(settings.hidden_size_per_layer_input).filter(|&width| width > 0);
    ensure!(
        model.layer_embedding.is_none()
            || settings.vocab_size_per_layer_input == settings.vocab_size,
        "vocab_size_per_layer_input and vocab_size differ; brim supports one vocabulary"
    );
    Ok(())
}

fn gpt_oss(settings: &Settings, model: &mut Model) -> Result<()> {
    let experts = Experts {
        has_biases: true,
        is_interleaved: true,
        ..settings.experts()
    };
    only_experts(model, experts);
    model.activation = Activation {
        linear: check_positive("swiglu_alpha", settings.swiglu_alpha)?,
        cubic: 0.0,
        limit: check_positive("swiglu_limit", settings.swiglu_limit)?,
        offset: 1.0,
    };
    model
        .attentions_mut()
        .for_each(|(_, attention)| attention.has_sinks = true);
    settings.slide(model, |layer| layer % 2 == 0)
}

fn seed_oss(settings: &Settings, model: &mut Model) -> Result<()> {
    for (_, attention) in model.attentions_mut() {
        attention.has_output_bias = settings.attention_out_bias;
    }
    Ok(())
}

/// After the first few layers: routed experts, and some that every row uses.
fn shared_experts(settings: &Settings, model: &mut Model) -> Result<()> {
    let experts = settings.experts();
    let shared = experts.inner.saturating_mul(settings.n_shared_experts);
    let is_sparse = |index: usize| match &settings.mlp_layer_types {
        Some(kinds) => kinds.get(index).is_some_and(|kind| kind == "sparse"),
        None => index >= settings.first_k_dense_replace,
    };
    for (_, layer) in (model.layers.iter_mut().enumerate()).filter(|&(index, _)| is_sparse(index)) {
        (layer.mlp, layer.experts) = ((shared > 0).then_some(Mlp::plain(shared)), Some(experts));
    }
    Ok(())
}

fn deepseek(settings: &Settings, model: &mut Model) -> Result<()> {
    for layer in &mut model.layers {
        layer.mixer = Mixer::Latent(Latent {
            heads: settings.num_attention_heads,
            query_rank: settings.q_lora_rank,
            kv_rank: settings.kv_lora_rank,
            rotated_size: settings.qk_rope_head_dim,
            unrotated_size: settings.qk_nope_head_dim,
            value_size: settings.v_head_dim,
        });
    }
    shared_experts(settings, model)
}
