//! The vector operations that kernels are written over, once, for every instruction set.
//!
//! A value of a type that implements [`Simd`] is proof that the CPU has its instructions.

#[cfg(target_arch = "aarch64")]
pub mod neon;
pub mod portable;
#[cfg(target_arch = "x86_64")]
pub mod x86;

use half::{bf16, f16};

/// The most lanes in any instruction set.
pub const MAX_LANES: usize = 16;

pub trait Simd: Copy + Send + Sync + 'static {
    type V: Copy;

    const NAME: &'static str;
    const LANES: usize;
    /// How many sums a kernel can keep in registers, beside its operands.
    const ACCUMULATORS: usize;

    /// Compiles `kernel` with this instruction set. The closure, and every function that it calls
    /// with vectors, must be `#[inline(always)]`.
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::V;
    fn add(self, a: Self::V, b: Self::V) -> Self::V;
    fn mul(self, a: Self::V, b: Self::V) -> Self::V;
    fn div(self, a: Self::V, b: Self::V) -> Self::V;
    /// Gives NaN where `b` is NaN.
    fn max(self, a: Self::V, b: Self::V) -> Self::V;
    /// Gives NaN where `b` is NaN.
    fn min(self, a: Self::V, b: Self::V) -> Self::V;
    /// `a * b + c`.
    fn mul_add(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V;
    /// Moves each lane's low bits into its exponent.
    fn shift_to_exponent(self, a: Self::V) -> Self::V;
    fn sum_lanes(self, a: Self::V) -> f32;
    fn max_lanes(self, a: Self::V) -> f32;
    /// Asks for the line at `address`, which need not be valid, in the L2 cache: that holds more
    /// requests in flight than L1.
    fn prefetch<T>(self, address: *const T);

    /// # Safety
    /// `from` must be readable for one vector. The same goes for the loads and stores below.
    unsafe fn load(self, from: *const f32) -> Self::V;
    unsafe fn store(self, to: *mut f32, a: Self::V);
    unsafe fn load_f16(self, from: *const f16) -> Self::V;
    unsafe fn load_i8(self, from: *const i8) -> Self::V;
    unsafe fn store_f16(self, to: *mut f16, a: Self::V);
    /// Reads two vectors' worth, and gives the even values and the odd ones.
    unsafe fn load_bf16_pair(self, from: *const bf16) -> [Self::V; 2];

    /// Gives `a`, and keeps the compiler from moving work past it. With few registers, widening the next
    /// f16 weights early would push a sum out to memory, and halve a product's speed.
    #[inline(always)]
    fn in_order(self, a: Self::V) -> Self::V {
        a
    }

    #[inline(always)]
    fn read(self, from: &[f32]) -> Self::V {
        // SAFETY: slicing checks the length.
        unsafe { self.load(from[..Self::LANES].as_ptr()) }
    }

    #[inline(always)]
    fn write(self, to: &mut [f32], a: Self::V) {
        // SAFETY: slicing checks the length.
        unsafe { self.store(to[..Self::LANES].as_mut_ptr(), a) }
    }

    #[inline(always)]
    fn clamp(self, a: Self::V, bound: f32) -> Self::V {
        self.min(self.splat(bound), self.max(self.splat(-bound), a))
    }

    /// `e^x`, within 3e-7 relative. It is exactly 1 at 0, and exactly 0 at -88 and below.
    #[inline(always)]
    fn exp(self, x: Self::V) -> Self::V {
        // Adding this rounds to a whole number and leaves it, with f32's bias, in the low bits.
        const ROUNDER: f32 = (3 << 22) as f32 + 127.0;
        // ln 2 in two parts, the first short enough that its products are exact.
        const LN_2_HIGH: f32 = 355.0 / 512.0;
        const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

        let x = self.clamp(x, 88.0);
        let rounded = self.mul_add(x, self.splat(std::f32::consts::LOG2_E), self.splat(ROUNDER));
        let twos = self.add(rounded, self.splat(-ROUNDER));
        let rest = self.mul_add(twos, self.splat(-LN_2_HIGH), x);
        let rest = self.mul_add(twos, self.splat(-LN_2_LOW), rest);
        let mut series = self.splat(1.0 / 720.0);
        for factorial in [120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
            series = self.mul_add(series, rest, self.splat(1.0 / factorial));
        }
        self.mul(series, self.shift_to_exponent(rounded))
    }
}

/// Defines methods of [`Simd`] whose bodies are intrinsics of the instruction set.
macro_rules! intrinsics {
    ($($($word:ident)+ ($($argument:ident: $kind:ty),*) $(-> $output:ty)? $body:block)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        $($word)+(self, $($argument: $kind),*) $(-> $output)? {
            // SAFETY: `self` proves that the CPU has the instructions; callers vouch for pointers.
            unsafe { $body }
        }
    )*};
}
pub(super) use intrinsics;

/// Defines instructions beyond a [`Simd`]'s, from the features that they need and their intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! extension {
    ($name:ident($simd:ty): $kind:ident, $detected:ident[$($feature:tt),*], $enable:literal; $($items:tt)*) => {
        #[derive(Clone, Copy)]
        pub struct $name($simd);

        impl $name {
            pub fn detect(simd: $simd) -> Option<Self> {
                ($(std::arch::$detected!($feature))&&*).then_some(Self(simd))
            }
        }

        impl $kind for $name {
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
pub(super) use extension;
