//! Streamed completions from any OpenAI-compatible server.

use std::borrow::Cow;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use eventsource_stream::{EventStreamError, Eventsource};
use futures::StreamExt;
use reqwest::{RequestBuilder, Response, StatusCode, Url};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{Ask, Connection, ErrorKind, Failure, Usage};
use crate::prompt::Content;

const LOOK_UP_TIME: Duration = Duration::from_secs(30);
/// Finish reasons by which a server gives up on a request, in a stream that otherwise ends well.
const GAVE_UP: [&str; 4] = ["abort", "aborted", "cancelled", "error"];

pub struct HttpClient {
    http: reqwest::Client,
    /// Ends in a slash, after the API's version.
    base: Url,
    connection: Connection,
}

#[derive(Deserialize)]
struct Chunk<'a> {
    #[serde(borrow)]
    choices: Option<Vec<Choice<'a>>>,
    usage: Option<Usage>,
    error: Option<Value>,
    /// `error` where the chunk is itself the error, as in older versions of vLLM and SGLang.
    object: Option<Cow<'a, str>>,
}

#[derive(Deserialize)]
struct Choice<'a> {
    #[serde(borrow)]
    text: Option<Cow<'a, str>>,
    #[serde(borrow)]
    delta: Option<Delta<'a>>,
    finish_reason: Option<Value>,
}

#[derive(Deserialize)]
struct Delta<'a> {
    #[serde(borrow)]
    content: Option<Cow<'a, str>>,
    reasoning_content: Option<Cow<'a, str>>,
    reasoning: Option<Cow<'a, str>>,
    refusal: Option<Cow<'a, str>>,
    function_call: Option<IgnoredAny>,
    tool_calls: Option<Vec<IgnoredAny>>,
}

impl Choice<'_> {
    /// A role or an empty string is no token.
    fn has_output(&self) -> bool {
        let filled = |text: &Option<Cow<str>>| text.as_ref().is_some_and(|text| !text.is_empty());
        filled(&self.text)
            || self.delta.as_ref().is_some_and(|delta| {
                [
                    &delta.content,
                    &delta.reasoning_content,
                    &delta.reasoning,
                    &delta.refusal,
                ]
                .into_iter()
                .any(filled)
                    || delta.function_call.is_some()
                    || delta
                        .tool_calls
                        .as_ref()
                        .is_some_and(|calls| !calls.is_empty())
            })
    }
}

/// A client for a server's address as people type it, and the base that its routes are joined to.
pub fn http_client(url: &str, silence: std::time::Duration) -> Result<(reqwest::Client, Url)> {
    let scheme = if url.contains("://") { "" } else { "http://" };
    let mut base = Url::parse(&format!("{scheme}{url}"))?;
    let path = base
        .path()
        .trim_end_matches('/')
        .trim_end_matches("/completions")
        .trim_end_matches("/chat");
    base.set_path(&format!("{}/", if path.is_empty() { "/v1" } else { path }));

    let mut http = reqwest::Client::builder().read_timeout(silence);
    if matches!(base.host_str(), Some("127.0.0.1" | "localhost" | "[::1]")) {
        http = http.no_proxy();
    }
    Ok((http.build()?, base))
}

impl HttpClient {
    pub fn new(connection: &Connection) -> Result<Self> {
        let (http, base) = http_client(&connection.url, connection.silence)?;
        Ok(Self {
            http,
            base,
            connection: connection.clone(),
        })
    }

    pub async fn first_model(&self) -> Result<String> {
        let response = self
            .get("models")
            .await
            .map_err(|failure| anyhow!(failure.message))?;
        let models: Value = response
            .json()
            .await
            .context("its list of models is not JSON")?;
        Ok(models["data"][0]["id"]
            .as_str()
            .context("it lists no model; give --model")?
            .into())
    }

    pub async fn peak(&self) -> Option<f64> {
        let metrics = self.get("../metrics").await.ok()?.text().await.ok()?;
        let line = metrics
            .lines()
            .find(|line| line.starts_with("brim_peak_flops_per_second{"))?;
        line.rsplit(' ').next()?.parse().ok()
    }

    async fn get(&self, route: &str) -> Result<Response, Failure> {
        let request = self.http.get(self.url(route)).timeout(LOOK_UP_TIME);
        checked(
            self.connection
                .api_key
                .iter()
                .fold(request, RequestBuilder::bearer_auth),
        )
        .await
    }

    fn url(&self, route: &str) -> Url {
        let mut url = self.base.join(route).unwrap_or_else(|_| self.base.clone());
        url.set_query(self.base.query());
        url
    }

    fn request(&self, ask: Ask) -> RequestBuilder {
        let mut body = json!({
            "model": ask.model,
            "max_tokens": ask.output_tokens,
            "temperature": 0,
            "stream": true,
            "stream_options": {"include_usage": true},
        });
        if !self.connection.standard_fields_only {
            body["ignore_eos"] = ask.ignore_end.into();
            body["stream_options"]["continuous_usage_stats"] = true.into();
        }
        if let Some(tier) = &ask.group.service_tier {
            body["service_tier"] = tier.as_str().into();
        }
        let headers = ask.headers(self.connection.api_key.as_deref());
        let (route, field, prompt) = match ask.content {
            Content::Tokens(tokens) => ("completions", "prompt", json!(tokens)),
            Content::Text(text) => ("completions", "prompt", text.into()),
            Content::Chat(chat) => {
                for (name, value) in chat.fields {
                    body[name] = value;
                }
                ("chat/completions", "messages", json!(chat.messages))
            }
        };
        body[field] = prompt;
        let request = self.http.post(self.url(route)).json(&body);
        headers.into_iter().fold(request, |request, (name, value)| {
            request.header(name, value)
        })
    }

    pub(super) async fn send(
        &self,
        ask: Ask<'_>,
        mut on_token: impl FnMut(),
    ) -> Result<Option<Usage>, Failure> {
        let mut events = checked(self.request(ask))
            .await?
            .bytes_stream()
            .eventsource();
        let (mut usage, mut finished): (Option<Usage>, _) = (None, false);
        // Comments are no events, so keep-alives don't put off the time-out.
        let silence = self.connection.silence;
        let silent = |_| ErrorKind::Timeout.because(format!("nothing came for {silence:?}"));
        while let Some(event) = timeout(silence, events.next()).await.map_err(silent)? {
            let event = event.map_err(|error| match error {
                EventStreamError::Transport(error) => failure(error, ErrorKind::BrokenStream),
                other => ErrorKind::BrokenStream.because(other),
            })?;
            match event.data.trim() {
                "" => continue,
                data if event.event == "error" => return Err(server_error(data)),
                "[DONE]" => {
                    // Reading to the end lets the connection be used again.
                    tokio::spawn(timeout(Duration::from_secs(1), events.count()));
                    return Ok(usage);
                }
                _ => {}
            }
            let chunk: Chunk = serde_json::from_str(&event.data).map_err(|error| {
                ErrorKind::BrokenStream.because(format!("a chunk is not a completion: {error}"))
            })?;
            if chunk.error.is_some() || chunk.object.as_deref() == Some("error") {
                return Err(server_error(&event.data));
            }
            if let Some(choice) = chunk.choices.iter().flatten().next() {
                let reason = choice.finish_reason.as_ref().filter(|reason| *reason != "");
                if let Some(reason) =
                    reason.filter(|reason| GAVE_UP.iter().any(|word| *reason == word))
                {
                    return Err(ErrorKind::ServerError
                        .because(format!("the answer's finish_reason is {reason}")));
                }
                // A token with no text shows only in a running count.
                let count = |usage: &Option<Usage>| {
                    usage.as_ref().map_or(0, |usage| usage.completion_tokens)
                };
                let counted = reason.is_none() && count(&chunk.usage) > count(&usage);
                if counted || choice.has_output() {
                    on_token();
                }
                finished |= reason.is_some();
            }
            usage = chunk.usage.or(usage);
        }
        match finished {
            true => Ok(usage),
            false => Err(ErrorKind::BrokenStream.because("the stream ended before its answer did")),
        }
    }
}

fn server_error(body: &str) -> Failure {
    ErrorKind::ServerError.because(message(body))
}

/// An error's own words, wherever the server puts them.
fn message(body: &str) -> String {
    let json: Value = serde_json::from_str(body).unwrap_or_default();
    let places = [&json["error"]["message"], &json["error"], &json["message"]];
    (places.into_iter().find_map(Value::as_str))
        .unwrap_or(body)
        .into()
}

/// Without the URL, which may hold a password.
fn failure(error: reqwest::Error, otherwise: ErrorKind) -> Failure {
    let kind = if error.is_timeout() {
        ErrorKind::Timeout
    } else {
        otherwise
    };
    kind.because(anyhow!(error.without_url()))
}

async fn checked(request: RequestBuilder) -> Result<Response, Failure> {
    let response = request
        .send()
        .await
        .map_err(|error| failure(error, ErrorKind::Connection))?;
    let status = response.status();
    let kind = match status {
        _ if status.is_success() => return Ok(response),
        StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => ErrorKind::Refused,
        _ if status.is_client_error() => ErrorKind::Rejected,
        _ => ErrorKind::ServerError,
    };
    let body = response.text().await.unwrap_or_default();
    Err(kind.because(format!("HTTP {status}: {}", message(&body))))
}
