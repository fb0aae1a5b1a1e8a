//! A product's input, rounded to bytes. No scale spans rows, so a row's result doesn't depend on its neighbours.

use super::dot::{Dot, Floats};
use super::layout::BLOCK;
use crate::cpu::rows::OperandRow;
use crate::cpu::simd::{MAX_LANES, Simd};
use crate::precision::ROUNDER;

const HALF: usize = BLOCK / 2;

/// One block of one row. `seeds` and `totals` have an entry for each of the weights' groups.
#[repr(C)]
pub struct InputBlock {
    pub whole: [i8; BLOCK],
    pub scale: f32,
    /// What a sum starts from: [`ROUNDER`]'s bits, less what the weights' bias will add.
    pub seeds: [i32; 2],
    /// Minus the sum of the rounded inputs, which the weights' minimum multiplies.
    pub totals: [f32; 2],
}

/// Blocks that are unpacked together, and fit in the L1 cache.
pub const CHUNK: usize = 8;
pub type InputChunk = [InputBlock; CHUNK];

#[derive(Clone, Copy)]
pub struct Rounding {
    pub bias: i32,
    pub has_halves: bool,
    /// Keeps the sum of each pair of inputs within a byte, so that with weights of eight bits their
    /// two products fit in 16.
    pub bounds_pairs: bool,
}

impl Rounding {
    /// Rounds `width` inputs into every `stride`th of `to`.
    ///
    /// # Safety
    /// The inputs and those chunks must exist, and nothing else may use the chunks meanwhile.
    #[inline(always)]
    pub unsafe fn round_row<D: Dot>(
        self,
        d: D,
        (from, width): (OperandRow, usize),
        to: *mut InputChunk,
        stride: usize,
    ) {
        let (s, lanes, blocks) = (d.simd(), D::S::LANES, width.div_ceil(BLOCK));
        let zero = s.splat(0.0);
        // A lane for each block, since reducing each block alone took longer than all the rest.
        for first in (0..blocks).step_by(lanes) {
            let count = lanes.min(blocks - first);
            let mut largest = [zero; MAX_LANES];
            for (block, largest) in (first..).zip(&mut largest[..count]) {
                // SAFETY: passed on to the caller.
                for &value in &unsafe { load_block(s, from, width, block) }[..BLOCK / lanes] {
                    *largest = s.max(*largest, size(d, value));
                    if D::IS_NARROW && self.bounds_pairs {
                        let pairs = s.add(value, d.swap_pairs(value));
                        *largest = s.max(*largest, size(d, pairs));
                    }
                }
            }
            let largest = s.max(s.splat(1e-30), reduce::<D, true>(d, &mut largest));
            let scales = s.mul(largest, s.splat(1.0 / 127.0));
            let mut inverses = [0.0; MAX_LANES];
            s.write(&mut inverses, s.div(s.splat(1.0), scales));

            let at = |block: usize| {
                let chunk = to.wrapping_add(block / CHUNK * stride);
                chunk.cast::<InputBlock>().wrapping_add(block % CHUNK)
            };
            let mut sums = [[zero; MAX_LANES]; 2];
            for (index, &inverse) in inverses[..count].iter().enumerate() {
                let mut halves = [zero; 2];
                // SAFETY: passed on to the caller.
                unsafe {
                    let values = load_block(s, from, width, first + index);
                    for (vector, &value) in values[..BLOCK / lanes].iter().enumerate() {
                        let rounded = s.mul_add(value, s.splat(inverse), s.splat(ROUNDER));
                        let whole = at(first + index).cast::<i8>().add(vector * lanes);
                        d.store_low_bytes(whole, d.bits_of(rounded));
                        let half = &mut halves[vector * lanes / HALF];
                        *half = s.add(*half, s.add(rounded, s.splat(-ROUNDER)));
                    }
                }
                match self.has_halves {
                    true => [sums[0][index], sums[1][index]] = halves,
                    false => sums[0][index] = s.add(halves[0], halves[1]),
                }
            }

            let (mut scales, mut floats) = (scales, [[0.0; MAX_LANES]; 5]);
            for (group, sums) in sums[..1 + usize::from(self.has_halves)]
                .iter_mut()
                .enumerate()
            {
                let sums = reduce::<D, false>(d, sums);
                // An input that is not finite makes its sum NaN, which must reach the logits.
                scales = s.mul_add(sums, zero, scales);
                let seeds = s.mul_add(sums, s.splat(-self.bias as f32), s.splat(ROUNDER));
                s.write(&mut floats[1 + group], seeds);
                s.write(
                    &mut floats[3 + group],
                    s.mul(s.mul(sums, scales), s.splat(-1.0)),
                );
            }
            s.write(&mut floats[0], scales);
            for (index, &scale) in floats[0][..count].iter().enumerate() {
                // SAFETY: passed on to the caller.
                let block = unsafe { &mut *at(first + index) };
                let float = |which: usize| floats[which][index];
                block.scale = scale;
                block.seeds = [float(1).to_bits() as i32, float(2).to_bits() as i32];
                block.totals = [float(3), float(4)];
            }
        }
    }
}

/// Its first `BLOCK / S::LANES` are the block's. A row may end half way through, and zeros follow.
#[inline(always)]
unsafe fn load_block<S: Simd>(s: S, from: OperandRow, width: usize, block: usize) -> [S::V; 8] {
    let mut values = [s.splat(0.0); 8];
    for (vector, value) in values[..BLOCK / S::LANES].iter_mut().enumerate() {
        if vector * S::LANES < HALF || block * BLOCK + HALF < width {
            // SAFETY: the column is within the row.
            *value = unsafe { s.load(from.at(block * BLOCK + vector * S::LANES)) };
        }
    }
    values
}

#[inline(always)]
fn size<D: Dot>(d: D, values: Floats<D>) -> Floats<D> {
    d.float_from_bits(d.and(d.bits_of(values), d.splat(i32::MAX)))
}

/// Lane `i` is the largest of vector `i`'s lanes, or their sum.
#[inline(always)]
fn reduce<D: Dot, const IS_MAX: bool>(d: D, vectors: &mut [Floats<D>; MAX_LANES]) -> Floats<D> {
    let s = d.simd();
    for level in 1..=D::S::LANES.ilog2() {
        for index in 0..D::S::LANES >> level {
            let [even, odd] = d.unzip(vectors[2 * index], vectors[2 * index + 1]);
            vectors[index] = if IS_MAX {
                s.max(even, odd)
            } else {
                s.add(even, odd)
            };
        }
    }
    vectors[0]
}
