//! Holds a family of kernels to widened weights before it serves, so that a wrong one gives way to the next.

use anyhow::{Result, bail};
use candle_core::{Device, Tensor};

use crate::cpu::integer::IntegerKernels;
use crate::cpu::linear::Output;
use crate::cpu::matrix::Order;
use crate::cpu::memory::{Arena, Buffer};
use crate::cpu::pairs::PairKernels;
use crate::cpu::pool::Pool;
use crate::cpu::rows::{Operand, Rows};
use crate::device::Unusable;
use crate::weights::samples::{Q4_K, Q6_K, Q8_0, Random};
use crate::weights::{Blocks, Row};

/// Against the size that a sum would have if its terms' signs were random. Rounding inputs to bytes
/// gives errors of about 0.005 of that.
const TOLERANCE: f32 = 0.04;
/// Enough for every loop, and for whole tiles with some rows left over.
const ROWS: usize = 35;
const DIMS: (usize, usize) = (70, 512);

pub trait Tried {
    fn label(&self) -> &'static str;
    fn is_right(&self, pool: &mut Pool) -> Result<bool>;
}

pub fn first_right<K: Tried + ?Sized>(kernels: Vec<Box<K>>, pool: &mut Pool) -> Result<Box<K>> {
    for kernel in kernels {
        if kernel.is_right(pool)? {
            return Ok(kernel);
        }
        tracing::warn!("the product with {} failed its self-test", kernel.label());
    }
    bail!(Unusable(
        "every kernel for this precision failed its self-test".into()
    ))
}

impl Tried for dyn IntegerKernels {
    fn label(&self) -> &'static str {
        self.name()
    }

    fn is_right(&self, pool: &mut Pool) -> Result<bool> {
        let (mut trial, mut is_right) = (Trial::new(ROWS, DIMS.1)?, true);
        for weights in [Q4_K, Q6_K, Q8_0].map(|scheme| Random(scheme, DIMS)) {
            let matrix = self.pack(&[&weights], Order::OneAfterAnother, &mut trial.arena, pool)?;
            // SAFETY: these kernels packed the matrix, and the output is the trial's own.
            is_right &= trial.passes(&widen(&weights), |input, room, output| unsafe {
                self.multiply(pool, input, room, &matrix, output)
            })?;
        }
        Ok(is_right)
    }
}

impl Tried for dyn PairKernels {
    fn label(&self) -> &'static str {
        self.name()
    }

    fn is_right(&self, pool: &mut Pool) -> Result<bool> {
        // Its rows end half way through a tile.
        let (outputs, inputs) = (DIMS.0, 80);
        let (mut trial, mut random) = (Trial::new(ROWS, inputs)?, fastrand::Rng::with_seed(2));
        let wide = Vec::from_iter((0..outputs * inputs).map(|_| random.f32() - 0.5));
        let weights = Tensor::from_slice(&wide, (outputs, inputs), &Device::Cpu)?;
        let matrix = self.pack(&[weights], Order::OneAfterAnother, &mut trial.arena, pool)?;
        // SAFETY: these kernels packed the matrix, and the output is the trial's own.
        trial.passes(&wide, |input, room, output| unsafe {
            self.multiply(pool, input, room, &matrix, output)
        })
    }
}

pub fn widen(weights: &dyn Blocks) -> Vec<f32> {
    let (outputs, inputs) = weights.dims();
    let (mut wide, mut row) = (vec![0.0; outputs * inputs], Row::default());
    for (output, to) in wide.chunks_mut(inputs).enumerate() {
        weights.unpack(output, &mut row);
        row.widen(&weights.scheme(), to);
    }
    wide
}

/// Random inputs, and room for their products.
pub struct Trial {
    pub arena: Arena,
    pub values: Vec<Vec<f32>>,
    room: Buffer<u32>,
}

impl Trial {
    pub fn new(rows: usize, width: usize) -> Result<Self> {
        let (mut arena, mut random) = (Arena::default(), fastrand::Rng::with_seed(1));
        let room = crate::cpu::integer::input_room(rows, width);
        let row = |_| (0..width).map(|_| random.f32() - 0.5).collect();
        Ok(Self {
            values: (0..rows).map(row).collect(),
            room: arena.zeroed(room.max(crate::cpu::pairs::input_room(rows, width)))?,
            arena,
        })
    }

    /// Of the rows from `first` on.
    pub fn operand(&mut self, first: usize) -> Result<Operand> {
        let (values, width) = (&self.values[first..], self.values[0].len());
        let mut input = Operand {
            values: self.arena.zeroed(values.len() * width)?,
            width,
            rows: 0,
            tile_rows: 1,
        };
        input.reshape(values.len(), 1);
        for (row, values) in values.iter().enumerate() {
            // SAFETY: the buffer is new. In tiles of one row, it is row-major.
            unsafe { input.values.part_mut(row * width, width) }.copy_from_slice(values);
        }
        Ok(input)
    }

    /// The products of the rows from `first` on.
    pub fn multiply(
        &mut self,
        first: usize,
        outputs: usize,
        mut product: impl FnMut(&Operand, &mut Buffer<u32>, Output),
    ) -> Result<Vec<Vec<f32>>> {
        let input = self.operand(first)?;
        let output = Rows::new(input.rows, outputs, &mut self.arena)?;
        product(&input, &mut self.room, Output::Replace(&output, 0));
        Ok((0..input.rows)
            .map(|row| output.row(row).to_vec())
            .collect())
    }

    /// Whether the product is that of `weights`, and the last row's is the same alone.
    pub fn passes(
        &mut self,
        weights: &[f32],
        mut product: impl FnMut(&Operand, &mut Buffer<u32>, Output),
    ) -> Result<bool> {
        let (width, last) = (self.values[0].len(), self.values.len() - 1);
        let together = self.multiply(0, weights.len() / width, &mut product)?;
        let alone = self.multiply(last, weights.len() / width, &mut product)?;
        let is_near = |values: &[f32], weights: &[f32], found: f32| {
            let (mut sum, mut squares) = (0.0, 0.0);
            for (value, weight) in values.iter().zip(weights) {
                sum += value * weight;
                // The inputs' variance.
                squares += weight * weight / 12.0;
            }
            (found - sum).abs() <= TOLERANCE * f32::sqrt(squares)
        };
        Ok(alone[0] == together[last]
            && self.values.iter().zip(&together).all(|(values, found)| {
                (weights.chunks(width).zip(found)).all(|(row, &found)| is_near(values, row, found))
            }))
    }
}
