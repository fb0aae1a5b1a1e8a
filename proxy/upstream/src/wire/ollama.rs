//! A model's shape from what Ollama's `/api/show` says of it. What can't be counted exactly is refused.

use anyhow::{Context, Result, ensure};
use brim_step::{Costs, ExpertCosts, ModelShape};
use serde_json::Value;

use super::discovery::count;
use super::shape::checked;

/// In GGUF's names: decoders whose layers are all alike. Each attends to every position, and has a gated
/// MLP or experts that are gated MLPs.
const COUNTABLE: [&str; 8] = [
    "llama",
    "qwen2",
    "qwen3",
    "qwen3moe",
    "smollm3",
    "granite",
    "granitemoe",
    "gemma",
];
/// Above any real model's count of experts and width of a shared MLP, and low enough that nothing overflows.
const MOST: usize = 1 << 16;

pub fn shape(shown: &Value) -> Result<ModelShape> {
    let info = &shown["model_info"];
    let architecture = info["general.architecture"]
        .as_str()
        .unwrap_or("not stated");
    let value = |key: &str| count(&info[format!("{architecture}.{key}")]);
    let layers_differ = ["leading_dense_block_count", "expert_shared_count"]
        .into_iter()
        .any(|key| value(key).is_some());
    ensure!(
        COUNTABLE.contains(&architecture) && !layers_differ,
        "brim can't count the work of its architecture, {architecture}"
    );
    let size = |key: &str| value(key).with_context(|| format!("Ollama does not give its {key}"));
    let (hidden, heads) = (size("embedding_length")?, size("attention.head_count")?);
    let mut tensors = shown["tensors"].as_array().into_iter().flatten();
    let embedding = tensors.find(|tensor| tensor["name"] == "token_embd.weight");
    let dense = checked(ModelShape {
        layers: size("block_count")?,
        hidden,
        intermediate: match architecture {
            "qwen3moe" => size("expert_feed_forward_length")?,
            _ => size("feed_forward_length")?,
        },
        heads,
        kv_heads: value("attention.head_count_kv").unwrap_or(heads),
        head_size: value("attention.key_length").unwrap_or(hidden / heads),
        vocabulary: embedding
            .and_then(|tensor| count(&tensor["shape"][1]))
            .map_or_else(|| size("vocab_size"), Ok)?,
        context: size("context_length")?,
        weight_bytes: 2,
        ..ModelShape::UNKNOWN
    })?;
    if value("expert_count").is_none() && !architecture.ends_with("moe") {
        return Ok(dense);
    }
    let (count, active) = (size("expert_count")?, size("expert_used_count")?);
    let shared_width = value("expert_shared_feed_forward_length").unwrap_or(0);
    ensure!(
        count.max(active).max(shared_width) <= MOST,
        "its shape is impossible"
    );
    let experts = ExpertCosts {
        layers: dense.layers,
        count,
        active,
        weights: 3 * hidden * dense.intermediate,
    };
    checked(with_experts(dense, experts, shared_width))
}

/// Puts a router, the experts and any shared MLP in the place of each layer's one MLP.
fn with_experts(dense: ModelShape, experts: ExpertCosts, shared_width: usize) -> ModelShape {
    let always = dense.layers * dense.hidden * (experts.count + 3 * shared_width);
    let weights =
        |used: usize| dense.layer_weights() + always + dense.layers * (used - 1) * experts.weights;
    let costs = Costs {
        weights: weights(experts.count),
        row_flops: 2 * weights(experts.active),
        experts: Some(experts),
        ..dense.costs()
    };
    ModelShape {
        costs: Some(costs),
        ..dense
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// With the settings of Qwen3-30B-A3B, but for `change`.
    fn shown(architecture: &str, change: (&str, Value)) -> Result<ModelShape> {
        let mut settings = json!({
            "block_count": 48, "embedding_length": 2048, "feed_forward_length": 6144, "context_length": 40_960,
            "attention.head_count": 32, "attention.head_count_kv": 4, "attention.key_length": 128,
            "expert_count": 128, "expert_used_count": 8, "expert_feed_forward_length": 768, "vocab_size": 151_936,
        });
        settings[change.0] = change.1;
        let mut info = json!({"general.architecture": architecture});
        for (key, value) in settings.as_object().unwrap() {
            info[format!("{architecture}.{key}")] = value.clone();
        }
        shape(&json!({"model_info": info}))
    }

    #[test]
    fn a_row_counts_its_router_and_its_own_experts() {
        let costs = shown("qwen3moe", ("", Value::Null)).unwrap().costs();
        let (attention, router, expert) = (18_874_368, 262_144, 4_718_592);
        assert_eq!(costs.weights, 48 * (attention + router + 128 * expert));
        assert_eq!(costs.row_flops, 2 * 48 * (attention + router + 8 * expert));
    }

    #[test]
    fn a_model_that_cannot_be_counted_has_no_shape() {
        for (architecture, change) in [
            ("gptoss", ("", Value::Null)),
            ("qwen3moe", ("expert_count", Value::Null)),
            ("qwen3moe", ("expert_used_count", json!(129))),
            ("qwen3moe", ("expert_feed_forward_length", Value::Null)),
            ("llama", ("expert_count", json!(u64::MAX))),
            ("llama", ("leading_dense_block_count", json!(1))),
        ] {
            assert!(shown(architecture, change.clone()).is_err(), "{change:?}");
        }
    }
}
