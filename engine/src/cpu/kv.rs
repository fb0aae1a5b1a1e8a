//! The paged KV cache, in f16 or in bytes, and the rotary step that fills it.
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

impl Element for i8 {
    #[inline(always)]
    unsafe fn load<S: Simd>(s: S, from: *const Self) -> S::V {
        // SAFETY: passed on to the caller.
        unsafe { s.load_i8(from) }
    }
}

pub struct KvCache {
    /// For full layers and for windowed ones, each with the bytes of a group of blocks.
    pools: Vec<(Buffer<u8>, usize)>,
    /// For each layer, where its first head starts in a group.
    offsets: Vec<usize>,
    is_int8: bool,
}

/// One KV head of one layer.
#[derive(Clone, Copy)]
pub struct KvHead {
    start: *mut u8,
    group_bytes: usize,
    half_bytes: usize,
    pub head_size: usize,
    pub is_int8: bool,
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
fn half_bytes(head_size: usize, is_int8: bool) -> usize {
    BLOCK_TOKENS
        * if is_int8 {
            head_size + size_of::<f32>()
        } else {
            head_size * size_of::<f16>()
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
                * half_bytes(attention.head_size, *kv_cache_int8);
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
            is_int8: *kv_cache_int8,
        })
    }

    pub fn bytes(&self) -> usize {
        self.pools.iter().map(|(pool, _)| pool.len()).sum()
    }

    #[inline(always)]
    pub fn head(&self, (layer, attention): (usize, &Attention), head: usize) -> KvHead {
        assert!(head < attention.kv_heads);
        let (pool, group_bytes) = &self.pools[attention.pool()];
        let half_bytes = half_bytes(attention.head_size, self.is_int8);
        KvHead {
            start: pool.at(self.offsets[layer] + head * GROUP_BLOCKS * 2 * half_bytes),
            group_bytes: *group_bytes,
            half_bytes,
            head_size: attention.head_size,
            is_int8: self.is_int8,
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
        let mut narrow = [f16::ZERO; MAX_LANES];
        for head in 0..stored_heads {
            let stored = self.head(layer, head);
            if stored.is_int8 {
                let (key, value) = (&keys[head * size..][..size], &values[head * size..][..size]);
                let (keys, values) = (stored.keys::<i8>(block), stored.values::<i8>(block));
                // SAFETY: the slot is inside the block, which the caller vouches for.
                unsafe {
                    *stored.scales(keys).add(slot) = round(s, key, keys.add(slot), BLOCK_TOKENS);
                    *stored.scales(values).add(slot) = round(s, value, values.add(slot * size), 1);
                }
                continue;
            }
            for dimension in (0..size).step_by(S::LANES) {
                // An infinity would poison every later position; the largest f16 does not.
                let key = s.clamp(s.read(&keys[head * size + dimension..]), f16::MAX.to_f32());
                let value = s.clamp(
                    s.read(&values[head * size + dimension..]),
                    f16::MAX.to_f32(),
                );
                // SAFETY: the slot is inside the block, which the caller vouches for.
                unsafe {
                    s.store_f16(
                        stored.values::<f16>(block).add(slot * size + dimension),
                        value,
                    );
                    s.store_f16(narrow.as_mut_ptr(), key);
                    for (lane, &key) in narrow[..S::LANES].iter().enumerate() {
                        *stored
                            .keys::<f16>(block)
                            .add((dimension + lane) * BLOCK_TOKENS + slot) = key;
                    }
                }
            }
        }
    }
}
