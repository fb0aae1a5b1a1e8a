//! The settings and the token, from where `huggingface_hub` takes them.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::{Hub, Timeouts};

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_set(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase()))
}

fn home() -> PathBuf {
    std::env::home_dir().unwrap_or_else(std::env::temp_dir)
}

/// A Dockerfile or a unit file leaves `~` as it is.
fn path(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(variable(name)?);
    Some(
        path.strip_prefix("~")
            .map_or(path.clone(), |rest| home().join(rest)),
    )
}

fn seconds(name: &str, default: Duration) -> Result<Duration> {
    let Some(value) = variable(name) else {
        return Ok(default);
    };
    let time = (value.trim().parse().ok()).and_then(|s| Duration::try_from_secs_f64(s).ok());
    let time = time.with_context(|| format!("{name} is {value}; give a number of seconds"))?;
    Ok(if time.is_zero() { default } else { time })
}

impl Hub {
    pub fn from_environment() -> Result<Self> {
        let caches = path("XDG_CACHE_HOME").unwrap_or(home().join(".cache"));
        let home = path("HF_HOME").unwrap_or(caches.join("huggingface"));
        let saved_tokens = (path("HF_TOKEN_PATH")
            .into_iter()
            .chain([home.join("token")]))
        .filter_map(|path| std::fs::read_to_string(path).ok());
        let token = (["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]
            .into_iter()
            .filter_map(variable))
        .chain(saved_tokens)
        .map(|token| token.trim().to_owned())
        .find(|token| !token.is_empty() && !is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN"));
        let usual = Timeouts::default();
        let timeouts = Timeouts {
            metadata: seconds("HF_HUB_ETAG_TIMEOUT", usual.metadata)?,
            download: seconds("HF_HUB_DOWNLOAD_TIMEOUT", usual.download)?,
            ..usual
        };
        let hub = Self::new(
            &variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()),
            token,
            (path("HF_HUB_CACHE").or(path("HUGGINGFACE_HUB_CACHE"))).unwrap_or(home.join("hub")),
            is_set(match variable("HF_HUB_OFFLINE") {
                Some(_) => "HF_HUB_OFFLINE",
                None => "TRANSFORMERS_OFFLINE",
            }),
        )?;
        Ok(hub.with_timeouts(timeouts))
    }
}
