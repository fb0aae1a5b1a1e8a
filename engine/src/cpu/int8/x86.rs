//! Byte products with VNNI, and without it.

use std::arch::x86_64::*;

use super::dot::dot;
use crate::cpu::simd::intrinsics;
use crate::cpu::simd::x86::{Avx2, Avx512};

macro_rules! in_512_bits {
    () => {
        type I = __m512i;
        type Input = i8;

        intrinsics! {
            fn splat(word: i32) -> __m512i { _mm512_set1_epi32(word) }
            fn to_floats(sums: __m512i) -> __m512 { _mm512_cvtepi32_ps(sums) }
            unsafe fn load(from: *const u8) -> __m512i { _mm512_loadu_si512(from.cast()) }
            unsafe fn store_whole(to: *mut i8, rounded: __m512) {
                _mm_storeu_si128(to.cast(), _mm512_cvtepi32_epi8(_mm512_castps_si512(rounded)))
            }
        }
    };
}

macro_rules! in_256_bits {
    () => {
        type I = __m256i;

        intrinsics! {
            fn splat(word: i32) -> __m256i { _mm256_set1_epi32(word) }
            fn to_floats(sums: __m256i) -> __m256 { _mm256_cvtepi32_ps(sums) }
        }
    };
}

dot! {
    Avx512Vnni(Avx512), is_x86_feature_detected["avx512vnni"], "avx512f,avx512vnni";
    const NAME: &'static str = "VNNI";
    const BIAS: u8 = 128;
    const ROWS: usize = 6;
    in_512_bits!();
    intrinsics! {
        fn dot(sums: __m512i, weights: __m512i, inputs: __m512i) -> __m512i {
            _mm512_dpbusd_epi32(sums, weights, inputs)
        }
    }
}

// Two products are added in 16 bits. With a weight's sign moved onto its input, 2 × 127 × 127 can't saturate.
dot! {
    Avx512Bytes(Avx512), is_x86_feature_detected["avx512bw"], "avx512f,avx512bw";
    const NAME: &'static str = "no VNNI";
    const ROWS: usize = 5;
    in_512_bits!();
    intrinsics! {
        fn dot(sums: __m512i, weights: __m512i, inputs: __m512i) -> __m512i {
            let signed = _mm512_mask_sub_epi8(inputs, _mm512_movepi8_mask(weights), _mm512_setzero_si512(), inputs);
            let pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(weights), signed);
            _mm512_add_epi32(sums, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1)))
        }
    }
}

dot! {
    Avx2Vnni(Avx2), is_x86_feature_detected["avxvnni"], "avx2,fma,f16c,avxvnni";
    const NAME: &'static str = "VNNI";
    const BIAS: u8 = 128;
    const ROWS: usize = 5;
    type Input = i8;
    in_256_bits!();
    intrinsics! {
        fn dot(sums: __m256i, weights: __m256i, inputs: __m256i) -> __m256i {
            _mm256_dpbusd_avx_epi32(sums, weights, inputs)
        }
        unsafe fn load(from: *const u8) -> __m256i { _mm256_loadu_si256(from.cast()) }
        unsafe fn store_whole(to: *mut i8, rounded: __m256) {
            let lows = _mm256_shuffle_epi8(_mm256_castps_si256(rounded), _mm256_set1_epi32(0x0c08_0400));
            _mm_storel_epi64(to.cast(), _mm_unpacklo_epi32(_mm256_castsi256_si128(lows), _mm256_extracti128_si256::<1>(lows)))
        }
    }
}

// In 16 bits. Moving signs takes as many instructions, but on Zen more of them wait for the multipliers' pipes.
dot! {
    Avx2Bytes(Avx2), is_x86_feature_detected["avx2"], "avx2,fma,f16c";
    const NAME: &'static str = "no VNNI";
    const ROWS: usize = 6;
    type Input = i16;
    in_256_bits!();
    intrinsics! {
        fn dot(sums: __m256i, weights: __m256i, inputs: __m256i) -> __m256i {
            _mm256_add_epi32(sums, _mm256_madd_epi16(weights, inputs))
        }
        unsafe fn load(from: *const u8) -> __m256i { _mm256_cvtepi8_epi16(_mm_loadu_si128(from.cast())) }
        unsafe fn store_whole(to: *mut i16, rounded: __m256) {
            let lows = _mm256_shuffle_epi8(_mm256_castps_si256(rounded), _mm256_set1_epi64x(0x0d0c_0908_0504_0100));
            _mm_storeu_si128(to.cast(), _mm256_castsi256_si128(_mm256_permute4x64_epi64::<0b1000>(lows)))
        }
    }
}
