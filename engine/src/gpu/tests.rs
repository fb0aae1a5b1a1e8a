//! The kernels and the binding, on the first card or on the fake libraries.

use brim_step::Precision;

use super::CudaPlatform;
use super::attention::HEAD_SIZES;
use super::cuda::{Address, Cuda, Launch};
use crate::device::{Platform, Unusable, WithPlatform};
use crate::self_test::{Case, tests::random_case};

fn assert_passes(case: &Case, deterministic: bool) {
    let case = Case {
        deterministic,
        ..case.clone()
    };
    for check in case.call(&CudaPlatform::new(0).unwrap()).unwrap() {
        assert!(check.passed(), "{check:?} in {case:?}");
    }
}

#[test]
fn kernels_match_the_reference_on_ragged_batches() {
    for seed in 0..12 {
        assert_passes(&random_case(seed, &[64, 128, 256]), seed % 4 == 0);
    }
}

#[test]
fn eight_bit_products_match_the_reference_narrow_and_widened() {
    let mut case = Case {
        precision: Precision::Int8,
        ..Case::with_heads(6, 2, 64)
    };
    assert_passes(&case, false);
    assert_passes(&case, true);
    // More outputs than are widened at once.
    (case.shape.intermediate, case.steps) = (4112, vec![vec![97]]);
    assert_passes(&case, false);
}

#[test]
fn four_bits_at_load_and_bf16_pass_the_start_up_test() {
    for precision in [Precision::Int4, Precision::Bf16] {
        let case = Case {
            precision,
            ..Case::with_heads(2, 1, 16)
        };
        assert_passes(&case, false);
    }
}

#[test]
fn an_eight_bit_kv_cache_is_refused() {
    let mut setup = Case::with_heads(2, 1, 16).plan().0;
    setup.kv_cache_int8 = true;
    let error = CudaPlatform::new(0).unwrap().open(&setup).err().unwrap();
    assert!(error.is::<Unusable>(), "{error}");
}

#[test]
fn every_head_size_passes_the_start_up_test() {
    for (size, _) in HEAD_SIZES {
        assert_passes(&Case::with_heads(4, 1, size), false);
    }
}

#[test]
fn a_long_decode_is_split_and_more_than_sixteen_heads_can_share_a_kv_head() {
    assert_passes(&Case::new(1, 1, 64, vec![vec![700], vec![1]]), false);
    assert_passes(
        &Case::new(8, 8, 16, vec![vec![600, 1, 1, 1], vec![1; 4]]),
        false,
    );
    assert_passes(&Case::new(20, 1, 16, vec![vec![40, 1], vec![1, 1]]), false);
}

#[test]
fn sampling_matches_a_full_sort() {
    for (vocabulary, sequences) in [(203, 60), (5003, 20)] {
        let mut case = Case::new(1, 1, 16, vec![vec![1; sequences]; 2]);
        case.shape.vocabulary = vocabulary;
        assert_passes(&case, false);
    }
}

#[test]
fn fp8_products_match_the_references_own_fp8() {
    for seed in 0..4 {
        let case = Case {
            precision: Precision::Fp8,
            ..random_case(seed, &[16, 64])
        };
        assert_passes(&case, seed % 2 == 0);
    }
}

#[test]
fn a_short_chunk_on_a_long_context_is_split_beside_decodes_and_drafts() {
    let steps = vec![vec![900, 1, 300], vec![20, 1, 5]];
    assert_passes(&Case::new(2, 1, 16, steps), false);
}

#[test]
fn a_launch_that_a_card_would_refuse_is_refused() {
    let mut cuda = Cuda::open(0).unwrap();
    let arguments = [Address::default().into(), 0_usize.into()];
    let large = Launch {
        shared_bytes: 64 << 10,
        ..Launch::new("fill_noise", [1, 1], 32)
    };
    // SAFETY: the kernel is told to write nothing.
    let launch = |cuda: &mut Cuda, launch| unsafe { cuda.launch(launch, &arguments) };
    assert!(launch(&mut cuda, Launch::new("fill_noise", [1, 1], 32)).is_ok());
    assert!(launch(&mut cuda, Launch::new("fill_noise", [0, 1], 32)).is_err());
    assert!(launch(&mut cuda, Launch::new("fill_noise", [1, 1], 2048)).is_err());
    assert!(launch(&mut cuda, large).is_err());
    cuda.reserve_shared(large).unwrap();
    assert!(launch(&mut cuda, large).is_ok());
}

#[test]
fn no_safe_call_reaches_outside_an_allocation() {
    let mut cuda = Cuda::open(0).unwrap();
    let address = cuda.allocate(64).unwrap();
    assert!(cuda.upload(address.skip::<u8>(32), &[1; 32]).is_ok());
    assert!(cuda.upload(address.skip::<u8>(33), &[1; 32]).is_err());
    assert!(cuda.download(Address(address.0 - 1), &mut [0; 8]).is_err());
    assert!(cuda.free(address.skip::<u8>(1)).is_err());
    cuda.free(address).unwrap();
    assert!(cuda.free(address).is_err() && cuda.download(address, &mut [0; 8]).is_err());
}

#[test]
fn experts_and_recurrent_layers_match_the_reference() {
    for seed in 0..6 {
        let case = Case {
            is_mixed: true,
            precision: [Precision::Exact, Precision::Exact, Precision::Int4][seed as usize % 3],
            ..random_case(seed, &[16, 64])
        };
        assert_passes(&case, seed == 0);
    }
}

#[test]
fn the_largest_head_is_split_beside_its_sinks() {
    let case = Case {
        is_mixed: true,
        ..Case::new(2, 1, 512, vec![vec![200], vec![1]])
    };
    assert_passes(&case, false);
}
