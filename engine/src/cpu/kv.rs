//! The paged KV cache, in f32, f16 or bytes, and the rotary step that fills it.
//!
//! Each pool's layout is `[group][layer][KV head][block in group][keys, values]`: a head's blocks lie
//! together for the cache's sake, and memory is touched only as far as the pool is used. A block's keys are stored as
//! `[dimension][position]` and its values as `[position][dimension]`, so that both halves of
//! attention are the same broadcast-and-multiply as a matrix product. In bytes, each half ends
//! with an f32 scale for each position.

use anyhow::{Context, Result};
use brim_step::{BLOCK_TOKENS, BlockId};
use half::f16;

use super::batch::Row;
use super::memory::{Arena, Buffer};
use super::simd::{MAX_LANES, Simd};
use crate::device::Setup;
use crate::model::Attention;
use crate::precision::ROUNDER;

const GROUP_BLOCKS: usize = 32;

/// What a key or a value is stored as.
pub trait Element: Copy {
    const IS_SCALED: bool = size_of::<Self>() == 1;

    /// # Safety
    /// `from` must be readable for one vector.
    unsafe fn load<S: Simd>(s: S, from: *const Self) -> S::V;
}

impl Element for f16 {
    #[inline(always)]
    unsafe fn load<S: Simd>(s: S, from: *const Self) -> S::V {
        // SAFETY: passed on to the caller.
        unsafe { s.load_f16(from) }
    }
}

impl Element for f32 {
    #[inline(always)]
    unsafe fn load<S: Simd>(s: S, from: *const Self) -> S::V {
        // SAFETY: passed on to the caller.
        unsafe { s.load(from) }
    }
}

impl Element for i8 {
    #[inline(always)]
    unsafe fn load<S: Simd>(s: S, from: *const Self) -> S::V {
        // SAFETY: passed on to the caller.
        unsafe { s.load_i8(from) }
    }
}

#[derive(Clone, Copy)]
pub enum Format {
    Int8,
    F16,
    F32,
}

pub struct KvCache {
    /// For full layers and for windowed ones, each with the bytes of a group of blocks.
    pools: Vec<(Buffer<u8>, usize)>,
    /// For each layer, where its first head starts in a group.
    offsets: Vec<usize>,
    format: Format,
}

/// One KV head of one layer.
#[derive(Clone, Copy)]
pub struct KvHead {
    start: *mut u8,
    group_bytes: usize,
    half_bytes: usize,
    pub head_size: usize,
    pub format: Format,
}

impl KvHead {
    #[inline(always)]
    pub fn keys<E>(self, block: BlockId) -> *mut E {
        let (group, in_group) = (block as usize / GROUP_BLOCKS, block as usize % GROUP_BLOCKS);
        let offset = group * self.group_bytes + in_group * 2 * self.half_bytes;
        self.start.wrapping_add(offset).cast()
    }

    #[inline(always)]
    pub fn values<E>(self, block: BlockId) -> *mut E {
        self.keys::<E>(block).wrapping_byte_add(self.half_bytes)
    }

    /// Those of a block's keys or values in bytes.
    #[inline(always)]
    pub fn scales<E>(self, half: *mut E) -> *mut f32 {
        half.wrapping_add(BLOCK_TOKENS * self.head_size).cast()
    }
}

/// Writes one head's values as bytes, `stride` apart, and gives their scale.
#[inline(always)]
unsafe fn round<S: Simd>(s: S, values: &[f32], to: *mut i8, stride: usize) -> f32 {
    let (mut largest, mut zeros, bound) = (s.splat(0.0), s.splat(0.0), f16::MAX.to_f32());
    for vector in values.chunks_exact(S::LANES) {
        let vector = s.clamp(s.read(vector), bound);
        largest = s.max(largest, s.max(vector, s.mul(vector, s.splat(-1.0))));
        // Stays zero unless a value is NaN, which must reach the logits.
        zeros = s.mul_add(vector, s.splat(0.0), zeros);
    }
    let scale = s.max_lanes(largest).max(1e-30) / 127.0 + s.sum_lanes(zeros);
    let inverse = scale.recip();
    for (index, value) in values.iter().enumerate() {
        let rounded = value.clamp(-bound, bound) * inverse + ROUNDER;
        // SAFETY: passed on to the caller.
        unsafe { *to.add(index * stride) = rounded.to_bits() as i8 };
    }
    scale
}

/// Of one head's keys in one block, or of its values.
fn half_bytes(head_size: usize, format: Format) -> usize {
    BLOCK_TOKENS
        * match format {
            Format::Int8 => head_size + size_of::<f32>(),
            Format::F16 => head_size * size_of::<f16>(),
            Format::F32 => head_size * size_of::<f32>(),
        }
}

/// Writes one head's values, `stride` apart. `store` narrows a vector of them.
#[inline(always)]
unsafe fn spread<S: Simd, E: Copy + Default>(
    s: S,
    values: &[f32],
    to: *mut E,
    stride: usize,
    store: impl Fn(*mut E, S::V),
) {
    let mut narrow = [E::default(); MAX_LANES];
    for first in (0..values.len()).step_by(S::LANES) {
        // An infinity would poison every later position; the largest f16 does not.
        store(
            narrow.as_mut_ptr(),
            s.clamp(s.read(&values[first..]), f16::MAX.to_f32()),
        );
        for (lane, &value) in narrow[..S::LANES].iter().enumerate() {
            // SAFETY: passed on to the caller.
            unsafe { *to.add((first + lane) * stride) = value };
        }
    }
}

/// Rotates each head by `turn`, which is its cosines and then its sines.
#[inline(always)]
fn rotate(heads: &mut [f32], size: usize, turn: &[f32]) {
    let (cosines, sines) = turn.split_at(turn.len() / 2);
    for head in heads.chunks_exact_mut(size) {
        let (low, high) = head.split_at_mut(cosines.len());
        for ((low, high), (cos, sin)) in low.iter_mut().zip(high).zip(cosines.iter().zip(sines)) {
            (*low, *high) = (*low * cos - *high * sin, *high * cos + *low * sin);
        }
    }
}

impl KvCache {
    pub fn new(
        Setup {
            model,
            capacity,
            kv_cache_int8,
            ..
        }: &Setup,
    ) -> Result<Self> {
        let format = match (kv_cache_int8, model.shape.kv_f32) {
            (true, _) => Format::Int8,
            (false, false) => Format::F16,
            (false, true) => Format::F32,
        };
        let (mut group_bytes, mut offsets) = ([0; 2], vec![0; model.layers.len()]);
        for (layer, attention) in model.attentions() {
            let end = &mut group_bytes[attention.pool()];
            offsets[layer] = if model.cache_of(layer) == layer {
                *end
            } else {
                offsets[model.cache_of(layer)]
            };
            *end += attention.stored_heads()
                * GROUP_BLOCKS
                * 2
                * half_bytes(attention.head_size, format);
        }
        let pools = [capacity.kv_blocks, capacity.window_blocks]
            .into_iter()
            .zip(group_bytes);
        let pools = pools.map(|(blocks, bytes)| {
            let pool = Arena::default().zeroed(blocks.div_ceil(GROUP_BLOCKS).saturating_mul(bytes));
            Ok((
                pool.context("can't make the KV pool; lower engine.kv_cache_mib")?,
                bytes,
            ))
        });
        Ok(Self {
            pools: pools.collect::<Result<_>>()?,
            offsets,
            format,
        })
    }

    pub fn bytes(&self) -> usize {
        self.pools.iter().map(|(pool, _)| pool.len()).sum()
    }

    #[inline(always)]
    pub fn head(&self, (layer, attention): (usize, &Attention), head: usize) -> KvHead {
        assert!(head < attention.kv_heads);
        let (pool, group_bytes) = &self.pools[attention.pool()];
        let half_bytes = half_bytes(attention.head_size, self.format);
        KvHead {
            start: pool.at(self.offsets[layer] + head * GROUP_BLOCKS * 2 * half_bytes),
            group_bytes: *group_bytes,
            half_bytes,
            head_size: attention.head_size,
            format: self.format,
        }
    }

    /// Rotates one row's queries and keys by `turn`, scales its queries, and stores its keys and values.
    ///
    /// # Safety
    /// The row's block must be in the pool, and nothing else may use its slot meanwhile.
    #[inline(always)]
    pub unsafe fn rotate_and_store<S: Simd>(
        &self,
        s: S,
        layer @ (_, attention): (usize, &Attention),
        row: &Row,
        turn: &[f32],
        qkv: &mut [f32],
    ) {
        let (size, stored_heads) = (attention.head_size, attention.stored_heads());
        let (block, slot) = (row.blocks[attention.pool()], row.position % BLOCK_TOKENS);
        let (rotated, values) = qkv.split_at_mut(attention.width() + stored_heads * size);
        rotate(rotated, size, turn);
        let scale = attention.query_scale(row.position);
        if scale != 1.0 {
            rotated[..attention.width()]
                .iter_mut()
                .for_each(|query| *query *= scale);
        }

        let keys = &rotated[attention.width()..];
        for head in 0..stored_heads {
            let stored = self.head(layer, head);
            let halves = [
                (keys, stored.keys::<u8>(block), slot, BLOCK_TOKENS),
                (&*values, stored.values::<u8>(block), slot * size, 1),
            ];
            for (from, half, first, stride) in halves {
                let from = &from[head * size..][..size];
                // SAFETY: the slot is inside the block, which the caller vouches for.
                unsafe {
                    match self.format {
                        Format::Int8 => {
                            *stored.scales(half).add(slot) =
                                round(s, from, half.cast::<i8>().add(first), stride)
                        }
                        Format::F16 => spread(
                            s,
                            from,
                            half.cast::<f16>().add(first),
                            stride,
                            #[inline(always)]
                            |to, vector| s.store_f16(to, vector),
                        ),
                        Format::F32 => spread(
                            s,
                            from,
                            half.cast::<f32>().add(first),
                            stride,
                            #[inline(always)]
                            |to, vector| s.store(to, vector),
                        ),
                    }
                }
            }
        }
    }
}
