//! Rounds a row of inputs or of weights to 16 bits.

use crate::cpu::rows::STRIP;
use crate::cpu::simd::Simd;
use crate::precision::ROUNDER;

/// A row of whole numbers is scaled to this Euclidean length. So each fits 16 bits, and by the
/// Cauchy-Schwarz inequality the product of two rows fits 32, however long they are.
const LENGTH: f32 = 32_700.0;

type Strip = [f32; STRIP];

/// To the nearest, with ties to even. Unlike `half`'s, it has no branch, and so becomes vector code.
#[inline(always)]
fn bf16_bits(value: f32) -> u16 {
    let bits = value.to_bits();
    let nearest = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    (if value.is_nan() { u32::MAX } else { nearest } >> 16) as u16
}

#[inline(always)]
pub fn to_bf16(strip: impl Fn(usize) -> Strip, to: &mut [u16]) {
    map(strip, to, bf16_bits);
}

/// Gives the scale, which is not finite if some value isn't.
#[inline(always)]
pub fn to_int16<S: Simd>(s: S, strip: impl Fn(usize) -> Strip, to: &mut [u16]) -> f32 {
    let mut squares = [s.splat(0.0); 2];
    for index in 0..to.len() / STRIP {
        for (at, values) in strip(index).chunks_exact(S::LANES).enumerate() {
            squares[at % 2] = s.mul_add(s.read(values), s.read(values), squares[at % 2]);
        }
    }
    // A row whose squares underflow must not be scaled past that length.
    let scale = (s.sum_lanes(s.add(squares[0], squares[1])) + 1e-30).sqrt() / LENGTH;
    let inverse = scale.recip();
    map(
        strip,
        to,
        #[inline(always)]
        |value| (value * inverse + ROUNDER).to_bits() as u16,
    );
    scale
}

#[inline(always)]
fn map(strip: impl Fn(usize) -> Strip, to: &mut [u16], round: impl Fn(f32) -> u16) {
    for (index, to) in to.as_chunks_mut::<STRIP>().0.iter_mut().enumerate() {
        for (to, value) in to.iter_mut().zip(strip(index)) {
            *to = round(value);
        }
    }
}

#[cfg(test)]
mod tests {
    use half::bf16;

    use super::*;
    use crate::cpu::simd::portable::Portable;

    #[test]
    fn bf16_is_rounded_as_half_rounds_it() {
        let mut random = fastrand::Rng::with_seed(16);
        for bits in (0..5000).map(|_| random.u32(..)) {
            for value in [bits, bits & !0x7fff].map(f32::from_bits) {
                let (found, expected) = (bf16::from_bits(bf16_bits(value)), bf16::from_f32(value));
                assert!(
                    found == expected || (found.is_nan() && value.is_nan()),
                    "{value}"
                );
            }
        }
    }

    #[test]
    fn no_row_of_whole_numbers_can_overflow_a_sum() {
        let rows: [fn(usize) -> f32; 6] = [
            |_| 1.0,
            |at| if at == 7 { -3e9 } else { 0.0 },
            |at| (at as f32).sin() * 1e-3,
            |_| 1e-25,
            |at| if at == 0 { 1e-19 } else { 0.0 },
            |_| 0.0,
        ];
        for (row, width) in rows
            .into_iter()
            .flat_map(|row| [16, 384, 1 << 16].map(|width| (row, width)))
        {
            let mut to = vec![0; width];
            let strip = |index: usize| std::array::from_fn(|at| row(index * STRIP + at));
            let scale = to_int16(Portable, strip, &mut to);
            let whole = to.iter().map(|&bits| i64::from(bits as i16));
            assert!(whole.clone().map(|each| each * each).sum::<i64>() < 1 << 31);
            assert!(
                whole
                    .enumerate()
                    .all(|(at, each)| (each as f32 * scale - row(at)).abs() <= 0.51 * scale)
            );
        }
        assert!(to_int16(Portable, |_| [f32::NAN; STRIP], &mut [0; STRIP]).is_nan());
    }
}
