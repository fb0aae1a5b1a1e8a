//! Measures the CPU's two ceilings, with the kernels' own threads and instructions.

use std::hint::black_box;

use anyhow::Result;

use super::memory::Arena;
use super::pool::Pool;
use super::simd::Simd;
use crate::device::best_rate;

/// `spin` runs nothing but products for a moment, and says how many operations that was.
pub fn peak(spin: &(dyn Fn() -> usize + Sync), pool: &mut Pool) -> Result<f64> {
    let items = 128 * pool.threads();
    best_rate(items * spin(), || {
        pool.for_each(items, 1, |_, items| items.for_each(|_| _ = spin()));
        Ok(())
    })
}

/// In f32.
pub fn arithmetic<S: Simd>(s: S, pool: &mut Pool) -> Result<f64> {
    const LINKS: usize = 20_000;
    const NARROW: usize = 12;
    const WIDE: usize = 24;

    #[inline(always)]
    fn chains<S: Simd, const CHAINS: usize>(s: S) {
        let (factor, term) = (s.splat(black_box(0.5)), s.splat(black_box(1e-3)));
        let mut sums = [term; CHAINS];
        for sum in &mut sums {
            *sum = s.splat(black_box(1.0));
        }
        for _ in 0..LINKS {
            for sum in &mut sums {
                *sum = s.mul_add(*sum, factor, term);
            }
        }
        // Hiding the array itself from the optimiser would keep it in memory.
        let mut total = term;
        for sum in sums {
            total = s.add(total, sum);
        }
        black_box(total);
    }

    let items = 64 * pool.threads();
    let count = if S::ACCUMULATORS >= WIDE {
        WIDE
    } else {
        NARROW
    };
    best_rate(items * LINKS * count * S::LANES * 2, || {
        pool.for_each(items, 1, |_, items| {
            for _ in items {
                s.enter(
                    #[inline(always)]
                    || match count {
                        WIDE => chains::<S, WIDE>(s),
                        _ => chains::<S, NARROW>(s),
                    },
                );
            }
        });
        Ok(())
    })
}

/// `bytes` should be well above the last-level cache.
pub fn bandwidth<S: Simd>(s: S, pool: &mut Pool, bytes: usize) -> Result<f64> {
    const ITEM_LEN: usize = 256 << 10;
    const PAGE_LEN: usize = 1024;
    const LINE: usize = 16;
    const AHEAD: usize = 1536;

    let items = bytes.div_ceil(ITEM_LEN * size_of::<f32>());
    let memory = Arena::default().zeroed::<f32>(items * ITEM_LEN)?;
    // Until a page is written, it reads as one shared page of zeros.
    pool.for_each(items, 8, |_, items| {
        for index in (items.start * ITEM_LEN..items.end * ITEM_LEN).step_by(PAGE_LEN) {
            // SAFETY: the index is in bounds, and the pool gives each item to one thread.
            unsafe { memory.at(index).write_volatile(0.0) };
        }
    });
    best_rate(memory.len() * size_of::<f32>(), || {
        pool.for_each(items, 1, |_, items| {
            let values = memory.part(items.start * ITEM_LEN, items.len() * ITEM_LEN);
            s.enter(
                #[inline(always)]
                || {
                    // Reading part of a cache line moves all of it.
                    let mut sum = s.splat(0.0);
                    for line in values.chunks_exact(LINE) {
                        s.prefetch(line.as_ptr().wrapping_add(AHEAD));
                        sum = s.add(sum, s.read(line));
                    }
                    black_box(sum);
                },
            );
        });
        Ok(())
    })
}
