//! Request bodies, as clients really send them.

use std::collections::BTreeMap;

use brim_backend::{
    Chat, Error, Input, MAX_CHOICES, MAX_MESSAGES, MAX_STOP_STRINGS, Request, SamplingParams,
    TokenId, check_top_logprobs, within,
};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::body::List;
use super::message::RawMessage;
use super::tools::{self, RawTool, ResponseFormat, ToolChoice};
use super::unsupported;

const MAX_TOOLS: usize = 512;
/// OpenAI's default for text completions. A chat may fill the context.
const DEFAULT_TEXT_TOKENS: i64 = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Endpoint {
    Chat,
    Text,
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
struct Label(Box<serde_json::value::RawValue>);

impl Label {
    fn text(self) -> String {
        serde_json::from_str(self.0.get()).unwrap_or_else(|_| self.0.get().into())
    }
}

#[derive(Clone, Copy, Default, Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
    continuous_usage_stats: Option<bool>,
}

/// What the caller wants in the response.
#[derive(Clone, Copy, Default)]
pub struct ResponseOptions {
    pub streamed: bool,
    pub logprobs: bool,
    pub usage_at_end: bool,
    pub usage_in_every_chunk: bool,
}

impl Body {
    pub fn options(&self) -> ResponseOptions {
        let options = self.stream_options.unwrap_or_default();
        let usage_in_every_chunk = options.continuous_usage_stats == Some(true);
        ResponseOptions {
            streamed: self.stream == Some(true),
            logprobs: self.alternatives().is_some(),
            usage_at_end: options.include_usage == Some(true) || usage_in_every_chunk,
            usage_in_every_chunk,
        }
    }

    pub fn into_request(mut self, endpoint: Endpoint) -> Result<Request, Error> {
        if endpoint == Endpoint::Text && self.add_special_tokens == Some(false) {
            return Err(unsupported::refuse("add_special_tokens"));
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
        let format = tools::read(
            self.response_format.take(),
            tools,
            self.tool_choice.take(),
            self.parallel_tool_calls,
        )?;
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
            streamed: self.options().streamed,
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
                seed: self.seed.map(|seed| seed as u64),
            },
            model: self.model,
            n: self.n,
            max_tokens,
            min_tokens: self.min_tokens,
            format,
            echo: self.echo == Some(true),
            stop: self.stop.map(|stop| stop.0).unwrap_or_default(),
            ignore_eos: self.ignore_eos.unwrap_or(false),
            service_tier: self.service_tier,
            user: self.user.map(Label::text).unwrap_or_default(),
            tags: (self.metadata.into_iter().flatten())
                .filter_map(|(key, value)| Some((key, value?.text())))
                .collect(),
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
        if let Some(name) = ["messages", "tools", "add_generation_prompt"]
            .into_iter()
            .find(|name| variables.contains_key(*name))
        {
            let problem = format!("can't set {name}");
            return Err(Error::invalid("chat_template_kwargs", problem));
        }
        if let Some(effort) = self.reasoning_effort.take() {
            variables
                .entry("enable_thinking")
                .or_insert((effort != "none").into());
            variables.entry("reasoning_effort").or_insert(effort.into());
        }
        let tools = self.tools.take().filter(|tools| !tools.0.is_empty());
        Ok(Chat {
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
