//! The keys of `config.json` that brim reads, and the model that they describe.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use brim_step::ModelShape;
use serde::Deserialize;
use serde_json::Value;

use super::families::Family;
use super::limits::{check_epsilon, check_layers, check_positive, check_shape};
use super::rope::Rope;
use crate::model::{Activation, Experts, Model};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub num_hidden_layers: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_attention_heads: usize,
    pub num_key_value_heads: Option<usize>,
    pub head_dim: Option<usize>,
    pub vocab_size: usize,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f32,
    pub hidden_act: Option<String>,
    pub hidden_activation: Option<String>,
    pub attention_bias: bool,
    pub attention_out_bias: bool,
    pub mlp_bias: bool,
    pub tie_word_embeddings: bool,

    pub rope_theta: Option<f32>,
    pub rope_local_base_freq: Option<f32>,
    pub rope_scaling: Option<Rope>,
    pub rope_parameters: Option<Rope>,
    pub original_max_position_embeddings: Option<f32>,
    pub partial_rotary_factor: Option<f32>,
    /// In spite of its name, 1 for a layer that is rotated.
    pub no_rope_layers: Option<Vec<u8>>,
    pub no_rope_layer_interval: usize,

    pub layer_types: Option<Vec<String>>,
    pub sliding_window: Option<usize>,
    pub use_sliding_window: bool,
    pub max_window_layers: usize,
    pub sliding_window_pattern: usize,

    pub num_local_experts: Option<usize>,
    pub num_experts: Option<usize>,
    pub n_routed_experts: Option<usize>,
    pub num_experts_per_tok: usize,
    pub top_k_experts: Option<usize>,
    pub moe_intermediate_size: Option<usize>,
    pub norm_topk_prob: Option<bool>,
    pub decoder_sparse_step: usize,
    pub mlp_only_layers: Vec<usize>,
    pub first_k_dense_replace: usize,
    pub mlp_layer_types: Option<Vec<String>>,
    pub n_shared_experts: usize,
    pub shared_expert_intermediate_size: usize,
    pub swiglu_alpha: f32,
    pub swiglu_limit: f32,

    pub full_attention_interval: usize,
    pub linear_conv_kernel_dim: usize,
    pub linear_num_key_heads: usize,
    pub linear_num_value_heads: usize,
    pub linear_key_head_dim: usize,
    pub linear_value_head_dim: usize,

    pub q_lora_rank: Option<usize>,
    pub kv_lora_rank: usize,
    pub qk_rope_head_dim: usize,
    pub qk_nope_head_dim: usize,
    pub v_head_dim: usize,

    pub embedding_multiplier: f32,
    pub residual_multiplier: f32,
    pub attention_multiplier: f32,
    pub logits_scaling: f32,
    pub query_pre_attn_scalar: f32,
    pub final_logit_softcapping: Option<f32>,
    pub attn_logit_softcapping: Option<f32>,
    pub use_bidirectional_attention: Value,

    pub global_head_dim: usize,
    pub num_global_key_value_heads: Option<usize>,
    /// By the layer's number. It replaces the two keys above.
    pub per_layer_config: Option<BTreeMap<String, LayerSettings>>,
    pub attention_k_eq_v: bool,
    pub num_kv_shared_layers: usize,
    pub use_double_wide_mlp: bool,
    pub enable_moe_block: bool,
    pub hidden_size_per_layer_input: usize,
    pub vocab_size_per_layer_input: usize,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LayerSettings {
    pub head_dim: Option<usize>,
    pub num_key_value_heads: Option<usize>,
}

impl Settings {
    /// A model whose work can be counted. It lacks what [`Self::model`] adds.
    pub fn layers(&self, family: &Family) -> Result<Model> {
        let heads = self.num_attention_heads;
        let shape = ModelShape {
            layers: self.num_hidden_layers,
            hidden: self.hidden_size,
            intermediate: self.intermediate_size,
            heads,
            kv_heads: self.num_key_value_heads.unwrap_or(heads),
            head_size: self.head_size(),
            vocabulary: self.vocab_size,
            context: self.max_position_embeddings,
            weight_bytes: 2,
            ..ModelShape::UNKNOWN
        };
        check_shape(&shape)?;
        let mut model = Model::plain(shape);
        (model.norm_epsilon, model.tied_embeddings) = (self.rms_norm_eps, self.tie_word_embeddings);
        for (_, attention) in model.attentions_mut() {
            (attention.has_bias, attention.has_output_bias) =
                (self.attention_bias, self.attention_bias);
        }
        (family.adapt)(self, &mut model)?;
        check_layers(&model)?;
        Ok(model)
    }

    pub fn model(&self, family: &Family) -> Result<Model> {
        check_epsilon("rms_norm_eps", self.rms_norm_eps)?;
        let mut model = self.layers(family)?;
        let activation = self.hidden_activation.as_ref().or(self.hidden_act.as_ref());
        match activation.map_or("silu", String::as_str) {
            "silu" | "swish" => {}
            "gelu_pytorch_tanh" => model.activation = Activation::GELU,
            other => bail!("hidden_act is {other}; brim supports silu and gelu_pytorch_tanh"),
        }
        let is_bidirectional = &self.use_bidirectional_attention;
        for (key, is_set) in [
            ("mlp_bias", self.mlp_bias),
            (
                "attn_logit_softcapping",
                self.attn_logit_softcapping.is_some(),
            ),
            (
                "use_bidirectional_attention",
                is_bidirectional == true || is_bidirectional == "all",
            ),
        ] {
            ensure!(!is_set, "{key} is set, which brim does not support");
        }
        let cap = self.final_logit_softcapping;
        model.logit_cap = cap
            .map(|cap| check_positive("final_logit_softcapping", cap))
            .transpose()?;
        for (_, each) in model
            .attentions_mut()
            .filter(|(_, each)| each.rotary.dimensions > 0)
        {
            each.rotary = self.rotary(each.window.is_some(), each.head_size)?;
            ensure!(
                family.may_rotate_part || each.rotary.dimensions == each.head_size,
                "partial_rotary_factor is {}; for {} brim supports 1",
                each.rotary.dimensions as f32 / each.head_size as f32,
                family.model_type
            );
        }
        Ok(model.measured())
    }

    pub fn head_size(&self) -> usize {
        self.head_dim
            .unwrap_or(self.hidden_size / self.num_attention_heads.max(1))
    }

    pub fn for_each_layer<'a, T>(&self, key: &str, list: &'a [T]) -> Result<&'a [T]> {
        let layers = self.num_hidden_layers;
        list.get(..layers).with_context(|| {
            format!(
                "{key} lists {} layers, but num_hidden_layers is {layers}",
                list.len()
            )
        })
    }

    /// For each layer, whether it is of the kind `other` and not full attention. `usual` says so for a
    /// config with no `layer_types`.
    pub fn layers_of_kind(&self, other: &str, usual: impl Fn(usize) -> bool) -> Result<Vec<bool>> {
        let Some(kinds) = &self.layer_types else {
            return Ok((0..self.num_hidden_layers).map(usual).collect());
        };
        let is_other = |kind: &String| {
            ensure!(
                kind == other || kind == "full_attention",
                "layer_types has {kind}; brim supports full_attention and {other}"
            );
            Ok(kind == other)
        };
        self.for_each_layer("layer_types", kinds)?
            .iter()
            .map(is_other)
            .collect()
    }

    /// Gives the sliding layers their window.
    pub fn slide(&self, model: &mut Model, usual: impl Fn(usize) -> bool) -> Result<()> {
        let is_sliding = self.layers_of_kind("sliding_attention", usual)?;
        for (layer, attention) in model.attentions_mut() {
            attention.window = self.sliding_window.filter(|_| is_sliding[layer]);
        }
        Ok(())
    }

    pub fn experts(&self) -> Experts {
        let count = self
            .num_local_experts
            .or(self.num_experts)
            .or(self.n_routed_experts);
        Experts::plain(
            count.unwrap_or(0),
            self.top_k_experts.unwrap_or(self.num_experts_per_tok),
            self.moe_intermediate_size.unwrap_or(self.intermediate_size),
        )
    }
}
