//! Made-up weights in each kind of scheme, which kernels are tried on.

use fastrand::Rng;
use half::f16;

use super::{Blocks, Row, Scheme, Values};

pub const Q4_0: Scheme = Scheme::simple(4, Values::Offset(8));
pub const Q8_0: Scheme = Scheme {
    bits: 8,
    values: Values::Offset(128),
    ..Q4_0
};
pub const Q4_K: Scheme = Scheme {
    values: Values::Offset(0),
    span: 256,
    has_group_scales: true,
    has_mins: true,
    ..Q4_0
};
#[cfg(test)]
pub const Q2_K: Scheme = Scheme {
    bits: 2,
    group: 16,
    ..Q4_K
};
#[cfg(test)]
pub const Q5_K: Scheme = Scheme { bits: 5, ..Q4_K };
pub const Q6_K: Scheme = Scheme {
    bits: 6,
    values: Values::Offset(32),
    group: 16,
    has_mins: false,
    ..Q4_K
};
const TABLE: Values = Values::Table([
    -128, -90, -71, -50, -33, -20, -9, 0, 3, 11, 27, 40, 55, 70, 99, 127,
]);
#[cfg(test)]
pub const IQ4_XS: Scheme = Scheme {
    values: TABLE,
    has_mins: false,
    ..Q4_K
};
pub const MXFP4: Scheme = Scheme {
    values: TABLE,
    scales_are_f16: false,
    ..Q4_0
};
/// Its span is no power of two.
#[cfg(test)]
pub const GROUPED: Scheme = Scheme {
    span: 96,
    has_mins: true,
    scales_are_f16: false,
    ..Q4_0
};

/// Unsigned bytes with one scale for a row, which ends halfway through a tile.
#[cfg(test)]
pub const BY_ROW: Scheme = Scheme {
    bits: 8,
    values: Values::Offset(0),
    group: 16,
    span: 80,
    ..GROUPED
};

/// Random weights of this scheme, with these outputs and inputs.
pub struct Random(pub Scheme, pub (usize, usize));

impl Blocks for Random {
    fn scheme(&self) -> Scheme {
        self.0
    }

    fn dims(&self) -> (usize, usize) {
        self.1
    }

    fn unpack(&self, output: usize, row: &mut Row) {
        let Self(scheme, (outputs, inputs)) = *self;
        let mut random = Rng::with_seed((outputs * outputs + output) as u64);
        let mut floats = |count: usize| -> Vec<f32> {
            let floats = (0..count).map(|_| (random.f32() - 0.5) / 64.0);
            match scheme.scales_are_f16 {
                true => floats.map(|float| f16::from_f32(float).to_f32()).collect(),
                false => floats.collect(),
            }
        };
        let (spans, mins) = (inputs / scheme.span, usize::from(scheme.has_mins));
        let groups = inputs / scheme.group * usize::from(scheme.has_group_scales);
        *row = Row {
            scales: floats(spans),
            mins: floats(mins * spans),
            codes: (0..inputs)
                .map(|_| random.u8(..) >> (8 - scheme.bits))
                .collect(),
            group_scales: (0..groups).map(|_| random.i8(..)).collect(),
            group_mins: (0..mins * groups).map(|_| random.u8(..)).collect(),
        };
    }
}
