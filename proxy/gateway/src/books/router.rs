//! The gauges that llm-d and the Kubernetes inference gateway poll, under the names that they know.

use brim_batcher::Load;
use brim_step::BLOCK_TOKENS;
use prometheus::proto::MetricFamily;
use prometheus::{Opts, Registry, Result};

use super::maker::Maker;

pub fn gauges(model: &str, load: Load, kv_blocks: usize) -> Result<Vec<MetricFamily>> {
    let make = Maker(Registry::new());
    let named = |name: &str, help: &str| {
        Opts::new(format!("vllm:{name}"), help).const_label("model_name", model)
    };
    make.constant(
        named("num_requests_waiting", "The same as brim_requests_waiting."),
        load.waiting as f64,
    )?;
    make.constant(
        named("num_requests_running", "The same as brim_requests_running."),
        load.running as f64,
    )?;
    make.constant(
        named(
            "kv_cache_usage_perc",
            "The same as brim_kv_cache_usage_ratio.",
        ),
        load.held_blocks as f64 / kv_blocks as f64,
    )?;
    let pool = named("cache_config_info", "The KV pool's size.")
        .const_label("block_size", BLOCK_TOKENS.to_string())
        .const_label("num_gpu_blocks", kv_blocks.to_string());
    make.constant(pool, 1.0)?;
    Ok(make.0.gather())
}
