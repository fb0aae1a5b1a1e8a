//! Arm's dot product, which most CPUs since 2018 have.

use std::arch::aarch64::*;
use std::arch::asm;

use super::dot::Dot;
use crate::cpu::simd::neon::Neon;
use crate::cpu::simd::{extension, intrinsics};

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

extension! {
    NeonDot(Neon): Dot, is_aarch64_feature_detected["dotprod"], "dotprod";
    type I = int32x4_t;
    const NAME: &'static str = "dot product";
    const IS_SIGNED: bool = true;
    const PANELS: usize = 2;
    intrinsics! {
        fn splat(word: i32) -> int32x4_t { vdupq_n_s32(word) }
        fn add(a: int32x4_t, b: int32x4_t) -> int32x4_t { vaddq_s32(a, b) }
        fn and(a: int32x4_t, b: int32x4_t) -> int32x4_t { vandq_s32(a, b) }
        fn or(a: int32x4_t, b: int32x4_t) -> int32x4_t { vorrq_s32(a, b) }
        fn shift_left(a: int32x4_t, bits: i32) -> int32x4_t { vshlq_s32(a, vdupq_n_s32(bits)) }
        fn shift_right(a: int32x4_t, bits: i32) -> int32x4_t {
            vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(a), vdupq_n_s32(-bits)))
        }
        fn look_up(table: &[u8; 16], codes: int32x4_t) -> int32x4_t {
            vreinterpretq_s32_u8(vqtbl1q_u8(vld1q_u8(table.as_ptr()), vreinterpretq_u8_s32(codes)))
        }
        fn float_from_bits(bits: int32x4_t) -> float32x4_t { vreinterpretq_f32_s32(bits) }
        fn bits_of(floats: float32x4_t) -> int32x4_t { vreinterpretq_s32_f32(floats) }
        fn unzip(a: float32x4_t, b: float32x4_t) -> [float32x4_t; 2] { [vuzp1q_f32(a, b), vuzp2q_f32(a, b)] }
        fn dot(sums: int32x4_t, weights: int32x4_t, inputs: int32x4_t) -> int32x4_t { sdot(sums, weights, inputs) }
        unsafe fn load(from: *const u8) -> int32x4_t { vreinterpretq_s32_u8(vld1q_u8(from)) }
        unsafe fn store_low_bytes(to: *mut i8, words: int32x4_t) {
            let halves = vmovn_s32(words);
            let bytes = vreinterpret_u32_s8(vmovn_s16(vcombine_s16(halves, halves)));
            to.cast::<u32>().write_unaligned(vget_lane_u32::<0>(bytes))
        }
    }
}
