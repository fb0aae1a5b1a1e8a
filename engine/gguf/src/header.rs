//! The layout of a header, which is the same in versions 2 and 3: a magic word, the version, two
//! counts, the metadata, and the list of tensors. The tensors' data starts at the next aligned byte.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use crate::reader::Reader;
use crate::value::Value;

const MAX_KEYS: u64 = 65_536;
const MAX_TENSORS: u64 = 65_536;
const MAX_DIMS: u32 = 4;
const DEFAULT_ALIGNMENT: usize = 32;
const LFS_POINTER: &[u8] = b"version https://git-lfs";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Header {
    pub metadata: BTreeMap<String, Value>,
    pub tensors: Vec<TensorInfo>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorInfo {
    pub name: String,
    /// Innermost first. Their product fits an `i64`.
    pub dims: Vec<usize>,
    /// ggml's number for the block type.
    pub kind: u32,
    /// From the file's start. It fits an `i64`, but may lie past the file's end.
    pub offset: u64,
}

/// Whether the name ends in `.gguf`, in any letter case. A folder with such a name is no GGUF file.
pub fn is_gguf(path: &Path) -> bool {
    path.extension()
        .is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"))
        && !path.is_dir()
}

impl Header {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || {
            // Opening a pipe would wait for its writer.
            let entry = path.metadata()?;
            ensure!(entry.is_file(), "it is not a file");
            Self::from_reader(&mut File::open(path)?, entry.len())
        };
        read().with_context(|| format!("can't read {}", path.display()))
    }

    /// `source` is at the start of a file of `file_bytes`. It may be read a little past the header.
    pub fn from_reader(source: &mut dyn Read, file_bytes: u64) -> Result<Self> {
        let mut reader = Reader::new(BufReader::with_capacity(64 << 10, source), file_bytes);
        check_magic(&mut reader, file_bytes)?;
        check_version(reader.u32()?)?;
        let (tensor_count, key_count) = (reader.u64()?, reader.u64()?);
        for (count, what, most) in [
            (tensor_count, "tensors", MAX_TENSORS),
            (key_count, "metadata keys", MAX_KEYS),
        ] {
            ensure!(
                count <= most,
                "it is damaged: it claims {count} {what}, and the limit is {most}"
            );
        }

        let mut header = Self::default();
        for _ in 0..key_count {
            let key = reader.name()?;
            // Tools store titles and paths in any encoding, but a tokenizer's text must be exact.
            let value = (reader.value(!key.starts_with("tokenizer.")))
                .with_context(|| format!("in {key:.100}"))?;
            ensure!(
                !header.metadata.contains_key(&key),
                "it is damaged: it has the key {key:.100} twice"
            );
            header.metadata.insert(key, value);
        }
        for _ in 0..tensor_count {
            let name = reader.name()?;
            let tensor = TensorInfo::read(&name, &mut reader);
            let tensor = tensor.with_context(|| format!("in the tensor {name:.100}"))?;
            header.tensors.push(tensor);
        }
        header.place_tensors(reader.position())?;
        Ok(header)
    }

    /// A key's value, if it has one. It is an error if `read` can't take the value.
    pub fn get<'a, T>(
        &'a self,
        key: &str,
        read: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let read = |value| read(value).with_context(|| format!("its {key} is not valid"));
        self.metadata.get(key).map(read).transpose()
    }

    /// Makes offsets count from the file's start.
    fn place_tensors(&mut self, header_bytes: u64) -> Result<()> {
        let alignment = self.get("general.alignment", Value::as_usize)?;
        let alignment = alignment.unwrap_or(DEFAULT_ALIGNMENT) as u64;
        ensure!(
            alignment.is_power_of_two(),
            "it is damaged: its alignment is {alignment}, which is not a power of two"
        );
        let start = header_bytes.next_multiple_of(alignment);
        let mut names = BTreeSet::new();
        for TensorInfo { name, offset, .. } in &mut self.tensors {
            let name = name.as_str();
            ensure!(
                names.insert(name),
                "it is damaged: it has the tensor {name:.100} twice"
            );
            let placed = start.saturating_add(*offset);
            ensure!(
                placed.is_multiple_of(alignment) && i64::try_from(placed).is_ok(),
                "it is damaged: the tensor {name:.100} can't be at offset {offset}, with an alignment of {alignment}"
            );
            *offset = placed;
        }
        Ok(())
    }
}

impl TensorInfo {
    fn read(name: &str, reader: &mut Reader<impl Read>) -> Result<Self> {
        let count = reader.u32()?;
        ensure!(
            count <= MAX_DIMS,
            "it is damaged: it claims {count} dimensions, and the limit is {MAX_DIMS}"
        );
        let (mut dims, mut elements) = (Vec::new(), 1_u64);
        for _ in 0..count {
            let dim = reader.u64()?;
            // A zero must not hide a huge dimension beside it.
            elements = elements.saturating_mul(dim.max(1));
            ensure!(
                isize::try_from(elements).is_ok(),
                "it is damaged: a dimension of {dim} makes too many elements"
            );
            dims.push(dim as usize);
        }
        Ok(Self {
            name: name.into(),
            dims,
            kind: reader.u32()?,
            offset: reader.u64()?,
        })
    }
}

fn check_magic(reader: &mut Reader<impl Read>, file_bytes: u64) -> Result<()> {
    ensure!(file_bytes > 0, "it is empty; download or copy it again");
    let mut start = [0; LFS_POINTER.len()];
    reader.fill(&mut start[..4])?;
    match &start[..4] {
        b"GGUF" => return Ok(()),
        b"lmgg" | b"fmgg" | b"tjgg" => {
            bail!("it is in the GGML format, which came before GGUF; convert the model again")
        }
        _ => {}
    }
    if reader.fill(&mut start[4..]).is_ok() && start == LFS_POINTER {
        bail!("it is a Git LFS pointer, not the model; run `git lfs pull`");
    }
    bail!(
        "it is not a GGUF file: it starts with \"{}\"",
        start[..4].escape_ascii()
    )
}

fn check_version(version: u32) -> Result<()> {
    match (version, version.swap_bytes()) {
        (2 | 3, _) => Ok(()),
        (_, 1..=3) => bail!("it is big-endian; brim reads only little-endian GGUF files"),
        _ => bail!("its GGUF version is {version}; brim reads versions 2 and 3"),
    }
}
