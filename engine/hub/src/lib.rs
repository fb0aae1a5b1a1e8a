//! Finds a model's folder: the one given, or its copy in the Hugging Face cache.
//!
//! The cache is asked first, so a model that was downloaded once loads with no network.

mod cache;
mod client;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};

use cache::Cache;
use client::{Client, Denied};

const WEIGHTS: &str = "model.safetensors";
const SHARD_INDEX: &str = "model.safetensors.index.json";
const OPTIONAL: [&str; 5] = [
    "additional_chat_templates/tool_use.jinja",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
];

pub struct Hub {
    client: Client,
    cache: PathBuf,
    offline: bool,
}

/// Whether it can be part of a URL and of a path as it is.
fn is_plain(part: &str) -> bool {
    part.starts_with(char::is_alphanumeric)
        && (part.chars()).all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

impl Hub {
    /// Takes its settings and token from where `huggingface_hub` does.
    pub fn from_environment() -> Result<Self> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let path = |name| variable(name).map(PathBuf::from);
        let caches = path("XDG_CACHE_HOME").unwrap_or_else(|| {
            path("HOME")
                .unwrap_or_else(std::env::temp_dir)
                .join(".cache")
        });
        let home = path("HF_HOME").unwrap_or(caches.join("huggingface"));
        let saved_tokens = (path("HF_TOKEN_PATH")
            .into_iter()
            .chain([home.join("token")]))
        .filter_map(|path| std::fs::read_to_string(path).ok());
        let token = (variable("HF_TOKEN").into_iter().chain(saved_tokens))
            .map(|token| token.trim().to_owned())
            .find(|token| !token.is_empty() && variable("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_none());
        let offline = variable("HF_HUB_OFFLINE")
            .unwrap_or_default()
            .to_lowercase();
        Self::new(
            &variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()),
            token,
            path("HF_HUB_CACHE")
                .or(path("HUGGINGFACE_HUB_CACHE"))
                .unwrap_or(home.join("hub")),
            ["1", "true", "yes", "on"].contains(&offline.as_str()),
        )
    }

    pub fn new(
        endpoint: &str,
        token: Option<String>,
        cache: PathBuf,
        offline: bool,
    ) -> Result<Self> {
        let client = Client::new(endpoint, token)?;
        Ok(Self {
            client,
            cache,
            offline,
        })
    }

    /// A folder that holds at least the model's `config.json`.
    pub async fn config_only(&self, model: &str) -> Result<PathBuf> {
        let path = Path::new(model);
        if path.is_dir() {
            return Ok(path.into());
        }
        ensure!(
            !path.exists(),
            "{model} is a file; give the folder that holds config.json and the safetensors weights"
        );
        ensure!(
            model.split('/').count() <= 2 && model.split('/').all(is_plain),
            "there is no folder {model}, and that is not a Hugging Face name such as owner/model"
        );

        let config = self.required(model, "config.json").await?;
        Ok(config.parent().context("the cache has no folder")?.into())
    }

    /// `accept` sees the folder once it holds `config.json`, and can refuse the model before its
    /// weights are downloaded.
    pub async fn folder(
        &self,
        model: &str,
        accept: impl Fn(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let folder = self.config_only(model).await?;
        accept(&folder)?;
        if Path::new(model).is_dir() {
            return Ok(folder);
        }
        self.text_files(model, &folder).await?;
        if folder.join(SHARD_INDEX).exists() || self.fetch(model, WEIGHTS).await?.is_none() {
            let index = self.fetch(model, SHARD_INDEX).await?;
            let index = index.with_context(|| {
                format!("{model} has no {WEIGHTS}; brim reads safetensors weights only")
            })?;
            for shard in shards(&index)? {
                self.required(model, &shard).await?;
            }
        }
        Ok(folder)
    }

    /// For a proxy whose engine is elsewhere.
    pub async fn without_weights(&self, model: &str) -> Result<PathBuf> {
        let folder = self.config_only(model).await?;
        if !Path::new(model).is_dir() {
            self.text_files(model, &folder).await?;
        }
        Ok(folder)
    }

    async fn text_files(&self, model: &str, folder: &Path) -> Result<()> {
        // These two come last, here and in transformers, so a cache with both has the optional files
        // that exist.
        let has = |file: &str| folder.join(file).exists();
        if !(has("tokenizer.json") && (has(WEIGHTS) || has(SHARD_INDEX))) {
            for file in OPTIONAL {
                self.fetch(model, file).await?;
            }
        }
        self.required(model, "tokenizer.json").await.map(drop)
    }

    async fn required(&self, model: &str, file: &str) -> Result<PathBuf> {
        let found = self.fetch(model, file).await?;
        found.with_context(|| {
            format!("{model} has no {file}; check the name, and that it is a transformers model")
        })
    }

    /// `None` if the model has no such file.
    async fn fetch(&self, model: &str, file: &str) -> Result<Option<PathBuf>> {
        let cache = Cache::of(&self.cache, model);
        // Every file comes from the commit that the config came from.
        let commit = cache.commit();
        if let Some(commit) = &commit {
            let path = Some(cache.path(commit, file)).filter(|path| path.exists());
            if path.is_some() || cache.is_absent(commit, file) {
                return Ok(path);
            }
        }
        ensure!(
            !self.offline,
            "{file} of {model} is not in the cache, and HF_HUB_OFFLINE is set; unset it to download"
        );
        tracing::info!("fetching {file} of {model}");
        let found = self
            .client
            .download(&cache, model, commit.as_deref(), file)
            .await;
        found.map_err(|error| match error.is::<Denied>() {
            true => anyhow!("can't get {file} of {model}: {error}"),
            false => anyhow!(
                "can't download {file} of {model} ({error:#}); check the network, or give a folder"
            ),
        })
    }
}

fn shards(index: &Path) -> Result<BTreeSet<String>> {
    let broken = || {
        format!(
            "{} is cut off or not valid; delete it and try again",
            index.display()
        )
    };
    let index: serde_json::Value =
        serde_json::from_slice(&std::fs::read(index)?).with_context(broken)?;
    let files = index["weight_map"]
        .as_object()
        .with_context(broken)?
        .values();
    let in_folder = |name: &&str| {
        Path::new(name)
            .file_name()
            .is_some_and(|file| file == *name)
    };
    files
        .map(|file| {
            file.as_str()
                .filter(in_folder)
                .map(Into::into)
                .with_context(broken)
        })
        .collect()
}
