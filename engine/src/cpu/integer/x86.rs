//! Byte products with VNNI, and without it.

use std::arch::asm;
use std::arch::x86_64::*;

use super::dot::Dot;
use crate::cpu::simd::x86::{Avx2, Avx512};
use crate::cpu::simd::{extension, intrinsics};

#[inline]
#[target_feature(enable = "avx2")]
fn barrier(mut vector: __m256i) -> __m256i {
    // SAFETY: it holds no instruction.
    unsafe { asm!("/* {0} */", inout(ymm_reg) vector, options(nomem, nostack, preserves_flags)) };
    vector
}

macro_rules! in_512_bits {
    () => {
        type I = __m512i;

        intrinsics! {
            fn splat(word: i32) -> __m512i { _mm512_set1_epi32(word) }
            fn add(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi32(a, b) }
            fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
            fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
            fn shift_left(a: __m512i, bits: i32) -> __m512i { _mm512_sllv_epi32(a, _mm512_set1_epi32(bits)) }
            fn shift_right(a: __m512i, bits: i32) -> __m512i { _mm512_srlv_epi32(a, _mm512_set1_epi32(bits)) }
            fn look_up(table: &[u8; 16], codes: __m512i) -> __m512i {
                _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), codes)
            }
            fn float_from_bits(bits: __m512i) -> __m512 { _mm512_castsi512_ps(bits) }
            fn bits_of(floats: __m512) -> __m512i { _mm512_castps_si512(floats) }
            fn unzip(a: __m512, b: __m512) -> [__m512; 2] {
                let even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
                let odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
                [_mm512_permutex2var_ps(a, even, b), _mm512_permutex2var_ps(a, odd, b)]
            }
            unsafe fn load(from: *const u8) -> __m512i { _mm512_loadu_si512(from.cast()) }
            unsafe fn store_low_bytes(to: *mut i8, words: __m512i) {
                _mm_storeu_si128(to.cast(), _mm512_cvtepi32_epi8(words))
            }
        }
    };
}

macro_rules! in_256_bits {
    () => {
        type I = __m256i;

        intrinsics! {
            fn splat(word: i32) -> __m256i { _mm256_set1_epi32(word) }
            fn add(a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi32(a, b) }
            fn and(a: __m256i, b: __m256i) -> __m256i { _mm256_and_si256(a, b) }
            fn or(a: __m256i, b: __m256i) -> __m256i { _mm256_or_si256(a, b) }
            fn shift_left(a: __m256i, bits: i32) -> __m256i { _mm256_sllv_epi32(a, _mm256_set1_epi32(bits)) }
            fn shift_right(a: __m256i, bits: i32) -> __m256i { _mm256_srlv_epi32(a, _mm256_set1_epi32(bits)) }
            fn look_up(table: &[u8; 16], codes: __m256i) -> __m256i {
                _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())), codes)
            }
            fn float_from_bits(bits: __m256i) -> __m256 { _mm256_castsi256_ps(bits) }
            fn bits_of(floats: __m256) -> __m256i { _mm256_castps_si256(floats) }
            fn unzip(a: __m256, b: __m256) -> [__m256; 2] {
                let order = _mm256_setr_epi32(0, 1, 4, 5, 2, 3, 6, 7);
                let (even, odd) = (_mm256_shuffle_ps::<0b1000_1000>(a, b), _mm256_shuffle_ps::<0b1101_1101>(a, b));
                [_mm256_permutevar8x32_ps(even, order), _mm256_permutevar8x32_ps(odd, order)]
            }
            unsafe fn load(from: *const u8) -> __m256i { _mm256_loadu_si256(from.cast()) }
            unsafe fn store_low_bytes(to: *mut i8, words: __m256i) {
                let lows = _mm256_shuffle_epi8(words, _mm256_set1_epi32(0x0c08_0400));
                _mm_storel_epi64(to.cast(), _mm_unpacklo_epi32(_mm256_castsi256_si128(lows), _mm256_extracti128_si256::<1>(lows)))
            }
        }
    };
}

extension! {
    Avx512Vnni(Avx512): Dot, is_x86_feature_detected["avx512bw", "avx512vnni"], "avx512f,avx512bw,avx512vnni";
    const NAME: &'static str = "VNNI";
    const PANELS: usize = 2;
    in_512_bits!();
    intrinsics! {
        fn dot(sums: __m512i, weights: __m512i, inputs: __m512i) -> __m512i {
            _mm512_dpbusd_epi32(sums, weights, inputs)
        }
    }
}

extension! {
    Avx512Bytes(Avx512): Dot, is_x86_feature_detected["avx512bw"], "avx512f,avx512bw";
    const NAME: &'static str = "no VNNI";
    const IS_NARROW: bool = true;
    const PANELS: usize = 1;
    in_512_bits!();
    intrinsics! {
        fn dot(sums: __m512i, weights: __m512i, inputs: __m512i) -> __m512i {
            _mm512_add_epi16(sums, _mm512_maddubs_epi16(weights, inputs))
        }
        fn widen(sums: __m512i, factor: i16) -> __m512i { _mm512_madd_epi16(sums, _mm512_set1_epi16(factor)) }
        fn swap_pairs(floats: __m512) -> __m512 { _mm512_permute_ps::<0b1011_0001>(floats) }
    }
}

extension! {
    Avx2Vnni(Avx2): Dot, is_x86_feature_detected["avxvnni"], "avx2,fma,f16c,avxvnni";
    const NAME: &'static str = "VNNI";
    const PANELS: usize = 1;
    in_256_bits!();
    intrinsics! {
        fn dot(sums: __m256i, weights: __m256i, inputs: __m256i) -> __m256i {
            _mm256_dpbusd_avx_epi32(sums, weights, inputs)
        }
    }
}

extension! {
    Avx2Bytes(Avx2): Dot, is_x86_feature_detected["avx2"], "avx2,fma,f16c";
    const NAME: &'static str = "no VNNI";
    const IS_NARROW: bool = true;
    const PANELS: usize = 1;
    in_256_bits!();
    intrinsics! {
        fn in_order(sums: __m256i) -> __m256i { barrier(sums) }
        fn dot(sums: __m256i, weights: __m256i, inputs: __m256i) -> __m256i {
            _mm256_add_epi16(sums, _mm256_maddubs_epi16(weights, inputs))
        }
        fn widen(sums: __m256i, factor: i16) -> __m256i { _mm256_madd_epi16(sums, _mm256_set1_epi16(factor)) }
        fn swap_pairs(floats: __m256) -> __m256 { _mm256_permute_ps::<0b1011_0001>(floats) }
    }
}
