//! Finds a model's folder: the one given, or its copy in the Hugging Face cache.
//!
//! The cache is asked first, so a model that was downloaded once loads with no network.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError};
use indicatif::{ProgressBar, ProgressStyle};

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
    client: HFClient,
    offline: bool,
}

impl Hub {
    /// Honours `HF_HOME`, `HF_HUB_CACHE`, `HF_ENDPOINT`, `HF_TOKEN` and `HF_HUB_OFFLINE`.
    pub fn from_environment() -> Result<Self> {
        let offline = std::env::var("HF_HUB_OFFLINE")
            .unwrap_or_default()
            .to_lowercase();
        Ok(Self::new(
            HFClient::new()?,
            ["1", "true", "yes", "on"].contains(&offline.as_str()),
        ))
    }

    pub fn new(client: HFClient, offline: bool) -> Self {
        Self { client, offline }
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
        let plain = |part: &str| {
            part.starts_with(char::is_alphanumeric)
                && part
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        ensure!(
            model.split('/').count() <= 2 && model.split('/').all(plain),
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
        let (owner, name) = hf_hub::split_id(model);
        let repository = self.client.model(owner, name);
        let cached = |file| {
            repository
                .download_file()
                .filename(file)
                .local_files_only(true)
                .send()
        };
        let mut found = cached(file).await;
        if let Err(HFError::LocalEntryNotFound { .. }) = found {
            ensure!(
                !self.offline,
                "{file} of {model} is not in the cache, and HF_HUB_OFFLINE is set; unset it to download"
            );
            // Every file comes from the commit that the config came from.
            let commit = cached("config.json").await.ok();
            let commit =
                commit.and_then(|config| Some(config.parent()?.file_name()?.to_str()?.to_owned()));
            let bar = ProgressBar::no_length().with_message(file.to_owned());
            bar.set_style(ProgressStyle::with_template(
                "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}",
            )?);
            tracing::info!("fetching {file} of {model}");
            let download = repository
                .download_file()
                .filename(file)
                .maybe_revision(commit);
            found = download.progress(Bar(bar.clone())).send().await;
            bar.finish_and_clear();
        }
        match found {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. }) => Ok(None),
            Err(
                HFError::AuthRequired { .. }
                | HFError::Forbidden { .. }
                | HFError::RepoNotFound { .. },
            ) => bail!(
                "can't get {file} of {model}: the name is wrong, or the model is gated or private. If it is gated, accept its terms on huggingface.co and set HF_TOKEN"
            ),
            Err(error) => Err(anyhow!(
                "can't download {file} of {model} ({error}); check the network, or give a folder"
            )),
        }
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

struct Bar(ProgressBar);

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else {
            return;
        };
        match event {
            DownloadEvent::Start { total_bytes, .. } => self.0.set_length(*total_bytes),
            DownloadEvent::AggregateProgress {
                bytes_completed, ..
            } => self.0.set_position(*bytes_completed),
            DownloadEvent::Progress { files } => files
                .iter()
                .for_each(|file| self.0.set_position(file.bytes_completed)),
            DownloadEvent::Complete => {}
        }
    }
}
