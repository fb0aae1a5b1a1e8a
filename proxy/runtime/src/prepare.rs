//! Checks a request, renders its chat template, tokenizes it and compiles its grammar. The result
//! is a job for the relay. The slow parts run on workers, and none on the step thread.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Instant;

use brim_accounting::RequestTracker;
use brim_backend::{
    ChatEnding, Echo, Error, Input, MAX_CHOICES, MAX_STOP_STRINGS, Request, TokenId, Truncation,
    check_top_logprobs, within,
};
use brim_batcher::{Bans, Class, Extras, Refusal};
use brim_step::{Handshake, Sampling};
use brim_text::{GrammarCompiler, GrammarMatcher, OutputParser, Reasoning, Tokenizer};
use brim_workers::Workers;
use tokio::sync::SetOnce;

use crate::bans;
use crate::refusal::refused;
use crate::sampling::{self, GenerationConfig};
use crate::stats;

const MAX_STOP_BYTES: usize = 1024;
/// The most log-probabilities that a request can have echoed.
const MAX_ECHOED: usize = 1_000_000;
/// A prompt that will be truncated may be this long, even where the context is shorter.
const TRUNCATED_TOKENS: usize = 1 << 18;

/// Its keys are random, so no caller can find a salt that collides with another's.
static SALT_HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);

pub struct Prompt {
    pub request: brim_batcher::Request,
    /// Its text, if that is to be echoed. Empty if only its log-probabilities are.
    pub echo: Option<String>,
    /// Set at its first choice's first token. From then on its other choices can share its KV blocks.
    pub computed: SetOnce<Option<Arc<Echo>>>,
}

pub struct Job {
    pub prompts: Vec<Prompt>,
    /// Choices for each prompt.
    pub n: usize,
    /// Whether an answer starts a new text. If not, it continues its prompt.
    pub is_new_turn: bool,
    /// The request wants no token. One is computed all the same, and dropped.
    pub only_echoes: bool,
    pub streamed: bool,
    /// How many alternatives each token of an answer comes with.
    pub top_logprobs: usize,
    pub stop: Vec<String>,
    pub include_stop: bool,
    pub keep_special_tokens: bool,
    /// When any choice last had a token.
    pub progressed: Mutex<Option<Instant>>,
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
        workers: &Workers,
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
        workers.run(bytes, work).await
    }

    pub async fn prepare(
        &self,
        mut request: Request,
        tracker: &mut RequestTracker,
    ) -> Result<Job, Error> {
        request.check_supported()?;
        let shape = &self.engine.shape;
        let workers = self.workers.for_tenant(&tracker.account().tenant);
        let (n, min_tokens, max_tokens) = check_lengths(&request)?;
        let (mut sampling, mut logits) =
            sampling::resolve(&request.sampling, self.defaults, shape.vocabulary)?;
        let top_logprobs = sampling.logprobs;
        let prompt_logprobs = (request.prompt_logprobs)
            .map(|count| check_top_logprobs("prompt_logprobs", count))
            .transpose()?;
        // The engine has one count for the prompt and the answer.
        sampling.logprobs = top_logprobs.max(prompt_logprobs);
        let room = max_model_len(&self.engine);
        let kept = (request.truncation)
            .map(|truncation| kept_tokens(truncation, room, request.max_tokens))
            .transpose()?;
        tracker.trace(&request);
        // A stop could cut the call short, or match the tags around it.
        if request.format.must_call {
            (request.stop, request.stop_token_ids) = Default::default();
        }
        logits.bans = self.bans(&workers, &mut request).await?.map(Arc::new);
        let is_new_turn = matches!(&request.inputs[..], [Input::Chat(chat)] if chat.ending != ChatEnding::ContinueFinalMessage);
        let usual = sequence(tracker, &request);
        let common = brim_batcher::Request {
            max_tokens: max_tokens.max(1),
            min_tokens,
            ignore_end: request.ignore_eos,
            sampling,
            extras: Extras {
                logits,
                scores_prompt: prompt_logprobs.is_some() || request.echo && top_logprobs.is_some(),
                shares_prompt: n > 1,
                stop_tokens: request.stop_token_ids,
                ..usual.extras
            },
            ..usual
        };

        let (mut prompts, mut reasoning) = (Vec::new(), Reasoning::Never);
        for input in request.inputs {
            let field = field_of(&input);
            let mut as_sent = match &input {
                Input::Text(text) if text.is_empty() => return Err(refused(field, Refusal::Empty)),
                Input::Text(text) if request.echo => Some(text.clone()),
                _ => None,
            };
            let mut one = common.clone();
            let add_special_tokens = request.add_special_tokens.unwrap_or(true);
            let most = shape.context.max(kept.map_or(0, |_| TRUNCATED_TOKENS));
            (one.prompt, reasoning) = self
                .tokenize(&workers, input, add_special_tokens, most)
                .await?;
            if let Some((truncation, kept)) = request.truncation.zip(kept)
                && one.prompt.len() > kept
            {
                let start = if truncation.keeps_start {
                    0
                } else {
                    one.prompt.len() - kept
                };
                (one.prompt, as_sent) = (one.prompt[start..][..kept].to_vec(), None);
            }
            (one.check(&self.engine)).map_err(|refusal| refused(field, refusal))?;
            tracker.prompt_tokens += one.prompt.len();
            let per_token = n * (1 + usize::from(sampling.logprobs.unwrap_or(0)));
            let is_echoed = request.echo || prompt_logprobs.is_some();
            if is_echoed && tracker.prompt_tokens * per_token > MAX_ECHOED {
                let problem =
                    format!("prompt tokens × n × (logprobs + 1) is over the limit of {MAX_ECHOED}");
                return Err(Error::invalid(
                    if request.echo {
                        "echo"
                    } else {
                        "prompt_logprobs"
                    },
                    problem,
                ));
            }
            let text = || as_sent.unwrap_or_else(|| self.tokenizer.decode(&one.prompt));
            prompts.push(Prompt {
                echo: is_echoed.then(|| request.echo.then(text).unwrap_or_default()),
                request: one,
                computed: SetOnce::new(),
            });
        }

        let (mut format, markup) = (request.format, self.tokenizer.markup());
        format.at_most_one_call |= markup.calls.at_most_one_call;
        // Calls and grammars are read from the text, and special tokens would break them.
        let keep_special_tokens =
            request.keep_special_tokens && format.tools.is_empty() && !format.is_enforced();
        let parser = OutputParser::new(reasoning, markup, &format);
        let mut matcher = None;
        if format.is_enforced() {
            let grammars = self.grammars.clone();
            let compile = move || grammars.compile(&format, reasoning);
            let (compiled, mask) = workers.run_grammar(compile).await?;
            for prompt in &mut prompts {
                prompt.request.extras.logits.mask = Some(mask.clone());
            }
            matcher = Some(compiled);
        }
        Ok(Job {
            prompts,
            n,
            is_new_turn,
            only_echoes: max_tokens == 0,
            streamed: request.streamed,
            top_logprobs: top_logprobs.unwrap_or(0).into(),
            stop: request.stop,
            include_stop: request.include_stop,
            keep_special_tokens,
            progressed: Mutex::default(),
            parser,
            matcher,
        })
    }

    async fn bans(&self, workers: &Workers, request: &mut Request) -> Result<Option<Bans>, Error> {
        let mut bans = bans::of_ids(request, &self.engine)?;
        let words = std::mem::take(&mut request.sampling.bad_words);
        if let Some(bans) = bans.as_mut().filter(|_| !words.is_empty()) {
            let (tokenizer, vocabulary) = (self.tokenizer.clone(), self.engine.shape.vocabulary);
            let bytes = words.iter().map(String::len).sum();
            let spell = move || bans::spellings(&words, &tokenizer, vocabulary);
            bans.bad_words = workers.run(bytes, spell).await?;
        }
        Ok(bans)
    }
}

/// The most tokens that a prompt and its answer can have together.
pub fn max_model_len(
    Handshake {
        shape, capacity, ..
    }: &Handshake,
) -> usize {
    shape.context.min(capacity.longest_sequence(shape))
}

/// What each of a request's sequences starts from. It has no prompt yet, and asks for one token.
pub fn sequence(tracker: &RequestTracker, request: &Request) -> brim_batcher::Request {
    brim_batcher::Request {
        id: 0,
        prompt: Vec::new(),
        max_tokens: 1,
        min_tokens: 0,
        ignore_end: false,
        sampling: Sampling::GREEDY,
        arrived: tracker.arrived(),
        targets: tracker.targets,
        class: Class::ALL[tracker.service_tier() as usize],
        tenant: stats::tenant(tracker.account()),
        extras: Extras {
            cache_salt: (request.cache_salt.as_ref()).map_or(0, |salt| SALT_HASHER.hash_one(salt)),
            ..Extras::default()
        },
    }
}

/// The most tokens that a prompt keeps, where `room` holds it and its answer.
fn kept_tokens(
    truncation: Truncation,
    room: usize,
    max_tokens: Option<i64>,
) -> Result<usize, Error> {
    let left = room as i64 - max_tokens.unwrap_or(1).max(1);
    let problem = match truncation.tokens {
        -1 if left > 0 => return Ok(left as usize),
        tokens @ 1.. => return Ok(tokens as usize),
        -1 => format!("max_tokens leaves no room for a prompt in a context of {room}"),
        tokens => format!("must be at least 1, or -1 for as many as fit, not {tokens}"),
    };
    Err(Error::invalid("truncate_prompt_tokens", problem))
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
