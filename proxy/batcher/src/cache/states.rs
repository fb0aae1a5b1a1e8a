//! Recurrent states: one that each sequence updates in place, and checkpoints to resume from.
//!
//! A checkpoint is a state at a block boundary, cached under that block's prefix. One inside a chunk
//! costs a write, so only reuse points get those. When a step ends on a boundary, the sequence's own
//! state becomes a checkpoint at no cost, and the next step reads it and writes to another. Each of
//! these replaces the one before, so the last is near the end of the answer, wherever that comes.

use std::ops::Range;

use brim_step::{BLOCK_TOKENS, Save, StateId, Step};

use super::blocks::PrefixId;
use super::pool::Pool;
use super::reuse::ReusePoints;

/// A checkpoint may evict another, so it must spare at least this many tokens.
const LEAST_GAIN: usize = 2 * BLOCK_TOKENS;

pub type StatePool = Pool<PrefixId>;

/// One sequence's states.
pub struct StateTable {
    /// Written by every step, after the chunk's last row.
    own: StateId,
    /// A checkpoint that the next step reads instead.
    from: Option<StateId>,
    /// The planned step's other saves, each after so many positions, in order.
    saves: Vec<(usize, StateId)>,
    /// The position of its last checkpoint that it won't replace.
    lasting: usize,
    /// The checkpoint that its next one replaces.
    latest: Option<PrefixId>,
}

impl StateTable {
    /// From the checkpoint at `start`, which position zero doesn't need.
    pub fn start(pool: &mut StatePool, start: usize, from: Option<StateId>) -> Option<Self> {
        from.inspect(|&checkpoint| pool.reuse(checkpoint));
        Some(Self {
            own: pool.take()?,
            from,
            saves: Vec::new(),
            lasting: start,
            latest: None,
        })
    }

    pub fn extra_saves(&self) -> usize {
        self.saves.len()
    }

    /// Plans a save at each reuse point inside the chunk, as far as the pool allows.
    pub fn plan_checkpoints(
        &mut self,
        pool: &mut StatePool,
        chunk: Range<usize>,
        points: &ReusePoints,
    ) {
        let mut last = self.lasting;
        for point in points.positions() {
            if (chunk.start + 1..chunk.end).contains(&point)
                && is_worthwhile(point, last, points)
                && let Some(state) = pool.take()
            {
                self.saves.push((point, state));
                last = point;
            }
        }
    }

    /// Plans a save to go back to if the draft token at `position` is rejected. Drafts are many and their
    /// gain is small, so they may not empty the cache.
    pub fn plan_rollback(&mut self, pool: &mut StatePool, position: usize) -> bool {
        let state = pool.has_one_to_spare().then(|| pool.take()).flatten();
        self.saves.extend(state.map(|state| (position, state)));
        state.is_some()
    }

    pub fn write(&self, step: &mut Step, chunk: Range<usize>) {
        let saves = self.saves.iter().copied().chain([(chunk.end, self.own)]);
        let saves = saves.map(|(position, state)| Save {
            rows: position - chunk.start,
            state,
        });
        step.set_states(self.from.unwrap_or(self.own), saves);
    }

    /// After a step that leaves `computed` positions. `prefix` gives the key for a checkpoint at a
    /// position, if one can be cached there.
    pub fn advance(
        &mut self,
        pool: &mut StatePool,
        computed: usize,
        points: &ReusePoints,
        prefix: impl Fn(usize) -> Option<PrefixId>,
    ) {
        self.from
            .take()
            .inspect(|&checkpoint| pool.release(checkpoint));
        let mut saves = std::mem::take(&mut self.saves);
        for (position, mut state) in saves.drain(..) {
            if position == computed {
                std::mem::swap(&mut state, &mut self.own);
            } else if let Some(key) = prefix(position)
                && self.accept_checkpoint(pool, position, key, points)
            {
                state = pool.cache(state, key);
            }
            pool.release(state);
        }
        self.saves = saves;
        if let Some(key) = prefix(computed)
            && self.accept_checkpoint(pool, computed, key, points)
            && let Some(next) = pool.take()
        {
            self.from = Some(pool.cache(std::mem::replace(&mut self.own, next), key));
        }
    }

    pub fn release(self, pool: &mut StatePool) {
        let saves = self.saves.into_iter().map(|(_, state)| state);
        saves
            .chain(self.from)
            .chain([self.own])
            .for_each(|state| pool.release(state));
    }

    /// Whether to cache a checkpoint at `position`. If so, the one that it replaces is dropped.
    fn accept_checkpoint(
        &mut self,
        pool: &mut StatePool,
        position: usize,
        key: PrefixId,
        points: &ReusePoints,
    ) -> bool {
        if !is_worthwhile(position, self.lasting, points) {
            return false;
        }
        self.latest
            .take()
            .inspect(|replaced| pool.discard(replaced));
        match points.positions().contains(&position) {
            true => self.lasting = position,
            false => self.latest = Some(key),
        }
        true
    }
}

fn is_worthwhile(position: usize, last: usize, points: &ReusePoints) -> bool {
    position >= last + LEAST_GAIN
        || (points.is_shared && position == points.prompt_end && position > last)
}
