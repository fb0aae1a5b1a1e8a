//! Arm's NEON.

use std::arch::aarch64::*;
use std::arch::asm;

use half::{bf16, f16};

use super::{Simd, intrinsics};

/// Every 64-bit Arm CPU has it.
#[derive(Clone, Copy)]
pub struct Neon;

impl Simd for Neon {
    type V = float32x4_t;

    const NAME: &'static str = "NEON";
    const LANES: usize = 4;
    const ACCUMULATORS: usize = 24;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    #[inline(always)]
    fn prefetch<T>(self, address: *const T) {
        // SAFETY: a prefetch never faults.
        unsafe {
            asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags))
        }
    }

    intrinsics! {
        fn splat(value: f32) -> Self::V { vdupq_n_f32(value) }
        fn add(a: Self::V, b: Self::V) -> Self::V { vaddq_f32(a, b) }
        fn mul(a: Self::V, b: Self::V) -> Self::V { vmulq_f32(a, b) }
        fn div(a: Self::V, b: Self::V) -> Self::V { vdivq_f32(a, b) }
        fn max(a: Self::V, b: Self::V) -> Self::V { vmaxq_f32(a, b) }
        fn min(a: Self::V, b: Self::V) -> Self::V { vminq_f32(a, b) }
        fn mul_add(a: Self::V, b: Self::V, c: Self::V) -> Self::V { vfmaq_f32(c, a, b) }
        fn shift_to_exponent(a: Self::V) -> Self::V {
            vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(a)))
        }
        fn sum_lanes(a: Self::V) -> f32 { vaddvq_f32(a) }
        fn max_lanes(a: Self::V) -> f32 { vmaxvq_f32(a) }
        unsafe fn load(from: *const f32) -> Self::V { vld1q_f32(from) }
        unsafe fn store(to: *mut f32, a: Self::V) { vst1q_f32(to, a) }
        unsafe fn load_f16(from: *const f16) -> Self::V {
            vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from.cast())))
        }
        unsafe fn load_i8(from: *const i8) -> Self::V {
            let bytes = vreinterpret_s8_u32(vdup_n_u32(from.cast::<u32>().read_unaligned()));
            vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(bytes))))
        }
        unsafe fn store_f16(to: *mut f16, a: Self::V) {
            vst1_u16(to.cast(), vreinterpret_u16_f16(vcvt_f16_f32(a)))
        }
        unsafe fn load_bf16_pair(from: *const bf16) -> [Self::V; 2] {
            let both = vreinterpretq_u32_u16(vld1q_u16(from.cast()));
            let odd = vandq_u32(both, vdupq_n_u32(0xffff_0000));
            [vreinterpretq_f32_u32(vshlq_n_u32::<16>(both)), vreinterpretq_f32_u32(odd)]
        }
    }
}
