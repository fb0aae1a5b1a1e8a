//! The GPU as a [`Device`]: each operation is a launch or two.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use brim_step::{DeviceInfo, DeviceKind, Precision, Sampled};
use candle_core::{DType, Tensor};
use half::bf16;

use super::buffers::{FIXED_ROWS, Gpu, Operand, Rows, upload_new};
use super::cublas::Format;
use super::cuda::{Address, Argument, Launch, arguments};
use super::experts::Experts;
use super::graphs::Graphs;
use super::matrix::{Matrix, Part, Storage};
use super::probe;
use super::product::mode;
use crate::device::{
    Device, Executed, Function, Gate, LayerNorm, Lookup, Pass, Recurrence, Select, Write,
};
use crate::validate::ValidStep;
use crate::weights::{ExpertWeights, Weights};

const THREADS: usize = 256;

/// One block for each row and each `THREADS` of its items.
pub fn by_row(kernel: &'static str, rows: usize, items: usize) -> Launch {
    Launch::new(kernel, [rows, items.div_ceil(THREADS)], THREADS)
}

impl Gpu {
    /// `size` is the graph's, if the step is to run as one.
    fn execute(
        &mut self,
        step: ValidStep,
        size: Option<usize>,
        mut pass: impl Pass<Self>,
        meanwhile: &mut dyn FnMut(),
    ) -> Result<Executed> {
        let preparing = Instant::now();
        self.batch.lay_out(step, size);
        if let Some(size) = size {
            self.prepare_graph(step, size, &mut pass);
        }
        let stalled = preparing.elapsed();

        self.cuda.start_clock()?;
        self.batch.upload(&mut self.cuda)?;
        self.launch_step(size, &mut pass)?;
        self.cuda.stop_clock()?;
        meanwhile();
        self.batch.download_choices(&mut self.cuda)?;

        let (batch, flops) = (&self.batch, self.flops);
        let own = flops.per_row * step.tokens.len()
            + flops.per_sample * batch.choices.list.len()
            + flops.per_pair[0] * batch.pairs[0]
            + flops.per_pair[1] * batch.pairs[1];
        let padding = (flops.per_row + flops.per_sample + flops.per_pair.iter().sum::<usize>())
            * batch.padding;
        Ok(Executed {
            elapsed: self.cuda.elapsed()?,
            stalled,
            experts: (self.mixture.as_mut())
                .map_or(Ok(0), |mixture| mixture.download_used(&mut self.cuda))?,
            starved: Duration::ZERO,
            flops: own as u64,
            padding_flops: (padding + flops.filler) as u64,
        })
    }

    pub(super) fn row_count(&self) -> usize {
        self.batch.rows.list.len()
    }

    /// With a cap of zero there is none.
    fn map_rows(
        &mut self,
        count: usize,
        (scale, bias, cap): (f32, Address, f32),
        rows: &Rows,
    ) -> Result<()> {
        let arguments = arguments![
            scale,
            bias,
            cap,
            rows.stride,
            rows.width,
            rows.expect(Format::F32, rows.width)?
        ];
        // SAFETY: the rows hold a step's, and the checkpoint's bias was checked against their width.
        unsafe {
            self.cuda
                .launch(by_row("scale_and_bias", count, rows.width), &arguments)
        }
    }
}

impl Device for Gpu {
    type Matrix = Matrix;
    type Gains = Address;
    type Experts = Experts;
    type Rows = Rows;
    type Operand = Operand;

    fn describe(&mut self) -> Result<DeviceInfo> {
        let card = self.cuda.card.clone();
        Ok(DeviceInfo {
            measured: probe::measure(self)?,
            rated: probe::rated(&card.name, self.setup.precision),
            name: card.name,
            kind: DeviceKind::Gpu { uuid: card.uuid },
            execution: Default::default(),
        })
    }

    fn table(&mut self, table: Weights) -> Result<Matrix> {
        self.upload_matrix(&[table], Precision::Exact)
    }

    fn matrix(&mut self, parts: &[Weights]) -> Result<Matrix> {
        self.upload_matrix(parts, self.setup.precision)
    }

    fn gated_matrix(&mut self, gate: Weights, up: Weights) -> Result<Matrix> {
        self.matrix(&[gate, up])
    }

    fn experts(&mut self, weights: ExpertWeights) -> Result<Experts> {
        self.upload_experts(weights)
    }

    fn gains(&mut self, weights: &Tensor) -> Result<Address> {
        upload_new(
            &mut self.cuda,
            &weights.to_dtype(DType::F32)?.to_vec1::<f32>()?,
        )
    }

    fn rows(&mut self, count: usize, width: usize) -> Result<Rows> {
        Rows::new(&mut self.cuda, count, width, Format::F32)
    }

    fn head_rows(&mut self, count: usize, width: usize) -> Result<Rows> {
        Rows::new(&mut self.cuda, count, width, Format::Bf16)
    }

    fn operand(&mut self, width: usize) -> Result<Operand> {
        let rows = self.setup.capacity.step_tokens.next_multiple_of(FIXED_ROWS);
        Ok(Operand {
            address: self.cuda.allocate(rows * width * size_of::<bf16>())?,
            width,
            rows: 0,
        })
    }

    fn run(&mut self, step: ValidStep, pass: impl Pass<Self>) -> Result<Executed> {
        self.execute(step, None, pass, &mut || ())
    }

    fn serve(
        &mut self,
        step: ValidStep,
        pass: impl Pass<Self>,
        meanwhile: &mut dyn FnMut(),
    ) -> Result<Executed> {
        let size = self
            .graphs
            .size_for(&step, self.setup.capacity.step_sequences);
        self.execute(step, size, pass, meanwhile)
    }

    fn graphs(&self) -> Option<Result<(), String>> {
        match &self.graphs {
            Graphs::Off => None,
            Graphs::On(_) => Some(Ok(())),
            Graphs::Failed(why) => Some(Err(why.clone())),
        }
    }

    fn embed(&mut self, by: Lookup, table: &Matrix, write: Write, output: &mut Rows) -> Result<()> {
        let needed = match by {
            Lookup::Token => self.setup.model.shape.vocabulary,
            Lookup::Position => self.setup.model.shape.context,
            Lookup::TokenType => 2,
        };
        ensure!(table.outputs >= needed, "a table has too few rows");
        let (address, form) = match table.parts[..] {
            [
                Part {
                    address,
                    storage: Storage::Bf16,
                    ..
                },
            ] => (address, Argument::Int(0)),
            [
                Part {
                    address,
                    storage: Storage::Blocks(layout),
                    ..
                },
            ] => (address, layout.form()),
            _ => bail!("an embedding must be one part, in bf16 or in blocks"),
        };
        let arguments = [
            self.batch.rows.address.into(),
            (by as usize).into(),
            address.into(),
            form,
            table.inputs.into(),
            mode(write, Format::F32),
            output.expect(Format::F32, table.inputs)?.into(),
        ];
        // SAFETY: the table has a row for every index that a valid step has, and the widths match.
        unsafe { (self.cuda).launch(by_row("embed", self.row_count(), 1), &arguments) }
    }

    fn layer_norm(
        &mut self,
        norm: &LayerNorm<Address>,
        rows: &mut Rows,
        output: &mut Operand,
    ) -> Result<()> {
        self.launch_layer_norm(norm, rows, output)
    }

    fn pool(&mut self, input: &Rows, (rows, operand): (&mut Rows, &mut Operand)) -> Result<()> {
        self.launch_pooling(input, rows, operand)
    }

    fn activated_linear(
        &mut self,
        input: &Operand,
        weights: (&Matrix, &Address),
        function: Function,
        output: &mut Operand,
    ) -> Result<()> {
        self.multiply_and_activate(input, weights, function, output)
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
        // One read for each thread where it can: with few rows, this kernel is all latency.
        let threads = (input.width / 4).next_multiple_of(32).min(1024);
        let arguments = [
            input.expect(Format::F32, output.width)?.into(),
            samplers.into(),
            (*gains).into(),
            input.width.into(),
            self.setup.model.norm_epsilon.into(),
            output.address.into(),
        ];
        // SAFETY: the widths match, and the checkpoint's gains were checked against the same width.
        unsafe {
            (self.cuda).launch(
                Launch::new("rms_norm", [output.rows, 1], threads),
                &arguments,
            )
        }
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
        ensure!(
            2 * output.width <= self.gates.width,
            "a gated product is too wide"
        );
        let (width, how) = (2 * output.width, self.setup.model.activation);
        let both = Rows {
            width,
            stride: width,
            ..self.gates
        };
        self.multiply(input, matrix, Write::Replace, both)?;
        output.rows = input.rows;
        let none = Address::default();
        let arguments = arguments![
            both.address,
            none,
            none,
            how.linear,
            how.cubic,
            how.limit,
            how.offset,
            output.width,
            output.address
        ];
        // SAFETY: the widths match.
        unsafe { (self.cuda).launch(by_row("gate", output.rows, output.width / 8), &arguments) }
    }

    fn norm_rows(
        &mut self,
        input: &Rows,
        (gains, group): (&Address, usize),
        write: Write,
        output: &mut Rows,
    ) -> Result<()> {
        let (from, to) = (
            input.expect(Format::F32, input.stride)?,
            output.expect(Format::F32, input.width)?,
        );
        let arguments = arguments![
            from,
            *gains,
            group,
            self.setup.model.norm_epsilon,
            mode(write, Format::F32),
            to
        ];
        let threads = (group / 4).next_multiple_of(32).min(1024);
        let launch = Launch::new(
            "norm_rows",
            [self.row_count(), input.width / group],
            threads,
        );
        // SAFETY: the widths match, and the checkpoint's gains were checked against the group's.
        unsafe { self.cuda.launch(launch, &arguments) }
    }

    fn take(&mut self, input: &Rows, columns: Range<usize>, output: &mut Operand) -> Result<()> {
        ensure!(
            columns.end <= input.width && columns.len() == output.width,
            "those columns can't be taken"
        );
        (output.rows, self.selected) = (self.row_count(), Select::All);
        let first = input
            .expect(Format::F32, input.width)?
            .skip::<f32>(columns.start);
        let arguments = arguments![first, input.stride, output.width, output.address];
        // SAFETY: the widths were just checked.
        unsafe {
            self.cuda
                .launch(by_row("take", output.rows, output.width), &arguments)
        }
    }

    fn scale_and_bias(
        &mut self,
        scale: f32,
        bias: Option<&Address>,
        rows: &mut Rows,
    ) -> Result<()> {
        self.map_rows(
            self.row_count(),
            (scale, bias.copied().unwrap_or_default(), 0.0),
            rows,
        )
    }

    fn cap(&mut self, cap: f32, logits: &mut Rows) -> Result<()> {
        match self.batch.samplers.list.len() {
            0 => Ok(()),
            count => self.map_rows(count, (1.0, Address::default(), cap), logits),
        }
    }

    fn gate(&mut self, gate: Gate, gates: &Rows, values: &mut Operand) -> Result<()> {
        let (how, has_many) = (self.setup.model.activation, gates.width > 1);
        let from = gates.expect(Format::F32, if has_many { values.width } else { 1 })?;
        let linear = if gate == Gate::Sigmoid {
            0.0
        } else {
            how.linear
        };
        let arguments = arguments![
            from,
            gates.stride,
            has_many,
            linear,
            how.cubic,
            how.limit,
            how.offset,
            values.width,
            values.address
        ];
        // SAFETY: the widths match.
        unsafe {
            self.cuda
                .launch(by_row("gate_values", values.rows, values.width), &arguments)
        }
    }

    fn mix_experts(
        &mut self,
        input: &Operand,
        scores: &Rows,
        experts: &Experts,
        write: Write,
        output: &mut Rows,
    ) -> Result<()> {
        self.run_experts(input, scores, experts, write, output)
    }

    fn adjust_heads(
        &mut self,
        layer: usize,
        bias: Option<&Address>,
        norms: Option<&Address>,
        qkv: &mut Rows,
    ) -> Result<()> {
        self.launch_adjustment(layer, [bias, norms], qkv)
    }

    fn rotate_and_store(&mut self, layer: usize, qkv: &mut Rows) -> Result<()> {
        self.launch_rotation(layer, qkv)
    }

    fn attend(
        &mut self,
        layer: usize,
        qkv: &Rows,
        sinks: Option<&Address>,
        output: &mut Operand,
    ) -> Result<()> {
        let own = self.setup.model.attention(layer);
        ensure!(
            output.width == own.width(),
            "attention was given the wrong rows"
        );
        output.rows = self.row_count();
        self.flops.per_pair[own.pool()] += 4 * output.width;
        let (qkv, sinks) = (
            qkv.expect(Format::Bf16, own.qkv_width())?,
            sinks.copied().unwrap_or_default(),
        );
        let buffers = [qkv, self.caches[layer].kv, sinks, output.address];
        // SAFETY: the batch laid out its own attention, and the buffers were just checked.
        unsafe {
            self.batch
                .attention(layer)
                .run(&mut self.cuda, &self.batch, buffers)
        }
    }

    fn recur(
        &mut self,
        layer: usize,
        weights: &Recurrence<Address>,
        (projected, controls): (&mut Rows, &Rows),
        output: &mut Operand,
    ) -> Result<()> {
        self.run_recurrence(layer, weights, [projected, controls], output)
    }

    fn sample(&mut self, logits: &mut Rows) -> Result<()> {
        let rows = self.batch.samplers.list.len();
        if rows == 0 {
            return Ok(());
        }
        self.logits = Some(*logits);
        let arguments = [
            self.batch.samplers.address.into(),
            logits
                .expect(Format::F32, self.setup.model.shape.vocabulary)?
                .into(),
            logits.stride.into(),
            logits.width.into(),
            self.end_tokens.into(),
            self.setup.model.end_tokens.len().into(),
            self.batch.adjustments.address.into(),
            self.batch.masks.address.into(),
            self.batch.choices.address.into(),
        ];
        let threads = (logits.width / 4).next_multiple_of(32).clamp(64, 1024);
        // SAFETY: the rows are as wide as the vocabulary, which the step's rules lie within.
        unsafe { (self.cuda).launch(Launch::new("sample", [rows, 1], threads), &arguments) }
    }

    fn take_sampled(&mut self, sampled: &mut Vec<Option<Sampled>>) -> Result<()> {
        sampled.extend(self.batch.sampled());
        Ok(())
    }

    fn read(&mut self, rows: &Rows, count: usize) -> Result<Vec<f32>> {
        let mut bytes = vec![0; count * rows.stride * rows.format.bytes()];
        self.cuda.download(rows.address, &mut bytes)?;
        let numbers: Vec<_> = (bytes.chunks(rows.format.bytes()))
            .map(|number| match rows.format {
                Format::F32 => bytemuck::pod_read_unaligned(number),
                Format::Bf16 => bytemuck::pod_read_unaligned::<bf16>(number).to_f32(),
            })
            .collect();
        Ok((numbers
            .chunks(rows.stride)
            .flat_map(|row| &row[..rows.width]))
        .copied()
        .collect())
    }
}
