//! Sums of byte products in each lane, for every instruction set. All give the same whole numbers.

use std::array::from_fn;

use crate::cpu::simd::Simd;
use crate::cpu::simd::portable::Portable;
use crate::precision::ROUNDER;

pub type Floats<D> = <<D as Dot>::S as Simd>::V;

/// A value of a type that implements this is proof that the CPU has its instructions.
pub trait Dot: Copy + Send + Sync + 'static {
    type S: Simd;
    /// As many 32-bit lanes as the floats have, each of four bytes.
    type I: Copy;

    const NAME: &'static str;
    /// Whether it reads weights as signed. Inputs always are.
    const IS_SIGNED: bool = false;
    /// Whether it adds products in 16 bits first, where large weights could overflow.
    const IS_NARROW: bool = false;
    /// Panels that many rows pass over at once: 1 or 2. With 0, the loop for a few rows serves all.
    const PANELS: usize;

    fn simd(self) -> Self::S;
    /// As [`Simd::enter`].
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;
    fn splat(self, word: i32) -> Self::I;
    fn add(self, a: Self::I, b: Self::I) -> Self::I;
    fn and(self, a: Self::I, b: Self::I) -> Self::I;
    fn or(self, a: Self::I, b: Self::I) -> Self::I;
    fn shift_left(self, a: Self::I, bits: i32) -> Self::I;
    fn shift_right(self, a: Self::I, bits: i32) -> Self::I;
    /// Each byte, which is under 16, picks one of the table's.
    fn look_up(self, table: &[u8; 16], codes: Self::I) -> Self::I;
    fn float_from_bits(self, bits: Self::I) -> Floats<Self>;
    fn bits_of(self, floats: Floats<Self>) -> Self::I;
    /// The even lanes of `a` and then of `b`, and their odd lanes.
    fn unzip(self, a: Floats<Self>, b: Floats<Self>) -> [Floats<Self>; 2];
    /// Adds each lane's four products to `sums`. A narrow one adds them in pairs, to two 16-bit sums.
    fn dot(self, sums: Self::I, weights: Self::I, inputs: Self::I) -> Self::I;

    /// # Safety
    /// The pointer must be good for a vector, or for one byte a lane.
    unsafe fn load(self, from: *const u8) -> Self::I;
    unsafe fn store_low_bytes(self, to: *mut i8, words: Self::I);

    /// Gives `sums` back, at this point of the program. With few registers, the compiler would otherwise
    /// finish one vector's sums before it begins the next, and spill every input that they share.
    #[inline(always)]
    fn in_order(self, sums: Self::I) -> Self::I {
        sums
    }

    /// For a narrow one: each lane's two 16-bit sums together, times `factor`.
    #[inline(always)]
    fn widen(self, sums: Self::I, _factor: i16) -> Self::I {
        sums
    }

    /// For a narrow one: each even lane changes places with the next.
    #[inline(always)]
    fn swap_pairs(self, floats: Floats<Self>) -> Floats<Self> {
        floats
    }

    /// A sum that began at [`ROUNDER`]'s bits, times `scale`. `shift` is exactly `-ROUNDER * scale`.
    ///
    /// Such a sum already is the float `ROUNDER + sum`, so one fused operation converts and scales it.
    #[inline(always)]
    fn rescale(self, sum: Self::I, scale: Floats<Self>, shift: Floats<Self>) -> Floats<Self> {
        self.simd().mul_add(self.float_from_bits(sum), scale, shift)
    }
}

/// Defines methods of [`Dot`] that do the same to each of four lanes.
macro_rules! by_lane {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) -> $output:ty = |$lane:tt| $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $kind),*) -> $output {
            from_fn(|$lane| $body)
        }
    )*};
}

/// Plain Rust, for a CPU with none of the others.
#[derive(Clone, Copy)]
pub struct Plain;

impl Dot for Plain {
    type S = Portable;
    type I = [i32; 4];

    const NAME: &'static str = "no dot product";
    // As Arm's, so that every machine tests that packing.
    const IS_SIGNED: bool = true;
    const PANELS: usize = 0;

    #[inline(always)]
    fn simd(self) -> Portable {
        Portable
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    by_lane! {
        fn splat(word: i32) -> [i32; 4] = |_| word;
        fn add(a: [i32; 4], b: [i32; 4]) -> [i32; 4] = |i| a[i].wrapping_add(b[i]);
        fn and(a: [i32; 4], b: [i32; 4]) -> [i32; 4] = |i| a[i] & b[i];
        fn or(a: [i32; 4], b: [i32; 4]) -> [i32; 4] = |i| a[i] | b[i];
        fn shift_left(a: [i32; 4], bits: i32) -> [i32; 4] = |i| a[i] << bits;
        fn shift_right(a: [i32; 4], bits: i32) -> [i32; 4] = |i| (a[i] as u32 >> bits) as i32;
        fn look_up(table: &[u8; 16], codes: [i32; 4]) -> [i32; 4] = |i| {
            i32::from_ne_bytes(codes[i].to_ne_bytes().map(|code| table[usize::from(code & 15)]))
        };
        fn float_from_bits(bits: [i32; 4]) -> [f32; 4] = |i| f32::from_bits(bits[i] as u32);
        fn bits_of(floats: [f32; 4]) -> [i32; 4] = |i| floats[i].to_bits() as i32;
        fn unzip(a: [f32; 4], b: [f32; 4]) -> [[f32; 4]; 2] = |odd| [a[odd], a[2 + odd], b[odd], b[2 + odd]];
        fn dot(sums: [i32; 4], weights: [i32; 4], inputs: [i32; 4]) -> [i32; 4] = |i| {
            let byte = |word: i32, at: i32| word << (8 * at) >> 24;
            (0..4).fold(sums[i], |sum, at| sum.wrapping_add(byte(weights[i], at) * byte(inputs[i], at)))
        };
        // Its multiply-add is not fused.
        fn rescale(sum: [i32; 4], scale: [f32; 4], _shift: [f32; 4]) -> [f32; 4] = |i| {
            (f32::from_bits(sum[i] as u32) - ROUNDER) * scale[i]
        };
    }

    #[inline(always)]
    unsafe fn load(self, from: *const u8) -> [i32; 4] {
        // SAFETY: passed on to the caller.
        unsafe { from.cast::<[i32; 4]>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn store_low_bytes(self, to: *mut i8, words: [i32; 4]) {
        // SAFETY: passed on to the caller.
        unsafe { to.cast::<[i8; 4]>().write(words.map(|word| word as i8)) }
    }
}
