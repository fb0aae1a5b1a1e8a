//! The recurrent layers' states on the card, and their launches.

use anyhow::{Context, Result, ensure};
use bytemuck::{Pod, Zeroable};

use super::batch::Mirrored;
use super::buffers::{Gpu, Operand, Rows};
use super::cublas::Format;
use super::cuda::{Address, Cuda, Launch, arguments};
use super::operations::by_row;
use crate::device::{Recurrence, Setup};
use crate::model::DeltaNet;
use crate::validate::ValidStep;

/// Fixed in the kernels.
const STRIP_COLUMNS: usize = 16;

/// These two have twins in `kernels/step.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Chunk {
    first_row: u32,
    state: i32,
    first_save: u32,
    saves: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Save {
    end_row: u32,
    state: u32,
}

pub struct States {
    net: DeltaNet,
    pool: Address,
    /// Numbers in one state, for all layers.
    len: usize,
    /// One past the pool.
    spare: u32,
    chunks: Mirrored<Chunk>,
    saves: Mirrored<Save>,
}

impl States {
    pub fn new(
        cuda: &mut Cuda,
        net: DeltaNet,
        Setup {
            model, capacity, ..
        }: &Setup,
    ) -> Result<Self> {
        let len = model.recurrent_index(model.layers.len()) * net.state_len();
        ensure!(
            i32::try_from(len).is_ok(),
            "a recurrent state of {len} numbers is too large"
        );
        Ok(Self {
            net,
            pool: (cuda.allocate((capacity.states + 1) * len * size_of::<f32>()))
                .context("can't make the pool of states; lower engine.kv_cache_mib")?,
            len,
            spare: capacity.states as u32,
            chunks: Mirrored::new(cuda, capacity.step_sequences)?,
            saves: Mirrored::new(cuda, capacity.states)?,
        })
    }

    /// A graph has a chunk for each of its rows.
    pub fn lay_out(&mut self, step: ValidStep, graph_size: Option<usize>) {
        self.chunks.list.clear();
        self.saves.list.clear();
        for chunk in &step.chunks {
            self.chunks.list.push(Chunk {
                first_row: chunk.tokens.start as u32,
                state: if chunk.start == 0 {
                    -1
                } else {
                    chunk.state as i32
                },
                first_save: self.saves.list.len() as u32,
                saves: chunk.saves.len() as u32,
            });
            self.saves
                .list
                .extend(step.saves(chunk).iter().map(|save| Save {
                    end_row: (chunk.tokens.start + save.rows) as u32,
                    state: save.state,
                }));
        }
        self.chunks
            .list
            .resize(graph_size.unwrap_or(step.chunks.len()), Chunk::zeroed());
    }

    /// So that the step can be run without moving any sequence on.
    pub fn discard_saves(&mut self) {
        self.saves
            .list
            .iter_mut()
            .for_each(|save| save.state = self.spare);
    }

    pub fn upload(&self, cuda: &mut Cuda) -> Result<()> {
        self.chunks.upload(cuda)?;
        self.saves.upload(cuda)
    }
}

impl Gpu {
    pub fn run_recurrence(
        &mut self,
        layer: usize,
        weights: &Recurrence<Address>,
        [projected, controls]: [&Rows; 2],
        output: &mut Operand,
    ) -> Result<()> {
        let (model, rows) = (&self.setup.model, self.batch.rows.list.len());
        let States {
            net,
            pool,
            len,
            chunks,
            saves,
            ..
        } = self
            .batch
            .states
            .as_ref()
            .context("the model has no recurrent layer")?;
        let (stride, controls_stride) = (projected.stride, controls.stride);
        let projected = projected.expect(Format::F32, net.channels() + net.width())?;
        let controls = controls.expect(Format::F32, 2 * net.value_heads)?;
        ensure!(
            output.width == net.width(),
            "a recurrent layer was given the wrong rows"
        );
        output.rows = rows;
        self.flops.per_row += net.row_flops();

        let matrices = pool.skip::<f32>(model.recurrent_index(layer) * net.state_len());
        let kept = matrices.skip::<f32>(net.key_size * net.width());
        let grid = [
            chunks.list.len() * net.value_heads,
            net.value_size / STRIP_COLUMNS,
        ];
        let outputs = projected.skip::<f32>(net.channels() - net.width());
        // SAFETY: the widths match, the step's states are in the pool, and the weights have the layer's sizes.
        unsafe {
            self.cuda.launch(
                by_row("convolve", chunks.list.len(), net.channels()),
                &arguments![
                    chunks.address,
                    saves.address,
                    weights.convolution,
                    net.channels(),
                    stride,
                    *len,
                    kept,
                    projected
                ],
            )?;
            self.cuda.launch(
                Launch::new("recur", grid, 4 * STRIP_COLUMNS),
                &arguments![
                    chunks.address,
                    saves.address,
                    controls,
                    controls_stride,
                    weights.decay_rates,
                    weights.decay_biases,
                    net.key_heads,
                    net.value_heads,
                    net.key_size,
                    net.is_tiled,
                    stride,
                    *len,
                    matrices,
                    projected
                ],
            )?;
            self.cuda.launch(
                Launch::new("norm_and_gate", [rows, net.value_heads], 32),
                &arguments![
                    outputs,
                    stride,
                    weights.gains,
                    net.value_size,
                    model.norm_epsilon,
                    output.address
                ],
            )
        }
    }
}
