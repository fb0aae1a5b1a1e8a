//! Tools, calls and messages over gRPC. They are put in OpenAI's shapes, which chat templates expect.

use brim_backend::{
    Error, MAX_SCHEMA_BYTES, MAX_TOOLS, Message, OutputFormat, Schema, ToolCallDelta,
};
use brim_grpc as api;
use serde_json::{Value, json};

use crate::answer::new_call_id;
use crate::openai::{RawMessage, RawTool, read_tools};

/// Also gives the tools that the chat template shows.
pub fn read(
    request: &mut api::GenerateRequest,
) -> Result<(OutputFormat, Option<Vec<Value>>), Error> {
    if request.tools.len() > MAX_TOOLS {
        let problem = format!("is over the limit of {MAX_TOOLS} items");
        return Err(Error::invalid("tools", problem));
    }
    let tool = |(index, tool): (usize, api::Tool)| {
        let mut function = json!({"name": tool.name, "description": tool.description});
        if let Some(parameters) = schema(&format!("tools[{index}].parameters"), &tool.parameters)? {
            function["parameters"] = parameters.into();
        }
        if tool.strict {
            function["strict"] = true.into();
        }
        parse::<RawTool>("tools", json!({"type": "function", "function": function}))
    };
    let tools = request.tools.drain(..).enumerate().map(tool);
    let tools = tools.collect::<Result<Vec<_>, _>>()?;
    let choice = match &*request.tool_choice {
        "" => Value::Null,
        mode @ ("auto" | "none" | "required") => mode.into(),
        name => json!({"type": "function", "function": {"name": name}}),
    };
    let choice = parse("tool_choice", choice)?;
    let format = read_tools(None, &tools, choice, request.parallel_tool_calls)?;
    let shown = tools.into_iter().map(|tool| tool.0.into());
    let shown = (!format.tools.is_empty()).then(|| shown.collect());
    Ok((format, shown))
}

/// `None` for an empty text.
pub fn schema(field: &str, text: &str) -> Result<Option<Schema>, Error> {
    if text.len() > MAX_SCHEMA_BYTES {
        let problem = format!("is over the limit of {MAX_SCHEMA_BYTES} bytes");
        return Err(Error::invalid(field, problem));
    }
    let schema = (!text.is_empty()).then(|| serde_json::from_str(text));
    schema
        .transpose()
        .map_err(|error| Error::invalid(field, error))
}

pub fn message((index, message): (usize, api::Message)) -> Result<Message, Error> {
    let call = |call: api::ToolCall| json!({"id": call.id, "function": {"name": call.name, "arguments": call.arguments}});
    let message = json!({
        "role": message.role,
        "content": message.content,
        "tool_calls": message.tool_calls.into_iter().map(call).collect::<Value>(),
        "tool_call_id": Some(message.tool_call_id).filter(|id| !id.is_empty()),
    });
    parse::<RawMessage>("messages", message)?.into_message(index)
}

pub fn call(call: ToolCallDelta) -> api::ToolCall {
    api::ToolCall {
        index: call.index as u32,
        id: call
            .name
            .as_ref()
            .map(|_| new_call_id())
            .unwrap_or_default(),
        name: call.name.unwrap_or_default(),
        arguments: call.arguments,
    }
}

fn parse<T: serde::de::DeserializeOwned>(field: &str, value: Value) -> Result<T, Error> {
    serde_json::from_value(value).map_err(|error| Error::invalid(field, error))
}
