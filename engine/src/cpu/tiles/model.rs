//! AMX in plain Rust, so that any machine tests the packing and the loops that are written for it.

use std::cell::RefCell;

use half::bf16;

use super::{Tiles, shapes};

type Word = [u8; 4];

thread_local! {
    /// Each tile's rows. It is empty while the thread has not configured them.
    static TILES: RefCell<Vec<Vec<Vec<Word>>>> = const { RefCell::new(Vec::new()) };
}

#[derive(Clone, Copy)]
pub struct Model;

fn each_row(tile: u8, mut visit: impl FnMut(usize, &mut [u8])) {
    TILES.with_borrow_mut(|tiles| {
        for (index, row) in tiles[usize::from(tile)].iter_mut().enumerate() {
            visit(index, row.as_flattened_mut());
        }
    });
}

fn dot(tiles: [u8; 3], add: impl Fn(Word, Word, Word) -> Word) {
    TILES.with_borrow_mut(|all| {
        let [sums, inputs, weights] = all.get_disjoint_mut(tiles.map(usize::from)).unwrap();
        // The real instructions fault on shapes that don't fit.
        assert_eq!(
            (sums.len(), sums[0].len(), inputs[0].len()),
            (inputs.len(), weights[0].len(), weights.len())
        );
        for (sums, inputs) in sums.iter_mut().zip(inputs) {
            for (&input, weights) in inputs.iter().zip(weights.iter()) {
                for (sum, &weight) in sums.iter_mut().zip(weights) {
                    *sum = add(*sum, input, weight);
                }
            }
        }
    });
}

impl Tiles for Model {
    unsafe fn configure(self, columns: usize, input_bytes: usize) {
        let tile = |(rows, bytes): (usize, usize)| vec![vec![[0; 4]; bytes / 4]; rows];
        TILES.set(shapes(columns, input_bytes).map(tile).into());
    }

    unsafe fn release(self) {
        TILES.set(Vec::new());
    }

    unsafe fn zero<const TILE: u8>(self) {
        each_row(TILE, |_, row| row.fill(0));
    }

    unsafe fn load<const TILE: u8>(self, from: *const u8, stride: usize) {
        // SAFETY: passed on to the caller.
        each_row(TILE, |index, row| unsafe {
            from.add(index * stride)
                .copy_to(row.as_mut_ptr(), row.len())
        });
    }

    unsafe fn store<const TILE: u8>(self, to: *mut u8, stride: usize) {
        // SAFETY: passed on to the caller.
        each_row(TILE, |index, row| unsafe {
            to.add(index * stride).copy_from(row.as_ptr(), row.len())
        });
    }

    unsafe fn dot_bytes<const SUMS: u8, const INPUTS: u8, const WEIGHTS: u8>(self) {
        dot([SUMS, INPUTS, WEIGHTS], |sum, inputs, weights| {
            let products = (0..4).map(|i| i32::from(inputs[i] as i8) * i32::from(weights[i]));
            (i32::from_ne_bytes(sum) + products.sum::<i32>()).to_ne_bytes()
        });
    }

    unsafe fn dot_bf16<const SUMS: u8, const INPUTS: u8, const WEIGHTS: u8>(self) {
        let pair = |word: Word| bytemuck::cast::<Word, [bf16; 2]>(word).map(bf16::to_f32);
        dot([SUMS, INPUTS, WEIGHTS], |sum, inputs, weights| {
            let ([a, b], [c, d]) = (pair(inputs), pair(weights));
            (f32::from_ne_bytes(sum) + a * c + b * d).to_ne_bytes()
        });
    }
}
