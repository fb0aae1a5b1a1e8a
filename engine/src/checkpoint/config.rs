//! Reads `config.json`.
//!
//! A setting that would change the output and isn't implemented is refused by name, never ignored.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use brim_step::{ModelShape, TokenId};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{Family, Model, Quantisation, read_json};
use crate::rotary::{Rotary, Scaling};

/// For each model type whose FLOPs brim can count, what its config class in transformers gives a key
/// that is left out. The types that brim serves are in `family.rs`.
const DEFAULTS: &str = include_str!("defaults.json");
/// For these, `null` has a meaning of its own. For other keys it is as if they were left out.
const NULLABLE: [&str; 4] = [
    "num_key_value_heads",
    "head_dim",
    "sliding_window",
    "eos_token_id",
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
    max_position_embeddings: usize,
    rms_norm_eps: f32,
    hidden_act: Option<String>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    tie_word_embeddings: Option<bool>,
    rope_theta: Option<f32>,
    rope_scaling: Option<Rope>,
    rope_parameters: Option<Rope>,
    original_max_position_embeddings: Option<f32>,
    partial_rotary_factor: Option<f32>,
    sliding_window: Option<usize>,
    use_sliding_window: Option<bool>,
    #[serde(default)]
    max_window_layers: usize,
    layer_types: Option<Vec<String>>,
    /// In spite of its name, 1 for a layer that is rotated.
    no_rope_layers: Option<Vec<u8>>,
    #[serde(default)]
    no_rope_layer_interval: usize,
}

#[derive(Default, PartialEq, Deserialize)]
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

/// The end tokens are left empty: other files name them too.
pub fn read(folder: &Path) -> Result<(Model, Option<Quantisation>)> {
    let path = folder.join("config.json");
    let identity: Identity = read_json(&path)?;
    let model = || {
        let (family, kind) = identity.family()?;
        let quantisation = (identity.quantization_config.as_ref())
            .map(Quantisation::read)
            .transpose()?;
        anyhow::Ok((
            DecoderConfig::read(&path, kind)?.model(family)?,
            quantisation,
        ))
    };
    model().with_context(|| format!("can't serve {}", path.display()))
}

/// What transformers takes for the end token of a model that names none.
pub fn default_end_token(folder: &Path) -> Result<Option<TokenId>> {
    let path = folder.join("config.json");
    let (_, kind) = read_json::<Identity>(&path)?.family()?;
    Ok(TokenId::deserialize(&with_defaults(&path, kind)?["eos_token_id"]).ok())
}

pub fn read_dimensions(folder: &Path) -> Result<ModelShape> {
    let path = folder.join("config.json");
    let identity: Identity = read_json(&path)?;
    let shape = || {
        let kind = match (&identity.model_type, identity.architecture()) {
            (Some(kind), _) => kind.as_str(),
            (None, Some(name)) => Family::named(name).map_or("llama", |(_, kind)| kind),
            (None, None) => {
                // Or any JSON object would pass for the default Llama.
                let config: Value = read_json(&path)?;
                ensure!(config["hidden_size"].is_u64(), "it has no model_type");
                "llama"
            }
        };
        DecoderConfig::read(&path, kind)?.shape()
    };
    shape().with_context(|| format!("can't use {}", path.display()))
}

/// The names are those of `config.json`.
pub fn check_shape(shape: &ModelShape) -> Result<()> {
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
        ("num_attention_heads", shape.heads, shape.kv_heads, 1 << 12),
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
    Ok(())
}

pub fn check_epsilon(epsilon: f32) -> Result<f32> {
    ensure!(
        (0.0..1.0).contains(&epsilon),
        "rms_norm_eps is {epsilon}; it must be from 0 to below 1"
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

fn with_defaults(path: &Path, kind: &str) -> Result<Value> {
    let defaults: Map<String, Value> = serde_json::from_str(DEFAULTS)?;
    let mut config = defaults.get(kind).cloned().with_context(|| {
        let kinds = Vec::from_iter(defaults.keys().cloned()).join(", ");
        format!("it is of type {kind}; brim can count the work of {kinds}")
    })?;
    for (key, value) in read_json::<Map<String, Value>>(path)? {
        if !value.is_null() || NULLABLE.contains(&&*key) {
            config[key] = value;
        }
    }
    Ok(config)
}

impl Identity {
    fn architecture(&self) -> Option<&String> {
        self.architectures.as_ref()?.first()
    }

    fn family(&self) -> Result<(Family, &'static str)> {
        let name = self.architecture().or(self.model_type.as_ref());
        Family::named(name.map_or("not stated", String::as_str))
    }
}

impl DecoderConfig {
    fn read(path: &Path, kind: &str) -> Result<Self> {
        Ok(serde_path_to_error::deserialize(with_defaults(
            path, kind,
        )?)?)
    }

    fn model(&self, family: Family) -> Result<Model> {
        let activation = self.hidden_act.as_deref().unwrap_or("silu");
        ensure!(
            matches!(activation, "silu" | "swish"),
            "hidden_act is {activation}; brim supports silu"
        );
        for (key, bias) in [
            (
                "attention_bias",
                self.attention_bias.filter(|_| family != Family::Qwen2),
            ),
            ("mlp_bias", self.mlp_bias),
        ] {
            ensure!(
                bias != Some(true),
                "{key} is true; brim supports no biases but Qwen2's"
            );
        }
        let epsilon = check_epsilon(self.rms_norm_eps)?;
        let (shape, unrotated_layers) = (self.shape()?, self.unrotated_layers(family)?);
        let window = self.window(family, unrotated_layers.len())?;
        Ok(Model {
            shape: ModelShape {
                window: window.filter(|&window| window < shape.context),
                ..shape
            },
            family,
            norm_epsilon: epsilon,
            rotary: self.rotary()?,
            unrotated_layers,
            tied_embeddings: self.tie_word_embeddings == Some(true),
            end_tokens: Vec::new(),
        })
    }

    fn for_each_layer<'a, T>(&self, key: &str, list: &'a [T]) -> Result<&'a [T]> {
        let layers = self.num_hidden_layers;
        list.get(..layers).with_context(|| {
            format!(
                "{key} lists {} layers, but num_hidden_layers is {layers}",
                list.len()
            )
        })
    }

    fn unrotated_layers(&self, family: Family) -> Result<Vec<usize>> {
        let (layers, interval) = (0..self.num_hidden_layers, self.no_rope_layer_interval);
        Ok(match &self.no_rope_layers {
            _ if family != Family::SmolLm3 => Vec::new(),
            Some(rotated) => {
                let rotated = self.for_each_layer("no_rope_layers", rotated)?;
                layers.filter(|&layer| rotated[layer] == 0).collect()
            }
            None if interval == 0 => bail!("no_rope_layer_interval is 0; it must be 1 or more"),
            None => layers.skip(interval - 1).step_by(interval).collect(),
        })
    }

    fn window(&self, family: Family, unrotated_layers: usize) -> Result<Option<usize>> {
        let (layers, is_on) = (
            self.num_hidden_layers,
            self.use_sliding_window == Some(true),
        );
        let sliding = match (family, &self.layer_types) {
            (Family::Llama, _) => 0,
            (Family::Qwen2 | Family::Qwen3, _) | (Family::SmolLm3, None) if !is_on => 0,
            (_, Some(kinds)) => {
                let mut sliding = 0;
                for kind in self.for_each_layer("layer_types", kinds)? {
                    match kind.as_str() {
                        "full_attention" => {}
                        "sliding_attention" => sliding += 1,
                        _ => bail!(
                            "layer_types has {kind}; brim supports full_attention and sliding_attention"
                        ),
                    }
                }
                sliding
            }
            (Family::Mistral, None) => layers,
            (Family::SmolLm3, None) => unrotated_layers,
            (Family::Qwen2 | Family::Qwen3, None) => layers.saturating_sub(self.max_window_layers),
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
            context: self.max_position_embeddings,
            window: None,
            weight_bytes: 2,
            stored: None,
            kv_int8: false,
        };
        check_shape(&shape)?;
        Ok(shape)
    }

    fn rotary(&self) -> Result<Rotary> {
        let unset = Rope::default();
        let old_form = self.rope_scaling.as_ref().filter(|&rope| *rope != unset);
        let rope = old_form.or(self.rope_parameters.as_ref()).unwrap_or(&unset);
        if let Some(part) = rope.partial_rotary_factor.or(self.partial_rotary_factor) {
            ensure!(
                part == 1.0,
                "partial_rotary_factor is {part}; brim supports 1"
            );
        }
        let kind = rope.rope_type.as_ref().or(rope.old_rope_type.as_ref());
        let kind = kind.map_or("default", String::as_str);
        let needed = |key, value: Option<f32>| {
            (value.filter(|&v| v > 0.0 && v.is_finite()))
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
                    (self.original_max_position_embeddings)
                        .or(rope.original_max_position_embeddings)
                        .or(Some(self.max_position_embeddings as f32)),
                )?,
            },
            _ => bail!("its rotary scaling is {kind}; brim supports default, linear and llama3"),
        };
        if let Scaling::Llama3 {
            low_turns,
            high_turns,
            ..
        } = scaling
        {
            ensure!(
                low_turns <= high_turns,
                "low_freq_factor is {low_turns}; it must not be above high_freq_factor, {high_turns}"
            );
        }
        let theta = check_theta(rope.rope_theta.or(self.rope_theta).unwrap_or(1e4))?;
        Ok(Rotary { theta, scaling })
    }
}
