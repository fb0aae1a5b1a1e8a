//! Finds a cached file that is an error page or is cut off, as other tools and older versions leave.
//!
//! A wrong hash alone doesn't show that: people edit a config or a template where it lies.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use serde::de::IgnoredAny;
use serde_json::Value;

use crate::{cache, hash};

/// safetensors allows no more.
const MOST_HEADER_BYTES: u64 = 100_000_000;

pub fn is_damaged(path: &Path) -> bool {
    cache::etag_of(path).is_some_and(|etag| {
        looks_right(path) != Some(true) && hash::matches(path, &etag).is_ok_and(|same| !same)
    })
}

fn looks_right(path: &Path) -> Option<bool> {
    if path.extension()? == "safetensors" {
        return Some(stated_size(path)? == path.metadata().ok()?.len());
    }
    if brim_gguf::is_gguf(path) {
        // The engine finds a cut within the last tensor.
        let (header, len) = (
            brim_gguf::Header::read(path).ok()?,
            path.metadata().ok()?.len(),
        );
        return Some(header.tensors.iter().all(|tensor| tensor.offset < len));
    }
    let text = fs::read_to_string(path).ok()?;
    let text = text.trim_start_matches('\u{feff}');
    if path.extension()? == "json" {
        let keys: HashMap<String, IgnoredAny> = serde_json::from_str(text).ok()?;
        return Some(!keys.contains_key("error"));
    }
    Some(text.contains("{{") && !text.to_lowercase().contains("<html"))
}

/// A safetensors file is the length of its header, that header, and the tensors that it lists.
fn stated_size(path: &Path) -> Option<u64> {
    let (mut file, mut length) = (File::open(path).ok()?, [0; 8]);
    file.read_exact(&mut length).ok()?;
    let length = Some(u64::from_le_bytes(length)).filter(|&length| length <= MOST_HEADER_BYTES)?;
    let mut header = vec![0; length as usize];
    file.read_exact(&mut header).ok()?;
    let tensors: HashMap<String, Value> = serde_json::from_slice(&header).ok()?;
    let ends = tensors
        .values()
        .filter_map(|tensor| tensor["data_offsets"][1].as_u64());
    ends.max()?.checked_add(8 + length)
}
