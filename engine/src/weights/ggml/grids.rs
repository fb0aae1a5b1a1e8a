//! Unpacks IQ1, IQ2 and IQ3, which choose each 4 or 8 weights from a grid of points.
//!
//! A point's coordinates take at most 8 levels, so a level and a sign make a code of 4 bits. Each
//! scale is a whole number times a power of two, and that power moves into the float scale exactly.
//!
//! The grids are those of ggml (MIT licence, copyright the ggml authors). `scripts/make_gguf_fixtures.py`
//! writes them to `grids.bin`, as one little-endian u16 for each point, with its first level lowest.

use half::f16;

use super::unpack::{bits_as_bytes, blocks, f16_at, u16_at};
use crate::weights::{Row, Values};

static POINTS: &[u8; 2 * 4608] = include_bytes!("grids.bin");
// Where each grid starts among the points.
const IQ2_XXS_GRID: usize = 0;
const IQ2_XS_GRID: usize = 256;
const IQ2_S_GRID: usize = 768;
const IQ3_XXS_GRID: usize = 1792;
const IQ3_S_GRID: usize = 2048;
const IQ1_GRID: usize = 2560;

/// In eighths. Here the top bit moves -1, 0 and 1 down by an eighth in place of up.
pub const IQ1: Values = Values::Table([-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0]);
pub const IQ2: Values = with_signs([8, 25, 43, 0, 0, 0, 0, 0]);
pub const IQ3_XXS: Values = with_signs([4, 12, 20, 28, 36, 44, 52, 62]);
pub const IQ3_S: Values = with_signs([1, 3, 5, 7, 9, 11, 13, 15]);

const fn with_signs([a, b, c, d, e, f, g, h]: [i8; 8]) -> Values {
    Values::Table([a, b, c, d, e, f, g, h, -a, -b, -c, -d, -e, -f, -g, -h])
}

/// Eight codes, from their levels of `bits` bits and a sign bit for each.
#[inline(always)]
fn signed(levels: u32, bits: usize, signs: u8) -> [u8; 8] {
    let levels = std::array::from_fn(|index| (levels >> (index * bits)) as u8 & ((1 << bits) - 1));
    (u64::from_le_bytes(levels) | (bits_as_bytes(signs) << 3)).to_le_bytes()
}

#[inline(always)]
fn one_point(grid: usize, point: usize, signs: u8) -> [u8; 8] {
    signed(u16_at(POINTS, 2 * (grid + point)).into(), 2, signs)
}

#[inline(always)]
fn two_points(grid: usize, points: [usize; 2], signs: u8) -> [u8; 8] {
    let [first, second] = points.map(|point| u32::from(u16_at(POINTS, 2 * (grid + point))));
    signed(first | (second << 16), 4, signs)
}

/// Seven signs are stored, and the eighth makes the count of negative ones even.
fn with_parity(signs: u32) -> u8 {
    let signs = signs & 0x7f;
    (signs | ((signs.count_ones() & 1) << 7)) as u8
}

/// The field of `bits` bits at `index`, where each byte is full and its lowest field comes first.
#[inline(always)]
fn field(bytes: &[u8], bits: usize, index: usize) -> usize {
    usize::from(bytes[index * bits / 8] >> (index * bits % 8)) & ((1 << bits) - 1)
}

fn u32_at(bytes: &[u8], at: usize) -> u32 {
    u32::from(u16_at(bytes, at)) | (u32::from(u16_at(bytes, at + 2)) << 16)
}

/// Unpacks blocks of 256 weights. Their group scales are odd, and a block stores half of each.
#[inline(always)]
fn unpack<const BYTES: usize, const GROUPS: usize>(
    bytes: &[u8],
    row: &mut Row,
    scale: impl Fn(&[u8]) -> f32,
    half_group_scale: impl Fn(&[u8], usize) -> usize,
    eight_codes: impl Fn(&[u8], usize) -> [u8; 8],
) {
    for (index, (block, codes)) in blocks::<BYTES, 256>(bytes, &mut row.codes) {
        row.scales[index] = scale(block);
        row.group_scales.as_chunks_mut::<GROUPS>().0[index] =
            std::array::from_fn(|group| 2 * half_group_scale(block, group) as i8 + 1);
        for (eight, codes) in codes.as_chunks_mut().0.iter_mut().enumerate() {
            *codes = eight_codes(block, eight);
        }
    }
}

pub fn iq2_xxs(bytes: &[u8], row: &mut Row) {
    unpack::<66, 8>(
        bytes,
        row,
        |block| f16_at(block, 0) / 8.0,
        |block, group| usize::from(block[9 + 8 * group] >> 4),
        |block, eight| {
            let (group, place) = (&block[2 + 8 * (eight / 4)..], eight % 4);
            let signs = with_parity(u32_at(group, 4) >> (7 * place));
            one_point(IQ2_XXS_GRID, group[place].into(), signs)
        },
    );
}

pub fn iq2_xs(bytes: &[u8], row: &mut Row) {
    unpack::<74, 16>(
        bytes,
        row,
        |block| f16_at(block, 0) / 8.0,
        |block, group| field(&block[66..], 4, group),
        |block, eight| {
            let both = u16_at(block, 2 + 2 * eight);
            let signs = with_parity((both >> 9).into());
            one_point(IQ2_XS_GRID, (both & 511).into(), signs)
        },
    );
}

pub fn iq2_s(bytes: &[u8], row: &mut Row) {
    unpack::<82, 16>(
        bytes,
        row,
        |block| f16_at(block, 0) / 8.0,
        |block, group| field(&block[74..], 4, group),
        |block, eight| {
            let point = usize::from(block[2 + eight]) | (field(&block[66..], 2, eight) << 8);
            one_point(IQ2_S_GRID, point, block[34 + eight])
        },
    );
}

pub fn iq3_xxs(bytes: &[u8], row: &mut Row) {
    unpack::<98, 8>(
        bytes,
        row,
        |block| f16_at(block, 0) / 4.0,
        |block, group| usize::from(block[69 + 4 * group] >> 4),
        |block, eight| {
            let signs = with_parity(u32_at(block, 66 + 4 * (eight / 4)) >> (7 * (eight % 4)));
            let points = [2 * eight, 2 * eight + 1].map(|four| block[2 + four].into());
            two_points(IQ3_XXS_GRID, points, signs)
        },
    );
}

pub fn iq3_s(bytes: &[u8], row: &mut Row) {
    unpack::<110, 8>(
        bytes,
        row,
        |block| f16_at(block, 0),
        |block, group| field(&block[106..], 4, group),
        |block, eight| {
            let points = [2 * eight, 2 * eight + 1]
                .map(|four| usize::from(block[2 + four]) | (field(&block[66..], 1, four) << 8));
            two_points(IQ3_S_GRID, points, block[74 + eight])
        },
    );
}

pub fn iq1_s(bytes: &[u8], row: &mut Row) {
    unpack::<50, 8>(
        bytes,
        row,
        |block| f16_at(block, 0) / 8.0,
        |block, group| usize::from(u16_at(block, 34 + 2 * group) >> 12) & 7,
        |block, eight| {
            let shared = usize::from(u16_at(block, 34 + 2 * (eight / 4)));
            let point = usize::from(block[2 + eight]) | (((shared >> (3 * (eight % 4))) & 7) << 8);
            one_point(IQ1_GRID, point, 0xff * (shared >> 15) as u8)
        },
    );
}

/// Its nibbles are at the top of the four words that hold the group scales.
fn iq1_m_scale(block: &[u8]) -> f32 {
    let nibble = |word: usize| (u16_at(block, 48 + 2 * word) >> 12) << (4 * word);
    f16::from_bits((0..4).map(nibble).sum()).to_f32()
}

pub fn iq1_m_is_finite(block: &[u8]) -> bool {
    iq1_m_scale(block).is_finite()
}

pub fn iq1_m(bytes: &[u8], row: &mut Row) {
    unpack::<56, 16>(
        bytes,
        row,
        |block| iq1_m_scale(block) / 8.0,
        |block, group| usize::from(u16_at(block, 48 + 2 * (group / 4)) >> (3 * (group % 4))) & 7,
        |block, eight| {
            let high = field(&block[32..], 4, eight);
            let point = usize::from(block[eight]) | ((high & 7) << 8);
            one_point(IQ1_GRID, point, 0xff * (high >> 3) as u8)
        },
    );
}
