use candle_core::DType;
use fastrand::Rng;

use super::*;
use crate::cpu::{InstructionSet, with_platform};

/// Ragged steps over random head layouts.
pub fn random_case(seed: u64, head_sizes: &[usize]) -> Case {
    let mut random = Rng::with_seed(seed);
    let (kv_heads, sequences) = (random.usize(1..=3), random.usize(1..=5));
    let counts = [1, 1, 1, 2, 3, 7, 15, 16, 17, 33, 70];
    let mut step = || {
        (0..sequences)
            .map(|_| counts[random.usize(..counts.len())])
            .collect()
    };
    let steps = vec![step(), step(), vec![1; sequences]];
    let heads = kv_heads * [1, 2, 3, 4, 7, 8][random.usize(..6)];
    let head_size = head_sizes[random.usize(..head_sizes.len())];
    let mut case = Case::new(heads, kv_heads, head_size, steps);
    case.shape.window = [None, None, Some(1), Some(16), Some(21), Some(50)][random.usize(..6)];
    Case { seed, ..case }
}

fn assert_passes(case: &Case, threads: usize) {
    for set in InstructionSet::available() {
        for check in with_platform(set, threads, case).unwrap() {
            assert!(check.passed(), "{set:?}: {check:?} in {case:?}");
        }
    }
}

#[test]
fn every_instruction_set_matches_the_reference_on_ragged_batches() {
    for seed in 0..24 {
        let case = Case {
            dtype: [DType::BF16, DType::F16, DType::F32][seed as usize % 3],
            ..random_case(seed, &[16, 48, 64, 80, 128])
        };
        assert_passes(&case, 1 + seed as usize % 2 * 2);
    }
}

#[test]
fn every_instruction_set_matches_the_reference_in_eight_bits() {
    for seed in 0..9 {
        let dtype = [DType::BF16, DType::F16, DType::F32][seed as usize % 3];
        assert_passes(
            &Case {
                dtype,
                precision: Precision::Int8,
                ..random_case(seed, &[16, 48, 64])
            },
            3,
        );
    }
}

#[test]
fn every_instruction_set_matches_the_reference_in_four_bits_and_bf16() {
    for seed in 0..9 {
        let case = Case {
            dtype: [DType::BF16, DType::F16, DType::F32][seed as usize % 3],
            precision: [Precision::Int4, Precision::Bf16, Precision::Int16][seed as usize / 3],
            ..random_case(seed, &[16, 48, 64])
        };
        assert_passes(&case, 3);
    }
}

#[test]
fn every_instruction_set_matches_the_reference_with_an_eight_bit_kv_cache() {
    for seed in 0..6 {
        let mut case = random_case(seed, &[16, 48, 64, 128]);
        case.shape.kv_int8 = true;
        assert_passes(&case, 2);
    }
}

#[test]
fn candle_in_batches_matches_itself_row_by_row() {
    let candle = CandlePlatform::cpu(2).unwrap();
    for seed in 0..24 {
        let case = Case {
            precision: Precision::ALL[seed as usize % 3 + if seed < 18 { 0 } else { 2 }],
            ..random_case(seed, &[16, 48, 128, 256])
        };
        for check in case.call(&candle).unwrap() {
            assert!(check.passed(), "{check:?} in {case:?}");
        }
    }
}

#[test]
fn every_row_count_has_a_right_kernel() {
    let steps = (1..=27).map(|rows| vec![rows]).collect();
    assert_passes(&Case::new(1, 1, 16, steps), 2);
}

#[test]
fn sampling_matches_a_full_sort() {
    assert_passes(&Case::new(1, 1, 16, vec![vec![1; 60]; 10]), 2);
}

#[test]
fn every_instruction_set_matches_the_reference_on_experts_and_recurrent_layers() {
    for seed in 0..16 {
        let mut case = Case {
            is_mixed: true,
            precision: [Precision::Exact, Precision::Int4][usize::from(seed % 4 == 3)],
            ..random_case(seed, &[16, 48, 128, 512])
        };
        case.shape.kv_f32 = seed % 5 < 2;
        assert_passes(&case, 1 + seed as usize % 3);
    }
}
