//! The KV blocks of layers that attend to every position, and the prefix cache over them.
//!
//! A full block is cached under its tokens and the prefix before them. Keys hold the tokens themselves,
//! so no hash collision can serve another prompt's KV.

use brim_step::{BLOCK_TOKENS, BlockId, TokenId};

use super::pool::Pool;

/// Identifies a cached block and all before it. Never reused, so a stale child can't match.
pub type PrefixId = u128;
pub type BlockPool = Pool<(PrefixId, [TokenId; BLOCK_TOKENS])>;

/// One sequence's blocks, in order. The first `cached` are in the prefix cache.
pub struct BlockTable {
    /// The prefix before its first block. Each tenant and salt has its own, so none can probe another's prompts.
    root: PrefixId,
    pub blocks: Vec<BlockId>,
    pub cached: usize,
}

/// Of a cached block.
pub fn prefix(pool: &BlockPool, block: BlockId) -> PrefixId {
    pool.serial(block).into()
}

impl BlockTable {
    pub fn new(tenant: usize, salt: u64) -> Self {
        Self {
            root: (tenant as PrefixId + 1) << 64 | PrefixId::from(salt),
            blocks: Vec::new(),
            cached: 0,
        }
    }

    /// The blocks that the cache has for the start of `tokens`.
    pub fn find(&self, pool: &BlockPool, tokens: &[TokenId]) -> Vec<BlockId> {
        let blocks = tokens
            .as_chunks()
            .0
            .iter()
            .scan(self.root, |before, tokens| {
                let block = pool.get(&(*before, *tokens))?;
                *before = prefix(pool, block);
                Some(block)
            });
        blocks.collect()
    }

    /// Fills an empty table with cached blocks.
    pub fn start(&mut self, pool: &mut BlockPool, hits: Vec<BlockId>) {
        hits.iter().for_each(|&block| pool.reuse(block));
        (self.cached, self.blocks) = (hits.len(), hits);
    }

    /// Adds blocks until the table holds `positions`, or gives `false` when the pool runs out.
    pub fn grow(&mut self, pool: &mut BlockPool, positions: usize) -> bool {
        while self.blocks.len() * BLOCK_TOKENS < positions {
            let Some(block) = pool.take() else {
                return false;
            };
            self.blocks.push(block);
        }
        true
    }

    /// Adds the blocks that the `computed` tokens have filled to the prefix cache.
    pub fn cache_full_blocks(&mut self, pool: &mut BlockPool, computed: &[TokenId]) {
        for tokens in &computed.as_chunks().0[self.cached..] {
            let before = self.blocks[..self.cached]
                .last()
                .map_or(self.root, |&block| prefix(pool, block));
            self.blocks[self.cached] = pool.cache(self.blocks[self.cached], (before, *tokens));
            self.cached += 1;
        }
    }

    /// Last block first, so that a prefix outlives its continuations in the cache.
    pub fn release(&mut self, pool: &mut BlockPool) {
        self.cached = 0;
        self.blocks
            .drain(..)
            .rev()
            .for_each(|block| pool.release(block));
    }
}
