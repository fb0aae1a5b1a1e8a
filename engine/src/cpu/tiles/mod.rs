//! Tile registers, as Intel's AMX has them: eight matrices of up to 16 rows of 64 bytes.
//!
//! Tiles 0 to 3 hold sums, 4 and 5 rows of inputs, and 6 and 7 weights as `[word][column]`.

#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
pub mod amx;
#[cfg(test)]
pub mod model;

pub const TILE_ROWS: usize = 16;

/// Each tile's rows, and the bytes in each of them.
#[cfg(any(test, all(target_arch = "x86_64", target_os = "linux")))]
fn shapes(columns: usize, input_bytes: usize) -> [(usize, usize); 8] {
    std::array::from_fn(|tile| match tile {
        ..4 => (TILE_ROWS, 4 * columns),
        4 | 5 => (TILE_ROWS, input_bytes),
        _ => (input_bytes / 4, 4 * columns),
    })
}

/// A value of a type that implements this is proof that the process may use its instructions.
///
/// The thread must have called [`Tiles::configure`], and a pointer must be good for its tile's rows.
pub trait Tiles: Copy + Send + Sync + 'static {
    const IS_PRESENT: bool = true;

    unsafe fn configure(self, columns: usize, input_bytes: usize);
    unsafe fn release(self);
    unsafe fn zero<const TILE: u8>(self);
    unsafe fn load<const TILE: u8>(self, from: *const u8, stride: usize);
    unsafe fn store<const TILE: u8>(self, to: *mut u8, stride: usize);
    /// Signed inputs times unsigned weights.
    unsafe fn dot_bytes<const SUMS: u8, const INPUTS: u8, const WEIGHTS: u8>(self);
    unsafe fn dot_bf16<const SUMS: u8, const INPUTS: u8, const WEIGHTS: u8>(self);

    /// Runs nothing but products of numbers of `size` bytes, and says how many operations that was.
    fn spin(self, columns: usize, size: usize) -> usize {
        const TURNS: usize = 1000;
        macro_rules! four {
            ($dot:ident) => {{
                self.$dot::<0, 4, 6>();
                self.$dot::<1, 4, 7>();
                self.$dot::<2, 5, 6>();
                self.$dot::<3, 5, 7>();
            }};
        }
        // SAFETY: the tiles are configured, and no memory is used.
        unsafe {
            self.configure(columns, 64);
            for _ in 0..TURNS {
                match size {
                    1 => four!(dot_bytes),
                    _ => four!(dot_bf16),
                }
            }
            self.release();
        }
        TURNS * 4 * TILE_ROWS * columns * (64 / size) * 2
    }
}

#[derive(Clone, Copy)]
pub struct NoTiles;

impl Tiles for NoTiles {
    const IS_PRESENT: bool = false;

    unsafe fn configure(self, _: usize, _: usize) {}
    unsafe fn release(self) {}
    unsafe fn zero<const TILE: u8>(self) {}
    unsafe fn load<const TILE: u8>(self, _: *const u8, _: usize) {}
    unsafe fn store<const TILE: u8>(self, _: *mut u8, _: usize) {}
    unsafe fn dot_bytes<const SUMS: u8, const INPUTS: u8, const WEIGHTS: u8>(self) {}
    unsafe fn dot_bf16<const SUMS: u8, const INPUTS: u8, const WEIGHTS: u8>(self) {}
}
