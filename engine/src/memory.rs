//! Whether a model fits, and how large a KV pool that leaves room for.

use anyhow::{Result, ensure};
use brim_step::{BLOCK_TOKENS, ModelShape, Precision};

use crate::MIB;
use crate::checkpoint::Model;
use crate::device::Free;
use crate::load::Options;

const CPU_KV_BYTES: usize = 1024 * MIB;
/// Left free on a GPU, for cuBLAS, graphs and the start-up probe.
const GPU_RESERVE: usize = 2048 * MIB;
/// Left free on a host, for the gateway and for a tensor before it is packed.
const HOST_RESERVE: usize = 128 * MIB;

pub fn kv_blocks(model: &Model, options: &Options, free: Free) -> Result<usize> {
    let block_bytes = BLOCK_TOKENS * model.shape.kv_bytes_per_position();
    // A tiny model on a GPU would get more blocks than the prefix cache could usefully keep track of.
    let (place, free, reserve, most) = match free {
        Free::Gpu(free) => ("the GPU", free, GPU_RESERVE, block_bytes << 20),
        Free::Host(free) => ("this machine", free, HOST_RESERVE, CPU_KV_BYTES),
    };
    let needed = weight_bytes(model) + buffer_bytes(&model.shape, options) + reserve;
    ensure!(
        free >= needed + block_bytes,
        "this model needs {} MiB before its KV pool, and {place} has {} MiB free; use a smaller model{}",
        needed / MIB,
        free / MIB,
        if options.precision == Precision::Exact {
            ", or engine.precision = \"int8\""
        } else {
            ""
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
    Ok(bytes / block_bytes)
}

pub fn weight_bytes(
    Model {
        shape,
        tied_embeddings,
        ..
    }: &Model,
) -> usize {
    let matrices = shape.layer_weights() + shape.head_weights();
    match shape.weight_bytes {
        // With their scales, and the embedding in 16 bits.
        1 => matrices + matrices / 16 + 2 * shape.head_weights(),
        bytes => (matrices + usize::from(!tied_embeddings) * shape.head_weights()) * bytes,
    }
}

/// Rounded up: every activation is counted as f32.
fn buffer_bytes(shape: &ModelShape, options: &Options) -> usize {
    let row = 2 * shape.hidden
        + 2 * (shape.heads + shape.kv_heads) * shape.head_size
        + 3 * shape.intermediate;
    (options.max_step_tokens * row + options.max_sequences * shape.vocabulary) * size_of::<f32>()
}
