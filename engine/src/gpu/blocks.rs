//! Packs quantised weights of any scheme into the bands that `kernels/blocks.cuh` describes.

use half::bf16;
use rayon::prelude::*;

use super::cuda::Argument;
use crate::weights::{Blocks, Row, Scheme, Values};

/// These three are fixed in the kernels.
pub const BAND_OUTPUTS: usize = 16;
pub const TILE_INPUTS: usize = 64;
const BAND_ALIGNMENT: usize = 128;

/// The numbers are the kernels' flags.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Codes {
    Bytes = 0,
    Nibbles = 1,
    Table = 3,
    Halves = 8,
}

/// Of a matrix with this scheme and so many inputs.
#[derive(Clone, Copy, PartialEq)]
pub struct Layout {
    scheme: Scheme,
    inputs: usize,
}

impl Layout {
    pub fn new(scheme: Scheme, inputs: usize) -> Self {
        // Every scale becomes bf16, so matrices that differ only in this can share a stack.
        let scheme = Scheme {
            scales_are_f16: false,
            ..scheme
        };
        Self { scheme, inputs }
    }

    /// Plain bf16.
    pub fn of_halves(inputs: usize) -> Self {
        Self::new(Scheme::simple(16, Values::Offset(0)), inputs)
    }

    pub fn codes(&self) -> Codes {
        match (self.scheme.values, self.scheme.bits) {
            (_, 16) => Codes::Halves,
            (Values::Table(_), _) => Codes::Table,
            (_, ..=4) => Codes::Nibbles,
            _ => Codes::Bytes,
        }
    }

    /// Inputs that share a scale. A power of two, so that the kernels need not divide.
    fn span(&self) -> usize {
        match self.scheme.has_group_scales {
            true => self.scheme.group,
            false => 1 << self.scheme.span.trailing_zeros(),
        }
    }

    /// The code that is stored as zero. Beside a minimum it is the middle one, or a weight would be
    /// the small difference of two rounded numbers.
    fn zero(&self) -> u8 {
        match self.scheme.values {
            Values::Offset(_) if self.scheme.has_mins => 1 << (self.scheme.bits - 1),
            Values::Offset(offset) => offset,
            Values::Table(_) => 0,
        }
    }

    /// The kernels' `form`, which is never zero.
    pub fn form(&self) -> Argument {
        let flags = self.codes() as i32 + 4 * i32::from(self.scheme.has_mins);
        Argument::Int(flags + ((self.span().ilog2() as i32) << 8))
    }

    /// The bytes of one output's codes, scales and shifts.
    fn row_bytes(&self) -> [usize; 3] {
        let codes = self.inputs.next_multiple_of(TILE_INPUTS);
        let codes = match self.codes() {
            Codes::Halves => return [2 * codes, 0, 0],
            Codes::Bytes => codes,
            Codes::Nibbles | Codes::Table => codes / 2,
        };
        let scales = self.inputs.div_ceil(self.span()) * size_of::<bf16>();
        [codes, scales, scales * usize::from(self.scheme.has_mins)]
    }

    /// Of the bands that hold so many outputs.
    pub fn bytes(&self, outputs: usize) -> usize {
        // The table takes as much as one more byte for each output.
        let band = BAND_OUTPUTS * (self.row_bytes().iter().sum::<usize>() + 1);
        outputs.div_ceil(BAND_OUTPUTS) * band.next_multiple_of(BAND_ALIGNMENT)
    }

    /// Outputs after the last are zeros, up to a whole band.
    pub fn pack(&self, blocks: &dyn Blocks) -> Vec<u8> {
        let outputs = blocks.dims().0;
        let mut bytes = vec![0; self.bytes(outputs)];
        let bands = bytes.par_chunks_mut(self.bytes(BAND_OUTPUTS)).enumerate();
        bands.for_each_init(Row::default, |row, (index, band)| {
            let first = index * BAND_OUTPUTS;
            for output in first..outputs.min(first + BAND_OUTPUTS) {
                blocks.unpack(output, row);
                self.pack_row(row, output - first, band);
            }
        });
        bytes
    }

    /// For a layout of halves, and whole bands.
    pub fn pack_halves(&self, weights: &[bf16]) -> Vec<u8> {
        let mut bytes = vec![0; self.bytes(weights.len() / self.inputs)];
        let bands = bytes.par_chunks_mut(self.bytes(BAND_OUTPUTS));
        bands
            .zip(weights.par_chunks(BAND_OUTPUTS * self.inputs))
            .for_each(|(band, weights)| {
                for (output, row) in weights.chunks(self.inputs).enumerate() {
                    for (index, &eight) in row.as_chunks::<8>().0.iter().enumerate() {
                        let word = 4 * (index / 8) + 2 * (output / 8) + index % 2;
                        let lane = 4 * (output % 8) + index / 2 % 4;
                        band.as_chunks_mut::<16>().0[32 * word + lane] = bytemuck::cast(eight);
                    }
                }
            });
        bytes
    }

    fn pack_row(&self, row: &Row, output: usize, band: &mut [u8]) {
        let mut rest = band;
        let [codes, scales, shifts] = self.row_bytes().map(|bytes| {
            let (part, after) = std::mem::take(&mut rest).split_at_mut(BAND_OUTPUTS * bytes);
            rest = after;
            part
        });
        if let Values::Table(table) = self.scheme.values {
            rest[..16].copy_from_slice(bytemuck::cast_slice(&table));
        }

        let (g, side, kind, zero) = (output % 8, output / 8, self.codes(), self.zero());
        let added = if kind == Codes::Nibbles { 8 } else { 0 };
        for (index, sixteen) in row.codes.as_chunks::<16>().0.iter().enumerate() {
            let stored = sixteen.map(|code| code.wrapping_sub(zero).wrapping_add(added));
            let (tile, lane) = (index / 4, 4 * g + index % 4);
            if kind == Codes::Bytes {
                codes.as_chunks_mut().0[(2 * tile + side) * 32 + lane] =
                    [0, 2, 1, 3, 4, 6, 5, 7, 8, 10, 9, 11, 12, 14, 13, 15].map(|at| stored[at]);
            } else {
                codes.as_chunks_mut().0[2 * (tile * 32 + lane) + side] =
                    [0, 4, 1, 5, 8, 12, 9, 13].map(|at| stored[at] | (stored[at + 2] << 4));
            }
        }

        for (span, start) in (0..self.inputs).step_by(self.span()).enumerate() {
            let (scale, min) = row.scale_and_min(&self.scheme, start / self.scheme.group);
            let place = BAND_OUTPUTS * span + 2 * g + side;
            scales.as_chunks_mut().0[place] = bf16::from_f32(scale).to_le_bytes();
            if self.scheme.has_mins {
                let taken = if kind == Codes::Table {
                    0
                } else {
                    self.scheme.value(zero)
                };
                let shift = bf16::from_f32(scale * taken as f32 - min);
                shifts.as_chunks_mut().0[place] = shift.to_le_bytes();
            }
        }
    }
}

/// On the card, without the padding at a band's end.
pub fn bits_per_weight(scheme: &Scheme) -> f64 {
    let inputs = scheme.span * TILE_INPUTS;
    let bytes: usize = Layout::new(*scheme, inputs).row_bytes().iter().sum();
    (8 * bytes) as f64 / inputs as f64
}
