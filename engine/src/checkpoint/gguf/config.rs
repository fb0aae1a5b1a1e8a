//! Reads a model's settings from a GGUF file's metadata.
//!
//! A setting that isn't implemented is refused by name, never ignored.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use brim_gguf::{Header, Value};
use brim_step::{ModelShape, StoredBytes, TokenId};

use super::files::Files;
use super::{EMBEDDING, HEAD};
use crate::checkpoint::config::{check_epsilon, check_shape, check_theta};
use crate::model::{HeadNorms, Model};
use crate::rotary::{Rotary, Scaling};

/// Mistral's files say `llama`.
const ARCHITECTURES: [&str; 4] = ["llama", "qwen2", "qwen3", "smollm3"];
/// The settings that are read here, or that have no effect on these architectures.
const KNOWN: [&str; 20] = [
    "attention.head_count",
    "attention.head_count_kv",
    "attention.key_length",
    "attention.layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon",
    "attention.sliding_window",
    "attention.value_length",
    "block_count",
    "context_length",
    "embedding_length",
    "feed_forward_length",
    "rope.dimension_count",
    "rope.freq_base",
    "rope.scale_linear",
    "rope.scaling.factor",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "rope.scaling.type",
    "tensor_data_layout",
    "vocab_size",
];
/// These turn nothing on when they are 0.
const OFF_AT_ZERO: [&str; 3] = ["expert_count", "expert_used_count", "pooling_type"];
/// A file doesn't say which of SmolLM3's layers are unrotated. llama.cpp takes every fourth.
const UNROTATED_INTERVAL: usize = 4;
/// A file names one end token, and a chat model often has several.
const END_TEXTS: [&str; 7] = [
    "</s>",
    "<|end|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|im_end|>",
];
const CONTROL_TOKEN: usize = 3;

/// The keys that start with the architecture's name.
struct Settings<'a> {
    header: &'a Header,
    architecture: &'a str,
}

impl<'a> Settings<'a> {
    fn of(header: &'a Header) -> Result<Self> {
        let architecture = header.get("general.architecture", Value::as_str)?;
        Ok(Self {
            header,
            architecture: architecture.context("it has no general.architecture")?,
        })
    }

    fn key(&self, name: &str) -> String {
        format!("{}.{name}", self.architecture)
    }

    fn count(&self, name: &str) -> Result<Option<usize>> {
        self.header.get(&self.key(name), Value::as_usize)
    }

    fn number(&self, name: &str) -> Result<Option<f32>> {
        self.header.get(&self.key(name), Value::as_f32)
    }

    fn needed<T>(&self, name: &str, read: fn(&Self, &str) -> Result<Option<T>>) -> Result<T> {
        read(self, name)?.with_context(|| format!("it has no {:.100}", self.key(name)))
    }

    fn refuse_unknown(&self) -> Result<()> {
        let prefix = self.key("");
        for (key, value) in &self.header.metadata {
            let is_harmless = |name| {
                KNOWN.contains(&name)
                    || (OFF_AT_ZERO.contains(&name) && value.as_usize() == Some(0))
                    || (name == "attention.causal" && value.as_bool() == Some(true))
            };
            ensure!(
                key.strip_prefix(&prefix).is_none_or(is_harmless),
                "it sets {key:.100}, which brim does not support"
            );
        }
        Ok(())
    }

    fn rotary(&self, head_size: usize) -> Result<Rotary> {
        if let Some(rotated) = self.count("rope.dimension_count")? {
            ensure!(
                rotated == head_size,
                "{} is {rotated}; brim supports only the whole head, of {head_size}",
                self.key("rope.dimension_count")
            );
        }
        let kind = (self.header).get(&self.key("rope.scaling.type"), Value::as_str)?;
        let factor = (self.number("rope.scaling.factor")?).or(self.number("rope.scale_linear")?);
        // As in llama.cpp, a factor alone is linear, and 0 stands for none.
        let scaling = match (kind.unwrap_or("linear"), factor.filter(|&f| f != 0.0)) {
            ("none", _) | ("linear", None) => Scaling::None,
            ("linear", Some(factor)) => {
                ensure!(
                    factor > 0.0 && factor.is_normal(),
                    "rotary scaling linear needs a positive factor"
                );
                Scaling::Linear { factor }
            }
            (kind, _) => {
                bail!("its rotary scaling is {kind:.100}; brim supports linear and rope_freqs")
            }
        };
        let theta = check_theta(self.number("rope.freq_base")?.unwrap_or(1e4))?;
        Ok(Rotary {
            scaling,
            ..Rotary::plain(theta, head_size)
        })
    }
}

/// With no end tokens, and without the rotary factors that are a tensor.
pub fn model(files: &Files) -> Result<Model> {
    let settings = Settings::of(&files.header)?;
    let name = settings.architecture;
    ensure!(
        ARCHITECTURES.contains(&name),
        "its architecture is {name:.100}; brim supports {}",
        ARCHITECTURES.join(", ")
    );
    let shape = dimensions(files)?;
    let rotary = settings.rotary(shape.head_size)?;
    settings.refuse_unknown()?;
    let window = (settings.count("attention.sliding_window")?)
        .filter(|window| (1..shape.context).contains(window));
    ensure!(
        window.is_none() || name == "llama",
        "it sets {}, which brim supports only for llama",
        settings.key("attention.sliding_window")
    );
    let epsilon = settings.needed("attention.layer_norm_rms_epsilon", Settings::number)?;
    let mut model = Model::plain(ModelShape { window, ..shape });
    (model.norm_epsilon, model.tied_embeddings) =
        (check_epsilon(epsilon)?, !files.tensors.contains_key(HEAD));
    for (layer, attention) in model.attentions_mut() {
        if name == "smollm3" && (layer + 1).is_multiple_of(UNROTATED_INTERVAL) {
            attention.rotary.dimensions = 0;
        } else {
            attention.rotary = rotary.clone();
        }
        attention.has_bias = name == "qwen2";
        if name == "qwen3" {
            attention.norms = HeadNorms::QueriesAndKeys;
        }
    }
    Ok(model)
}

pub fn is_paired(files: &Files) -> Result<bool> {
    Ok(!Settings::of(&files.header)?
        .architecture
        .starts_with("qwen"))
}

/// Of any architecture, with the bytes that the file holds.
pub fn dimensions(files: &Files) -> Result<ModelShape> {
    let settings = Settings::of(&files.header)?;
    let experts = settings.count("expert_count")?.unwrap_or(0);
    ensure!(
        experts == 0,
        "it has {experts} experts; brim supports dense models"
    );
    let needed = |name| settings.needed(name, Settings::count);
    let (hidden, heads) = (needed("embedding_length")?, needed("attention.head_count")?);
    let head_size = (settings.count("attention.key_length")?).unwrap_or(hidden / heads.max(1));
    let value_size = settings.count("attention.value_length")?;
    ensure!(
        value_size.is_none_or(|size| size == head_size),
        "its attention.value_length and attention.key_length differ; brim supports one head size"
    );
    let shape = ModelShape {
        layers: needed("block_count")?,
        hidden,
        intermediate: needed("feed_forward_length")?,
        heads,
        kv_heads: settings.count("attention.head_count_kv")?.unwrap_or(heads),
        head_size,
        vocabulary: files.find(EMBEDDING)?.dims().first().copied().unwrap_or(0),
        context: needed("context_length")?,
        window: None,
        weight_bytes: 2,
        stored: None,
        kv_int8: false,
        kv_f32: false,
        costs: None,
    };
    check_shape(&shape)?;
    // Another server may run a type whose size brim doesn't know.
    Ok(with_stored_bytes(files, shape).unwrap_or(shape))
}

fn with_stored_bytes(files: &Files, shape: ModelShape) -> Result<ModelShape> {
    let mut layers = 0_usize;
    for matrix in files.layer_matrices() {
        layers = layers.saturating_add(matrix.bytes()?);
    }
    let embedding = files.find(EMBEDDING)?.bytes()?;
    let own_head = files
        .tensors
        .get(HEAD)
        .map(|head| head.bytes())
        .transpose()?;
    let head = own_head.unwrap_or(embedding);
    let most = 4 * shape.layer_weights().max(shape.head_weights());
    ensure!(layers.max(head).max(embedding) <= most, "it is damaged");
    let shape = shape.stored_in(StoredBytes {
        experts: 0,
        layers,
        head,
        total: layers + embedding + own_head.unwrap_or(0),
    });
    let plain = ModelShape {
        stored: None,
        ..shape
    };
    let is_plain = (plain.layer_bytes(), plain.head_bytes()) == (layers, head);
    Ok(if is_plain { plain } else { shape })
}

/// In order.
pub fn end_tokens(header: &Header, vocabulary: usize) -> Result<Vec<TokenId>> {
    let mut tokens = BTreeSet::new();
    for role in ["eos", "eot", "eom"] {
        tokens.extend(header.get(&format!("tokenizer.ggml.{role}_token_id"), Value::as_usize)?);
    }
    let list = |key| anyhow::Ok(header.get(key, Value::as_list)?.unwrap_or_default());
    let (texts, kinds) = (
        list("tokenizer.ggml.tokens")?,
        list("tokenizer.ggml.token_type")?,
    );
    for (token, (text, kind)) in texts.iter().zip(kinds).enumerate() {
        let is_end = text.as_str().is_some_and(|text| END_TEXTS.contains(&text));
        if is_end && kind.as_usize() == Some(CONTROL_TOKEN) {
            tokens.insert(token);
        }
    }
    let inside = tokens.range(..vocabulary);
    Ok(inside.map(|&token| token as TokenId).collect())
}
