//! RMS norms, and the layer norm.

use super::simd::Simd;
use crate::device::{LayerNorm, Write};
use crate::model::{Attention, Keys};

/// What brings the values' mean square to 1.
#[inline(always)]
pub fn scale<S: Simd>(s: S, values: &[f32], epsilon: f32) -> f32 {
    let mut squares = s.splat(0.0);
    for vector in values.chunks_exact(S::LANES) {
        squares = s.mul_add(s.read(vector), s.read(vector), squares);
    }
    (s.sum_lanes(squares) / values.len() as f32 + epsilon)
        .sqrt()
        .recip()
}

/// One row of [`crate::device::Device::adjust_heads`].
#[inline(always)]
pub fn adjust_heads<S: Simd>(
    s: S,
    (attention, epsilon): (&Attention, f32),
    [bias, norms]: [Option<&Vec<f32>>; 2],
    qkv: &mut [f32],
) {
    let (size, keys) = (
        attention.head_size,
        attention.kv_heads * attention.head_size,
    );
    if let Some(bias) = bias {
        qkv.iter_mut()
            .zip(bias)
            .for_each(|(value, bias)| *value += bias);
    }
    if attention.keys == Keys::AlsoValues {
        qkv.copy_within(
            attention.width()..attention.width() + keys,
            attention.width() + keys,
        );
    }
    let Some(norms) = norms else { return };
    for (index, head) in qkv
        .chunks_exact_mut(size)
        .take(attention.normed_heads())
        .enumerate()
    {
        let part = index
            .checked_sub(attention.heads)
            .map_or(0, |past| 1 + past / attention.kv_heads);
        let scale = scale(s, head, epsilon);
        head.iter_mut()
            .zip(&norms[part * size..])
            .for_each(|(value, gain)| *value *= scale * gain);
    }
}

/// One row of [`crate::device::Device::norm_rows`].
#[inline(always)]
pub fn norm_groups<S: Simd>(
    s: S,
    from: &[f32],
    (gains, epsilon): (&[f32], f32),
    write: Write,
    to: &mut [f32],
) {
    for (from, to) in from
        .chunks_exact(gains.len())
        .zip(to.chunks_exact_mut(gains.len()))
    {
        let scale = scale(s, from, epsilon);
        if write == Write::Replace {
            to.fill(0.0);
        }
        for ((to, from), gain) in to.iter_mut().zip(from).zip(gains) {
            *to += from * scale * gain;
        }
    }
}

/// One row of [`crate::device::Device::layer_norm`].
#[inline(always)]
pub fn layer_norm<S: Simd>(s: S, norm: &LayerNorm<Vec<f32>>, epsilon: f32, row: &mut [f32]) {
    let mut sums = s.splat(0.0);
    for (values, shift) in row
        .chunks_exact_mut(S::LANES)
        .zip(norm.shift.chunks_exact(S::LANES))
    {
        let shifted = s.add(s.read(values), s.read(shift));
        sums = s.add(sums, shifted);
        s.write(values, shifted);
    }
    let mean = s.sum_lanes(sums) / row.len() as f32;
    row.iter_mut().for_each(|value| *value -= mean);
    let scale = scale(s, row, epsilon);
    for ((value, gain), bias) in row.iter_mut().zip(&norm.gains).zip(&norm.biases) {
        *value = *value * scale * gain + bias;
    }
}
