//! Checks a request, renders its chat template, tokenizes it and compiles its grammar. The result
//! is a job for the relay. The slow parts run on workers, and none on the step thread.

use std::sync::Arc;

use brim_accounting::{RequestTracker, ServiceTier};
use brim_backend::{Echo, Error, Input, MAX_CHOICES, MAX_STOP_STRINGS, Request, TokenId, within};
use brim_batcher::{Class, Extras, Refusal};
use brim_step::Handshake;
use brim_text::{
    GrammarCompiler, GrammarMatcher, OutputParser, Reasoning, Tokenizer, ToolCallFormat,
};
use brim_workers::Workers;
use tokio::sync::SetOnce;

use crate::refusal::refused;
use crate::sampling::{self, GenerationConfig};
use crate::stats;

const MAX_STOP_BYTES: usize = 1024;
/// The most log-probabilities that a request can have echoed.
const MAX_ECHOED: usize = 1_000_000;

pub struct Prompt {
    pub request: brim_batcher::Request,
    /// Its text, if that is to be echoed.
    pub echo: Option<String>,
    /// Set at its first choice's first token. From then on its other choices can share its KV blocks.
    pub computed: SetOnce<Option<Arc<Echo>>>,
}

pub struct Job {
    pub prompts: Vec<Prompt>,
    /// Choices for each prompt.
    pub n: usize,
    pub is_chat: bool,
    /// The request wants no token. One is computed all the same, and dropped.
    pub only_echoes: bool,
    pub streamed: bool,
    pub stop: Vec<String>,
    pub parser: Option<OutputParser>,
    pub matcher: Option<GrammarMatcher>,
}

impl Job {
    pub fn choices(&self) -> usize {
        self.prompts.len() * self.n
    }
}

pub struct Preprocessor {
    pub engine: Handshake,
    pub tokenizer: Arc<Tokenizer>,
    pub grammars: Arc<GrammarCompiler>,
    pub defaults: GenerationConfig,
    pub workers: Workers,
}

impl Preprocessor {
    /// Text of far more than `most` tokens is refused without being read to its end.
    pub async fn tokenize(
        &self,
        input: Input,
        add_special_tokens: bool,
        most: usize,
    ) -> Result<(Vec<TokenId>, Reasoning), Error> {
        let (tokenizer, field) = (self.tokenizer.clone(), field_of(&input));
        let bytes = match input {
            Input::Tokens(tokens) => return Ok((tokens, Reasoning::Never)),
            Input::Text(ref text) => text.len(),
            Input::Chat(ref chat) => brim_text::chat_bytes(chat),
        };
        let work = move || match input {
            Input::Tokens(tokens) => Ok((tokens, Reasoning::Never)),
            Input::Text(text) => {
                let tokens = tokenizer.encode(&text, add_special_tokens, most, field)?;
                Ok((tokens, Reasoning::Never))
            }
            Input::Chat(chat) => {
                let (text, reasoning) = tokenizer.render(&chat)?;
                // The template adds its own start token.
                Ok((tokenizer.encode(&text, false, most, field)?, reasoning))
            }
        };
        self.workers.run(bytes, work).await
    }

    pub async fn prepare(
        &self,
        mut request: Request,
        tracker: &mut RequestTracker,
    ) -> Result<Job, Error> {
        let shape = &self.engine.shape;
        let (n, min_tokens, max_tokens) = check_lengths(&request)?;
        let (sampling, logits) =
            sampling::resolve(&request.sampling, self.defaults, shape.vocabulary)?;
        tracker.trace(&request);
        let is_chat = matches!(request.inputs[..], [Input::Chat(_)]);
        let common = brim_batcher::Request {
            id: 0,
            prompt: Vec::new(),
            max_tokens: max_tokens.max(1),
            min_tokens,
            ignore_end: request.ignore_eos,
            sampling,
            arrived: tracker.arrived(),
            targets: tracker.targets,
            class: match tracker.service_tier() {
                ServiceTier::Priority => Class::Priority,
                ServiceTier::Default => Class::Default,
                ServiceTier::Flex => Class::Flex,
            },
            tenant: stats::tenant(tracker.account()),
            extras: Extras {
                logits,
                scores_prompt: request.echo && sampling.logprobs.is_some(),
                shares_prompt: n > 1,
            },
        };

        let (mut prompts, mut reasoning) = (Vec::new(), Reasoning::Never);
        for input in request.inputs {
            let field = field_of(&input);
            let as_sent = match &input {
                Input::Text(text) if text.is_empty() => return Err(refused(field, Refusal::Empty)),
                Input::Text(text) if request.echo => Some(text.clone()),
                _ => None,
            };
            let mut one = common.clone();
            (one.prompt, reasoning) = self.tokenize(input, true, shape.context).await?;
            (one.check(&self.engine)).map_err(|refusal| refused(field, refusal))?;
            tracker.prompt_tokens += one.prompt.len();
            let per_token = n * (1 + usize::from(sampling.logprobs.unwrap_or(0)));
            if request.echo && tracker.prompt_tokens * per_token > MAX_ECHOED {
                let problem =
                    format!("prompt tokens × n × (logprobs + 1) is over the limit of {MAX_ECHOED}");
                return Err(Error::invalid("echo", problem));
            }
            let text = || as_sent.unwrap_or_else(|| self.tokenizer.decode(&one.prompt));
            prompts.push(Prompt {
                echo: request.echo.then(text),
                request: one,
                computed: SetOnce::new(),
            });
        }

        let (mut format, call_format) = (request.format, self.tokenizer.call_format());
        format.at_most_one_call |= call_format == ToolCallFormat::Bare;
        // A stop string could cut the call short, or match the tags around it.
        if format.must_call {
            request.stop.clear();
        }
        let parser = OutputParser::new(reasoning, call_format, &format);
        let mut matcher = None;
        if format.is_enforced() {
            let (grammars, bytes) = (self.grammars.clone(), brim_text::schema_bytes(&format));
            let compile = move || grammars.compile(&format, reasoning);
            let (compiled, mask) = self.workers.run(bytes, compile).await?;
            for prompt in &mut prompts {
                prompt.request.extras.logits.mask = Some(mask.clone());
            }
            matcher = Some(compiled);
        }
        Ok(Job {
            prompts,
            n,
            is_chat,
            only_echoes: max_tokens == 0,
            streamed: request.streamed,
            stop: request.stop,
            parser,
            matcher,
        })
    }
}

/// The request's field that an error about `input` names.
fn field_of(input: &Input) -> &'static str {
    match input {
        Input::Chat(_) => "messages",
        Input::Text(_) | Input::Tokens(_) => "prompt",
    }
}

/// Checks what bounds the answers. Gives `n`, `min_tokens` and `max_tokens`.
fn check_lengths(request: &Request) -> Result<(usize, usize, usize), Error> {
    let most = MAX_CHOICES / request.inputs.len().max(1);
    let range = format!("from 1 to {most}, for a limit of {MAX_CHOICES} choices in all");
    let n = within("n", request.n, 1..=most as i64, &range)?.unwrap_or(1);
    let (least, range) = (i64::from(!request.echo), "at least 1, or 0 with echo");
    let max = within("max_tokens", request.max_tokens, least.., range)?.unwrap_or(i64::MAX);
    let range = "from 0 to max_tokens";
    let min = within("min_tokens", request.min_tokens, 0..=max, range)?.unwrap_or(0);
    if request.format.is_enforced() && (request.ignore_eos || min > 0) {
        let field = if request.ignore_eos {
            "ignore_eos"
        } else {
            "min_tokens"
        };
        return Err(Error::invalid(
            field,
            "can't be set with a schema or an enforced tool, which decides where the answer ends",
        ));
    }
    let longest = request.stop.iter().map(String::len).max().unwrap_or(0);
    if request.stop.len() > MAX_STOP_STRINGS || longest > MAX_STOP_BYTES {
        let problem = format!(
            "has {} strings, the longest of {longest} bytes; the limit is {MAX_STOP_STRINGS} strings of {MAX_STOP_BYTES} bytes",
            request.stop.len()
        );
        return Err(Error::invalid("stop", problem));
    }
    Ok((n as usize, min as usize, max as usize))
}
