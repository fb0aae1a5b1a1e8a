//! A GGUF file, or all the parts of a split one.
//!
//! A tensor is read when it is asked for and nothing is mapped, so loading takes little more memory
//! than the packed weights. Until then only headers are read, and the rest may be missing.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use brim_gguf::{Header, TensorInfo, Value};
use candle_core::{DType, Device, Tensor};
use half::{bf16, f16};

use crate::checkpoint::FETCH_AGAIN;
use crate::checkpoint::formats::Format;
use crate::weights::Weights;
use crate::weights::ggml::{BlockType, Matrix};

pub struct Files {
    /// The first part's, with its tensors taken out.
    pub header: Header,
    pub tensors: BTreeMap<String, Stored>,
    parts: Vec<PathBuf>,
}

pub struct Stored {
    pub info: TensorInfo,
    part: usize,
}

/// Some rows of a tensor.
pub struct Place {
    pub name: String,
    pub row_len: usize,
    pub rows: Vec<Range<usize>>,
}

#[derive(Clone, Copy)]
enum Kind {
    Dense(DType),
    Blocks(&'static BlockType),
}

impl Files {
    pub fn open(path: &Path) -> Result<Self> {
        let (name, mut header) = (path.display(), Header::read(path)?);
        let stated = |key| (header.get(key, Value::as_usize)).with_context(|| format!("in {name}"));
        let (count, tensor_count) = (stated("split.count")?, stated("split.tensors.count")?);
        ensure!(
            stated("split.no")?.unwrap_or(0) == 0,
            "{name} is a later part of a split model; give the first"
        );
        let parts = match count {
            None | Some(0 | 1) => vec![path.into()],
            Some(count) => Some(brim_gguf::parts(path))
                .filter(|parts| parts.len() == count && parts[0] == path)
                .with_context(|| {
                    format!(
                        "{name} is the first of {count} parts, so its name must end in -00001-of-{count:05}.gguf"
                    )
                })?,
        };
        let mut tensors = BTreeMap::new();
        for (part, path) in parts.iter().enumerate() {
            let listed = match part {
                0 => std::mem::take(&mut header.tensors),
                _ => (Header::read(path).map(|header| header.tensors))
                    .with_context(|| format!("{name} needs all its {} parts", parts.len()))?,
            };
            for info in listed {
                if let Some(twice) = tensors.insert(info.name.clone(), Stored { info, part }) {
                    bail!("two parts of {name} have {:.100}", twice.info.name);
                }
            }
        }
        if let Some(stated) = tensor_count.filter(|_| parts.len() > 1) {
            ensure!(
                stated == tensors.len(),
                "the parts of {name} have {} tensors in place of {stated}; {FETCH_AGAIN}",
                tensors.len()
            );
        }
        Ok(Self {
            header,
            tensors,
            parts,
        })
    }

    pub fn path(&self) -> &Path {
        &self.parts[0]
    }

    /// That each tensor has bytes of its own in its file. So none is larger than the file.
    pub fn check_extents(&self) -> Result<()> {
        let mut tensors = Vec::from_iter(self.tensors.values());
        tensors.sort_by_key(|stored| (stored.part, stored.info.offset));
        for tensors in tensors.chunk_by(|one, other| one.part == other.part) {
            let (path, mut end) = (&self.parts[tensors[0].part], 0);
            let name = path.display();
            for stored in tensors {
                ensure!(
                    stored.info.offset >= end,
                    "{name} is damaged: {:.100} overlaps another tensor; {FETCH_AGAIN}",
                    stored.info.name
                );
                end = stored.info.offset.saturating_add(stored.bytes()? as u64);
            }
            let entry = path.metadata();
            let len = entry.with_context(|| format!("can't read {name}"))?.len();
            ensure!(
                end <= len,
                "{name} is cut off: it has {len} bytes, and its tensors need {end}; {FETCH_AGAIN}"
            );
        }
        Ok(())
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    pub fn find(&self, name: &str) -> Result<&Stored> {
        (self.tensors.get(name)).with_context(|| format!("it lacks the tensor {name}"))
    }

    /// With `paired_head_size`, each head's rows are moved from neighbouring pairs to two halves.
    pub fn load(&self, place: &Place, paired_head_size: Option<usize>) -> Result<Weights> {
        let (name, stored) = (&place.name, self.find(&place.name)?);
        let (path, row_bytes) = (&self.parts[stored.part], stored.bytes_in(place.row_len)?);
        let dims = [place.rows.iter().map(Range::len).sum(), place.row_len];
        let read_into = |bytes: &mut [u8]| {
            let (mut file, mut filled) = (File::open(path)?, 0);
            for rows in &place.rows {
                file.seek(SeekFrom::Start(
                    stored.info.offset + (rows.start * row_bytes) as u64,
                ))?;
                file.read_exact(&mut bytes[filled..][..rows.len() * row_bytes])?;
                filled += rows.len() * row_bytes;
            }
            if let Some(head_size) = paired_head_size {
                pairs_to_halves(bytes, row_bytes, head_size);
            }
            anyhow::Ok(())
        };
        let load = || match stored.kind()? {
            Kind::Dense(DType::BF16) => dense(&dims, &read_into, bf16::is_finite),
            Kind::Dense(DType::F16) => dense(&dims, &read_into, f16::is_finite),
            Kind::Dense(_) => dense(&dims, &read_into, f32::is_finite),
            Kind::Blocks(kind) => {
                let mut bytes = vec![0; dims[0] * row_bytes];
                read_into(&mut bytes)?;
                let matrix = Matrix::new(kind, place.row_len, bytes)?;
                Ok(Weights::Blocks(Arc::new(matrix)))
            }
        };
        load().with_context(|| format!("can't use {name} in {}; {FETCH_AGAIN}", path.display()))
    }
}

impl Stored {
    /// Outermost first.
    pub fn dims(&self) -> Vec<usize> {
        self.info.dims.iter().rev().copied().collect()
    }

    pub fn whole(&self, row_len: usize) -> Place {
        Place {
            name: self.info.name.clone(),
            row_len,
            rows: std::iter::once(0..self.weights() / row_len).collect(),
        }
    }

    pub fn weights(&self) -> usize {
        self.info.dims.iter().product()
    }

    fn kind(&self) -> Result<Kind> {
        let TensorInfo { name, kind, .. } = &self.info;
        let refused = match (kind, BlockType::numbered(*kind)) {
            (0, _) => return Ok(Kind::Dense(DType::F32)),
            (1, _) => return Ok(Kind::Dense(DType::F16)),
            (30, _) => return Ok(Kind::Dense(DType::BF16)),
            (_, Some(blocks)) => return Ok(Kind::Blocks(blocks)),
            (9, _) => "Q8_1".into(),
            (15, _) => "Q8_K".into(),
            (24..=27, _) => format!("I{}", 8 << (kind - 24)),
            (28, _) => "F64".into(),
            (41, _) => "Q1_0".into(),
            _ => format!("number {kind}"),
        };
        let supported = Vec::from_iter(BlockType::names()).join(", ");
        bail!("{name:.100} is of type {refused}; brim supports F32, F16, BF16, {supported}")
    }

    pub fn format(&self) -> Result<Format> {
        Ok(match self.kind()? {
            Kind::Dense(dtype) => Format::Dense(dtype.size_in_bytes()),
            Kind::Blocks(blocks) => Format::Blocks(blocks.scheme),
        })
    }

    /// Of so many of its weights in a row.
    pub fn bytes_in(&self, row_len: usize) -> Result<usize> {
        match self.kind()? {
            Kind::Dense(dtype) => Ok(row_len.saturating_mul(dtype.size_in_bytes())),
            Kind::Blocks(blocks) => {
                ensure!(
                    row_len.is_multiple_of(blocks.weights),
                    "{:.100} has rows of {row_len}, but {} needs a multiple of {}",
                    self.info.name,
                    blocks.name,
                    blocks.weights
                );
                Ok((row_len / blocks.weights).saturating_mul(blocks.bytes))
            }
        }
    }

    /// In the file.
    pub fn bytes(&self) -> Result<usize> {
        self.bytes_in(self.weights())
    }
}

fn dense<T: candle_core::WithDType + bytemuck::Pod>(
    dims: &[usize],
    read_into: &dyn Fn(&mut [u8]) -> Result<()>,
    is_finite: impl Fn(T) -> bool,
) -> Result<Weights> {
    let mut values = vec![T::zeroed(); dims.iter().product()];
    read_into(bytemuck::cast_slice_mut(&mut values))?;
    // With no early exit, the loop is vectorised.
    let are_finite = (values.iter()).fold(true, |all, &value| all & is_finite(value));
    ensure!(are_finite, "it holds NaN or an infinity");
    let tensor = Tensor::from_vec(values, dims, &Device::Cpu)?;
    Ok(Weights::Dense(tensor))
}

/// llama.cpp rotates a Llama's outputs `2i` and `2i + 1` together. brim rotates `i` and `i + head_size / 2`.
fn pairs_to_halves(rows: &mut [u8], row_bytes: usize, head_size: usize) {
    let mut paired = vec![0; head_size * row_bytes];
    for head in rows.chunks_exact_mut(paired.len()) {
        paired.copy_from_slice(head);
        for (index, row) in paired.chunks_exact(row_bytes).enumerate() {
            let place = index / 2 + index % 2 * (head_size / 2);
            head[place * row_bytes..][..row_bytes].copy_from_slice(row);
        }
    }
}
