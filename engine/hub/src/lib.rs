//! Finds a model's folder or GGUF file: the one given, or its copy in the Hugging Face cache.
//!
//! The cache is asked first, so a model that was downloaded once loads with no network.

mod cache;
mod client;
mod damage;
mod download;
mod environment;
mod gguf;
mod hash;
mod retry;
mod snapshot;
mod weights;

use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, anyhow, ensure};
use brim_gguf::is_gguf;

pub use cache::commit_of;
use client::Client;
use gguf::Gguf;
pub use retry::Timeouts;
use snapshot::{Lacking, Snapshot};
pub use weights::Weights;

pub struct Hub {
    client: Client,
    cache: PathBuf,
    offline: bool,
    revision: Option<String>,
}

enum Source<'a> {
    Local,
    Snapshot(Snapshot<'a>),
    Gguf(Gguf<'a>),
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

    async fn find<'a>(&'a self, model: &'a str) -> Result<Source<'a>> {
        let path = Path::new(model);
        if path.exists() {
            ensure!(
                path.is_dir() || is_gguf(path),
                "{model} is a file that does not end in .gguf; give the folder that holds config.json and the safetensors weights"
            );
            let kind = if path.is_dir() { "folder" } else { "file" };
            ensure!(
                self.revision.is_none(),
                "{model} is a {kind}; --revision is for a Hugging Face name"
            );
            return Ok(Source::Local);
        }
        let (name, quant) =
            (model.split_once(':')).map_or((model, None), |(name, quant)| (name, Some(quant)));
        let is_name = name.split('/').count() <= 2 && name.split('/').all(is_plain);
        // Some repositories' names end as a file's does.
        let may_be_file = quant.is_none() && is_gguf(path);
        ensure!(
            !may_be_file || (is_name && name.contains('/')),
            "there is no file {model}"
        );
        ensure!(
            is_name && quant != Some(""),
            "there is no folder {model}, and that is not a Hugging Face name such as owner/model or owner/model:Q4_K_M"
        );
        if let Some(quant) = quant {
            return Gguf::open(self, name, quant).await.map(Source::Gguf);
        }
        match Snapshot::open(self, name).await {
            Ok(snapshot) => Ok(Source::Snapshot(snapshot)),
            Err(error) if may_be_file && !error.is::<Lacking>() => {
                Err(error.context(format!("there is no file {model}")))
            }
            Err(error) => Err(self.point_to_gguf(name, error).await),
        }
    }

    /// A repository that lacks a transformers model may have GGUF files.
    async fn point_to_gguf(&self, name: &str, error: Error) -> Error {
        if error.is::<Lacking>()
            && let Ok(listing) = self.client.list(name, self.revision(), false).await
            && let Some(choices) = gguf::choices(&listing.files)
        {
            return anyhow!(
                "{name} holds GGUF files; give {name}:QUANT, where QUANT is one of {choices}"
            );
        }
        error
    }

    /// A folder that holds at least the model's `config.json`, or a GGUF file that holds at least its header.
    pub async fn config_only(&self, model: &str) -> Result<PathBuf> {
        match self.find(model).await? {
            Source::Local => Ok(model.into()),
            Source::Snapshot(snapshot) => snapshot.finish(),
            Source::Gguf(gguf) => gguf.without_weights().await,
        }
    }

    /// The whole model's folder or GGUF file. `accept` first sees what [`Self::config_only`] would give,
    /// and can refuse the model before its weights are downloaded.
    pub async fn folder(
        &self,
        model: &str,
        accept: impl Fn(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let snapshot = match self.find(model).await? {
            Source::Local => return accept(model.as_ref()).map(|()| model.into()),
            Source::Gguf(gguf) => return gguf.whole(accept).await,
            Source::Snapshot(snapshot) => snapshot,
        };
        accept(&snapshot.folder())?;
        let files = async {
            snapshot.get_text_files(true).await?;
            snapshot.get_weights().await
        };
        match files.await {
            Ok(()) => snapshot.finish(),
            Err(error) => Err(self.point_to_gguf(model, error).await),
        }
    }

    /// For a proxy whose engine is elsewhere.
    pub async fn without_weights(&self, model: &str) -> Result<PathBuf> {
        match self.find(model).await? {
            Source::Local => Ok(model.into()),
            Source::Snapshot(snapshot) => match snapshot.get_text_files(false).await {
                Ok(()) => snapshot.finish(),
                Err(error) => Err(self.point_to_gguf(model, error).await),
            },
            Source::Gguf(gguf) => gguf.without_weights().await,
        }
    }

    /// The hash that weights would have if they were downloaded.
    pub async fn published_sha256(&self, weights: &Weights) -> Result<String> {
        let Weights { model, commit, .. } = weights;
        let commit = commit.clone().filter(|_| !Path::new(model).exists());
        let commit = commit.with_context(|| format!("{model} holds no weights"))?;
        match model.split_once(':') {
            Some((name, quant)) => Gguf::at(self, name, quant, &commit).await?.sha256().await,
            None => Snapshot::at(self, model, commit).weights_sha256().await,
        }
    }
}
