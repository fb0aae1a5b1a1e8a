//! The current step, laid out for the kernels. Each `repr(C)` struct has a twin in
//! `kernels/step.cuh`.

use std::ops::Range;

use anyhow::Result;
use brim_step::{
    BLOCK_TOKENS, BlockId, Chunk, MAX_ADJUSTMENTS, MAX_TOP_LOGPROBS, ModelShape, Rules, Sampled,
    Sampling, Scored, TokenId,
};
use bytemuck::{Pod, Zeroable};

use super::attention::Attention;
use super::cuda::{Address, Cuda};
use super::recurrence::States;
use crate::device::Setup;
use crate::draw::draw;
use crate::model;
use crate::validate::{Table, ValidStep};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Row {
    token: TokenId,
    position: u32,
    token_type: u32,
    last_seen: u32,
    blocks: [BlockId; 2],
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
    pub fn new(cuda: &mut Cuda, most: usize) -> Result<Self> {
        Ok(Self {
            list: Vec::with_capacity(most),
            address: cuda.allocate(most * size_of::<T>())?,
        })
    }

    pub fn upload(&self, cuda: &mut Cuda) -> Result<()> {
        cuda.upload(self.address, bytemuck::cast_slice(&self.list))
    }
}

/// One chunk.
pub struct Span {
    pub rows: Range<usize>,
    /// Of its first row.
    pub position: usize,
    /// For each pool, where its table would start in [`Batch::blocks`] if it had every block.
    pub tables: [isize; 2],
}

pub struct Batch {
    pub rows: Mirrored<Row>,
    chunks: Vec<Span>,
    /// For each kind of layer, and each layer's kind.
    attention: (Vec<Attention>, Vec<usize>),
    pub states: Option<States>,
    pub samplers: Mirrored<Sampler>,
    pub blocks: Mirrored<BlockId>,
    pub adjustments: Mirrored<Adjustment>,
    pub masks: Mirrored<u32>,
    pub choices: Mirrored<Choice>,
    shape: ModelShape,
    /// Rows at the end that only fill a graph's size.
    pub padding: usize,
    /// Positions attended by the rows that are not padding, in a full layer and in a windowed one.
    pub pairs: [usize; 2],
    /// One past each pool, for padding to write to.
    spare_blocks: [BlockId; 2],
}

impl Batch {
    pub fn new(cuda: &mut Cuda, setup: &Setup) -> Result<Self> {
        let (shape, capacity) = (&setup.model.shape, setup.capacity);
        let sequences = capacity.step_sequences;
        let longest_table = shape.context.div_ceil(BLOCK_TOKENS).min(capacity.kv_blocks);
        let (layouts, layout_of) = setup.model.kinds(model::Attention::layout);
        let attention = layouts
            .into_iter()
            .map(|heads| Attention::new(cuda, heads, setup));
        let attention = (attention.collect::<Result<_>>()?, layout_of);
        let tables = sequences * (1 + usize::from(shape.window.is_some()));
        Ok(Self {
            rows: Mirrored::new(cuda, capacity.step_tokens)?,
            chunks: Vec::with_capacity(sequences),
            attention,
            states: (setup
                .model
                .delta_net()
                .map(|net| States::new(cuda, net, setup)))
            .transpose()?,
            samplers: Mirrored::new(cuda, sequences)?,
            blocks: Mirrored::new(cuda, tables * longest_table)?,
            adjustments: Mirrored::new(cuda, sequences * MAX_ADJUSTMENTS.min(shape.vocabulary))?,
            masks: Mirrored::new(cuda, sequences * shape.mask_words())?,
            shape: *shape,
            choices: Mirrored::new(cuda, sequences)?,
            padding: 0,
            pairs: [0; 2],
            spare_blocks: [capacity.kv_blocks, capacity.window_blocks]
                .map(|blocks| blocks as BlockId),
        })
    }

    pub fn attention(&self, layer: usize) -> &Attention {
        &self.attention.0[self.attention.1[layer]]
    }

    /// `graph_size` is the rows that it is padded to.
    pub fn lay_out(&mut self, step: ValidStep, graph_size: Option<usize>) {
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
            self.push(
                Some(chunk),
                &step.tokens[chunk.tokens.clone()],
                [None, self.shape.window].map(|window| step.table(chunk, window)),
                chunk.sampled().map(|(row, position, sampling)| {
                    (row, position, sampling, step.rules(chunk, row))
                }),
            );
        }
        self.pairs = [usize::MAX, self.shape.window.unwrap_or(0)].map(|window| {
            self.rows
                .list
                .iter()
                .map(|row| window.min(row.last_seen as usize + 1))
                .sum()
        });
        let spare_blocks = self.spare_blocks;
        for _ in 0..self.padding {
            self.push(
                None,
                &[0],
                spare_blocks.each_ref().map(|block| Table {
                    first: 0,
                    blocks: std::slice::from_ref(block),
                }),
                [(self.rows.list.len(), 1, Sampling::GREEDY, Rules::default())],
            );
        }
        for attention in &mut self.attention.0 {
            attention.lay_out(&self.chunks, graph_size.is_some());
        }
        self.states
            .iter_mut()
            .for_each(|states| states.lay_out(step, graph_size));
    }

    /// With no chunk, it is a row of padding.
    fn push(
        &mut self,
        chunk: Option<&Chunk>,
        tokens: &[TokenId],
        tables: [Table; 2],
        sampled: impl IntoIterator<Item = (usize, usize, Sampling, Rules)>,
    ) {
        let start = chunk.map_or(0, |chunk| chunk.start);
        let mut span = Span {
            rows: self.rows.list.len()..self.rows.list.len() + tokens.len(),
            position: start,
            tables: [0; 2],
        };
        for (pool, table) in tables
            .iter()
            .enumerate()
            .take(1 + usize::from(self.shape.window.is_some()))
        {
            span.tables[pool] = self.blocks.list.len() as isize - table.first as isize;
            self.blocks.list.extend(table.blocks);
        }
        self.chunks.push(span);
        self.rows
            .list
            .extend((start..).zip(tokens).map(|(position, &token)| Row {
                token,
                position: position as u32,
                token_type: chunk.map_or(0, |chunk| chunk.token_type(position)) as u32,
                last_seen: chunk.map_or(0, |chunk| chunk.last_seen(position, &self.shape)) as u32,
                blocks: tables.map(|table| table.block_of(position)),
            }));

        self.samplers
            .list
            .extend(
                sampled
                    .into_iter()
                    .map(|(row, position, sampling, rules)| Sampler {
                        row: row as u32,
                        sharpness: sampling.temperature.recip(),
                        top_k: if (sampling.top_k as usize) < self.shape.vocabulary {
                            sampling.top_k
                        } else {
                            0
                        },
                        top_p: sampling.top_p,
                        draw: draw(&sampling, position).unwrap_or(-1.0),
                        logprobs: (sampling.logprobs).map_or(-1, |count| {
                            usize::from(count).min(self.shape.vocabulary) as i32
                        }),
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
                    }),
            );
    }

    pub fn upload(&self, cuda: &mut Cuda) -> Result<()> {
        self.rows.upload(cuda)?;
        self.attention
            .0
            .iter()
            .try_for_each(|attention| attention.upload(cuda))?;
        self.states
            .iter()
            .try_for_each(|states| states.upload(cuda))?;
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
