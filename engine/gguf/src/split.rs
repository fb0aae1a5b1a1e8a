//! A large model comes in parts, named like `model-00001-of-00003.gguf`. The first has the metadata.

use std::path::{Path, PathBuf};

/// What all the parts' names start with, and their count. `stem` is a name with no extension.
pub fn split_name(stem: &str) -> Option<(&str, usize)> {
    let number = |text: &str| {
        let is_valid = text.len() == 5 && text.bytes().all(|byte| byte.is_ascii_digit());
        text.parse().ok().filter(|&number| is_valid && number > 0)
    };
    let (rest, count) = stem.rsplit_once("-of-")?;
    let (start, part) = rest.rsplit_once('-')?;
    let (part, count): (usize, usize) = (number(part)?, number(count)?);
    (part <= count).then_some((start, count))
}

/// The files of the model that `path` is all or part of, in order.
pub fn parts(path: &Path) -> Vec<PathBuf> {
    let listed = || {
        let (start, count) = split_name(path.file_stem()?.to_str()?)?;
        let extension = path.extension()?.to_str()?;
        let name = |part| format!("{start}-{part:05}-of-{count:05}.{extension}");
        Some(Vec::from_iter(
            (1..=count).map(|part| path.with_file_name(name(part))),
        ))
    };
    listed().unwrap_or_else(|| vec![path.into()])
}
