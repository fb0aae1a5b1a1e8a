//! The scheduler's queues, and how it sized its steps.

use brim_step::BLOCK_TOKENS;

use super::page::Page;
use crate::reporter::SchedulerStats;
use crate::settings::Deployment;
use crate::stats::Stats;

pub fn write(page: &Page, deployment: &Deployment, stats: &Stats) {
    let (now, kv_blocks) = (stats.scheduler, deployment.engine.capacity.kv_blocks);
    let (running, waiting) = (now.running as f64, now.waiting as f64);
    let kv_usage = now.held_blocks as f64 / kv_blocks as f64;
    page.set("requests_running", "Requests that hold KV blocks.", running);
    let help = "Requests queued, preempted or paused.";
    page.set("requests_waiting", help, waiting);
    let help = "The share of KV blocks that requests hold.";
    page.set("kv_cache_usage_ratio", help, kv_usage);
    let help = "Times that a request gave up its KV blocks.";
    page.set("preemptions_total", help, now.preemptions as f64);
    let help = "The step size past which tokens are no cheaper.";
    page.set("step_enough_tokens", help, now.enough_tokens as f64);
    let help = "What predictions are multiplied by before a deadline.";
    let margin = (stats.ever.steps > 0.0).then_some(stats.estimates.margin);
    page.set("step_time_margin_ratio", help, margin.unwrap_or(0.0));
    let steps = page.family("steps_total", "Steps, by why they took no more work.");
    for (&(limit, _), &(ever, _)) in deployment.step_limits.iter().zip(&stats.limits) {
        steps.set(&[("limit", limit)], ever);
    }
    write_for_routers(page, deployment, now);
}

/// llm-d and the Kubernetes inference gateway poll these, under vLLM's names.
pub fn write_for_routers(page: &Page, deployment: &Deployment, now: SchedulerStats) {
    let kv_blocks = deployment.engine.capacity.kv_blocks;
    let (running, waiting) = (now.running as f64, now.waiting as f64);
    let kv_usage = now.held_blocks as f64 / kv_blocks as f64;
    let vllm = |name, help| page.family_named(format!("vllm:{name}"), help);
    let model = ("model_name", page.model);
    vllm("num_requests_waiting", "The same as brim_requests_waiting.")
        .set_exactly(&[model], waiting);
    vllm("num_requests_running", "The same as brim_requests_running.")
        .set_exactly(&[model], running);
    let help = "The same as brim_kv_cache_usage_ratio.";
    vllm("kv_cache_usage_perc", help).set_exactly(&[model], kv_usage);
    let (size, count) = (BLOCK_TOKENS.to_string(), kv_blocks.to_string());
    let pool = [("block_size", &*size), model, ("num_gpu_blocks", &*count)];
    vllm("cache_config_info", "The KV pool's size.").set_exactly(&pool, 1.0);
}
