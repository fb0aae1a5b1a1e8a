//! Packs quantised weights of any scheme into the bands that `kernels/blocks.cuh` describes.

use half::f16;
use rayon::prelude::*;

use super::cuda::Argument;
use crate::weights::{Blocks, Row, Scheme, Values};

/// These three are fixed in the kernels.
pub const BAND_OUTPUTS: usize = 16;
pub const TILE_INPUTS: usize = 32;
const BAND_ALIGNMENT: usize = 128;
/// Added to a table's values, so that they are unsigned as codes are.
const TABLE_OFFSET: u8 = 128;

/// Of a matrix with this scheme and so many inputs.
#[derive(Clone, Copy)]
pub struct Layout {
    scheme: Scheme,
    inputs: usize,
}

impl Layout {
    pub fn new(scheme: Scheme, inputs: usize) -> Self {
        Self { scheme, inputs }
    }

    pub fn has_nibbles(&self) -> bool {
        self.scheme.bits <= 4
    }

    /// A power of two, so that the kernels need not divide. Other spans repeat their scales.
    fn span(&self) -> usize {
        1 << self.scheme.span.trailing_zeros()
    }

    /// The kernels' `form`, which is never zero.
    pub fn form(&self) -> Argument {
        let scheme = &self.scheme;
        let (has_table, offset) = match scheme.values {
            Values::Offset(offset) => (false, offset),
            Values::Table(_) => (true, TABLE_OFFSET),
        };
        let flags = [
            self.has_nibbles(),
            has_table,
            scheme.has_mins,
            scheme.has_group_scales,
            scheme.scales_are_f16,
            scheme.group == 16,
        ];
        let flags = (flags.iter().rev()).fold(0, |bits, &flag| 2 * bits + u8::from(flag));
        let span_shift = self.span().ilog2() as u8;
        Argument::Int(i32::from_le_bytes([flags, span_shift, offset, 0]))
    }

    /// The bytes of one output's codes, scales, mins, group scales and group mins.
    fn row_bytes(&self) -> [usize; 5] {
        let (scheme, inputs) = (&self.scheme, self.inputs);
        let codes = inputs.next_multiple_of(TILE_INPUTS) >> usize::from(self.has_nibbles());
        let spans = inputs.div_ceil(self.span()) * if scheme.scales_are_f16 { 2 } else { 4 };
        let groups = inputs.div_ceil(scheme.group) * usize::from(scheme.has_group_scales);
        let mins = usize::from(scheme.has_mins);
        [codes, spans, mins * spans, groups, mins * groups]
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

    fn pack_row(&self, row: &Row, output: usize, band: &mut [u8]) {
        let mut rest = band;
        let [codes, scales, mins, group_scales, group_mins] = self.row_bytes().map(|bytes| {
            let (part, after) = std::mem::take(&mut rest).split_at_mut(BAND_OUTPUTS * bytes);
            rest = after;
            part
        });
        if let Values::Table(table) = self.scheme.values {
            rest[..16].copy_from_slice(&table.map(|value| TABLE_OFFSET.wrapping_add_signed(value)));
        }

        let (g, side) = (output % 8, output / 8);
        for (index, eight) in row.codes.as_chunks::<8>().0.iter().enumerate() {
            let place = 2 * (index / 4 * 32 + 4 * g + index % 4) + side;
            if self.has_nibbles() {
                let byte = |i: usize| match self.scheme.values {
                    Values::Offset(_) => eight[i] | (eight[i + 4] << 4),
                    Values::Table(_) => eight[2 * i] | (eight[2 * i + 1] << 4),
                };
                codes.as_chunks_mut().0[place] = [0, 1, 2, 3].map(byte);
            } else {
                codes.as_chunks_mut().0[place] = *eight;
            }
        }

        let place = |index: usize| BAND_OUTPUTS * index + 2 * g + side;
        for (floats, to) in [(&row.scales, scales), (&row.mins, mins)] {
            if to.is_empty() {
                continue;
            }
            for (span, start) in (0..self.inputs).step_by(self.span()).enumerate() {
                let float = floats[start / self.scheme.span];
                match self.scheme.scales_are_f16 {
                    true => to.as_chunks_mut().0[place(span)] = f16::from_f32(float).to_le_bytes(),
                    false => to.as_chunks_mut().0[place(span)] = float.to_le_bytes(),
                }
            }
        }
        for group in 0..group_scales.len() / BAND_OUTPUTS {
            group_scales[place(group)] = row.group_scales[group].cast_unsigned();
        }
        for group in 0..group_mins.len() / BAND_OUTPUTS {
            group_mins[place(group)] = row.group_mins.get(group).copied().unwrap_or(1);
        }
    }
}

/// On the card, without the padding at a band's end.
pub fn bits_per_weight(scheme: &Scheme) -> f64 {
    let inputs = scheme.span * TILE_INPUTS;
    let bytes: usize = Layout::new(*scheme, inputs).row_bytes().iter().sum();
    (8 * bytes) as f64 / inputs as f64
}
