//! The current step, laid out for the kernels. Each `repr(C)` struct has a twin in
//! `kernels/step.cuh`.

use anyhow::Result;
use brim_step::{
    BLOCK_TOKENS, BlockId, MAX_ADJUSTMENTS, MAX_TOP_LOGPROBS, Rules, Sampled, Sampling, Scored,
    Step, TokenId,
};
use bytemuck::{Pod, Zeroable};

use super::driver::{Address, Driver};
use crate::device::Setup;
use crate::draw::draw;

pub const TILE_QUERIES: usize = 16;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Row {
    token: TokenId,
    position: u32,
    block: BlockId,
    table: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Tile {
    first_query: u32,
    queries: u32,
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
    fn new(driver: &mut impl Driver, most: usize) -> Result<Self> {
        Ok(Self {
            list: Vec::with_capacity(most),
            address: driver.allocate(most * size_of::<T>())?,
        })
    }

    fn upload(&self, driver: &mut impl Driver) -> Result<()> {
        driver.upload(self.address, bytemuck::cast_slice(&self.list))
    }
}

pub struct Batch {
    pub rows: Mirrored<Row>,
    /// Those of decodes come first.
    pub tiles: Mirrored<Tile>,
    pub decode_tiles: usize,
    pub samplers: Mirrored<Sampler>,
    pub blocks: Mirrored<BlockId>,
    pub adjustments: Mirrored<Adjustment>,
    pub masks: Mirrored<u32>,
    pub choices: Mirrored<Choice>,
    pub window: usize,
    /// Rows at the end that only fill a graph's size.
    pub padding: usize,
    /// Positions attended by the rows that are not padding.
    pub pairs: usize,
    sharing: usize,
    vocabulary: usize,
    /// One past the pool, for padding to write to.
    spare_block: BlockId,
}

impl Batch {
    pub fn new(
        driver: &mut impl Driver,
        Setup {
            model, capacity, ..
        }: &Setup,
    ) -> Result<Self> {
        let (shape, sequences) = (&model.shape, capacity.step_sequences);
        let sharing = shape.heads / shape.kv_heads;
        let longest_table = shape.context.div_ceil(BLOCK_TOKENS).min(capacity.kv_blocks);
        Ok(Self {
            rows: Mirrored::new(driver, capacity.step_tokens)?,
            tiles: Mirrored::new(
                driver,
                capacity.step_tokens * sharing / TILE_QUERIES + sequences,
            )?,
            decode_tiles: 0,
            samplers: Mirrored::new(driver, sequences)?,
            blocks: Mirrored::new(driver, sequences * longest_table)?,
            adjustments: Mirrored::new(driver, sequences * MAX_ADJUSTMENTS.min(shape.vocabulary))?,
            masks: Mirrored::new(driver, sequences * shape.mask_words())?,
            window: shape.window.unwrap_or(shape.context),
            choices: Mirrored::new(driver, sequences)?,
            padding: 0,
            pairs: 0,
            sharing,
            vocabulary: shape.vocabulary,
            spare_block: capacity.kv_blocks as BlockId,
        })
    }

    pub fn lay_out(&mut self, step: &Step, padding: usize) {
        self.rows.list.clear();
        self.tiles.list.clear();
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
        self.decode_tiles = 0;
        self.padding = padding;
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
        for _ in 0..padding {
            self.push(
                0,
                &[0],
                &[self.spare_block],
                [(self.rows.list.len(), 1, Sampling::GREEDY, Rules::default())],
            );
        }
    }

    fn push(
        &mut self,
        start: usize,
        tokens: &[TokenId],
        table: &[BlockId],
        sampled: impl IntoIterator<Item = (usize, usize, Sampling, Rules)>,
    ) {
        let (first_query, end) = (self.rows.list.len() * self.sharing, start + tokens.len());
        self.rows
            .list
            .extend((start..).zip(tokens).map(|(position, &token)| Row {
                token,
                position: position as u32,
                block: table[position / BLOCK_TOKENS],
                table: self.blocks.list.len() as u32,
            }));
        self.blocks
            .list
            .extend(&table[..end.div_ceil(BLOCK_TOKENS)]);

        let end_query = self.rows.list.len() * self.sharing;
        for first in (first_query..end_query).step_by(TILE_QUERIES) {
            let tile = Tile {
                first_query: first as u32,
                queries: TILE_QUERIES.min(end_query - first) as u32,
            };
            if tokens.len() == 1 {
                self.tiles.list.insert(self.decode_tiles, tile);
                self.decode_tiles += 1;
            } else {
                self.tiles.list.push(tile);
            }
        }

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

    pub fn upload(&self, driver: &mut impl Driver) -> Result<()> {
        self.rows.upload(driver)?;
        self.tiles.upload(driver)?;
        self.samplers.upload(driver)?;
        self.adjustments.upload(driver)?;
        self.masks.upload(driver)?;
        self.blocks.upload(driver)
    }

    pub fn download_choices(&mut self, driver: &mut impl Driver) -> Result<()> {
        let Mirrored { list, address } = &mut self.choices;
        list.resize(self.samplers.list.len() - self.padding, Choice::zeroed());
        driver.download(*address, bytemuck::cast_slice_mut(list))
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
