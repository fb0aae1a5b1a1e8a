//! Little-endian numbers, strings and lists.
//!
//! A count or a length is checked against a limit and against the rest of the file before any memory
//! is taken for it.

use std::io::Read;

use anyhow::{Context, Result, bail, ensure};

use crate::value::Value;

const MAX_HEADER_BYTES: u64 = 256 << 20;
/// In all lists together. A vocabulary has about five for each token.
const MAX_LIST_ITEMS: u64 = 4 << 20;
const MAX_NESTING: usize = 4;
const MAX_NAME_BYTES: u64 = 65_535;

/// The fewest bytes that a value of each type takes.
const VALUE_BYTES: [u64; 13] = [1, 1, 2, 2, 4, 4, 4, 1, 8, 12, 8, 8, 8];

pub struct Reader<R> {
    source: R,
    position: u64,
    file_bytes: u64,
    list_items: u64,
}

impl<R: Read> Reader<R> {
    pub fn new(source: R, file_bytes: u64) -> Self {
        Self {
            source,
            position: 0,
            file_bytes,
            list_items: 0,
        }
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    /// Checks that the header can go on for so many bytes.
    pub fn has_room(&self, bytes: u64) -> Result<()> {
        let end = self.position.saturating_add(bytes);
        ensure!(
            end <= MAX_HEADER_BYTES,
            "it is damaged: its header claims at least {end} bytes, and the limit is {MAX_HEADER_BYTES}"
        );
        ensure!(
            end <= self.file_bytes,
            "it is cut off or damaged: it has {} bytes, and its header needs at least {end}",
            self.file_bytes
        );
        Ok(())
    }

    pub fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.has_room(bytes.len() as u64)?;
        self.source.read_exact(bytes)?;
        self.position += bytes.len() as u64;
        Ok(())
    }

    /// An integer of up to 8 bytes.
    pub fn unsigned(&mut self, width: u64) -> Result<u64> {
        let mut bytes = [0; 8];
        self.fill(&mut bytes[..width as usize])?;
        Ok(u64::from_le_bytes(bytes))
    }

    pub fn u32(&mut self) -> Result<u32> {
        Ok(self.unsigned(4)? as u32)
    }

    pub fn u64(&mut self) -> Result<u64> {
        self.unsigned(8)
    }

    /// A key, or a tensor's name.
    pub fn name(&mut self) -> Result<String> {
        let length = self.u64()?;
        ensure!(
            length <= MAX_NAME_BYTES,
            "it is damaged: a name has {length} bytes, and the limit is {MAX_NAME_BYTES}"
        );
        self.string(length, false)
    }

    /// With `lossy`, bytes that are not UTF-8 are replaced, not refused.
    fn string(&mut self, length: u64, lossy: bool) -> Result<String> {
        self.has_room(length)?;
        let mut bytes = vec![0; length as usize];
        self.fill(&mut bytes)?;
        match String::from_utf8(bytes) {
            Ok(text) => Ok(text),
            Err(error) if lossy => Ok(String::from_utf8_lossy(error.as_bytes()).into()),
            Err(_) => bail!(
                "it is damaged: the text before byte {} is not UTF-8",
                self.position
            ),
        }
    }

    /// A type, and then a value of that type.
    pub fn value(&mut self, lossy: bool) -> Result<Value> {
        let kind = self.kind()?;
        self.value_of(kind, 0, lossy)
    }

    /// An index into `VALUE_BYTES`.
    fn kind(&mut self) -> Result<usize> {
        let kind = self.u32()? as usize;
        (kind < VALUE_BYTES.len())
            .then_some(kind)
            .with_context(|| format!("it is damaged: GGUF has no value type {kind}"))
    }

    fn value_of(&mut self, kind: usize, depth: usize, lossy: bool) -> Result<Value> {
        let width = VALUE_BYTES[kind];
        Ok(match kind {
            0 | 2 | 4 | 10 => Value::Unsigned(self.unsigned(width)?),
            1 | 3 | 5 | 11 => {
                let spare_bits = 64 - 8 * width;
                Value::Signed((self.unsigned(width)? << spare_bits) as i64 >> spare_bits)
            }
            6 => Value::Float(f32::from_bits(self.u32()?).into()),
            12 => Value::Float(f64::from_bits(self.u64()?)),
            7 => Value::Bool(self.unsigned(width)? != 0),
            8 => {
                let length = self.u64()?;
                Value::String(self.string(length, lossy)?)
            }
            _ => Value::List(self.list(depth + 1, lossy)?),
        })
    }

    fn list(&mut self, depth: usize, lossy: bool) -> Result<Vec<Value>> {
        ensure!(
            depth <= MAX_NESTING,
            "it is damaged: its lists are nested more than {MAX_NESTING} deep"
        );
        let (kind, count) = (self.kind()?, self.u64()?);
        self.list_items = self.list_items.saturating_add(count);
        ensure!(
            self.list_items <= MAX_LIST_ITEMS,
            "it is damaged: its lists claim {} items, and the limit is {MAX_LIST_ITEMS}",
            self.list_items
        );
        self.has_room(count * VALUE_BYTES[kind])?;
        let mut values = Vec::with_capacity(count as usize);
        for _ in 0..count {
            values.push(self.value_of(kind, depth, lossy)?);
        }
        Ok(values)
    }
}
