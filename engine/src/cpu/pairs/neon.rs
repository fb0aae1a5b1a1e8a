//! Arm's bf16 products. BFMMLA is defined as two BFDOTs in a row, so one row and many give the same bits.

use std::arch::aarch64::*;
use std::arch::asm;

use super::dot::{Pairs, Pass};
use crate::cpu::simd::neon::Neon;
use crate::cpu::simd::{Simd, extension, intrinsics};

/// Its intrinsic is not in stable Rust.
#[inline]
#[target_feature(enable = "bf16")]
fn bfdot(mut sums: float32x4_t, weights: uint32x4_t, inputs: uint32x4_t) -> float32x4_t {
    // SAFETY: the feature is enabled, and it touches only these registers.
    unsafe {
        asm!(
            "bfdot {0:v}.4s, {1:v}.8h, {2:v}.8h",
            inout(vreg) sums, in(vreg) weights, in(vreg) inputs,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

/// Two rows times two columns, over two pairs.
#[inline]
#[target_feature(enable = "bf16")]
fn bfmmla(mut sums: float32x4_t, rows: uint32x4_t, columns: uint32x4_t) -> float32x4_t {
    // SAFETY: the feature is enabled, and it touches only these registers.
    unsafe {
        asm!(
            "bfmmla {0:v}.4s, {1:v}.8h, {2:v}.8h",
            inout(vreg) sums, in(vreg) rows, in(vreg) columns,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

/// # Safety
/// As for [`Pass::in_pairs`]. The CPU must have BFMMLA, and `ROWS` must be even.
#[inline(always)]
unsafe fn in_squares<const ROWS: usize>(s: Neon, pass: Pass) -> [[float32x4_t; 2]; ROWS] {
    // SAFETY: passed on to the caller.
    unsafe {
        // Until the end, two rows' entries hold the squares of each vector's first and last two columns.
        let mut sums = [[vdupq_n_f32(0.0); 2]; ROWS];
        for pair in (0..pass.depth).step_by(2) {
            s.prefetch(pass.ahead.address.wrapping_add(pair * pass.ahead.step));
            let uint32x4x4_t(left, right, next_left, next_right) =
                vld1q_u32_x4(pass.weights.add(8 * pair));
            let columns = [
                [vzip1q_u32(left, next_left), vzip1q_u32(right, next_right)],
                [vzip2q_u32(left, next_left), vzip2q_u32(right, next_right)],
            ];
            for (index, squares) in sums.as_chunks_mut::<2>().0.iter_mut().enumerate() {
                let first = pass.inputs.add(2 * index * pass.stride + pair);
                let rows = vcombine_u32(vld1_u32(first), vld1_u32(first.add(pass.stride)));
                for (square, &columns) in squares
                    .as_flattened_mut()
                    .iter_mut()
                    .zip(columns.as_flattened())
                {
                    *square = bfmmla(*square, rows, columns);
                }
            }
        }
        for [first, second] in sums.as_chunks_mut::<2>().0 {
            for (first, second) in first.iter_mut().zip(second) {
                (*first, *second) = (
                    vcombine_f32(vget_low_f32(*first), vget_low_f32(*second)),
                    vcombine_f32(vget_high_f32(*first), vget_high_f32(*second)),
                );
            }
        }
        sums
    }
}

extension! {
    NeonBf16(Neon): Pairs, is_aarch64_feature_detected["bf16"], "bf16";
    type P = uint32x4_t;
    const NAME: &'static str = "BFMMLA";
    intrinsics! {
        fn splat(pair: u32) -> uint32x4_t { vdupq_n_u32(pair) }
        fn dot(sums: float32x4_t, weights: uint32x4_t, inputs: uint32x4_t) -> float32x4_t { bfdot(sums, weights, inputs) }
        unsafe fn load(from: *const u32) -> uint32x4_t { vld1q_u32(from) }
    }
    #[inline(always)]
    unsafe fn multiply<const ROWS: usize>(self, pass: Pass) -> [[float32x4_t; 2]; ROWS] {
        // SAFETY: `self` proves that the CPU has the instructions; the rest is the caller's.
        unsafe { if ROWS.is_multiple_of(2) { in_squares(self.0, pass) } else { pass.in_pairs(self) } }
    }
}
