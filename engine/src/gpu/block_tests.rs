//! Each kind of quantised weights on the card, against the same weights widened on the CPU.

use std::sync::Arc;

use brim_step::Precision;
use candle_core::{DType, Tensor};
use fastrand::Rng;
use half::bf16;

use super::CudaPlatform;
use super::blocks::{Layout, bits_per_weight};
use super::buffers::Gpu;
use crate::device::{Device, Lookup, Platform, Write};
use crate::self_test::Case;
use crate::validate::Validator;
use crate::weights::samples::*;
use crate::weights::{ExpertWeights, Scheme, Weights};

fn blocks(scheme: Scheme, outputs: usize, inputs: usize) -> Weights {
    Weights::Blocks(Arc::new(Random(scheme, (outputs, inputs))))
}

fn widened(parts: &[Weights]) -> Vec<Vec<f32>> {
    let rows = |part: &Weights| part.widen().unwrap().to_vec2().unwrap();
    parts.iter().flat_map(rows).collect()
}

/// With the matrix as its output head.
fn case(weights: &[Vec<f32>]) -> Case {
    let mut case = Case::new(1, 1, 16, vec![vec![97]]);
    (case.shape.vocabulary, case.shape.hidden) = (weights.len(), weights[0].len());
    case
}

fn open(case: &Case) -> Gpu {
    CudaPlatform::new(0).unwrap().open(&case.plan().0).unwrap()
}

/// For one row, for more than one block of rows, and for so many that the weights are widened.
fn assert_products_match(parts: &[Weights], precision: Precision) {
    let weights = widened(parts);
    let (outputs, inputs) = (weights.len(), weights[0].len());
    let mut gpu = open(&Case {
        precision,
        ..case(&weights)
    });
    let matrix = gpu.matrix(parts).unwrap();
    let (mut input, mut output) = (gpu.operand(inputs).unwrap(), gpu.rows(97, outputs).unwrap());
    let mut random = Rng::with_seed(2);
    let numbers: Vec<_> = (0..97 * inputs)
        .map(|_| bf16::from_f32(random.f32() - 0.5))
        .collect();
    gpu.cuda
        .upload(input.address, bytemuck::cast_slice(&numbers))
        .unwrap();
    let mut first_rows = Vec::new();
    for rows in [1, 35, 97] {
        input.rows = rows;
        gpu.linear(&input, &matrix, Write::Replace, &mut output)
            .unwrap();
        let found = gpu.read(&output, rows).unwrap();
        for (index, found) in found.iter().enumerate() {
            let pairs = weights[index % outputs]
                .iter()
                .zip(&numbers[index / outputs * inputs..]);
            let terms = pairs.map(|(weight, number)| weight * number.to_f32());
            let (expected, size): (f32, f32) = (terms.clone().sum(), terms.map(f32::abs).sum());
            assert!(
                (found - expected).abs() <= 2e-3 * size,
                "{:?}: number {index} of {rows} rows is {found}, not {expected}",
                parts[0].scheme()
            );
        }
        first_rows.push(found[..outputs].to_vec());
    }
    if parts.iter().all(|part| part.scheme().is_some()) {
        assert_eq!(first_rows[0], first_rows[1]);
    }
}

fn every_kind() -> impl Iterator<Item = Weights> {
    // The first is wider than a block's warps fetch at once.
    let widths = [
        (Q4_K, 2304),
        (Q4_0, 96),
        (Q8_0, 96),
        (Q2_K, 512),
        (Q5_K, 512),
        (Q6_K, 512),
        (IQ4_XS, 512),
        (MXFP4, 96),
        (GROUPED, 288),
        (BY_ROW, 80),
    ];
    widths
        .into_iter()
        .map(|(scheme, inputs)| blocks(scheme, 35, inputs))
}

#[test]
fn products_with_every_kind_of_blocks_match_the_cpus() {
    for weights in every_kind() {
        assert_products_match(&[weights], Precision::Exact);
    }
}

#[test]
fn parts_of_one_matrix_may_be_stored_differently() {
    let dense = blocks(Q8_0, 16, 256).widen().unwrap();
    let parts = [
        blocks(Q4_K, 32, 256),
        blocks(Q4_K, 16, 256),
        Weights::Dense(dense),
        blocks(Q6_K, 19, 256),
    ];
    // FP8 leaves such a matrix as it is.
    for precision in [Precision::Exact, Precision::Fp8] {
        assert_products_match(&parts, precision);
    }
}

#[test]
fn a_part_that_ends_inside_a_band_is_refused_unless_it_is_the_last() {
    let dense = Tensor::zeros((16, 32), DType::F32, &candle_core::Device::Cpu).unwrap();
    let parts = [blocks(Q4_0, 19, 32), Weights::Dense(dense)];
    let error = open(&case(&widened(&parts))).matrix(&parts).err().unwrap();
    assert!(error.to_string().contains("(19, 32)"), "{error}");
}

#[test]
fn an_embedding_in_blocks_gives_the_cpus_rows() {
    for table in every_kind() {
        let weights = widened(std::slice::from_ref(&table));
        let case = case(&weights);
        let ((setup, steps), mut gpu) = (case.plan(), open(&case));
        let scheme = table.scheme();
        let (table, mut rows) = (
            gpu.table(table).unwrap(),
            gpu.rows(97, case.shape.hidden).unwrap(),
        );
        let mut validator = Validator::new(case.shape, setup.capacity);
        let step = validator.check(&steps[0]).unwrap();
        gpu.run(step, |gpu: &mut Gpu| {
            gpu.embed(Lookup::Token, &table, Write::Replace, &mut rows)
        })
        .unwrap();
        let expected = steps[0]
            .tokens
            .iter()
            .flat_map(|&token| weights[token as usize].chunks(16));
        for (found, expected) in gpu.read(&rows, 97).unwrap().chunks(16).zip(expected) {
            // The scale, the shift and the weight are each rounded to bf16.
            let most = expected.iter().fold(0.0, |most, e| e.abs().max(most)) / 96.0;
            assert!(
                (found.iter().zip(expected)).all(|(f, e)| (f - e).abs() <= most),
                "{scheme:?}: {found:?}, not {expected:?}"
            );
        }
    }
}

#[test]
fn the_bytes_that_are_counted_are_those_that_are_packed() {
    for (scheme, bits) in [(Q4_0, 4.5), (Q4_K, 5.0), (Q6_K, 9.0), (Q8_0, 8.5)] {
        assert_eq!(bits_per_weight(&scheme), bits);
        let packed = Layout::new(scheme, 4096).pack(&Random(scheme, (16, 4096)));
        assert_eq!(packed.len(), (bits * 16.0 * 4096.0 / 8.0) as usize + 128);
    }
}

#[test]
fn experts_may_differ_in_how_exact_their_scales_are_but_not_in_their_codes() {
    let case = Case {
        is_mixed: true,
        ..Case::new(1, 1, 16, vec![vec![1]])
    };
    let load = |last: Scheme| {
        let expert = |scheme| [(); 3].map(|()| blocks(scheme, 32, 32));
        let matrices = vec![expert(Q4_0), expert(last)];
        let weights = ExpertWeights {
            matrices,
            inner_biases: None,
            output_biases: None,
            scales: None,
        };
        open(&case).experts(weights).is_ok()
    };
    assert!(
        load(Scheme {
            scales_are_f16: false,
            ..Q4_0
        }) && !load(Q8_0)
    );
}
