//! The calls that `brim batch` makes.

use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use brim_jobs::Job;
use reqwest::multipart::Form;
use reqwest::{Method, RequestBuilder, Response, Url};
use serde_json::{Value, json};

const LONGEST_SILENCE: Duration = Duration::from_secs(600);

pub struct Client {
    http: reqwest::Client,
    base: Url,
    key: Option<String>,
}

/// The server could not be reached, or said to try later. A restart looks like this.
#[derive(Debug)]
pub struct Unavailable;

impl std::fmt::Display for Unavailable {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("the server is unavailable")
    }
}

impl Client {
    pub fn new(url: &str, key: Option<String>) -> Result<Self> {
        let (http, base) = brim_loadtest::http_client(url, LONGEST_SILENCE)
            .with_context(|| format!("--url {url} is not a server's address"))?;
        Ok(Self { http, base, key })
    }

    pub async fn submit(&self, file: &Path, endpoint: &str, window: &str) -> Result<Job> {
        let form = Form::new()
            .text("purpose", "batch")
            .file("file", file)
            .await?;
        let upload = self.request(Method::POST, &["files"]).multipart(form);
        let uploaded: Value = send(upload).await?.json().await?;
        let id = uploaded["id"].as_str().context("the upload got no id")?;
        let body = json!({"input_file_id": id, "endpoint": endpoint, "completion_window": window});
        let created = send(self.request(Method::POST, &["batches"]).json(&body)).await;
        // The server keeps it for as long as the job needs it. If this fails, it expires in time.
        let _ = send(self.request(Method::DELETE, &["files", id])).await;
        job(created?).await
    }

    pub async fn job(&self, id: &str) -> Result<Job> {
        job(send(self.request(Method::GET, &["batches", id])).await?).await
    }

    pub async fn cancel(&self, id: &str) -> Result<Job> {
        job(send(self.request(Method::POST, &["batches", id, "cancel"])).await?).await
    }

    pub async fn download(&self, id: &str, to: &mut impl Write) -> Result<()> {
        let mut response = send(self.request(Method::GET, &["files", id, "content"])).await?;
        while let Some(piece) = response.chunk().await? {
            to.write_all(&piece)?;
        }
        Ok(())
    }

    fn request(&self, method: Method, route: &[&str]) -> RequestBuilder {
        let mut url = self.base.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(route);
        }
        match &self.key {
            Some(key) => self.http.request(method, url).bearer_auth(key),
            None => self.http.request(method, url),
        }
    }
}

async fn send(request: RequestBuilder) -> Result<Response> {
    let response = request.send().await.context(Unavailable)?;
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let body: Value = response.json().await.unwrap_or_default();
    let cause = body["error"]["message"]
        .as_str()
        .unwrap_or("no reason given");
    match status.is_server_error() {
        true => Err(anyhow::anyhow!("{status}: {cause}").context(Unavailable)),
        false => bail!("the server said {status}: {cause}"),
    }
}

async fn job(response: Response) -> Result<Job> {
    let json = response.bytes().await.context(Unavailable)?;
    serde_json::from_slice(&json).context("the server's answer is not one of brim's batch jobs")
}
