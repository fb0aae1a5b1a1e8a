//! Cuts a step's attention into tiles, one for each thread block, so that none holds the step up.
//!
//! A tile is some queries of one sequence over a run of its KV blocks. A context that is longer than
//! the card's fair share of the work is split among several. Each `repr(C)` struct has a twin in
//! `kernels/step.cuh`.

use std::ops::Range;

use brim_step::BLOCK_TOKENS;
use bytemuck::{Pod, Zeroable};

/// These two are fixed in the kernels.
pub const WARP_QUERIES: usize = 16;
pub const STAGE_BLOCKS: usize = 2;
/// One thread adds up a query's partial results.
const MOST_SPLITS: usize = 64;
/// For each warp of a tile. With less work, writing the partial result costs more than splitting saves.
const LEAST_STAGES: usize = 2;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Tile {
    first_query: u32,
    queries: u32,
    table: i32,
    first_block: u32,
    end_block: u32,
    partial: i32,
}

impl Tile {
    fn stages(&self) -> Range<usize> {
        self.first_block as usize / STAGE_BLOCKS..(self.end_block as usize).div_ceil(STAGE_BLOCKS)
    }
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Merge {
    first_query: u32,
    queries: u32,
    first_partial: u32,
    splits: u32,
}

/// The tiles of one launch. Each stands for one thread block in every KV head.
pub struct Tiling {
    pub warps: usize,
    /// How many tiles the card runs at once. With none, no context is split.
    slots: usize,
    /// Query heads for each KV head.
    sharing: usize,
    window: usize,
    /// Whether each query attends to all of its chunk.
    pub is_bidirectional: bool,
    pub tiles: Vec<Tile>,
    pub merges: Vec<Merge>,
}

impl Tiling {
    pub fn new(warps: usize, slots: usize, sharing: usize, window: usize) -> Self {
        Self {
            warps,
            slots,
            sharing,
            window,
            is_bidirectional: false,
            tiles: Vec::new(),
            merges: Vec::new(),
        }
    }

    /// The most tiles and merges that so many rows can make.
    pub fn bounds(&self, rows: usize) -> (usize, usize) {
        let whole = rows * self.sharing.div_ceil(self.warps * WARP_QUERIES);
        (
            (whole + self.slots).min(whole * MOST_SPLITS),
            whole.min(self.slots),
        )
    }

    /// The most queries that leave a partial result, for each KV head.
    pub fn most_partials(&self) -> usize {
        2 * self.slots * self.warps * WARP_QUERIES
    }

    pub fn clear(&mut self) {
        self.tiles.clear();
        self.merges.clear();
    }

    /// Adds these rows of the step, the first of which is at `position` in its sequence.
    pub fn push(&mut self, rows: Range<usize>, position: usize, table: isize) {
        let (most, end) = (self.warps * WARP_QUERIES, rows.end * self.sharing);
        let position_of = |query: usize| position + query / self.sharing - rows.start;
        for first in (rows.start * self.sharing..end).step_by(most) {
            let queries = most.min(end - first);
            let first_seen = (position_of(first) + 1).saturating_sub(self.window);
            let last_query = if self.is_bidirectional {
                end
            } else {
                first + queries
            } - 1;
            self.tiles.push(Tile {
                first_query: first as u32,
                queries: queries as u32,
                table: table as i32,
                first_block: (first_seen / BLOCK_TOKENS) as u32,
                end_block: (position_of(last_query) / BLOCK_TOKENS + 1) as u32,
                partial: -1,
            });
        }
    }

    /// Splits the long contexts, and puts the longest tiles first, as the card starts them in order.
    pub fn balance(&mut self) {
        let total: usize = self.tiles.iter().map(|tile| tile.stages().len()).sum();
        let share = match self.slots {
            0 => usize::MAX,
            slots => total.div_ceil(slots).max(LEAST_STAGES * self.warps),
        };
        let mut partials = 0;
        for index in 0..self.tiles.len() {
            let (whole, stages) = (self.tiles[index], self.tiles[index].stages());
            let splits = stages.len().div_ceil(share).min(MOST_SPLITS);
            if splits == 1 {
                continue;
            }
            let edge = |split: usize| {
                let block = (stages.start + stages.len() * split / splits) * STAGE_BLOCKS;
                (block as u32).clamp(whole.first_block, whole.end_block)
            };
            let part = |split: usize| Tile {
                first_block: edge(split),
                end_block: edge(split + 1),
                partial: (partials + split) as i32,
                ..whole
            };
            self.tiles.extend((0..splits).map(part));
            // The last part takes the whole's place.
            self.tiles.swap_remove(index);
            self.merges.push(Merge {
                first_query: whole.first_query,
                queries: whole.queries,
                first_partial: partials as u32,
                splits: splits as u32,
            });
            partials += splits;
        }
        (self.tiles).sort_unstable_by_key(|tile| std::cmp::Reverse(tile.stages().len()));
    }

    /// Fills both lists with empty entries, to the fixed grids of a graph with so many rows.
    pub fn pad(&mut self, rows: usize) {
        let (tiles, merges) = self.bounds(rows);
        self.tiles.resize(tiles, Tile::zeroed());
        self.merges.resize(merges, Merge::zeroed());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An H100 runs 396 blocks of four warps at once, and Llama-3.1-8B has eight KV heads.
    const SLOTS: usize = 396 / 8;

    #[test]
    fn a_short_chunk_on_a_long_context_is_split_even_beside_a_whole_prompt() {
        let mut tiling = Tiling::new(4, SLOTS, 4, usize::MAX);
        tiling.push(0..1500, 0, 0);
        tiling.push(1500..1540, 120_000, 100);
        let total: usize = tiling.tiles.iter().map(|tile| tile.stages().len()).sum();
        tiling.balance();
        assert_eq!(tiling.merges.len(), 3);
        assert!(tiling.tiles[0].stages().len() <= total.div_ceil(SLOTS));
    }

    #[test]
    fn splits_cover_each_context_once_and_stay_within_their_buffers() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let warps = [1, 4][random.usize(..2)];
            let window = [1, 50, 4096, usize::MAX][random.usize(..4)];
            let mut tiling = Tiling::new(warps, random.usize(..200), random.usize(1..40), window);
            let mut rows = 0;
            for _ in 0..random.usize(1..30) {
                let (count, longest) = (random.usize(1..20), 1 << random.usize(..18));
                tiling.push(rows..rows + count, random.usize(..longest), 0);
                rows += count;
            }
            let whole = tiling.tiles.clone();
            tiling.balance();

            let (tiles, merges) = tiling.bounds(rows);
            assert!(tiling.tiles.len() <= tiles && tiling.merges.len() <= merges);
            let partials = tiling.tiles.iter().filter(|tile| tile.partial >= 0).count();
            assert!(partials * warps * WARP_QUERIES <= tiling.most_partials());
            tiling
                .tiles
                .sort_by_key(|tile| (tile.first_query, tile.first_block));
            let parts = tiling.tiles.chunk_by(|a, b| a.first_query == b.first_query);
            for (whole, parts) in whole.iter().zip(parts) {
                assert_eq!(
                    (parts[0].first_block, parts[parts.len() - 1].end_block),
                    (whole.first_block, whole.end_block)
                );
                assert!(parts.iter().all(|part| part.first_block < part.end_block));
                assert!(parts.windows(2).all(|two| {
                    two[0].end_block == two[1].first_block
                        && two[0].stages().end == two[1].stages().start
                }));
            }
        }
    }
}
