//! Reads one module's tensors in a given format, and checks their types, shapes and ranges.

use anyhow::{Result, bail, ensure};
use half::{bf16, f16};
use safetensors::Dtype;

use super::bits::{transpose, transpose_awq, transpose_words, unpack_awq, unpack_rows};
use super::format::{Format, Packing};
use super::matrix::Matrix;
use crate::checkpoint::FETCH_AGAIN;
use crate::checkpoint::tensors::TensorFiles;

const SAME_CONFIG: &str = "use the config that was saved with these weights";
/// For rounding a product's inputs, which brim does in its own way.
const NOT_NEEDED: [&str; 4] = [
    "activation_scale",
    "input_global_scale",
    "input_scale",
    "input_zero_point",
];

pub struct Module<'a> {
    files: &'a TensorFiles,
    name: &'a str,
    /// Outputs, then inputs.
    dims: [usize; 2],
}

impl<'a> Module<'a> {
    pub fn new(files: &'a TensorFiles, name: &'a str, dims: [usize; 2]) -> Self {
        Self { files, name, dims }
    }

    pub fn is_quantised(&self) -> bool {
        let is_narrow = self.has("weight") && self.files.dtype(&self.tensor("weight")).is_err();
        is_narrow || self.has("qweight") || self.has("weight_packed")
    }

    pub fn read(&self, format: &Format) -> Result<Matrix> {
        let tiles = [0, 1].map(|side| self.dims[side].div_ceil(format.tile[side]));
        let codes = self.codes(format)?;
        let matrix = Matrix {
            format: *format,
            dims: self.dims,
            codes,
            scales: self.scales(format, tiles)?,
            zero_points: self.zero_points(format, tiles)?,
            groups: self.groups(format, tiles[1])?,
        };
        for part in NOT_NEEDED {
            self.files.mark_used(&self.tensor(part));
        }
        // AutoGPTQ saves a bias of zeros for a module that has none.
        let bias = self.tensor("bias");
        if self.files.has(&bias) && self.files.bytes(&bias)?.iter().all(|&byte| byte == 0) {
            self.files.mark_used(&bias);
        }
        Ok(matrix)
    }

    fn codes(&self, format: &Format) -> Result<Vec<u8>> {
        let [outputs, inputs] = self.dims;
        let row_words = words(inputs, format);
        Ok(match format.packing {
            Packing::Words => {
                // It repeats what config.json says.
                self.files.mark_used(&self.tensor("weight_shape"));
                self.bytes("weight_packed", Dtype::I32, &[outputs, row_words])?
            }
            Packing::Mxfp4 => self.bytes("weight_packed", Dtype::U8, &[outputs, inputs / 2])?,
            Packing::Fp8 => self.bytes("weight", Dtype::F8_E4M3, &self.dims)?,
            Packing::Bytes => {
                let mut codes = self.bytes("weight", Dtype::I8, &self.dims)?;
                let mut bits_set = 0;
                for code in &mut codes {
                    *code = code.wrapping_add(format.middle());
                    bits_set |= u32::from(*code);
                }
                ensure!(
                    bits_set >> format.bits == 0,
                    "weight holds numbers too large for {} bits; {SAME_CONFIG}",
                    format.bits
                );
                codes
            }
            Packing::Gptq { .. } => {
                let packed = self.bytes("qweight", Dtype::I32, &[row_words, outputs])?;
                transpose_words(&packed, outputs)
            }
            Packing::Awq => {
                ensure!(
                    outputs.is_multiple_of(8),
                    "it has {outputs} outputs, and AWQ packs them in eights"
                );
                let packed = self.bytes("qweight", Dtype::I32, &[inputs, outputs / 8])?;
                transpose_awq(&packed, outputs)
            }
        })
    }

    fn scales(&self, format: &Format, tiles: [usize; 2]) -> Result<Vec<f32>> {
        match format.packing {
            Packing::Gptq { .. } | Packing::Awq => {
                let scales = self.floats("scales", &[tiles[1], tiles[0]])?;
                Ok(transpose(&scales, tiles[0]))
            }
            // In spite of its name, it multiplies the weights too.
            Packing::Fp8 if self.has("weight_scale_inv") => self.floats("weight_scale_inv", &tiles),
            Packing::Mxfp4 => {
                // Halved, since the values are doubled.
                let exponents = self.bytes("weight_scale", Dtype::U8, &tiles)?;
                let scales = exponents.iter().map(|&byte| e8m0(byte) / 2.0);
                usable("weight_scale", scales.collect())
            }
            _ => self.floats("weight_scale", &tiles),
        }
    }

    /// Less the middle code. It is empty if they are all that code.
    fn zero_points(&self, format: &Format, tiles: [usize; 2]) -> Result<Vec<i16>> {
        const PART: &str = "weight_zero_point";
        let ([outputs, groups], bits) = (tiles, usize::from(format.bits));
        let across = [groups, words(outputs, format)];
        let mut middle = i16::from(format.middle());
        let codes = match format.packing {
            Packing::Gptq { is_v1 } => {
                middle -= i16::from(is_v1);
                let packed = self.bytes("qzeros", Dtype::I32, &across)?;
                transpose(&unpack_rows(&packed, groups, bits, outputs), outputs)
            }
            Packing::Awq => {
                let packed = self.bytes("qzeros", Dtype::I32, &across)?;
                transpose(&unpack_awq(&packed), outputs)
            }
            _ if format.is_symmetric => {
                let name = self.tensor(PART);
                ensure!(
                    !self.has(PART) || self.files.bytes(&name)?.iter().all(|&byte| byte == 0),
                    "it has a {PART}, but config.json says that it is symmetric; {SAME_CONFIG}"
                );
                self.files.mark_used(&name);
                Vec::new()
            }
            _ if self.dtype(PART)? == Dtype::I32 => {
                let packed = self.bytes(PART, Dtype::I32, &[across[1], groups])?;
                let packed = transpose_words(&packed, groups);
                transpose(&unpack_rows(&packed, groups, bits, outputs), outputs)
            }
            _ => {
                middle = 128;
                let signed = self.bytes(PART, Dtype::I8, &tiles)?;
                signed.iter().map(|byte| byte.wrapping_add(128)).collect()
            }
        };
        let points = Vec::from_iter(codes.iter().map(|&code| i16::from(code) - middle));
        Ok(match points.iter().all(|&point| point == 0) {
            true => Vec::new(),
            false => points,
        })
    }

    /// Each input's group. None if the groups follow one another.
    fn groups(&self, format: &Format, count: usize) -> Result<Option<Vec<usize>>> {
        let part = match format.packing {
            Packing::Gptq { .. } => "g_idx",
            _ => "weight_g_idx",
        };
        if !format.is_reordered && !self.has(part) {
            return Ok(None);
        }
        let bytes = self.bytes(part, Dtype::I32, &[self.dims[1]])?;
        let mut groups = Vec::new();
        for group in bytes.as_chunks().0.iter().map(|&b| i32::from_le_bytes(b)) {
            ensure!(
                usize::try_from(group).is_ok_and(|group| group < count),
                "{part} names group {group}, but there are {count} groups; {FETCH_AGAIN}"
            );
            groups.push(group as usize);
        }
        let is_in_order = (groups.iter().enumerate()).all(|(i, &g)| g == i / format.tile[1]);
        Ok((!is_in_order).then_some(groups))
    }

    fn floats(&self, part: &str, dims: &[usize]) -> Result<Vec<f32>> {
        let dtype = self.dtype(part)?;
        let (size, widen): (usize, fn(&[u8]) -> f32) = match dtype {
            Dtype::F32 => (4, |b| f32::from_le_bytes([b[0], b[1], b[2], b[3]])),
            Dtype::F16 => (2, |b| f16::from_le_bytes([b[0], b[1]]).into()),
            Dtype::BF16 => (2, |b| bf16::from_le_bytes([b[0], b[1]]).into()),
            Dtype::F8_E8M0 => (1, |b| e8m0(b[0])),
            _ => bail!("{part} is {dtype}; brim supports scales in f32, f16, bf16 and E8M0"),
        };
        let bytes = self.bytes(part, dtype, dims)?;
        usable(part, bytes.chunks(size).map(widen).collect())
    }

    fn bytes(&self, part: &str, dtype: Dtype, dims: &[usize]) -> Result<Vec<u8>> {
        let name = self.tensor(part);
        let (found, shape) = self.files.layout(&name)?;
        ensure!(
            found == dtype,
            "{part} is {found}, but config.json implies {dtype}; {SAME_CONFIG}"
        );
        // Tools differ in whether they keep a side of 1.
        let is_long = |side: &&usize| **side != 1;
        // A stack of experts has their count first, and may split a row into blocks.
        let is_stack = matches!((shape, dims), ([count, outputs, row @ ..], &[rows, len])
            if count * outputs == rows && !row.is_empty() && row.iter().product::<usize>() == len);
        ensure!(
            is_stack || shape.iter().filter(is_long).eq(dims.iter().filter(is_long)),
            "{part} has shape {shape:?}, but config.json implies {dims:?}; {SAME_CONFIG}"
        );
        self.files.mark_used(&name);
        self.files.bytes(&name)
    }

    fn dtype(&self, part: &str) -> Result<Dtype> {
        Ok(self.files.layout(&self.tensor(part))?.0)
    }

    fn has(&self, part: &str) -> bool {
        self.files.has(&self.tensor(part))
    }

    fn tensor(&self, part: &str) -> String {
        format!("{}.{part}", self.name)
    }
}

/// The 32-bit words that hold this many codes.
fn words(codes: usize, format: &Format) -> usize {
    (codes * usize::from(format.bits)).div_ceil(32)
}

/// Its NaN becomes an infinity.
fn e8m0(byte: u8) -> f32 {
    2_f32.powi(i32::from(byte) - 127)
}

fn usable(part: &str, scales: Vec<f32>) -> Result<Vec<f32>> {
    // No code stands for as much as 512, so every weight is finite too.
    if let Some(scale) = scales.iter().find(|&scale| !(scale * 512.0).is_finite()) {
        bail!(
            "{part} holds {scale:e}, which is no scale; {FETCH_AGAIN}, or use another checkpoint"
        );
    }
    Ok(scales)
}
