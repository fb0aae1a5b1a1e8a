//! AVX-512's bf16 dot product, and those of 16-bit whole numbers.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::dot::Pairs;
use crate::cpu::simd::x86::{Avx2, Avx512};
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

extension! {
    Avx512VnniInt16(Avx512): Pairs, is_x86_feature_detected["avx512vnni"], "avx512f,avx512vnni";
    type P = __m512i;
    const NAME: &'static str = "VNNI";
    const IS_INT16: bool = true;
    intrinsics! {
        fn splat(pair: u32) -> __m512i { _mm512_set1_epi32(pair as i32) }
        fn dot(sums: __m512, weights: __m512i, inputs: __m512i) -> __m512 {
            _mm512_castsi512_ps(_mm512_dpwssd_epi32(_mm512_castps_si512(sums), weights, inputs))
        }
        fn to_floats(sums: __m512) -> __m512 { _mm512_cvtepi32_ps(_mm512_castps_si512(sums)) }
        unsafe fn load(from: *const u32) -> __m512i { _mm512_loadu_si512(from.cast()) }
    }
}

macro_rules! int16_in_256_bits {
    () => {
        type P = __m256i;
        const IS_INT16: bool = true;
        intrinsics! {
            fn splat(pair: u32) -> __m256i { _mm256_set1_epi32(pair as i32) }
            fn to_floats(sums: __m256) -> __m256 { _mm256_cvtepi32_ps(_mm256_castps_si256(sums)) }
            unsafe fn load(from: *const u32) -> __m256i { _mm256_loadu_si256(from.cast()) }
        }
    };
}

extension! {
    Avx2VnniInt16(Avx2): Pairs, is_x86_feature_detected["avxvnni"], "avx2,fma,f16c,avxvnni";
    const NAME: &'static str = "VNNI";
    int16_in_256_bits!();
    intrinsics! {
        fn dot(sums: __m256, weights: __m256i, inputs: __m256i) -> __m256 {
            _mm256_castsi256_ps(_mm256_dpwssd_avx_epi32(_mm256_castps_si256(sums), weights, inputs))
        }
    }
}

extension! {
    Avx2Int16(Avx2): Pairs, is_x86_feature_detected["avx2"], "avx2,fma,f16c";
    const NAME: &'static str = "no VNNI";
    int16_in_256_bits!();
    intrinsics! {
        fn dot(sums: __m256, weights: __m256i, inputs: __m256i) -> __m256 {
            _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(sums), _mm256_madd_epi16(weights, inputs)))
        }
    }
}
