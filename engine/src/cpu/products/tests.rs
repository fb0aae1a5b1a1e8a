use std::sync::Arc;

use super::choice::{bf16_kernels, int16_kernels, integer_kernels};
use super::trial::{Trial, Tried, first_right, widen};
use super::*;
use crate::cpu::pairs::Widened;
use crate::cpu::simd::portable::Portable;
use crate::cpu::tiles::model::Model;
use crate::weights::Values;
use crate::weights::samples::*;

const IN_ORDER: Order = Order::OneAfterAnother;

fn every_integer_kernel() -> Vec<Box<dyn IntegerKernels>> {
    let mut all = Vec::from_iter(InstructionSet::available().into_iter().flat_map(|set| {
        let mut kernels = integer_kernels(set);
        // Every list ends with the same plain one.
        kernels.truncate(kernels.len() - usize::from(set != InstructionSet::Portable));
        kernels
    }));
    all.extend(tiles_in_plain_rust());
    all
}

#[cfg(target_arch = "x86_64")]
fn tiles_in_plain_rust() -> Option<Box<dyn IntegerKernels>> {
    use crate::cpu::integer::{boxed, x86::Avx2Bytes};
    let simd = crate::cpu::simd::x86::Avx2::detect()?;
    boxed(Avx2Bytes::detect(simd), Some(Model))
}

#[cfg(not(target_arch = "x86_64"))]
fn tiles_in_plain_rust() -> Option<Box<dyn IntegerKernels>> {
    None
}

/// Each with a width of row.
fn every_scheme() -> Vec<(Scheme, usize)> {
    let plain = (2..=8).map(|bits| Scheme::simple(bits, Values::Offset(1 << (bits - 1))));
    let short = Scheme {
        group: 16,
        span: 16,
        ..MXFP4
    };
    let mut all = vec![(GROUPED, 288), (BY_ROW, 80), (short, 48), (MXFP4, 64)];
    all.extend([Q2_K, Q4_K, Q5_K, Q6_K, IQ4_XS].map(|scheme| (scheme, 512)));
    all.extend(plain.map(|scheme| (scheme, 576)));
    all
}

#[test]
fn every_scheme_multiplies_as_its_widened_weights_do() {
    let mut pool = Pool::new(2).unwrap();
    for (scheme, width) in every_scheme() {
        let weights = Random(scheme, (70, width));
        let (wide, mut trial) = (widen(&weights), Trial::new(22, width).unwrap());
        for kernels in every_integer_kernel() {
            let mut matrix =
                (kernels.pack(&[&weights], IN_ORDER, &mut trial.arena, &mut pool)).unwrap();
            let mut row = vec![0.0; width];
            for (output, expected) in wide.chunks(width).enumerate() {
                matrix.read_output(output, &mut row);
                assert_eq!(row, expected, "{scheme:?}");
            }
            for favours_speed in [false, true] {
                matrix.favours_speed = favours_speed;
                // SAFETY: these kernels packed the matrix, and the output is the trial's own.
                let passes = trial.passes(&wide, |input, room, output| unsafe {
                    kernels.multiply(&mut pool, input, room, &matrix, output)
                });
                assert!(passes.unwrap(), "{}, {scheme:?}", kernels.name());
            }
        }
    }
}

/// Every code is the largest.
struct Largest(Scheme);

impl Blocks for Largest {
    fn scheme(&self) -> Scheme {
        self.0
    }

    fn dims(&self) -> (usize, usize) {
        (64, 64)
    }

    fn unpack(&self, _: usize, row: &mut Row) {
        (row.codes, row.scales) = (vec![u8::MAX >> (8 - self.0.bits); 64], vec![1.0; 2]);
    }
}

#[test]
fn the_largest_sums_are_exact_and_a_bad_input_spoils_only_its_row() {
    let (mut pool, mut trial) = (Pool::new(1).unwrap(), Trial::new(20, 64).unwrap());
    for (row, values) in trial.values.iter_mut().enumerate() {
        values.fill(if row % 2 == 0 { 127.0 } else { -127.0 });
    }
    (trial.values[3][60], trial.values[4][1]) = (f32::NAN, f32::INFINITY);
    for (kernels, bits) in every_integer_kernel()
        .iter()
        .flat_map(|k| (2..=8).map(move |b| (k, b)))
    {
        let weights = Largest(Scheme::simple(bits, Values::Offset(0)));
        let mut matrix =
            (kernels.pack(&[&weights], IN_ORDER, &mut trial.arena, &mut pool)).unwrap();
        // Where pairs are bounded, 127 becomes 63.5, and is rounded.
        for (favours_speed, tolerance) in [(false, 1e-6), (true, 0.01)] {
            matrix.favours_speed = favours_speed;
            // SAFETY: these kernels packed the matrix, and the output is the trial's own.
            let found = trial.multiply(0, 64, |input, room, output| unsafe {
                kernels.multiply(&mut pool, input, room, &matrix, output)
            });
            for (row, found) in found.unwrap().iter().enumerate() {
                let expected = 64.0 * f32::from(u8::MAX >> (8 - bits)) * trial.values[row][0];
                let is_right = |found: &f32| match row {
                    3 | 4 => found.is_nan(),
                    _ => (found / expected - 1.0).abs() <= tolerance,
                };
                assert!(
                    found.iter().all(is_right),
                    "{}, {bits} bits, row {row}",
                    kernels.name()
                );
            }
        }
    }
}

fn assert_invariant(
    width: usize,
    name: &str,
    mut product: impl FnMut(&Operand, &mut Buffer<u32>, Output),
) {
    let mut trial = Trial::new(131, width).unwrap();
    let all = trial.multiply(0, 70, &mut product).unwrap();
    assert!(all.iter().flatten().all(|&value| value != 0.0));
    for rows in [1, 2, 3, 7, 15, 16, 17, 18, 19, 20, 33, 97] {
        let found = trial.multiply(131 - rows, 70, &mut product).unwrap();
        assert!(found == all[131 - rows..], "{name}, {rows} rows");
    }
}

#[test]
fn a_rows_product_in_whole_numbers_is_the_same_in_any_batch() {
    let (mut arena, mut pool) = (Arena::default(), Pool::new(3).unwrap());
    for kernels in every_integer_kernel() {
        for (scheme, width) in [(Q4_0, 288), (Q4_K, 256), (Q6_K, 256), (Q8_0, 64)] {
            let weights = Random(scheme, (70, width));
            let matrix = kernels
                .pack(&[&weights], IN_ORDER, &mut arena, &mut pool)
                .unwrap();
            // SAFETY: these kernels packed the matrix, and the output is the trial's own.
            assert_invariant(width, kernels.name(), |input, room, output| unsafe {
                kernels.multiply(&mut pool, input, room, &matrix, output)
            });
        }
    }
}

#[test]
fn every_16_bit_kernel_is_right_and_the_same_in_any_batch() {
    let (mut arena, mut pool) = (Arena::default(), Pool::new(3).unwrap());
    let mut all = bf16_kernels(Portable, InstructionSet::widest());
    all.extend(crate::cpu::pairs::boxed(
        Some(Widened(Portable)),
        Some(Model),
    ));
    all.extend(
        InstructionSet::available()
            .into_iter()
            .flat_map(int16_kernels),
    );
    let weights = [Tensor::from_vec(
        widen(&Random(BY_ROW, (70, 80))),
        (70, 80),
        &candle_core::Device::Cpu,
    )
    .unwrap()];
    for kernels in all {
        assert!(kernels.is_right(&mut pool).unwrap(), "{}", kernels.name());
        let matrix = kernels
            .pack(&weights, IN_ORDER, &mut arena, &mut pool)
            .unwrap();
        // SAFETY: these kernels packed the matrix, and the output is the trial's own.
        assert_invariant(80, kernels.name(), |input, room, output| unsafe {
            kernels.multiply(&mut pool, input, room, &matrix, output)
        });
    }
}

/// Misreads one input.
struct Wrong(Box<dyn PairKernels>);

impl PairKernels for Wrong {
    fn name(&self) -> &'static str {
        "wrong"
    }

    fn pack(
        &self,
        parts: &[Tensor],
        order: Order,
        arena: &mut Arena,
        pool: &mut Pool,
    ) -> Result<PairPanels> {
        self.0.pack(parts, order, arena, pool)
    }

    unsafe fn multiply(
        &self,
        pool: &mut Pool,
        input: &Operand,
        room: &mut Buffer<u32>,
        matrix: &PairPanels,
        output: Output,
    ) {
        // SAFETY: passed on to the caller. The input is the trial's own.
        unsafe {
            *input.row(input.rows - 1).at(input.width - 1) += 1.0;
            self.0.multiply(pool, input, room, matrix, output)
        }
    }

    fn spin(&self) -> usize {
        self.0.spin()
    }
}

#[test]
fn a_wrong_kernel_gives_way_to_the_next() {
    let mut pool = Pool::new(1).unwrap();
    let right = || bf16_kernels(Portable, InstructionSet::Portable).remove(0);
    let wrong = || Box::new(Wrong(right())) as Box<dyn PairKernels>;
    let chosen = first_right(vec![wrong(), right()], &mut pool).unwrap();
    assert_eq!(chosen.name(), right().name());
    let error = first_right(vec![wrong()], &mut pool).err().unwrap();
    assert!(error.is::<crate::device::Unusable>());
}

#[test]
fn a_matrixs_parts_may_be_stored_differently() {
    let (mut pool, mut trial) = (Pool::new(2).unwrap(), Trial::new(5, 256).unwrap());
    let mut arena = Arena::default();
    let mut products = Products::new(Portable, InstructionSet::widest());
    let mut room = super::Room::new(5, 256, &mut arena).unwrap();
    let blocks = |scheme, outputs| Weights::Blocks(Arc::new(Random(scheme, (outputs, 256))));
    let dense = Weights::Dense(blocks(Q4_0, 13).widen().unwrap());
    let parts = [blocks(Q4_K, 48), blocks(Q4_K, 5), dense, blocks(Q6_K, 48)];
    let wide = |part: &Weights| part.widen().unwrap().to_vec2::<f32>().unwrap().concat();
    let mut pack = |parts: &[Weights], order| {
        (products.pack(parts, order, Precision::Exact, &mut arena, &mut pool)).unwrap()
    };
    let pair = [parts[0].clone(), parts[3].clone()];
    let (matrix, apart, gate_up) = (
        pack(&parts, IN_ORDER),
        pack(&pair, IN_ORDER),
        pack(&pair, Order::SideBySide),
    );
    // SAFETY: `products` packed the matrices, and the outputs are this test's own.
    let mut multiply = |matrix, input: &Operand, output: Output<'_>| unsafe {
        products.multiply(&mut pool, &mut room, input, matrix, output)
    };
    let all = parts.each_ref().map(wide).concat();
    assert!(
        trial
            .passes(&all, |input, _, output| multiply(&matrix, input, output))
            .unwrap()
    );

    let ungated = trial.multiply(0, 96, |input, _, output| multiply(&apart, input, output));
    let output = Trial::new(5, 48).unwrap().operand(0).unwrap();
    let gating = crate::cpu::activation::Gating {
        activation: crate::model::Activation::SILU,
        biases: None,
    };
    multiply(
        &gate_up,
        &trial.operand(0).unwrap(),
        Output::Gated(&output, &gating),
    );
    for (found, ungated) in output
        .values
        .part(0, 5 * 48)
        .chunks(48)
        .zip(ungated.unwrap())
    {
        for ((found, gate), up) in found.iter().zip(&ungated).zip(&ungated[48..]) {
            let expected = gate * up / (1.0 + (-gate).exp());
            assert!((found - expected).abs() <= 1e-4 * expected.abs().max(1.0));
        }
    }
}
