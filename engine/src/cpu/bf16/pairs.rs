//! Two bf16 products added to each f32 lane, for every instruction set.

use crate::cpu::simd::Simd;

/// A value of a type that implements this is proof that the CPU has its instructions.
pub trait Pairs: Copy + Send + Sync + 'static {
    type S: Simd;
    /// A pair of bf16 in each lane.
    type P: Copy;

    const NAME: &'static str;

    fn simd(self) -> Self::S;
    /// As [`Simd::enter`].
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;
    fn splat(self, pair: u32) -> Self::P;
    fn dot(self, sums: Floats<Self>, weights: Self::P, inputs: Self::P) -> Floats<Self>;
    /// # Safety
    /// The pointer must be good for a vector.
    unsafe fn load(self, from: *const u32) -> Self::P;
}

pub type Floats<P> = <<P as Pairs>::S as Simd>::V;

/// The instruction in f32 arithmetic. It gives bf16's answers on any CPU, and saves no time.
#[derive(Clone, Copy)]
pub struct Widened<S>(pub S);

impl<S: Simd> Pairs for Widened<S> {
    type S = S;
    type P = [S::V; 2];

    const NAME: &'static str = "no bf16 instructions";

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        self.0.enter(kernel)
    }

    #[inline(always)]
    fn splat(self, pair: u32) -> Self::P {
        let (even, odd) = (f32::from_bits(pair << 16), f32::from_bits(pair & !0xffff));
        [self.0.splat(even), self.0.splat(odd)]
    }

    #[inline(always)]
    fn dot(self, sums: S::V, weights: Self::P, inputs: Self::P) -> S::V {
        let sums = self.0.mul_add(weights[1], inputs[1], sums);
        self.0.mul_add(weights[0], inputs[0], sums)
    }

    #[inline(always)]
    unsafe fn load(self, from: *const u32) -> Self::P {
        // SAFETY: passed on to the caller.
        unsafe { self.0.load_bf16_pair(from.cast()) }
    }
}
