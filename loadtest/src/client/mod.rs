//! Sends one request, and says when each of its tokens comes.

mod grpc;
mod grpc_chat;
mod http;

pub use http::http_client;

use std::time::Duration;

use anyhow::Result;
use brim_meter::Bill;
use serde::{Deserialize, Serialize};

use crate::prompt::Content;
use crate::workload::{Group, Planned};

/// How to reach a server.
#[derive(Clone, Debug)]
pub struct Connection {
    /// `grpc://` chooses brim's gRPC API; any other URL is an OpenAI-compatible server's.
    pub url: String,
    pub model: Option<String>,
    pub api_key: Option<String>,
    pub api: Api,
    /// Leaves out `ignore_eos` and the other fields that OpenAI's own API refuses.
    pub standard_fields_only: bool,
    /// A server that sends nothing but keep-alives for this long has failed the request.
    pub silence: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    Completions,
    Chat,
}

impl Connection {
    pub fn to(url: &str) -> Self {
        Self {
            url: url.into(),
            model: None,
            api_key: None,
            api: Api::Completions,
            standard_fields_only: false,
            silence: Duration::from_secs(600),
        }
    }
}

pub struct Client {
    transport: Transport,
    api: Api,
    pub model: String,
}

enum Transport {
    Http(http::HttpClient),
    Grpc(grpc::GrpcClient),
}

struct Ask<'a> {
    model: &'a str,
    content: Content,
    output_tokens: usize,
    /// Made-up prompts get answers of an exact length; real ones end when the model ends them.
    ignore_end: bool,
    group: &'a Group,
}

/// The part of `usage` that reports use. Only brim sends a receipt.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
    pub prompt_tokens_details: Option<PromptDetails>,
    pub cost: Option<f64>,
    pub receipt: Option<Receipt>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct PromptDetails {
    pub cached_tokens: Option<usize>,
}

impl Usage {
    pub fn billed(
        Bill {
            tokens,
            cost,
            receipt,
            ..
        }: &Bill,
    ) -> Self {
        Self {
            prompt_tokens: tokens.prompt,
            completion_tokens: tokens.output,
            prompt_tokens_details: Some(PromptDetails {
                cached_tokens: Some(tokens.cached),
            }),
            cost: Some(*cost),
            receipt: Some(Receipt {
                useful_flops: receipt.has_flops.then_some(receipt.useful_flops),
                device_seconds: receipt.device_seconds,
                joules: receipt.joules,
                energy_source: receipt.energy_source.name().into(),
                serial_cost: receipt.serial_cost,
                full_batch_cost: receipt.full_batch_cost,
                price_source: receipt.price_source.name().into(),
            }),
        }
    }

    pub fn cached_tokens(&self) -> usize {
        self.prompt_tokens_details
            .and_then(|details| details.cached_tokens)
            .unwrap_or(0)
    }
}

#[derive(Clone, Debug, Deserialize)]
pub struct Receipt {
    /// Absent behind an upstream whose shape is not known.
    pub useful_flops: Option<u64>,
    pub device_seconds: f64,
    pub joules: f64,
    pub energy_source: String,
    pub serial_cost: f64,
    pub full_batch_cost: f64,
    pub price_source: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ErrorKind {
    /// The server was too busy: 429 or 503.
    Refused,
    /// Any other 4xx.
    Rejected,
    ServerError,
    Connection,
    Timeout,
    /// The stream ended early, had no token, or was not understood.
    BrokenStream,
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub kind: ErrorKind,
    pub message: String,
}

impl ErrorKind {
    pub fn name(self) -> String {
        serde_json::json!(self).as_str().unwrap_or_default().into()
    }

    pub fn because(self, message: impl std::fmt::Display) -> Failure {
        Failure {
            kind: self,
            message: format!("{:.300}", format!("{message:#}")),
        }
    }
}

impl Client {
    pub async fn connect(connection: &Connection) -> Result<Self> {
        let transport = match connection.url.strip_prefix("grpc://") {
            Some(address) => Transport::Grpc(grpc::GrpcClient::connect(address, connection).await?),
            None => Transport::Http(http::HttpClient::new(connection)?),
        };
        let model = match (&connection.model, &transport) {
            (Some(model), _) => model.clone(),
            (None, Transport::Http(client)) => client.first_model().await?,
            (None, Transport::Grpc(_)) => String::new(),
        };
        Ok(Self {
            transport,
            api: connection.api,
            model,
        })
    }

    /// The device's peak FLOP/s, which only brim over HTTP tells.
    pub async fn peak(&self) -> Option<f64> {
        match &self.transport {
            Transport::Http(client) => client.peak().await,
            Transport::Grpc(_) => None,
        }
    }

    /// Asks for a greedy, streamed answer.
    pub async fn send(
        &self,
        planned: Planned,
        group: &Group,
        on_token: impl FnMut(),
    ) -> Result<Usage, Failure> {
        let ask = Ask {
            model: &self.model,
            ignore_end: planned.prompt.tokens().is_some(),
            content: planned.prompt.into_content(self.api == Api::Chat),
            output_tokens: planned.output_tokens,
            group,
        };
        let usage = match &self.transport {
            Transport::Http(client) => client.send(ask, on_token).await?,
            Transport::Grpc(client) => client.send(ask, on_token).await?,
        };
        match usage {
            None => Err(ErrorKind::BrokenStream
                .because("the stream ended with no usage, so its tokens can't be counted")),
            Some(usage) if usage.completion_tokens == 0 => {
                Err(ErrorKind::BrokenStream.because("the answer has no token"))
            }
            Some(usage) => Ok(usage),
        }
    }
}

impl Ask<'_> {
    fn headers(&self, api_key: Option<&str>) -> Vec<(&'static str, String)> {
        let key = self.group.api_key.as_deref().or(api_key);
        let mut headers = Vec::from_iter(key.map(|key| ("authorization", format!("Bearer {key}"))));
        if self.group.sends_targets {
            let targets = self.group.targets;
            let ms = [
                ("x-slo-ttft-ms", targets.ttft),
                ("x-slo-tpot-ms", targets.tpot),
            ];
            headers.extend(
                ms.map(|(name, target)| (name, (target.as_micros() as f64 / 1e3).to_string())),
            );
        }
        headers
    }
}
