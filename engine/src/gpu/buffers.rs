//! What the GPU device keeps on the card, all made at load.

use anyhow::{Result, ensure};
use brim_step::Precision;
use bytemuck::Pod;

use super::batch::Batch;
use super::cublas::{Blas, Format};
use super::cuda::{Address, Cuda};
use super::experts::Mixture;
use super::graphs::Graphs;
use super::heads::{LayerCache, layer_caches};
use super::product::Staging;
use crate::device::{Select, Setup, Unusable};

/// A deterministic product always has this many rows, since cuBLAS picks its kernel by shape.
pub const FIXED_ROWS: usize = 128;
/// cuBLAS's fast kernels, and all its FP8 ones, need sizes in multiples of this.
pub const ALIGNED: usize = 16;

#[derive(Clone, Copy)]
pub struct Rows {
    pub address: Address,
    pub format: Format,
    pub width: usize,
    pub stride: usize,
}

impl Rows {
    pub fn new(cuda: &mut Cuda, count: usize, width: usize, format: Format) -> Result<Self> {
        let stride = width.next_multiple_of(ALIGNED);
        Ok(Self {
            address: cuda.allocate(count.next_multiple_of(FIXED_ROWS) * stride * format.bytes())?,
            format,
            width,
            stride,
        })
    }

    pub fn expect(&self, format: Format, width: usize) -> Result<Address> {
        ensure!(
            (self.format, self.width) == (format, width),
            "an operation was given the wrong rows"
        );
        Ok(self.address)
    }

    pub fn row(&self, index: usize) -> Address {
        self.address
            .skip::<u8>(index * self.stride * self.format.bytes())
    }
}

/// Row-major bf16.
pub struct Operand {
    pub address: Address,
    pub width: usize,
    pub rows: usize,
}

#[derive(Clone, Copy, Default)]
pub struct Flops {
    /// For each row that is run, padding or not.
    pub per_row: usize,
    pub per_sample: usize,
    /// For each position that a row attends to, in full layers and in windowed ones.
    pub per_pair: [usize; 2],
    /// On rows that only fill a fixed-size product.
    pub filler: usize,
}

pub struct Gpu {
    // Before `cuda`, so that they are dropped while their memory and stream are still there.
    pub graphs: Graphs,
    pub blas: Blas,
    pub cuda: Cuda,
    pub setup: Setup,
    pub batch: Batch,
    pub caches: Vec<LayerCache>,
    pub mixture: Option<Mixture>,
    /// A product before its activation: a gated one's two halves, or any other in f32. It has room for the widest.
    pub gates: Rows,
    pub staging: Staging,
    pub end_tokens: Address,
    /// Which rows the last norm took, and so the products after it.
    pub selected: Select,
    /// The rows that were last sampled from.
    pub logits: Option<Rows>,
    pub flops: Flops,
}

pub fn upload_new<T: Pod>(cuda: &mut Cuda, values: &[T]) -> Result<Address> {
    let address = cuda.allocate(size_of_val(values))?;
    cuda.upload(address, bytemuck::cast_slice(values))?;
    Ok(address)
}

impl Gpu {
    pub fn new(mut cuda: Cuda, setup: &Setup) -> Result<Self> {
        let (shape, capacity) = (setup.model.shape, setup.capacity);
        ensure!(
            !setup.kv_cache_int8,
            Unusable(
                "the CUDA kernels have no 8-bit KV cache; only the tuned CPU kernels do".into()
            )
        );
        if setup.precision == Precision::Fp8 {
            cuda.card.require(89, "FP8").map_err(Unusable::from)?;
        }
        Ok(Self {
            graphs: match setup.graphs {
                true => Graphs::On(Default::default()),
                false => Graphs::Off,
            },
            blas: Blas::new(&mut cuda, setup.deterministic)?,
            batch: Batch::new(&mut cuda, setup)?,
            caches: layer_caches(&mut cuda, setup)?,
            mixture: (setup
                .model
                .experts()
                .map(|sizes| Mixture::new(&mut cuda, sizes, setup)))
            .transpose()?,
            gates: Rows::new(
                &mut cuda,
                capacity.step_tokens,
                2 * shape.intermediate.max(shape.hidden),
                Format::Bf16,
            )?,
            staging: Staging::new(&mut cuda, setup)?,
            end_tokens: upload_new(&mut cuda, &setup.model.end_tokens)?,
            setup: setup.clone(),
            selected: Select::All,
            logits: None,
            flops: Flops::default(),
            cuda,
        })
    }
}
