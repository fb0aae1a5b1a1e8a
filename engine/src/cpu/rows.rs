//! The two layouts of activations.

use anyhow::Result;

use super::memory::{Arena, Buffer};
use super::simd::MAX_LANES;

/// Columns that stay together in an [`Operand`].
pub const STRIP: usize = 16;

/// To whole panels.
pub fn padded(width: usize) -> usize {
    width.next_multiple_of(2 * MAX_LANES)
}

/// Row-major f32. The stride is padded so that a product can store whole panels from any column.
pub struct Rows {
    pub values: Buffer<f32>,
    pub width: usize,
    pub stride: usize,
}

impl Rows {
    pub fn new(count: usize, width: usize, arena: &mut Arena) -> Result<Self> {
        let stride = padded(width) + 2 * MAX_LANES;
        Ok(Self {
            values: arena.zeroed(count * stride)?,
            width,
            stride,
        })
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &[f32] {
        self.values.part(row * self.stride, self.width)
    }

    /// The row, to the end of its last panel.
    ///
    /// # Safety
    /// Nothing else may use the row while the slice lives.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn padded_row_mut(&self, row: usize) -> &mut [f32] {
        // SAFETY: passed on to the caller.
        unsafe { self.values.part_mut(row * self.stride, padded(self.width)) }
    }
}

/// A product's input, laid out as `[tile][strip][row in tile][column in strip]`.
///
/// The kernel then reads a tile as one stream with constant offsets, and the operations before it
/// write whole vectors, so no pass is spent on packing.
pub struct Operand {
    pub values: Buffer<f32>,
    pub width: usize,
    pub rows: usize,
    /// Rows in each tile but perhaps the last.
    pub tile_rows: usize,
}

impl Operand {
    /// `spare_rows` is what the last tile may lack.
    pub fn new(rows: usize, spare_rows: usize, width: usize, arena: &mut Arena) -> Result<Self> {
        Ok(Self {
            values: arena.zeroed((rows + spare_rows) * width)?,
            width,
            rows: 0,
            tile_rows: 1,
        })
    }

    /// Splits `rows` evenly into the fewest tiles of up to `most` rows.
    pub fn reshape(&mut self, rows: usize, most: usize) {
        self.rows = rows;
        self.tile_rows = rows.div_ceil(rows.div_ceil(most).max(1)).max(1);
        assert!(self.tiles() * self.tile_rows * self.width <= self.values.len());
    }

    pub fn tiles(&self) -> usize {
        self.rows.div_ceil(self.tile_rows)
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> OperandRow {
        assert!(row < self.rows);
        let in_tile = row % self.tile_rows;
        OperandRow {
            start: self
                .values
                .at((row - in_tile) * self.width + in_tile * STRIP),
            strip_stride: self.tile_rows * STRIP,
        }
    }
}

#[derive(Clone, Copy)]
pub struct OperandRow {
    pub start: *mut f32,
    pub strip_stride: usize,
}

impl OperandRow {
    /// # Safety
    /// `values` must be no wider than the row, and nothing else may use the row meanwhile.
    #[inline(always)]
    pub unsafe fn copy_from(self, values: &[f32]) {
        for (index, strip) in values.as_chunks().0.iter().enumerate() {
            // SAFETY: passed on to the caller.
            unsafe { *self.strip(index * STRIP) = *strip };
        }
    }

    /// The strip that starts at this column.
    #[inline(always)]
    pub fn strip(self, column: usize) -> *mut [f32; STRIP] {
        self.at(column).cast()
    }

    /// The address of a column. The rest of its strip follows it.
    #[inline(always)]
    pub fn at(self, column: usize) -> *mut f32 {
        (self.start).wrapping_add(column / STRIP * self.strip_stride + column % STRIP)
    }
}
