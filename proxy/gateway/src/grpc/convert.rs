//! Between the protobuf messages and the backend's types.

use brim_backend::{
    Chat, Constraint, Error, ErrorKind, Input, Logprob, MAX_MESSAGES, Request, SampledToken,
    SamplingParams, Usage,
};
use brim_grpc as api;
use tonic::Status;

use super::tools;
use crate::answer::Completion;

pub fn read(mut request: api::GenerateRequest, streamed: bool) -> Result<Request, Error> {
    let (mut format, tools) = tools::read(&mut request)?;
    let given = (
        !request.prompt.is_empty(),
        !request.messages.is_empty(),
        !request.prompt_token_ids.is_empty(),
    );
    let input = match given {
        (_, false, _) if tools.is_some() => {
            return Err(Error::invalid("tools", "are only for messages"));
        }
        (_, true, _) if request.echo => return Err(Error::invalid("echo", "is not for messages")),
        (true, false, false) => Input::Text(request.prompt),
        (false, false, true) => Input::Tokens(request.prompt_token_ids),
        _ if request.messages.len() > MAX_MESSAGES => {
            let problem = format!("is over the limit of {MAX_MESSAGES} items");
            return Err(Error::invalid("messages", problem));
        }
        (false, true, false) => {
            let messages = request.messages.into_iter().enumerate().map(tools::message);
            Input::Chat(Chat {
                messages: messages.collect::<Result<_, _>>()?,
                tools,
                ..Chat::default()
            })
        }
        _ => {
            let problem = "set exactly one of prompt, messages and prompt_token_ids";
            return Err(Error::invalid("prompt", problem));
        }
    };
    format.constraint = tools::schema("json_schema", &request.json_schema)?.map(Constraint::Json);
    Ok(Request {
        model: Some(request.model),
        inputs: vec![input],
        n: request.n.map(Into::into),
        echo: request.echo,
        format,
        max_tokens: request.max_tokens.map(Into::into),
        min_tokens: request.min_tokens.map(Into::into),
        sampling: SamplingParams {
            temperature: request.temperature,
            top_k: request.top_k.map(Into::into),
            top_p: request.top_p,
            min_p: request.min_p,
            repetition_penalty: request.repetition_penalty,
            presence_penalty: request.presence_penalty,
            frequency_penalty: request.frequency_penalty,
            logit_bias: request.logit_bias.into_iter().collect(),
            seed: request.seed,
            logprobs: request.logprobs.map(Into::into),
            ..SamplingParams::default()
        },
        stop: request.stop,
        ignore_eos: request.ignore_eos,
        service_tier: Some(request.service_tier),
        user: request.user,
        tags: request.metadata.into_iter().collect(),
        streamed,
        stop_token_ids: request.stop_token_ids,
        cache_salt: request.cache_salt,
        ..Request::default()
    })
}

pub fn write(
    id: &str,
    logprobs: bool,
    (index, part): (usize, Completion),
    used: Option<Usage>,
) -> api::GenerateResponse {
    let entry = |Logprob { token, logprob }: &Logprob| api::Logprob {
        token_id: token.id.unwrap_or_default(),
        logprob: *logprob,
        bytes: token.bytes.to_vec(),
    };
    let with_alternatives = |sampled: &SampledToken| api::TokenLogprobs {
        chosen: Some(entry(&sampled.chosen)),
        top: sampled.top.iter().map(entry).collect(),
    };
    let ids = (part.tokens.iter()).filter_map(|sampled| sampled.chosen.token.id);
    let scored = part.tokens.iter().filter(|_| logprobs);
    let echo = part.echo.as_deref();
    let prompt_ids = echo
        .iter()
        .flat_map(|echo| &echo.tokens)
        .filter_map(|token| token.id);
    let of_prompt = echo.iter().flat_map(|echo| &echo.logprobs);
    api::GenerateResponse {
        id: id.into(),
        index: index as u32,
        prompt_token_ids: prompt_ids.collect(),
        prompt_logprobs: of_prompt.map(with_alternatives).collect(),
        tool_calls: part.output.calls.into_iter().map(tools::call).collect(),
        choices: Vec::new(),
        token_ids: ids.collect(),
        logprobs: scored.map(with_alternatives).collect(),
        text: [echo.map_or("", |echo| &echo.text), &part.output.content].concat(),
        reasoning: part.output.reasoning,
        finish_reason: part.finish_reason.map_or("", |reason| reason.name()).into(),
        usage: used.map(usage),
    }
}

pub fn usage(used: Usage) -> api::Usage {
    let (receipt, waste) = (used.receipt, used.receipt.wasted_flops_by_cause);
    api::Usage {
        prompt_tokens: used.prompt_tokens as u32,
        completion_tokens: used.completion_tokens as u32,
        total_tokens: (used.prompt_tokens + used.completion_tokens) as u32,
        prompt_tokens_details: Some(api::PromptTokensDetails {
            cached_tokens: used.cached_tokens as u32,
        }),
        cost: used.cost,
        receipt: Some(api::Receipt {
            useful_flops: receipt.useful_flops,
            wasted_flops: receipt.wasted_flops,
            saved_flops: receipt.saved_flops,
            device_seconds: receipt.device_seconds,
            time_source: receipt.time_source.name().into(),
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
                padding: waste.padding,
                recomputed: waste.recomputed,
                rejected: waste.rejected,
                undelivered: waste.undelivered,
            }),
            saved_cost: receipt.saved_cost,
            charge: receipt.charge,
            recorded: receipt.recorded,
        }),
    }
}

pub fn status(error: Error) -> Status {
    match error.kind {
        ErrorKind::Invalid | ErrorKind::PromptTooLong => Status::invalid_argument(error.message),
        ErrorKind::TooLarge => Status::out_of_range(error.message),
        ErrorKind::UnknownModel | ErrorKind::NotFound => Status::not_found(error.message),
        ErrorKind::Unauthorized | ErrorKind::NotAdmin => Status::unauthenticated(error.message),
        ErrorKind::Forbidden => Status::permission_denied(error.message),
        ErrorKind::TimedOut => Status::deadline_exceeded(error.message),
        ErrorKind::QueueFull
        | ErrorKind::Overloaded(_)
        | ErrorKind::RateLimited(_)
        | ErrorKind::OverBudget(_) => Status::resource_exhausted(error.message),
        ErrorKind::Upstream { status, .. } => match status {
            404 => Status::not_found(error.message),
            429 => Status::resource_exhausted(error.message),
            400..500 => Status::invalid_argument(error.message),
            500 => Status::internal(error.message),
            _ => Status::unavailable(error.message),
        },
        ErrorKind::Failed => Status::internal(error.message),
        ErrorKind::Stopping
        | ErrorKind::Expired
        | ErrorKind::LedgerFailing
        | ErrorKind::TooManyConnections => Status::unavailable(error.message),
    }
}
