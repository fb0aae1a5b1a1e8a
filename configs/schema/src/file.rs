//! Reads a TOML file, and says on which line and in which key it is wrong.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

const MAX_BYTES: u64 = 1 << 20;

/// A file's type, which can list its keys.
pub trait Keys: Default + Serialize {
    /// A value in which every list of sections has one.
    fn outline() -> Self {
        Self::default()
    }
}

pub fn read<T: DeserializeOwned + Keys>(path: &Path) -> Result<T> {
    parse(&text(path)?).with_context(|| path.display().to_string())
}

pub fn text(path: &Path) -> Result<String> {
    let name = path.display();
    let text = std::fs::File::open(path)
        .and_then(|file| std::io::read_to_string(file.take(MAX_BYTES + 1)))
        .with_context(|| format!("can't read {name}"))?;
    ensure!(
        text.len() as u64 <= MAX_BYTES,
        "{name} is over the limit of 1 MiB"
    );
    Ok(text)
}

pub fn parse<T: DeserializeOwned + Keys>(text: &str) -> Result<T> {
    let line = |error: &toml::de::Error| {
        let start = error.span().map_or(0, |span| span.start);
        1 + text
            .bytes()
            .take(start)
            .filter(|&byte| byte == b'\n')
            .count()
    };
    let document = toml::Deserializer::parse(text).map_err(|error| {
        let typed = text
            .lines()
            .nth(line(&error) - 1)
            .unwrap_or_default()
            .trim();
        // A key may have been pasted in place of its hash.
        let typed = typed
            .split_inclusive("sha256")
            .next()
            .unwrap_or_default()
            .split("brim-")
            .next()
            .unwrap_or_default();
        anyhow!("line {}: {typed:.80}: {}", line(&error), error.message())
    })?;
    serde_path_to_error::deserialize(document).map_err(|error| {
        let (key, error) = (error.path().to_string(), error.inner());
        match error.message().starts_with("unknown field") {
            true => anyhow!(
                "line {}: unknown key {key}; the nearest valid key is {}",
                line(error),
                nearest::<T>(&key)
            ),
            false => anyhow!("line {}: {key}: {}", line(error), error.message()),
        }
    })
}

/// Every section, and every key as `section.key`.
pub fn keys<T: Keys>() -> Vec<String> {
    let defaults = serde_json::to_value(T::outline()).unwrap_or_default();
    let mut keys = Vec::new();
    for (section, inner) in defaults.as_object().into_iter().flatten() {
        keys.push(section.clone());
        // A list of sections has the keys of its first.
        let inner = inner.get(0).unwrap_or(inner);
        keys.extend(
            inner
                .as_object()
                .into_iter()
                .flatten()
                .map(|(key, _)| format!("{section}.{key}")),
        );
    }
    keys
}

/// By the key's own name first, so that a key in the wrong section finds its home.
fn nearest<T: Keys>(typed: &str) -> String {
    let own = |key: &str| key.rsplit('.').next().unwrap_or(key).to_lowercase();
    let likeness = |key: &String| {
        strsim::jaro_winkler(&own(key), &own(typed)) + 0.1 * strsim::jaro_winkler(key, typed)
    };
    keys::<T>()
        .into_iter()
        .max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
        .unwrap_or_default()
}
