//! Aligned, zeroed memory on huge pages.
//!
//! A step streams every weight once, so with 4 KiB pages it would miss the TLB all the way. Buffers
//! are cut from large slabs so that small matrices share huge pages too.

use std::sync::Arc;

use anyhow::{Context, Result};
use bytemuck::Pod;
use memmap2::{MmapMut, MmapRaw};

const SLAB_BYTES: usize = 256 << 20;
pub const CACHE_LINE: usize = 64;

#[derive(Default)]
pub struct Arena {
    slab: Option<Arc<MmapRaw>>,
    used: usize,
}

impl Arena {
    pub fn zeroed<T: Pod>(&mut self, len: usize) -> Result<Buffer<T>> {
        let bytes = (len.checked_mul(size_of::<T>()))
            .and_then(|bytes| bytes.checked_next_multiple_of(CACHE_LINE))
            .context("a buffer is larger than the address space")?;
        let slab = match &self.slab {
            Some(slab) if slab.len() - self.used >= bytes => slab.clone(),
            _ => {
                let map = MmapMut::map_anon(bytes.max(SLAB_BYTES))
                    .with_context(|| format!("can't get {} MiB of memory", bytes >> 20))?;
                // Only advice: everything works without huge pages.
                #[cfg(target_os = "linux")]
                let _ = map.advise(memmap2::Advice::HugePage);
                self.used = 0;
                self.slab.insert(Arc::new(map.into())).clone()
            }
        };
        let start = slab.as_mut_ptr().wrapping_add(self.used).cast();
        self.used += bytes;
        Ok(Buffer {
            start,
            len,
            _slab: slab,
        })
    }
}

/// Memory that the threads of one operation read and write at once, each in its own part.
pub struct Buffer<T> {
    start: *mut T,
    len: usize,
    _slab: Arc<MmapRaw>,
}

// SAFETY: a buffer owns its range of the slab, and every write through `&self` is `unsafe`.
unsafe impl<T: Pod> Send for Buffer<T> {}
// SAFETY: as above.
unsafe impl<T: Pod> Sync for Buffer<T> {}

impl<T: Pod> Buffer<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    /// The address of element `index`, unchecked.
    #[inline(always)]
    pub fn at(&self, index: usize) -> *mut T {
        self.start.wrapping_add(index)
    }

    #[inline(always)]
    pub fn part(&self, start: usize, len: usize) -> &[T] {
        assert!(start + len <= self.len);
        // SAFETY: the range is in bounds, and writers promise that nobody is reading it.
        unsafe { std::slice::from_raw_parts(self.at(start), len) }
    }

    /// # Safety
    /// Nothing else may use this range while the slice lives.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn part_mut(&self, start: usize, len: usize) -> &mut [T] {
        assert!(start + len <= self.len);
        // SAFETY: the range is in bounds, and the caller has it to itself.
        unsafe { std::slice::from_raw_parts_mut(self.at(start), len) }
    }
}
