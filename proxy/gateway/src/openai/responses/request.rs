//! A request's body. What it shares with a chat completion is left to that route's reader.

use std::sync::Arc;

use brim_backend::{Error, ErrorKind, Request};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::fields::{Fields, renamed, typed};
use super::input::{self, InputItem};
use super::item::Item;
use super::tools::{self, ToolNames, Tools};
use super::{chat, unsupported};
use crate::openai::body::{FromJson, parse_strictly};
use crate::openai::request::{Body as ChatBody, Endpoint};

/// The fields that a response repeats as they were sent, or as `null`.
const REPEATED: [&str; 9] = [
    "instructions",
    "max_output_tokens",
    "max_tool_calls",
    "previous_response_id",
    "prompt_cache_key",
    "safety_identifier",
    "temperature",
    "top_logprobs",
    "top_p",
];

pub struct Body {
    pub input: Vec<InputItem>,
    pub previous_response_id: Option<String>,
    /// Of its JSON.
    pub bytes: usize,
    pub options: Options,
}

/// All of a body but its conversation.
pub struct Options {
    instructions: Option<String>,
    /// A chat completion's body, with no messages yet.
    chat: Map<String, Value>,
    tool_paths: Vec<String>,
    asked: Asked,
}

/// What the response needs of its request.
#[derive(Default)]
pub struct Asked {
    /// The response's fields that say what was asked.
    pub echo: Value,
    pub tools: ToolNames,
    pub store: bool,
    pub streamed: bool,
    pub logprobs: bool,
}

/// Those about hosted tools and images add nothing, since a response has neither.
#[derive(Deserialize, PartialEq)]
enum Include {
    #[serde(rename = "message.output_text.logprobs")]
    Logprobs,
    #[serde(
        rename = "reasoning.encrypted_content",
        alias = "code_interpreter_call.outputs",
        alias = "computer_call_output.output.image_url",
        alias = "file_search_call.results",
        alias = "message.input_image.image_url",
        alias = "web_search_call.action.sources",
        alias = "web_search_call.results"
    )]
    Nothing,
}

impl FromJson for Body {
    fn from_json(json: Vec<u8>) -> Result<Self, Error> {
        if !json.trim_ascii_start().starts_with(b"{") {
            let message = "the body is not a valid request: expected a JSON object";
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        let sent: Value = parse_strictly(&json)?;
        let mut ignored = unsupported::check(&sent)?;
        let mut echo = echo(&sent);
        let mut body = Fields::new(String::new(), sent)?;
        let input = input::read(&mut body)?;
        let tools = Tools::read(&mut body, &mut ignored)?;
        (echo["tools"], echo["ignored"]) = (tools.offered.into(), ignored.into());
        let include: Vec<Include> = body.take("include")?.unwrap_or_default();
        let as_in_a_chat = [
            ("tools", Some(tools.functions.into())),
            (
                "tool_choice",
                body.value("tool_choice").map(tools::choice).transpose()?,
            ),
            ("max_completion_tokens", body.value("max_output_tokens")),
            (
                "reasoning_effort",
                body.object("reasoning")?.value("effort"),
            ),
            (
                "response_format",
                response_format(body.object("text")?.object("format")?)?,
            ),
            (
                "logprobs",
                include.contains(&Include::Logprobs).then_some(true.into()),
            ),
        ];
        for (name, value) in as_in_a_chat {
            body.rest.extend(value.map(|value| (name.into(), value)));
        }
        Ok(Self {
            input,
            previous_response_id: body.take("previous_response_id")?,
            bytes: json.len(),
            options: Options {
                instructions: body.take("instructions")?,
                tool_paths: tools.paths,
                asked: Asked {
                    echo,
                    tools: tools.names,
                    store: body.take("store")?.unwrap_or(true),
                    ..Asked::default()
                },
                chat: body.rest,
            },
        })
    }
}

impl Options {
    pub fn into_request(mut self, history: &[Arc<Item>]) -> Result<(Request, Asked), Error> {
        let messages = chat::messages(self.instructions.as_deref(), history);
        if messages.is_empty() {
            return Err(Error::invalid("input", "is required"));
        }
        self.chat.insert("messages".into(), json!(messages));
        let request = typed::<ChatBody>("", self.chat.into())
            .and_then(|body| body.into_request(Endpoint::Chat));
        let path_of_tool = |field: &str| {
            let index = field.strip_prefix("tools[")?.strip_suffix(']')?;
            self.tool_paths.get(index.parse::<usize>().ok()?).cloned()
        };
        let request = request.map_err(|error| renamed(error, path_of_tool))?;
        let mut asked = self.asked;
        asked.echo["metadata"] = json!(request.tags);
        asked.echo["user"] = json!((!request.user.is_empty()).then_some(&request.user));
        (asked.streamed, asked.logprobs) = (request.streamed, request.sampling.logprobs.is_some());
        Ok((request, asked))
    }
}

/// An error about a chat's field, as one about the field that it was made from.
pub fn in_own_terms(error: Error) -> Error {
    renamed(error, |field| {
        Some(String::from(match field {
            "messages" => "input",
            "max_completion_tokens" => "max_output_tokens",
            "reasoning_effort" => "reasoning.effort",
            "response_format" => "text.format",
            _ => return None,
        }))
    })
}

fn echo(sent: &Value) -> Value {
    let or = |value: &Value, default: Value| match value {
        Value::Null => default,
        _ => value.clone(),
    };
    let mut echo = json!({
        "background": false,
        "parallel_tool_calls": sent["parallel_tool_calls"] != false,
        "reasoning": {"effort": sent["reasoning"]["effort"], "summary": null},
        "text": {"format": or(&sent["text"]["format"], json!({"type": "text"}))},
        "tool_choice": or(&sent["tool_choice"], "auto".into()),
        "truncation": "disabled",
    });
    for name in REPEATED {
        echo[name] = sent[name].clone();
    }
    echo
}

fn response_format(mut format: Fields) -> Result<Option<Value>, Error> {
    if format.rest.is_empty() {
        return Ok(None);
    }
    Ok(Some(match &*format.require::<String>("type")? {
        kind @ ("text" | "json_object") => json!({"type": kind}),
        "json_schema" => {
            let schema: Map<String, Value> = format.require("schema")?;
            json!({"type": "json_schema", "json_schema": {"schema": schema}})
        }
        other => {
            let problem = format!("must be text, json_object or json_schema, not {other:.40}");
            return Err(Error::invalid("text.format.type", problem));
        }
    }))
}
