//! The model families, which are all one decoder with a few things added or left out.
//!
//! To add one: list it here and in `defaults.json`, read its settings in `config.rs` and `gguf/`, load its
//! weights in `decoder.rs`, and add a test checkpoint with `scripts/make_references.py`.

use anyhow::{Context, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// Also SmolLM and SmolLM2.
    Llama,
    /// May have a sliding window.
    Mistral,
    /// Adds biases to queries, keys and values. Also Qwen2.5.
    Qwen2,
    /// Norms each head's queries and keys.
    Qwen3,
    /// Leaves some layers unrotated.
    SmolLm3,
}

/// With its architecture and its `model_type`.
const FAMILIES: [(Family, &str, &str); 5] = [
    (Family::Llama, "LlamaForCausalLM", "llama"),
    (Family::Mistral, "MistralForCausalLM", "mistral"),
    (Family::Qwen2, "Qwen2ForCausalLM", "qwen2"),
    (Family::Qwen3, "Qwen3ForCausalLM", "qwen3"),
    (Family::SmolLm3, "SmolLM3ForCausalLM", "smollm3"),
];

impl Family {
    /// With its `model_type`.
    pub fn named(name: &str) -> Result<(Self, &'static str)> {
        let found = FAMILIES
            .iter()
            .find(|(_, architecture, kind)| [*architecture, *kind].contains(&name));
        found
            .map(|&(family, _, kind)| (family, kind))
            .with_context(|| {
                let supported = FAMILIES.map(|(_, architecture, _)| architecture).join(", ");
                format!("its architecture is {name}; brim supports {supported}")
            })
    }
}
