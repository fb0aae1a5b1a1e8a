//! A GGUF model on the hub, named `REPO:QUANT`.
//!
//! Its headers come first and are kept apart. They are enough to refuse the model, to count its work
//! and to tokenize for it.

mod choice;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use brim_gguf::Header;
use reqwest::Method;

use crate::cache::{self, Cache};
use crate::client::{is_error_page, transient};
use crate::retry::{MOST_TRIES, Retries, within};
use crate::snapshot::{OFFLINE, Snapshot};
use crate::{Hub, hash};
pub use choice::choices;

/// Several times the header of the largest vocabulary.
const MOST_HEADER_BYTES: usize = 64 << 20;

pub struct Gguf<'a> {
    snapshot: Snapshot<'a>,
    /// As the repository names them.
    parts: Vec<String>,
}

impl<'a> Gguf<'a> {
    /// At the hub's revision.
    pub async fn open(hub: &'a Hub, repository: &'a str, quant: &str) -> Result<Self> {
        let revision = hub.revision();
        let cached = match hash::is_sha1(revision) {
            true => Some(revision.to_owned()),
            false => Cache::of(&hub.cache, repository).reference(revision),
        };
        match cached {
            None => Self::listed(hub, repository, quant, revision, true).await,
            // A branch that is asked for by name is followed. With none, the model never changes unasked.
            Some(commit) if hub.revision.is_none() || hub.offline || commit == revision => {
                Self::at(hub, repository, quant, &commit).await
            }
            Some(commit) => {
                let cached = Self::cached(hub, repository, quant, &commit);
                let current = Self::listed(hub, repository, quant, revision, cached.is_none());
                match (current.await, cached) {
                    (Err(error), Some(cached)) => {
                        tracing::warn!(
                            "can't learn where {revision} of {repository} is now, so the cached {commit} is used: {error:#}"
                        );
                        Ok(cached)
                    }
                    (current, _) => current,
                }
            }
        }
    }

    pub async fn at(hub: &'a Hub, repository: &'a str, quant: &str, commit: &str) -> Result<Self> {
        match Self::cached(hub, repository, quant, commit) {
            Some(cached) => Ok(cached),
            None => Self::listed(hub, repository, quant, commit, true).await,
        }
    }

    fn cached(hub: &'a Hub, repository: &'a str, quant: &str, commit: &str) -> Option<Self> {
        let files = Cache::of(&hub.cache, repository).files(commit);
        let first = choice::choose(repository, &files, quant).ok()?;
        Some(Self::new(
            Snapshot::at(hub, repository, commit.into()),
            &first,
        ))
    }

    async fn listed(
        hub: &'a Hub,
        repository: &'a str,
        quant: &str,
        revision: &str,
        is_needed: bool,
    ) -> Result<Self> {
        let listing = async {
            ensure!(!hub.offline, OFFLINE);
            hub.client.list(repository, revision, is_needed).await
        };
        let listing = (listing.await)
            .with_context(|| format!("can't get {quant} of {repository} at {revision}"))?;
        let first = choice::choose(repository, &listing.files, quant)?;
        Ok(Self::new(
            Snapshot::at(hub, repository, listing.commit),
            &first,
        ))
    }

    fn new(snapshot: Snapshot<'a>, first: &str) -> Self {
        let parts = brim_gguf::parts(first.as_ref()).into_iter();
        let parts = parts.map(|part| {
            part.to_string_lossy()
                .replace(std::path::MAIN_SEPARATOR, "/")
        });
        Self {
            snapshot,
            parts: parts.collect(),
        }
    }

    /// The first part, of which there may be only the header.
    pub async fn without_weights(self) -> Result<PathBuf> {
        let path = self.get_headers().await?;
        self.snapshot.finish().map(|_| path)
    }

    /// The first part. `accept` sees at least the headers.
    pub async fn whole(self, accept: impl Fn(&Path) -> Result<()>) -> Result<PathBuf> {
        accept(&self.get_headers().await?)?;
        for part in &self.parts {
            self.snapshot.require(part).await?;
        }
        Ok(self.snapshot.finish()?.join(&self.parts[0]))
    }

    pub async fn sha256(&self) -> Result<String> {
        self.snapshot.sha256_of(&self.parts).await
    }

    async fn get_headers(&self) -> Result<PathBuf> {
        let Snapshot {
            model,
            cache,
            commit,
            ..
        } = &self.snapshot;
        let mut is_whole = true;
        for part in &self.parts {
            is_whole &= self.snapshot.is_cached(part)?;
        }
        if is_whole {
            return Ok(self.snapshot.folder().join(&self.parts[0]));
        }
        for part in &self.parts {
            let path = cache.headers(commit).join(part);
            if Header::read(&path).is_err() {
                let header = (self.fetch_header(part).await)
                    .with_context(|| format!("can't get {part} of {model} at {commit}"))?;
                cache::replace(&path, &header)
                    .with_context(|| format!("can't write {}", path.display()))?;
            }
        }
        Ok(cache.headers(commit).join(&self.parts[0]))
    }

    async fn fetch_header(&self, part: &str) -> Result<Vec<u8>> {
        let Snapshot {
            hub, model, commit, ..
        } = &self.snapshot;
        // It says why, if the file can't be had.
        let lookup = self.snapshot.look_up(part, true).await?;
        ensure!(lookup.is_found(), "the hub has no such file");
        let (client, url) = (&hub.client, hub.client.url(model, commit, part));
        let attempt = async |timeout| {
            let mut response = client.send(Method::GET, &url, 0, timeout).await?;
            if !response.status().is_success() || is_error_page(&response) {
                return Err(transient(&response));
            }
            // Only reading a header shows how long it is, so it is tried each time the bytes double.
            let (mut bytes, mut tried) = (Vec::new(), 0);
            loop {
                let more = within(timeout, response.chunk()).await?;
                bytes.extend_from_slice(more.as_deref().unwrap_or_default());
                let is_last = more.is_none() || bytes.len() >= MOST_HEADER_BYTES;
                if is_last || bytes.len() > 2 * tried {
                    tried = bytes.len();
                    match Header::from_reader(&mut &bytes[..], tried as u64) {
                        Ok(header) => {
                            let data = header.tensors.iter().map(|tensor| tensor.offset).min();
                            bytes.truncate(data.map_or(tried, |start| start as usize));
                            return Ok(bytes);
                        }
                        Err(error) if is_last => return Err(error),
                        Err(_) => {}
                    }
                }
            }
        };
        let mut retries = Retries::new(part, client.timeouts, MOST_TRIES);
        loop {
            match attempt(retries.timeout(client.timeouts.download)).await {
                Ok(header) => return Ok(header),
                Err(error) => retries.after(error).await?,
            }
        }
    }
}
