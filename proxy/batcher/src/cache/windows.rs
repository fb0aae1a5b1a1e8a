//! The KV blocks of windowed layers. A sequence holds only those that its next chunk reads or writes.
//!
//! A full block is cached under the prefix of its twin in the pool of full attention.

use std::ops::Range;

use brim_step::{BLOCK_TOKENS, BlockId, ModelShape};

use super::blocks::PrefixId;
use super::pool::Pool;
use super::reuse::ReusePoints;

pub struct Windows {
    pub pool: Pool<PrefixId>,
    shape: ModelShape,
}

/// One sequence's blocks, from its `first`.
#[derive(Default)]
pub struct WindowTable {
    first: usize,
    blocks: Vec<BlockId>,
}

impl WindowTable {
    /// The positions that it reaches.
    pub fn end(&self) -> usize {
        (self.first + self.blocks.len()) * BLOCK_TOKENS
    }

    pub fn blocks_until(&self, end: usize) -> &[BlockId] {
        &self.blocks[..end.div_ceil(BLOCK_TOKENS) - self.first]
    }
}

impl Windows {
    pub fn new(blocks: usize, shape: &ModelShape) -> Option<Self> {
        shape.window.map(|_| Self {
            pool: Pool::new(blocks),
            shape: *shape,
        })
    }

    /// The blocks that are read to resume at a block boundary.
    pub fn behind(&self, position: usize) -> Range<usize> {
        self.shape.first_window_block(position)..position / BLOCK_TOKENS
    }

    /// What a sequence of `length` tokens reserves when it starts at `start`: its next position, and its
    /// whole first window. With less, many prompts could start that have no room to go on.
    pub fn first_end(&self, start: usize, length: usize) -> usize {
        (self.shape.window.unwrap_or(0).min(length)).max(start + 1)
    }

    /// Fills an empty table with the cached blocks behind `start`.
    pub fn start(&mut self, table: &mut WindowTable, start: usize, hits: Vec<BlockId>) {
        hits.iter().for_each(|&block| self.pool.reuse(block));
        (table.first, table.blocks) = (self.behind(start).start, hits);
    }

    /// Adds blocks until the table reaches `end`, or gives `false` when the pool runs out.
    pub fn grow(&mut self, table: &mut WindowTable, end: usize) -> bool {
        while table.end() < end {
            let Some(block) = self.pool.take() else {
                return false;
            };
            table.blocks.push(block);
        }
        true
    }

    /// Caches those of the sequence's blocks `filled` that it still holds.
    pub fn cache(
        &mut self,
        table: &mut WindowTable,
        filled: Range<usize>,
        prefix: impl Fn(usize) -> PrefixId,
    ) {
        for index in filled.start.max(table.first)..filled.end {
            let block = &mut table.blocks[index - table.first];
            *block = self.pool.cache(*block, prefix(index));
        }
    }

    /// Releases the blocks that the window has passed. Those from the middle of a prompt are the first
    /// to be evicted, or one long prompt would push every other chat out of the cache.
    pub fn slide(&mut self, table: &mut WindowTable, computed: usize, points: &ReusePoints) {
        let first = self.shape.first_window_block(computed);
        let (at_branch, at_end) = (
            self.behind(points.branch.unwrap_or(0)),
            self.behind(points.prompt_end),
        );
        for (index, block) in (table.first..).zip(table.blocks.drain(..first - table.first)) {
            self.pool
                .release_as(block, at_branch.contains(&index) || index >= at_end.start);
        }
        table.first = first;
    }

    /// Last block first, since the reuse points lie before the end.
    pub fn release(&mut self, table: &mut WindowTable) {
        table
            .blocks
            .drain(..)
            .rev()
            .for_each(|block| self.pool.release(block));
    }
}
