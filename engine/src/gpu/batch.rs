//! The current step, laid out for the kernels. Each `repr(C)` struct has a twin in
//! `kernels/step.cuh`.

use std::ops::Range;

use anyhow::Result;
use brim_step::{
    BLOCK_TOKENS, BlockId, MAX_ADJUSTMENTS, MAX_TOP_LOGPROBS, Rules, Sampled, Sampling, Scored,
    Step, TokenId,
};
use bytemuck::{Pod, Zeroable};

use super::attention::Attention;
use super::cuda::{Address, Cuda};
use crate::device::Setup;
use crate::draw::draw;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Row {
    token: TokenId,
    position: u32,
    block: BlockId,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Sampler {
    row: u32,
    sharpness: f32,
    top_k: u32,
    top_p: f32,
    draw: f32,
    logprobs: i32,
    may_end: u32,
    min_p: f32,
    forced: i32,
    first_adjustment: u32,
    adjustment_count: u32,
    mask: i32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Adjustment {
    token: TokenId,
    damping: f32,
    shift: f32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Entry {
    token: i32,
    logprob: f32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Choice {
    chosen: Entry,
    top: [Entry; MAX_TOP_LOGPROBS],
}

/// A list with a copy on the card at a fixed address, as a graph needs.
pub struct Mirrored<T> {
    pub list: Vec<T>,
    pub address: Address,
}

impl<T: Pod> Mirrored<T> {
    fn new(cuda: &mut Cuda, most: usize) -> Result<Self> {
        Ok(Self {
            list: Vec::with_capacity(most),
            address: cuda.allocate(most * size_of::<T>())?,
        })
    }

    fn upload(&self, cuda: &mut Cuda) -> Result<()> {
        cuda.upload(self.address, bytemuck::cast_slice(&self.list))
    }
}

pub struct Batch {
    pub rows: Mirrored<Row>,
    /// Each one's rows, its first position, and where its table starts in `blocks`.
    chunks: Vec<(Range<usize>, usize, usize)>,
    pub attention: Attention,
    pub samplers: Mirrored<Sampler>,
    pub blocks: Mirrored<BlockId>,
    pub adjustments: Mirrored<Adjustment>,
    pub masks: Mirrored<u32>,
    pub choices: Mirrored<Choice>,
    window: usize,
    /// Rows at the end that only fill a graph's size.
    pub padding: usize,
    /// Positions attended by the rows that are not padding.
    pub pairs: usize,
    vocabulary: usize,
    /// One past the pool, for padding to write to.
    spare_block: BlockId,
}

impl Batch {
    pub fn new(cuda: &mut Cuda, setup: &Setup) -> Result<Self> {
        let (shape, capacity) = (&setup.model.shape, setup.capacity);
        let sequences = capacity.step_sequences;
        let longest_table = shape.context.div_ceil(BLOCK_TOKENS).min(capacity.kv_blocks);
        Ok(Self {
            rows: Mirrored::new(cuda, capacity.step_tokens)?,
            chunks: Vec::with_capacity(sequences),
            attention: Attention::new(cuda, setup)?,
            samplers: Mirrored::new(cuda, sequences)?,
            blocks: Mirrored::new(cuda, sequences * longest_table)?,
            adjustments: Mirrored::new(cuda, sequences * MAX_ADJUSTMENTS.min(shape.vocabulary))?,
            masks: Mirrored::new(cuda, sequences * shape.mask_words())?,
            window: shape.window.unwrap_or(shape.context),
            choices: Mirrored::new(cuda, sequences)?,
            padding: 0,
            pairs: 0,
            vocabulary: shape.vocabulary,
            spare_block: capacity.kv_blocks as BlockId,
        })
    }

    /// `graph_size` is the rows that it is padded to.
    pub fn lay_out(&mut self, step: &Step, graph_size: Option<usize>) {
        self.rows.list.clear();
        self.chunks.clear();
        self.samplers.list.clear();
        self.blocks.list.clear();
        self.adjustments.list.clear();
        let adjustments = step.adjustments.iter();
        self.adjustments.list.extend(adjustments.map(
            |&brim_step::Adjustment {
                 token,
                 damping,
                 shift,
             }| Adjustment {
                token,
                damping,
                shift,
            },
        ));
        self.masks.list.clone_from(&step.masks);
        self.padding = graph_size.map_or(0, |size| size - step.tokens.len());
        for chunk in &step.chunks {
            let (tokens, table) = (
                &step.tokens[chunk.tokens.clone()],
                &step.blocks[chunk.blocks.clone()],
            );
            self.push(
                chunk.start,
                tokens,
                table,
                chunk.sampled().map(|(row, position, sampling)| {
                    (row, position, sampling, step.rules(chunk, row))
                }),
            );
        }
        self.pairs = self
            .rows
            .list
            .iter()
            .map(|row| self.window.min(row.position as usize + 1))
            .sum();
        for _ in 0..self.padding {
            self.push(
                0,
                &[0],
                &[self.spare_block],
                [(self.rows.list.len(), 1, Sampling::GREEDY, Rules::default())],
            );
        }
        self.attention.lay_out(&self.chunks, graph_size.is_some());
    }

    fn push(
        &mut self,
        start: usize,
        tokens: &[TokenId],
        table: &[BlockId],
        sampled: impl IntoIterator<Item = (usize, usize, Sampling, Rules)>,
    ) {
        let (first_row, end) = (self.rows.list.len(), start + tokens.len());
        (self.chunks).push((
            first_row..first_row + tokens.len(),
            start,
            self.blocks.list.len(),
        ));
        self.rows
            .list
            .extend((start..).zip(tokens).map(|(position, &token)| Row {
                token,
                position: position as u32,
                block: table[position / BLOCK_TOKENS],
            }));
        self.blocks
            .list
            .extend(&table[..end.div_ceil(BLOCK_TOKENS)]);

        self.samplers
            .list
            .extend(sampled.into_iter().map(|(row, position, sampling, rules)| {
                Sampler {
                    row: row as u32,
                    sharpness: sampling.temperature.recip(),
                    top_k: if (sampling.top_k as usize) < self.vocabulary {
                        sampling.top_k
                    } else {
                        0
                    },
                    top_p: sampling.top_p,
                    draw: draw(&sampling, position).unwrap_or(-1.0),
                    logprobs: (sampling.logprobs)
                        .map_or(-1, |count| usize::from(count).min(self.vocabulary) as i32),
                    may_end: sampling.may_end.into(),
                    min_p: sampling.min_p,
                    forced: rules.forced.map_or(-1, |token| token as i32),
                    first_adjustment: rules.adjustments.start as u32,
                    adjustment_count: rules.adjustments.len() as u32,
                    mask: if rules.mask.is_empty() {
                        -1
                    } else {
                        rules.mask.start as i32
                    },
                }
            }));
    }

    pub fn upload(&self, cuda: &mut Cuda) -> Result<()> {
        self.rows.upload(cuda)?;
        self.attention.upload(cuda)?;
        self.samplers.upload(cuda)?;
        self.adjustments.upload(cuda)?;
        self.masks.upload(cuda)?;
        self.blocks.upload(cuda)
    }

    pub fn download_choices(&mut self, cuda: &mut Cuda) -> Result<()> {
        let Mirrored { list, address } = &mut self.choices;
        list.resize(self.samplers.list.len() - self.padding, Choice::zeroed());
        cuda.download(*address, bytemuck::cast_slice_mut(list))
    }

    pub fn sampled(&self) -> impl Iterator<Item = Option<Sampled>> {
        let scored = |entry: &Entry| {
            Some(Scored {
                token: entry.token.try_into().ok()?,
                logprob: entry.logprob,
            })
        };
        self.choices
            .list
            .iter()
            .zip(&self.samplers.list)
            .map(move |(choice, sampler)| {
                let mut sampled = Sampled {
                    chosen: scored(&choice.chosen)?,
                    top_len: sampler.logprobs.max(0) as usize,
                    ..Sampled::default()
                };
                for (to, entry) in sampled.top.iter_mut().zip(&choice.top[..sampled.top_len]) {
                    *to = scored(entry)?;
                }
                Some(sampled)
            })
    }
}
