//! Sums of a few byte products in each lane, for every instruction set. All give the same whole numbers.

use crate::cpu::simd::{MAX_LANES, Simd};
use crate::precision::ROUNDER;

/// A value of a type that implements this is proof that the CPU has its instructions.
pub trait Dot: Copy + Send + Sync + 'static {
    type S: Simd;
    /// As many 32-bit lanes as the floats have.
    type I: Copy;
    /// What holds a rounded input: `i8`, or `i16` where weights are widened as they are loaded.
    type Input: Copy + Default;

    const NAME: &'static str;
    /// The products that one [`Dot::dot`] adds to each lane.
    const DEPTH: usize = size_of::<i32>() / size_of::<Self::Input>();
    /// Added to each stored weight, for an instruction that takes one side unsigned.
    const BIAS: u8 = 0;
    /// The most rows in a tile. Each takes two registers, and two more for its floats if there are enough.
    const ROWS: usize;

    fn simd(self) -> Self::S;
    /// As [`Simd::enter`].
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;
    fn splat(self, word: i32) -> Self::I;
    fn dot(self, sums: Self::I, weights: Self::I, inputs: Self::I) -> Self::I;
    fn to_floats(self, sums: Self::I) -> <Self::S as Simd>::V;

    /// # Safety
    /// The pointer must be good for [`Dot::DEPTH`] bytes a lane, or for one input a lane.
    unsafe fn load(self, from: *const u8) -> Self::I;
    /// Stores the low bits of each lane: the whole number, once [`ROUNDER`] has been added.
    unsafe fn store_whole(self, to: *mut Self::Input, rounded: <Self::S as Simd>::V);
}

/// Plain Rust, for a CPU with none of the others.
#[derive(Clone, Copy)]
pub struct Plain<S>(pub S);

impl<S: Simd> Dot for Plain<S> {
    type S = S;
    type I = [i32; MAX_LANES];
    type Input = i8;

    const NAME: &'static str = "no dot product";
    const ROWS: usize = 2;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        self.0.enter(kernel)
    }

    #[inline(always)]
    fn splat(self, word: i32) -> Self::I {
        [word; MAX_LANES]
    }

    #[inline(always)]
    fn dot(self, mut sums: Self::I, weights: Self::I, inputs: Self::I) -> Self::I {
        for lane in 0..S::LANES {
            for (weight, input) in weights[lane]
                .to_ne_bytes()
                .into_iter()
                .zip(inputs[lane].to_ne_bytes())
            {
                sums[lane] += i32::from(weight as i8) * i32::from(input as i8);
            }
        }
        sums
    }

    #[inline(always)]
    fn to_floats(self, sums: Self::I) -> S::V {
        self.0.read(&sums.map(|sum| sum as f32))
    }

    #[inline(always)]
    unsafe fn load(self, from: *const u8) -> Self::I {
        let mut words = [0; MAX_LANES];
        // SAFETY: passed on to the caller.
        unsafe { from.copy_to_nonoverlapping(words.as_mut_ptr().cast(), 4 * S::LANES) };
        words
    }

    #[inline(always)]
    unsafe fn store_whole(self, to: *mut i8, rounded: S::V) {
        let mut lanes = [ROUNDER; MAX_LANES];
        self.0.write(&mut lanes, rounded);
        // SAFETY: passed on to the caller.
        unsafe {
            to.copy_from_nonoverlapping(lanes.map(|lane| lane.to_bits() as i8).as_ptr(), S::LANES)
        };
    }
}

/// Defines a [`Dot`] from the features that it needs and its intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! dot {
    ($name:ident($simd:ty), $detected:ident[$($feature:tt),*], $enable:literal; $($items:tt)*) => {
        #[derive(Clone, Copy)]
        pub struct $name($simd);

        impl $name {
            pub fn detect(simd: $simd) -> Option<Self> {
                ($(std::arch::$detected!($feature))&&*).then_some(Self(simd))
            }
        }

        impl super::dot::Dot for $name {
            type S = $simd;

            #[inline(always)]
            fn simd(self) -> $simd {
                self.0
            }

            #[inline(always)]
            fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
                #[target_feature(enable = $enable)]
                fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
                    kernel()
                }
                // SAFETY: `self` proves that the CPU has the features.
                unsafe { enabled(kernel) }
            }

            $($items)*
        }
    };
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) use dot;
