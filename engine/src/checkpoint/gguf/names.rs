//! The names that a GGUF file gives its tensors, for the ones that brim asks for.

use super::files::Files;
use crate::model::{Keys, Mixer, Model};

pub const EMBEDDING: &str = "token_embd.weight";
pub const HEAD: &str = "output.weight";
pub const LAYER_EMBEDDINGS: &str = "per_layer_token_embd.weight";
/// Of a tensor or of its module. Where architectures differ there are several rows, with the usual name last.
const NAMES: &[(&str, &str)] = &[
    ("model.embed_tokens", "token_embd"),
    ("model.embed_tokens_per_layer", "per_layer_token_embd"),
    ("model.per_layer_model_projection", "per_layer_model_proj"),
    ("model.per_layer_projection_norm", "per_layer_proj_norm"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "post_attention_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
    ("post_feedforward_layernorm_1", "post_ffw_norm_1"),
    ("post_feedforward_layernorm_2", "post_ffw_norm_2"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("self_attn.sinks", "attn_sinks.weight"),
    ("linear_attn.in_proj_qkv", "attn_qkv"),
    ("linear_attn.in_proj_z", "attn_gate"),
    ("linear_attn.in_proj_b", "ssm_beta"),
    ("linear_attn.in_proj_a", "ssm_alpha"),
    ("linear_attn.out_proj", "ssm_out"),
    ("linear_attn.conv1d", "ssm_conv1d"),
    ("linear_attn.norm", "ssm_norm"),
    ("linear_attn.A_log", "ssm_a"),
    ("linear_attn.dt_bias", "ssm_dt.bias"),
    ("mlp.gate_proj", "ffn_gate_shexp"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up_shexp"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down_shexp"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
    ("router", "ffn_gate_inp"),
    ("router.per_expert_scale", "ffn_down_exps.scale"),
    ("experts.gate_proj", "ffn_gate_exps"),
    ("experts.up_proj", "ffn_up_exps"),
    ("experts.down_proj", "ffn_down_exps"),
    ("per_layer_input_gate", "inp_gate"),
    ("per_layer_projection", "proj"),
    ("post_per_layer_input_norm", "post_norm"),
    ("layer_scalar", "layer_output_scale.weight"),
];

/// `prefix` is that of the tensor's layer in the file.
pub fn in_file(files: &Files, prefix: &str, name: &str) -> String {
    let renamed = NAMES.iter().filter_map(|(ours, theirs)| {
        let ending = name.strip_prefix(ours)?;
        ["", ".weight", ".bias", ".scale"]
            .contains(&ending)
            .then(|| format!("{prefix}{theirs}{ending}"))
    });
    let chosen = renamed.reduce(|earlier, later| if files.has(&earlier) { earlier } else { later });
    chosen.unwrap_or_else(|| format!("{prefix}{name}"))
}

/// A tensor's layer, and the rest of its name.
pub fn in_layer(name: &str) -> Option<(usize, &str)> {
    let (layer, rest) = name.strip_prefix("blk.")?.split_once('.')?;
    Some((layer.parse().ok()?, rest))
}

/// Whether a sound file may have this tensor though brim has no use for it.
pub fn is_spare(name: &str, model: &Model, mtp_layers: usize) -> bool {
    in_layer(name).is_some_and(|(layer, rest)| {
        match model.layers.get(layer).map(|layer| &layer.mixer) {
            None => layer - model.layers.len() < mtp_layers,
            Some(Mixer::Attention(attention)) => {
                matches!(attention.keys, Keys::OfLayer(_))
                    && ["attn_k.weight", "attn_v.weight", "attn_k_norm.weight"].contains(&rest)
            }
            Some(_) => false,
        }
    })
}
