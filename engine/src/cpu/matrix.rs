//! Weights, packed for the product kernel and kept in the checkpoint's own type.
//!
//! A matrix is a list of panels. A panel holds two vectors of output columns as
//! `[input][column]`, so the kernel reads it as one stream.

use anyhow::Result;
use bytemuck::Pod;
use candle_core::{DType, Tensor, WithDType};
use half::{bf16, f16};

use super::memory::{Arena, Buffer};
use super::pool::Pool;
use super::simd::Simd;
use crate::device::with_values;

pub trait Weight: Pod + WithDType + Into<f32> {
    /// Where a panel's column lies among the weights of one input.
    fn slot(column: usize, _lanes: usize) -> usize {
        column
    }

    /// The panel's two vectors for one input.
    ///
    /// # Safety
    /// `from` must be readable for two vectors of weights.
    unsafe fn load_pair<S: Simd>(simd: S, from: *const Self) -> [S::V; 2];
}

impl Weight for bf16 {
    /// The two vectors are interleaved, so that one shift and one mask widen both.
    fn slot(column: usize, lanes: usize) -> usize {
        column % lanes * 2 + column / lanes
    }

    #[inline(always)]
    unsafe fn load_pair<S: Simd>(simd: S, from: *const Self) -> [S::V; 2] {
        // SAFETY: passed on to the caller.
        unsafe { simd.load_bf16_pair(from) }
    }
}

impl Weight for f16 {
    #[inline(always)]
    unsafe fn load_pair<S: Simd>(simd: S, from: *const Self) -> [S::V; 2] {
        // SAFETY: passed on to the caller.
        unsafe { [simd.load_f16(from), simd.load_f16(from.add(S::LANES))] }
    }
}

impl Weight for f32 {
    #[inline(always)]
    unsafe fn load_pair<S: Simd>(simd: S, from: *const Self) -> [S::V; 2] {
        // SAFETY: passed on to the caller.
        unsafe { [simd.load(from), simd.load(from.add(S::LANES))] }
    }
}

pub enum Exact {
    Bf16(Panels<bf16>),
    F16(Panels<f16>),
    F32(Panels<f32>),
}

/// Evaluates `$body` with `$panels` bound to the matrix's [`Panels`], whatever their type.
macro_rules! with_panels {
    ($matrix:expr, |$panels:ident| $body:expr) => {
        match $matrix {
            Exact::Bf16($panels) => $body,
            Exact::F16($panels) => $body,
            Exact::F32($panels) => $body,
        }
    };
}
pub(super) use with_panels;

pub struct Panels<W> {
    pub weights: Buffer<W>,
    pub inputs: usize,
    /// Not counting the zeros that fill the last panel.
    pub outputs: usize,
    pub count: usize,
}

/// How the rows of the source tensors become columns.
#[derive(Clone, Copy)]
pub enum Order {
    OneAfterAnother,
    /// A vector of the first tensor, then a vector of the second: a gate beside what it gates.
    SideBySide,
}

impl Order {
    /// The row, of all `outputs`, that a panel's column holds.
    pub fn source(self, lanes: usize, panel: usize, column: usize, outputs: usize) -> usize {
        match self {
            Self::OneAfterAnother => panel * 2 * lanes + column,
            Self::SideBySide => column / lanes * outputs / 2 + panel * lanes + column % lanes,
        }
    }
}

impl Exact {
    pub fn pack<S: Simd>(
        parts: &[Tensor],
        order: Order,
        arena: &mut Arena,
        pool: &mut Pool,
    ) -> Result<Self> {
        Ok(match parts[0].dtype() {
            DType::BF16 => Self::Bf16(Panels::pack::<S>(parts, order, arena, pool)?),
            DType::F16 => Self::F16(Panels::pack::<S>(parts, order, arena, pool)?),
            _ => Self::F32(Panels::pack::<S>(parts, order, arena, pool)?),
        })
    }
}

impl<W: Weight> Panels<W> {
    fn pack<S: Simd>(
        parts: &[Tensor],
        order: Order,
        arena: &mut Arena,
        pool: &mut Pool,
    ) -> Result<Self> {
        let inputs = parts[0].dim(1)?;
        with_values(parts, |parts: &[&[W]]| {
            let sources: Vec<_> = parts
                .iter()
                .flat_map(|part| part.chunks_exact(inputs))
                .collect();
            Self::pack_rows::<S>(&sources, order, arena, pool)
        })
    }

    fn pack_rows<S: Simd>(
        sources: &[&[W]],
        order: Order,
        arena: &mut Arena,
        pool: &mut Pool,
    ) -> Result<Self> {
        let inputs = sources[0].len();
        let (lanes, outputs) = (S::LANES, sources.len());
        let (count, panel_len) = (outputs.div_ceil(2 * lanes), 2 * lanes * inputs);
        let weights = arena.zeroed::<W>(count * panel_len)?;
        pool.for_each(count, 1, |_, panels| {
            for panel in panels {
                // SAFETY: the pool gives each panel to one thread.
                let packed = unsafe { weights.part_mut(panel * panel_len, panel_len) };
                for column in 0..2 * lanes {
                    let Some(row) = sources.get(order.source(lanes, panel, column, outputs)) else {
                        break;
                    };
                    let slot = W::slot(column, lanes);
                    for (line, &weight) in packed.chunks_exact_mut(2 * lanes).zip(*row) {
                        line[slot] = weight;
                    }
                }
            }
        });
        Ok(Self {
            weights,
            inputs,
            outputs,
            count,
        })
    }

    /// Copies out one output's weights: a token's embedding. A tied head needs no second copy.
    pub fn read_output<S: Simd>(&self, output: usize, to: &mut [f32]) {
        let columns = 2 * S::LANES;
        let panel_len = columns * self.inputs;
        let panel = self.weights.part(output / columns * panel_len, panel_len);
        let slot = W::slot(output % columns, S::LANES);
        for (value, line) in to.iter_mut().zip(panel.chunks_exact(columns)) {
            *value = line[slot].into();
        }
    }
}
