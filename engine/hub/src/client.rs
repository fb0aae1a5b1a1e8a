//! Requests to the hub, and what its answers mean.

use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail};
use reqwest::header::{ACCEPT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, LOCATION, RANGE};
use reqwest::{Method, Response, StatusCode, Url, redirect};

use crate::retry::{FEW_TRIES, MOST_TRIES, Retries, Timeouts, Transient, within};

const MOST_REDIRECTS: usize = 10;
/// For each try of a question that brim can start without an answer to.
const SHORT_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Client {
    http: reqwest::Client,
    endpoint: Url,
    token: Option<String>,
    pub timeouts: Timeouts,
}

/// What the hub says of a file.
pub struct Metadata {
    pub commit: String,
    pub etag: String,
    pub size: Option<u64>,
}

pub enum Lookup {
    Found(Metadata),
    Absent,
    /// A 404 page, which may have come from something between brim and the hub.
    SeemsAbsent,
}

impl Lookup {
    pub fn is_found(&self) -> bool {
        matches!(self, Self::Found(_))
    }
}

/// A commit's files.
pub struct Listing {
    pub commit: String,
    pub files: Vec<String>,
}

impl Listing {
    fn parse(body: &[u8]) -> Option<Self> {
        let json: serde_json::Value = serde_json::from_slice(body).ok()?;
        let files = json["siblings"].as_array()?.iter();
        Some(Self {
            commit: (json["sha"].as_str().filter(|sha| crate::is_plain(sha)))?.into(),
            files: (files.filter_map(|file| file["rfilename"].as_str()))
                .map(Into::into)
                .collect(),
        })
    }
}

pub fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// A web page, which no file of a model is, with none of the hub's own error codes.
pub fn is_error_page(response: &Response) -> bool {
    header(response, CONTENT_TYPE.as_str()).is_some_and(|kind| kind.starts_with("text/html"))
        && header(response, "x-error-code").is_none()
}

/// A header that becomes part of a path in the cache.
fn name_in(response: &Response, name: &str) -> Option<String> {
    let value = header(response, name)?
        .trim_start_matches("W/")
        .trim_matches('"');
    crate::is_plain(value).then(|| value.into())
}

fn metadata(response: &Response) -> Option<Metadata> {
    let own_size =
        header(response, CONTENT_LENGTH.as_str()).filter(|_| response.status().is_success());
    Some(Metadata {
        commit: name_in(response, "x-repo-commit")?,
        etag: name_in(response, "x-linked-etag").or(name_in(response, "etag"))?,
        size: (header(response, "x-linked-size").or(own_size)).and_then(|size| size.parse().ok()),
    })
}

/// The hub writes `RateLimit: "resolvers";r=0;t=55` when no request remains for 55 seconds.
fn wait_asked(response: &Response) -> Option<Duration> {
    let limit = Vec::from_iter(
        header(response, "ratelimit")
            .unwrap_or("")
            .split(';')
            .map(str::trim),
    );
    let reset =
        (limit.iter().find_map(|part| part.strip_prefix("t="))).filter(|_| limit.contains(&"r=0"));
    let seconds = reset.or(header(response, "retry-after"))?.parse().ok()?;
    Some(Duration::from_secs(seconds))
}

pub fn transient(response: &Response) -> Error {
    let answered = || Transient::Failed(format!("the hub answered {}", response.status()));
    wait_asked(response)
        .map_or_else(answered, Transient::RateLimited)
        .into()
}

impl Client {
    pub fn new(endpoint: &str, token: Option<String>) -> Result<Self> {
        let http = reqwest::Client::builder()
            .user_agent(concat!("brim/", env!("CARGO_PKG_VERSION")))
            // Over HTTP/2, a retry would use the connection that had stalled.
            .http1_only()
            .redirect(redirect::Policy::none());
        Ok(Self {
            http: http.build()?,
            endpoint: (Url::parse(endpoint).ok().filter(Url::has_host))
                .with_context(|| format!("HF_ENDPOINT is not a URL: {endpoint}"))?,
            token,
            timeouts: Timeouts::default(),
        })
    }

    pub fn url(&self, model: &str, revision: &str, file: &str) -> Url {
        let mut url = self.endpoint.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            let parts = model
                .split('/')
                .chain(["resolve", revision])
                .chain(file.split('/'));
            path.pop_if_empty().extend(parts);
        }
        url
    }

    /// Asks for the file from byte `start`, and follows redirects. The token goes only to the hub itself.
    pub async fn send(
        &self,
        method: Method,
        url: &Url,
        start: u64,
        timeout: Duration,
    ) -> Result<Response> {
        let mut url = url.clone();
        for _ in 0..MOST_REDIRECTS {
            let mut request = (self.http.request(method.clone(), url.clone()))
                .header(ACCEPT_ENCODING, "identity");
            if let Some(token) = &self.token
                && url.origin() == self.endpoint.origin()
            {
                request = request.bearer_auth(token);
            }
            if start > 0 {
                request = request.header(RANGE, format!("bytes={start}-"));
            }
            let response = within(timeout, request.send()).await?;
            let place =
                header(&response, LOCATION.as_str()).filter(|_| response.status().is_redirection());
            let Some(next) = place.and_then(|place| url.join(place).ok()) else {
                return Ok(response);
            };
            // The place where the bytes are stored knows neither the commit nor the hash.
            let leads_to_storage =
                next.origin() != url.origin() || header(&response, "x-linked-etag").is_some();
            if method == Method::HEAD && leads_to_storage && metadata(&response).is_some() {
                return Ok(response);
            }
            url = next;
        }
        bail!(Transient::Failed(format!(
            "the hub redirected more than {MOST_REDIRECTS} times"
        )))
    }

    /// The most tries of a question, and the most time for each.
    fn patience(&self, is_needed: bool) -> (u32, Duration) {
        match is_needed {
            true => (MOST_TRIES, self.timeouts.metadata),
            false => (FEW_TRIES, self.timeouts.metadata.min(SHORT_TIMEOUT)),
        }
    }

    pub async fn list(&self, model: &str, revision: &str, is_needed: bool) -> Result<Listing> {
        let mut url = self.endpoint.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(["api", "models"]);
            path.extend(model.split('/')).extend(["revision", revision]);
        }
        let attempt = async |timeout| {
            let response = self.send(Method::GET, &url, 0, timeout).await?;
            if !response.status().is_success() {
                self.read(&response)?;
                bail!(
                    "the hub does not list its files; check the name, or download the file and give its path"
                );
            }
            let body = within(timeout, response.bytes()).await?;
            let problem = "the answer is not a hub's list of files";
            Listing::parse(&body).ok_or_else(|| Transient::Failed(problem.into()).into())
        };
        let (tries, limit) = self.patience(is_needed);
        let mut retries = Retries::new(model, self.timeouts, tries);
        loop {
            match attempt(retries.timeout(limit)).await {
                Ok(listing) => return Ok(listing),
                Err(error) => retries.after(error).await?,
            }
        }
    }

    /// With HEAD, as in huggingface_hub: some mirrors name the commit and the content in no other answer.
    pub async fn look_up(&self, url: &Url, file: &str, is_needed: bool) -> Result<Lookup> {
        let (tries, limit) = self.patience(is_needed);
        let (mut retries, mut pages) = (Retries::new(file, self.timeouts, tries), 0);
        loop {
            let error = match self
                .send(Method::HEAD, url, 0, retries.timeout(limit))
                .await
            {
                Ok(response) => {
                    let status = response.status();
                    // An error page is believed only if it comes again and again.
                    if matches!(status.as_u16(), 400..=404)
                        && is_error_page(&response)
                        && pages < FEW_TRIES
                    {
                        pages += 1;
                        tokio::time::sleep(self.timeouts.pause).await;
                        continue;
                    }
                    match self.read(&response) {
                        Ok(lookup) => return Ok(lookup),
                        Err(error) => error,
                    }
                }
                Err(error) => error,
            };
            retries.after(error).await?;
        }
    }

    fn read(&self, response: &Response) -> Result<Lookup> {
        let (status, code) = (response.status(), header(response, "x-error-code"));
        if status.is_success() || status.is_redirection() {
            let problem = "the answer names no commit or ETag, so it is not a hub's";
            let found = metadata(response).ok_or_else(|| Transient::Failed(problem.into()))?;
            return Ok(Lookup::Found(found));
        }
        let credentials = match self.token {
            Some(_) => "set HF_TOKEN to a token that may read it, since the one in use was refused",
            None => "set HF_TOKEN",
        };
        Err(match (status, code) {
            (_, Some("RevisionNotFound")) => {
                anyhow!("the hub has no such revision; give a branch, tag or commit to --revision")
            }
            (_, Some("GatedRepo")) => {
                anyhow!("the model is gated; accept its terms on huggingface.co, and {credentials}")
            }
            // The hub answers 401 for a model that doesn't exist, too.
            (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, _) | (_, Some("RepoNotFound")) => {
                anyhow!(
                    "the name is wrong, or the model is gated or private. If it is gated, accept its terms on huggingface.co, and {credentials}"
                )
            }
            (StatusCode::NOT_FOUND, _) if is_error_page(response) => {
                return Ok(Lookup::SeemsAbsent);
            }
            (StatusCode::NOT_FOUND, _) => return Ok(Lookup::Absent),
            _ => transient(response),
        })
    }
}
