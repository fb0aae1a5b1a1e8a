//! The CPU as a [`Device`]: each operation spreads its kernel over the pool.

use std::sync::Mutex;
use std::time::Instant;

use anyhow::{Result, ensure};
use brim_step::{BLOCK_TOKENS, DeviceInfo, DeviceKind, Precision, Sampled};
use candle_core::{DType, Tensor};
use cpu_time::ProcessTime;

use super::attention::{Query, TILE_QUERIES, Tile};
use super::batch::Batch;
use super::kv::KvCache;
use super::linear::{Output, tile_rows};
use super::matrix::Order;
use super::memory::{Arena, Buffer};
use super::pool::Pool;
use super::products::{Matrix, Products};
use super::rows::{Operand, Rows, padded};
use super::simd::Simd;
use super::starvation::Starvation;
use super::{InstructionSet, is_in_whole_numbers, norm, probe, sample};
use crate::MIB;
use crate::device::{Device, Executed, Pass, Select, Setup, Unusable, Write};
use crate::logits::LogitsProcessor;
use crate::validate::ValidStep;
use crate::weights::Weights;

/// Rows of light work that are worth handing to another thread.
const ROW_GRAIN: usize = 4;

pub struct Cpu<S> {
    simd: S,
    setup: Setup,
    pool: Pool,
    products: Products<S>,
    arena: Arena,
    kv: KvCache,
    batch: Batch,
    /// For each thread, room for a tile's scores or a row's sampling weights.
    scratch: Vec<Buffer<f32>>,
    sampled: Vec<Mutex<Option<Sampled>>>,
    flops: u64,
    starvation: Starvation,
}

impl<S: Simd> Cpu<S> {
    pub fn new(simd: S, set: InstructionSet, threads: usize, setup: &Setup) -> Result<Self> {
        ensure!(
            setup.precision != Precision::Fp8,
            Unusable("a CPU has no FP8 arithmetic; int8 is its fast precision".into())
        );
        let (shape, capacity) = (setup.model.shape, setup.capacity);
        let kv = KvCache::new(shape, capacity.kv_blocks, setup.kv_cache_int8)?;
        let pool = Pool::new(threads)?;
        let mut arena = Arena::default();
        let longest = shape.context.min(capacity.kv_blocks * BLOCK_TOKENS);
        let scratch_len = (TILE_QUERIES * padded(longest)).max(padded(shape.vocabulary));
        let inputs = (capacity.step_tokens, shape.widest_input());
        Ok(Self {
            products: Products::new(simd, set, inputs, &mut arena)?,
            simd,
            setup: setup.clone(),
            kv,
            batch: Batch::new(setup),
            scratch: (0..pool.threads())
                .map(|_| arena.zeroed(scratch_len))
                .collect::<Result<_>>()?,
            sampled: (0..capacity.step_sequences)
                .map(|_| Mutex::default())
                .collect(),
            flops: 0,
            starvation: Starvation::new(threads),
            pool,
            arena,
        })
    }

    /// # Safety
    /// Nothing else may use the output meanwhile.
    unsafe fn multiply(&mut self, input: &Operand, matrix: &Matrix, output: Output) -> Result<()> {
        self.flops += (2 * input.rows * input.width * matrix.outputs()) as u64;
        // SAFETY: a device is given only its own matrices; the rest is the caller's.
        unsafe { (self.products).multiply(&mut self.pool, input, matrix, output) }
    }

    fn pack(&mut self, parts: &[Weights], order: Order, precision: Precision) -> Result<Matrix> {
        (self.products).pack(parts, order, precision, &mut self.arena, &mut self.pool)
    }
}

impl<S: Simd> Device for Cpu<S> {
    type Matrix = Matrix;
    type Gains = Vec<f32>;
    type Rows = Rows;
    type Operand = Operand;

    fn describe(&mut self) -> Result<DeviceInfo> {
        // The probe borrows the room that the weights and the KV pool are about to take.
        let shape = &self.setup.model.shape;
        let bytes = (shape.layer_bytes() + self.kv.bytes()).clamp(64 * MIB, 256 * MIB);
        let mut measured = probe::ceilings(self.simd, &mut self.pool, bytes)?;
        let (threads, mut instructions) = (self.pool.threads(), S::NAME.to_owned());
        if is_in_whole_numbers(self.setup.precision, shape) {
            let kernels = self.products.integer(&mut self.pool)?;
            measured.flops_per_second = probe::peak(&|| kernels.spin(), &mut self.pool)?;
            instructions += &format!(", int8 with {}", kernels.name());
        } else if self.setup.precision == Precision::Bf16 {
            let kernels = self.products.bf16(&mut self.pool)?;
            measured.flops_per_second = probe::peak(&|| kernels.spin(), &mut self.pool)?;
            instructions += &format!(", bf16 with {}", kernels.name());
        }
        Ok(DeviceInfo {
            name: format!("CPU ({instructions}, {threads} threads)"),
            kind: DeviceKind::Cpu { threads },
            measured,
            rated: None,
            execution: Default::default(),
        })
    }

    fn table(&mut self, table: Weights) -> Result<Matrix> {
        self.pack(&[table], Order::OneAfterAnother, Precision::Exact)
    }

    fn matrix(&mut self, parts: &[Weights]) -> Result<Matrix> {
        self.pack(parts, Order::OneAfterAnother, self.setup.precision)
    }

    fn gated_matrix(&mut self, gate: Weights, up: Weights) -> Result<Matrix> {
        self.pack(&[gate, up], Order::SideBySide, self.setup.precision)
    }

    fn gains(&mut self, weights: &Tensor) -> Result<Vec<f32>> {
        Ok(weights.to_dtype(DType::F32)?.to_vec1()?)
    }

    fn rows(&mut self, count: usize, width: usize) -> Result<Rows> {
        Rows::new(count, width, &mut self.arena)
    }

    fn operand(&mut self, width: usize) -> Result<Operand> {
        let rows = self.setup.capacity.step_tokens + tile_rows::<S>(1);
        Ok(Operand {
            values: self.arena.zeroed(rows * width)?,
            width,
            rows: 0,
            tile_rows: 1,
        })
    }

    fn run(&mut self, step: ValidStep, mut pass: impl Pass<Self>) -> Result<Executed> {
        let (start, cpu_time) = (Instant::now(), ProcessTime::try_now()?);
        self.flops = 0;
        self.batch.lay_out(&step);
        pass(self)?;
        let (cpu_time, elapsed) = (cpu_time.try_elapsed()?, start.elapsed());
        Ok(Executed {
            elapsed,
            starved: self.starvation.of_step(elapsed, cpu_time),
            flops: self.flops,
            ..Executed::default()
        })
    }

    fn embed(&mut self, table: &Matrix, output: &mut Rows) -> Result<()> {
        let rows = &self.batch.rows;
        self.pool.for_each(rows.len(), ROW_GRAIN, |_, claimed| {
            for row in claimed {
                // SAFETY: the pool gives each row to one thread.
                let to = unsafe { output.padded_row_mut(row) };
                table.read_output::<S>(rows[row].token as usize, to);
            }
        });
        Ok(())
    }

    fn norm(
        &mut self,
        select: Select,
        input: &Rows,
        gains: &Vec<f32>,
        output: &mut Operand,
    ) -> Result<()> {
        let (s, batch, epsilon) = (self.simd, &self.batch, self.setup.model.norm_epsilon);
        let count = match select {
            Select::All => batch.rows.len(),
            Select::Sampled => batch.sampled.len(),
        };
        assert!(input.width == output.width);
        output.reshape(count, tile_rows::<S>(count));
        self.pool.for_each(count, ROW_GRAIN, |_, claimed| {
            for row in claimed {
                let from = input.row(match select {
                    Select::All => row,
                    Select::Sampled => batch.sampled[row].row,
                });
                let to = output.row(row);
                s.enter(
                    #[inline(always)]
                    || {
                        let scale = s.splat(norm::scale(s, from, epsilon));
                        for column in (0..from.len()).step_by(S::LANES) {
                            let normed = s.mul(s.read(&from[column..]), scale);
                            let value = s.mul(normed, s.read(&gains[column..]));
                            // SAFETY: the widths match, and the pool gives each row to one thread.
                            unsafe { s.store(to.at(column), value) };
                        }
                    },
                );
            }
        });
        Ok(())
    }

    fn linear(
        &mut self,
        input: &Operand,
        matrix: &Matrix,
        write: Write,
        output: &mut Rows,
    ) -> Result<()> {
        let output = match write {
            Write::Replace => Output::Replace(output, 0),
            Write::Add => Output::Add(output, 0),
        };
        // SAFETY: the output is borrowed uniquely.
        unsafe { self.multiply(input, matrix, output) }
    }

    fn gated_linear(
        &mut self,
        input: &Operand,
        matrix: &Matrix,
        output: &mut Operand,
    ) -> Result<()> {
        output.reshape(input.rows, tile_rows::<S>(input.rows));
        // SAFETY: the output is borrowed uniquely.
        unsafe { self.multiply(input, matrix, Output::Gated(output)) }
    }

    fn adjust_heads(
        &mut self,
        bias: Option<&Vec<f32>>,
        norms: Option<&Vec<f32>>,
        qkv: &mut Rows,
    ) -> Result<()> {
        let (s, model) = (self.simd, &self.setup.model);
        self.pool
            .for_each(self.batch.rows.len(), ROW_GRAIN, |_, claimed| {
                for row in claimed {
                    // SAFETY: the pool gives each row to one thread.
                    let row = unsafe { qkv.padded_row_mut(row) };
                    s.enter(
                        #[inline(always)]
                        || norm::adjust_heads(s, model, bias, norms, row),
                    );
                }
            });
        Ok(())
    }

    fn rotate_and_store(&mut self, layer: usize, qkv: &mut Rows) -> Result<()> {
        let (s, batch, kv) = (self.simd, &self.batch, &self.kv);
        let size = self.setup.model.shape.head_size;
        let no_turn = self
            .setup
            .model
            .unrotated_layers
            .contains(&layer)
            .then_some(&batch.no_turn[..]);
        self.pool
            .for_each(batch.rows.len(), ROW_GRAIN, |_, claimed| {
                for row in claimed {
                    let (slot, turn) = (
                        batch.rows[row].slot,
                        no_turn.unwrap_or(&batch.turns[row * size..][..size]),
                    );
                    s.enter(
                        #[inline(always)]
                        // SAFETY: the step's blocks were validated, each row has a slot of its own, and
                        // the pool gives each row to one thread.
                        || unsafe {
                            kv.rotate_and_store(s, layer, slot, turn, qkv.padded_row_mut(row))
                        },
                    );
                }
            });
        Ok(())
    }

    fn attend(&mut self, layer: usize, qkv: &Rows, output: &mut Operand) -> Result<()> {
        let (batch, shape) = (&self.batch, &self.setup.model.shape);
        let (size, sharing) = (shape.head_size, shape.heads / shape.kv_heads);
        assert!(output.width == shape.heads * size);
        output.reshape(batch.rows.len(), tile_rows::<S>(batch.rows.len()));
        let pairs: usize = batch
            .rows
            .iter()
            .map(|row| batch.window.min(row.position + 1))
            .sum();
        self.flops += (4 * pairs * output.width) as u64;

        self.pool
            .for_each(batch.groups.len(), 1, |thread, claimed| {
                for index in claimed {
                    let group = &batch.groups[index];
                    let next = batch.groups.get(index + 1).unwrap_or(group);
                    let query = |index: usize| {
                        let query = group.queries.start + index;
                        let row = query / sharing;
                        let column = (group.kv_head * sharing + query % sharing) * size;
                        let reach = batch.rows[row].position + 1 - group.first_position;
                        Query {
                            values: &qkv.row(row)[column..][..size],
                            from: reach.saturating_sub(batch.window),
                            reach,
                            output: output.row(row),
                            column,
                        }
                    };
                    let scratch = &self.scratch[thread];
                    // SAFETY: the step's blocks were validated, each thread has its own scratch, and
                    // each query is in one group.
                    unsafe {
                        let mut tile = Tile {
                            kv: self.kv.head(layer, group.kv_head),
                            table: &batch.blocks[group.table.clone()],
                            scores: scratch.part_mut(0, scratch.len()),
                            cold: group.first_of_chunk,
                            next: (
                                self.kv.head(layer, next.kv_head),
                                &batch.blocks[next.table.clone()],
                            ),
                        };
                        tile.attend(self.simd, group.queries.len(), query);
                    }
                }
            });
        Ok(())
    }

    fn sample(&mut self, logits: &mut Rows) -> Result<()> {
        let (s, wanted) = (self.simd, &self.batch.sampled);
        let end_tokens = &self.setup.model.end_tokens;
        self.pool.for_each(wanted.len(), 1, |thread, claimed| {
            for row in claimed {
                // SAFETY: the pool gives each row to one thread, which has its own scratch.
                let (values, scratch) = unsafe {
                    let scratch = self.scratch[thread].part_mut(0, padded(logits.width));
                    (logits.padded_row_mut(row), scratch)
                };
                let processor = LogitsProcessor::new(
                    &wanted[row].rules,
                    &self.batch.adjustments,
                    &self.batch.masks,
                );
                let how = (&wanted[row].sampling, processor, wanted[row].draw);
                let sampled = s.enter(
                    #[inline(always)]
                    || sample::sample(s, values, logits.width, how, end_tokens, scratch),
                );
                *self.sampled[row].lock().unwrap_or_else(|e| e.into_inner()) = sampled;
            }
        });
        Ok(())
    }

    fn take_sampled(&mut self, sampled: &mut Vec<Option<Sampled>>) -> Result<()> {
        let slots = &mut self.sampled[..self.batch.sampled.len()];
        sampled.extend(slots.iter_mut().map(|slot| slot.get_mut().ok()?.take()));
        Ok(())
    }

    fn read(&mut self, rows: &Rows, count: usize) -> Result<Vec<f32>> {
        Ok((0..count).flat_map(|row| rows.row(row)).copied().collect())
    }
}
