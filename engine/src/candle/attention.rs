//! Paged attention over a ragged batch.
//!
//! A layer's KV cache is one tensor of `[block × slot, (keys, values) × KV head × dimension]`.
//! candle has no paged attention, so a step is cut into groups of like shape. Each group gathers its
//! blocks, and runs as one dense batch under a mask.

use std::ops::Range;

use brim_step::{BLOCK_TOKENS, BlockId, Chunk, ModelShape};
use candle_core::{DType, Device, Result, Tensor};
use candle_nn::ops::softmax_last_dim;
use half::f16;
use half::vec::HalfBitsVecExt;
use rayon::prelude::*;

use crate::device::Setup;
use crate::model::Heads;
use crate::validate::ValidStep;

/// The most scores that a group holds at once, unless a single row has more.
const MOST_SCORES: usize = 16 << 20;
/// The most rows of a prompt in one piece. Smaller pieces skip more of what the mask hides.
const MOST_ROWS: usize = 128;
/// The most keys and values that a group gathers for several sequences: on a GPU enough to make up
/// for its launches, and on a CPU what stays in its cache.
const GATHERED_ON_GPU: usize = 64 << 20;
const GATHERED_ON_CPU: usize = 64 << 10;

fn kv_width(shape: &Heads) -> usize {
    2 * shape.kv_heads * shape.head_size
}

/// Rounded up: what attention borrows beside the pool, for the longest context.
pub fn most_bytes(shape: &ModelShape) -> usize {
    let gathered = GATHERED_ON_GPU.max(shape.context * 2 * shape.kv_heads * shape.head_size);
    (2 * gathered + 4 * MOST_SCORES + MOST_ROWS * 16 * shape.context) * size_of::<f32>()
}

pub fn new_cache(shape: &Heads, blocks: usize, dtype: DType, device: &Device) -> Result<Tensor> {
    let dims = (blocks * BLOCK_TOKENS, kv_width(shape));
    if u32::try_from(dims.0 * dims.1).is_err() {
        candle_core::bail!("candle can't index so large a KV pool; lower engine.kv_cache_mib");
    }
    match (device, dtype) {
        // Zeroed by the system, so the pool takes memory only as far as it is used.
        (Device::Cpu, DType::F16) => Tensor::from_vec(
            vec![0_u16; dims.0 * dims.1].reinterpret_into::<f16>(),
            dims,
            device,
        ),
        _ => Tensor::zeros(dims, dtype, device),
    }
}

/// Consecutive rows of one sequence.
struct Piece<'a> {
    chunk: &'a Chunk,
    rows: Range<usize>,
    /// Of its first row.
    position: usize,
    /// The blocks that its rows can see, and the position that those start at.
    blocks: &'a [BlockId],
    first_position: usize,
}

/// Pieces with equally many rows.
struct Group {
    pieces: usize,
    /// The step's rows, piece by piece.
    rows: Tensor,
    /// Equally many for each piece: a shorter table is filled with its last block.
    blocks: Tensor,
    /// `[piece, 1, 1, row, position]`, zero or minus infinity.
    mask: Tensor,
}

/// What the layers with these heads and this window share in one step.
pub struct Plan {
    shape: Heads,
    /// Each row's slot, repeated across the cache's width, as `scatter_set` takes it.
    slots: Tensor,
    groups: Vec<Group>,
    /// Each row's place among the groups' outputs.
    places: Tensor,
    /// Positions that the rows attend to, in all.
    pub pairs: usize,
}

impl Plan {
    pub fn new(step: ValidStep, shape: Heads, setup: &Setup, device: &Device) -> Result<Self> {
        // Then no operation's shape depends on another row.
        let (rows_apart, model) = (setup.deterministic, &setup.model.shape);
        let window = shape.window.unwrap_or(usize::MAX);
        let (mut slots, mut pieces, mut pairs) = (Vec::new(), Vec::new(), 0);
        for chunk in &step.chunks {
            let table = step.table(chunk, shape.window);
            let end = chunk.start + chunk.tokens.len();
            for position in chunk.start..end {
                let block = table.block_of(position) as usize;
                slots.push((block * BLOCK_TOKENS + position % BLOCK_TOKENS) as u32);
                pairs += window.min(chunk.last_seen(position, model) + 1);
            }
            let most_rows = match rows_apart {
                true => 1,
                false => (MOST_SCORES / (shape.heads * end)).clamp(1, MOST_ROWS),
            };
            for position in (chunk.start..end).step_by(most_rows) {
                let (row, count) = (
                    chunk.tokens.start + position - chunk.start,
                    most_rows.min(end - position),
                );
                let first_block = (position + 1).saturating_sub(window) / BLOCK_TOKENS;
                let last_block = chunk.last_seen(position + count - 1, model) / BLOCK_TOKENS;
                pieces.push(Piece {
                    chunk,
                    rows: row..row + count,
                    position,
                    blocks: table.part(first_block..last_block + 1),
                    first_position: first_block * BLOCK_TOKENS,
                });
            }
        }

        pieces.sort_by_key(|piece| std::cmp::Reverse((piece.rows.len(), piece.blocks.len())));
        let mut places = vec![0_u32; slots.len()];
        for (place, row) in (0..).zip(pieces.iter().flat_map(|piece| piece.rows.clone())) {
            places[row] = place;
        }
        let most_gathered = match device {
            _ if rows_apart => 0,
            Device::Cpu => GATHERED_ON_CPU,
            _ => GATHERED_ON_GPU,
        };
        let (mut groups, mut rest) = (Vec::new(), &pieces[..]);
        while let [longest, others @ ..] = rest {
            let (rows, positions) = (longest.rows.len(), longest.blocks.len() * BLOCK_TOKENS);
            let room = (most_gathered / (positions * kv_width(&shape)))
                .min(MOST_SCORES / (positions * rows * shape.heads));
            let alike = others
                .iter()
                .take(room.saturating_sub(1))
                .take_while(|other| {
                    other.rows.len() == rows && 2 * other.blocks.len() >= longest.blocks.len()
                });
            let group;
            (group, rest) = rest.split_at(1 + alike.count());
            groups.push(Group::new(group, window, model, device)?);
        }
        let slots = Tensor::from_iter(slots, device)?.unsqueeze(1)?;
        Ok(Self {
            slots: (slots.broadcast_as((places.len(), kv_width(&shape)))?).contiguous()?,
            places: Tensor::from_iter(places, device)?,
            shape,
            groups,
            pairs,
        })
    }

    /// `kv` is `[row, (keys, values) × KV head × dimension]`.
    pub fn store(&self, kv: &Tensor, cache: &Tensor) -> Result<()> {
        // Stored numbers are always finite: attention multiplies a block's stale slots by zero.
        let largest = f16::MAX.to_f32();
        let finite = (kv.eq(kv)?).where_cond(&kv.clamp(-largest, largest)?, &kv.zeros_like()?)?;
        cache.scatter_set(&self.slots, &finite.to_dtype(cache.dtype())?, 0)
    }

    /// `queries` and the result are `[row, head × dimension]`.
    pub fn attend(
        &self,
        queries: &Tensor,
        cache: &Tensor,
        sinks: Option<&Tensor>,
    ) -> Result<Tensor> {
        let queries = (queries * (self.shape.head_size as f64).sqrt().recip())?;
        let attend = |group: &Group| group.attend(&self.shape, &queries, cache, sinks);
        let outputs: Result<Vec<_>> = match cache.device() {
            Device::Cpu => self.groups.par_iter().map(attend).collect(),
            _ => self.groups.iter().map(attend).collect(),
        };
        Tensor::cat(&outputs?, 0)?.index_select(&self.places, 0)
    }
}

impl Group {
    /// The first piece has the most blocks.
    fn new(pieces: &[Piece], window: usize, model: &ModelShape, device: &Device) -> Result<Self> {
        let (rows, blocks) = (pieces[0].rows.len(), pieces[0].blocks.len());
        let mut mask = Vec::with_capacity(pieces.len() * rows * blocks * BLOCK_TOKENS);
        for piece in pieces {
            for own in piece.position..piece.position + rows {
                let seen = (own + 1).saturating_sub(window)..=piece.chunk.last_seen(own, model);
                let positions = (piece.first_position..).take(blocks * BLOCK_TOKENS);
                mask.extend(positions.map(|position| match seen.contains(&position) {
                    true => 0.0,
                    false => f32::NEG_INFINITY,
                }));
            }
        }
        let tables = pieces.iter().flat_map(|piece| {
            (0..blocks).map(|index| piece.blocks[index.min(piece.blocks.len() - 1)])
        });
        let step_rows = pieces.iter().flat_map(|piece| piece.rows.clone());
        Ok(Self {
            pieces: pieces.len(),
            rows: Tensor::from_iter(step_rows.map(|row| row as u32), device)?,
            blocks: Tensor::from_iter(tables, device)?,
            mask: Tensor::from_vec(mask, (pieces.len(), 1, 1, rows, ()), device)?,
        })
    }

    fn attend(
        &self,
        shape: &Heads,
        queries: &Tensor,
        cache: &Tensor,
        sinks: Option<&Tensor>,
    ) -> Result<Tensor> {
        let (pieces, kv_heads, size) = (self.pieces, shape.kv_heads, shape.head_size);
        let (sharing, rows) = (shape.heads / kv_heads, self.rows.dim(0)? / pieces);
        // [keys or values, piece, KV head, position, dimension]
        let kv = (cache.reshape(((), BLOCK_TOKENS * kv_width(shape)))?)
            .index_select(&self.blocks, 0)?
            .reshape((pieces, (), 2, kv_heads, size))?
            .permute((2, 0, 3, 1, 4))?
            .to_dtype(DType::F32)?
            .contiguous()?;
        let queries = (queries.index_select(&self.rows, 0)?)
            .reshape((pieces, rows, shape.heads, size))?
            .transpose(1, 2)?
            .contiguous()?
            .reshape((pieces, kv_heads, sharing * rows, size))?;

        let scores = (queries.matmul(&kv.get(0)?.t()?)?)
            .reshape((pieces, kv_heads, sharing, rows, ()))?
            .broadcast_add(&self.mask)?;
        let weights = match sinks {
            None => softmax_last_dim(&scores)?,
            Some(sinks) => {
                let sinks = (sinks.reshape((1, kv_heads, sharing, 1, 1))?)
                    .broadcast_as((pieces, kv_heads, sharing, rows, 1))?;
                let all = softmax_last_dim(&Tensor::cat(&[&scores, &sinks], 4)?.contiguous()?)?;
                all.narrow(4, 0, scores.dim(4)?)?
            }
        };
        weights
            .reshape((pieces, kv_heads, sharing * rows, ()))?
            .matmul(&kv.get(1)?)?
            .reshape((pieces, shape.heads, rows, size))?
            .transpose(1, 2)?
            .reshape((pieces * rows, shape.heads * size))
    }
}
