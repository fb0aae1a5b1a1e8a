//! Arm's dot product, which most CPUs since 2018 have.

use std::arch::aarch64::*;
use std::arch::asm;

use super::dot::dot;
use crate::cpu::simd::intrinsics;
use crate::cpu::simd::neon::Neon;

/// Its intrinsic is not in stable Rust.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sums: int32x4_t, weights: int32x4_t, inputs: int32x4_t) -> int32x4_t {
    // SAFETY: the feature is enabled, and it touches only these registers.
    unsafe {
        asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
            inout(vreg) sums, in(vreg) weights, in(vreg) inputs,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

dot! {
    NeonDot(Neon), is_aarch64_feature_detected["dotprod"], "dotprod";
    type I = int32x4_t;
    type Input = i8;
    const NAME: &'static str = "dot product";
    const ROWS: usize = 6;
    intrinsics! {
        fn splat(word: i32) -> int32x4_t { vdupq_n_s32(word) }
        fn dot(sums: int32x4_t, weights: int32x4_t, inputs: int32x4_t) -> int32x4_t { sdot(sums, weights, inputs) }
        fn to_floats(sums: int32x4_t) -> float32x4_t { vcvtq_f32_s32(sums) }
        unsafe fn load(from: *const u8) -> int32x4_t { vreinterpretq_s32_u8(vld1q_u8(from)) }
        unsafe fn store_whole(to: *mut i8, rounded: float32x4_t) {
            let halves = vmovn_u32(vreinterpretq_u32_f32(rounded));
            let bytes = vreinterpret_u32_u8(vmovn_u16(vcombine_u16(halves, halves)));
            to.cast::<u32>().write_unaligned(vget_lane_u32::<0>(bytes))
        }
    }
}
