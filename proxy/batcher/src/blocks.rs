//! The pool of KV blocks, and the prefix cache over it.
//!
//! A block is written by one sequence until it is full. It is then sealed under the tokens that it
//! holds and the prefix before them, and from then on it is only read, by any number of sequences.
//! Keys hold the tokens themselves, so no hash collision can serve another prompt's KV.

use std::collections::{BTreeMap, HashMap};

use brim_step::{BLOCK_TOKENS, BlockId, TokenId};

/// Names a sealed block's whole prefix. Never reused, so a stale child can't match.
type PrefixId = u64;
type Key = (PrefixId, [TokenId; BLOCK_TOKENS]);

#[derive(Clone, Default)]
struct Block {
    holders: u32,
    sealed: Option<(Key, PrefixId)>,
    /// Its key in `evictable`, while it is there.
    released: u64,
}

/// One sequence's blocks, in order. The first `sealed` are in the prefix cache.
#[derive(Debug)]
pub struct BlockTable {
    /// The prefix before its first block. Each tenant has its own, so none can probe another's prompts.
    root: PrefixId,
    blocks: Vec<BlockId>,
    sealed: usize,
}

impl BlockTable {
    pub fn of(account: usize) -> Self {
        Self {
            root: PrefixId::MAX - account as PrefixId,
            blocks: Vec::new(),
            sealed: 0,
        }
    }

    pub fn blocks(&self) -> &[BlockId] {
        &self.blocks
    }
}

pub struct BlockPool {
    blocks: Vec<Block>,
    empty: Vec<BlockId>,
    /// Sealed blocks that nobody holds, least recently used first.
    evictable: BTreeMap<u64, BlockId>,
    cache: HashMap<Key, BlockId>,
    /// Counts seals and releases.
    ticks: u64,
}

impl BlockPool {
    pub fn new(size: usize) -> Self {
        Self {
            blocks: vec![Block::default(); size],
            empty: (0..size as BlockId).rev().collect(),
            evictable: BTreeMap::new(),
            cache: HashMap::with_capacity(size),
            ticks: 0,
        }
    }

    /// Blocks that no sequence holds.
    pub fn available(&self) -> usize {
        self.empty.len() + self.evictable.len()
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

    /// Fills an empty table with blocks for `positions`, the first of them from the cache as far as
    /// `reusable` matches, and gives how many positions those hold. Does nothing unless `spare`
    /// blocks would still be available.
    pub fn admit(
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
            .filter(|&&b| self.blocks[b as usize].holders > 0)
            .count();
        if positions.div_ceil(BLOCK_TOKENS) - shared + spare > self.available() {
            table.blocks.clear();
            return None;
        }
        table.blocks.iter().for_each(|&block| self.hold(block));
        table.sealed = table.blocks.len();
        self.grow(table, positions)
            .then_some(table.sealed * BLOCK_TOKENS)
    }

    /// Adds blocks until the table holds `positions`, or gives `false` when the pool runs out.
    pub fn grow(&mut self, table: &mut BlockTable, positions: usize) -> bool {
        while table.blocks.len() * BLOCK_TOKENS < positions {
            let Some(block) = self.empty.pop().or_else(|| self.evict()) else {
                return false;
            };
            self.blocks[block as usize].holders = 1;
            table.blocks.push(block);
        }
        true
    }

    /// Offers the blocks that `computed` fills to the cache.
    pub fn seal(&mut self, table: &mut BlockTable, computed: &[TokenId]) {
        for tokens in &computed.as_chunks().0[table.sealed..] {
            let before = table.blocks[..table.sealed]
                .last()
                .and_then(|&block| self.prefix(block));
            let key = (before.unwrap_or(table.root), *tokens);
            let own = table.blocks[table.sealed];
            if let Some(&twin) = self.cache.get(&key) {
                // Another sequence computed the same prefix meanwhile; one copy is enough.
                self.hold(twin);
                self.let_go(own);
                table.blocks[table.sealed] = twin;
            } else {
                self.ticks += 1;
                self.blocks[own as usize].sealed = Some((key, self.ticks));
                self.cache.insert(key, own);
            }
            table.sealed += 1;
        }
    }

    /// Last block first, so that a prefix outlives its continuations in the cache.
    pub fn release(&mut self, table: &mut BlockTable) {
        table.sealed = 0;
        while let Some(block) = table.blocks.pop() {
            self.let_go(block);
        }
    }

    fn prefix(&self, block: BlockId) -> Option<PrefixId> {
        self.blocks[block as usize]
            .sealed
            .as_ref()
            .map(|&(_, prefix)| prefix)
    }

    fn hold(&mut self, id: BlockId) {
        let block = &mut self.blocks[id as usize];
        if block.holders == 0 {
            self.evictable.remove(&block.released);
        }
        block.holders += 1;
    }

    fn let_go(&mut self, id: BlockId) {
        let block = &mut self.blocks[id as usize];
        block.holders -= 1;
        match (block.holders, &block.sealed) {
            (0, None) => self.empty.push(id),
            (0, Some(_)) => {
                self.ticks += 1;
                block.released = self.ticks;
                self.evictable.insert(self.ticks, id);
            }
            _ => {}
        }
    }

    fn evict(&mut self) -> Option<BlockId> {
        let (_, id) = self.evictable.pop_first()?;
        let (key, _) = self.blocks[id as usize].sealed.take()?;
        self.cache.remove(&key);
        Some(id)
    }
}
