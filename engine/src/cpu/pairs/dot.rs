//! Two 16-bit products added to each 32-bit lane, for every instruction set.

use crate::cpu::memory::CACHE_LINE;
use crate::cpu::simd::Simd;

/// A value of a type that implements this is proof that the CPU has its instructions.
pub trait Pairs: Copy + Send + Sync + 'static {
    type S: Simd;
    /// A pair in each lane.
    type P: Copy;

    const NAME: &'static str;
    /// If not, they are bf16. Until [`Self::to_floats`], sums of whole numbers only borrow the type of floats.
    const IS_INT16: bool = false;

    fn simd(self) -> Self::S;
    /// As [`Simd::enter`].
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;
    fn splat(self, pair: u32) -> Self::P;
    fn dot(self, sums: Floats<Self>, weights: Self::P, inputs: Self::P) -> Floats<Self>;
    /// # Safety
    /// The pointer must be good for a vector.
    unsafe fn load(self, from: *const u32) -> Self::P;

    #[inline(always)]
    fn to_floats(self, sums: Floats<Self>) -> Floats<Self> {
        sums
    }

    /// # Safety
    /// As for [`Pass::in_pairs`], whose bits it must give.
    #[inline(always)]
    unsafe fn multiply<const ROWS: usize>(self, pass: Pass) -> [[Floats<Self>; 2]; ROWS] {
        // SAFETY: passed on to the caller.
        unsafe { pass.in_pairs(self) }
    }
}

pub type Floats<P> = <<P as Pairs>::S as Simd>::V;

/// Weights to ask for during a pass, and the bytes by which that address moves with each pair.
#[derive(Clone, Copy)]
pub struct Prefetch {
    pub address: *const u8,
    pub step: usize,
}

/// A few rows over one panel.
pub struct Pass {
    pub weights: *const u32,
    pub inputs: *const u32,
    /// Between rows of the input.
    pub stride: usize,
    /// Pairs in a row. It is even.
    pub depth: usize,
    pub ahead: Prefetch,
}

impl Pass {
    /// # Safety
    /// The panel and each row must have `depth` pairs.
    #[inline(always)]
    pub unsafe fn in_pairs<P: Pairs, const ROWS: usize>(self, p: P) -> [[Floats<P>; 2]; ROWS] {
        let (s, lanes, mut ahead) = (p.simd(), P::S::LANES, self.ahead);
        let (mut weights, mut sums) = (self.weights, [[s.splat(0.0); 2]; ROWS]);
        // SAFETY: passed on to the caller.
        unsafe {
            for pair in 0..self.depth {
                s.prefetch(ahead.address);
                if 8 * lanes > CACHE_LINE {
                    s.prefetch(ahead.address.wrapping_add(ahead.step / 2));
                }
                let (left, right) = (p.load(weights), p.load(weights.add(lanes)));
                for (row, sums) in sums.iter_mut().enumerate() {
                    let input = p.splat(*self.inputs.add(row * self.stride + pair));
                    *sums = [p.dot(sums[0], left, input), p.dot(sums[1], right, input)];
                }
                weights = weights.add(2 * lanes);
                ahead.address = ahead.address.wrapping_add(ahead.step);
            }
        }
        // A copy, so that the sums above need no address and stay in registers.
        std::array::from_fn(|row| sums[row])
    }
}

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
