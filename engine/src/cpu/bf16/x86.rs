//! AVX-512's bf16 dot product.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::pairs::Pairs;
use crate::cpu::simd::x86::Avx512;
use crate::cpu::simd::{extension, intrinsics};

extension! {
    Avx512Bf16(Avx512): Pairs, is_x86_feature_detected["avx512bf16"], "avx512f,avx512bf16";
    type P = __m512bh;
    const NAME: &'static str = "AVX-512 BF16";
    intrinsics! {
        fn splat(pair: u32) -> __m512bh { transmute::<__m512i, __m512bh>(_mm512_set1_epi32(pair as i32)) }
        fn dot(sums: __m512, weights: __m512bh, inputs: __m512bh) -> __m512 { _mm512_dpbf16_ps(sums, weights, inputs) }
        unsafe fn load(from: *const u32) -> __m512bh { transmute::<__m512i, __m512bh>(_mm512_loadu_si512(from.cast())) }
    }
}
