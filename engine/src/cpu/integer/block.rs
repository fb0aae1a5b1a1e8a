//! The arithmetic of one block, which every loop shares.
//!
//! A group's sum is a whole number, so it is exact. Each output is then one chain of f32
//! multiply-adds over the groups in order, whatever the loop, the row count or the thread.

#![allow(clippy::needless_range_loop)]

use std::ops::Range;

use super::dot::{Dot, Floats};
use super::input::InputBlock;
use super::layout::{BlockPanels, WORDS};
use super::unpack::Block;
use crate::cpu::simd::Simd;

/// In place of a run's length: each weight is split into two of four bits.
pub const SPLIT: usize = 0;

/// How many words' products a narrow kernel can add in 16 bits.
pub fn run_length(matrix: &BlockPanels) -> usize {
    match matrix.layout.codes.largest {
        ..=16 => 8,
        17..=64 => 2,
        _ if matrix.favours_speed => 1,
        _ => SPLIT,
    }
}

/// For each row and panel, its two vectors.
pub type Grid<T, const ROWS: usize, const PANELS: usize> = [[[T; 2]; PANELS]; ROWS];

/// One block of a few rows and panels.
pub struct Step<'a, D: Dot, const GROUPS: usize, const ROWS: usize, const PANELS: usize> {
    pub dot: D,
    pub inputs: [&'a InputBlock; ROWS],
    pub weights: &'a [Block<D, GROUPS>; PANELS],
    pub has_mins: bool,
}

impl<D: Dot, const GROUPS: usize, const ROWS: usize, const PANELS: usize>
    Step<'_, D, GROUPS, ROWS, PANELS>
{
    #[inline(always)]
    pub fn add_to<const RUN: usize>(&self, sums: &mut Grid<Floats<D>, ROWS, PANELS>) {
        self.add_group(0, self.whole_sums::<RUN>(0), sums);
        if GROUPS == 2 {
            self.add_group(1, self.whole_sums::<RUN>(1), sums);
        }
    }

    #[inline(always)]
    fn whole_sums<const RUN: usize>(&self, group: usize) -> Grid<D::I, ROWS, PANELS> {
        let (d, words) = (self.dot, WORDS / GROUPS);
        let (first, zeros) = (group * words, [[[d.splat(0); 2]; PANELS]; ROWS]);
        let mut whole = zeros;
        for row in 0..ROWS {
            whole[row] = [[d.splat(self.inputs[row].seeds[group]); 2]; PANELS];
        }
        if const { !D::IS_NARROW } {
            return self.dots(whole, first..first + words, false);
        }
        let run = if RUN == SPLIT { words } else { RUN.min(words) };
        for index in 0..words / run {
            for part in 0..1 + i32::from(RUN == SPLIT) {
                let first = first + index * run;
                let narrow = self.dots(zeros, first..first + run, part == 1);
                let narrow = narrow.as_flattened().as_flattened();
                for (whole, &narrow) in
                    (whole.as_flattened_mut().as_flattened_mut().iter_mut()).zip(narrow)
                {
                    *whole = d.in_order(d.add(*whole, d.widen(narrow, 1 << (4 * part))));
                }
            }
        }
        whole
    }

    #[inline(always)]
    fn dots(
        &self,
        mut sums: Grid<D::I, ROWS, PANELS>,
        words: Range<usize>,
        of_highs: bool,
    ) -> Grid<D::I, ROWS, PANELS> {
        let d = self.dot;
        let weights = self.weights.each_ref().map(|block| {
            block
                .highs
                .as_ref()
                .filter(|_| of_highs)
                .unwrap_or(&block.words)
        });
        for word in words {
            for row in 0..ROWS {
                let four = self.inputs[row].whole.as_chunks::<4>().0[word];
                let input = d.splat(i32::from_ne_bytes(four.map(i8::cast_unsigned)));
                for panel in 0..PANELS {
                    for side in 0..2 {
                        let sum = &mut sums[row][panel][side];
                        *sum = d.in_order(d.dot(*sum, weights[panel][word][side], input));
                    }
                }
            }
        }
        sums
    }

    /// `whole` began at the group's seeds.
    #[inline(always)]
    pub fn add_group(
        &self,
        group: usize,
        whole: Grid<D::I, ROWS, PANELS>,
        sums: &mut Grid<Floats<D>, ROWS, PANELS>,
    ) {
        let (d, s) = (self.dot, self.dot.simd());
        for panel in 0..PANELS {
            let scales = &self.weights[panel].scales[group];
            for side in 0..2 {
                for row in 0..ROWS {
                    let (whole, sum) = (whole[row][panel][side], &mut sums[row][panel][side]);
                    let scaled = d.rescale(whole, scales.scale[side], scales.shift[side]);
                    *sum = s.mul_add(scaled, s.splat(self.inputs[row].scale), *sum);
                }
            }
        }
        if !self.has_mins {
            return;
        }
        for row in 0..ROWS {
            let total = s.splat(self.inputs[row].totals[group]);
            for panel in 0..PANELS {
                let mins = self.weights[panel].scales[group].min;
                for side in 0..2 {
                    sums[row][panel][side] = s.mul_add(mins[side], total, sums[row][panel][side]);
                }
            }
        }
    }
}
