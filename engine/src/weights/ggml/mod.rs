//! The block types of GGUF files, each as a [`Scheme`] and a function that unpacks a row.
//!
//! Widening a row gives the same bits as the `gguf` Python package.

mod grids;
mod unpack;

use anyhow::{Result, ensure};

use super::{Blocks, Row, Scheme, Values};

pub struct BlockType {
    /// The number that a file gives it.
    pub kind: u32,
    pub name: &'static str,
    /// In a block.
    pub weights: usize,
    /// Of a block.
    pub bytes: usize,
    pub scheme: Scheme,
    floats: Floats,
    /// Its `Row` has the right lengths already.
    unpack: fn(&[u8], &mut Row),
}

/// Where a block keeps the numbers that could be NaN or infinite.
enum Floats {
    F16At(&'static [usize]),
    CheckedBy(fn(&[u8]) -> bool),
}

const IQ4: Values = Values::Table([
    -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
]);
/// E2M1, doubled to make whole numbers. Its scales are halved.
const FP4: Values = Values::Table([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]);

/// One f16 scale for each 256 weights, and a whole-number one for each group.
const fn nested(bits: u8, values: Values, group: usize) -> Scheme {
    Scheme {
        group,
        span: 256,
        has_group_scales: true,
        ..Scheme::simple(bits, values)
    }
}

const fn with_mins(scheme: Scheme) -> Scheme {
    Scheme {
        has_mins: true,
        ..scheme
    }
}

const fn with_f32_scales(scheme: Scheme) -> Scheme {
    Scheme {
        scales_are_f16: false,
        ..scheme
    }
}

const fn with_span(span: usize, scheme: Scheme) -> Scheme {
    Scheme {
        span,
        group: if span < 32 { span } else { 32 },
        ..scheme
    }
}

const fn row(
    (kind, name): (u32, &'static str),
    [weights, bytes]: [usize; 2],
    scheme: Scheme,
    floats: Floats,
    unpack: fn(&[u8], &mut Row),
) -> BlockType {
    BlockType {
        kind,
        name,
        weights,
        bytes,
        scheme,
        floats,
        unpack,
    }
}

#[rustfmt::skip]
static TYPES: [BlockType; 23] = {
    use Floats::{CheckedBy, F16At};
    use Values::Offset;
    use grids::*;
    use unpack::*;
    [
        row((2, "Q4_0"), [32, 18], Scheme::simple(4, Offset(8)), F16At(&[0]), nibbles),
        row((3, "Q4_1"), [32, 20], with_mins(Scheme::simple(4, Offset(0))), F16At(&[0, 2]), q4_1),
        row((6, "Q5_0"), [32, 22], Scheme::simple(5, Offset(16)), F16At(&[0]), q5_0),
        row((7, "Q5_1"), [32, 24], with_mins(Scheme::simple(5, Offset(0))), F16At(&[0, 2]), q5_1),
        row((8, "Q8_0"), [32, 34], Scheme::simple(8, Offset(128)), F16At(&[0]), q8_0),
        row((10, "Q2_K"), [256, 84], with_mins(nested(2, Offset(0), 16)), F16At(&[80, 82]), q2_k),
        row((11, "Q3_K"), [256, 110], nested(3, Offset(4), 16), F16At(&[108]), q3_k),
        row((12, "Q4_K"), [256, 144], with_mins(nested(4, Offset(0), 32)), F16At(&[0, 2]), q4_k),
        row((13, "Q5_K"), [256, 176], with_mins(nested(5, Offset(0), 32)), F16At(&[0, 2]), q5_k),
        row((14, "Q6_K"), [256, 210], nested(6, Offset(32), 16), F16At(&[208]), q6_k),
        row((16, "IQ2_XXS"), [256, 66], with_f32_scales(nested(4, IQ2, 32)), F16At(&[0]), iq2_xxs),
        row((17, "IQ2_XS"), [256, 74], with_f32_scales(nested(4, IQ2, 16)), F16At(&[0]), iq2_xs),
        row((18, "IQ3_XXS"), [256, 98], with_f32_scales(nested(4, IQ3_XXS, 32)), F16At(&[0]), iq3_xxs),
        row((19, "IQ1_S"), [256, 50], with_f32_scales(nested(4, IQ1, 32)), F16At(&[0]), iq1_s),
        row((20, "IQ4_NL"), [32, 18], Scheme::simple(4, IQ4), F16At(&[0]), nibbles),
        row((21, "IQ3_S"), [256, 110], nested(4, IQ3_S, 32), F16At(&[0]), iq3_s),
        row((22, "IQ2_S"), [256, 82], with_f32_scales(nested(4, IQ2, 16)), F16At(&[0]), iq2_s),
        row((23, "IQ4_XS"), [256, 136], nested(4, IQ4, 32), F16At(&[0]), iq4_xs),
        row((29, "IQ1_M"), [256, 56], with_f32_scales(nested(4, IQ1, 16)), CheckedBy(iq1_m_is_finite), iq1_m),
        row((34, "TQ1_0"), [256, 54], with_span(256, Scheme::simple(2, Offset(1))), F16At(&[52]), tq1_0),
        row((35, "TQ2_0"), [256, 66], with_span(256, Scheme::simple(2, Offset(1))), F16At(&[64]), tq2_0),
        row((39, "MXFP4"), [32, 17], with_f32_scales(Scheme::simple(4, FP4)), CheckedBy(mxfp4_is_finite), mxfp4),
        row((40, "NVFP4"), [64, 36], with_span(16, Scheme::simple(4, FP4)), F16At(&[]), nvfp4),
    ]
};

impl BlockType {
    pub fn numbered(kind: u32) -> Option<&'static Self> {
        TYPES.iter().find(|each| each.kind == kind)
    }

    pub fn names() -> impl Iterator<Item = &'static str> {
        TYPES.iter().map(|each| each.name)
    }

    fn are_finite(&self, blocks: &[u8]) -> bool {
        const EXPONENT: u8 = 0x7c;
        let blocks = || blocks.chunks_exact(self.bytes);
        match self.floats {
            Floats::F16At(places) => {
                (places.iter()).all(|at| blocks().all(|block| block[at + 1] & EXPONENT != EXPONENT))
            }
            Floats::CheckedBy(is_finite) => blocks().all(is_finite),
        }
    }
}

/// A matrix, with its bytes as the file has them.
pub struct Matrix {
    kind: &'static BlockType,
    inputs: usize,
    bytes: Vec<u8>,
}

impl Matrix {
    /// `bytes` are whole rows, and `inputs` whole blocks.
    pub fn new(kind: &'static BlockType, inputs: usize, bytes: Vec<u8>) -> Result<Self> {
        ensure!(kind.are_finite(&bytes), "it holds NaN or an infinity");
        Ok(Self {
            kind,
            inputs,
            bytes,
        })
    }

    fn row_bytes(&self) -> usize {
        self.inputs / self.kind.weights * self.kind.bytes
    }
}

impl Blocks for Matrix {
    fn scheme(&self) -> Scheme {
        self.kind.scheme
    }

    fn dims(&self) -> (usize, usize) {
        (self.bytes.len() / self.row_bytes(), self.inputs)
    }

    fn unpack(&self, output: usize, row: &mut Row) {
        let scheme = &self.kind.scheme;
        let spans = self.inputs / scheme.span;
        let groups = usize::from(scheme.has_group_scales) * self.inputs / scheme.group;
        let has_mins = usize::from(scheme.has_mins);
        row.codes.resize(self.inputs, 0);
        row.scales.resize(spans, 0.0);
        row.mins.resize(has_mins * spans, 0.0);
        row.group_scales.resize(groups, 0);
        row.group_mins.resize(has_mins * groups, 0);
        let len = self.row_bytes();
        (self.kind.unpack)(&self.bytes[output * len..][..len], row);
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    /// Each type's name, blocks and hash, from `scripts/make_gguf_fixtures.py`.
    fn fixtures() -> Vec<(&'static BlockType, Vec<u8>, u64)> {
        let path = Path::new("tests/gguf/block-types.gguf");
        let (header, file) = (
            brim_gguf::Header::read(path).unwrap(),
            std::fs::read(path).unwrap(),
        );
        assert_eq!(header.tensors.len(), TYPES.len());
        Vec::from_iter(header.tensors.iter().map(|tensor| {
            let kind = BlockType::numbered(tensor.kind).unwrap();
            assert_eq!((kind.name, &*tensor.dims), (&*tensor.name, &[512, 4][..]));
            let bytes = &file[tensor.offset as usize..][..2048 / kind.weights * kind.bytes];
            let hash = header.metadata[&format!("hash.{}", kind.name)].as_str();
            (kind, bytes.to_vec(), hash.unwrap().parse().unwrap())
        }))
    }

    #[test]
    fn every_type_widens_to_the_same_bits_as_in_the_gguf_package() {
        // One row serves every type, as it does at load.
        let (mut row, mut values) = (Row::default(), [0.0; 512]);
        for (kind, bytes, expected) in fixtures() {
            let (matrix, scheme) = (Matrix::new(kind, 512, bytes).unwrap(), kind.scheme);
            assert_eq!(matrix.dims(), (4, 512));
            let mut hash = 0_u64;
            for output in 0..4 {
                matrix.unpack(output, &mut row);
                assert!((row.codes.iter()).all(|&code| u32::from(code) < 1 << scheme.bits));
                let is_f16 = |&value: &f32| half::f16::from_f32(value).to_f32() == value;
                assert!(!scheme.scales_are_f16 || row.scales.iter().chain(&row.mins).all(is_f16));
                row.widen(&scheme, &mut values);
                for value in values {
                    hash = (hash ^ u64::from(value.to_bits())).wrapping_mul(0x100_0000_01b3);
                }
            }
            assert_eq!(hash, expected, "{}", kind.name);
        }
    }

    #[test]
    fn a_block_is_refused_unless_its_weights_are_finite() {
        let mut random = fastrand::Rng::with_seed(0);
        for kind in &TYPES {
            let (mut row, mut values) = (Row::default(), vec![0.0; kind.weights]);
            let mut refused = 0;
            for _ in 0..2000 {
                let bytes = Vec::from_iter((0..kind.bytes).map(|_| random.u8(..)));
                let Ok(matrix) = Matrix::new(kind, kind.weights, bytes) else {
                    refused += 1;
                    continue;
                };
                matrix.unpack(0, &mut row);
                row.widen(&kind.scheme, &mut values);
                assert!(values.iter().all(|v| v.is_finite()), "{}", kind.name);
            }
            // One f16 in 32 is not finite.
            assert!(refused < 200, "{}", kind.name);
        }
    }
}
