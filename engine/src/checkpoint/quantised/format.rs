//! What `config.json` can say about how one matrix is stored.

use std::fmt;

use crate::weights::{Scheme, Values};

/// As a side of a tile: all of the matrix's.
pub const WHOLE: usize = usize::MAX;
/// Twice the values of E2M1, which makes them whole.
const MXFP4_VALUES: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];
/// Stands in for a row's length where only a size is wanted.
const TYPICAL_ROW: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format {
    pub packing: Packing,
    pub bits: u8,
    /// The outputs and the inputs that share a scale. The last tile of a side may be cut short.
    pub tile: [usize; 2],
    pub is_symmetric: bool,
    /// Whether a `g_idx` tensor scatters each group's inputs over the row.
    pub is_reordered: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packing {
    /// compressed-tensors' `pack-quantized`: each output's codes in a row of 32-bit words.
    Words,
    /// compressed-tensors' `int-quantized`: a signed byte for each weight.
    Bytes,
    /// E4M3.
    Fp8,
    Mxfp4,
    /// Each output's codes in a column of words. The first version stores zero points less one.
    Gptq {
        is_v1: bool,
    },
    /// Each input's codes in a row of words, with the nibbles shuffled.
    Awq,
}

impl Format {
    /// What `config.json` alone suggests. A matrix's own scheme follows from its tensors.
    pub fn scheme(&self) -> Option<Scheme> {
        let span = match self.tile[1] {
            WHOLE => TYPICAL_ROW,
            inputs => inputs,
        };
        let scheme = self.symmetric_scheme(span).filter(|_| !self.is_reordered)?;
        Some(Scheme {
            has_mins: !self.is_symmetric,
            scales_are_f16: self.is_symmetric,
            ..scheme
        })
    }

    /// None where blocks can't hold the weights exactly.
    pub fn symmetric_scheme(&self, span: usize) -> Option<Scheme> {
        Some(Scheme {
            bits: self.bits,
            values: match self.packing {
                Packing::Fp8 => return None,
                Packing::Mxfp4 => Values::Table(MXFP4_VALUES),
                _ => Values::Offset(self.middle()),
            },
            group: [32, 16].into_iter().find(|&n| span.is_multiple_of(n))?,
            span,
            has_group_scales: false,
            has_mins: false,
            scales_are_f16: false,
        })
    }

    /// The code of zero, in a symmetric format of whole numbers.
    pub fn middle(&self) -> u8 {
        1 << (self.bits - 1)
    }

    /// What a code stands for, before its zero point and scale.
    pub fn value(&self, code: u8) -> f32 {
        match self.packing {
            Packing::Fp8 => e4m3(code),
            Packing::Mxfp4 => MXFP4_VALUES[usize::from(code & 15)].into(),
            _ => f32::from(code) - f32::from(self.middle()),
        }
    }
}

fn e4m3(code: u8) -> f32 {
    let (exponent, mantissa) = (i32::from((code >> 3) & 15), f32::from(code & 7));
    let size = match exponent {
        _ if code & 127 == 127 => f32::NAN,
        0 => mantissa / 512.0,
        _ => (8.0 + mantissa) * 2_f32.powi(exponent - 10),
    };
    if code < 128 { size } else { -size }
}

impl fmt::Display for Format {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.packing {
            Packing::Fp8 => write!(to, "FP8")?,
            Packing::Mxfp4 => write!(to, "MXFP4")?,
            _ => write!(to, "{} bits", self.bits)?,
        }
        match self.tile {
            [WHOLE, WHOLE] => write!(to, " with one scale"),
            [1, WHOLE] => write!(to, " by channel"),
            [1, inputs] => write!(to, " in groups of {inputs}"),
            [outputs, inputs] => write!(to, " in blocks of {outputs} x {inputs}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::e4m3;

    #[test]
    fn e4m3_has_the_values_of_its_standard() {
        let found = [0x00, 0x01, 0x07, 0x08, 0x38, 0xbc, 0x7e].map(e4m3);
        let smallest = 1.0 / 512.0;
        let expected = [
            0.0,
            smallest,
            7.0 * smallest,
            8.0 * smallest,
            1.0,
            -1.5,
            448.0,
        ];
        assert_eq!(found, expected);
        assert!(e4m3(0x7f).is_nan() && e4m3(0xff).is_nan());
    }
}
