//! The GPU as a [`Device`]: each operation is a launch or two, over any [`Driver`].

use std::ffi::CStr;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;
use brim_step::{DeviceInfo, DeviceKind, Sampled, Step};
use candle_core::{DType, Tensor};
use half::bf16;

use super::batch::{TILE_QUERIES, Tile};
use super::buffers::{
    FIXED_ROWS, Flops, Gpu, Matrix, Operand, Rows, WARPS_PER_MULTIPROCESSOR, WAVES, new_rows,
    upload_new,
};
use super::driver::{Address, Driver, Launch};
use super::graphs::{Graph, bucket};
use super::probe;
use crate::device::{Device, Executed, Select, Write};
use crate::precision::Precision;

const THREADS: usize = 256;
/// These two are fixed in the kernels.
const ATTENTION_WARPS: usize = 4;
const SAMPLE_THREADS: usize = 1024;
const MOST_SPLITS: usize = 64;

impl<D: Driver> Gpu<D> {
    fn row_count(&self) -> usize {
        self.batch.rows.list.len()
    }

    fn layer_kv(&self, layer: usize) -> Address {
        self.kv.skip::<bf16>(layer * self.layer_len)
    }

    /// Launches one block for each row and each `THREADS` of its items.
    fn by_row(kernel: &'static CStr, rows: usize, items: usize) -> Launch {
        Launch {
            kernel,
            grid: [rows, items.div_ceil(THREADS), 1],
            threads: THREADS,
        }
    }

    /// Attention for a run of tiles. Each is split among enough warps to fill the card, and a long
    /// one among up to `waves` times as many, so that it doesn't hold up the step.
    fn attend_tiles(
        &mut self,
        tiles: Range<usize>,
        waves: usize,
        layer: usize,
        qkv: &Rows,
        output: Address,
    ) -> Result<()> {
        if tiles.is_empty() {
            return Ok(());
        }
        let (shape, batch, count) = (&self.setup.model.shape, &self.batch, tiles.len());
        let warps = if self.deterministic {
            0
        } else {
            self.card.multiprocessors * WARPS_PER_MULTIPROCESSOR
        };
        let [fewest, most] = [1, waves]
            .map(|waves| (waves * warps / (count * shape.kv_heads)).clamp(1, MOST_SPLITS));
        let queries = if tiles.end <= batch.decode_tiles {
            shape.heads / shape.kv_heads
        } else {
            TILE_QUERIES
        };
        let arguments = [
            batch.rows.address.into(),
            batch.tiles.address.skip::<Tile>(tiles.start).into(),
            batch.blocks.address.into(),
            qkv.address.into(),
            self.layer_kv(layer).into(),
            count.into(),
            fewest.into(),
            most.into(),
            shape.heads.into(),
            batch.window.into(),
            self.partials.into(),
            output.into(),
            shape.head_size.into(),
        ];
        let grid = [(count * most).div_ceil(ATTENTION_WARPS), shape.kv_heads, 1];
        self.driver.launch(
            Launch {
                kernel: self.attention,
                grid,
                threads: 32 * ATTENTION_WARPS,
            },
            &arguments[..12],
        )?;
        if most > 1 {
            let grid = [count, shape.kv_heads, queries.min(TILE_QUERIES)];
            self.driver.launch(
                Launch {
                    kernel: c"merge_splits",
                    grid,
                    threads: shape.head_size.next_multiple_of(32),
                },
                &arguments,
            )?;
        }
        Ok(())
    }
}

impl<D: Driver> Device for Gpu<D> {
    type Matrix = Matrix;
    type Gains = Address;
    type Rows = Rows;
    type Operand = Operand;

    /// Set by bf16's eight bits, in each product's input and in the KV cache.
    const TOLERANCE: f32 = 2e-2;
    const WEIGHT_BYTES: Option<usize> = Some(size_of::<bf16>());

    fn describe(&mut self) -> Result<DeviceInfo> {
        Ok(DeviceInfo {
            name: self.card.name.clone(),
            kind: DeviceKind::Gpu {
                uuid: self.card.uuid.clone(),
            },
            measured: probe::measure(&mut self.driver, &self.card)?,
            rated: probe::rated(&self.card.name),
        })
    }

    fn table(&mut self, table: Tensor) -> Result<Matrix> {
        self.upload_exact(&[table])
    }

    fn matrix(&mut self, parts: &[Tensor]) -> Result<Matrix> {
        match self.setup.precision {
            Precision::Exact => self.upload_exact(parts),
            Precision::Int8 => self.upload_bytes(parts),
        }
    }

    fn gated_matrix(&mut self, gate: Tensor, up: Tensor) -> Result<Matrix> {
        self.matrix(&[gate, up])
    }

    fn gains(&mut self, weights: &Tensor) -> Result<Address> {
        upload_new(
            &mut self.driver,
            &weights.to_dtype(DType::F32)?.to_vec1::<f32>()?,
        )
    }

    fn rows(&mut self, count: usize, width: usize) -> Result<Rows> {
        new_rows(&mut self.driver, count, width)
    }

    fn operand(&mut self, width: usize) -> Result<Operand> {
        let rows = self.setup.capacity.step_tokens.next_multiple_of(FIXED_ROWS);
        let address = self.driver.allocate(rows * width * size_of::<bf16>())?;
        Ok(Operand {
            address,
            width,
            rows: 0,
        })
    }

    fn run(&mut self, step: &Step, pass: impl FnOnce(&mut Self) -> Result<()>) -> Result<Executed> {
        let preparing = Instant::now();
        let size =
            bucket(step, self.setup.capacity.step_sequences).filter(|_| self.setup.may_replay);
        self.batch
            .lay_out(step, size.map_or(0, |size| size - step.tokens.len()));
        self.flops = Flops::default();
        let mut pass = Some(pass);
        if let Some(size) = size
            && let Some(Graph::Warm) = self.graphs.get(&size)
            && let Some(pass) = pass.take()
        {
            self.driver.begin_capture()?;
            let (passed, graph) = (pass(self), self.driver.end_capture());
            self.graphs
                .insert(size, Graph::Captured((passed.and(graph)?, self.flops)));
        }
        let stalled = preparing.elapsed();

        self.driver.start_clock()?;
        self.batch.upload(&mut self.driver)?;
        if let Some(Graph::Captured((graph, flops))) = size.and_then(|size| self.graphs.get(&size))
        {
            self.flops = *flops;
            self.driver.replay(graph)?;
        } else if let Some(pass) = pass {
            pass(self)?;
            self.graphs.extend(size.map(|size| (size, Graph::Warm)));
        }
        self.batch.download_choices(&mut self.driver)?;

        let (batch, flops) = (&self.batch, self.flops);
        let own = flops.per_row * step.tokens.len()
            + flops.per_sample * batch.choices.list.len()
            + flops.per_pair * batch.pairs;
        let padding = (flops.per_row + flops.per_sample + flops.per_pair) * batch.padding;
        Ok(Executed {
            elapsed: self.driver.time()?,
            stalled,
            starved: Duration::ZERO,
            flops: own as u64,
            padding_flops: (padding + flops.filler) as u64,
        })
    }

    fn embed(&mut self, table: &Matrix, output: &mut Rows) -> Result<()> {
        self.driver.launch(
            Self::by_row(c"embed", self.row_count(), 1),
            &[
                self.batch.rows.address.into(),
                table.address.into(),
                table.inputs.into(),
                output.address.into(),
            ],
        )
    }

    fn norm(
        &mut self,
        select: Select,
        input: &Rows,
        gains: &Address,
        output: &mut Operand,
    ) -> Result<()> {
        let samplers;
        (output.rows, samplers) = match select {
            Select::All => (self.row_count(), Address::default()),
            Select::Sampled => (self.batch.samplers.list.len(), self.batch.samplers.address),
        };
        self.selected = select;
        if output.rows == 0 {
            return Ok(());
        }
        let epsilon = self.setup.model.norm_epsilon;
        // One read for each thread where it can: with few rows, this kernel is all latency.
        let threads = (input.width / 4).next_multiple_of(32).min(1024);
        self.driver.launch(
            Launch {
                kernel: c"rms_norm",
                grid: [output.rows, 1, 1],
                threads,
            },
            &[
                input.address.into(),
                samplers.into(),
                (*gains).into(),
                input.width.into(),
                epsilon.into(),
                output.address.into(),
            ],
        )
    }

    fn linear(
        &mut self,
        input: &Operand,
        matrix: &Matrix,
        write: Write,
        output: &mut Rows,
    ) -> Result<()> {
        self.multiply(input, matrix, write, *output)
    }

    fn gated_linear(
        &mut self,
        input: &Operand,
        matrix: &Matrix,
        output: &mut Operand,
    ) -> Result<()> {
        self.multiply(input, matrix, Write::Replace, self.gates)?;
        output.rows = input.rows;
        self.driver.launch(
            Self::by_row(c"gate", output.rows, output.width / 4),
            &[
                self.gates.address.into(),
                output.width.into(),
                output.address.into(),
            ],
        )
    }

    fn adjust_heads(
        &mut self,
        bias: Option<&Address>,
        norms: Option<&Address>,
        qkv: &mut Rows,
    ) -> Result<()> {
        let shape = &self.setup.model.shape;
        let arguments = [
            bias.copied().unwrap_or_default().into(),
            norms.copied().unwrap_or_default().into(),
            shape.heads.into(),
            shape.kv_heads.into(),
            shape.head_size.into(),
            self.setup.model.norm_epsilon.into(),
            qkv.address.into(),
        ];
        let grid = [self.row_count(), shape.heads + 2 * shape.kv_heads, 1];
        self.driver.launch(
            Launch {
                kernel: c"adjust_heads",
                grid,
                threads: 32,
            },
            &arguments,
        )
    }

    fn rotate_and_store(&mut self, layer: usize, qkv: &mut Rows) -> Result<()> {
        let shape = &self.setup.model.shape;
        let arguments = [
            self.batch.rows.address.into(),
            self.frequencies
                .skip::<f32>(
                    usize::from(self.setup.model.unrotated_layers.contains(&layer))
                        * shape.head_size
                        / 2,
                )
                .into(),
            shape.heads.into(),
            shape.kv_heads.into(),
            shape.head_size.into(),
            qkv.address.into(),
            self.layer_kv(layer).into(),
        ];
        self.driver.launch(
            Self::by_row(c"rotate_and_store", self.row_count(), qkv.width / 2),
            &arguments,
        )
    }

    fn attend(&mut self, layer: usize, qkv: &Rows, output: &mut Operand) -> Result<()> {
        output.rows = self.row_count();
        self.flops.per_pair += 4 * output.width;
        let (decodes, all) = (self.batch.decode_tiles, self.batch.tiles.list.len());
        self.attend_tiles(0..decodes, WAVES, layer, qkv, output.address)?;
        self.attend_tiles(decodes..all, 1, layer, qkv, output.address)
    }

    fn sample(&mut self, logits: &mut Rows) -> Result<()> {
        let rows = self.batch.samplers.list.len();
        if rows == 0 {
            return Ok(());
        }
        let arguments = [
            self.batch.samplers.address.into(),
            logits.address.into(),
            logits.stride.into(),
            logits.width.into(),
            self.end_tokens.into(),
            self.setup.model.end_tokens.len().into(),
            self.batch.adjustments.address.into(),
            self.batch.masks.address.into(),
            self.batch.choices.address.into(),
        ];
        self.driver.launch(
            Launch {
                kernel: c"sample",
                grid: [rows, 1, 1],
                threads: SAMPLE_THREADS,
            },
            &arguments,
        )
    }

    fn take_sampled(&mut self, sampled: &mut Vec<Option<Sampled>>) -> Result<()> {
        sampled.extend(self.batch.sampled());
        Ok(())
    }

    fn read(&mut self, rows: &Rows, count: usize) -> Result<Vec<f32>> {
        let mut values = vec![0.0_f32; count * rows.stride];
        self.driver
            .download(rows.address, bytemuck::cast_slice_mut(&mut values))?;
        Ok(values
            .chunks(rows.stride)
            .flat_map(|row| &row[..rows.width])
            .copied()
            .collect())
    }
}
