//! Turns a GGUF file's metadata into the settings of a `config.json`, so that both describe a family one way.

use anyhow::Result;

use super::architectures::Architecture;
use super::files::Files;
use super::metadata::Metadata;
use super::names::{EMBEDDING, HEAD};
use crate::checkpoint::config::{Family, Settings, check_layer_count};

/// Those that decide a model's work.
pub fn read(
    metadata: &Metadata,
    files: &Files,
    architecture: &Architecture,
) -> Result<(Settings, &'static Family)> {
    let needed = |name| metadata.needed(name, Metadata::count);
    let of_first_layer = |metadata: &Metadata, name| metadata.layer_count(name, 0);
    let mut settings = Settings {
        num_hidden_layers: check_layer_count(
            needed("block_count")?.saturating_sub(mtp_layers(metadata)?),
        )?,
        hidden_size: needed("embedding_length")?,
        // A model with experts in every layer may state only their size.
        intermediate_size: match of_first_layer(metadata, "expert_feed_forward_length")? {
            Some(inner) => of_first_layer(metadata, "feed_forward_length")?.unwrap_or(inner),
            None => metadata.needed("feed_forward_length", of_first_layer)?,
        },
        num_attention_heads: needed("attention.head_count")?,
        num_key_value_heads: of_first_layer(metadata, "attention.head_count_kv")?,
        head_dim: metadata.count("attention.key_length")?,
        vocab_size: files.find(EMBEDDING)?.dims().first().copied().unwrap_or(0),
        max_position_embeddings: needed("context_length")?,
        attention_bias: files.has("blk.0.attn_q.bias") || files.has("blk.0.attn_qkv.bias"),
        tie_word_embeddings: !files.has(HEAD),
        ..Settings::default()
    };
    let family = Family::counted((architecture.read)(metadata, files, &mut settings)?)?;
    // Latent attention has a size of its own for values.
    if settings.v_head_dim == 0 {
        metadata.expect("attention.value_length", settings.head_size())?;
    }
    Ok((settings, family))
}

/// They follow the model's own layers, and guess further tokens. brim has no use for them.
pub fn mtp_layers(metadata: &Metadata) -> Result<usize> {
    Ok(metadata.count("nextn_predict_layers")?.unwrap_or(0))
}
