//! One commit of a model. Each file comes from the cache, or else from the hub.

use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::cache::Cache;
use crate::client::Lookup;
use crate::damage::is_damaged;
use crate::download::download;
use crate::weights::{self, SHARD_INDEX, SINGLE};
use crate::{Hub, hash};

const CONFIG: &str = "config.json";
const TOKENIZER: &str = "tokenizer.json";
const CHECK: &str = "check the name and the revision, and that it is a transformers model";
const OPTIONAL: [&str; 6] = [
    "chat_template.jinja",
    "tokenizer_config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "additional_chat_templates/tool_use.jinja",
    MODULES,
];
/// sentence-transformers lists a model's parts in the first, and keeps its settings in the others.
const MODULES: &str = "modules.json";
const BESIDE_MODULES: [&str; 2] = [
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
];
/// Where some models with a vision tower keep their chat template.
const PROCESSOR_TEMPLATE: &str = "chat_template.json";
pub const OFFLINE: &str = "it is not in the cache, and HF_HUB_OFFLINE is set; unset it to download";

/// The repository is not a transformers model with safetensors weights.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Lacking(String);

pub struct Snapshot<'a> {
    pub hub: &'a Hub,
    pub model: &'a str,
    pub cache: Cache,
    pub commit: String,
}

impl<'a> Snapshot<'a> {
    pub fn at(hub: &'a Hub, model: &'a str, commit: String) -> Self {
        Self {
            hub,
            model,
            cache: Cache::of(&hub.cache, model),
            commit,
        }
    }

    /// At the hub's revision, with its config.
    pub async fn open(hub: &'a Hub, model: &'a str) -> Result<Self> {
        let revision = hub.revision();
        let current = async |is_needed| {
            ensure!(!hub.offline, OFFLINE);
            let url = hub.client.url(model, revision, CONFIG);
            match hub.client.look_up(&url, CONFIG, is_needed).await? {
                Lookup::Found(metadata) => Ok(metadata.commit),
                _ => Err(Lacking(format!("the hub has none; {CHECK}")).into()),
            }
        };
        let commit = match Cache::of(&hub.cache, model).commit(revision) {
            _ if hash::is_sha1(revision) => revision.into(),
            // A branch that is asked for by name is followed. With none, the model never changes unasked.
            Some(cached) if hub.revision.is_none() || hub.offline => cached,
            Some(cached) => current(false).await.unwrap_or_else(|error| {
                tracing::warn!("can't learn where {revision} of {model} is now, so the cached {cached} is used: {error:#}");
                cached
            }),
            None => (current(true).await)
                .with_context(|| format!("can't get {CONFIG} of {model} at {revision}"))?,
        };
        let snapshot = Self::at(hub, model, commit);
        snapshot.require(CONFIG).await?;
        // An earlier download may have stopped between them, and the config is read with them.
        snapshot.get_modules().await?;
        Ok(snapshot)
    }

    pub fn folder(&self) -> PathBuf {
        self.cache.snapshot(&self.commit)
    }

    /// The revision moves to this commit only now, so a failed update leaves the old one in use.
    pub fn finish(self) -> Result<PathBuf> {
        let revision = self.hub.revision();
        if revision != self.commit && self.cache.reference(revision).as_ref() != Some(&self.commit)
        {
            (self.cache.set_commit(revision, &self.commit))
                .with_context(|| format!("can't write to {}", self.hub.cache.display()))?;
        }
        Ok(self.folder())
    }

    /// A cache that can serve without the hub does so, and says what it may lack.
    pub async fn get_text_files(&self, with_weights: bool) -> Result<()> {
        let has = |file: &str| self.folder().join(file).exists();
        let has_weights =
            || weights::files(&self.folder()).is_ok_and(|files| files.iter().all(|file| has(file)));
        let can_serve = has(TOKENIZER) && (!with_weights || has_weights());
        let mut unknown = Vec::new();
        let config = std::fs::read_to_string(self.folder().join(CONFIG)).unwrap_or_default();
        let has_tower = config.contains("\"vision_config\"");
        for file in OPTIONAL
            .into_iter()
            .chain(has_tower.then_some(PROCESSOR_TEMPLATE))
        {
            if !self.is_cached(file)? && !self.cache.is_absent(&self.commit, file) {
                unknown.push(file);
            }
        }
        for (index, file) in unknown.iter().enumerate() {
            match self.fetch(file, !can_serve).await {
                Err(error) if can_serve => {
                    let files = unknown[index..].join(", ");
                    tracing::warn!("going on without {files}, which the model may have: {error:#}");
                    break;
                }
                Err(_) if self.hub.offline => break,
                fetched => fetched.map(drop)?,
            }
        }
        self.get_modules().await?;
        self.require(TOKENIZER).await
    }

    /// What `modules.json` leads to, if that is here.
    async fn get_modules(&self) -> Result<()> {
        if !self.folder().join(MODULES).exists() {
            return Ok(());
        }
        for file in BESIDE_MODULES {
            if !self.is_cached(file)?
                && !self.cache.is_absent(&self.commit, file)
                && !self.hub.offline
            {
                self.fetch(file, true).await?;
            }
        }
        // The engine says what is wrong with a list that can't be read.
        let listed = std::fs::read(self.folder().join(MODULES))?;
        let modules: Vec<serde_json::Value> = serde_json::from_slice(&listed).unwrap_or_default();
        let is_pooling = |module: &&serde_json::Value| {
            module["type"]
                .as_str()
                .is_some_and(|class| class.ends_with(".Pooling"))
        };
        match modules
            .iter()
            .find(is_pooling)
            .and_then(|module| module["path"].as_str())
        {
            Some(folder) => self.require(&format!("{folder}/{CONFIG}")).await,
            None => Ok(()),
        }
    }

    pub async fn get_weights(&self) -> Result<()> {
        if self.is_cached(SINGLE)? {
            return Ok(());
        }
        ensure!(
            self.is_cached(SHARD_INDEX)?
                || self.fetch(SINGLE, true).await?
                || self.fetch(SHARD_INDEX, true).await?,
            Lacking(format!(
                "{} has no {SINGLE}; from a folder, brim reads safetensors weights only",
                self.model
            ))
        );
        for file in weights::files(&self.folder())? {
            self.require(&file).await?;
        }
        Ok(())
    }

    /// From the hub's word, with no weights downloaded.
    pub async fn weights_sha256(&self) -> Result<String> {
        if !self.is_cached(SHARD_INDEX)? && !self.cache.is_absent(&self.commit, SHARD_INDEX) {
            self.fetch(SHARD_INDEX, false).await?;
        }
        self.sha256_of(&weights::files(&self.folder())?).await
    }

    pub async fn sha256_of(&self, files: &[String]) -> Result<String> {
        let mut hashes = Vec::new();
        for file in files {
            if let Lookup::Found(metadata) = self.look_up(file, false).await?
                && hash::is_sha256(&metadata.etag)
            {
                hashes.push(metadata.etag);
            } else {
                anyhow::bail!("the hub gives no SHA-256 for {file}");
            }
        }
        Ok(weights::combine(&hashes))
    }

    pub fn is_cached(&self, file: &str) -> Result<bool> {
        // A name may come from the model's index, or from the hub's list.
        ensure!(
            Path::new(file)
                .components()
                .all(|part| matches!(part, Component::Normal(_))),
            "{} lists {file}, which is outside its folder",
            self.model
        );
        let path = self.folder().join(file);
        if path.exists() && is_damaged(&path) {
            let name = path.display();
            tracing::warn!("{name} is damaged, so it is dropped from the cache");
            std::fs::remove_file(&path).with_context(|| format!("{name} is damaged; delete it"))?;
        }
        Ok(path.exists())
    }

    /// It asks the hub even if the cache says that there is no such file.
    pub async fn require(&self, file: &str) -> Result<()> {
        let advice = if file == TOKENIZER {
            "use a GGUF file of the model, which holds its tokenizer"
        } else {
            CHECK
        };
        ensure!(
            self.is_cached(file)? || self.fetch(file, true).await?,
            Lacking(format!("{} has no {file}; {advice}", self.model))
        );
        Ok(())
    }

    pub async fn look_up(&self, file: &str, is_needed: bool) -> Result<Lookup> {
        ensure!(!self.hub.offline, OFFLINE);
        let url = self.hub.client.url(self.model, &self.commit, file);
        let lookup = self.hub.client.look_up(&url, file, is_needed).await?;
        if let Lookup::Found(metadata) = &lookup {
            ensure!(
                metadata.commit == self.commit,
                "the hub offers commit {} in its place",
                metadata.commit
            );
        }
        Ok(lookup)
    }

    /// Whether the model has the file.
    async fn fetch(&self, file: &str, is_needed: bool) -> Result<bool> {
        let Self {
            hub,
            model,
            cache,
            commit,
        } = self;
        let fetch = async {
            match self.look_up(file, is_needed).await? {
                Lookup::Found(metadata) => {
                    let url = hub.client.url(model, commit, file);
                    download(&hub.client, &url, &metadata, cache, file).await?;
                    return anyhow::Ok(true);
                }
                // A cache that can't be written to only costs the same question at the next start.
                Lookup::Absent => drop(cache.set_absent(commit, file)),
                Lookup::SeemsAbsent => {}
            }
            Ok(false)
        };
        (fetch.await).with_context(|| format!("can't get {file} of {model} at {commit}"))
    }
}
