//! Weights and inputs as bytes, with a scale for each group of 32.
//!
//! A panel holds two vectors of output columns. For each group it has `[inputs / depth][column][depth]`
//! bytes and then each column's scale in f16, so the kernel reads it as one stream.

use anyhow::Result;
use candle_core::Tensor;
use half::f16;

use super::dot::Dot;
use crate::cpu::matrix::{Order, Weight};
use crate::cpu::memory::{Arena, Buffer};
use crate::cpu::pool::Pool;
use crate::cpu::rows::Operand;
use crate::cpu::simd::Simd;
use crate::device::with_values;
use crate::precision::{GROUP, ROUNDER, groups, quantise};

pub struct BytePanels {
    pub bytes: Buffer<u8>,
    pub inputs: usize,
    pub outputs: usize,
    pub count: usize,
}

/// Bytes in one group of one panel.
pub const fn group_bytes<S: Simd>() -> usize {
    2 * S::LANES * (GROUP + size_of::<f16>())
}

impl BytePanels {
    pub fn pack<D: Dot, W: Weight>(
        dot: D,
        parts: &[Tensor],
        order: Order,
        arena: &mut Arena,
        pool: &mut Pool,
    ) -> Result<Self> {
        let (inputs, columns) = (parts[0].dim(1)?, 2 * D::S::LANES);
        with_values(parts, |parts: &[&[W]]| {
            let sources: Vec<_> = parts
                .iter()
                .flat_map(|part| part.chunks_exact(inputs))
                .collect();
            let (count, panel_len) = (
                sources.len().div_ceil(columns),
                inputs.div_ceil(GROUP) * group_bytes::<D::S>(),
            );
            let bytes = arena.zeroed::<u8>(count * panel_len)?;
            pool.for_each(count, 1, |_, panels| {
                for (panel, column) in
                    panels.flat_map(|panel| (0..columns).map(move |column| (panel, column)))
                {
                    // SAFETY: the pool gives each panel to one thread.
                    let packed = unsafe { bytes.part_mut(panel * panel_len, panel_len) };
                    let row = sources
                        .get(order.source::<D::S>(panel, column, sources.len()))
                        .copied()
                        .unwrap_or_default();
                    dot.enter(
                        #[inline(always)]
                        || {
                            for (group, packed) in
                                groups(row).zip(packed.chunks_exact_mut(group_bytes::<D::S>()))
                            {
                                let (scale, whole) =
                                    quantise(&group, |scale| f16::from_f32(scale).to_f32());
                                let (lines, scales) = packed.split_at_mut(columns * GROUP);
                                let stored =
                                    whole.map(|weight| (weight as u8).wrapping_add(D::BIAS));
                                for (line, lane) in lines
                                    .chunks_exact_mut(D::DEPTH * columns)
                                    .zip(stored.chunks_exact(D::DEPTH))
                                {
                                    line[D::DEPTH * column..][..D::DEPTH].copy_from_slice(lane);
                                }
                                scales[2 * column..][..2]
                                    .copy_from_slice(&f16::from_f32(scale).to_ne_bytes());
                            }
                        },
                    );
                }
            });
            Ok(Self {
                bytes,
                inputs,
                outputs: sources.len(),
                count,
            })
        })
    }
}

/// One group of one row. No scale spans rows, so a row's result doesn't depend on its neighbours.
#[repr(C)]
pub struct InputGroup<T> {
    pub whole: [T; GROUP],
    pub scale: f32,
    /// What takes the weights' bias back out of a sum.
    pub offset: i32,
}

/// Room for an [`InputGroup`] of either width.
pub type InputRoom = [i32; size_of::<InputGroup<i16>>() / size_of::<i32>()];

/// Rounds one row of `input` into every `stride`th of `to`.
///
/// # Safety
/// Those groups must exist, and nothing else may use them meanwhile.
#[inline(always)]
pub unsafe fn round_row<D: Dot>(
    dot: D,
    input: &Operand,
    row: usize,
    mut to: *mut InputGroup<D::Input>,
    stride: usize,
) {
    let (s, from) = (dot.simd(), input.row(row));
    for first in (0..input.width).step_by(GROUP) {
        let columns = (first..input.width.min(first + GROUP)).step_by(D::S::LANES);
        // SAFETY: the columns are within the row; the rest is the caller's.
        unsafe {
            let (mut largest, mut zeros) = (s.splat(0.0), s.splat(0.0));
            for column in columns.clone() {
                let values = s.load(from.at(column));
                largest = s.max(largest, s.max(values, s.mul(values, s.splat(-1.0))));
                // Stays zero unless a value is not finite, which must reach the logits.
                zeros = s.mul_add(values, s.splat(0.0), zeros);
            }
            let largest = s.max_lanes(s.add(largest, zeros)).max(1e-30);
            let (inverse, mut total) = (s.splat(127.0 / largest), zeros);
            (*to).whole = [D::Input::default(); GROUP];
            for column in columns {
                let rounded = s.mul_add(s.load(from.at(column)), inverse, s.splat(ROUNDER));
                dot.store_whole(to.cast::<D::Input>().add(column - first), rounded);
                total = s.add(total, s.add(rounded, s.splat(-ROUNDER)));
            }
            let total = s.sum_lanes(total);
            (*to).scale = largest / 127.0 + 0.0 * total;
            (*to).offset = (total as i32).wrapping_mul(-i32::from(D::BIAS));
        }
        to = to.wrapping_add(stride);
    }
}
