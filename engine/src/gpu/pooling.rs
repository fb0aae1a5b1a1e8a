//! The launches of `kernels/pooling.cuh`.

use anyhow::{Context, Result, ensure};

use super::buffers::{Gpu, Operand, Rows};
use super::cublas::Format;
use super::cuda::{Address, Launch, arguments};
use super::matrix::Matrix;
use super::operations::by_row;
use crate::device::{Function, LayerNorm, Select, Write};

impl Gpu {
    pub(super) fn launch_layer_norm(
        &mut self,
        norm: &LayerNorm<Address>,
        rows: &Rows,
        output: &mut Operand,
    ) -> Result<()> {
        (output.rows, self.selected) = (self.row_count(), Select::All);
        let (width, epsilon) = (output.width, self.setup.model.norm_epsilon);
        let rows = rows.expect(Format::F32, width)?;
        let arguments = arguments![
            norm.shift,
            norm.gains,
            norm.biases,
            width,
            epsilon,
            rows,
            output.address
        ];
        let threads = (width / 4).next_multiple_of(32).min(1024);
        // SAFETY: the widths match, and the checkpoint's vectors were checked against the same width.
        unsafe {
            (self.cuda).launch(
                Launch::new("layer_norm", [output.rows, 1], threads),
                &arguments,
            )
        }
    }

    pub(super) fn launch_pooling(
        &mut self,
        input: &Rows,
        means: &Rows,
        output: &mut Operand,
    ) -> Result<()> {
        let pooling = self
            .setup
            .model
            .shape
            .pooling
            .context("the model does not pool")?;
        (output.rows, self.selected) = (self.batch.samplers.list.len(), Select::Sampled);
        let arguments = arguments![
            self.batch.rows.address,
            self.batch.samplers.address,
            pooling.method as usize,
            input.expect(Format::F32, output.width)?,
            output.width,
            means.expect(Format::F32, output.width)?,
            output.address
        ];
        // SAFETY: the widths match, and a valid step holds every row that is pooled.
        unsafe { (self.cuda).launch(by_row("pool", output.rows, output.width), &arguments) }
    }

    pub(super) fn multiply_and_activate(
        &mut self,
        input: &Operand,
        (matrix, bias): (&Matrix, &Address),
        function: Function,
        output: &mut Operand,
    ) -> Result<()> {
        ensure!(
            2 * output.width <= self.gates.width,
            "a product is too wide"
        );
        let sums = Rows {
            width: output.width,
            stride: output.width,
            format: Format::F32,
            ..self.gates
        };
        self.multiply(input, matrix, Write::Replace, sums)?;
        output.rows = input.rows;
        let arguments = arguments![
            sums.address,
            *bias,
            function as usize,
            output.width,
            output.address
        ];
        // SAFETY: the widths match, and the checkpoint's bias was checked against the same width.
        unsafe { (self.cuda).launch(by_row("activate", output.rows, output.width), &arguments) }
    }
}
