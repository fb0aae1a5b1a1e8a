//! Arm's bf16 dot product.

use std::arch::aarch64::*;
use std::arch::asm;

use super::pairs::Pairs;
use crate::cpu::simd::neon::Neon;
use crate::cpu::simd::{extension, intrinsics};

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

extension! {
    NeonBf16(Neon): Pairs, is_aarch64_feature_detected["bf16"], "bf16";
    type P = uint32x4_t;
    const NAME: &'static str = "BFDOT";
    intrinsics! {
        fn splat(pair: u32) -> uint32x4_t { vdupq_n_u32(pair) }
        fn dot(sums: float32x4_t, weights: uint32x4_t, inputs: uint32x4_t) -> float32x4_t { bfdot(sums, weights, inputs) }
        unsafe fn load(from: *const u32) -> uint32x4_t { vld1q_u32(from) }
    }
}
