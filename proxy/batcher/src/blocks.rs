//! The block manager: the pool of KV blocks, and the prefix cache over it.
//!
//! A block is written by one sequence until it is full. It is then cached under its tokens and the
//! prefix before them. From then on it is read-only, and any number of sequences can share it.
//! Keys hold the tokens themselves, so no hash collision can serve another prompt's KV.

use std::collections::{BTreeMap, HashMap};

use brim_step::{BLOCK_TOKENS, BlockId, TokenId};

/// Identifies a cached block and all before it. Never reused, so a stale child can't match.
type PrefixId = u128;
type Key = (PrefixId, [TokenId; BLOCK_TOKENS]);

#[derive(Clone, Default)]
struct Block {
    ref_count: u32,
    cache_entry: Option<(Key, PrefixId)>,
    /// Its key in `evictable`, while it is there.
    released_at: u64,
}

/// One sequence's blocks, in order. The first `cached` are in the prefix cache.
#[derive(Debug)]
pub struct BlockTable {
    /// The prefix before its first block. Each tenant and salt has its own, so none can probe another's prompts.
    root: PrefixId,
    blocks: Vec<BlockId>,
    cached: usize,
}

impl BlockTable {
    pub fn new(tenant: usize, salt: u64) -> Self {
        Self {
            root: (tenant as PrefixId + 1) << 64 | PrefixId::from(salt),
            blocks: Vec::new(),
            cached: 0,
        }
    }

    pub fn blocks(&self) -> &[BlockId] {
        &self.blocks
    }
}

pub struct BlockPool {
    blocks: Vec<Block>,
    free: Vec<BlockId>,
    /// Cached blocks that no sequence holds, least recently used first.
    evictable: BTreeMap<u64, BlockId>,
    cache: HashMap<Key, BlockId>,
    /// A counter that gives out prefix ids and the order of eviction.
    ticks: u64,
}

impl BlockPool {
    pub fn new(size: usize) -> Self {
        Self {
            blocks: vec![Block::default(); size],
            free: (0..size as BlockId).rev().collect(),
            evictable: BTreeMap::new(),
            cache: HashMap::with_capacity(size),
            ticks: 0,
        }
    }

    /// Blocks that no sequence holds.
    pub fn available(&self) -> usize {
        self.free.len() + self.evictable.len()
    }

    pub fn held(&self) -> usize {
        self.blocks.len() - self.available()
    }

    /// The blocks that the cache has for the start of `tokens`.
    pub fn cached(&self, table: &BlockTable, tokens: &[TokenId]) -> impl Iterator<Item = BlockId> {
        tokens
            .as_chunks()
            .0
            .iter()
            .scan(table.root, |prefix, tokens| {
                let block = *self.cache.get(&(*prefix, *tokens))?;
                *prefix = self.prefix(block)?;
                Some(block)
            })
    }

    /// Fills an empty table with blocks for `positions`, reusing cached blocks that match `reusable`.
    /// Returns the positions reused, or `None` if fewer than `spare` blocks would be left.
    pub fn allocate(
        &mut self,
        table: &mut BlockTable,
        reusable: &[TokenId],
        positions: usize,
        spare: usize,
    ) -> Option<usize> {
        table.blocks = self.cached(table, reusable).collect();
        let shared = table
            .blocks
            .iter()
            .filter(|&&b| self.blocks[b as usize].ref_count > 0)
            .count();
        if positions.div_ceil(BLOCK_TOKENS) - shared + spare > self.available() {
            table.blocks.clear();
            return None;
        }
        table.blocks.iter().for_each(|&block| self.retain(block));
        table.cached = table.blocks.len();
        self.grow(table, positions)
            .then_some(table.cached * BLOCK_TOKENS)
    }

    /// Adds blocks until the table holds `positions`, or gives `false` when the pool runs out.
    pub fn grow(&mut self, table: &mut BlockTable, positions: usize) -> bool {
        while table.blocks.len() * BLOCK_TOKENS < positions {
            let Some(block) = self.free.pop().or_else(|| self.evict()) else {
                return false;
            };
            self.blocks[block as usize].ref_count = 1;
            table.blocks.push(block);
        }
        true
    }

    /// Adds the blocks that the `computed` tokens have filled to the prefix cache.
    pub fn cache_full_blocks(&mut self, table: &mut BlockTable, computed: &[TokenId]) {
        for tokens in &computed.as_chunks().0[table.cached..] {
            let before = table.blocks[..table.cached]
                .last()
                .and_then(|&block| self.prefix(block));
            let key = (before.unwrap_or(table.root), *tokens);
            let own = table.blocks[table.cached];
            if let Some(&duplicate) = self.cache.get(&key) {
                // Another sequence computed the same prefix meanwhile; one copy is enough.
                self.retain(duplicate);
                self.unref(own);
                table.blocks[table.cached] = duplicate;
            } else {
                self.ticks += 1;
                self.blocks[own as usize].cache_entry = Some((key, self.ticks.into()));
                self.cache.insert(key, own);
            }
            table.cached += 1;
        }
    }

    /// Last block first, so that a prefix outlives its continuations in the cache.
    pub fn release(&mut self, table: &mut BlockTable) {
        table.cached = 0;
        while let Some(block) = table.blocks.pop() {
            self.unref(block);
        }
    }

    fn prefix(&self, block: BlockId) -> Option<PrefixId> {
        let (_, prefix) = self.blocks[block as usize].cache_entry.as_ref()?;
        Some(*prefix)
    }

    fn retain(&mut self, id: BlockId) {
        let block = &mut self.blocks[id as usize];
        if block.ref_count == 0 {
            self.evictable.remove(&block.released_at);
        }
        block.ref_count += 1;
    }

    fn unref(&mut self, id: BlockId) {
        let block = &mut self.blocks[id as usize];
        block.ref_count -= 1;
        match (block.ref_count, &block.cache_entry) {
            (0, None) => self.free.push(id),
            (0, Some(_)) => {
                self.ticks += 1;
                block.released_at = self.ticks;
                self.evictable.insert(self.ticks, id);
            }
            _ => {}
        }
    }

    fn evict(&mut self) -> Option<BlockId> {
        let (_, id) = self.evictable.pop_first()?;
        let (key, _) = self.blocks[id as usize].cache_entry.take()?;
        self.cache.remove(&key);
        Some(id)
    }
}
