//! Downloads one file from the hub into the cache.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use reqwest::header::{ACCEPT_ENCODING, LOCATION};
use reqwest::{Method, Response, StatusCode, Url, redirect};

use crate::cache::Cache;

const RETRIES: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const MOST_REDIRECTS: usize = 10;

/// The hub answers so for a model that doesn't exist, too.
#[derive(Debug, thiserror::Error)]
#[error(
    "the name is wrong, or the model is gated or private. If it is gated, accept its terms on huggingface.co and set HF_TOKEN"
)]
pub struct Denied;

pub struct Client {
    http: reqwest::Client,
    endpoint: Url,
    token: Option<String>,
}

/// A header that becomes part of a path in the cache.
fn name_in(response: &Response, headers: &[&str]) -> Option<String> {
    let value = headers
        .iter()
        .find_map(|name| response.headers().get(*name))?;
    let name = value
        .to_str()
        .ok()?
        .trim_start_matches("W/")
        .trim_matches('"');
    crate::is_plain(name).then(|| name.into())
}

impl Client {
    pub fn new(endpoint: &str, token: Option<String>) -> Result<Self> {
        let http = reqwest::Client::builder()
            .user_agent(concat!("brim/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none());
        Ok(Self {
            http: http.build()?,
            endpoint: Url::parse(&format!("{}/", endpoint.trim_end_matches('/')))
                .with_context(|| format!("HF_ENDPOINT is not a URL: {endpoint}"))?,
            token,
        })
    }

    /// Tries again after a failure that may pass. The token goes only to the hub itself.
    async fn send(&self, method: Method, url: &Url) -> reqwest::Result<Response> {
        let token = self
            .token
            .as_ref()
            .filter(|_| url.origin() == self.endpoint.origin());
        let mut retries = 0;
        loop {
            let request = self
                .http
                .request(method.clone(), url.clone())
                .header(ACCEPT_ENCODING, "identity");
            let sent = token
                .into_iter()
                .fold(request, |request, token| request.bearer_auth(token))
                .send()
                .await;
            let may_pass = sent.as_ref().map_or(true, |response| {
                matches!(response.status().as_u16(), 408 | 429 | 500 | 502..=504)
            });
            if !may_pass || retries == RETRIES {
                return sent.map_err(reqwest::Error::without_url);
            }
            tokio::time::sleep(FIRST_PAUSE * (1 << retries)).await;
            retries += 1;
        }
    }

    /// Follows redirects. HEAD stops at the hub, since another host may hold only the bytes.
    async fn follow(&self, method: Method, url: &Url) -> Result<Response> {
        let mut url = url.clone();
        for _ in 0..MOST_REDIRECTS {
            let response = self.send(method.clone(), &url).await?;
            match response.headers().get(LOCATION) {
                Some(place) if response.status().is_redirection() => {
                    url = url.join(place.to_str()?)?
                }
                _ => return Ok(response),
            }
            if method == Method::HEAD && url.origin() != response.url().origin() {
                return Ok(response);
            }
        }
        bail!("the hub redirected more than {MOST_REDIRECTS} times")
    }

    /// From `commit`, or else from the main branch. `None` if the model has no such file.
    pub async fn download(
        &self,
        cache: &Cache,
        model: &str,
        commit: Option<&str>,
        file: &str,
    ) -> Result<Option<PathBuf>> {
        let mut url = self
            .endpoint
            .join(&format!("{model}/resolve/{}/", commit.unwrap_or("main")))?;
        url.path_segments_mut()
            .ok()
            .context("HF_ENDPOINT is not a URL")?
            .pop()
            .extend(file.split('/'));
        // As in huggingface_hub: some mirrors name the commit and the content only in answer to HEAD.
        let response = self.follow(Method::HEAD, &url).await?;
        match (response.status(), response.headers().get("x-error-code")) {
            (status, _) if status.is_success() || status.is_redirection() => {}
            (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, _) => bail!(Denied),
            (StatusCode::NOT_FOUND, Some(code)) if code == "RepoNotFound" => bail!(Denied),
            (StatusCode::NOT_FOUND, _) => {
                commit
                    .map(|commit| cache.set_absent(commit, file))
                    .transpose()?;
                return Ok(None);
            }
            (status, _) => bail!("the hub answered {status}"),
        }
        let etag =
            name_in(&response, &["x-linked-etag", "etag"]).context("the hub gave no ETag")?;
        let found_in = commit
            .map(Into::into)
            .or(name_in(&response, &["x-repo-commit"]))
            .context("the hub named no commit")?;
        let blob = cache.blob(&etag)?;
        if !blob.exists() {
            let response = self.follow(Method::GET, response.url()).await?;
            let status = response.status();
            ensure!(status == StatusCode::OK, "the hub answered {status}");
            save(response, &blob, file).await?;
        }
        let path = cache.link(&etag, &found_in, file)?;
        if commit.is_none() {
            cache.set_commit(&found_in)?;
        }
        Ok(Some(path))
    }
}

/// The file has its name only once it is whole.
async fn save(mut response: Response, path: &Path, name: &str) -> Result<()> {
    let style = ProgressStyle::with_template(
        "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}",
    )?;
    let bar = ProgressBar::new(response.content_length().unwrap_or(0))
        .with_style(style)
        .with_message(name.to_owned());
    let unfinished = path.with_added_extension(format!("{}.incomplete", uuid::Uuid::new_v4()));
    let mut file = bar.wrap_write(std::fs::File::create(&unfinished)?);
    let saved = async {
        while let Some(bytes) = response
            .chunk()
            .await
            .map_err(reqwest::Error::without_url)?
        {
            file.write_all(&bytes)?;
        }
        Ok(std::fs::rename(&unfinished, path)?)
    };
    let saved: Result<()> = saved.await;
    bar.finish_and_clear();
    saved.inspect_err(|_| drop(std::fs::remove_file(&unfinished)))
}
