//! The loops that multiply rounded inputs by [`BlockPanels`]. They agree bit for bit.
//!
//! A few rows wait for memory, so each block is unpacked into registers and used at once. Many rows
//! wait for loads and stores, so a run of blocks is unpacked into the L1 cache, and three rows at a
//! time pass over it with their sums in registers.

use std::array::{from_fn, from_mut, from_ref};
use std::mem::MaybeUninit;
use std::ops::Range;

use super::block::{Grid, SPLIT, Step, run_length};
use super::dot::{Dot, Floats};
use super::input::{CHUNK, InputChunk};
use super::layout::{BLOCK, BlockPanels, WORDS};
use super::unpack::{Block, Cursor};
use crate::cpu::linear::Output;
use crate::cpu::memory::CACHE_LINE;
use crate::cpu::simd::Simd;
use crate::cpu::tiles::{TILE_ROWS, Tiles};

/// The most rows that share one unpacking of the weights.
pub const MOST_ROWS: usize = 96;

pub struct Product<'a, D, T> {
    pub dot: D,
    pub tiles: T,
    /// `[chunk][row]`.
    pub input: &'a [InputChunk],
    pub rows: usize,
    /// In each band but perhaps the last.
    pub band_rows: usize,
    pub matrix: &'a BlockPanels,
    pub output: Output<'a>,
}

impl<D: Dot, T: Tiles> Product<'_, D, T> {
    const HOLDS_BLOCK: bool = D::S::ACCUMULATORS >= 2 * WORDS;
    /// From here on, unpacking into the cache pays.
    const MANY_ROWS: usize = if Self::HOLDS_BLOCK { 18 } else { 12 };

    /// An item is one band of rows times two panels.
    pub fn items(&self) -> usize {
        self.rows.div_ceil(self.band_rows) * self.matrix.count.div_ceil(2)
    }

    /// # Safety
    /// The output must have room, and nothing else may use these items' part of it.
    pub unsafe fn run(&self, items: Range<usize>) {
        let (count, groups) = (self.matrix.count, BLOCK / self.matrix.layout.scheme.group);
        let uses_tiles = T::IS_PRESENT && groups == 1 && self.band_rows >= TILE_ROWS;
        // SAFETY: passed on to the caller.
        unsafe {
            if uses_tiles {
                self.tiles.configure(D::S::LANES, BLOCK);
            }
            for item in items {
                let (band, pair) = (item / count.div_ceil(2), item % count.div_ceil(2));
                let rows = band * self.band_rows..self.rows.min((band + 1) * self.band_rows);
                let panels = 2 * pair..count.min(2 * pair + 2);
                macro_rules! forms {
                    ($(($groups:literal, $run:expr)),*) => {
                        match (groups, run_length(self.matrix)) {
                            $(($groups, run) if const { D::IS_NARROW || $run == WORDS }
                                && (run == $run || !D::IS_NARROW) => {
                                self.item::<$groups, { $run }>(rows, panels, uses_tiles)
                            })*
                            form => unreachable!("no kernel for {form:?} groups and run"),
                        }
                    };
                }
                forms! { (1, 8), (2, 8), (1, 2), (2, 2), (1, 1), (2, 1), (1, SPLIT), (2, SPLIT) }
            }
            if uses_tiles {
                self.tiles.release();
            }
        }
    }

    unsafe fn item<const GROUPS: usize, const RUN: usize>(
        &self,
        rows: Range<usize>,
        panels: Range<usize>,
        uses_tiles: bool,
    ) {
        let (mut panel, has_many) = (panels.start, rows.len() >= Self::MANY_ROWS && !uses_tiles);
        while panel < panels.end {
            // SAFETY: passed on to the caller.
            unsafe {
                if const { D::PANELS > 0 } && has_many && panel + D::PANELS <= panels.end {
                    self.dot.enter(
                        #[inline(always)]
                        || match const { D::PANELS } {
                            1 => self.many_rows::<GROUPS, RUN, 1>(rows.clone(), panel),
                            _ => self.many_rows::<GROUPS, RUN, 2>(rows.clone(), panel),
                        },
                    );
                    panel += D::PANELS;
                } else if rows.len() == 1 {
                    self.dot.enter(
                        #[inline(always)]
                        || self.one_row::<GROUPS, RUN>(rows.start, panel),
                    );
                    panel += 1;
                } else {
                    self.dot.enter(
                        #[inline(always)]
                        || self.few_rows::<GROUPS, RUN>(rows.clone(), panel),
                    );
                    panel += 1;
                }
            }
        }
    }

    #[inline(always)]
    fn cursor(&self, panel: usize) -> Cursor<'_, D> {
        let BlockPanels { bytes, layout, .. } = self.matrix;
        Cursor::new(self.dot, layout, bytes.at(panel * layout.panel_bytes))
    }

    #[inline(always)]
    fn step<'s, const GROUPS: usize, const ROWS: usize, const PANELS: usize>(
        &self,
        inputs: &'s [InputChunk; ROWS],
        block: usize,
        weights: &'s [Block<D, GROUPS>; PANELS],
    ) -> Step<'s, D, GROUPS, ROWS, PANELS> {
        Step {
            dot: self.dot,
            inputs: from_fn(|row| &inputs[row][block % CHUNK]),
            weights,
            has_mins: self.matrix.layout.scheme.has_mins,
        }
    }

    #[inline(always)]
    fn zeros<'r, const PANELS: usize>(
        &self,
        room: &'r mut [MaybeUninit<[[Floats<D>; 2]; PANELS]>],
    ) -> &'r mut [[[Floats<D>; 2]; PANELS]] {
        for sums in &mut *room {
            sums.write([[self.dot.simd().splat(0.0); 2]; PANELS]);
        }
        // SAFETY: all of it was just written.
        unsafe { room.assume_init_mut() }
    }

    #[inline(always)]
    unsafe fn one_row<const GROUPS: usize, const RUN: usize>(&self, row: usize, panel: usize) {
        let (s, mut cursor) = (self.dot.simd(), self.cursor(panel));
        let (mut sums, mut fetched) = ([[[s.splat(0.0); 2]]], cursor.next);
        for block in 0..self.matrix.inputs.div_ceil(BLOCK) {
            let input = from_ref(&self.input[block / CHUNK * self.rows + row]);
            // SAFETY: the panel has this block.
            unsafe {
                cursor.with_block::<GROUPS, RUN, _>(
                    #[inline(always)]
                    |weights| self.step(input, block, &[weights]).add_to::<RUN>(&mut sums),
                )
            };
            cursor.prefetch_from(&mut fetched);
        }
        // SAFETY: passed on to the caller.
        unsafe { self.output.store(s, row, panel, &sums[0]) };
    }

    #[inline(always)]
    unsafe fn few_rows<const GROUPS: usize, const RUN: usize>(
        &self,
        rows: Range<usize>,
        panel: usize,
    ) {
        let (s, mut cursor) = (self.dot.simd(), self.cursor(panel));
        let mut room = [const { MaybeUninit::uninit() }; MOST_ROWS];
        let (sums, mut fetched) = (self.zeros::<1>(&mut room[..rows.len()]), cursor.next);
        for block in 0..self.matrix.inputs.div_ceil(BLOCK) {
            let inputs = &self.input[block / CHUNK * self.rows..][rows.clone()];
            // SAFETY: the panel has this block.
            let weights = unsafe {
                cursor.with_block::<GROUPS, RUN, _>(
                    #[inline(always)]
                    |block| [block],
                )
            };
            cursor.prefetch_from(&mut fetched);
            let mut done = 0;
            if T::IS_PRESENT && GROUPS == 1 && RUN != SPLIT && rows.len() >= TILE_ROWS {
                done = rows.len() - rows.len() % TILE_ROWS;
                // SAFETY: `run` configured the tiles.
                unsafe { self.add_in_tiles(&inputs[..done], block, &weights, sums) };
            }
            // Rows share the loads of a block that is not in registers.
            while !Self::HOLDS_BLOCK && done + 2 <= rows.len() {
                let (pair, sums) = (
                    &inputs[done..].as_chunks::<2>().0[0],
                    &mut sums[done..].as_chunks_mut().0[0],
                );
                self.step(pair, block, &weights).add_to::<RUN>(sums);
                done += 2;
            }
            for (input, sums) in inputs[done..].iter().zip(&mut sums[done..]) {
                (self.step(from_ref(input), block, &weights)).add_to::<RUN>(from_mut(sums));
            }
        }
        // SAFETY: passed on to the caller.
        unsafe { (self.output).store(s, rows.start, panel, sums.as_flattened()) };
    }

    #[inline(always)]
    unsafe fn many_rows<const GROUPS: usize, const RUN: usize, const PANELS: usize>(
        &self,
        rows: Range<usize>,
        first_panel: usize,
    ) {
        let (s, blocks) = (self.dot.simd(), self.matrix.inputs.div_ceil(BLOCK));
        let mut room = [const { MaybeUninit::uninit() }; MOST_ROWS];
        let sums = self.zeros::<PANELS>(&mut room[..rows.len()]);
        let mut cursors: [_; PANELS] = from_fn(|panel| self.cursor(first_panel + panel));
        let mut unpacked = [const { MaybeUninit::<[Block<D, GROUPS>; PANELS]>::uninit() }; CHUNK];
        let chunk_bytes = CHUNK * self.matrix.layout.panel_bytes / blocks;
        let lines = chunk_bytes.div_ceil(CACHE_LINE * rows.len().div_ceil(3));
        for first in (0..blocks).step_by(CHUNK) {
            let unpacked = &mut unpacked[..CHUNK.min(blocks - first)];
            // SAFETY: the panels have these blocks, and each is written before it is read.
            let weights = unsafe {
                for (panel, cursor) in cursors.iter_mut().enumerate() {
                    for room in &mut *unpacked {
                        let to = room.as_mut_ptr().cast::<Block<D, GROUPS>>().add(panel);
                        cursor.with_block::<GROUPS, RUN, _>(
                            #[inline(always)]
                            |block| to.write(block),
                        );
                    }
                }
                unpacked.assume_init_ref()
            };
            // The rows share the fetching of the next chunk, so memory works while they all do.
            let mut ahead: [_; PANELS] = from_fn(|panel| match first + CHUNK < blocks {
                true => cursors[panel].next,
                false => self.cursor(first_panel + PANELS + panel).next,
            });
            let inputs = &self.input[first / CHUNK * self.rows..][rows.clone()];
            let mut row = 0;
            while row < rows.len() {
                for _ in 0..lines {
                    for ahead in &mut ahead {
                        s.prefetch(*ahead);
                        *ahead = ahead.wrapping_add(CACHE_LINE);
                    }
                }
                let (inputs, sums) = (&inputs[row..], &mut sums[row..]);
                row += match rows.len() - row {
                    2 | 4 => self.pass::<GROUPS, RUN, 2, PANELS>(inputs, weights, sums),
                    _ => self.pass::<GROUPS, RUN, 3, PANELS>(inputs, weights, sums),
                };
            }
        }
        for (row, sums) in rows.zip(sums) {
            for (panel, sums) in (first_panel..).zip(sums) {
                // SAFETY: passed on to the caller.
                unsafe { self.output.store(s, row, panel, from_ref(sums)) };
            }
        }
    }

    /// Takes the first `ROWS` rows over a chunk, and says how many that was.
    #[inline(always)]
    fn pass<const GROUPS: usize, const RUN: usize, const ROWS: usize, const PANELS: usize>(
        &self,
        inputs: &[InputChunk],
        weights: &[[Block<D, GROUPS>; PANELS]],
        sums: &mut [[[Floats<D>; 2]; PANELS]],
    ) -> usize {
        let (inputs, sums) = (&inputs.as_chunks().0[0], &mut sums.as_chunks_mut().0[0]);
        let mut held: Grid<_, ROWS, PANELS> = *sums;
        // A loop with no branch needs no copies between registers.
        if const { !D::IS_NARROW } && !self.matrix.layout.scheme.has_mins {
            for (block, weights) in (0..CHUNK).zip(weights) {
                let mut step = self.step(inputs, block, weights);
                step.has_mins = false;
                step.add_to::<RUN>(&mut held);
            }
        } else {
            for (block, weights) in (0..CHUNK).zip(weights) {
                let mut step = self.step(inputs, block, weights);
                step.has_mins |= !D::IS_NARROW;
                step.add_to::<RUN>(&mut held);
            }
        }
        *sums = held;
        ROWS
    }

    /// For a multiple of [`TILE_ROWS`] rows. The tiles give the same whole numbers as the vectors.
    #[inline(always)]
    unsafe fn add_in_tiles<const GROUPS: usize>(
        &self,
        inputs: &[InputChunk],
        block: usize,
        weights: &[Block<D, GROUPS>; 1],
        sums: &mut [[[Floats<D>; 2]; 1]],
    ) {
        let (d, t, pair) = (self.dot, self.tiles, size_of::<[D::I; 2]>());
        let mut room = [const { MaybeUninit::<[D::I; 2]>::uninit() }; MOST_ROWS];
        let room = &mut room[..inputs.len()];
        let (words, whole) = (weights[0].words.as_ptr(), room.as_mut_ptr().cast::<D::I>());
        // SAFETY: the tiles are the caller's, and they write all of `room`.
        let whole = unsafe {
            t.load::<6>(words.cast(), pair);
            t.load::<7>(words.cast::<D::I>().add(1).cast(), pair);
            macro_rules! multiply {
                ($row:expr, $input:literal, $left:literal, $right:literal) => {{
                    let from = &raw const (*inputs.as_ptr().add($row))[block % CHUNK];
                    t.load::<$input>(from.cast(), size_of::<InputChunk>());
                    t.zero::<$left>();
                    t.zero::<$right>();
                    t.dot_bytes::<$left, $input, 6>();
                    t.dot_bytes::<$right, $input, 7>();
                    t.store::<$left>(whole.add(2 * $row).cast(), pair);
                    t.store::<$right>(whole.add(2 * $row + 1).cast(), pair);
                }};
            }
            // Two sets of tiles take turns, so that one works while the other is stored.
            for row in (0..inputs.len()).step_by(TILE_ROWS) {
                match row / TILE_ROWS % 2 {
                    0 => multiply!(row, 4, 0, 1),
                    _ => multiply!(row, 5, 2, 3),
                }
            }
            room.assume_init_ref()
        };
        for ((input, sums), &[left, right]) in inputs.iter().zip(sums).zip(whole) {
            let step = self.step(from_ref(input), block, weights);
            let seed = d.splat(step.inputs[0].seeds[0]);
            let seeded = [[[d.add(left, seed), d.add(right, seed)]]];
            step.add_group(0, seeded, from_mut(sums));
        }
    }
}
