//! Unpacks the types whose codes are plain fields of bits.
//!
//! Every length is a constant, so that the loops are unrolled and vectorised.

use half::f16;

use crate::weights::Row;

/// Each block with its index, and the room for its codes.
#[inline(always)]
pub fn blocks<'a, const BYTES: usize, const WEIGHTS: usize>(
    bytes: &'a [u8],
    codes: &'a mut [u8],
) -> impl Iterator<Item = (usize, (&'a [u8; BYTES], &'a mut [u8; WEIGHTS]))> {
    (bytes.as_chunks().0.iter().zip(codes.as_chunks_mut().0)).enumerate()
}

#[inline(always)]
pub fn u16_at(bytes: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([bytes[at], bytes[at + 1]])
}

#[inline(always)]
pub fn f16_at(bytes: &[u8], at: usize) -> f32 {
    f16::from_bits(u16_at(bytes, at)).to_f32()
}

/// Each bit as a byte of 0 or 1, lowest first.
#[inline(always)]
pub fn bits_as_bytes(bits: u8) -> u64 {
    const ONES: u64 = 0x0101_0101_0101_0101;
    let apart = (u64::from(bits) * ONES) & 0x8040_2010_0804_0201;
    ((apart + 0x7f * ONES) >> 7) & ONES
}

/// Each run of `RUN` bytes holds `8 / BITS` runs of codes, the first in the lowest bits. These become
/// the codes' bits from `SHIFT` up.
#[inline(always)]
fn spread<const BITS: usize, const RUN: usize, const SHIFT: usize>(bytes: &[u8], codes: &mut [u8]) {
    let codes = codes.as_chunks_mut::<RUN>().0;
    for (run, bytes) in bytes.as_chunks::<RUN>().0.iter().enumerate() {
        for field in 0..8 / BITS {
            for (code, byte) in codes[run * (8 / BITS) + field].iter_mut().zip(bytes) {
                let bits = (byte >> (field * BITS)) & ((1 << BITS) - 1);
                *code = if SHIFT == 0 {
                    bits
                } else {
                    *code | (bits << SHIFT)
                };
            }
        }
    }
}

#[inline(always)]
fn add_fifth_bits(bits: &[u8], codes: &mut [u8; 32]) {
    for (&bits, codes) in bits.iter().zip(codes.as_chunks_mut::<8>().0) {
        *codes = (u64::from_le_bytes(*codes) | (bits_as_bytes(bits) << 4)).to_le_bytes();
    }
}

/// Q4_0 and IQ4_NL, which differ only in what a code stands for.
pub fn nibbles(bytes: &[u8], row: &mut Row) {
    for (index, (block, codes)) in blocks::<18, 32>(bytes, &mut row.codes) {
        row.scales[index] = f16_at(block, 0);
        spread::<4, 16, 0>(&block[2..], codes);
    }
}

pub fn q4_1(bytes: &[u8], row: &mut Row) {
    for (index, (block, codes)) in blocks::<20, 32>(bytes, &mut row.codes) {
        (row.scales[index], row.mins[index]) = (f16_at(block, 0), -f16_at(block, 2));
        spread::<4, 16, 0>(&block[4..], codes);
    }
}

pub fn q5_0(bytes: &[u8], row: &mut Row) {
    for (index, (block, codes)) in blocks::<22, 32>(bytes, &mut row.codes) {
        row.scales[index] = f16_at(block, 0);
        spread::<4, 16, 0>(&block[6..], codes);
        add_fifth_bits(&block[2..6], codes);
    }
}

pub fn q5_1(bytes: &[u8], row: &mut Row) {
    for (index, (block, codes)) in blocks::<24, 32>(bytes, &mut row.codes) {
        (row.scales[index], row.mins[index]) = (f16_at(block, 0), -f16_at(block, 2));
        spread::<4, 16, 0>(&block[8..], codes);
        add_fifth_bits(&block[4..8], codes);
    }
}

pub fn q8_0(bytes: &[u8], row: &mut Row) {
    for (index, (block, codes)) in blocks::<34, 32>(bytes, &mut row.codes) {
        row.scales[index] = f16_at(block, 0);
        for (code, signed) in codes.iter_mut().zip(&block[2..]) {
            *code = signed ^ 0x80;
        }
    }
}

pub fn q2_k(bytes: &[u8], row: &mut Row) {
    for (index, (block, codes)) in blocks::<84, 256>(bytes, &mut row.codes) {
        (row.scales[index], row.mins[index]) = (f16_at(block, 80), f16_at(block, 82));
        row.group_scales.as_chunks_mut::<16>().0[index] =
            std::array::from_fn(|group| (block[group] & 15) as i8);
        row.group_mins.as_chunks_mut::<16>().0[index] =
            std::array::from_fn(|group| block[group] >> 4);
        spread::<2, 32, 0>(&block[16..80], codes);
    }
}

pub fn q3_k(bytes: &[u8], row: &mut Row) {
    for (index, (block, codes)) in blocks::<110, 256>(bytes, &mut row.codes) {
        row.scales[index] = f16_at(block, 108);
        let mut scales = [0; 16];
        spread::<4, 8, 0>(&block[96..104], &mut scales);
        spread::<2, 4, 4>(&block[104..108], &mut scales);
        row.group_scales.as_chunks_mut().0[index] = scales.map(|scale| scale as i8 - 32);
        spread::<2, 32, 0>(&block[32..96], codes);
        spread::<1, 32, 2>(&block[..32], codes);
    }
}

/// Q4_K's and Q5_K's eight scales and eight minimums, of 6 bits each. The last four of each have their
/// low bits in the last four bytes, and their top bits above the first four's.
#[inline(always)]
fn scales_and_mins(bytes: &[u8]) -> ([i8; 8], [u8; 8]) {
    let words = bytes.as_chunks::<4>().0;
    let word = |index: usize| u32::from_le_bytes(words[index]);
    let join = |first: u32, low: u32| {
        let last = (low & 0x0f0f_0f0f) | ((first >> 2) & 0x3030_3030);
        (u64::from(first & 0x3f3f_3f3f) | (u64::from(last) << 32)).to_le_bytes()
    };
    (
        bytemuck::cast(join(word(0), word(2))),
        join(word(1), word(2) >> 4),
    )
}

pub fn q4_k(bytes: &[u8], row: &mut Row) {
    for (index, (block, codes)) in blocks::<144, 256>(bytes, &mut row.codes) {
        (row.scales[index], row.mins[index]) = (f16_at(block, 0), f16_at(block, 2));
        let (scales, mins) = scales_and_mins(&block[4..16]);
        row.group_scales.as_chunks_mut().0[index] = scales;
        row.group_mins.as_chunks_mut().0[index] = mins;
        spread::<4, 32, 0>(&block[16..], codes);
    }
}

pub fn q5_k(bytes: &[u8], row: &mut Row) {
    for (index, (block, codes)) in blocks::<176, 256>(bytes, &mut row.codes) {
        (row.scales[index], row.mins[index]) = (f16_at(block, 0), f16_at(block, 2));
        let (scales, mins) = scales_and_mins(&block[4..16]);
        row.group_scales.as_chunks_mut().0[index] = scales;
        row.group_mins.as_chunks_mut().0[index] = mins;
        spread::<4, 32, 0>(&block[48..], codes);
        spread::<1, 32, 4>(&block[16..48], codes);
    }
}

pub fn q6_k(bytes: &[u8], row: &mut Row) {
    for (index, (block, codes)) in blocks::<210, 256>(bytes, &mut row.codes) {
        row.scales[index] = f16_at(block, 208);
        row.group_scales[16 * index..][..16]
            .copy_from_slice(bytemuck::cast_slice(&block[192..208]));
        spread::<4, 64, 0>(&block[..128], codes);
        spread::<2, 32, 4>(&block[128..192], codes);
    }
}

pub fn iq4_xs(bytes: &[u8], row: &mut Row) {
    for (index, (block, codes)) in blocks::<136, 256>(bytes, &mut row.codes) {
        row.scales[index] = f16_at(block, 0);
        let mut scales = [0; 8];
        spread::<4, 1, 0>(&block[4..8], &mut scales);
        spread::<2, 1, 4>(&block[2..4], &mut scales);
        row.group_scales.as_chunks_mut().0[index] = scales.map(|scale| scale as i8 - 32);
        spread::<4, 16, 0>(&block[8..], codes);
    }
}

/// A byte is a fraction of 256, whose digits in base 3 are the codes.
pub fn tq1_0(bytes: &[u8], row: &mut Row) {
    for (index, (block, codes)) in blocks::<54, 256>(bytes, &mut row.codes) {
        row.scales[index] = f16_at(block, 52);
        for (start, run, digits) in [(0, 32, 5), (32, 16, 5), (48, 4, 4)] {
            for (digit, power) in [1, 3, 9, 27, 81].into_iter().enumerate().take(digits) {
                let codes = &mut codes[5 * start + digit * run..][..run];
                for (code, byte) in codes.iter_mut().zip(&block[start..]) {
                    *code = ((u16::from(byte.wrapping_mul(power)) * 3) >> 8) as u8;
                }
            }
        }
    }
}

pub fn tq2_0(bytes: &[u8], row: &mut Row) {
    for (index, (block, codes)) in blocks::<66, 256>(bytes, &mut row.codes) {
        row.scales[index] = f16_at(block, 64);
        spread::<2, 32, 0>(&block[..64], codes);
    }
}

/// 2 to the power of `exponent - 128`.
fn mxfp4_scale(exponent: u8) -> f32 {
    f32::from_bits(match u32::from(exponent) {
        subnormal @ (0 | 1) => 1 << (21 + subnormal),
        exponent => (exponent - 1) << 23,
    })
}

pub fn mxfp4_is_finite(block: &[u8]) -> bool {
    (12.0 * mxfp4_scale(block[0])).is_finite()
}

pub fn mxfp4(bytes: &[u8], row: &mut Row) {
    for (index, (block, codes)) in blocks::<17, 32>(bytes, &mut row.codes) {
        row.scales[index] = mxfp4_scale(block[0]);
        spread::<4, 16, 0>(&block[1..], codes);
    }
}

/// Half of an E4M3 number with no sign. The format reads its NaN as 0.
fn nvfp4_scale(byte: u8) -> f32 {
    let (exponent, fraction) = ((byte >> 3) & 15, u32::from(byte & 7));
    let units = match exponent {
        _ if byte == 0x7f => 0,
        0 => fraction,
        _ => (8 + fraction) << (exponent - 1),
    };
    units as f32 / 1024.0
}

pub fn nvfp4(bytes: &[u8], row: &mut Row) {
    for (index, (block, codes)) in blocks::<36, 64>(bytes, &mut row.codes) {
        row.scales.as_chunks_mut::<4>().0[index] =
            std::array::from_fn(|group| nvfp4_scale(block[group]));
        spread::<4, 8, 0>(&block[4..], codes);
    }
}
