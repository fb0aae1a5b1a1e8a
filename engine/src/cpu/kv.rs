//! The paged KV cache, in f16 or in bytes, and the rotary step that fills it.
//!
//! The layout is `[group][layer][KV head][block in group][keys, values]`: a head's blocks lie
//! together for the cache's sake, and memory is touched only as far as the pool is used. A block's keys are stored as
//! `[dimension][position]` and its values as `[position][dimension]`, so that both halves of
//! attention are the same broadcast-and-multiply as a matrix product. In bytes, each half ends
//! with an f32 scale for each position.

use anyhow::{Context, Result};
use brim_step::{BLOCK_TOKENS, BlockId, ModelShape};
use half::f16;

use super::memory::{Arena, Buffer};
use super::simd::{MAX_LANES, Simd};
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
    bytes: Buffer<u8>,
    shape: ModelShape,
    /// Of one head's keys in one block, or of its values.
    half_bytes: usize,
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

impl KvCache {
    pub fn new(shape: ModelShape, blocks: usize, kv_int8: bool) -> Result<Self> {
        let shape = ModelShape { kv_int8, ..shape };
        let per_block = BLOCK_TOKENS * shape.kv_bytes_per_position();
        let blocks = blocks.next_multiple_of(GROUP_BLOCKS);
        let bytes = (Arena::default().zeroed(blocks.saturating_mul(per_block)))
            .context("can't make the KV pool; lower engine.kv_cache_mib")?;
        Ok(Self {
            bytes,
            shape,
            half_bytes: per_block / (2 * shape.layers * shape.kv_heads),
        })
    }

    pub fn bytes(&self) -> usize {
        self.bytes.len()
    }

    #[inline(always)]
    pub fn head(&self, layer: usize, head: usize) -> KvHead {
        let shape = &self.shape;
        assert!(layer < shape.layers && head < shape.kv_heads);
        let head_bytes = GROUP_BLOCKS * 2 * self.half_bytes;
        KvHead {
            start: self.bytes.at((layer * shape.kv_heads + head) * head_bytes),
            group_bytes: shape.layers * shape.kv_heads * head_bytes,
            half_bytes: self.half_bytes,
            head_size: shape.head_size,
            is_int8: shape.kv_int8,
        }
    }

    /// Rotates one row's queries and keys by `turn` (its cosines, then its sines), and stores its
    /// keys and values at `slot` of `block`.
    ///
    /// # Safety
    /// The block must be in the pool, and nothing else may use that slot meanwhile.
    #[inline(always)]
    pub unsafe fn rotate_and_store<S: Simd>(
        &self,
        s: S,
        layer: usize,
        (block, slot): (BlockId, usize),
        turn: &[f32],
        qkv: &mut [f32],
    ) {
        let shape = &self.shape;
        let size = shape.head_size;
        let (rotated, values) = qkv.split_at_mut((shape.heads + shape.kv_heads) * size);
        let (cosines, sines) = turn.split_at(size / 2);
        for head in rotated.chunks_exact_mut(size) {
            let (low, high) = head.split_at_mut(size / 2);
            for ((low, high), (cos, sin)) in low.iter_mut().zip(high).zip(cosines.iter().zip(sines))
            {
                (*low, *high) = (*low * cos - *high * sin, *high * cos + *low * sin);
            }
        }

        let keys = &rotated[shape.heads * size..];
        let mut narrow = [f16::ZERO; MAX_LANES];
        for head in 0..shape.kv_heads {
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
