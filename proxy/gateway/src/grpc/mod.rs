//! The gRPC API, with the standard health and reflection services.

mod convert;
mod tools;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use axum::extract::State;
use axum::middleware::{Next, from_fn_with_state};
use brim_accounting::Operation;
use brim_backend::{Error, ErrorKind};
use brim_grpc as api;
use brim_grpc::inference_server::{Inference, InferenceServer, SERVICE_NAME};
use brim_grpc::prost::Message as _;
use futures::stream::{self, BoxStream, StreamExt};
use tokio::time::{Instant, timeout_at};
use tonic::{Request, Response, Status};
use tonic_health::ServingStatus;

use crate::access::Caller;
use crate::answer::{Answer, Completion, Naming};
use crate::body;
use crate::gateway::Gateway;
use crate::listener::{Routes, too_many_connections};
use convert::{read, status, write};

/// gRPC's own default. A message is decoded whole, into many times its size.
const GRPC_MESSAGE_BYTES: usize = 4 << 20;
/// For health and reflection, which need no key.
const KEYLESS_MESSAGE_BYTES: usize = 4 << 10;
const HEALTH_PERIOD: Duration = Duration::from_millis(50);

/// The future keeps the health checks up to date.
pub fn routes(gateway: &Arc<Gateway>) -> Result<(Routes, impl Future<Output = ()>)> {
    let (reporter, health) = tonic_health::server::health_reporter();
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(api::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let (v1, v1alpha) = (reflection().build_v1()?, reflection().build_v1alpha()?);
    let usual = tonic::service::Routes::new(InferenceServer::new(Api(gateway.clone())))
        .add_service(health.max_decoding_message_size(KEYLESS_MESSAGE_BYTES))
        .add_service(v1.max_decoding_message_size(KEYLESS_MESSAGE_BYTES))
        .add_service(v1alpha.max_decoding_message_size(KEYLESS_MESSAGE_BYTES))
        .prepare()
        .into_axum_router()
        .layer(from_fn_with_state(gateway.clone(), receive));
    let connections = gateway.settings().limits.connections;
    let over_limit =
        Router::new().fallback(move || async move { refusal(too_many_connections(connections)) });
    let report = async move {
        let mut last = None;
        loop {
            let health = gateway
                .check_ready()
                .map_or(ServingStatus::NotServing, |()| ServingStatus::Serving);
            if last.replace(health) != Some(health) {
                reporter.set_service_status("", health).await;
                reporter.set_service_status(SERVICE_NAME, health).await;
            }
            tokio::time::sleep(HEALTH_PERIOD).await;
        }
    };
    Ok((Routes { usual, over_limit }, report))
}

fn refusal(error: Error) -> axum::response::Response {
    status(error).into_http()
}

/// Checks the key, and then reads the message under the same limits as an HTTP body.
async fn receive(
    State(gateway): State<Arc<Gateway>>,
    request: axum::extract::Request,
    next: Next,
) -> axum::response::Response {
    if request.uri().path().split('/').nth(1) != Some(SERVICE_NAME) {
        return next.run(request).await;
    }
    let (mut parts, message) = request.into_parts();
    let received = async {
        parts.extensions.insert(gateway.identify(&parts.headers)?);
        let (memory, patience) = (&gateway.body_memory, gateway.settings().limits.body_timeout);
        let caller = parts.extensions.get();
        let body = body::read(memory, patience, caller, message, GRPC_MESSAGE_BYTES);
        let (bytes, permit) = body.await?;
        parts.extensions.insert(permit);
        Ok(bytes)
    };
    match received.await {
        Ok(bytes) => {
            next.run(axum::extract::Request::from_parts(parts, bytes.into()))
                .await
        }
        Err(error) => refusal(error),
    }
}

struct Api(Arc<Gateway>);

impl Api {
    async fn begin(
        &self,
        request: Request<api::GenerateRequest>,
        streamed: bool,
    ) -> Result<Answer, Error> {
        let (metadata, mut extensions, request) = request.into_parts();
        let caller = extensions
            .remove::<Caller>()
            .ok_or_else(|| Error::new(ErrorKind::Unauthorized, "the caller is not known"))?;
        let permit = extensions.remove().unwrap_or_default();
        let (headers, workers) = (
            metadata.into_headers(),
            self.0.workers.for_tenant(caller.tenant()),
        );
        let naming = Naming {
            id_prefix: "",
            operation: match request.messages.is_empty() {
                true => Operation::TextCompletion,
                false => Operation::Chat,
            },
        };
        // Its schemas and its calls' arguments are JSON, which can be slow to parse.
        let request = workers
            .run(request.encoded_len(), move || read(request, streamed))
            .await;
        self.0
            .generate(&caller, &headers, naming, request, permit)
            .await
    }
}

#[tonic::async_trait]
impl Inference for Api {
    type GenerateStreamStream = BoxStream<'static, Result<api::GenerateResponse, Status>>;

    async fn generate(
        &self,
        request: Request<api::GenerateRequest>,
    ) -> Result<Response<api::GenerateResponse>, Status> {
        let logprobs = request.get_ref().logprobs.is_some();
        let (id, (choices, usage)) = before(deadline(&request), async {
            let answer = self.begin(request, false).await?;
            Ok((answer.id.clone(), answer.collect().await?))
        })
        .await?;
        let write = |choice| write(&id, logprobs, choice, None);
        let mut choices: Vec<_> = choices.into_iter().enumerate().map(write).collect();
        let first = match choices.len() {
            1 => choices.remove(0),
            _ => choices[0].clone(),
        };
        let whole = api::GenerateResponse {
            usage: Some(convert::usage(usage)),
            choices,
            ..first
        };
        Ok(Response::new(whole))
    }

    async fn generate_stream(
        &self,
        request: Request<api::GenerateRequest>,
    ) -> Result<Response<Self::GenerateStreamStream>, Status> {
        let deadline = deadline(&request);
        let logprobs = request.get_ref().logprobs.is_some();
        let answer = before(deadline, self.begin(request, true)).await?;
        let id = answer.id;
        let messages = answer.generation.events.map(move |event| {
            let mut part = Completion::default();
            let (index, event) = event.map_err(status)?;
            let usage = part.add(event);
            Ok(write(&id, logprobs, (index, part), usage))
        });
        Ok(Response::new(match deadline {
            Some(deadline) => until(deadline, messages.boxed()),
            None => messages.boxed(),
        }))
    }
}

async fn before<T>(
    deadline: Option<Instant>,
    call: impl Future<Output = Result<T, Error>>,
) -> Result<T, Status> {
    let outcome = match deadline {
        Some(deadline) => timeout_at(deadline, call)
            .await
            .map_err(|_| Status::deadline_exceeded("the deadline passed"))?,
        None => call.await,
    };
    outcome.map_err(status)
}

fn deadline<T>(request: &Request<T>) -> Option<Instant> {
    let timeout = request.metadata().get("grpc-timeout")?.to_str().ok()?;
    let (count, unit) = timeout.split_at_checked(timeout.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    Instant::now().checked_add(unit * count.parse::<u32>().ok()?)
}

fn until<T: Send + 'static>(
    deadline: Instant,
    messages: BoxStream<'static, Result<T, Status>>,
) -> BoxStream<'static, Result<T, Status>> {
    let next = move |messages: Option<BoxStream<'static, _>>| async move {
        let mut messages = messages?;
        match timeout_at(deadline, messages.next()).await {
            Ok(message) if Instant::now() < deadline => Some((message?, Some(messages))),
            _ => Some((Err(Status::deadline_exceeded("the deadline passed")), None)),
        }
    };
    stream::unfold(Some(messages), next).boxed()
}
