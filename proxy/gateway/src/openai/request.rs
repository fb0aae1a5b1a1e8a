//! Request bodies, as clients really send them.

use std::collections::BTreeMap;

use brim_accounting::Operation;
use brim_backend::{
    Chat, ChatEnding, Error, Input, MAX_CHOICES, MAX_MESSAGES, MAX_STOP_STRINGS, MAX_TOOLS,
    Request, SamplingParams, TokenId, Truncation, check_top_logprobs, within,
};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::body::List;
use super::message::RawMessage;
use super::structured;
use super::tools::{self, RawTool, ResponseFormat, ToolChoice};
use crate::answer::Naming;

/// OpenAI's default for text completions. A chat may fill the context.
const DEFAULT_TEXT_TOKENS: i64 = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Endpoint {
    Chat,
    Text,
}

impl Endpoint {
    pub const fn naming(self) -> Naming {
        let (id_prefix, operation) = match self {
            Self::Chat => ("chatcmpl-", Operation::Chat),
            Self::Text => ("cmpl-", Operation::TextCompletion),
        };
        Naming {
            id_prefix,
            operation,
        }
    }
}

#[derive(Deserialize)]
pub struct Detokenize {
    pub model: Option<String>,
    pub tokens: Vec<TokenId>,
}

/// The body of a chat completion, a text completion or a call to tokenize.
#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
pub struct Body {
    pub model: Option<String>,
    pub messages: Option<List<RawMessage, MAX_MESSAGES>>,
    pub add_special_tokens: Option<bool>,
    prompt: Option<Prompt>,
    max_tokens: Option<i64>,
    max_completion_tokens: Option<i64>,
    min_tokens: Option<i64>,
    temperature: Option<f64>,
    top_k: Option<i64>,
    top_p: Option<f64>,
    min_p: Option<f64>,
    presence_penalty: Option<f64>,
    frequency_penalty: Option<f64>,
    repetition_penalty: Option<f64>,
    logit_bias: Option<BTreeMap<TokenId, f64>>,
    n: Option<i64>,
    echo: Option<bool>,
    response_format: Option<ResponseFormat>,
    tools: Option<List<RawTool, MAX_TOOLS>>,
    tool_choice: Option<ToolChoice>,
    parallel_tool_calls: Option<bool>,
    chat_template_kwargs: Option<Map<String, Value>>,
    reasoning_effort: Option<String>,
    /// Wide enough for signed and unsigned 64-bit seeds.
    seed: Option<i128>,
    logprobs: Option<Logprobs>,
    top_logprobs: Option<i64>,
    stop: Option<List<String, MAX_STOP_STRINGS>>,
    ignore_eos: Option<bool>,
    service_tier: Option<String>,
    user: Option<Label>,
    metadata: Option<BTreeMap<String, Option<Label>>>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    // The rest are vLLM's.
    stop_token_ids: Option<Vec<TokenId>>,
    include_stop_str_in_output: Option<bool>,
    skip_special_tokens: Option<bool>,
    allowed_token_ids: Option<Vec<TokenId>>,
    bad_words: Option<Vec<String>>,
    prompt_logprobs: Option<i64>,
    truncate_prompt_tokens: Option<i64>,
    truncation_side: Option<Side>,
    add_generation_prompt: Option<bool>,
    continue_final_message: Option<bool>,
    cache_salt: Option<String>,
    structured_outputs: Option<Value>,
    guided_json: Option<Value>,
    guided_regex: Option<Value>,
    guided_choice: Option<Value>,
    guided_grammar: Option<Value>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum Side {
    Left,
    Right,
}

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "must be a string, a list of token ids, or a list of either"
)]
enum Prompt {
    Text(String),
    Tokens(Vec<TokenId>),
    List(Vec<Prompt>),
}

#[derive(Clone, Copy, Deserialize)]
#[serde(untagged, expecting = "must be true, false or a whole number")]
enum Logprobs {
    Wanted(bool),
    Alternatives(i64),
}

/// A string, or any other JSON as it was written: a label is no reason to refuse an answer.
#[derive(Deserialize)]
pub struct Label(Box<serde_json::value::RawValue>);

impl Label {
    fn text(self) -> String {
        serde_json::from_str(self.0.get()).unwrap_or_else(|_| self.0.get().into())
    }
}

#[derive(Clone, Copy, Default, Deserialize)]
pub struct StreamOptions {
    include_usage: Option<bool>,
    continuous_usage_stats: Option<bool>,
}

/// What the caller wants in the response.
#[derive(Clone, Copy, Default)]
pub struct ResponseOptions {
    pub streamed: bool,
    pub echo: bool,
    /// This and the next are counts of alternatives.
    pub logprobs: Option<usize>,
    pub prompt_logprobs: Option<usize>,
    pub usage_at_end: bool,
    pub usage_in_every_chunk: bool,
}

impl ResponseOptions {
    pub fn of_stream(stream: Option<bool>, options: Option<StreamOptions>) -> Self {
        let options = options.unwrap_or_default();
        let usage_in_every_chunk = options.continuous_usage_stats == Some(true);
        Self {
            streamed: stream == Some(true),
            usage_at_end: options.include_usage == Some(true) || usage_in_every_chunk,
            usage_in_every_chunk,
            ..Self::default()
        }
    }
}

/// A request with nothing but a user and tags.
pub fn labelled(user: Option<Label>, metadata: Option<BTreeMap<String, Option<Label>>>) -> Request {
    Request {
        user: user.map(Label::text).unwrap_or_default(),
        tags: (metadata.into_iter().flatten())
            .filter_map(|(key, value)| Some((key, value?.text())))
            .collect(),
        ..Request::default()
    }
}

pub fn check_template_kwargs(variables: &Map<String, Value>) -> Result<(), Error> {
    if let Some(name) = ["messages", "tools", "add_generation_prompt"]
        .into_iter()
        .find(|name| variables.contains_key(*name))
    {
        let problem = format!("can't set {name}");
        return Err(Error::invalid("chat_template_kwargs", problem));
    }
    Ok(())
}

impl Body {
    pub fn options(&self) -> ResponseOptions {
        ResponseOptions {
            echo: self.echo == Some(true),
            logprobs: self.alternatives().map(|count| count as usize),
            prompt_logprobs: self.prompt_logprobs.map(|count| count as usize),
            ..ResponseOptions::of_stream(self.stream, self.stream_options)
        }
    }

    pub fn into_request(mut self, endpoint: Endpoint) -> Result<Request, Error> {
        let streamed = self.options().streamed;
        if streamed && self.prompt_logprobs.is_some_and(|count| count != 0) {
            let problem = "can't be streamed; in a stream, use echo with logprobs";
            return Err(Error::invalid("prompt_logprobs", problem));
        }
        let has_tools = self.tools.as_ref().is_some_and(|tools| !tools.0.is_empty());
        match endpoint {
            Endpoint::Chat if self.echo == Some(true) => {
                return Err(Error::invalid("echo", "is only for /v1/completions"));
            }
            Endpoint::Text if has_tools => {
                return Err(Error::invalid("tools", "are only for /v1/chat/completions"));
            }
            _ => {}
        }
        let tools = self.tools.as_ref().map_or(&[][..], |tools| &tools.0);
        let mut format = tools::read(
            self.response_format.take(),
            tools,
            self.tool_choice.take(),
            self.parallel_tool_calls,
        )?;
        let constraints = [
            ("structured_outputs", self.structured_outputs.take()),
            ("guided_json", self.guided_json.take()),
            ("guided_regex", self.guided_regex.take()),
            ("guided_choice", self.guided_choice.take()),
            ("guided_grammar", self.guided_grammar.take()),
        ];
        structured::read(constraints, &mut format)?;
        // A model that was shown tools would call them, whatever tool_choice says.
        self.tools.take_if(|_| format.tools.is_empty());
        self.top_logprobs
            .map(|count| check_top_logprobs("top_logprobs", count))
            .transpose()?;
        let max_tokens = within(
            "max_completion_tokens",
            self.max_completion_tokens,
            1..,
            "at least 1",
        )?
        .or(self.max_tokens)
        .or((endpoint == Endpoint::Text)
            .then_some(DEFAULT_TEXT_TOKENS.max(self.min_tokens.unwrap_or(0))));
        Ok(Request {
            inputs: self.take_inputs(endpoint)?,
            streamed,
            sampling: SamplingParams {
                logprobs: self.alternatives(),
                temperature: self.temperature,
                top_k: self.top_k,
                top_p: self.top_p,
                min_p: self.min_p,
                repetition_penalty: self.repetition_penalty,
                presence_penalty: self.presence_penalty,
                frequency_penalty: self.frequency_penalty,
                logit_bias: self.logit_bias.unwrap_or_default(),
                allowed_token_ids: self.allowed_token_ids.unwrap_or_default(),
                bad_words: self.bad_words.unwrap_or_default(),
                seed: self.seed.map(|seed| seed as u64),
            },
            model: self.model,
            n: self.n,
            max_tokens,
            min_tokens: self.min_tokens,
            format,
            echo: self.echo == Some(true),
            stop: self.stop.map(|stop| stop.0).unwrap_or_default(),
            stop_token_ids: self.stop_token_ids.unwrap_or_default(),
            include_stop: self.include_stop_str_in_output == Some(true),
            keep_special_tokens: self.skip_special_tokens == Some(false),
            prompt_logprobs: self.prompt_logprobs.filter(|_| !streamed),
            add_special_tokens: self.add_special_tokens,
            truncation: self.truncate_prompt_tokens.map(|tokens| Truncation {
                tokens,
                keeps_start: self.truncation_side == Some(Side::Right),
            }),
            cache_salt: self.cache_salt,
            ignore_eos: self.ignore_eos.unwrap_or(false),
            service_tier: self.service_tier,
            ..labelled(self.user, self.metadata)
        })
    }

    pub fn take_inputs(&mut self, endpoint: Endpoint) -> Result<Vec<Input>, Error> {
        match (endpoint, self.prompt.take()) {
            (Endpoint::Chat, _) => Ok(vec![Input::Chat(self.take_chat()?)]),
            (_, None) => Err(Error::invalid("prompt", "is required")),
            (_, Some(Prompt::List(prompts))) if prompts.len() > MAX_CHOICES => Err(Error::invalid(
                "prompt",
                format!("is over the limit of {MAX_CHOICES} prompts"),
            )),
            (_, Some(Prompt::List(prompts))) => {
                prompts.into_iter().map(Prompt::into_input).collect()
            }
            (_, Some(prompt)) => Ok(vec![prompt.into_input()?]),
        }
    }

    fn take_chat(&mut self) -> Result<Chat, Error> {
        let messages = self
            .messages
            .take()
            .ok_or_else(|| Error::invalid("messages", "is required"))?;
        let mut variables = self.chat_template_kwargs.take().unwrap_or_default();
        check_template_kwargs(&variables)?;
        if let Some(effort) = self.reasoning_effort.take() {
            variables
                .entry("enable_thinking")
                .or_insert((effort != "none").into());
            variables.entry("reasoning_effort").or_insert(effort.into());
        }
        let tools = self.tools.take().filter(|tools| !tools.0.is_empty());
        let ending = match (self.continue_final_message, self.add_generation_prompt) {
            (Some(true), Some(true)) => {
                let problem = "can't be set with add_generation_prompt";
                return Err(Error::invalid("continue_final_message", problem));
            }
            (Some(true), _) => ChatEnding::ContinueFinalMessage,
            (_, Some(false)) => ChatEnding::AfterFinalMessage,
            _ => ChatEnding::GenerationPrompt,
        };
        Ok(Chat {
            ending,
            messages: messages
                .0
                .into_iter()
                .enumerate()
                .map(|(index, raw)| raw.into_message(index))
                .collect::<Result<_, _>>()?,
            tools: tools.map(|tools| tools.0.into_iter().map(|tool| tool.0.into()).collect()),
            template_kwargs: variables,
        })
    }

    fn alternatives(&self) -> Option<i64> {
        match self.logprobs {
            Some(Logprobs::Alternatives(count)) => Some(count),
            Some(Logprobs::Wanted(true)) => self.top_logprobs.or(Some(0)),
            Some(Logprobs::Wanted(false)) | None => self.top_logprobs.filter(|&count| count > 0),
        }
    }
}

impl Prompt {
    fn into_input(self) -> Result<Input, Error> {
        match self {
            Self::Text(text) => Ok(Input::Text(text)),
            Self::Tokens(tokens) => Ok(Input::Tokens(tokens)),
            Self::List(_) => Err(Error::invalid(
                "prompt",
                "has a list of prompts inside a list",
            )),
        }
    }
}
