//! HTTP to one upstream. Its key goes in one header, and is cut out of whatever comes back as an error.

use std::time::Duration;

use anyhow::{Context, anyhow};
use brim_backend::{Error, ErrorKind};
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue, RETRY_AFTER};
use reqwest::{RequestBuilder, Response, redirect};
use serde_json::Value;

use super::address::Address;

/// For one chunk, or one whole answer.
pub const MAX_BYTES: usize = 64 << 20;
const MAX_ERROR_BYTES: usize = 64 << 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// For anything but a completion.
const LOOK_UP_TIMEOUT: Duration = Duration::from_secs(10);
/// uvicorn closes an idle connection after 5 s, and a request that met that would have to be tried again.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);

pub struct Client {
    pub address: Address,
    key: Option<String>,
    http: reqwest::Client,
}

/// The upstream gave no answer that can be passed on.
pub fn broken(problem: impl std::fmt::Display) -> Error {
    let kind = ErrorKind::Upstream {
        status: 502,
        retry_after: None,
    };
    Error::new(kind, format!("the upstream {problem}"))
}

impl Client {
    pub fn new(address: Address, key: Option<String>) -> anyhow::Result<Self> {
        let mut headers = HeaderMap::new();
        if let Some(key) = &key {
            let mut value = HeaderValue::try_from(format!("Bearer {key}")).with_context(|| {
                format!("the key for {address} has a character that no header can hold")
            })?;
            value.set_sensitive(true);
            headers.insert(AUTHORIZATION, value);
        }
        let mut http = (reqwest::Client::builder().default_headers(headers))
            .redirect(redirect::Policy::none())
            // HTTP/2 would put every stream on one connection, which a server limits to about 100.
            .http1_only()
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_idle_timeout(IDLE_TIMEOUT);
        if address.is_on_this_machine() {
            http = http.no_proxy();
        }
        if !address.is_encrypted() {
            // Reading the system's certificates is slow, and fails where there are none.
            http = http.tls_certs_only([]);
        }
        Ok(Self {
            address,
            key,
            http: http.build()?,
        })
    }

    pub fn has_key(&self, key: Option<&str>) -> bool {
        self.key.as_deref() == key
    }

    pub fn get(&self, route: &str) -> RequestBuilder {
        self.http.get(format!("{}{route}", self.address))
    }

    pub fn post(&self, route: &str, json: Vec<u8>) -> RequestBuilder {
        let request = self.http.post(format!("{}{route}", self.address));
        request.header(CONTENT_TYPE, "application/json").body(json)
    }

    /// Gives the response back if its status is a success.
    pub async fn checked(&self, response: Response) -> Result<Response, Error> {
        let status = response.status().as_u16();
        match status {
            200..300 => return Ok(response),
            401 | 403 => {
                return Err(broken(format!(
                    "refused brim's key for it, with HTTP {status}"
                )));
            }
            ..=399 => {
                return Err(broken(format!(
                    "answered with HTTP {status}, and brim follows no redirect"
                )));
            }
            _ => {}
        }
        let retry_after = response
            .headers()
            .get(RETRY_AFTER)
            .and_then(|value| value.to_str().ok()?.parse().ok());
        let body = self
            .read(response, MAX_ERROR_BYTES)
            .await
            .unwrap_or_default();
        Err(self.refusal(Some(status), retry_after, &String::from_utf8_lossy(&body)))
    }

    pub async fn read(&self, mut response: Response, most: usize) -> Result<Vec<u8>, Error> {
        let mut body = Vec::new();
        while let Some(piece) = response
            .chunk()
            .await
            .map_err(|error| self.lost("broke off", error))?
        {
            body.extend_from_slice(&piece);
            if body.len() > most {
                return Err(broken(format!("sent over the limit of {} MiB", most >> 20)));
            }
        }
        Ok(body)
    }

    pub async fn look_up(&self, request: RequestBuilder) -> Result<Vec<u8>, Error> {
        let response = request.timeout(LOOK_UP_TIMEOUT).send().await;
        let response = response.map_err(|error| self.lost("can't be reached", error))?;
        self.read(self.checked(response).await?, MAX_BYTES).await
    }

    /// A POST if there is a body.
    pub async fn json(&self, route: &str, body: Option<Value>) -> Result<Value, Error> {
        let request = body.map_or_else(
            || self.get(route),
            |body| self.post(route, body.to_string().into()),
        );
        serde_json::from_slice(&self.look_up(request).await?)
            .map_err(|_| broken(format!("answered {route} with something other than JSON")))
    }

    /// Without the URL, which is no business of a client's.
    pub fn lost(&self, what: &str, error: reqwest::Error) -> Error {
        broken(format!(
            "{what}: {}",
            anyhow!(error.without_url()).root_cause()
        ))
    }

    /// The upstream's own error. One that came inside a stream has no status but what its body says.
    pub fn refusal(&self, status: Option<u16>, retry_after: Option<u64>, body: &str) -> Error {
        let json = serde_json::from_str::<Value>(body)
            .ok()
            .filter(Value::is_object);
        // Written afresh, so that no way of escaping the key hides it.
        let text = json
            .as_ref()
            .map_or(body.trim().to_owned(), Value::to_string);
        let cut = |text: String, key: &String| {
            let escaped = Value::from(key.as_str()).to_string();
            text.replace(&escaped[1..escaped.len() - 1], "[key]")
                .replace(key, "[key]")
        };
        let text = self.key.iter().fold(text, cut);
        let json = json.and_then(|_| serde_json::from_str::<Value>(&text).ok());
        let at = |pointer: &str| json.as_ref()?.pointer(pointer);
        let message = ["/error/message", "/error", "/message", "/detail"]
            .into_iter()
            .find_map(|pointer| at(pointer)?.as_str());
        let code = ["/error/code", "/code"]
            .into_iter()
            .find_map(|pointer| at(pointer)?.as_u64());
        let status = status
            .or(code
                .filter(|code| (400..600).contains(code))
                .map(|code| code as u16))
            .unwrap_or(502);
        let message = match message.unwrap_or(&text) {
            "" => format!("the upstream answered with HTTP {status}"),
            message => format!("{message:.2000}"),
        };
        Error {
            verbatim: json.map(Box::new),
            ..Error::new(
                ErrorKind::Upstream {
                    status,
                    retry_after,
                },
                message,
            )
        }
    }
}

#[test]
fn an_error_keeps_its_body_and_loses_the_key_however_it_is_quoted() {
    let client = Client::new("localhost:1".parse().unwrap(), Some("sk-a/b".into())).unwrap();
    let error = client.refusal(
        None,
        None,
        r#"{"error": {"message": "bad sk-a\/b", "code": 429}, "x": "sk-a/b"}"#,
    );
    assert_eq!(
        error.kind,
        ErrorKind::Upstream {
            status: 429,
            retry_after: None
        }
    );
    let expected =
        serde_json::json!({"error": {"message": "bad [key]", "code": 429}, "x": "[key]"});
    assert_eq!(
        (&*error.message, error.verbatim.as_deref()),
        ("bad [key]", Some(&expected))
    );
    let error = client.refusal(Some(500), None, "<p>sk-a/b</p>\n");
    assert_eq!((&*error.message, error.verbatim), ("<p>[key]</p>", None));
}
