//! The operations that a device gives the model.
//!
//! Every buffer is made once, at load. Operations work in place on the rows of the current step.

use std::time::Duration;

use anyhow::{Result, bail};
use brim_step::{Capacity, DeviceInfo, Sampled, Step};
use candle_core::{Storage, Tensor, WithDType};

use crate::checkpoint::Model;
use crate::precision::Precision;

/// What a device sizes its buffers from.
#[derive(Clone, Debug)]
pub struct Setup {
    pub model: Model,
    pub capacity: Capacity,
    pub precision: Precision,
    /// Whether every step runs the same pass, which reads nothing back, so that it can be recorded.
    #[cfg_attr(not(any(feature = "cuda", feature = "emulator")), allow(dead_code))]
    pub may_replay: bool,
}

/// Which of the step's rows an operation takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Select {
    All,
    /// Those that a token is chosen after.
    Sampled,
}

/// What a product does to its output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Write {
    Replace,
    Add,
}

#[derive(Default)]
pub struct Executed {
    pub elapsed: Duration,
    pub stalled: Duration,
    pub starved: Duration,
    pub flops: u64,
    pub padding_flops: u64,
}

pub trait Device: Sized + Send + 'static {
    /// A weight matrix, in whatever form the device multiplies fastest.
    type Matrix: Send;
    /// A norm's weights.
    type Gains: Send;
    /// Rows of f32.
    type Rows: Send;
    /// Rows in the form that the device's products take as input.
    type Operand: Send;

    /// The error, relative to the largest value, that this device's arithmetic stays within.
    const TOLERANCE: f32;
    /// The size of an exact weight, unless the device keeps the checkpoint's own type.
    const WEIGHT_BYTES: Option<usize> = None;

    /// Names the device and measures its ceilings. Called before the weights take their memory.
    fn describe(&mut self) -> Result<DeviceInfo>;

    /// The embedding, which keeps its precision. As long as that is exact, it is also a matrix.
    fn table(&mut self, table: Tensor) -> Result<Self::Matrix>;
    /// One matrix from `[outputs, inputs]` tensors, whose outputs follow one another.
    fn matrix(&mut self, parts: &[Tensor]) -> Result<Self::Matrix>;
    /// The pair of matrices that [`Device::gated_linear`] takes.
    fn gated_matrix(&mut self, gate: Tensor, up: Tensor) -> Result<Self::Matrix>;
    fn gains(&mut self, weights: &Tensor) -> Result<Self::Gains>;
    fn rows(&mut self, count: usize, width: usize) -> Result<Self::Rows>;
    fn operand(&mut self, width: usize) -> Result<Self::Operand>;

    /// Makes `step`, which has been validated, the current step, and runs `pass` on it.
    fn run(&mut self, step: &Step, pass: impl FnOnce(&mut Self) -> Result<()>) -> Result<Executed>;

    fn embed(&mut self, table: &Self::Matrix, output: &mut Self::Rows) -> Result<()>;
    /// RMS norm.
    fn norm(
        &mut self,
        select: Select,
        input: &Self::Rows,
        gains: &Self::Gains,
        output: &mut Self::Operand,
    ) -> Result<()>;
    fn linear(
        &mut self,
        input: &Self::Operand,
        matrix: &Self::Matrix,
        write: Write,
        output: &mut Self::Rows,
    ) -> Result<()>;
    /// `silu(input × gate) * (input × up)`.
    fn gated_linear(
        &mut self,
        input: &Self::Operand,
        matrix: &Self::Matrix,
        output: &mut Self::Operand,
    ) -> Result<()>;
    /// Adds `bias`, and then gives each query and key head an RMS norm. `norms` holds one head's
    /// gains for queries, and then for keys.
    fn adjust_heads(
        &mut self,
        bias: Option<&Self::Gains>,
        norms: Option<&Self::Gains>,
        qkv: &mut Self::Rows,
    ) -> Result<()>;
    /// Rotates the queries in place, and stores the rotated keys and the values in the KV blocks.
    fn rotate_and_store(&mut self, layer: usize, qkv: &mut Self::Rows) -> Result<()>;
    /// Causal attention of each row's queries over its sequence's KV blocks.
    fn attend(&mut self, layer: usize, qkv: &Self::Rows, output: &mut Self::Operand) -> Result<()>;
    /// Chooses a token from each row of logits, which it may overwrite.
    fn sample(&mut self, logits: &mut Self::Rows) -> Result<()>;

    /// Appends the tokens that the last step sampled.
    fn take_sampled(&mut self, sampled: &mut Vec<Option<Sampled>>) -> Result<()>;
    /// Copies out the first `count` rows.
    fn read(&mut self, rows: &Self::Rows, count: usize) -> Result<Vec<f32>>;
}

/// A job that is generic over a device whose type is known only at run time.
pub trait WithDevice {
    type Output;

    /// `free_bytes` is given for a device with memory of its own.
    fn call<D: Device>(
        self,
        open: impl Fn(&Setup) -> Result<D>,
        free_bytes: Option<usize>,
    ) -> Result<Self::Output>;
}

/// Lends out the numbers of host tensors, with no copy.
pub fn with_values<T: WithDType, R>(
    tensors: &[Tensor],
    borrower: impl FnOnce(&[&[T]]) -> Result<R>,
) -> Result<R> {
    let storages: Vec<_> = tensors.iter().map(Tensor::storage_and_layout).collect();
    let mut values = Vec::new();
    for (storage, layout) in &storages {
        let (Storage::Cpu(storage), Some((start, end))) = (&**storage, layout.contiguous_offsets())
        else {
            bail!("weights must be contiguous and in host memory");
        };
        values.push(&storage.as_slice::<T>()?[start..end]);
    }
    borrower(&values)
}
