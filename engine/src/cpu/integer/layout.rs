//! Weights of any [`Scheme`], packed into panels of two vectors of output columns.
//!
//! A panel is one stream of blocks of 32 inputs. A block starts with each of its groups' scales: the
//! span's floats if a span starts there, and then the group's bytes. Its codes follow, as
//! `[plane][column]` words of four bytes. A column's 32 codes are eight such words, and codes of `n`
//! bits fold them into `n` planes, so that shifts and masks of whole vectors undo it.

use anyhow::Result;
use half::f16;

use crate::cpu::matrix::Order;
use crate::cpu::memory::{Arena, Buffer, CACHE_LINE};
use crate::cpu::pool::Pool;
use crate::weights::{Blocks, Row, Scheme, Values};

/// Inputs in a block.
pub const BLOCK: usize = 32;
/// Of four inputs each.
pub const WORDS: usize = 8;
/// Taken off a group's minimum, so that it is signed like its scale.
pub const MIN_BIAS: f32 = 128.0;

/// How a code's bits are split in two, so that each part fills bytes.
pub const fn low_and_high_bits(bits: usize) -> (usize, usize) {
    match bits {
        ..4 => (2, bits - 2),
        4..7 => (4, bits - 4),
        _ => (8, 0),
    }
}

fn stored_bits(scheme: &Scheme) -> usize {
    match (scheme.values, low_and_high_bits(scheme.bits.into())) {
        (Values::Table(_), _) => 4,
        (Values::Offset(_), (low, high)) => low + high,
    }
}

/// With its share of the scales.
pub fn bits_per_weight(scheme: &Scheme) -> f64 {
    scheme.bits_per_weight() - f64::from(scheme.bits) + stored_bits(scheme) as f64
}

/// What a kernel's bytes stand for.
#[derive(Clone, Copy)]
pub struct Codes {
    /// As stored.
    pub bits: usize,
    pub table: Option<[u8; 16]>,
    /// A weight's value is its byte less this.
    pub bias: i32,
    /// The largest byte, before any flip.
    pub largest: u8,
    /// The top bit, where it is flipped for an instruction that reads bytes as signed.
    flip: u8,
}

impl Codes {
    fn new(scheme: &Scheme, is_signed: bool) -> Self {
        let (bias, largest) = match scheme.values {
            Values::Offset(offset) => (i32::from(offset), u8::MAX >> (8 - scheme.bits)),
            Values::Table(table) => {
                let least = table.into_iter().fold(i8::MAX, i8::min);
                let most = table.into_iter().fold(i8::MIN, i8::max);
                (-i32::from(least), most.abs_diff(least))
            }
        };
        let flip = if is_signed { largest & 0x80 } else { 0 };
        let table = match scheme.values {
            Values::Offset(_) => None,
            Values::Table(table) => Some(table.map(|value| (i32::from(value) + bias) as u8 ^ flip)),
        };
        Self {
            bits: stored_bits(scheme),
            table,
            bias: bias - i32::from(flip),
            largest,
            flip,
        }
    }

    fn value(&self, stored: u8) -> i32 {
        let byte = (self.table.as_ref()).map_or(stored, |table| table[usize::from(stored)]);
        i32::from(byte ^ self.flip) - i32::from(self.flip) - self.bias
    }
}

pub struct Layout {
    pub scheme: Scheme,
    pub codes: Codes,
    pub has_group_mins: bool,
    pub panel_bytes: usize,
    columns: usize,
    /// Where in a panel each span's floats, each group's bytes and each block's codes lie.
    spans: Vec<usize>,
    groups: Vec<usize>,
    blocks: Vec<usize>,
}

impl Layout {
    fn new(source: &dyn Blocks, lanes: usize, is_signed: bool) -> Self {
        let (scheme, mut row) = (source.scheme(), Row::default());
        source.unpack(0, &mut row);
        let mut layout = Self {
            scheme,
            codes: Codes::new(&scheme, is_signed),
            has_group_mins: scheme.has_mins && !row.group_mins.is_empty(),
            panel_bytes: 0,
            columns: 2 * lanes,
            spans: Vec::new(),
            groups: Vec::new(),
            blocks: Vec::new(),
        };
        let span_bytes = layout.float_bytes() * (1 + usize::from(scheme.has_mins));
        let group_bytes = usize::from(scheme.has_group_scales) + usize::from(layout.has_group_mins);
        let mut bytes = 0;
        for first in (0..source.dims().1).step_by(BLOCK) {
            for input in (first..first + BLOCK).step_by(scheme.group) {
                if input.is_multiple_of(scheme.span) {
                    layout.spans.push(bytes);
                    bytes += span_bytes * layout.columns;
                }
                layout.groups.push(bytes);
                bytes += group_bytes * layout.columns;
            }
            layout.blocks.push(bytes);
            bytes += 4 * layout.codes.bits * layout.columns;
        }
        layout.panel_bytes = bytes.next_multiple_of(CACHE_LINE);
        layout
    }

    pub fn float_bytes(&self) -> usize {
        if self.scheme.scales_are_f16 { 2 } else { 4 }
    }

    /// From a group's scales to its minimums.
    fn group_mins_offset(&self) -> usize {
        usize::from(self.scheme.has_group_scales) * self.columns
    }

    fn write(&self, row: &Row, column: usize, panel: &mut [u8]) {
        for (floats, first) in [(&row.scales, 0), (&row.mins, self.columns)] {
            for (&float, span) in floats.iter().zip(&self.spans) {
                let to = &mut panel[span + (first + column) * self.float_bytes()..];
                match self.scheme.scales_are_f16 {
                    true => to[..2].copy_from_slice(&f16::from_f32(float).to_ne_bytes()),
                    false => to[..4].copy_from_slice(&float.to_ne_bytes()),
                }
            }
        }
        if self.scheme.has_group_scales {
            for (&scale, group) in row.group_scales.iter().zip(&self.groups) {
                panel[group + column] = scale as u8;
            }
        }
        if self.has_group_mins {
            for (&min, group) in row.group_mins.iter().zip(&self.groups) {
                panel[group + self.group_mins_offset() + column] = min.wrapping_sub(MIN_BIAS as u8);
            }
        }
        let write_codes = match self.codes.bits {
            2 => Self::write_codes::<2>,
            3 => Self::write_codes::<3>,
            4 => Self::write_codes::<4>,
            5 => Self::write_codes::<5>,
            6 => Self::write_codes::<6>,
            _ => Self::write_codes::<8>,
        };
        write_codes(self, &row.codes, &mut panel[4 * column..]);
    }

    fn write_codes<const BITS: usize>(&self, codes: &[u8], panel: &mut [u8]) {
        let (low, high) = const { low_and_high_bits(BITS) };
        let flip = u32::from_ne_bytes([if BITS == 8 { self.codes.flip } else { 0 }; 4]);
        let (whole, rest) = codes.as_chunks::<BLOCK>();
        let mut last = [0; BLOCK];
        last[..rest.len()].copy_from_slice(rest);
        for (index, block) in self.blocks.iter().enumerate() {
            let words: [u32; WORDS] = bytemuck::cast(*whole.get(index).unwrap_or(&last));
            let mut planes = [0; BITS];
            for (index, word) in words.into_iter().enumerate() {
                planes[index % low] |= (word & byte_mask(low)) << (index / low * low);
                if high > 0 {
                    let bits = word >> low & byte_mask(high);
                    planes[low + index % high] |= bits << (index / high * high);
                }
            }
            for (index, plane) in planes.into_iter().enumerate() {
                let at = block + 4 * index * self.columns;
                panel[at..at + 4].copy_from_slice(&(plane ^ flip).to_ne_bytes());
            }
        }
    }

    fn read(&self, panel: &[u8], column: usize, to: &mut [f32]) {
        let (scheme, (low, high)) = (&self.scheme, low_and_high_bits(self.codes.bits));
        for (group, to) in to.chunks_exact_mut(scheme.group).enumerate() {
            let first = group * scheme.group;
            let float = |index: usize| {
                let from = &panel[self.spans[first / scheme.span] + index * self.float_bytes()..];
                match scheme.scales_are_f16 {
                    true => f16::from_ne_bytes([from[0], from[1]]).to_f32(),
                    false => f32::from_ne_bytes([from[0], from[1], from[2], from[3]]),
                }
            };
            let byte = |offset: usize| f32::from(panel[self.groups[group] + offset + column] as i8);
            let (mut scale, mut min) = (float(column), 0.0);
            if scheme.has_group_scales {
                scale *= byte(0);
            }
            if scheme.has_mins {
                min = float(self.columns + column);
            }
            if self.has_group_mins {
                min *= byte(self.group_mins_offset()) + MIN_BIAS;
            }
            let codes = &panel[self.blocks[first / BLOCK] + 4 * column..];
            for (word, to) in (first % BLOCK / 4..).zip(to.chunks_exact_mut(4)) {
                let part = |first_plane: usize, bits: usize| {
                    let at = 4 * (first_plane + word % bits) * self.columns;
                    let plane: u32 = bytemuck::pod_read_unaligned(&codes[at..at + 4]);
                    plane >> (word / bits * bits) & byte_mask(bits)
                };
                let stored = part(0, low) | if high > 0 { part(low, high) << low } else { 0 };
                for (to, stored) in to.iter_mut().zip(stored.to_ne_bytes()) {
                    *to = scale * self.codes.value(stored) as f32 - min;
                }
            }
        }
    }
}

/// The low `bits` of each byte of a word.
pub const fn byte_mask(bits: usize) -> u32 {
    ((1 << bits) - 1) * 0x0101_0101
}

pub struct BlockPanels {
    pub bytes: Buffer<u8>,
    pub layout: Layout,
    pub inputs: usize,
    pub outputs: usize,
    pub count: usize,
    /// Whether inputs may be rounded a little more coarsely, where that makes a narrow kernel faster.
    pub favours_speed: bool,
}

impl BlockPanels {
    /// The parts must share a scheme.
    pub fn pack(
        parts: &[&dyn Blocks],
        order: Order,
        (lanes, is_signed): (usize, bool),
        arena: &mut Arena,
        pool: &mut Pool,
    ) -> Result<Self> {
        let layout = Layout::new(parts[0], lanes, is_signed);
        let sources: Vec<_> = (parts.iter())
            .flat_map(|&part| (0..part.dims().0).map(move |output| (part, output)))
            .collect();
        let count = sources.len().div_ceil(layout.columns);
        let bytes = arena.zeroed::<u8>(count * layout.panel_bytes)?;
        pool.for_each(count, 2, |_, panels| {
            let mut row = Row::default();
            for panel in panels {
                // SAFETY: the pool gives each panel to one thread.
                let packed =
                    unsafe { bytes.part_mut(panel * layout.panel_bytes, layout.panel_bytes) };
                for column in 0..layout.columns {
                    let source = order.source(lanes, panel, column, sources.len());
                    if let Some(&(part, output)) = sources.get(source) {
                        part.unpack(output, &mut row);
                        layout.write(&row, column, packed);
                    }
                }
            }
        });
        Ok(Self {
            // A table's own error is so much larger that the inputs' is lost in it.
            favours_speed: layout.codes.table.is_some(),
            bytes,
            layout,
            inputs: parts[0].dims().1,
            outputs: sources.len(),
            count,
        })
    }

    /// Widens one output's weights: a token's embedding. A tied head needs no second copy.
    pub fn read_output(&self, output: usize, to: &mut [f32]) {
        let (columns, len) = (self.layout.columns, self.layout.panel_bytes);
        let panel = self.bytes.part(output / columns * len, len);
        (self.layout).read(panel, output % columns, &mut to[..self.inputs]);
    }
}
