//! The gRPC API, with the standard health and reflection services.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use axum::extract::State;
use axum::middleware::{Next, from_fn_with_state};
use brim_grpc as api;
use brim_grpc::inference_server::{Inference, InferenceServer, SERVICE_NAME};
use brim_meter::{Bill, Waste};
use brim_step::Scored;
use futures::stream::{self, BoxStream, StreamExt};
use tokio::time::{Instant, timeout_at};
use tonic::{Request, Response, Status};
use tonic_health::ServingStatus;

use crate::access::Caller;
use crate::answer::{Generation, Output, Token, Whole};
use crate::body;
use crate::error::{Error, Kind};
use crate::limits::{GRPC_MESSAGE_BYTES, KEYLESS_MESSAGE_BYTES, MESSAGES, SCHEMA_BYTES};
use crate::listener::Routes;
use crate::prepare::{Generate, Input};
use crate::sampling::{Choosing, Knobs};
use crate::service::Service;
use crate::text::{Chat, Form, Message, Text};

const HEALTH_PERIOD: Duration = Duration::from_millis(50);

/// The future keeps the health service true.
pub fn routes(service: &Arc<Service>) -> Result<(Routes, impl Future<Output = ()>)> {
    let (reporter, health) = tonic_health::server::health_reporter();
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(api::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let usual = tonic::service::Routes::new(InferenceServer::new(Api(service.clone())))
        .add_service(health.max_decoding_message_size(KEYLESS_MESSAGE_BYTES))
        .add_service(
            reflection()
                .build_v1()?
                .max_decoding_message_size(KEYLESS_MESSAGE_BYTES),
        )
        .add_service(
            reflection()
                .build_v1alpha()?
                .max_decoding_message_size(KEYLESS_MESSAGE_BYTES),
        )
        .prepare()
        .into_axum_router()
        .layer(from_fn_with_state(service.clone(), receive));
    let connections = service.settings().limits.connections;
    let crowded =
        Router::new().fallback(move || async move { refusal(Error::crowded(connections)) });
    let report = async move {
        let mut last = None;
        loop {
            let status = service
                .check_ready()
                .map_or(ServingStatus::NotServing, |()| ServingStatus::Serving);
            if last.replace(status) != Some(status) {
                reporter.set_service_status("", status).await;
                reporter.set_service_status(SERVICE_NAME, status).await;
            }
            tokio::time::sleep(HEALTH_PERIOD).await;
        }
    };
    Ok((Routes { usual, crowded }, report))
}

fn refusal(error: Error) -> axum::response::Response {
    Status::from(error).into_http()
}

/// Checks the key, and then reads the message under the same limits as an HTTP body.
async fn receive(
    State(service): State<Arc<Service>>,
    request: axum::extract::Request,
    next: Next,
) -> axum::response::Response {
    if request.uri().path().split('/').nth(1) != Some(SERVICE_NAME) {
        return next.run(request).await;
    }
    let (mut parts, message) = request.into_parts();
    let received = async {
        parts.extensions.insert(service.identify(&parts.headers)?);
        let (bytes, room) = body::read(
            &service,
            parts.extensions.get(),
            message,
            GRPC_MESSAGE_BYTES,
        )
        .await?;
        parts.extensions.insert(room);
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

struct Api(Arc<Service>);

impl Api {
    async fn begin(
        &self,
        request: Request<api::GenerateRequest>,
        streamed: bool,
    ) -> Result<Generation, Error> {
        let (metadata, mut extensions, request) = request.into_parts();
        let caller = extensions
            .remove::<Caller>()
            .ok_or_else(|| Error::new(Kind::Unauthorized, "the caller is not known"))?;
        let room = extensions.remove().unwrap_or_default();
        self.0
            .generate(
                &caller,
                &metadata.into_headers(),
                read(request, streamed),
                room,
            )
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
        let (id, (mut choices, bill)) = before(deadline(&request), async {
            let generation = self.begin(request, false).await?;
            Ok((generation.id.clone(), generation.collect().await?))
        })
        .await?;
        Ok(Response::new(write(
            &self.0.text,
            &id,
            logprobs,
            choices.remove(0),
            Some(bill),
        )))
    }

    async fn generate_stream(
        &self,
        request: Request<api::GenerateRequest>,
    ) -> Result<Response<Self::GenerateStreamStream>, Status> {
        let deadline = deadline(&request);
        let logprobs = request.get_ref().logprobs.is_some();
        let generation = before(deadline, self.begin(request, true)).await?;
        let (text, id) = (self.0.text.clone(), generation.id.clone());
        let messages = generation.stream().map(move |output| {
            let (whole, bill) = match output?.1 {
                Output::Token(sampled, said) => (
                    Whole {
                        tokens: vec![sampled],
                        said,
                        ..Whole::default()
                    },
                    None,
                ),
                Output::End { said, reason, bill } => (
                    Whole {
                        said,
                        reason,
                        ..Whole::default()
                    },
                    bill.map(|bill| *bill),
                ),
                Output::Echo(_) => Default::default(),
            };
            Ok(write(&text, &id, logprobs, whole, bill))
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
    match deadline {
        Some(deadline) => Ok(timeout_at(deadline, call)
            .await
            .map_err(|_| Status::deadline_exceeded("the deadline passed"))??),
        None => Ok(call.await?),
    }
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

fn read(request: api::GenerateRequest, streamed: bool) -> Result<Generate, Error> {
    let given = (
        !request.prompt.is_empty(),
        !request.messages.is_empty(),
        !request.prompt_token_ids.is_empty(),
    );
    let input = match given {
        (true, false, false) => Input::Text(request.prompt),
        (false, false, true) => Input::Tokens(request.prompt_token_ids),
        _ if request.messages.len() > MESSAGES => {
            return Err(Error::invalid(
                "messages",
                format!("is over the limit of {MESSAGES} items"),
            ));
        }
        (false, true, false) => {
            let messages = request.messages.into_iter().enumerate();
            let messages = messages.map(|(index, m)| Message::new(index, &m.role, m.content));
            Input::Chat(Chat {
                messages: messages.collect::<Result<_, _>>()?,
                ..Chat::default()
            })
        }
        _ => {
            return Err(Error::invalid(
                "prompt",
                "set exactly one of prompt, messages and prompt_token_ids",
            ));
        }
    };
    let schema = Some(request.json_schema).filter(|schema| !schema.is_empty());
    if schema
        .as_ref()
        .is_some_and(|schema| schema.len() > SCHEMA_BYTES)
    {
        return Err(Error::invalid(
            "json_schema",
            format!("is over the limit of {SCHEMA_BYTES} bytes"),
        ));
    }
    let schema = schema
        .map(|schema| serde_json::from_str(&schema))
        .transpose();
    Ok(Generate {
        model: Some(request.model),
        inputs: vec![input],
        n: None,
        echo: false,
        form: Form {
            schema: schema.map_err(|error| Error::invalid("json_schema", error))?,
            ..Form::default()
        },
        max_tokens: request.max_tokens.map(Into::into),
        min_tokens: request.min_tokens.map(Into::into),
        choosing: Choosing {
            knobs: Knobs {
                temperature: request.temperature,
                top_k: request.top_k.map(Into::into),
                top_p: request.top_p,
                min_p: request.min_p,
                repetition_penalty: request.repetition_penalty,
            },
            presence_penalty: request.presence_penalty,
            frequency_penalty: request.frequency_penalty,
            logit_bias: request.logit_bias.into_iter().collect(),
            seed: request.seed,
            logprobs: request.logprobs.map(Into::into),
        },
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
    whole: Whole,
    bill: Option<Bill>,
) -> api::GenerateResponse {
    let entry = |scored: &Scored| api::Logprob {
        token_id: scored.token,
        logprob: scored.logprob,
        bytes: text.bytes(scored.token).into(),
    };
    let with_alternatives = |sampled: &Token| api::TokenLogprobs {
        chosen: Some(entry(&sampled.chosen)),
        top: sampled.top.iter().map(entry).collect(),
    };
    api::GenerateResponse {
        id: id.into(),
        text: whole.said.content,
        reasoning: whole.said.reasoning,
        token_ids: whole
            .tokens
            .iter()
            .map(|sampled| sampled.chosen.token)
            .collect(),
        logprobs: whole
            .tokens
            .iter()
            .filter(|_| logprobs)
            .map(with_alternatives)
            .collect(),
        finish_reason: whole.reason.into(),
        usage: bill.map(usage),
    }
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
            Kind::Unauthorized | Kind::NotAdmin => Self::unauthenticated(error.message),
            Kind::Forbidden => Self::permission_denied(error.message),
            Kind::TimedOut => Self::deadline_exceeded(error.message),
            Kind::QueueFull | Kind::Overloaded(_) | Kind::RateLimited(_) | Kind::OverBudget(_) => {
                Self::resource_exhausted(error.message)
            }
            Kind::Failed => Self::internal(error.message),
            Kind::Stopping | Kind::Expired | Kind::LedgerFailing | Kind::Crowded => {
                Self::unavailable(error.message)
            }
        }
    }
}
