//! How a matrix is stored, apart from where it comes from: as plain numbers, or in blocks of a few bits.
//!
//! Every block format is a case of one formula. For input `i`, in group `g` and span `s`:
//!
//! `weight = scales[s] * group_scales[g] * value(codes[i]) - mins[s] * group_mins[g]`
//!
//! So a file's reader only unpacks rows, and a device only packs them. Neither knows the other.

pub mod ggml;
mod round;
pub mod samples;

use std::sync::Arc;

use anyhow::Result;
use candle_core::{Device, Tensor};

pub use round::{Rounded, as_head, for_experts, round};

/// `[outputs, inputs]`.
#[derive(Clone)]
pub enum Weights {
    Dense(Tensor),
    Blocks(Arc<dyn Blocks>),
}

/// Of one layer. Each tensor is f32, with a row for each expert.
pub struct ExpertWeights {
    /// Each expert's gate, up and down matrices.
    pub matrices: Vec<[Weights; 3]>,
    /// The gate's, and then the up matrix's.
    pub inner_biases: Option<Tensor>,
    pub output_biases: Option<Tensor>,
    /// Multiplies an expert's output.
    pub scales: Option<Tensor>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scheme {
    /// Of a code: 2 to 8.
    pub bits: u8,
    pub values: Values,
    /// Inputs that share a whole-number scale and minimum: 16 or 32.
    pub group: usize,
    /// Inputs that share a float scale and minimum. It is a multiple of `group`, and divides the row.
    pub span: usize,
    /// If not, every `group_scales` and `group_mins` is 1.
    pub has_group_scales: bool,
    /// If not, the formula has no second term.
    pub has_mins: bool,
    /// Whether every one of `scales` and `mins` is exactly an f16.
    pub scales_are_f16: bool,
}

/// What a code stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Values {
    /// The code less this.
    Offset(u8),
    /// For codes of 4 bits, as in IQ4 and MXFP4.
    Table([i8; 16]),
}

/// One output's weights, unpacked. A part that the scheme lacks is left empty.
#[derive(Clone, Debug, Default)]
pub struct Row {
    pub codes: Vec<u8>,
    pub scales: Vec<f32>,
    pub mins: Vec<f32>,
    pub group_scales: Vec<i8>,
    pub group_mins: Vec<u8>,
}

pub trait Blocks: Send + Sync {
    fn scheme(&self) -> Scheme;
    /// Outputs, then inputs.
    fn dims(&self) -> (usize, usize);
    /// Overwrites `row`, whose room is used again. Its scales are finite: the reader has checked them.
    fn unpack(&self, output: usize, row: &mut Row);
}

struct Selected(Arc<dyn Blocks>, Vec<u32>);

impl Blocks for Selected {
    fn scheme(&self) -> Scheme {
        self.0.scheme()
    }

    fn dims(&self) -> (usize, usize) {
        (self.1.len(), self.0.dims().1)
    }

    fn unpack(&self, output: usize, row: &mut Row) {
        self.0.unpack(self.1[output] as usize, row);
    }
}

impl Weights {
    #[cfg(feature = "cuda")]
    pub fn dims(&self) -> Result<(usize, usize)> {
        match self {
            Self::Dense(tensor) => Ok(tensor.dims2()?),
            Self::Blocks(blocks) => Ok(blocks.dims()),
        }
    }

    pub fn scheme(&self) -> Option<Scheme> {
        match self {
            Self::Dense(_) => None,
            Self::Blocks(blocks) => Some(blocks.scheme()),
        }
    }

    /// These outputs, in this order. Blocks, and outputs that follow one another, are not copied.
    pub fn select(&self, outputs: impl IntoIterator<Item = usize>) -> Result<Self> {
        let outputs = Vec::from_iter(outputs.into_iter().map(|output| output as u32));
        Ok(match self {
            Self::Blocks(blocks) => Self::Blocks(Arc::new(Selected(blocks.clone(), outputs))),
            Self::Dense(tensor) if outputs.windows(2).all(|two| two[0] + 1 == two[1]) => {
                Self::Dense(tensor.narrow(0, outputs[0] as usize, outputs.len())?)
            }
            Self::Dense(tensor) => {
                Self::Dense(tensor.index_select(&Tensor::new(outputs, &Device::Cpu)?, 0)?)
            }
        })
    }

    /// Blocks become f32.
    pub fn widen(&self) -> Result<Tensor> {
        let blocks = match self {
            Self::Dense(tensor) => return Ok(tensor.clone()),
            Self::Blocks(blocks) => blocks,
        };
        let (scheme, (outputs, inputs)) = (blocks.scheme(), blocks.dims());
        let (mut values, mut row) = (vec![0.0; outputs * inputs], Row::default());
        for (output, to) in values.chunks_exact_mut(inputs).enumerate() {
            blocks.unpack(output, &mut row);
            row.widen(&scheme, to);
        }
        Ok(Tensor::from_vec(values, (outputs, inputs), &Device::Cpu)?)
    }
}

impl Scheme {
    /// One f16 scale for each 32 weights.
    pub const fn simple(bits: u8, values: Values) -> Self {
        Self {
            bits,
            values,
            group: 32,
            span: 32,
            has_group_scales: false,
            has_mins: false,
            scales_are_f16: true,
        }
    }

    pub fn value(&self, code: u8) -> i32 {
        match &self.values {
            Values::Offset(offset) => i32::from(code) - i32::from(*offset),
            Values::Table(table) => table[usize::from(code & 15)].into(),
        }
    }

    /// With codes packed tight, and a byte for each whole-number scale or minimum.
    pub fn bits_per_weight(&self) -> f64 {
        let terms = 1.0 + f64::from(self.has_mins);
        let float = if self.scales_are_f16 { 16.0 } else { 32.0 };
        let whole = if self.has_group_scales { 8.0 } else { 0.0 };
        f64::from(self.bits) + terms * (float / self.span as f64 + whole / self.group as f64)
    }
}

impl Row {
    /// Of one group. The scales are multiplied first, which is the order that GGUF defines.
    pub fn scale_and_min(&self, scheme: &Scheme, group: usize) -> (f32, f32) {
        let span = group * scheme.group / scheme.span;
        let scale = self.scales[span] * self.group_scales.get(group).map_or(1.0, |&s| f32::from(s));
        let min = match scheme.has_mins {
            true => self.mins[span] * self.group_mins.get(group).map_or(1.0, |&m| f32::from(m)),
            false => 0.0,
        };
        (scale, min)
    }

    pub fn widen(&self, scheme: &Scheme, to: &mut [f32]) {
        let groups = (to.chunks_mut(scheme.group)).zip(self.codes.chunks(scheme.group));
        for (group, (to, codes)) in groups.enumerate() {
            let (scale, min) = self.scale_and_min(scheme, group);
            for (to, &code) in to.iter_mut().zip(codes) {
                *to = scale * scheme.value(code) as f32 - min;
            }
        }
    }
}
