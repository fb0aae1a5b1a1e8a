//! A layer's experts on the card. `kernels/experts.cuh` says how rows reach them.

use anyhow::{Context, Result, ensure};
use brim_step::Precision;
use candle_core::{DType, Tensor};
use half::bf16;

use super::blocks::Layout;
use super::buffers::{Gpu, Operand, Rows, upload_new};
use super::cublas::{Format, Gemm};
use super::cuda::{Address, Cuda, Launch, arguments};
use super::operations::by_row;
use super::product::{BLOCK_ROWS, launch_product, mode};
use crate::device::{Setup, Unusable, Write, with_values};
use crate::model;
use crate::weights::{ExpertWeights, Weights, for_experts, round};

/// Of the kernels' structs.
const PICK_BYTES: usize = 12;
const SLOT_BYTES: usize = 8;
const GROUP_BYTES: usize = 12;
/// The most blocks down a grid.
const MOST_GROUPS: usize = 65_535;

/// What a model lacks is null.
pub struct Experts {
    /// One stack if the gates and the up matrices are stored alike, and else two.
    inner: Vec<Stack>,
    down: Stack,
    inner_biases: Address,
    output_biases: Address,
    scales: Address,
    /// Where the count of those that had a row goes.
    used: Address,
}

/// A matrix for each expert.
struct Stack {
    address: Address,
    layout: Layout,
    outputs: usize,
}

/// What all layers' experts work in.
pub struct Mixture {
    sizes: model::Experts,
    picks: Address,
    slots: Address,
    groups: Address,
    /// Each has a row for each slot.
    ungated: Rows,
    gated: Rows,
    outputs: Rows,
    /// A count for each layer, of which so many are loaded.
    used: Address,
    counts: Vec<u32>,
}

impl Mixture {
    pub fn new(cuda: &mut Cuda, sizes: model::Experts, setup: &Setup) -> Result<Self> {
        let picks = setup.capacity.step_tokens * sizes.active;
        ensure!(
            picks / BLOCK_ROWS[1] + sizes.count <= MOST_GROUPS,
            "a step has too many rows for this model's experts; lower batching.max_step_tokens"
        );
        Ok(Self {
            sizes,
            picks: cuda.allocate(picks * PICK_BYTES)?,
            slots: cuda.allocate(picks * SLOT_BYTES)?,
            groups: cuda.allocate(picks * GROUP_BYTES)?,
            ungated: Rows::new(cuda, picks, 2 * sizes.inner, Format::Bf16)?,
            gated: Rows::new(cuda, picks, sizes.inner, Format::Bf16)?,
            outputs: Rows::new(cuda, picks, setup.model.shape.hidden, Format::F32)?,
            used: cuda.allocate(setup.model.layers.len() * size_of::<u32>())?,
            counts: Vec::new(),
        })
    }

    /// The experts that had a row in the last step, summed over the layers.
    pub fn download_used(&mut self, cuda: &mut Cuda) -> Result<u64> {
        cuda.download(self.used, bytemuck::cast_slice_mut(&mut self.counts))?;
        Ok(self.counts.iter().copied().map(u64::from).sum())
    }
}

impl Gpu {
    pub fn upload_experts(&mut self, weights: ExpertWeights) -> Result<Experts> {
        let precision = for_experts(self.setup.precision);
        let rounded = |matrix: &Weights| match (matrix, precision) {
            (Weights::Dense(tensor), Precision::Int8 | Precision::Int4) => round(tensor, precision),
            _ => Ok(matrix.clone()),
        };
        let all = (weights.matrices.iter()).map(|own| own.iter().map(rounded).collect());
        let all: Vec<Vec<_>> = all.collect::<Result<_>>()?;
        let mut stack = |parts: std::ops::Range<usize>| {
            upload_stack(
                &mut self.cuda,
                &Vec::from_iter(all.iter().map(|own| &own[parts.clone()])),
            )
        };
        let inner = match layout_of(&all[0][0])? == layout_of(&all[0][1])? {
            true => vec![stack(0..2)?],
            false => vec![stack(0..1)?, stack(1..2)?],
        };
        let down = stack(2..3)?;
        let mut floats = |tensor: Option<Tensor>| match tensor {
            Some(tensor) => upload_new(&mut self.cuda, &tensor.flatten_all()?.to_vec1::<f32>()?),
            None => Ok(Address::default()),
        };
        let mixture = self.mixture.as_mut().context("the model has no experts")?;
        ensure!(
            mixture.counts.len() < self.setup.model.layers.len(),
            "every layer has its experts"
        );
        mixture.counts.push(0);
        Ok(Experts {
            inner,
            down,
            inner_biases: floats(weights.inner_biases)?,
            output_biases: floats(weights.output_biases)?,
            scales: floats(weights.scales)?,
            used: mixture.used.skip::<u32>(mixture.counts.len() - 1),
        })
    }

    pub fn run_experts(
        &mut self,
        input: &Operand,
        scores: &Rows,
        experts: &Experts,
        write: Write,
        output: &Rows,
    ) -> Result<()> {
        let (cuda, own) = (
            &mut self.cuda,
            self.mixture.as_ref().context("the model has no experts")?,
        );
        let (sizes, width) = (own.sizes, own.outputs.width);
        let (scores_stride, scores) = (scores.stride, scores.expect(Format::F32, sizes.count)?);
        ensure!(
            input.width == width,
            "the experts were given the wrong rows"
        );
        self.flops.per_row += 6 * sizes.active * sizes.inner * width;

        let picks = input.rows * sizes.active;
        // Small blocks suit while most experts' rows fit in one.
        let size = usize::from(2 * picks > BLOCK_ROWS[0] * sizes.count);
        let blocks = (size, picks.min(picks / BLOCK_ROWS[size] + sizes.count));
        let product = |stack: &Stack, (k, b), to: &Rows, column: usize| Gemm {
            m: stack.outputs,
            n: picks,
            k,
            a: stack.address,
            b,
            c: to.address.skip::<u8>(column * to.format.bytes()),
            c_stride: to.stride,
            c_format: to.format,
            adds: false,
        };
        // SAFETY: the buffers hold a full step's picks, each pick is of an expert that exists, and the
        // stacks have the sizes that the checkpoint's were checked against.
        unsafe {
            cuda.launch(
                Launch::new("route", [input.rows, 1], 32),
                &arguments![
                    scores,
                    scores_stride,
                    sizes.count,
                    sizes.active,
                    sizes.is_renormalised,
                    experts.scales,
                    own.picks
                ],
            )?;
            cuda.launch(
                Launch::new(
                    "group_picks",
                    [1, 1],
                    sizes.count.max(picks).next_multiple_of(32).min(1024),
                ),
                &arguments![
                    own.picks,
                    picks,
                    sizes.count,
                    sizes.active,
                    BLOCK_ROWS[size],
                    blocks.1,
                    own.slots,
                    own.groups,
                    experts.used
                ],
            )?;
            for (index, stack) in experts.inner.iter().enumerate() {
                let gemm = product(
                    stack,
                    (width, input.address),
                    &own.ungated,
                    index * sizes.inner,
                );
                launch_product(
                    cuda,
                    gemm,
                    stack.layout,
                    blocks,
                    [own.groups, own.slots],
                    mode(Write::Replace, Format::Bf16),
                )?;
            }
            let how = self.setup.model.activation;
            cuda.launch(
                by_row("gate", picks, sizes.inner / 8),
                &arguments![
                    own.ungated.address,
                    experts.inner_biases,
                    own.slots,
                    how.linear,
                    how.cubic,
                    how.limit,
                    how.offset,
                    sizes.inner,
                    own.gated.address
                ],
            )?;
            let gemm = product(
                &experts.down,
                (sizes.inner, own.gated.address),
                &own.outputs,
                0,
            );
            let routing = [own.groups, Address::default()];
            launch_product(
                cuda,
                gemm,
                experts.down.layout,
                blocks,
                routing,
                mode(Write::Replace, Format::F32),
            )?;
            cuda.launch(
                by_row("sum_experts", input.rows, width),
                &arguments![
                    own.picks,
                    sizes.active,
                    own.outputs.address,
                    experts.output_biases,
                    width,
                    mode(write, Format::F32),
                    output.expect(Format::F32, width)?
                ],
            )
        }
    }
}

fn layout_of(weights: &Weights) -> Result<Layout> {
    let (_, inputs) = weights.dims()?;
    Ok(
        (weights.scheme()).map_or(Layout::of_halves(inputs), |scheme| {
            Layout::new(scheme, inputs)
        }),
    )
}

/// Each expert's parts have whole bands.
fn upload_stack(cuda: &mut Cuda, experts: &[&[Weights]]) -> Result<Stack> {
    let (layout, (each, _)) = (layout_of(&experts[0][0])?, experts[0][0].dims()?);
    let outputs = each * experts[0].len();
    let address = cuda.allocate(layout.bytes(outputs * experts.len()))?;
    for (index, part) in experts.iter().copied().flatten().enumerate() {
        ensure!(
            layout_of(part)? == layout,
            Unusable("a layer's experts are not all stored alike".into())
        );
        let bands = match part {
            Weights::Blocks(blocks) => layout.pack(&**blocks),
            Weights::Dense(tensor) => with_values(
                &[tensor.to_dtype(DType::BF16)?],
                |values: &[&[bf16]]| Ok(layout.pack_halves(values[0])),
            )?,
        };
        cuda.upload(address.skip::<u8>(index * layout.bytes(each)), &bands)?;
    }
    Ok(Stack {
        address,
        layout,
        outputs,
    })
}
