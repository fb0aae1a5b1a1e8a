//! The files that hold a model's weights, and the SHA-256 that tells them from any others.
//!
//! The hub publishes each file's SHA-256 and the cache names the file by it, so only weights in a
//! plain folder have to be read.

use std::collections::BTreeSet;
use std::path::Path;
use std::{fmt, fs};

use anyhow::{Context, Result, anyhow};

use crate::{cache, hash};

pub const SINGLE: &str = "model.safetensors";
pub const SHARD_INDEX: &str = "model.safetensors.index.json";
const MOST_THREADS: usize = 8;
/// git-lfs allows no more.
const MOST_POINTER_BYTES: u64 = 1024;
/// Random weights have no file, and are the same for the same shape.
const RANDOM: &str = "random";

#[derive(Clone, Debug, Default)]
pub struct Weights {
    /// As `--model` gave it. Two machines may have different names for the same weights.
    pub model: String,
    /// On the hub.
    pub commit: Option<String>,
    /// `None` if the weights are not all here.
    pub sha256: Option<String>,
}

impl Weights {
    pub fn of(model: &str, path: &Path, are_random: bool) -> Result<Self> {
        Ok(Self {
            model: model.into(),
            commit: cache::commit_of(path).filter(|_| !are_random),
            sha256: match are_random {
                true => Some(RANDOM.into()),
                false => sha256_of_model(path)?,
            },
        })
    }

    /// The hashes decide, since two commits may hold the same weights. `None` if nothing can.
    pub fn matches(&self, other: &Self) -> Option<bool> {
        let hashes = self.sha256.as_ref().zip(other.sha256.as_ref());
        let commits = self.commit.as_ref().zip(other.commit.as_ref());
        hashes.or(commits).map(|(ours, theirs)| ours == theirs)
    }
}

impl fmt::Display for Weights {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.model)?;
        if let Some(commit) = &self.commit {
            write!(formatter, " at {commit:.12}")?;
        }
        match self.sha256.as_deref() {
            Some(RANDOM) => write!(formatter, " (--random-weights)"),
            Some(sha256) => write!(formatter, " (SHA-256 {sha256:.12})"),
            None => Ok(()),
        }
    }
}

/// In order. The single file is preferred, as in transformers.
pub fn files(folder: &Path) -> Result<Vec<String>> {
    let index = folder.join(SHARD_INDEX);
    if folder.join(SINGLE).exists() || !index.exists() {
        return Ok(vec![SINGLE.into()]);
    }
    let broken = || {
        format!(
            "{} is cut off or not valid; delete it and try again",
            index.display()
        )
    };
    let text = fs::read_to_string(&index).with_context(broken)?;
    let index: serde_json::Value =
        serde_json::from_str(text.trim_start_matches('\u{feff}')).with_context(broken)?;
    let shards = index["weight_map"]
        .as_object()
        .with_context(broken)?
        .values();
    let names: Option<BTreeSet<&str>> = shards.map(|file| file.as_str()).collect();
    Ok(names
        .with_context(broken)?
        .into_iter()
        .map(Into::into)
        .collect())
}

/// A single file's own, or that of the shards' hashes one after another.
pub fn combine(hashes: &[String]) -> String {
    match hashes {
        [only] => only.clone(),
        _ => hash::sha256_of_text(&hashes.concat()),
    }
}

fn sha256_of_model(path: &Path) -> Result<Option<String>> {
    let paths = match path.is_file() {
        true => brim_gguf::parts(path),
        false => Vec::from_iter(files(path)?.iter().map(|file| path.join(file))),
    };
    if cache::is_header(path) || paths.is_empty() || !paths.iter().all(|path| path.exists()) {
        return Ok(None);
    }
    let read = |path: &Path| sha256(path).with_context(|| format!("can't read {}", path.display()));
    std::thread::scope(|scope| {
        let shares = paths.chunks(paths.len().div_ceil(MOST_THREADS));
        let threads = Vec::from_iter(shares.map(|share| {
            scope.spawn(move || {
                share
                    .iter()
                    .map(|path| read(path))
                    .collect::<Result<Vec<_>>>()
            })
        }));
        let mut hashes = Vec::new();
        for thread in threads {
            hashes.extend(
                thread
                    .join()
                    .map_err(|_| anyhow!("hashing the weights failed"))??,
            );
        }
        Ok(Some(combine(&hashes)))
    })
}

fn sha256(path: &Path) -> std::io::Result<String> {
    let file = path.metadata()?;
    // A blob that is newer than its link has been written to since it was checked.
    if let Some(etag) = cache::etag_of(path).filter(|etag| hash::is_sha256(etag))
        && file.modified()? <= path.symlink_metadata()?.modified()?
    {
        return Ok(etag);
    }
    // A git clone without its large files has a pointer in the place of each.
    if file.len() < MOST_POINTER_BYTES
        && let Ok(pointer) = fs::read_to_string(path)
        && let Some(oid) = pointer
            .lines()
            .find_map(|line| line.strip_prefix("oid sha256:"))
    {
        return Ok(oid.into());
    }
    hash::sha256(path)
}
