//! Reads a panel block by block, into the one form that the kernels take whatever the format.

use half::f16;

use super::block::SPLIT;
use super::dot::{Dot, Floats};
use super::layout::{Layout, MIN_BIAS, WORDS, byte_mask, low_and_high_bits};
use crate::cpu::linear::PREFETCH_BYTES;
use crate::cpu::memory::CACHE_LINE;
use crate::cpu::simd::Simd;
use crate::precision::ROUNDER;

/// What one group's sums are multiplied by, for each of a panel's two vectors.
#[derive(Clone, Copy)]
pub struct Scales<D: Dot> {
    pub scale: [Floats<D>; 2],
    /// For [`Dot::rescale`].
    pub shift: [Floats<D>; 2],
    /// Of no meaning if the scheme has none.
    pub min: [Floats<D>; 2],
}

type Words<D> = [[<D as Dot>::I; 2]; WORDS];

/// One block of one panel, with a byte for each weight.
pub struct Block<D: Dot, const GROUPS: usize> {
    pub words: Words<D>,
    /// If each weight is split in two: its high four bits, and `words` has the low ones.
    pub highs: Option<Words<D>>,
    pub scales: [Scales<D>; GROUPS],
}

impl<D: Dot, const GROUPS: usize> Block<D, GROUPS> {
    #[inline(always)]
    fn new<const RUN: usize>(d: D, mut words: Words<D>, scales: [Scales<D>; GROUPS]) -> Self {
        let mut highs = (RUN == SPLIT).then_some(words);
        if let Some(highs) = &mut highs {
            let nibbles = d.splat(byte_mask(4) as i32);
            for (low, high) in words
                .as_flattened_mut()
                .iter_mut()
                .zip(highs.as_flattened_mut())
            {
                (*low, *high) = (
                    d.and(*low, nibbles),
                    d.and(d.shift_right(*high, 4), nibbles),
                );
            }
        }
        Self {
            words,
            highs,
            scales,
        }
    }
}

pub struct Cursor<'a, D> {
    dot: D,
    layout: &'a Layout,
    pub next: *const u8,
    span: *const u8,
    left_in_span: usize,
}

impl<'a, D: Dot> Cursor<'a, D> {
    #[inline(always)]
    pub fn new(dot: D, layout: &'a Layout, panel: *const u8) -> Self {
        Self {
            dot,
            layout,
            next: panel,
            span: panel,
            left_in_span: 0,
        }
    }

    /// Asks for as many lines ahead as it has read since `fetched`.
    #[inline(always)]
    pub fn prefetch_from(&self, fetched: &mut *const u8) {
        while *fetched < self.next {
            self.dot
                .simd()
                .prefetch(fetched.wrapping_add(PREFETCH_BYTES));
            *fetched = fetched.wrapping_add(CACHE_LINE);
        }
    }

    /// `take` is compiled once for each width of code, so the block can stay in registers.
    ///
    /// # Safety
    /// The panel must have a block left, of `GROUPS` groups.
    #[inline(always)]
    pub unsafe fn with_block<const GROUPS: usize, const RUN: usize, R>(
        &mut self,
        take: impl FnOnce(Block<D, GROUPS>) -> R,
    ) -> R {
        let (d, codes) = (self.dot, &self.layout.codes);
        // SAFETY: passed on to the caller.
        unsafe {
            let mut scales = [self.scales(); GROUPS];
            if GROUPS == 2 {
                scales[GROUPS - 1] = self.scales();
            }
            let from = self.next;
            self.next = from.wrapping_add(codes.bits * 8 * D::S::LANES);
            macro_rules! take {
                ($words:expr) => {
                    take(Block::new::<RUN>(d, $words, scales))
                };
            }
            // A narrow kernel's run rules out most widths.
            let may_be = |run: usize| !D::IS_NARROW || RUN == run;
            match (codes.bits, &codes.table) {
                (4, None) if may_be(8) => take!(unfold::<D, 4>(d, from)),
                (4, Some(table)) => {
                    let mut words = unfold::<D, 4>(d, from);
                    for word in words.as_flattened_mut() {
                        *word = d.look_up(table, *word);
                    }
                    take!(words)
                }
                (2, _) if may_be(8) => take!(unfold::<D, 2>(d, from)),
                (3, _) if may_be(8) => take!(unfold::<D, 3>(d, from)),
                (5, _) if may_be(2) => take!(unfold::<D, 5>(d, from)),
                (6, _) if may_be(2) => take!(unfold::<D, 6>(d, from)),
                (8, _) if may_be(1) || may_be(SPLIT) => take!(unfold::<D, 8>(d, from)),
                _ => unreachable!("no kernel for these codes"),
            }
        }
    }

    #[inline(always)]
    unsafe fn scales(&mut self) -> Scales<D> {
        let (d, s, layout) = (self.dot, self.dot.simd(), self.layout);
        let (scheme, lanes) = (&layout.scheme, D::S::LANES);
        // SAFETY: passed on to the caller.
        unsafe {
            if self.left_in_span == 0 {
                let floats = 2 * lanes * (1 + usize::from(scheme.has_mins));
                (self.span, self.left_in_span) = (self.next, scheme.span);
                self.next = self.next.add(floats * layout.float_bytes());
            }
            self.left_in_span -= scheme.group;
            let mut scale = self.floats(0);
            if scheme.has_group_scales {
                for scale in &mut scale {
                    *scale = s.mul(*scale, s.load_i8(self.next.cast()));
                    self.next = self.next.add(lanes);
                }
            }
            let mut min = scale;
            if scheme.has_mins {
                min = self.floats(2 * lanes);
            }
            if layout.has_group_mins {
                for min in &mut min {
                    let whole = s.add(s.load_i8(self.next.cast()), s.splat(MIN_BIAS));
                    *min = s.mul(*min, whole);
                    self.next = self.next.add(lanes);
                }
            }
            let mut shift = scale;
            for (scale, shift) in scale.iter_mut().zip(&mut shift) {
                // Two spare bits make the shift exact. A scale that came from an f16 has them.
                if !scheme.scales_are_f16 {
                    *scale = d.float_from_bits(d.and(d.bits_of(*scale), d.splat(!3)));
                }
                *shift = s.mul(*scale, s.splat(-ROUNDER));
            }
            Scales { scale, shift, min }
        }
    }

    #[inline(always)]
    unsafe fn floats(&self, first: usize) -> [Floats<D>; 2] {
        let (s, second) = (self.dot.simd(), first + D::S::LANES);
        let (narrow, wide) = (self.span.cast::<f16>(), self.span.cast::<f32>());
        // SAFETY: passed on to the caller.
        unsafe {
            match self.layout.scheme.scales_are_f16 {
                true => [
                    s.load_f16(narrow.add(first)),
                    s.load_f16(narrow.add(second)),
                ],
                false => [s.load(wide.add(first)), s.load(wide.add(second))],
            }
        }
    }
}

/// A block's codes, a byte each.
#[inline(always)]
unsafe fn unfold<D: Dot, const BITS: usize>(d: D, planes: *const u8) -> Words<D> {
    let (low, high) = const { low_and_high_bits(BITS) };
    let mut words = [[d.splat(0); 2]; WORDS];
    for (index, pair) in words.iter_mut().enumerate() {
        for (side, word) in pair.iter_mut().enumerate() {
            let plane = |plane: usize| planes.wrapping_add((2 * plane + side) * 4 * D::S::LANES);
            // SAFETY: passed on to the caller.
            let lows = unsafe { d.load(plane(index % low)) };
            let lows = d.shift_right(lows, (index / low * low) as i32);
            *word = d.and(lows, d.splat(byte_mask(low) as i32));
            if high > 0 {
                // SAFETY: as above.
                let highs = unsafe { d.load(plane(low + index % high)) };
                let highs = match (index / high * high) as i32 - low as i32 {
                    above @ 0.. => d.shift_right(highs, above),
                    below => d.shift_left(highs, -below),
                };
                let mask = d.splat((byte_mask(high) << low) as i32);
                *word = d.or(*word, d.and(highs, mask));
            }
        }
    }
    words
}
