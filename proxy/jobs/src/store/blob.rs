//! The bytes of a file that is being written.

use std::fs;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use anyhow::Result;
use uuid::Uuid;

use super::Store;
use crate::file::File;

const ID_PREFIX: &str = "file-";

/// Dropping it removes the bytes, unless they were kept.
pub struct Blob {
    pub bytes: u64,
    id: String,
    path: PathBuf,
    writer: BufWriter<fs::File>,
    is_kept: bool,
}

impl Blob {
    /// The store must be open.
    pub fn create(store: &Store) -> Result<Self> {
        let id = format!("{ID_PREFIX}{}", Uuid::now_v7().simple());
        let path = store.path(&id);
        Ok(Self {
            bytes: 0,
            writer: BufWriter::with_capacity(1 << 16, fs::File::create_new(&path)?),
            id,
            path,
            is_kept: false,
        })
    }

    pub fn is_id(name: &str) -> bool {
        (name.strip_prefix(ID_PREFIX)).is_some_and(|id| id.parse::<Uuid>().is_ok())
    }

    /// Puts it on disk, and describes it as a file that lasts for `lifetime` seconds.
    pub fn seal(&mut self, filename: String, purpose: &str, lifetime: i64) -> Result<File> {
        self.writer.flush()?;
        self.writer.get_ref().sync_all()?;
        // Not every file system can sync a folder.
        let _ = (self.path.parent()).map(|folder| fs::File::open(folder)?.sync_all());
        let now = crate::now();
        let (id, times) = (self.id.clone(), [now, now.saturating_add(lifetime)]);
        Ok(File::new(id, self.bytes, times, filename, purpose.into()))
    }

    /// Call it in the transaction that adds its row. If that fails to commit, the next start removes it.
    pub fn keep(mut self) {
        self.is_kept = true;
    }
}

impl Write for Blob {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (self.writer.write(bytes)).inspect(|&count| self.bytes += count as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }
}

impl Drop for Blob {
    fn drop(&mut self) {
        if !self.is_kept {
            let _ = fs::remove_file(&self.path);
        }
    }
}
