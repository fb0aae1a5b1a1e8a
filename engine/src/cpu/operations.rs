//! The CPU as a [`Device`]: each operation spreads its kernel over the pool.

use std::ops::Range;
use std::sync::Mutex;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use brim_step::{BLOCK_TOKENS, Ceilings, DeviceInfo, DeviceKind, Precision, Sampled};
use candle_core::{DType, Tensor};
use cpu_time::ProcessTime;

use super::activation::{Gating, capped, gated, times_sigmoid};
use super::attention::{Query, TILE_QUERIES, Tile};
use super::batch::Batch;
use super::experts::{Expert, Mixture};
use super::kv::KvCache;
use super::linear::{Output, tile_rows};
use super::matrix::Order;
use super::memory::{Arena, Buffer};
use super::pool::Pool;
use super::products::{Matrix, Products, Room};
use super::recurrence::{Scan, States};
use super::rows::{Operand, Rows, padded};
use super::simd::Simd;
use super::starvation::Starvation;
use super::{InstructionSet, is_in_whole_numbers, norm, probe, sample};
use crate::MIB;
use crate::device::{
    Device, Executed, Function, Gate, LayerNorm, Lookup, Pass, Recurrence, Select, Setup, Unusable,
    Write,
};
use crate::logits::LogitsProcessor;
use crate::validate::ValidStep;
use crate::weights::{ExpertWeights, Weights};

/// Rows of light work that are worth handing to another thread.
const ROW_GRAIN: usize = 4;

pub struct Cpu<S> {
    simd: S,
    setup: Setup,
    pool: Pool,
    products: Products<S>,
    room: Room,
    arena: Arena,
    kv: KvCache,
    states: Option<States>,
    mixture: Option<Mixture>,
    batch: Batch,
    /// For each thread, room for a tile's scores, a row's sampling weights or a row of a table.
    scratch: Vec<Buffer<f32>>,
    sampled: Vec<Mutex<Option<Sampled>>>,
    flops: u64,
    experts: u64,
    starvation: Starvation,
}

/// Calls `kernel` with each of the first `count` rows, to the end of its last panel.
fn each_row<S: Simd>(
    s: S,
    pool: &mut Pool,
    count: usize,
    rows: &mut Rows,
    kernel: impl Fn(usize, &mut [f32]) + Sync,
) {
    pool.for_each(count, ROW_GRAIN, |_, claimed| {
        for row in claimed {
            // SAFETY: the rows are borrowed uniquely, and the pool gives each to one thread.
            let values = unsafe { rows.padded_row_mut(row) };
            s.enter(
                #[inline(always)]
                || kernel(row, values),
            );
        }
    });
}

impl<S: Simd> Cpu<S> {
    pub fn new(simd: S, set: InstructionSet, threads: usize, setup: &Setup) -> Result<Self> {
        ensure!(
            setup.precision != Precision::Fp8,
            Unusable("a CPU has no FP8 arithmetic; int8 is its fast precision".into())
        );
        let (shape, capacity) = (setup.model.shape, setup.capacity);
        let kv = KvCache::new(setup)?;
        let pool = Pool::new(threads)?;
        let mut arena = Arena::default();
        let longest = shape.context.min(capacity.kv_blocks * BLOCK_TOKENS);
        let scratch_len =
            (TILE_QUERIES * padded(longest)).max(padded(shape.vocabulary.max(shape.hidden)));
        let mixture = (setup.model.experts())
            .map(|sizes| Mixture::new::<S>(sizes, setup, pool.threads(), &mut arena));
        Ok(Self {
            mixture: mixture.transpose()?,
            states: (setup.model.delta_net().map(|net| States::new(net, setup))).transpose()?,
            products: Products::new(simd, set),
            room: Room::new(capacity.step_tokens, setup.model.widest_input(), &mut arena)?,
            experts: 0,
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
        unsafe { (self.products).multiply(&mut self.pool, &mut self.room, input, matrix, output) };
        Ok(())
    }

    fn pack(&mut self, parts: &[Weights], order: Order, precision: Precision) -> Result<Matrix> {
        (self.products).pack(parts, order, precision, &mut self.arena, &mut self.pool)
    }
}

impl<S: Simd> Device for Cpu<S> {
    type Matrix = Matrix;
    type Gains = Vec<f32>;
    type Experts = Vec<Expert>;
    type Rows = Rows;
    type Operand = Operand;

    fn describe(&mut self) -> Result<DeviceInfo> {
        // The probe borrows the room that the weights and the KV pool are about to take.
        let shape = &self.setup.model.shape;
        let bytes = (shape.layer_bytes() + self.kv.bytes()).clamp(64 * MIB, 256 * MIB);
        let bytes_per_second = probe::bandwidth(self.simd, &mut self.pool, bytes)?;
        let (threads, mut instructions) = (self.pool.threads(), S::NAME.to_owned());
        let flops_per_second = if is_in_whole_numbers(self.setup.precision, shape) {
            let kernels = self.products.integer(&mut self.pool)?;
            instructions += &format!(", int8 with {}", kernels.name());
            probe::peak(&|| kernels.spin(), &mut self.pool)?
        } else if let Some(kernels) = self.products.pairs(self.setup.precision, &mut self.pool)? {
            instructions += &format!(", {} with {}", self.setup.precision.name(), kernels.name());
            probe::peak(&|| kernels.spin(), &mut self.pool)?
        } else {
            probe::arithmetic(self.simd, &mut self.pool)?
        };
        Ok(DeviceInfo {
            name: format!("CPU ({instructions}, {threads} threads)"),
            kind: DeviceKind::Cpu { threads },
            measured: Ceilings {
                flops_per_second,
                bytes_per_second,
            },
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

    fn experts(&mut self, weights: ExpertWeights) -> Result<Vec<Expert>> {
        let mut experts = Vec::new();
        for (index, [gate, up, down]) in weights.matrices.into_iter().enumerate() {
            let own = |all: &Option<Tensor>| all.as_ref().map(|all| all.get(index)).transpose();
            let biases = |all| anyhow::Ok(own(all)?.map(|own| own.to_vec1()).transpose()?);
            experts.push(Expert {
                gate_up: self.gated_matrix(gate, up)?,
                down: self.matrix(&[down])?,
                inner_biases: biases(&weights.inner_biases)?,
                output_biases: biases(&weights.output_biases)?,
                scale: own(&weights.scales)?.map_or(Ok(1.0), |own| own.to_scalar())?,
            });
        }
        Ok(experts)
    }

    fn gains(&mut self, weights: &Tensor) -> Result<Vec<f32>> {
        Ok(weights.to_dtype(DType::F32)?.to_vec1()?)
    }

    fn rows(&mut self, count: usize, width: usize) -> Result<Rows> {
        Rows::new(count, width, &mut self.arena)
    }

    fn operand(&mut self, width: usize) -> Result<Operand> {
        Operand::new(
            self.setup.capacity.step_tokens,
            tile_rows::<S>(1),
            width,
            &mut self.arena,
        )
    }

    fn run(&mut self, step: ValidStep, mut pass: impl Pass<Self>) -> Result<Executed> {
        let (start, cpu_time) = (Instant::now(), ProcessTime::try_now()?);
        (self.flops, self.experts) = (0, 0);
        self.batch.lay_out(step);
        pass(self)?;
        let (cpu_time, elapsed) = (cpu_time.try_elapsed()?, start.elapsed());
        Ok(Executed {
            elapsed,
            starved: self.starvation.of_step(elapsed, cpu_time),
            flops: self.flops,
            experts: self.experts,
            ..Executed::default()
        })
    }

    fn embed(&mut self, by: Lookup, table: &Matrix, write: Write, output: &mut Rows) -> Result<()> {
        let (rows, output) = (&self.batch.rows, &*output);
        self.pool
            .for_each(rows.len(), ROW_GRAIN, |thread, claimed| {
                for row in claimed {
                    let index = match by {
                        Lookup::Token => rows[row].token as usize,
                        Lookup::Position => rows[row].position,
                        Lookup::TokenType => rows[row].token_type,
                    };
                    // SAFETY: the rows are borrowed uniquely, and the pool gives each to one thread.
                    let to = unsafe { output.padded_row_mut(row) };
                    if write == Write::Replace {
                        table.read_output::<S>(index, to);
                        continue;
                    }
                    // SAFETY: each thread has its own scratch.
                    let found = unsafe { self.scratch[thread].part_mut(0, to.len()) };
                    table.read_output::<S>(index, found);
                    (to.iter_mut().zip(&found[..output.width]))
                        .for_each(|(to, found)| *to += found);
                }
            });
        Ok(())
    }

    fn layer_norm(
        &mut self,
        weights: &LayerNorm<Vec<f32>>,
        rows: &mut Rows,
        output: &mut Operand,
    ) -> Result<()> {
        let (s, count, epsilon) = (
            self.simd,
            self.batch.rows.len(),
            self.setup.model.norm_epsilon,
        );
        assert!(rows.width == output.width);
        output.reshape(count, tile_rows::<S>(count));
        each_row(
            s,
            &mut self.pool,
            count,
            rows,
            #[inline(always)]
            |row, values| {
                let values = &mut values[..output.width];
                norm::layer_norm(s, weights, epsilon, values);
                // SAFETY: the widths match, and the pool gives each row to one thread.
                unsafe { output.row(row).copy_from(values) };
            },
        );
        Ok(())
    }

    fn pool(&mut self, input: &Rows, (rows, operand): (&mut Rows, &mut Operand)) -> Result<()> {
        let (batch, count) = (&self.batch, self.batch.sampled.len());
        let pooling = self
            .setup
            .model
            .shape
            .pooling
            .context("the model does not pool")?;
        assert!(input.width == operand.width);
        operand.reshape(count, tile_rows::<S>(count));
        each_row(
            self.simd,
            &mut self.pool,
            count,
            rows,
            #[inline(always)]
            |index, mean| {
                let (last, mean) = (batch.sampled[index].row, &mut mean[..input.width]);
                let own = pooling.method.rows(last, batch.rows[last].position);
                let share = (own.len() as f32).recip();
                mean.fill(0.0);
                for row in own {
                    (mean.iter_mut().zip(input.row(row)))
                        .for_each(|(mean, value)| *mean += share * value);
                }
                // SAFETY: the widths match, and the pool gives each row to one thread.
                unsafe { operand.row(index).copy_from(mean) };
            },
        );
        Ok(())
    }

    fn activated_linear(
        &mut self,
        input: &Operand,
        (matrix, bias): (&Matrix, &Vec<f32>),
        function: Function,
        output: &mut Operand,
    ) -> Result<()> {
        output.reshape(input.rows, tile_rows::<S>(input.rows));
        // SAFETY: the output is borrowed uniquely.
        unsafe { self.multiply(input, matrix, Output::Activated(output, bias, function)) }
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
        let gating = Gating {
            activation: self.setup.model.activation,
            biases: None,
        };
        // SAFETY: the output is borrowed uniquely.
        unsafe { self.multiply(input, matrix, Output::Gated(output, &gating)) }
    }

    fn norm_rows(
        &mut self,
        input: &Rows,
        (gains, _): (&Vec<f32>, usize),
        write: Write,
        output: &mut Rows,
    ) -> Result<()> {
        let (s, how) = (self.simd, (&gains[..], self.setup.model.norm_epsilon));
        each_row(
            s,
            &mut self.pool,
            self.batch.rows.len(),
            output,
            #[inline(always)]
            |row, to| {
                norm::norm_groups(s, input.row(row), how, write, to);
            },
        );
        Ok(())
    }

    fn take(&mut self, input: &Rows, columns: Range<usize>, output: &mut Operand) -> Result<()> {
        let count = self.batch.rows.len();
        assert!(columns.len() == output.width);
        output.reshape(count, tile_rows::<S>(count));
        self.pool.for_each(count, ROW_GRAIN, |_, claimed| {
            for row in claimed {
                // SAFETY: the widths match, and the pool gives each row to one thread.
                unsafe { output.row(row).copy_from(&input.row(row)[columns.clone()]) };
            }
        });
        Ok(())
    }

    fn scale_and_bias(
        &mut self,
        scale: f32,
        bias: Option<&Vec<f32>>,
        rows: &mut Rows,
    ) -> Result<()> {
        each_row(
            self.simd,
            &mut self.pool,
            self.batch.rows.len(),
            rows,
            #[inline(always)]
            |_, values| {
                values.iter_mut().for_each(|value| *value *= scale);
                let bias = bias.map_or(&[][..], |bias| bias);
                values
                    .iter_mut()
                    .zip(bias)
                    .for_each(|(value, bias)| *value += bias);
            },
        );
        Ok(())
    }

    fn gate(&mut self, gate: Gate, gates: &Rows, values: &mut Operand) -> Result<()> {
        let (s, activation) = (self.simd, &self.setup.model.activation);
        self.pool.for_each(values.rows, ROW_GRAIN, |_, claimed| {
            for row in claimed {
                let (gates, to) = (gates.row(row), values.row(row));
                s.enter(
                    #[inline(always)]
                    || {
                        for at in (0..values.width).step_by(S::LANES) {
                            let own = if let &[only] = gates {
                                s.splat(only)
                            } else {
                                s.read(&gates[at..])
                            };
                            // SAFETY: the column is in the row, and the pool gives each row to one thread.
                            unsafe {
                                s.store(
                                    to.at(at),
                                    match gate {
                                        Gate::Sigmoid => times_sigmoid(s, s.load(to.at(at)), own),
                                        Gate::Activation => {
                                            gated(s, activation, own, s.load(to.at(at)))
                                        }
                                    },
                                );
                            }
                        }
                    },
                );
            }
        });
        Ok(())
    }

    fn mix_experts(
        &mut self,
        input: &Operand,
        scores: &Rows,
        experts: &Vec<Expert>,
        write: Write,
        output: &mut Rows,
    ) -> Result<()> {
        let (s, mixture) = (
            self.simd,
            self.mixture.as_mut().context("the model has no experts")?,
        );
        self.experts += mixture.route(scores, input.rows) as u64;
        self.flops += (input.rows * mixture.flops_per_row()) as u64;
        // SAFETY: a device is given only its own experts.
        unsafe { mixture.run((&self.products, &mut self.pool), input, experts) };
        each_row(
            s,
            &mut self.pool,
            input.rows,
            output,
            #[inline(always)]
            |row, to| {
                mixture.sum(s, experts, row, write, to);
            },
        );
        Ok(())
    }

    fn adjust_heads(
        &mut self,
        layer: usize,
        bias: Option<&Vec<f32>>,
        norms: Option<&Vec<f32>>,
        qkv: &mut Rows,
    ) -> Result<()> {
        let (s, model) = (self.simd, &self.setup.model);
        let how = (model.attention(layer), model.norm_epsilon);
        each_row(
            s,
            &mut self.pool,
            self.batch.rows.len(),
            qkv,
            #[inline(always)]
            |_, row| {
                norm::adjust_heads(s, how, [bias, norms], row);
            },
        );
        Ok(())
    }

    fn rotate_and_store(&mut self, layer: usize, qkv: &mut Rows) -> Result<()> {
        let (s, batch, kv) = (self.simd, &self.batch, &self.kv);
        let own = (layer, self.setup.model.attention(layer));
        each_row(
            s,
            &mut self.pool,
            batch.rows.len(),
            qkv,
            #[inline(always)]
            |row, qkv| {
                // SAFETY: the step's blocks were validated, and each row has a slot of its own.
                unsafe {
                    kv.rotate_and_store(s, own, &batch.rows[row], batch.turn(layer, row), qkv)
                }
            },
        );
        Ok(())
    }

    fn attend(
        &mut self,
        layer: usize,
        qkv: &Rows,
        sinks: Option<&Vec<f32>>,
        output: &mut Operand,
    ) -> Result<()> {
        let (rows, tiling) = (&self.batch.rows, self.batch.tiling(layer));
        let own @ (_, attention) = (layer, self.setup.model.attention(layer));
        let (size, sharing) = (attention.head_size, attention.heads / attention.kv_heads);
        assert!(output.width == attention.width());
        output.reshape(rows.len(), tile_rows::<S>(rows.len()));
        self.flops += (4 * tiling.pairs * output.width) as u64;

        self.pool
            .for_each(tiling.groups.len(), 1, |thread, claimed| {
                for index in claimed {
                    let group = &tiling.groups[index];
                    let next = tiling.groups.get(index + 1).unwrap_or(group);
                    let query = |index: usize| {
                        let query = group.queries.start + index;
                        let (row, head) =
                            (query / sharing, group.kv_head * sharing + query % sharing);
                        let reach = rows[row].last_seen + 1 - group.first_position;
                        Query {
                            values: &qkv.row(row)[head * size..][..size],
                            from: reach.saturating_sub(attention.window.unwrap_or(reach)),
                            reach,
                            sink: sinks.map_or(f32::NEG_INFINITY, |sinks| sinks[head]),
                            output: output.row(row),
                            column: head * size,
                        }
                    };
                    let scratch = &self.scratch[thread];
                    // SAFETY: the step's blocks were validated, each thread has its own scratch, and
                    // each query is in one group.
                    unsafe {
                        let mut tile = Tile {
                            kv: self.kv.head(own, group.kv_head),
                            table: &tiling.blocks[group.table.clone()],
                            scores: scratch.part_mut(0, scratch.len()),
                            cold: group.first_of_chunk,
                            next: (
                                self.kv.head(own, next.kv_head),
                                &tiling.blocks[next.table.clone()],
                            ),
                        };
                        tile.attend(self.simd, group.queries.len(), query);
                    }
                }
            });
        Ok(())
    }

    fn recur(
        &mut self,
        layer: usize,
        weights: &Recurrence<Vec<f32>>,
        (projected, controls): (&mut Rows, &Rows),
        output: &mut Operand,
    ) -> Result<()> {
        let (
            s,
            Batch {
                rows,
                chunks,
                segments,
                ..
            },
        ) = (self.simd, &self.batch);
        let states = self
            .states
            .as_ref()
            .context("the model has no recurrent layer")?;
        assert!(output.width == states.net.width());
        output.reshape(rows.len(), tile_rows::<S>(rows.len()));
        self.flops += (rows.len() * states.net.row_flops()) as u64;
        let layer = self.setup.model.recurrent_index(layer);
        let scan = Scan {
            states,
            layer,
            weights,
            projected,
            controls,
            output,
        };
        for (is_first, heads) in [(true, scan.heads()), (false, states.net.value_heads)] {
            self.pool.for_each(chunks.len() * heads, 1, |_, claimed| {
                for item in claimed {
                    let (segments, head) = (&segments[chunks[item / heads].clone()], item % heads);
                    // SAFETY: the step's states were validated, and the pool gives each item to one thread.
                    s.enter(
                        #[inline(always)]
                        || unsafe {
                            match is_first {
                                true => scan.convolve(s, segments, head),
                                false => scan.recur(s, segments, head),
                            }
                        },
                    );
                }
            });
        }
        Ok(())
    }

    fn cap(&mut self, cap: f32, logits: &mut Rows) -> Result<()> {
        let s = self.simd;
        each_row(
            s,
            &mut self.pool,
            self.batch.sampled.len(),
            logits,
            #[inline(always)]
            |_, logits| {
                for logits in logits.chunks_exact_mut(S::LANES) {
                    s.write(logits, capped(s, cap, s.read(logits)));
                }
            },
        );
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
