//! The block manager: what each sequence holds of the engine's three pools, and the prefix cache over them.
//!
//! A running sequence always holds enough to compute its next position: KV blocks for all its tokens,
//! the blocks of its window, and a state. Whatever else a step could use is taken only if it is free,
//! and is given back after the step. So a sequence that runs alone never waits for memory.

mod blocks;
mod pool;
mod reuse;
mod states;
mod windows;

use std::ops::Range;

use brim_step::{BLOCK_TOKENS, BlockId, Handshake, StateId, Step, TokenId};

use self::blocks::{BlockPool, BlockTable, PrefixId, prefix};
use self::pool::Pool;
use self::reuse::ReusePoints;
use self::states::{StatePool, StateTable};
use self::windows::{WindowTable, Windows};

pub struct Cache {
    blocks: BlockPool,
    windows: Option<Windows>,
    states: Option<StatePool>,
}

/// What one sequence holds.
pub struct Tables {
    kv: BlockTable,
    window: Option<WindowTable>,
    state: Option<StateTable>,
    points: ReusePoints,
}

/// The longest prefix that every kind of layer can resume from.
#[derive(Default)]
struct Hit {
    blocks: Vec<BlockId>,
    window: Vec<BlockId>,
    checkpoint: Option<StateId>,
    /// The positions that the KV blocks alone reach.
    in_kv: usize,
}

impl Tables {
    pub fn new(tenant: usize, salt: u64, prompt_len: usize, shares_prompt: bool) -> Self {
        Self {
            kv: BlockTable::new(tenant, salt),
            window: None,
            state: None,
            points: ReusePoints::of_prompt(prompt_len, shares_prompt),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.kv.blocks.is_empty()
    }

    /// In the planned step. `None` if it has no recurrent state.
    pub fn extra_saves(&self) -> Option<usize> {
        self.state.as_ref().map(StateTable::extra_saves)
    }

    pub fn blocks_until(&self, end: usize) -> &[BlockId] {
        &self.kv.blocks[..end.div_ceil(BLOCK_TOKENS)]
    }

    /// Gives the step's last chunk its window blocks and its states.
    pub fn write(&self, step: &mut Step, chunk: Range<usize>) {
        if let Some(window) = &self.window {
            step.set_window_blocks(window.blocks_until(chunk.end));
        }
        if let Some(state) = &self.state {
            state.write(step, chunk);
        }
    }
}

impl Cache {
    pub fn new(
        Handshake {
            shape, capacity, ..
        }: &Handshake,
    ) -> Self {
        Self {
            blocks: Pool::new(capacity.kv_blocks),
            windows: Windows::new(capacity.window_blocks, shape),
            states: (shape.costs().state_bytes > 0).then(|| Pool::new(capacity.states)),
        }
    }

    /// KV blocks, window blocks and states.
    pub fn held(&self) -> [usize; 3] {
        let [windows, states] = self.other_pools().map(|pool| pool.map_or(0, Pool::held));
        [self.blocks.held(), windows, states]
    }

    /// The share of the fullest pool that is held.
    pub fn usage(&self) -> f64 {
        let others = self.other_pools().into_iter().flatten();
        others.map(Pool::usage).fold(self.blocks.usage(), f64::max)
    }

    /// How many of `tokens` a sequence would not have to compute.
    pub fn cached_tokens(&self, tables: &Tables, tokens: &[TokenId]) -> usize {
        self.find(tables, tokens).blocks.len() * BLOCK_TOKENS
    }

    /// Fills empty tables for a sequence of `length` tokens, reusing what the cache has of `reusable`.
    /// Returns the positions reused, or `None` if fewer than `spare` blocks of a pool would be left.
    pub fn admit(
        &mut self,
        tables: &mut Tables,
        reusable: &[TokenId],
        length: usize,
        spare: usize,
    ) -> Option<usize> {
        let hit = self.find(tables, reusable);
        let start = hit.blocks.len() * BLOCK_TOKENS;
        let more = |end: usize| (end - start).div_ceil(BLOCK_TOKENS) + spare;
        let has_room = self
            .blocks
            .has_room(hit.blocks.iter().copied(), more(length))
            && (self.windows.as_ref()).is_none_or(|windows| {
                (windows.pool).has_room(
                    hit.window.iter().copied(),
                    more(windows.first_end(start, length)),
                )
            })
            && (self.states.as_ref())
                .is_none_or(|states| states.has_room(hit.checkpoint.into_iter(), 1));
        if !has_room {
            return None;
        }
        // After a preemption it would find its own blocks, so only the first time shows a branch.
        tables.points.branch.get_or_insert(hit.in_kv);
        tables.kv.start(&mut self.blocks, hit.blocks);
        tables.kv.grow(&mut self.blocks, length);
        if let Some(windows) = &mut self.windows {
            let table = tables.window.insert(WindowTable::default());
            windows.start(table, start, hit.window);
            windows.grow(table, windows.first_end(start, length));
        }
        tables.state =
            (self.states.as_mut()).and_then(|pool| StateTable::start(pool, start, hit.checkpoint));
        Some(start)
    }

    /// Makes room for `length` tokens, and for computing the one at `position`, if the pools allow.
    pub fn grow(&mut self, tables: &mut Tables, length: usize, position: usize) -> bool {
        tables.kv.grow(&mut self.blocks, length)
            && (self.windows.as_mut().zip(tables.window.as_mut()))
                .is_none_or(|(windows, table)| windows.grow(table, position + 1))
    }

    /// Takes what a chunk can use of the free memory, and returns where the chunk has to end.
    pub fn reserve_chunk(
        &mut self,
        tables: &mut Tables,
        mut chunk: Range<usize>,
        is_cached: bool,
    ) -> usize {
        if let (Some(windows), Some(table)) = (&mut self.windows, &mut tables.window) {
            windows.grow(table, chunk.end);
            chunk.end = chunk.end.min(table.end());
        }
        if is_cached && let (Some(pool), Some(table)) = (&mut self.states, &mut tables.state) {
            table.plan_checkpoints(pool, chunk.clone(), &tables.points);
        }
        chunk.end
    }

    /// Makes room for a draft token at `position`, and for rejecting it, if the pools allow.
    pub fn reserve_draft(&mut self, tables: &mut Tables, position: usize) -> bool {
        self.grow(tables, position + 1, position)
            && (self.states.as_mut().zip(tables.state.as_mut()))
                .is_none_or(|(pool, table)| table.plan_rollback(pool, position))
    }

    /// After a sequence's step: caches what it has `computed` if `is_cached`, and releases what it has passed.
    pub fn advance(&mut self, tables: &mut Tables, computed: &[TokenId], is_cached: bool) {
        let Tables { kv, points, .. } = tables;
        let before = kv.cached;
        if is_cached {
            kv.cache_full_blocks(&mut self.blocks, computed);
        }
        let prefix = |index: usize| prefix(&self.blocks, kv.blocks[index]);
        if let (Some(windows), Some(table)) = (&mut self.windows, &mut tables.window) {
            windows.cache(table, before..kv.cached, prefix);
            windows.slide(table, computed.len(), points);
        }
        if let (Some(pool), Some(table)) = (&mut self.states, &mut tables.state) {
            table.advance(pool, computed.len(), points, |position| {
                let blocks = position / BLOCK_TOKENS;
                let is_new_boundary = position.is_multiple_of(BLOCK_TOKENS)
                    && (before + 1..=kv.cached).contains(&blocks);
                is_new_boundary.then(|| prefix(blocks - 1))
            });
        }
    }

    pub fn release(&mut self, tables: &mut Tables) {
        tables.kv.release(&mut self.blocks);
        if let (Some(windows), Some(mut table)) = (&mut self.windows, tables.window.take()) {
            windows.release(&mut table);
        }
        if let (Some(pool), Some(table)) = (&mut self.states, tables.state.take()) {
            table.release(pool);
        }
    }

    fn other_pools(&self) -> [Option<&Pool<PrefixId>>; 2] {
        [
            self.windows.as_ref().map(|windows| &windows.pool),
            self.states.as_ref(),
        ]
    }

    fn find(&self, tables: &Tables, tokens: &[TokenId]) -> Hit {
        let mut blocks = tables.kv.find(&self.blocks, tokens);
        let in_kv = blocks.len() * BLOCK_TOKENS;
        while !blocks.is_empty() {
            if let Some(hit) = self.resume_after(&blocks) {
                return Hit {
                    blocks,
                    in_kv,
                    ..hit
                };
            }
            blocks.pop();
        }
        Hit {
            in_kv,
            ..Hit::default()
        }
    }

    /// The window and the checkpoint that follow these cached blocks, if the cache has both.
    fn resume_after(&self, blocks: &[BlockId]) -> Option<Hit> {
        let (mut hit, prefix) = (Hit::default(), |&block| prefix(&self.blocks, block));
        if let Some(states) = &self.states {
            hit.checkpoint = Some(states.get(&prefix(blocks.last()?))?);
        }
        if let Some(windows) = &self.windows {
            let twins = blocks[windows.behind(blocks.len() * BLOCK_TOKENS)].iter();
            hit.window =
                (twins.map(|twin| windows.pool.get(&prefix(twin)))).collect::<Option<_>>()?;
        }
        Some(hit)
    }
}
