//! RMS norms.

use super::simd::Simd;
use crate::checkpoint::Model;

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
    model: &Model,
    bias: Option<&Vec<f32>>,
    norms: Option<&Vec<f32>>,
    qkv: &mut [f32],
) {
    let (shape, size) = (&model.shape, model.shape.head_size);
    if let Some(bias) = bias {
        qkv.iter_mut()
            .zip(bias)
            .for_each(|(value, bias)| *value += bias);
    }
    let Some(norms) = norms else { return };
    for (index, head) in qkv
        .chunks_exact_mut(size)
        .take(shape.heads + shape.kv_heads)
        .enumerate()
    {
        let (scale, gains) = (
            scale(s, head, model.norm_epsilon),
            &norms[usize::from(index >= shape.heads) * size..],
        );
        head.iter_mut()
            .zip(gains)
            .for_each(|(value, gain)| *value *= scale * gain);
    }
}
