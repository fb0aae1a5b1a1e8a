//! Turns each tool's packing into one: a row for each output, with its codes end to end, lowest bit first.

/// For each of a word's eight outputs, the nibble in which AWQ keeps it.
const AWQ_NIBBLES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];
/// The rows that are transposed together, so that reads and writes both stay in the cache.
const BAND: usize = 16;

/// Fills `codes` from the start of `packed`.
pub fn unpack(packed: &[u8], bits: usize, codes: &mut [u8]) {
    match bits {
        8 => codes.copy_from_slice(&packed[..codes.len()]),
        4 if codes.len().is_multiple_of(2) => {
            for (pair, byte) in codes.as_chunks_mut().0.iter_mut().zip(packed) {
                *pair = [byte & 15, byte >> 4];
            }
        }
        _ => {
            for (index, code) in codes.iter_mut().enumerate() {
                let (byte, shift) = (index * bits / 8, index * bits % 8);
                let next = packed.get(byte + 1).copied().unwrap_or(0);
                *code =
                    ((u16::from_le_bytes([packed[byte], next]) >> shift) & ((1 << bits) - 1)) as u8;
            }
        }
    }
}

/// Every row's `len` codes.
pub fn unpack_rows(packed: &[u8], rows: usize, bits: usize, len: usize) -> Vec<u8> {
    let mut codes = vec![0; rows * len];
    for (codes, packed) in (codes.chunks_mut(len)).zip(packed.chunks(packed.len() / rows)) {
        unpack(packed, bits, codes);
    }
    codes
}

pub fn transpose<T: Copy>(values: &[T], columns: usize) -> Vec<T> {
    let (rows, mut transposed) = (values.len() / columns, values.to_vec());
    for start in (0..rows).step_by(BAND) {
        for column in 0..columns {
            for row in start..rows.min(start + BAND) {
                transposed[column * rows + row] = values[row * columns + column];
            }
        }
    }
    transposed
}

pub fn transpose_words(packed: &[u8], columns: usize) -> Vec<u8> {
    transpose(packed.as_chunks::<4>().0, columns).into_flattened()
}

/// The code of each output, in order, for each row of AWQ's words.
pub fn unpack_awq(packed: &[u8]) -> Vec<u8> {
    let words = packed.as_chunks().0.iter();
    words.flat_map(|&word| awq_codes(word)).collect()
}

/// From `[inputs, outputs / 8]` words. There must be an even number of inputs.
pub fn transpose_awq(packed: &[u8], outputs: usize) -> Vec<u8> {
    let words = packed.as_chunks().0;
    let (columns, row_bytes) = (outputs / 8, packed.len() / outputs);
    let mut transposed = vec![0; packed.len()];
    for start in (0..row_bytes).step_by(4 * BAND) {
        for column in 0..columns {
            for byte in start..row_bytes.min(start + 4 * BAND) {
                let low = awq_codes(words[2 * byte * columns + column]);
                let high = awq_codes(words[(2 * byte + 1) * columns + column]);
                for (place, (low, high)) in low.into_iter().zip(high).enumerate() {
                    transposed[(8 * column + place) * row_bytes + byte] = low | (high << 4);
                }
            }
        }
    }
    transposed
}

fn awq_codes(word: [u8; 4]) -> [u8; 8] {
    AWQ_NIBBLES.map(|nibble| (u32::from_le_bytes(word) >> (4 * nibble)) as u8 & 15)
}
