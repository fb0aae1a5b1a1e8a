//! Reads tensors from one safetensors file or from shards.
//!
//! A tensor is read when it is asked for and the file is never mapped for long, so loading takes
//! little more memory than the packed weights.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device, Tensor};
use half::{bf16, f16};
use safetensors::tensor::{Dtype, SafeTensors, TensorInfo};
use serde::Deserialize;

use super::{FETCH_AGAIN, names, read_json};

/// A piece of this size is still in the CPU's cache when it is checked.
const PIECE_BYTES: usize = 256 << 10;

pub struct TensorFiles {
    folder: PathBuf,
    tensors: HashMap<String, Stored>,
}

struct Stored {
    path: PathBuf,
    offset: usize,
    info: TensorInfo,
    is_used: AtomicBool,
}

#[derive(Deserialize)]
struct ShardIndex {
    weight_map: HashMap<String, String>,
}

impl TensorFiles {
    pub fn open(folder: &Path) -> Result<Self> {
        let single = "model.safetensors";
        let index = folder.join("model.safetensors.index.json");
        let names: BTreeSet<String> = match index.exists() && !folder.join(single).exists() {
            true => read_json::<ShardIndex>(&index)?
                .weight_map
                .into_values()
                .collect(),
            false => [single.into()].into(),
        };
        let mut tensors = HashMap::new();
        for path in names.iter().map(|name| folder.join(name)) {
            tensors.extend(list(&path)?);
        }
        Ok(Self {
            folder: folder.into(),
            tensors,
        })
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    pub fn rename(&mut self, from: &str, to: &str) {
        let stored = self.tensors.remove(from);
        self.tensors
            .extend(stored.map(|stored| (to.into(), stored)));
    }

    pub fn layers(&self) -> usize {
        let layer = |name: &String| {
            name.strip_prefix("model.layers.")?
                .split('.')
                .next()?
                .parse()
                .ok()
        };
        let last: Option<usize> = self.tensors.keys().filter_map(layer).max();
        last.map_or(0, |last| last.saturating_add(1))
    }

    /// The tensors that were never loaded, in order.
    pub fn unused(&self) -> Vec<&str> {
        let unused = (self.tensors.iter()).filter(|(_, stored)| !stored.is_used.load(Relaxed));
        let mut names = Vec::from_iter(unused.map(|(name, _)| name.as_str()));
        names.sort_unstable();
        names
    }

    /// Bit for bit.
    pub fn are_equal(&self, one: &str, other: &str) -> Result<bool> {
        let (one, other) = (self.find(one)?, self.find(other)?);
        if (one.info.dtype, &one.info.shape) != (other.info.dtype, &other.info.shape) {
            return Ok(false);
        }
        let bytes = one.info.data_offsets.1 - one.info.data_offsets.0;
        let (mut one, mut other) = (one.open()?, other.open()?);
        let (mut ours, mut theirs) = (vec![0; PIECE_BYTES], vec![0; PIECE_BYTES]);
        for start in (0..bytes).step_by(PIECE_BYTES) {
            let len = PIECE_BYTES.min(bytes - start);
            one.read_exact(&mut ours[..len])?;
            other.read_exact(&mut theirs[..len])?;
            if ours != theirs {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn dtype(&self, name: &str) -> Result<DType> {
        let stored = self.find(name)?;
        Ok(match stored.info.dtype {
            Dtype::BF16 => DType::BF16,
            Dtype::F16 => DType::F16,
            Dtype::F32 => DType::F32,
            other => bail!(
                "{name} in {} is {other}; brim supports bf16, f16 and f32 weights",
                stored.path.display()
            ),
        })
    }

    pub fn load(&self, name: &str, dims: &[usize]) -> Result<Tensor> {
        let stored = self.find(name)?;
        let path = stored.path.display();
        ensure!(
            stored.info.shape == dims,
            "{name} in {path} has shape {:?}, but config.json implies {dims:?}; use the config that was saved with these weights",
            stored.info.shape
        );
        stored.is_used.store(true, Relaxed);
        match self.dtype(name)? {
            DType::BF16 => stored.read(bf16::is_finite),
            DType::F16 => stored.read(f16::is_finite),
            _ => stored.read(f32::is_finite),
        }
        .with_context(|| format!("can't use {name} in {path}"))
    }

    /// The type and shape, as the file has them.
    pub fn layout(&self, name: &str) -> Result<(Dtype, &[usize])> {
        let info = &self.find(name)?.info;
        Ok((info.dtype, &info.shape))
    }

    /// Unchecked, and not counted as a use.
    pub fn bytes(&self, name: &str) -> Result<Vec<u8>> {
        let stored = self.find(name)?;
        let mut bytes = vec![0; stored.info.data_offsets.1 - stored.info.data_offsets.0];
        let read = stored
            .open()
            .and_then(|mut file| Ok(file.read_exact(&mut bytes)?));
        read.with_context(|| format!("can't read {name} in {}", stored.path.display()))?;
        Ok(bytes)
    }

    /// Does nothing if there is no such tensor.
    pub fn mark_used(&self, name: &str) {
        if let Some(stored) = self.tensors.get(name) {
            stored.is_used.store(true, Relaxed);
        }
    }

    fn find(&self, name: &str) -> Result<&Stored> {
        self.tensors.get(name).with_context(|| {
            let folder = self.folder.display();
            format!("the weights in {folder} lack {name}; use the config that was saved with them")
        })
    }
}

impl Stored {
    fn open(&self) -> Result<File> {
        let mut file = File::open(&self.path)?;
        file.seek(SeekFrom::Start(self.offset as u64))?;
        Ok(file)
    }

    fn read<T: candle_core::WithDType + bytemuck::Pod>(
        &self,
        is_finite: impl Fn(T) -> bool,
    ) -> Result<Tensor> {
        let mut values = vec![T::zeroed(); self.info.shape.iter().product()];
        let mut file = self.open()?;
        for piece in values.chunks_mut(PIECE_BYTES / size_of::<T>()) {
            file.read_exact(bytemuck::cast_slice_mut(piece))?;
            // With no early exit, the loop is vectorised.
            ensure!(
                piece
                    .iter()
                    .fold(true, |all, &value| all & is_finite(value)),
                "it holds NaN or an infinity; {FETCH_AGAIN}, or use another checkpoint"
            );
        }
        Ok(Tensor::from_vec(
            values,
            &self.info.shape[..],
            &Device::Cpu,
        )?)
    }
}

#[allow(unsafe_code)]
fn list(path: &Path) -> Result<Vec<(String, Stored)>> {
    let name = path.display();
    let file = File::open(path).with_context(|| {
        format!("can't read {name}; {FETCH_AGAIN} (brim reads safetensors weights only)")
    })?;
    // SAFETY: the map lives only while the header is parsed, and nothing in brim writes the file.
    let map = unsafe { memmap2::Mmap::map(&file) }.with_context(|| format!("can't read {name}"))?;
    let (header_bytes, metadata) = SafeTensors::read_metadata(&map)
        .with_context(|| format!("{name} is cut off or not a safetensors file; {FETCH_AGAIN}"))?;
    let data_start = size_of::<u64>() + header_bytes;
    let stored = |info: &TensorInfo| Stored {
        path: path.into(),
        offset: data_start + info.data_offsets.0,
        info: info.clone(),
        is_used: false.into(),
    };
    let tensors = metadata.tensors().into_iter();
    Ok(tensors
        .map(|(name, info)| (names::usual(&name), stored(info)))
        .collect())
}
