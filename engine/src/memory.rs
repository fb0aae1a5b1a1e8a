//! Whether a model fits, and how large a KV pool that leaves room for.

use anyhow::{Result, ensure};
use brim_step::{BLOCK_TOKENS, Capacity, Precision, RatedCard};

use crate::MIB;
use crate::device::Free;
use crate::load::Options;
use crate::model::Model;

pub const CPU_KV_BYTES: usize = 1024 * MIB;
/// Left free on a host, for the gateway and for a tensor before it is packed.
const HOST_RESERVE: usize = 128 * MIB;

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
    let buffers = (model.shape).bytes_of_buffers(options.max_step_tokens, options.max_sequences);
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
    let steps = Capacity {
        step_tokens: options.max_step_tokens,
        step_sequences: options.max_sequences.min(options.max_step_tokens),
        ..Capacity::default()
    };
    Ok(steps.with_pools(&model.shape, bytes))
}
