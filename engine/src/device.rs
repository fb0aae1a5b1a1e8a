//! The operations that a device gives the model.
//!
//! Every buffer is made once, at load. Operations work on the rows of the current step.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use brim_step::{Capacity, DeviceInfo, ModelShape, Precision, Sampled};
use candle_core::{Storage, Tensor, WithDType};

use crate::model::Model;
use crate::validate::ValidStep;
use crate::weights::{ExpertWeights, Scheme, Weights};

/// What a device sizes its buffers from.
#[derive(Clone, Debug)]
pub struct Setup {
    pub model: Model,
    pub capacity: Capacity,
    pub precision: Precision,
    /// Keys and values are kept as bytes, with a scale for each head.
    pub kv_cache_int8: bool,
    pub deterministic: bool,
    /// Whether [`Device::serve`] may record its pass and replay it.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub graphs: bool,
}

/// Bytes of memory that a model could take.
#[derive(Clone, Copy)]
pub enum Free {
    Gpu(usize),
    Host(usize),
}

impl Free {
    /// Within the container's limit, if there is one.
    pub fn on_host() -> Self {
        let mut system = sysinfo::System::new();
        system.refresh_memory();
        let allowed = system.cgroup_limits().map_or(u64::MAX, |limits| {
            limits.total_memory.saturating_sub(limits.rss)
        });
        let known = Some(system.available_memory()).filter(|&bytes| bytes > 0);
        Self::Host(known.unwrap_or(u64::MAX).min(allowed) as usize)
    }
}

/// Why some kernels can't serve on a device. Unlike any other error, it lets the next ones try.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unusable(pub String);

impl From<anyhow::Error> for Unusable {
    fn from(error: anyhow::Error) -> Self {
        Self(format!("{error:#}"))
    }
}

/// Which of the step's rows an operation takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Select {
    All,
    /// Those that a token is chosen after.
    Sampled,
}

/// What a row is looked up by, in a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lookup {
    Token,
    Position,
    TokenType,
}

/// What follows the bias in [`Device::activated_linear`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Function {
    /// The exact form, with erf.
    Gelu,
    Tanh,
}

/// The vectors of a layer norm.
pub struct LayerNorm<G> {
    /// Added before it: the bias of the last product.
    pub shift: G,
    pub gains: G,
    pub biases: G,
}

/// What a product does to its output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Write {
    Replace,
    Add,
}

/// What [`Device::gate`] makes of its gates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gate {
    Sigmoid,
    /// The model's own.
    Activation,
}

/// The vectors of a Gated DeltaNet layer.
pub struct Recurrence<G> {
    /// `[position, channel]`, oldest position first.
    pub convolution: G,
    /// For each value head. Its state decays by `exp(-rate * softplus(input + bias))`.
    pub decay_rates: G,
    pub decay_biases: G,
    /// Of the norm on each head's output.
    pub gains: G,
}

#[derive(Default)]
pub struct Executed {
    pub elapsed: Duration,
    pub stalled: Duration,
    pub starved: Duration,
    pub flops: u64,
    pub padding_flops: u64,
    pub experts: u64,
}

/// A step's operations, in order. A device may run it more than once.
pub trait Pass<D>: FnMut(&mut D) -> Result<()> + Send {}
impl<D, F: FnMut(&mut D) -> Result<()> + Send> Pass<D> for F {}

pub trait Device: Sized + Send + 'static {
    /// A weight matrix, in whatever form the device multiplies fastest.
    type Matrix: Send + Sync;
    /// A vector of weights: a norm's gains, or a bias.
    type Gains: Send + Sync;
    /// Of one layer.
    type Experts: Send + Sync;
    type Rows: Send;
    /// Rows in the form that the device's products take as input.
    type Operand: Send;

    /// Names the device and measures its ceilings. Called before the weights take their memory.
    fn describe(&mut self) -> Result<DeviceInfo>;

    /// Loads a matrix that is never rounded, such as the embedding table or a router. The table can also
    /// be the output head, if it is in blocks or the precision is exact.
    fn table(&mut self, table: Weights) -> Result<Self::Matrix>;
    /// One matrix from parts whose outputs follow one another. Their schemes may differ.
    fn matrix(&mut self, parts: &[Weights]) -> Result<Self::Matrix>;
    /// The pair of matrices that [`Device::gated_linear`] takes.
    fn gated_matrix(&mut self, gate: Weights, up: Weights) -> Result<Self::Matrix>;
    fn experts(&mut self, weights: ExpertWeights) -> Result<Self::Experts>;
    fn gains(&mut self, weights: &Tensor) -> Result<Self::Gains>;
    /// In f32.
    fn rows(&mut self, count: usize, width: usize) -> Result<Self::Rows>;
    /// For queries, keys and values, which a device may keep in 16 bits.
    fn head_rows(&mut self, count: usize, width: usize) -> Result<Self::Rows> {
        self.rows(count, width)
    }
    fn operand(&mut self, width: usize) -> Result<Self::Operand>;

    /// Makes `step` the current step, and runs `pass` on it.
    fn run(&mut self, step: ValidStep, pass: impl Pass<Self>) -> Result<Executed>;
    /// The same, for a pass that is the same at every call and reads nothing back, so that it can be
    /// recorded. It calls `meanwhile` if the host would otherwise only wait for the device.
    fn serve(
        &mut self,
        step: ValidStep,
        pass: impl Pass<Self>,
        _meanwhile: &mut dyn FnMut(),
    ) -> Result<Executed> {
        self.run(step, pass)
    }
    /// Whether graphs have worked so far, or why they were given up. `None` if it never used them.
    fn graphs(&self) -> Option<Result<(), String>> {
        None
    }

    /// The table must have a row for each token, for each position of the context or for both token types.
    fn embed(
        &mut self,
        by: Lookup,
        table: &Self::Matrix,
        write: Write,
        output: &mut Self::Rows,
    ) -> Result<()>;
    /// Norms the rows in place, and copies them.
    fn layer_norm(
        &mut self,
        norm: &LayerNorm<Self::Gains>,
        rows: &mut Self::Rows,
        output: &mut Self::Operand,
    ) -> Result<()>;
    /// One row for each sampled row: the mean of the rows that the model pools. Both outputs get the same.
    fn pool(
        &mut self,
        input: &Self::Rows,
        outputs: (&mut Self::Rows, &mut Self::Operand),
    ) -> Result<()>;
    /// RMS norm.
    fn norm(
        &mut self,
        select: Select,
        input: &Self::Rows,
        gains: &Self::Gains,
        output: &mut Self::Operand,
    ) -> Result<()>;
    /// RMS norm of each run of `group` numbers, which is how many gains there are.
    fn norm_rows(
        &mut self,
        input: &Self::Rows,
        gains: (&Self::Gains, usize),
        write: Write,
        output: &mut Self::Rows,
    ) -> Result<()>;
    /// Copies these columns.
    fn take(
        &mut self,
        input: &Self::Rows,
        columns: Range<usize>,
        output: &mut Self::Operand,
    ) -> Result<()>;
    /// `rows * scale + bias`.
    fn scale_and_bias(
        &mut self,
        scale: f32,
        bias: Option<&Self::Gains>,
        rows: &mut Self::Rows,
    ) -> Result<()>;
    /// Multiplies each value by its gate. A row of one gate is for all of the row's values.
    fn gate(&mut self, gate: Gate, gates: &Self::Rows, values: &mut Self::Operand) -> Result<()>;
    /// The output may be wider than the matrix has outputs. The rest of each row is then undefined.
    fn linear(
        &mut self,
        input: &Self::Operand,
        matrix: &Self::Matrix,
        write: Write,
        output: &mut Self::Rows,
    ) -> Result<()>;
    /// The model's activation of `input × gate` and `input × up`.
    fn gated_linear(
        &mut self,
        input: &Self::Operand,
        matrix: &Self::Matrix,
        output: &mut Self::Operand,
    ) -> Result<()>;
    /// `function(input × matrix + bias)`.
    fn activated_linear(
        &mut self,
        input: &Self::Operand,
        weights: (&Self::Matrix, &Self::Gains),
        function: Function,
        output: &mut Self::Operand,
    ) -> Result<()>;
    /// Sends each row to the experts that `scores` picks for it, and sums their weighted outputs, best first.
    fn mix_experts(
        &mut self,
        input: &Self::Operand,
        scores: &Self::Rows,
        experts: &Self::Experts,
        write: Write,
        output: &mut Self::Rows,
    ) -> Result<()>;
    /// Adds `bias`, copies keys that are also values, and then gives heads their RMS norm, as the layer
    /// has it. `norms` holds one head's gains for queries, for keys and for values.
    fn adjust_heads(
        &mut self,
        layer: usize,
        bias: Option<&Self::Gains>,
        norms: Option<&Self::Gains>,
        qkv: &mut Self::Rows,
    ) -> Result<()>;
    /// Rotates and scales the queries in place, and stores the rotated keys and the values in the KV blocks.
    fn rotate_and_store(&mut self, layer: usize, qkv: &mut Self::Rows) -> Result<()>;
    /// Attention of each row's queries over its sequence's KV blocks. It is causal, but in an encoder.
    fn attend(
        &mut self,
        layer: usize,
        qkv: &Self::Rows,
        sinks: Option<&Self::Gains>,
        output: &mut Self::Operand,
    ) -> Result<()>;
    /// A Gated DeltaNet layer between its products, one position after another, with the step's saves.
    /// `projected` holds queries, keys, values and gates, and may be overwritten. `controls` holds each
    /// value head's input to the strength of its update, and then each one's input to its decay.
    fn recur(
        &mut self,
        layer: usize,
        weights: &Recurrence<Self::Gains>,
        rows: (&mut Self::Rows, &Self::Rows),
        output: &mut Self::Operand,
    ) -> Result<()>;
    /// `cap * tanh(logit / cap)`, for the sampled rows.
    fn cap(&mut self, cap: f32, logits: &mut Self::Rows) -> Result<()>;
    /// Chooses a token from each row of logits, which it may overwrite.
    fn sample(&mut self, logits: &mut Self::Rows) -> Result<()>;

    /// Appends the tokens that the last step sampled.
    fn take_sampled(&mut self, sampled: &mut Vec<Option<Sampled>>) -> Result<()>;
    /// Copies out the first `count` rows.
    fn read(&mut self, rows: &Self::Rows, count: usize) -> Result<Vec<f32>>;
}

/// Hardware and one kind of kernels for it, before any model is loaded.
pub trait Platform {
    type Device: Device;

    fn open(&self, setup: &Setup) -> Result<Self::Device>;
    /// The error, relative to the largest value, that its exact arithmetic stays within.
    fn tolerance(&self) -> f32;
    /// For a model's weights, buffers and KV pool.
    fn free_memory(&self, shape: &ModelShape) -> Free;
    /// The size of one dense weight in memory, rounded up, given its size in the checkpoint.
    fn weight_bytes(&self, precision: Precision, saved: usize) -> usize;
    /// Whether it can keep keys and values in f32, and is exact enough otherwise for that to matter.
    fn has_f32_cache(&self) -> bool {
        false
    }
    /// The bits that one weight in such blocks takes in memory, with its share of the scales.
    fn block_bits(&self, scheme: &Scheme) -> f64 {
        scheme.bits_per_weight()
    }
}

/// A job that is generic over a platform whose type is known only at run time.
pub trait WithPlatform {
    type Output;

    fn call(&self, platform: &impl Platform) -> Result<Self::Output>;
}

/// `amount` for each second of the quickest of several rounds: noise only ever makes one slower.
pub fn best_rate(amount: usize, mut round: impl FnMut() -> Result<()>) -> Result<f64> {
    const ROUNDS: usize = 6;
    // To outlast a neighbour's burst.
    const LEAST_TIME: Duration = Duration::from_millis(150);
    let (began, mut best) = (Instant::now(), 0.0_f64);
    for _ in (0..).take_while(|&round| round < ROUNDS || began.elapsed() < LEAST_TIME) {
        let start = Instant::now();
        round()?;
        best = best.max(amount as f64 / start.elapsed().as_secs_f64());
    }
    Ok(best)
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
