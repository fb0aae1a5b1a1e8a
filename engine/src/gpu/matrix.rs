//! Matrices on the card, and how they get there.

use anyhow::{Result, ensure};
use brim_step::Precision;
use candle_core::{DType, Tensor};
use half::bf16;

use super::blocks::Layout;
use super::buffers::{ALIGNED, Gpu};
use super::cuda::Address;
use crate::device::with_values;
use crate::weights::{Weights, round};

/// `[outputs, inputs]`, with zeros after the last output up to a multiple of [`ALIGNED`].
pub struct Matrix {
    /// Each is stored differently from the one before it, and takes a product of its own.
    pub parts: Vec<Part>,
    pub outputs: usize,
    pub inputs: usize,
}

pub struct Part {
    pub address: Address,
    pub storage: Storage,
    pub outputs: usize,
}

#[derive(Clone, Copy)]
pub enum Storage {
    Bf16,
    /// As `kernels/fp8.cuh` lays it out.
    Fp8 {
        scales: Address,
    },
    Blocks(Layout),
}

impl Gpu {
    pub fn upload_matrix(&mut self, parts: &[Weights], precision: Precision) -> Result<Matrix> {
        let inputs = parts[0].dims()?.1;
        let rounded = parts.iter().map(|part| match (part, precision) {
            (Weights::Dense(tensor), Precision::Int8 | Precision::Int4) => round(tensor, precision),
            _ => Ok(part.clone()),
        });
        let parts = rounded.collect::<Result<Vec<_>>>()?;
        for (index, part) in parts.iter().enumerate() {
            let dims = part.dims()?;
            ensure!(
                dims.1 == inputs && (dims.0 % ALIGNED == 0 || index + 1 == parts.len()),
                "a matrix of {inputs} inputs can't have a part of size {dims:?}"
            );
        }
        // An FP8 product writes whole rows, so beside blocks a dense part stays exact.
        let in_fp8 = precision == Precision::Fp8 && parts.iter().all(|p| p.scheme().is_none());
        let runs = parts.chunk_by(|one, next| one.scheme() == next.scheme());
        let parts = runs.map(|run| self.upload_part(run, inputs, in_fp8));
        let parts = parts.collect::<Result<Vec<_>>>()?;
        Ok(Matrix {
            outputs: parts.iter().map(|part| part.outputs).sum(),
            parts,
            inputs,
        })
    }

    /// From weights that are all dense, or all of one scheme.
    fn upload_part(&mut self, run: &[Weights], inputs: usize, in_fp8: bool) -> Result<Part> {
        let outputs: usize = (run.iter().map(|w| Ok(w.dims()?.0))).sum::<Result<_>>()?;
        let rows = outputs.next_multiple_of(ALIGNED);
        let layout = run[0].scheme().map(|scheme| Layout::new(scheme, inputs));
        let mut address = self.cuda.allocate(match layout {
            Some(layout) => layout.bytes(rows),
            None => rows * inputs * size_of::<bf16>(),
        })?;
        let mut next = address;
        for weights in run {
            next = next.skip::<u8>(match weights {
                Weights::Dense(tensor) => self.upload_dense(next, tensor)?,
                Weights::Blocks(blocks) => {
                    let bands = Layout::new(blocks.scheme(), inputs).pack(&**blocks);
                    self.cuda.upload(next, &bands)?;
                    bands.len()
                }
            });
        }
        let storage = match layout {
            Some(layout) => {
                self.staging.allow_widening(&mut self.cuda, &self.setup)?;
                Storage::Blocks(layout)
            }
            // Rounded on the card, as inputs are.
            None if in_fp8 => {
                let exact = std::mem::replace(&mut address, self.cuda.allocate(rows * inputs)?);
                let scales = self.cuda.allocate(rows * size_of::<f32>())?;
                // SAFETY: all three were just sized for these rows.
                unsafe { self.quantise_rows(exact, [rows, inputs], (address, scales))? };
                self.cuda.free(exact)?;
                Storage::Fp8 { scales }
            }
            None => Storage::Bf16,
        };
        Ok(Part {
            address,
            storage,
            outputs,
        })
    }

    /// Gives the bytes that it wrote.
    fn upload_dense(&mut self, to: Address, tensor: &Tensor) -> Result<usize> {
        with_values(
            &[tensor.to_dtype(DType::BF16)?],
            |values: &[&[bf16]]| {
                self.cuda.upload(to, bytemuck::cast_slice(values[0]))?;
                Ok(size_of_val(values[0]))
            },
        )
    }
}
