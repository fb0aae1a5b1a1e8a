//! Which kernels each matrix takes: exact, in 16-bit pairs or in blocks.

mod choice;
#[cfg(test)]
mod tests;
mod trial;

use anyhow::{Result, bail};
use brim_step::Precision;
use candle_core::Tensor;

use super::InstructionSet;
use super::integer::{BlockPanels, IntegerKernels};
use super::linear::{self, Output};
use super::matrix::{Exact, Order, with_panels};
use super::memory::{Arena, Buffer};
use super::pairs::{PairKernels, PairPanels};
use super::pool::Pool;
use super::rows::{Operand, Rows};
use super::simd::Simd;
use crate::weights::{Blocks, Rounded, Row, Scheme, Weights};
pub use choice::{faster_precision, has_int16};

/// Its parts' outputs follow one another. Neighbours that are stored alike are one part.
pub struct Matrix(Vec<Part>);

enum Part {
    Exact(Exact),
    Pairs(PairPanels),
    Blocks(BlockPanels),
}

impl Part {
    fn outputs(&self) -> usize {
        match self {
            Self::Exact(exact) => with_panels!(exact, |panels| panels.outputs),
            Self::Pairs(panels) => panels.outputs,
            Self::Blocks(panels) => panels.outputs,
        }
    }
}

impl Matrix {
    pub fn outputs(&self) -> usize {
        self.0.iter().map(Part::outputs).sum()
    }

    /// Copies out a token's embedding.
    pub fn read_output<S: Simd>(&self, output: usize, to: &mut [f32]) {
        match &self.0[..] {
            [Part::Exact(exact)] => with_panels!(exact, |all| all.read_output::<S>(output, to)),
            [Part::Blocks(panels)] => panels.read_output(output, to),
            _ => unreachable!("a table is one part, and is never rounded"),
        }
    }
}

/// Rounds with the CPU's own vector instructions.
struct RoundedWith<S>(S, Rounded);

impl<S: Simd> Blocks for RoundedWith<S> {
    fn scheme(&self) -> Scheme {
        self.1.scheme()
    }

    fn dims(&self) -> (usize, usize) {
        self.1.dims()
    }

    fn unpack(&self, output: usize, row: &mut Row) {
        self.0.enter(
            #[inline(always)]
            || self.1.unpack(output, row),
        );
    }
}

pub struct Products<S> {
    simd: S,
    set: InstructionSet,
    /// Each is chosen when it is first needed.
    integer: Option<Box<dyn IntegerKernels>>,
    pairs: Option<Box<dyn PairKernels>>,
}

/// What a product works in. Its memory is touched only if it is needed.
pub struct Room {
    /// A product's input, once it is rounded.
    rounded: Buffer<u32>,
    /// The outputs of a gate and of what it gates, where those two are not stored alike.
    ungated: Rows,
}

impl Room {
    /// For up to this many rows, of inputs and of gated outputs up to this wide.
    pub fn new(rows: usize, width: usize, arena: &mut Arena) -> Result<Self> {
        let words =
            super::integer::input_room(rows, width).max(super::pairs::input_room(rows, width));
        Ok(Self {
            rounded: arena.zeroed(words)?,
            ungated: Rows::new(rows, 2 * width, arena)?,
        })
    }
}

impl<S: Simd> Products<S> {
    pub fn new(simd: S, set: InstructionSet) -> Self {
        Self {
            simd,
            set,
            integer: None,
            pairs: None,
        }
    }

    pub fn integer(&mut self, pool: &mut Pool) -> Result<&dyn IntegerKernels> {
        let kernels = match self.integer.take() {
            Some(kernels) => kernels,
            None => trial::first_right(choice::integer_kernels(self.set), pool)?,
        };
        Ok(&**self.integer.insert(kernels))
    }

    /// `None` if this CPU has none for that precision. A device has only one precision.
    pub fn pairs(
        &mut self,
        precision: Precision,
        pool: &mut Pool,
    ) -> Result<Option<&dyn PairKernels>> {
        let found = match precision {
            Precision::Bf16 => choice::bf16_kernels(self.simd, self.set),
            Precision::Int16 if has_int16(self.set) => choice::int16_kernels(self.set),
            _ => return Ok(None),
        };
        if self.pairs.is_none() {
            self.pairs = Some(trial::first_right(found, pool)?);
        }
        Ok(self.pairs.as_deref())
    }

    /// `precision` is for the dense parts.
    pub fn pack(
        &mut self,
        parts: &[Weights],
        order: Order,
        precision: Precision,
        arena: &mut Arena,
        pool: &mut Pool,
    ) -> Result<Matrix> {
        let is_alike = |a: &Weights, b: &Weights| match (a, b) {
            (Weights::Dense(a), Weights::Dense(b)) => a.dtype() == b.dtype(),
            _ => a.scheme() == b.scheme(),
        };
        let is_split = parts.chunk_by(is_alike).count() > 1;
        let order = if is_split {
            Order::OneAfterAnother
        } else {
            order
        };
        let packed = (parts.chunk_by(is_alike))
            .map(|run| self.pack_alike(run, order, precision, arena, pool));
        packed.collect::<Result<_>>().map(Matrix)
    }

    fn pack_alike(
        &mut self,
        parts: &[Weights],
        order: Order,
        precision: Precision,
        arena: &mut Arena,
        pool: &mut Pool,
    ) -> Result<Part> {
        let (mut dense, mut blocks) = (Vec::<Tensor>::new(), Vec::<&dyn Blocks>::new());
        for part in parts {
            match part {
                Weights::Dense(tensor) => dense.push(tensor.clone()),
                Weights::Blocks(part) => blocks.push(&**part),
            }
        }
        Ok(match precision {
            _ if dense.is_empty() => {
                Part::Blocks(self.integer(pool)?.pack(&blocks, order, arena, pool)?)
            }
            Precision::Int8 | Precision::Int4 => {
                let round = |tensor| Ok(RoundedWith(self.simd, Rounded::new(tensor, precision)?));
                let rounded: Vec<_> = dense.iter().map(round).collect::<Result<_>>()?;
                let blocks: Vec<_> = rounded.iter().map(|part| part as &dyn Blocks).collect();
                let mut panels = self.integer(pool)?.pack(&blocks, order, arena, pool)?;
                panels.favours_speed = true;
                Part::Blocks(panels)
            }
            Precision::Exact | Precision::Bf16 | Precision::Int16 => {
                match self.pairs(precision, pool)? {
                    Some(kernels) => Part::Pairs(kernels.pack(&dense, order, arena, pool)?),
                    None => Part::Exact(Exact::pack::<S>(&dense, order, arena, pool)?),
                }
            }
            Precision::Fp8 => bail!("a CPU has no FP8 arithmetic"),
        })
    }

    /// # Safety
    /// `self` must have packed the matrix, and nothing else may use the output meanwhile.
    pub unsafe fn multiply(
        &self,
        pool: &mut Pool,
        Room {
            rounded: room,
            ungated,
        }: &mut Room,
        input: &Operand,
        matrix: &Matrix,
        output: Output,
    ) {
        const UNPACKED: &str = "another device packed this matrix";
        let s = self.simd;
        let direct = match output {
            Output::Gated(..) if matrix.0.len() > 1 => Output::Replace(ungated, 0),
            _ => output,
        };
        let mut column = 0;
        for part in &matrix.0 {
            let to = direct.shifted(column);
            // SAFETY: passed on to the caller.
            unsafe {
                match part {
                    Part::Exact(exact) => {
                        with_panels!(exact, |all| linear::multiply(s, pool, input, all, to))
                    }
                    Part::Pairs(panels) => (self.pairs.as_ref().expect(UNPACKED))
                        .multiply(pool, input, room, panels, to),
                    Part::Blocks(panels) => (self.integer.as_ref().expect(UNPACKED))
                        .multiply(pool, input, room, panels, to),
                }
            }
            column += part.outputs();
        }
        if let (Output::Gated(output, gating), Output::Replace(ungated, _)) = (output, direct) {
            pool.for_each(input.rows, 4, |_, rows| {
                for row in rows {
                    let ((gates, ups), to) =
                        (ungated.row(row).split_at(output.width), output.row(row));
                    s.enter(
                        #[inline(always)]
                        || {
                            for at in (0..output.width).step_by(S::LANES) {
                                let value =
                                    gating.apply(s, at, s.read(&gates[at..]), s.read(&ups[at..]));
                                // SAFETY: the pool gives each row to one thread.
                                unsafe { s.store(to.at(at), value) };
                            }
                        },
                    );
                }
            });
        }
    }
}
