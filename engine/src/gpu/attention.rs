//! Attention's launches, and the tiles that they take.

use anyhow::{Context, Result};
use brim_step::BLOCK_TOKENS;
use half::bf16;

use super::batch::{Batch, Span};
use super::cuda::{Address, Cuda, Launch, arguments};
use super::tiling::{Merge, STAGE_BLOCKS, Tile, Tiling};
use crate::device::Setup;
use crate::model::Heads;

/// The head sizes that attention is compiled for, with their kernels.
pub const HEAD_SIZES: [(usize, &str); 8] = [
    (16, "attend_16"),
    (32, "attend_32"),
    (64, "attend_64"),
    (80, "attend_80"),
    (96, "attend_96"),
    (128, "attend_128"),
    (256, "attend_256"),
    (512, "attend_512"),
];
/// A decode and its draft tokens. A chunk of up to this many rows gets blocks of one warp.
pub const MOST_DECODE_ROWS: usize = 16;
/// In a block, for decodes and for prompts.
const WARPS: [usize; 2] = [1, 4];
const MERGE_THREADS: usize = 256;

/// A launch of the kernel with one size of block.
struct Part {
    launch: Launch,
    tiling: Tiling,
    tiles: Address,
    merges: Address,
}

/// For the layers with these heads and this window.
pub struct Attention {
    shape: Heads,
    window: usize,
    /// For decodes and for prompts.
    parts: Vec<Part>,
    partials: Address,
}

impl Attention {
    pub fn new(cuda: &mut Cuda, shape: Heads, setup: &Setup) -> Result<Self> {
        let size = shape.head_size;
        // The kernel for the largest head makes its output in parts.
        let output_parts = if size > 256 { 4 } else { 1 };
        let (_, kernel) =
            *(HEAD_SIZES.iter().find(|(known, _)| *known == size)).with_context(|| {
                format!(
                    "head_dim is {size}, and they take {:?}",
                    HEAD_SIZES.map(|(size, _)| size)
                )
            })?;
        let (window, mut parts) = (
            shape.window.unwrap_or(setup.model.shape.context),
            Vec::new(),
        );
        for warps in WARPS {
            let launch = Launch {
                // Two stages of keys and values.
                shared_bytes: 2
                    * STAGE_BLOCKS
                    * BLOCK_TOKENS
                    * (size + size / output_parts)
                    * size_of::<bf16>(),
                ..Launch::new(kernel, [0, output_parts], 32 * warps)
            };
            let slots = cuda
                .reserve_shared(launch)?
                .div_ceil(shape.kv_heads * output_parts);
            // Where a context is split depends on the rest of the batch.
            let slots = if setup.deterministic { 0 } else { slots };
            let mut tiling = Tiling::new(warps, slots, shape.heads / shape.kv_heads, window);
            tiling.is_bidirectional = setup.model.shape.is_bidirectional();
            let (tiles, merges) = tiling.bounds(setup.capacity.step_tokens);
            parts.push(Part {
                launch,
                tiling,
                tiles: cuda.allocate(tiles * size_of::<Tile>())?,
                merges: cuda.allocate(merges * size_of::<Merge>())?,
            });
        }
        let queries = parts.iter().map(|part| part.tiling.most_partials()).max();
        let numbers = queries.unwrap_or(0) * shape.kv_heads * (size + 2);
        Ok(Self {
            partials: cuda.allocate(numbers * size_of::<f32>())?,
            shape,
            window,
            parts,
        })
    }

    /// With `is_graph`, the grids depend only
    /// on the count of rows, and every chunk must be a decode.
    pub fn lay_out(&mut self, chunks: &[Span], is_graph: bool) {
        self.parts.iter_mut().for_each(|part| part.tiling.clear());
        for Span {
            rows,
            position,
            tables,
        } in chunks
        {
            let part = &mut self.parts[usize::from(rows.len() > MOST_DECODE_ROWS)];
            part.tiling.push(
                rows.clone(),
                *position,
                tables[usize::from(self.shape.window.is_some())],
            );
        }
        self.parts.iter_mut().for_each(|part| part.tiling.balance());
        if let Some(Span { rows, .. }) = chunks.last().filter(|_| is_graph) {
            self.parts[0].tiling.pad(rows.end);
        }
    }

    pub fn upload(&self, cuda: &mut Cuda) -> Result<()> {
        for part in &self.parts {
            cuda.upload(part.tiles, bytemuck::cast_slice(&part.tiling.tiles))?;
            cuda.upload(part.merges, bytemuck::cast_slice(&part.tiling.merges))?;
        }
        Ok(())
    }

    /// # Safety
    /// `batch` must be the step that was laid out. `kv` must be a layer's cache, and `qkv` and `output`
    /// bf16 rows of the layer's widths. `sinks` is null, or has a number for each head.
    pub unsafe fn run(
        &self,
        cuda: &mut Cuda,
        batch: &Batch,
        [qkv, kv, sinks, output]: [Address; 4],
    ) -> Result<()> {
        let (heads, kv_heads) = (self.shape.heads, self.shape.kv_heads);
        for part in self
            .parts
            .iter()
            .filter(|part| !part.tiling.tiles.is_empty())
        {
            let launch = Launch {
                grid: [part.tiling.tiles.len() * kv_heads, part.launch.grid[1]],
                ..part.launch
            };
            let arguments = arguments![
                batch.rows.address,
                part.tiles,
                batch.blocks.address,
                qkv,
                kv,
                heads,
                kv_heads,
                self.window,
                sinks,
                self.partials,
                output
            ];
            // SAFETY: passed on to the caller. The tiling stays within its own bounds.
            unsafe { cuda.launch(launch, &arguments)? };
            if part.tiling.merges.is_empty() {
                continue;
            }
            let grid = [part.tiling.merges.len() * kv_heads, part.tiling.warps];
            let arguments = arguments![
                part.merges,
                self.partials,
                heads,
                kv_heads,
                self.shape.head_size,
                sinks,
                output
            ];
            // SAFETY: as above.
            unsafe { cuda.launch(Launch::new("merge_splits", grid, MERGE_THREADS), &arguments)? };
        }
        Ok(())
    }
}
