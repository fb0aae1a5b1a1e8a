//! The gRPC API, with the standard health and reflection services.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use brim_grpc as api;
use brim_grpc::inference_server::{Inference, InferenceServer};
use brim_meter::{Bill, Waste};
use brim_step::Scored;
use futures::stream::{self, BoxStream, StreamExt};
use tokio::net::TcpListener;
use tokio::time::{Instant, timeout_at};
use tonic::transport::{Server, server::TcpIncoming};
use tonic::{Request, Response, Status};

use crate::error::{Error, Kind};
use crate::service::{Finish, Generate, Input, MAX_REQUEST_BYTES, Output, Service, Token};
use crate::text::{Message, Text};

pub async fn serve(
    service: Arc<Service>,
    listener: TcpListener,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let (reporter, health) = tonic_health::server::health_reporter();
    reporter.set_serving::<InferenceServer<Api>>().await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(api::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    Server::builder()
        .add_service(
            InferenceServer::new(Api(service)).max_decoding_message_size(MAX_REQUEST_BYTES),
        )
        .add_service(health)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .serve_with_incoming_shutdown(TcpIncoming::from(listener).with_nodelay(Some(true)), stop)
        .await
        .context("the gRPC server failed")
}

struct Api(Arc<Service>);

#[tonic::async_trait]
impl Inference for Api {
    type GenerateStreamStream = BoxStream<'static, Result<api::GenerateResponse, Status>>;

    async fn generate(
        &self,
        request: Request<api::GenerateRequest>,
    ) -> Result<Response<api::GenerateResponse>, Status> {
        let logprobs = request.get_ref().logprobs.is_some();
        let (metadata, _, request) = request.into_parts();
        let generation = self
            .0
            .generate(&metadata.into_headers(), read(request, false))
            .await?;
        let id = generation.id.clone();
        let (tokens, finish) = generation.collect().await?;
        Ok(Response::new(write(
            &self.0.text,
            &id,
            logprobs,
            &tokens,
            Some(finish),
        )))
    }

    async fn generate_stream(
        &self,
        request: Request<api::GenerateRequest>,
    ) -> Result<Response<Self::GenerateStreamStream>, Status> {
        let deadline = deadline(&request);
        let logprobs = request.get_ref().logprobs.is_some();
        let (metadata, _, request) = request.into_parts();
        let generation = self
            .0
            .generate(&metadata.into_headers(), read(request, true))
            .await?;
        let (text, id) = (self.0.text.clone(), generation.id.clone());
        let messages = generation.stream().map(move |output| {
            Ok(match output? {
                Output::Token(token) => write(&text, &id, logprobs, &[token], None),
                Output::Finish(finish) => write(&text, &id, logprobs, &[], Some(finish)),
            })
        });
        Ok(Response::new(match deadline {
            Some(deadline) => until(deadline, messages.boxed()),
            None => messages.boxed(),
        }))
    }
}

/// tonic holds a call to its deadline only until the response starts.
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

fn read(request: api::GenerateRequest, streamed: bool) -> Result<Generate, Error> {
    let given = (
        !request.prompt.is_empty(),
        !request.messages.is_empty(),
        !request.prompt_token_ids.is_empty(),
    );
    let input = match given {
        (true, false, false) => Input::Text(request.prompt),
        (false, false, true) => Input::Tokens(request.prompt_token_ids),
        (false, true, false) => {
            let messages = request.messages.into_iter().enumerate();
            let messages = messages.map(|(index, m)| Message::new(index, &m.role, m.content, None));
            Input::Chat(messages.collect::<Result<_, _>>()?)
        }
        _ => {
            return Err(Error::invalid(
                "prompt",
                "set exactly one of prompt, messages and prompt_token_ids",
            ));
        }
    };
    Ok(Generate {
        model: Some(request.model),
        input,
        max_tokens: request.max_tokens.map(Into::into),
        min_tokens: request.min_tokens.map(Into::into),
        temperature: request.temperature,
        top_k: request.top_k.map(Into::into),
        top_p: request.top_p,
        seed: request.seed,
        logprobs: request.logprobs.map(Into::into),
        stop: request.stop,
        ignore_eos: request.ignore_eos,
        service_tier: Some(request.service_tier),
        user: request.user,
        tags: request.metadata.into_iter().collect(),
        streamed,
    })
}

fn write(
    text: &Text,
    id: &str,
    logprobs: bool,
    tokens: &[Token],
    finish: Option<Finish>,
) -> api::GenerateResponse {
    let entry = |scored: &Scored| api::Logprob {
        token_id: scored.token,
        logprob: scored.logprob,
        bytes: text.bytes(scored.token).into(),
    };
    let mut response = api::GenerateResponse {
        id: id.into(),
        ..Default::default()
    };
    for Token { sampled, text } in tokens {
        response.text += text;
        response.token_ids.push(sampled.chosen.token);
        response
            .logprobs
            .extend(logprobs.then(|| api::TokenLogprobs {
                chosen: Some(entry(&sampled.chosen)),
                top: sampled.top[..sampled.top_len].iter().map(entry).collect(),
            }));
    }
    if let Some(finish) = finish {
        response.text += &finish.text;
        response.finish_reason = finish.reason.into();
        response.usage = Some(usage(finish.bill));
    }
    response
}

fn usage(
    Bill {
        tokens,
        cost,
        receipt,
        ..
    }: Bill,
) -> api::Usage {
    let Waste {
        padding,
        recomputed,
        rejected,
        undelivered,
    } = receipt.wasted_flops_by_cause;
    api::Usage {
        prompt_tokens: tokens.prompt as u32,
        completion_tokens: tokens.output as u32,
        total_tokens: (tokens.prompt + tokens.output) as u32,
        prompt_tokens_details: Some(api::PromptTokensDetails {
            cached_tokens: tokens.cached as u32,
        }),
        cost,
        receipt: Some(api::Receipt {
            useful_flops: receipt.useful_flops,
            wasted_flops: receipt.wasted_flops,
            saved_flops: receipt.saved_flops,
            device_seconds: receipt.device_seconds,
            joules: receipt.joules,
            energy_source: receipt.energy_source.name().into(),
            serial_cost: receipt.serial_cost,
            full_batch_cost: receipt.full_batch_cost,
            price_source: receipt.price_source.name().into(),
            queue_ms: receipt.queue_ms,
            ttft_ms: receipt.ttft_ms,
            tpot_ms: receipt.tpot_ms,
            longest_gap_ms: receipt.longest_gap_ms,
            targets_met: receipt.targets_met,
            wasted_flops_by_cause: Some(api::Waste {
                padding,
                recomputed,
                rejected,
                undelivered,
            }),
            saved_cost: receipt.saved_cost,
            charge: receipt.charge,
            recorded: receipt.recorded,
        }),
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        match error.kind {
            Kind::Invalid | Kind::PromptTooLong => Self::invalid_argument(error.message),
            Kind::TooLarge => Self::out_of_range(error.message),
            Kind::UnknownModel | Kind::NotFound => Self::not_found(error.message),
            Kind::Unauthorized => Self::unauthenticated(error.message),
            Kind::QueueFull | Kind::Overloaded(_) => Self::resource_exhausted(error.message),
            Kind::Failed => Self::internal(error.message),
            Kind::Stopping | Kind::Expired | Kind::LedgerFailing => {
                Self::unavailable(error.message)
            }
        }
    }
}
