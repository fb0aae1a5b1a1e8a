//! Brings one file's content into the cache. A blob has its name only once it is whole and checked.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use reqwest::{Method, Response, StatusCode, Url};

use crate::cache::Cache;
use crate::client::{Client, Metadata, header, is_error_page, transient};
use crate::hash;
use crate::retry::{MOST_TRIES, Retries, Transient, within};

struct Download<'a> {
    client: &'a Client,
    url: &'a Url,
    metadata: &'a Metadata,
    /// It outlives a failure and the process, so that the next try resumes.
    partial: &'a Path,
    bar: ProgressBar,
}

fn size_of(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |file| file.len())
}

async fn is_whole(path: &Path, metadata: &Metadata) -> Result<bool> {
    if !path.exists() || metadata.size.is_some_and(|size| size != size_of(path)) {
        return Ok(false);
    }
    let (path, etag) = (path.to_owned(), metadata.etag.clone());
    Ok(tokio::task::spawn_blocking(move || hash::matches(&path, &etag)).await??)
}

pub async fn download(
    client: &Client,
    url: &Url,
    metadata: &Metadata,
    cache: &Cache,
    name: &str,
) -> Result<()> {
    let _lock = cache.lock(&metadata.etag, name).await?;
    let blob = cache.blob(&metadata.etag)?;
    if !is_whole(&blob, metadata).await? {
        fetch_blob(client, url, metadata, &blob, name).await?;
    }
    Ok(cache.link(&metadata.etag, &metadata.commit, name)?)
}

async fn fetch_blob(
    client: &Client,
    url: &Url,
    metadata: &Metadata,
    blob: &Path,
    name: &str,
) -> Result<()> {
    tracing::info!("fetching {name}");
    let style = ProgressStyle::with_template(
        "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}",
    )?;
    let bar = ProgressBar::new(metadata.size.unwrap_or(0))
        .with_style(style)
        .with_finish(ProgressFinish::AndClear);
    let partial = &blob.with_added_extension("incomplete");
    let download = Download {
        client,
        url,
        metadata,
        partial,
        bar: bar.with_message(name.to_owned()),
    };
    let (mut retries, mut furthest) = (
        Retries::new(name, client.timeouts, MOST_TRIES),
        size_of(partial),
    );
    while let Err(error) = download
        .attempt(retries.timeout(client.timeouts.download))
        .await
    {
        if size_of(partial) > furthest {
            furthest = size_of(partial);
            retries.note_progress();
        }
        retries.after(error).await?;
    }
    Ok(fs::rename(partial, blob)?)
}

impl Download<'_> {
    async fn attempt(&self, timeout: Duration) -> Result<()> {
        let kept = size_of(self.partial);
        if self
            .metadata
            .size
            .is_none_or(|size| kept < size || size == 0)
        {
            // From the hub's own URL each time, since the one that it redirects to expires.
            let response = self
                .client
                .send(Method::GET, self.url, kept, timeout)
                .await?;
            self.save(response, kept, timeout).await?;
        }
        if !is_whole(self.partial, self.metadata).await? {
            fs::remove_file(self.partial)?;
            bail!(Transient::Corrupt);
        }
        Ok(())
    }

    /// Where the body starts in the file, and the file's size if it is known.
    fn place(&self, response: &Response, kept: u64) -> Result<(u64, Option<u64>)> {
        let wrong = |what: &str| Transient::Failed(format!("the hub sent {what}"));
        let (start, size) = match response.status() {
            // The server may ignore the range.
            StatusCode::OK => (0, response.content_length()),
            StatusCode::PARTIAL_CONTENT => {
                let range = header(response, "content-range").and_then(|range| {
                    range
                        .strip_prefix(&format!("bytes {kept}-"))?
                        .split_once('/')
                });
                (
                    kept,
                    range.ok_or_else(|| wrong("another range"))?.1.parse().ok(),
                )
            }
            StatusCode::RANGE_NOT_SATISFIABLE if kept > 0 => {
                fs::remove_file(self.partial)?;
                return Err(transient(response));
            }
            _ => return Err(transient(response)),
        };
        ensure!(!is_error_page(response), wrong("a web page in its place"));
        if let Some((sent, stated)) = size.zip(self.metadata.size) {
            ensure!(
                sent == stated,
                wrong(&format!("{sent} bytes in place of {stated}"))
            );
        }
        Ok((start, size.or(self.metadata.size)))
    }

    async fn save(&self, mut response: Response, kept: u64, timeout: Duration) -> Result<()> {
        let (mut end, size) = self.place(&response, kept)?;
        let unwritable = || format!("can't write {}", self.partial.display());
        let mut file = (File::options().create(true).write(true).truncate(end == 0))
            .open(self.partial)
            .with_context(unwritable)?;
        // Not appended: where locks don't work, two writers then put the same bytes in the same place.
        file.seek(SeekFrom::Start(end))?;
        self.bar.set_length(size.unwrap_or(0));
        while let Some(bytes) = within(timeout, response.chunk()).await? {
            file.write_all(&bytes).with_context(unwritable)?;
            end += bytes.len() as u64;
            self.bar.set_position(end);
            if size.is_some_and(|size| end > size) {
                break;
            }
        }
        if let Some(size) = size.filter(|&size| size != end) {
            // Only a hash could show later that these bytes were the file's own.
            if end > size || !hash::is_hash(&self.metadata.etag) {
                fs::remove_file(self.partial)?;
            }
            bail!(Transient::Failed(format!(
                "the hub sent {end} bytes in place of {size}"
            )));
        }
        file.sync_all().with_context(unwritable)
    }
}
