//! Plain Rust, for any CPU.

use std::array::from_fn;

use half::{bf16, f16};

use super::{Simd, intrinsics};

#[derive(Clone, Copy)]
pub struct Portable;

impl Simd for Portable {
    type V = [f32; 4];

    const NAME: &'static str = "portable";
    const LANES: usize = 4;
    const ACCUMULATORS: usize = 12;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    #[inline(always)]
    fn prefetch<T>(self, _: *const T) {}

    intrinsics! {
        fn splat(value: f32) -> Self::V { [value; 4] }
        fn add(a: Self::V, b: Self::V) -> Self::V { from_fn(|i| a[i] + b[i]) }
        fn mul(a: Self::V, b: Self::V) -> Self::V { from_fn(|i| a[i] * b[i]) }
        fn div(a: Self::V, b: Self::V) -> Self::V { from_fn(|i| a[i] / b[i]) }
        fn max(a: Self::V, b: Self::V) -> Self::V {
            from_fn(|i| if a[i] > b[i] { a[i] } else { b[i] })
        }
        fn min(a: Self::V, b: Self::V) -> Self::V {
            from_fn(|i| if a[i] < b[i] { a[i] } else { b[i] })
        }
        // Not fused: without the instruction, that would be a library call for each lane.
        fn mul_add(a: Self::V, b: Self::V, c: Self::V) -> Self::V {
            from_fn(|i| a[i] * b[i] + c[i])
        }
        fn shift_to_exponent(a: Self::V) -> Self::V {
            a.map(|lane| f32::from_bits(lane.to_bits() << 23))
        }
        fn sum_lanes(a: Self::V) -> f32 { a.iter().sum() }
        fn max_lanes(a: Self::V) -> f32 { a.into_iter().fold(f32::NEG_INFINITY, f32::max) }
        unsafe fn load(from: *const f32) -> Self::V { from.cast::<Self::V>().read() }
        unsafe fn store(to: *mut f32, a: Self::V) { to.cast::<Self::V>().write(a) }
        unsafe fn load_f16(from: *const f16) -> Self::V {
            from.cast::<[f16; 4]>().read().map(f16::to_f32)
        }
        unsafe fn load_i8(from: *const i8) -> Self::V { from.cast::<[i8; 4]>().read().map(f32::from) }
        unsafe fn store_f16(to: *mut f16, a: Self::V) {
            to.cast::<[f16; 4]>().write(a.map(f16::from_f32))
        }
        unsafe fn load_bf16_pair(from: *const bf16) -> [Self::V; 2] {
            let both = from.cast::<[u16; 8]>().read();
            from_fn(|odd| from_fn(|i| f32::from_bits(u32::from(both[2 * i + odd]) << 16)))
        }
    }
}
