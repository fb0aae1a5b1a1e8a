//! Request bodies, as clients really send them.

use std::collections::BTreeMap;

use brim_backend::{
    Chat, ChatEnding, Constraint, Error, Input, MAX_MESSAGES, MAX_STOP_STRINGS, MAX_TOOLS,
    OutputFormat, Request, SamplingParams, Schema, within,
};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::history::{History, RawMessage};
use super::tools::{self, RawTool, ToolChoice};
use crate::conversation;
use crate::openai::{FromJson, Label, List, check_template_kwargs, labelled, parse};

pub struct MessageRequest {
    pub request: Request,
    pub options: ResponseOptions,
}

pub struct CountRequest {
    pub model: Option<String>,
    pub chat: Chat,
}

/// What the caller wants in the response.
#[derive(Clone, Copy, Default)]
pub struct ResponseOptions {
    pub streamed: bool,
    pub omits_thinking: bool,
    /// 0 only fills the prefix cache.
    pub max_tokens: Option<usize>,
}

#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
struct Body {
    model: Option<String>,
    #[serde(default)]
    system: Value,
    messages: Option<List<RawMessage, MAX_MESSAGES>>,
    max_tokens: Option<i64>,
    temperature: Option<f64>,
    top_k: Option<i64>,
    top_p: Option<f64>,
    stop_sequences: Option<List<String, MAX_STOP_STRINGS>>,
    tools: Option<List<RawTool, MAX_TOOLS>>,
    tool_choice: Option<ToolChoice>,
    thinking: Option<Thinking>,
    output_config: Option<OutputConfig>,
    /// The older place of `output_config.format`.
    output_format: Option<Format>,
    service_tier: Option<String>,
    metadata: Option<BTreeMap<String, Option<Label>>>,
    stream: Option<bool>,
    // These two are vLLM's.
    chat_template_kwargs: Option<Map<String, Value>>,
    cache_salt: Option<String>,
    // The rest are refused.
    container: Option<Value>,
    mcp_servers: Option<Vec<Value>>,
    compaction: Option<Value>,
    #[serde(default)]
    thread: Value,
}

#[derive(Deserialize)]
#[serde(expecting = r#"an object, such as {"type": "adaptive"}"#)]
struct Thinking {
    #[serde(rename = "type")]
    mode: ThinkingMode,
    display: Option<String>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum ThinkingMode {
    Enabled,
    Adaptive,
    BetweenTools,
    Disabled,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
struct OutputConfig {
    effort: Option<String>,
    format: Option<Format>,
}

#[derive(Deserialize)]
#[serde(
    tag = "type",
    rename_all = "snake_case",
    expecting = r#"{"type": "json_schema", "schema": {...}}"#
)]
enum Format {
    JsonSchema { schema: Schema },
}

impl FromJson for CountRequest {
    fn from_json(json: Vec<u8>) -> Result<Self, Error> {
        let mut body: Body = parse(&json)?;
        let (chat, _) = body.take_chat()?;
        let model = body.model;
        Ok(Self { model, chat })
    }
}

impl FromJson for MessageRequest {
    fn from_json(json: Vec<u8>) -> Result<Self, Error> {
        let mut body: Body = parse(&json)?;
        let (chat, format) = body.take_chat()?;
        let max_tokens = within("max_tokens", body.max_tokens, 0.., "at least 0")?;
        let display = body.thinking.and_then(|thinking| thinking.display);
        let options = ResponseOptions {
            streamed: body.stream == Some(true),
            omits_thinking: display.as_deref() == Some("omitted"),
            max_tokens: max_tokens.map(|count| count as usize),
        };
        let user = body.metadata.as_mut().and_then(|all| all.remove("user_id"));
        let mut request = Request {
            model: body.model,
            inputs: vec![Input::Chat(chat)],
            // A prompt is computed in the step of its first token.
            max_tokens: max_tokens.map(|count| count.max(1)),
            sampling: SamplingParams {
                temperature: body.temperature,
                top_k: body.top_k,
                top_p: body.top_p,
                ..SamplingParams::default()
            },
            format,
            stop: body.stop_sequences.map(|stop| stop.0).unwrap_or_default(),
            cache_salt: body.cache_salt,
            service_tier: body.service_tier.map(|tier| match &*tier {
                "standard_only" => "default".into(),
                _ => tier,
            }),
            streamed: options.streamed,
            ..labelled(user.flatten(), body.metadata)
        };
        conversation::label_from_user_id(&mut request);
        Ok(Self { request, options })
    }
}

impl Body {
    fn take_chat(&mut self) -> Result<(Chat, OutputFormat), Error> {
        self.check_supported()?;
        let messages = self.messages.take().map(|messages| messages.0);
        let history = History::read(&self.system, &messages.unwrap_or_default())?;
        let offered = self.tools.take().map(|tools| tools.0).unwrap_or_default();
        let (tools, mut format) = tools::read(offered, self.tool_choice.take(), &history.loaded)?;

        let config = self.output_config.take().unwrap_or_default();
        let formats = [
            ("output_config.format", config.format),
            ("output_format", self.output_format.take()),
        ];
        if let Some((field, Format::JsonSchema { schema })) =
            (formats.into_iter()).find_map(|(field, format)| Some((field, format?)))
        {
            format.constraint = Some(Constraint::Json(schema));
            format.constraint_field = Some(field);
        }
        // A grammar holds an answer from its start, so it can't take one up in the middle.
        if history.ending == ChatEnding::ContinueFinalMessage
            && (format.constraint.is_some() || format.must_call)
        {
            let field = format.constraint_field.unwrap_or("tool_choice");
            let problem = "can't constrain a prefilled answer; end messages with the user's turn";
            return Err(Error::invalid(field, problem));
        }

        let mut variables = self.chat_template_kwargs.take().unwrap_or_default();
        check_template_kwargs(&variables)?;
        if let Some(thinking) = &self.thinking {
            let is_enabled = thinking.mode != ThinkingMode::Disabled;
            (variables.entry("enable_thinking")).or_insert(is_enabled.into());
        }
        if let Some(effort) = config.effort {
            variables.entry("reasoning_effort").or_insert(effort.into());
        }
        let chat = Chat {
            messages: history.messages,
            tools,
            template_kwargs: variables,
            ending: history.ending,
        };
        Ok((chat, format))
    }

    fn check_supported(&self) -> Result<(), Error> {
        let has_servers = self.mcp_servers.as_ref().is_some_and(|all| !all.is_empty());
        let (field, why) = if self.container.is_some() {
            ("container", "brim runs no code")
        } else if has_servers {
            ("mcp_servers", "send the servers' tools in tools")
        } else if self.compaction.is_some() {
            ("compaction", "ask the model for a summary instead")
        } else if self.thread["type"] == "continue" {
            ("thread", "brim keeps no thread, so send the whole history")
        } else {
            return Ok(());
        };
        Err(Error::invalid(field, format!("is not supported; {why}")))
    }
}
