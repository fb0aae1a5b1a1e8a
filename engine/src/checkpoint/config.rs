//! Reads `config.json` and `generation_config.json`.
//!
//! A setting that would change the output and isn't implemented is refused by name, never ignored.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use brim_step::{ModelShape, TokenId};
use serde::Deserialize;
use serde_json::Value;

use super::{Family, Model, read_json};
use crate::rotary::{Rotary, Scaling};

/// Model types whose FLOPs brim can count for another server. Those that it serves are in `family.rs`.
const COUNTABLE: [&str; 9] = [
    "llama", "mistral", "qwen2", "qwen3", "smollm3", "phi3", "gemma", "granite", "olmo2",
];
/// Kernels work in whole vectors of up to this many values.
const WIDTH_MULTIPLE: usize = 16;
pub const MAX_HEAD_SIZE: usize = 256;
/// Far above any real model, and low enough that no product of sizes overflows.
const MAX_SIZE: usize = 1 << 24;

/// Read first, since another architecture's config may lack Llama's fields.
#[derive(Deserialize)]
struct Identity {
    architectures: Option<Vec<String>>,
    model_type: Option<String>,
    quantization_config: Option<Value>,
}

#[derive(Deserialize)]
struct DecoderConfig {
    num_hidden_layers: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    vocab_size: usize,
    max_position_embeddings: Option<usize>,
    rms_norm_eps: Option<f32>,
    hidden_act: Option<String>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    tie_word_embeddings: Option<bool>,
    rope_theta: Option<f32>,
    rope_scaling: Option<Rope>,
    rope_parameters: Option<Rope>,
    partial_rotary_factor: Option<f32>,
    eos_token_id: Option<EndTokens>,
    /// `null` means no window. If the key is absent, the window is transformers' default.
    #[serde(default = "usual_window")]
    sliding_window: Option<usize>,
    use_sliding_window: Option<bool>,
    max_window_layers: Option<usize>,
    layer_types: Option<Vec<String>>,
    /// In spite of its name, 1 for a layer that is rotated.
    no_rope_layers: Option<Vec<u8>>,
    no_rope_layer_interval: Option<usize>,
}

fn usual_window() -> Option<usize> {
    Some(4096)
}

#[derive(Default, Deserialize)]
struct Rope {
    rope_type: Option<String>,
    #[serde(rename = "type")]
    old_rope_type: Option<String>,
    rope_theta: Option<f32>,
    factor: Option<f32>,
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    original_max_position_embeddings: Option<f32>,
    partial_rotary_factor: Option<f32>,
}

#[derive(Deserialize)]
struct Generation {
    eos_token_id: Option<EndTokens>,
}

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "eos_token_id must be a token id or a list of them"
)]
enum EndTokens {
    One(TokenId),
    Many(Vec<TokenId>),
}

pub fn read(folder: &Path) -> Result<Model> {
    let path = folder.join("config.json");
    let in_config = || format!("can't serve {}", path.display());
    let family = read_json::<Identity>(&path)?
        .family()
        .with_context(in_config)?;
    let config: DecoderConfig = read_json(&path)?;
    let mut model = config.model(family).with_context(in_config)?;

    let generation = folder.join("generation_config.json");
    let more = match generation.exists() {
        true => read_json::<Generation>(&generation)?.eos_token_id,
        false => None,
    };
    for tokens in [config.eos_token_id, more].into_iter().flatten() {
        match tokens {
            EndTokens::One(token) => model.end_tokens.push(token),
            EndTokens::Many(tokens) => model.end_tokens.extend(tokens),
        }
    }
    let vocabulary = model.shape.vocabulary;
    model.end_tokens.retain(|&t| (t as usize) < vocabulary);
    model.end_tokens.sort_unstable();
    model.end_tokens.dedup();
    Ok(model)
}

/// For counting another server's work: any dense decoder with a gated MLP, quantised or not.
pub fn read_dimensions(folder: &Path) -> Result<ModelShape> {
    let path = folder.join("config.json");
    let kind = read_json::<Identity>(&path)?
        .model_type
        .unwrap_or("llama".into());
    ensure!(
        COUNTABLE.contains(&&*kind),
        "{} is of type {kind}; brim can count the work of {}",
        path.display(),
        COUNTABLE.join(", ")
    );
    read_json::<DecoderConfig>(&path)?
        .shape()
        .with_context(|| format!("can't use {}", path.display()))
}

impl Identity {
    fn family(self) -> Result<Family> {
        let named = self
            .architectures
            .and_then(|names| names.into_iter().next());
        let name = named.or(self.model_type).unwrap_or("not stated".into());
        let family = Family::named(&name)?;
        if let Some(quantization) = self.quantization_config {
            bail!(
                "it has a quantization_config ({}); brim supports bf16, f16 and f32 weights, so use the unquantised model",
                quantization["quant_method"]
                    .as_str()
                    .unwrap_or("unnamed method")
            );
        }
        Ok(family)
    }
}

impl DecoderConfig {
    /// Defaults are those of transformers' configs.
    fn model(&self, family: Family) -> Result<Model> {
        let activation = self.hidden_act.as_deref().unwrap_or("silu");
        ensure!(
            matches!(activation, "silu" | "swish"),
            "hidden_act is {activation}; brim supports silu"
        );
        for (key, bias) in [
            ("attention_bias", self.attention_bias),
            ("mlp_bias", self.mlp_bias),
        ] {
            ensure!(
                bias != Some(true),
                "{key} is true; brim supports no biases but Qwen2's"
            );
        }
        let shape = self.shape()?;
        let is_unrotated = |&layer: &usize| match &self.no_rope_layers {
            _ if family != Family::SmolLm3 => false,
            Some(rotated) => rotated.get(layer) == Some(&0),
            None => (layer + 1).is_multiple_of(self.no_rope_layer_interval.unwrap_or(4)),
        };
        Ok(Model {
            shape: ModelShape {
                window: self
                    .window(family)?
                    .filter(|&window| window < shape.context),
                ..shape
            },
            family,
            norm_epsilon: self.rms_norm_eps.unwrap_or(1e-6),
            rotary: self.rotary(family)?,
            unrotated_layers: (0..shape.layers).filter(is_unrotated).collect(),
            tied_embeddings: self
                .tie_word_embeddings
                .unwrap_or(family == Family::SmolLm3),
            end_tokens: Vec::new(),
        })
    }

    fn window(&self, family: Family) -> Result<Option<usize>> {
        let layers = self.num_hidden_layers;
        let sliding = match (family, &self.layer_types) {
            (Family::Llama, _) => 0,
            (_, Some(kinds)) => kinds
                .iter()
                .filter(|kind| *kind != "full_attention")
                .count(),
            (Family::Mistral, None) => layers,
            _ if self.use_sliding_window == Some(true) => {
                layers.saturating_sub(self.max_window_layers.unwrap_or(28))
            }
            _ => 0,
        };
        let window = self.sliding_window.filter(|_| sliding > 0);
        ensure!(
            window != Some(0),
            "sliding_window is 0; brim supports 1 or more, or null"
        );
        ensure!(
            window.is_none() || sliding == layers,
            "{sliding} of its {layers} layers have a sliding window; brim supports all or none"
        );
        Ok(window)
    }

    fn shape(&self) -> Result<ModelShape> {
        let heads = self.num_attention_heads;
        let shape = ModelShape {
            layers: self.num_hidden_layers,
            hidden: self.hidden_size,
            intermediate: self.intermediate_size,
            heads,
            kv_heads: self.num_key_value_heads.unwrap_or(heads),
            head_size: self.head_dim.unwrap_or(self.hidden_size / heads.max(1)),
            vocabulary: self.vocab_size,
            context: self.max_position_embeddings.unwrap_or(2048),
            window: None,
            weight_bytes: 2,
        };
        for (key, value, multiple, most) in [
            ("num_hidden_layers", shape.layers, 1, 1 << 12),
            ("hidden_size", shape.hidden, WIDTH_MULTIPLE, MAX_SIZE),
            (
                "intermediate_size",
                shape.intermediate,
                WIDTH_MULTIPLE,
                MAX_SIZE,
            ),
            ("num_key_value_heads", shape.kv_heads, 1, 1 << 12),
            ("num_attention_heads", heads, shape.kv_heads, 1 << 12),
            ("head_dim", shape.head_size, WIDTH_MULTIPLE, MAX_HEAD_SIZE),
            ("vocab_size", shape.vocabulary, 1, MAX_SIZE),
            ("max_position_embeddings", shape.context, 1, MAX_SIZE),
        ] {
            ensure!(
                (1..=most).contains(&value),
                "{key} is {value}; brim supports 1 to {most}"
            );
            ensure!(
                value.is_multiple_of(multiple),
                "{key} is {value}; brim supports multiples of {multiple}"
            );
        }
        Ok(shape)
    }

    fn rotary(&self, family: Family) -> Result<Rotary> {
        let unset = Rope::default();
        let given = self.rope_scaling.as_ref().or(self.rope_parameters.as_ref());
        let rope = given.unwrap_or(&unset);
        if let Some(part) = rope.partial_rotary_factor.or(self.partial_rotary_factor) {
            ensure!(
                part == 1.0,
                "partial_rotary_factor is {part}; brim supports 1"
            );
        }
        let kind = rope.rope_type.as_ref().or(rope.old_rope_type.as_ref());
        let kind = kind.map_or("default", String::as_str);
        let needed = |key, value: Option<f32>| {
            (value.filter(|&v| v > 0.0))
                .with_context(|| format!("rotary scaling {kind} needs a positive {key}"))
        };
        let scaling = match kind {
            "default" => Scaling::None,
            "linear" => Scaling::Linear {
                factor: needed("factor", rope.factor)?,
            },
            "llama3" => Scaling::Llama3 {
                factor: needed("factor", rope.factor)?,
                low_turns: needed("low_freq_factor", rope.low_freq_factor)?,
                high_turns: needed("high_freq_factor", rope.high_freq_factor)?,
                original_context: needed(
                    "original_max_position_embeddings",
                    rope.original_max_position_embeddings,
                )?,
            },
            _ => bail!("its rotary scaling is {kind}; brim supports default, linear and llama3"),
        };
        Ok(Rotary {
            theta: rope
                .rope_theta
                .or(self.rope_theta)
                .unwrap_or(if family == Family::SmolLm3 { 2e6 } else { 1e4 }),
            scaling,
        })
    }
}
