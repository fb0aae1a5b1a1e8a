//! Each layer's KV cache on the card, and what happens to heads on their way there.

use anyhow::{Context, Result};
use brim_step::BLOCK_TOKENS;
use half::bf16;

use super::buffers::{Gpu, Rows, upload_new};
use super::cublas::Format;
use super::cuda::{Address, Cuda, Launch, arguments};
use super::operations::by_row;
use crate::device::Setup;
use crate::model::Keys;

/// Null in a layer with no attention.
#[derive(Clone, Copy, Default)]
pub struct LayerCache {
    /// Its own, or an earlier layer's. It has one block past the pool, for padding to write to.
    pub kv: Address,
    frequencies: Address,
}

pub fn layer_caches(
    cuda: &mut Cuda,
    Setup {
        model, capacity, ..
    }: &Setup,
) -> Result<Vec<LayerCache>> {
    let blocks = [capacity.kv_blocks, capacity.window_blocks];
    let len = |layer: usize| {
        let own = model.attention(layer);
        (blocks[own.pool()] + 1) * own.stored_heads() * 2 * BLOCK_TOKENS * own.head_size
    };
    let all: usize = model.attentions().map(|(layer, _)| len(layer)).sum();
    let mut next = (cuda.allocate(all * size_of::<bf16>()))
        .context("can't make the KV pool; lower engine.kv_cache_mib")?;
    let mut caches = vec![LayerCache::default(); model.layers.len()];
    for (layer, attention) in model.attentions() {
        caches[layer].kv = next;
        caches[layer] = LayerCache {
            kv: caches[model.cache_of(layer)].kv,
            frequencies: upload_new(cuda, &attention.rotary.frequencies())?,
        };
        next = next.skip::<bf16>(len(layer));
    }
    Ok(caches)
}

impl Gpu {
    pub fn launch_adjustment(
        &mut self,
        layer: usize,
        [bias, norms]: [Option<&Address>; 2],
        qkv: &Rows,
    ) -> Result<()> {
        let (model, own) = (&self.setup.model, self.setup.model.attention(layer));
        let copies_keys = own.keys == Keys::AlsoValues;
        let made = own.heads + own.stored_heads() * if copies_keys { 1 } else { 2 };
        let normed = norms.map_or(0, |_| own.normed_heads());
        let [bias, norms] = [bias, norms].map(|address| address.copied().unwrap_or_default());
        let qkv = qkv.expect(Format::Bf16, own.qkv_width())?;
        let arguments = arguments![
            bias,
            norms,
            normed,
            copies_keys,
            own.heads,
            own.kv_heads,
            own.head_size,
            model.norm_epsilon,
            qkv
        ];
        let launch = Launch::new("adjust_heads", [self.batch.rows.list.len(), made], 32);
        // SAFETY: the rows are the layer's heads, as are the checkpoint's bias and norms.
        unsafe { self.cuda.launch(launch, &arguments) }
    }

    pub fn launch_rotation(&mut self, layer: usize, qkv: &Rows) -> Result<()> {
        let (own, cache, rows) = (
            self.setup.model.attention(layer),
            self.caches[layer],
            &self.batch.rows,
        );
        let (rotary, (growth, period)) = (&own.rotary, own.rotary.query_growth);
        let kv = if own.stored_heads() > 0 {
            cache.kv
        } else {
            Address::default()
        };
        let launch = by_row("rotate_and_store", rows.list.len(), own.qkv_width() / 2);
        let qkv = qkv.expect(Format::Bf16, own.qkv_width())?;
        let period = period.min(self.setup.model.shape.context);
        let arguments = arguments![
            rows.address,
            cache.frequencies,
            rotary.dimensions / 2,
            rotary.amplitude,
            own.scale,
            growth,
            period,
            own.heads,
            own.kv_heads,
            own.head_size,
            own.pool(),
            qkv,
            kv
        ];
        // SAFETY: the rows are the layer's heads, and the step's blocks are in the pool.
        unsafe { self.cuda.launch(launch, &arguments) }
    }
}
