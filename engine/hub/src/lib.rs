//! Finds a model's folder: the one given, or its copy in the Hugging Face cache.
//!
//! The cache is asked first, so a model that was downloaded once loads with no network.

mod cache;
mod client;
mod damage;
mod download;
mod environment;
mod hash;
mod retry;
mod snapshot;
mod weights;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

pub use cache::commit_of;
use client::Client;
pub use retry::Timeouts;
use snapshot::Snapshot;
pub use weights::Weights;

pub struct Hub {
    client: Client,
    cache: PathBuf,
    offline: bool,
    revision: Option<String>,
}

/// Whether it can be part of a URL and of a path as it is.
fn is_plain(part: &str) -> bool {
    part.starts_with(char::is_alphanumeric)
        && (part.chars()).all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

impl Hub {
    pub fn new(
        endpoint: &str,
        token: Option<String>,
        cache: PathBuf,
        offline: bool,
    ) -> Result<Self> {
        Ok(Self {
            client: Client::new(endpoint, token)?,
            cache,
            offline,
            revision: None,
        })
    }

    pub fn with_timeouts(mut self, timeouts: Timeouts) -> Self {
        self.client.timeouts = timeouts;
        self
    }

    /// A branch, tag or commit.
    pub fn with_revision(self, revision: Option<&str>) -> Result<Self> {
        if let Some(revision) = revision {
            // It becomes a path in the cache. git allows none of these in a name.
            let is_bad = |part: &str| {
                part.is_empty()
                    || part.starts_with('.')
                    || part.contains(|c: char| c <= ' ' || "\\:".contains(c))
            };
            ensure!(
                !revision.split('/').any(is_bad),
                "--revision is {revision:?}; give a branch, tag or commit"
            );
        }
        Ok(Self {
            revision: revision.map(Into::into),
            ..self
        })
    }

    fn revision(&self) -> &str {
        self.revision.as_deref().unwrap_or("main")
    }

    /// `None` for a model that is a folder.
    async fn snapshot<'a>(&'a self, model: &'a str) -> Result<Option<Snapshot<'a>>> {
        let path = Path::new(model);
        if path.is_dir() {
            ensure!(
                self.revision.is_none(),
                "{model} is a folder; --revision is for a Hugging Face name"
            );
            return Ok(None);
        }
        ensure!(
            !path.exists(),
            "{model} is a file; give the folder that holds config.json and the safetensors weights"
        );
        ensure!(
            model.split('/').count() <= 2 && model.split('/').all(is_plain),
            "there is no folder {model}, and that is not a Hugging Face name such as owner/model"
        );
        Snapshot::open(self, model).await.map(Some)
    }

    /// A folder that holds at least the model's `config.json`.
    pub async fn config_only(&self, model: &str) -> Result<PathBuf> {
        (self.snapshot(model).await?).map_or(Ok(model.into()), Snapshot::finish)
    }

    /// `accept` sees the folder once it holds `config.json`, and can refuse the model before its
    /// weights are downloaded.
    pub async fn folder(
        &self,
        model: &str,
        accept: impl Fn(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let Some(snapshot) = self.snapshot(model).await? else {
            return accept(model.as_ref()).map(|()| model.into());
        };
        accept(&snapshot.folder())?;
        snapshot.get_text_files(true).await?;
        snapshot.get_weights().await?;
        snapshot.finish()
    }

    /// For a proxy whose engine is elsewhere.
    pub async fn without_weights(&self, model: &str) -> Result<PathBuf> {
        let Some(snapshot) = self.snapshot(model).await? else {
            return Ok(model.into());
        };
        snapshot.get_text_files(false).await?;
        snapshot.finish()
    }

    /// The hash that weights would have if they were downloaded.
    pub async fn published_sha256(&self, weights: &Weights) -> Result<String> {
        let Weights { model, commit, .. } = weights;
        let commit = commit.clone().filter(|_| !Path::new(model).is_dir());
        let commit = commit.with_context(|| format!("{model} holds no weights"))?;
        Snapshot::at(self, model, commit).weights_sha256().await
    }
}
