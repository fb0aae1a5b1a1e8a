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
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .with_context(|| format!("can't read {name}"))?;
    ensure!(
        bytes.len() as u64 <= MAX_BYTES,
        "{name} is over the limit of 1 MiB"
    );
    let (text, _, is_damaged) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(
        !is_damaged,
        "{name}: line {} is not UTF-8; save the file as UTF-8",
        1 + text
            .lines()
            .take_while(|line| !line.contains('\u{fffd}'))
            .count()
    );
    Ok(text.into())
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
        let whole = text.lines().nth(line(&error) - 1).unwrap_or_default();
        let advice = match whole {
            _ if whole.contains('\r') => "; save the file with LF or CRLF line ends",
            _ if whole.contains('\u{a0}') => "; the line holds a no-break space, so retype it",
            _ if whole.contains(['“', '”', '‘', '’']) => "; use straight quotes",
            _ => "",
        };
        let typed = whole.trim().split('\r').next().unwrap_or_default();
        // A key may have been pasted in place of its hash.
        let typed = typed
            .split_inclusive("sha256")
            .next()
            .unwrap_or_default()
            .split("brim-")
            .next()
            .unwrap_or_default();
        // Or in place of its variable's name, or in a URL.
        let typed = if typed.starts_with("upstream") {
            typed.split(['=', ' ']).next().unwrap_or_default()
        } else {
            typed
        };
        anyhow!(
            "line {}: {typed:.80}: {}{advice}",
            line(&error),
            error.message()
        )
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

/// Each key that a file sets, as `section.key`.
pub fn given_keys(file: &impl Serialize) -> Vec<String> {
    let (file, mut keys) = (serde_json::to_value(file).unwrap_or_default(), Vec::new());
    for (section, inner) in file.as_object().into_iter().flatten() {
        let tables = inner
            .as_array()
            .map_or(std::slice::from_ref(inner), Vec::as_slice);
        for (key, value) in tables
            .iter()
            .filter_map(|table| table.as_object())
            .flatten()
        {
            let key = format!("{section}.{key}");
            if !value.is_null() && !keys.contains(&key) {
                keys.push(key);
            }
        }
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
