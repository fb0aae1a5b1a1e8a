//! What the GPU device keeps on the card, all made at load.

use std::collections::HashMap;
use std::ffi::CStr;

use anyhow::{Context, Result};
use brim_step::BLOCK_TOKENS;
use bytemuck::Pod;
use half::bf16;

use super::HEAD_SIZES;
use super::batch::{Batch, TILE_QUERIES};
use super::driver::{Address, Card, Driver};
use super::graphs::Graph;
use super::product::WIDENED_OUTPUTS;
use crate::device::{Select, Setup};
use crate::precision::Precision;

/// Warps of attention that keep one multiprocessor's memory pipe full.
pub const WARPS_PER_MULTIPROCESSOR: usize = 12;
/// There is room for the partial results of this many cardfuls of warps.
pub const WAVES: usize = 8;
/// A deterministic product always has this many rows, since cuBLAS picks its kernel by shape.
pub const FIXED_ROWS: usize = 128;

/// Row-major `[outputs, inputs]` in bf16, or tiles of bytes if it has scales.
pub struct Matrix {
    pub address: Address,
    pub scales: Option<Address>,
    pub outputs: usize,
    pub inputs: usize,
}

/// The stride is padded to the alignment that cuBLAS's fast kernels need.
#[derive(Clone, Copy)]
pub struct Rows {
    pub address: Address,
    pub width: usize,
    pub stride: usize,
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
    /// For each position that a row attends to.
    pub per_pair: usize,
    /// On rows that only fill a fixed-size product.
    pub filler: usize,
}

pub struct Gpu<D: Driver> {
    // Before the driver, so that graphs are dropped while their memory is still there.
    pub graphs: HashMap<usize, Graph<(D::Graph, Flops)>>,
    pub driver: D,
    pub card: Card,
    pub setup: Setup,
    pub deterministic: bool,
    pub batch: Batch,
    pub kv: Address,
    /// Numbers in one layer's KV.
    pub layer_len: usize,
    pub attention: &'static CStr,
    pub partials: Address,
    /// A gated product's two halves, before the activation.
    pub gates: Rows,
    /// Part of an 8-bit matrix, in bf16.
    pub widened: Address,
    /// Then as many zeros, for layers that are not rotated.
    pub frequencies: Address,
    pub end_tokens: Address,
    /// Which rows the last norm took, and so the products after it.
    pub selected: Select,
    pub flops: Flops,
}

pub fn upload_new<T: Pod>(driver: &mut impl Driver, values: &[T]) -> Result<Address> {
    let address = driver.allocate(size_of_val(values))?;
    driver.upload(address, bytemuck::cast_slice(values))?;
    Ok(address)
}

pub fn new_rows(driver: &mut impl Driver, count: usize, width: usize) -> Result<Rows> {
    let stride = width.next_multiple_of(16);
    let address =
        driver.allocate(count.next_multiple_of(FIXED_ROWS) * stride * size_of::<f32>())?;
    Ok(Rows {
        address,
        width,
        stride,
    })
}

impl<D: Driver> Gpu<D> {
    pub fn new(mut driver: D, setup: &Setup, deterministic: bool) -> Result<Self> {
        let (shape, capacity) = (setup.model.shape, setup.capacity);
        let (_, attention) = *(HEAD_SIZES.iter().find(|(size, _)| *size == shape.head_size))
            .with_context(|| {
                let sizes = HEAD_SIZES.map(|(size, _)| size);
                format!(
                    "head_dim is {}; on a GPU brim supports {sizes:?}",
                    shape.head_size
                )
            })?;
        let card = driver.card()?;
        let layer_len =
            (capacity.kv_blocks + 1) * shape.kv_heads * 2 * BLOCK_TOKENS * shape.head_size;
        let partial_len = TILE_QUERIES * (shape.head_size + 2);
        Ok(Self {
            graphs: HashMap::new(),
            batch: Batch::new(&mut driver, setup)?,
            kv: (driver.allocate(shape.layers * layer_len * size_of::<bf16>()))
                .context("can't make the KV pool; lower engine.kv_cache_mib")?,
            partials: driver.allocate(
                card.multiprocessors
                    * WARPS_PER_MULTIPROCESSOR
                    * WAVES
                    * partial_len
                    * size_of::<f32>(),
            )?,
            gates: new_rows(&mut driver, capacity.step_tokens, 2 * shape.intermediate)?,
            widened: match setup.precision {
                Precision::Exact => Address::default(),
                Precision::Int8 => driver.allocate(
                    WIDENED_OUTPUTS
                        * shape
                            .hidden
                            .max(shape.intermediate)
                            .max(shape.heads * shape.head_size)
                        * size_of::<bf16>(),
                )?,
            },
            frequencies: upload_new(
                &mut driver,
                &[
                    setup.model.rotary.frequencies(shape.head_size),
                    vec![0.0; shape.head_size / 2],
                ]
                .concat(),
            )?,
            end_tokens: upload_new(&mut driver, &setup.model.end_tokens)?,
            setup: setup.clone(),
            selected: Select::All,
            flops: Flops::default(),
            driver,
            card,
            deterministic,
            layer_len,
            attention,
        })
    }
}
