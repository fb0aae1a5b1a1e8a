//! Checks a request to embed or to score, and makes a prompt of each input.

use std::fmt::Display;

use brim_accounting::RequestTracker;
use brim_backend::{Error, ErrorKind, Input, Request, Task, within};
use brim_step::{Handshake, ModelShape};
use brim_text::{Encoded, Framed, Framing, Tokenizer};

use crate::prepare::{Preprocessor, max_model_len, sequence};
use crate::refusal::refused;

/// In all of a request's inputs. OpenAI has the same limit.
const MAX_TOKENS: usize = 300_000;

/// Fails if the model does another task.
pub fn check_task(task: &Task, shape: &ModelShape) -> Result<(), Error> {
    let problem = match (task, shape.pooling.map(|pooling| pooling.has_classifier)) {
        (Task::Generate, None)
        | (Task::Embed { .. }, Some(false))
        | (Task::Score { .. }, Some(true)) => return Ok(()),
        (_, None) => "this model generates text; send it requests at /v1/chat/completions",
        (_, Some(false)) => "this is an embedding model; send it requests at /v1/embeddings",
        (_, Some(true)) => "this is a reranker; send it requests at /v1/rerank",
    };
    Err(Error::invalid("model", problem))
}

pub async fn prepare(
    with: &Preprocessor,
    request: Request,
    tracker: &mut RequestTracker,
) -> Result<Vec<brim_batcher::Request>, Error> {
    if let Task::Embed { dimensions } = request.task {
        let most = with.engine.shape.hidden;
        within(
            "dimensions",
            dimensions,
            1..=most,
            &format!("from 1 to {most}"),
        )?;
    }
    tracker.trace(&request);
    let bytes = |input: &Input| match input {
        Input::Text(text) => text.len(),
        Input::Tokens(_) | Input::Chat(_) => 0,
    };
    let query = match &request.task {
        Task::Score { query, .. } => query.len(),
        _ => 0,
    };
    let bytes = request
        .inputs
        .iter()
        .map(|input| query + bytes(input))
        .sum();
    let (common, tokenizer, engine) = (
        sequence(tracker, &request),
        with.tokenizer.clone(),
        with.engine.clone(),
    );
    let workers = with.workers.for_tenant(&tracker.account().tenant);
    let prompts = workers
        .run(bytes, move || {
            sequences(request, &tokenizer, &engine, &common)
        })
        .await?;
    tracker.prompt_tokens = prompts.iter().map(|one| one.prompt.len()).sum();
    Ok(prompts)
}

fn sequences(
    request: Request,
    tokenizer: &Tokenizer,
    engine: &Handshake,
    common: &brim_batcher::Request,
) -> Result<Vec<brim_batcher::Request>, Error> {
    let prompts = Prompts::new(&request, tokenizer, max_model_len(engine))?;
    let list = if prompts.query.is_some() {
        "documents"
    } else {
        "input"
    };
    let (mut all, mut tokens) = (Vec::new(), 0);
    for (index, input) in request.inputs.into_iter().enumerate() {
        let field = format!("{list}[{index}]");
        let (framed, mut one) = (prompts.of(input, &field)?, common.clone());
        (one.prompt, one.extras.second_text) = (framed.tokens, framed.second_text);
        one.check(engine)
            .map_err(|refusal| refused(&field, refusal))?;
        tokens += one.prompt.len();
        if tokens > MAX_TOKENS {
            return Err(Error::invalid(
                list,
                format!("is over the limit of {MAX_TOKENS} tokens in all; send fewer at once"),
            ));
        }
        all.push(one);
    }
    match all.is_empty() {
        true => Err(Error::invalid(list, "must not be empty")),
        false => Ok(all),
    }
}

/// What a request's prompts have in common.
struct Prompts<'a> {
    framing: Option<Framing<'a>>,
    /// With the most tokens that a document keeps.
    query: Option<(Encoded, usize)>,
    context: usize,
    /// The most tokens that the request has a text cut to.
    cut: Option<usize>,
}

impl<'a> Prompts<'a> {
    fn new(request: &Request, tokenizer: &'a Tokenizer, context: usize) -> Result<Self, Error> {
        let cut = match request.truncation.map(|cut| (cut.tokens, cut.keeps_start)) {
            None => None,
            Some((-1, keeps_start)) => Some((context, keeps_start)),
            Some((tokens @ 1.., keeps_start)) => Some((context.min(tokens as usize), keeps_start)),
            Some((tokens, _)) => {
                let problem = format!("must be at least 1, or -1 for as many as fit, not {tokens}");
                return Err(Error::invalid("truncate_prompt_tokens", problem));
            }
        };
        let mut prompts = Self {
            framing: tokenizer.framing(request.add_special_tokens.unwrap_or(true), cut),
            query: None,
            cut: cut.map(|(most, _)| most),
            context,
        };
        if let Task::Score { query, most_tokens } = &request.task {
            let most = within("max_tokens_per_doc", *most_tokens, 1.., "at least 1")?;
            let query = prompts
                .framing("query")?
                .encode(query, context)
                .map_err(invalid("query"))?;
            prompts.query = Some((query, most.unwrap_or(usize::MAX)));
        }
        Ok(prompts)
    }

    fn framing(&self, field: &str) -> Result<&Framing<'a>, Error> {
        (self.framing.as_ref()).ok_or_else(|| {
            Error::invalid(field, "this model has no tokenizer.json; send token ids")
        })
    }

    fn of(&self, input: Input, field: &str) -> Result<Framed, Error> {
        let framed = match input {
            Input::Text(text) => self.of_text(&text, field)?,
            Input::Tokens(tokens) => {
                if let Some(most) = self.cut.filter(|&most| tokens.len() > most) {
                    let problem = format!(
                        "has {} token ids, and only text can be cut to {most}",
                        tokens.len()
                    );
                    return Err(Error::in_field(ErrorKind::PromptTooLong, field, problem));
                }
                let is_framed = self
                    .framing
                    .as_ref()
                    .map_or(Ok(true), |framing| framing.is_framed(&tokens));
                if !is_framed.map_err(invalid(field))? {
                    let problem = "these ids lack the model's special tokens, so they seem to be another tokenizer's. Send text: in LangChain, set check_embedding_ctx_length=False. If they are this model's, set add_special_tokens to false";
                    return Err(Error::invalid(field, problem));
                }
                Framed {
                    tokens,
                    second_text: None,
                }
            }
            Input::Chat(_) => return Err(Error::invalid(field, "must be text or token ids")),
        };
        let (tokens, context) = (framed.tokens.len(), self.context);
        if tokens > context {
            let problem = format!(
                "has {tokens} tokens; this model's maximum context length is {context} tokens. Split the text, or set truncate_prompt_tokens to -1 to have it cut"
            );
            return Err(Error::in_field(ErrorKind::PromptTooLong, field, problem));
        }
        Ok(framed)
    }

    fn of_text(&self, text: &str, field: &str) -> Result<Framed, Error> {
        let framing = self.framing(field)?;
        let framed = match &self.query {
            Some((query, most)) => (framing.encode(text, *most))
                .and_then(|text| framing.frame(query.clone(), Some(text))),
            None => (framing.encode(text, usize::MAX)).and_then(|text| framing.frame(text, None)),
        };
        framed.map_err(invalid(field))
    }
}

fn invalid<P: Display>(field: &str) -> impl Fn(P) -> Error {
    move |problem| Error::invalid(field, problem)
}
