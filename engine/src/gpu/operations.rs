//! The GPU as a [`Device`]: each operation is a launch or two.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use brim_step::{DeviceInfo, DeviceKind, Precision, Sampled};
use candle_core::{DType, Tensor};
use half::bf16;

use super::buffers::{FIXED_ROWS, Gpu, Operand, Rows, upload_new};
use super::cublas::Format;
use super::cuda::{Address, Argument, Launch};
use super::graphs::Graphs;
use super::matrix::{Matrix, Part, Storage};
use super::probe;
use crate::device::{Device, Executed, Pass, Select, Write};
use crate::validate::ValidStep;
use crate::weights::Weights;

const THREADS: usize = 256;

/// One block for each row and each `THREADS` of its items.
fn by_row(kernel: &'static str, rows: usize, items: usize) -> Launch {
    Launch::new(kernel, [rows, items.div_ceil(THREADS)], THREADS)
}

fn expect(rows: &Rows, format: Format, width: usize) -> Result<Address> {
    ensure!(
        (rows.format, rows.width) == (format, width),
        "an operation was given the wrong rows"
    );
    Ok(rows.address)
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
        self.batch.lay_out(&step, size);
        if let Some(size) = size {
            self.prepare_graph(size, &mut pass);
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
            + flops.per_pair * batch.pairs;
        let padding = (flops.per_row + flops.per_sample + flops.per_pair) * batch.padding;
        Ok(Executed {
            elapsed: self.cuda.elapsed()?,
            stalled,
            starved: Duration::ZERO,
            flops: own as u64,
            padding_flops: (padding + flops.filler) as u64,
        })
    }

    fn row_count(&self) -> usize {
        self.batch.rows.list.len()
    }

    fn layer_kv(&self, layer: usize) -> Result<Address> {
        ensure!(
            layer < self.setup.model.shape.layers,
            "there is no layer {layer}"
        );
        Ok(self.kv.skip::<bf16>(layer * self.layer_len))
    }

    fn heads(&self, qkv: &Rows) -> Result<Address> {
        expect(qkv, Format::Bf16, self.setup.model.shape.qkv_width())
    }
}

impl Device for Gpu {
    type Matrix = Matrix;
    type Gains = Address;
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

    fn embed(&mut self, table: &Matrix, output: &mut Rows) -> Result<()> {
        ensure!(
            table.outputs == self.setup.model.shape.vocabulary,
            "an embedding must have a row for each token"
        );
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
            address.into(),
            form,
            table.inputs.into(),
            expect(output, Format::F32, table.inputs)?.into(),
        ];
        // SAFETY: the step's tokens are in the vocabulary, and the widths match.
        unsafe { (self.cuda).launch(by_row("embed", self.row_count(), 1), &arguments) }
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
            expect(input, Format::F32, output.width)?.into(),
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
        self.multiply(input, matrix, Write::Replace, self.gates)?;
        output.rows = input.rows;
        let arguments = [
            expect(&self.gates, Format::Bf16, 2 * output.width)?.into(),
            output.width.into(),
            output.address.into(),
        ];
        // SAFETY: the widths match.
        unsafe { (self.cuda).launch(by_row("gate", output.rows, output.width / 8), &arguments) }
    }

    fn adjust_heads(
        &mut self,
        bias: Option<&Address>,
        norms: Option<&Address>,
        qkv: &mut Rows,
    ) -> Result<()> {
        let shape = &self.setup.model.shape;
        let grid = [self.row_count(), shape.heads + 2 * shape.kv_heads];
        let arguments = [
            bias.copied().unwrap_or_default().into(),
            norms.copied().unwrap_or_default().into(),
            shape.heads.into(),
            shape.kv_heads.into(),
            shape.head_size.into(),
            self.setup.model.norm_epsilon.into(),
            self.heads(qkv)?.into(),
        ];
        // SAFETY: the rows are the model's heads, as are the checkpoint's bias and norms.
        unsafe { (self.cuda).launch(Launch::new("adjust_heads", grid, 32), &arguments) }
    }

    fn rotate_and_store(&mut self, layer: usize, qkv: &mut Rows) -> Result<()> {
        let shape = &self.setup.model.shape;
        let is_unrotated = self.setup.model.unrotated_layers.contains(&layer);
        let arguments = [
            self.batch.rows.address.into(),
            (self
                .frequencies
                .skip::<f32>(usize::from(is_unrotated) * shape.head_size / 2))
            .into(),
            shape.heads.into(),
            shape.kv_heads.into(),
            shape.head_size.into(),
            self.heads(qkv)?.into(),
            self.layer_kv(layer)?.into(),
        ];
        let launch = by_row("rotate_and_store", self.row_count(), qkv.width / 2);
        // SAFETY: the rows are the model's heads, and the step's blocks are in the pool.
        unsafe { self.cuda.launch(launch, &arguments) }
    }

    fn attend(&mut self, layer: usize, qkv: &Rows, output: &mut Operand) -> Result<()> {
        let shape = &self.setup.model.shape;
        ensure!(
            output.width == shape.heads * shape.head_size,
            "attention was given the wrong rows"
        );
        output.rows = self.row_count();
        self.flops.per_pair += 4 * output.width;
        let buffers = [self.heads(qkv)?, self.layer_kv(layer)?, output.address];
        // SAFETY: the batch laid out its own attention, and the buffers were just checked.
        unsafe { (self.batch.attention).run(&mut self.cuda, &self.batch, buffers) }
    }

    fn sample(&mut self, logits: &mut Rows) -> Result<()> {
        let rows = self.batch.samplers.list.len();
        if rows == 0 {
            return Ok(());
        }
        self.logits = Some(*logits);
        let arguments = [
            self.batch.samplers.address.into(),
            expect(logits, Format::F32, self.setup.model.shape.vocabulary)?.into(),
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
