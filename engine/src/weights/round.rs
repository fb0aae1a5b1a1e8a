//! Plain weights as blocks of eight or four bits. A row is rounded when it is read, so no copy is kept.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use brim_step::Precision;
use candle_core::{CpuStorage, DType, Storage, Tensor};
use half::f16;

use super::{Blocks, Row, Scheme, Values, Weights};
use crate::precision::{GROUP, groups, quantise, quantise_to_four_bits};

/// `tensor` in `int8` or `int4`, with an f16 scale for each 32 weights.
pub fn round(tensor: &Tensor, precision: Precision) -> Result<Weights> {
    Ok(Weights::Blocks(Arc::new(Rounded::new(tensor, precision)?)))
}

/// At `int4` the output head keeps eight bits, since its errors go straight into the logits.
pub fn as_head(weights: Weights, precision: Precision) -> Result<Weights> {
    match (&weights, precision) {
        (Weights::Dense(tensor), Precision::Int4) => round(tensor, Precision::Int8),
        _ => Ok(weights),
    }
}

/// No FP8 product takes rows by expert, so at `fp8` experts get whole numbers of the same size.
pub fn for_experts(precision: Precision) -> Precision {
    match precision {
        Precision::Fp8 => Precision::Int8,
        other => other,
    }
}

pub struct Rounded {
    tensor: Tensor,
    dims: (usize, usize),
    scheme: Scheme,
}

impl Rounded {
    pub fn new(tensor: &Tensor, precision: Precision) -> Result<Self> {
        let (bits, offset) = match precision {
            Precision::Int8 => (8, 128),
            Precision::Int4 => (4, 8),
            other => bail!("{} is not a precision of whole numbers", other.name()),
        };
        let dims = tensor.dims2()?;
        ensure!(
            dims.1.is_multiple_of(GROUP / 2),
            "rows of {} weights can't be rounded: they must divide by {}",
            dims.1,
            GROUP / 2
        );
        // A span must divide the row. If 32 doesn't, each scale is stated twice.
        let group = match dims.1.is_multiple_of(GROUP) {
            true => GROUP,
            false => GROUP / 2,
        };
        let tensor = tensor.to_device(&candle_core::Device::Cpu)?.contiguous()?;
        Ok(Self {
            tensor: match tensor.dtype() {
                DType::BF16 | DType::F16 => tensor,
                _ => tensor.to_dtype(DType::F32)?,
            },
            dims,
            scheme: Scheme {
                group,
                span: group,
                ..Scheme::simple(bits, Values::Offset(offset))
            },
        })
    }

    #[inline(always)]
    fn round_row<W: Copy + Into<f32>>(&self, weights: &[W], row: &mut Row) {
        let stored = |scale| f16::from_f32(scale).to_f32();
        let offset = 1 << (self.scheme.bits - 1);
        for group in groups(weights) {
            let (scale, whole) = match self.scheme.bits {
                8 => quantise(&group, stored),
                _ => quantise_to_four_bits(&group, stored),
            };
            (row.codes).extend(whole.map(|whole| (whole as u8).wrapping_add(offset)));
            (row.scales).extend(std::iter::repeat_n(scale, GROUP / self.scheme.span));
        }
        row.codes.truncate(weights.len());
        row.scales.truncate(weights.len() / self.scheme.span);
    }
}

impl Blocks for Rounded {
    fn scheme(&self) -> Scheme {
        self.scheme
    }

    fn dims(&self) -> (usize, usize) {
        self.dims
    }

    /// Inlined, so that a caller can compile the search with its own vector instructions.
    #[inline(always)]
    fn unpack(&self, output: usize, row: &mut Row) {
        row.codes.clear();
        row.scales.clear();
        row.mins.clear();
        row.group_scales.clear();
        row.group_mins.clear();
        let (storage, layout) = self.tensor.storage_and_layout();
        let start = layout.start_offset() + output * self.dims.1;
        let range = start..start + self.dims.1;
        match &*storage {
            Storage::Cpu(CpuStorage::BF16(all)) => self.round_row(&all[range], row),
            Storage::Cpu(CpuStorage::F16(all)) => self.round_row(&all[range], row),
            Storage::Cpu(CpuStorage::F32(all)) => self.round_row(&all[range], row),
            _ => unreachable!("`new` leaves floats in host memory"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounded_weights_stay_near_the_tensors() {
        let mut random = fastrand::Rng::with_seed(4);
        for (precision, most) in [(Precision::Int8, 0.005), (Precision::Int4, 0.08)] {
            for inputs in [64, 80] {
                let values = (0..9 * inputs).map(|_| random.f32() + random.f32() - 1.0);
                let tensor = Tensor::from_iter(values, &candle_core::Device::Cpu).unwrap();
                let tensor = tensor
                    .reshape((9, inputs))
                    .unwrap()
                    .narrow(0, 1, 8)
                    .unwrap();
                let rounded = round(&tensor, precision).unwrap().widen().unwrap();
                let size = |tensor: Tensor| {
                    let squares = tensor.sqr().unwrap().sum_all().unwrap();
                    squares.to_scalar::<f32>().unwrap().sqrt()
                };
                let error = size((rounded - &tensor).unwrap()) / size(tensor);
                assert!(error < most, "{precision:?}, {inputs}: {error}");
            }
        }
    }
}
