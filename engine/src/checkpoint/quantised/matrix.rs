//! A quantised matrix in one layout, whichever tool wrote it.
//!
//! `weight = scale * (value(code) - zero_point)`, where each tile has one scale and one zero point.

use std::sync::Arc;

use anyhow::{Result, ensure};
use candle_core::{Device, Tensor};
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::bits::unpack;
use super::format::{Format, Packing};
use crate::checkpoint::FETCH_AGAIN;
use crate::weights::{Blocks, Row, Scheme, Weights};

pub struct Matrix {
    pub format: Format,
    /// Outputs, then inputs.
    pub dims: [usize; 2],
    /// A row of equal length for each output.
    pub codes: Vec<u8>,
    /// One for each tile, row by row.
    pub scales: Vec<f32>,
    /// As `scales`, or empty if all are 0.
    pub zero_points: Vec<i16>,
    /// Each input's column of tiles, if they are reordered.
    pub groups: Option<Vec<usize>>,
}

struct InBlocks(Matrix, Scheme);

impl Matrix {
    /// Blocks hold the weights exactly. What blocks can't hold is widened to f16.
    pub fn into_weights(self) -> Result<Weights> {
        Ok(match self.scheme() {
            Some(scheme) => Weights::Blocks(Arc::new(InBlocks(self, scheme))),
            None => Weights::Dense(self.widen()?),
        })
    }

    fn scheme(&self) -> Option<Scheme> {
        if self.groups.is_some() {
            return None;
        }
        // A row's last tile may be short, so a span is what divides both.
        let inputs = self.dims[1];
        let (mut span, mut rest) = (inputs, self.format.tile[1].min(inputs));
        while rest > 0 {
            (span, rest) = (rest, span % rest);
        }
        let has_mins = !self.zero_points.is_empty();
        let is_f16 = |&scale: &f32| f16::from_f32(scale).to_f32() == scale;
        Some(Scheme {
            has_mins,
            scales_are_f16: !has_mins && self.scales.iter().all(is_f16),
            ..self.format.symmetric_scheme(span)?
        })
    }

    /// f16 has 3 more bits than the bf16 to which the formats' own tools widen.
    fn widen(&self) -> Result<Tensor> {
        let [outputs, inputs] = self.dims;
        let in_order = || Vec::from_iter((0..inputs).map(|input| input / self.format.tile[1]));
        let groups = self.groups.clone().unwrap_or_else(in_order);
        let values: [f32; 256] = std::array::from_fn(|code| self.format.value(code as u8));
        let (mut codes, mut wide) = (Vec::new(), vec![0.0; inputs]);
        let mut weights = vec![f16::ZERO; outputs * inputs];
        for (output, to) in weights.chunks_mut(inputs).enumerate() {
            self.unpack_codes(output, &mut codes);
            let first = self.first_tile(output);
            for ((wide, &code), group) in wide.iter_mut().zip(&codes).zip(&groups) {
                let zero_point = self.zero_points.get(first + group).copied().unwrap_or(0);
                *wide = self.scales[first + group]
                    * (values[usize::from(code)] - f32::from(zero_point));
            }
            to.convert_from_f32_slice(&wide);
            // With no early exit, the loop is vectorised.
            ensure!(
                to.iter().fold(true, |all, weight| all & weight.is_finite()),
                "it holds NaN, or a weight too large for f16; {FETCH_AGAIN}, or use another checkpoint"
            );
        }
        Ok(Tensor::from_vec(weights, (outputs, inputs), &Device::Cpu)?)
    }

    fn unpack_codes(&self, output: usize, codes: &mut Vec<u8>) {
        let row_bytes = self.codes.len() / self.dims[0];
        let bits = match self.format.packing {
            Packing::Bytes => 8,
            _ => self.format.bits.into(),
        };
        codes.resize(self.dims[1], 0);
        unpack(&self.codes[output * row_bytes..][..row_bytes], bits, codes);
    }

    fn first_tile(&self, output: usize) -> usize {
        output / self.format.tile[0] * self.dims[1].div_ceil(self.format.tile[1])
    }
}

impl Blocks for InBlocks {
    fn scheme(&self) -> Scheme {
        self.1
    }

    fn dims(&self) -> (usize, usize) {
        self.0.dims.into()
    }

    fn unpack(&self, output: usize, row: &mut Row) {
        let Self(matrix, scheme) = self;
        matrix.unpack_codes(output, &mut row.codes);
        row.scales.clear();
        row.mins.clear();
        row.group_scales.clear();
        row.group_mins.clear();
        let first = matrix.first_tile(output);
        for input in (0..matrix.dims[1]).step_by(scheme.span) {
            let tile = first + input / matrix.format.tile[1];
            let scale = matrix.scales[tile];
            row.scales.push(scale);
            if scheme.has_mins {
                row.mins.push(scale * f32::from(matrix.zero_points[tile]));
            }
        }
    }
}
