//! Whether a model fits, and how large a KV pool that leaves room for.

use anyhow::{Result, ensure};
use brim_step::{BLOCK_TOKENS, Capacity, ModelShape, Precision, RatedCard};

use crate::MIB;
use crate::device::Free;
use crate::load::Options;
use crate::model::Model;

pub const CPU_KV_BYTES: usize = 1024 * MIB;
/// Left free on a host, for the gateway and for a tensor before it is packed.
const HOST_RESERVE: usize = 128 * MIB;

/// With no pools yet.
pub fn step_capacity(shape: &ModelShape, options: &Options) -> Capacity {
    let longest_chunk = if shape.needs_whole_prompts() {
        shape.context
    } else {
        1
    };
    Capacity {
        step_tokens: options.max_step_tokens.max(longest_chunk),
        step_sequences: options.max_sequences.min(options.max_step_tokens),
        ..Capacity::default()
    }
}

/// A model that takes whole prompts keeps no blocks from step to step. It needs them for one step and for
/// the one that is planned ahead, and leaves the rest of the memory to other models.
pub fn useful_pool_bytes(shape: &ModelShape, steps: Capacity) -> usize {
    let positions = 2 * (steps.step_tokens + BLOCK_TOKENS * steps.step_sequences);
    match shape.needs_whole_prompts() {
        true => positions * shape.kv_bytes_per_position(),
        false => usize::MAX,
    }
}

pub fn capacity(model: &Model, options: &Options, free: Free) -> Result<Capacity> {
    let block_bytes =
        BLOCK_TOKENS * model.shape.kv_bytes_per_position() + model.shape.costs().state_bytes;
    // A tiny model on a GPU would get more blocks than the prefix cache could usefully keep track of.
    let (place, free, reserve, most) = match free {
        Free::Gpu(free) => (
            "the GPU",
            free,
            RatedCard::RESERVE_BYTES,
            block_bytes.saturating_mul(1 << 20),
        ),
        Free::Host(free) => ("this machine", free, HOST_RESERVE, CPU_KV_BYTES),
    };
    let steps = step_capacity(&model.shape, options);
    let most = most.min(useful_pool_bytes(&model.shape, steps));
    let buffers = (model.shape).bytes_of_buffers(steps.step_tokens, options.max_sequences);
    let needed = model.shape.bytes_of_weights(model.tied_embeddings) + buffers + reserve;
    ensure!(
        free >= needed + block_bytes,
        "this model needs {} MiB before its KV pool, and {place} has {} MiB free; use a smaller model{}",
        needed / MIB,
        free / MIB,
        match (options.precision, model.shape.stored) {
            (Precision::Exact, None) => ", or engine.precision = \"int8\"",
            _ => "",
        }
    );
    let bytes = options
        .kv_cache_mib
        .map_or((free - needed).min(most), |mib| mib.saturating_mul(MIB));
    ensure!(
        bytes >= block_bytes,
        "engine.kv_cache_mib is {}, but one KV block of this model takes {} MiB; raise it",
        bytes / MIB,
        block_bytes.div_ceil(MIB)
    );
    ensure!(
        bytes <= free - needed + reserve,
        "engine.kv_cache_mib is {}, but {place} has {} MiB free beside the model; lower it",
        bytes / MIB,
        (free - needed) / MIB
    );
    Ok(steps.with_pools(&model.shape, bytes))
}
