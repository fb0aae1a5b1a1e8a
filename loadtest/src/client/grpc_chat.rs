//! From a chat in OpenAI's form to brim's gRPC request.

use anyhow::{Result, bail};
use brim_grpc::{GenerateRequest, Message, Tool, ToolCall};
use serde_json::{Map, Value};

use crate::chat::Chat;

/// Fails for what gRPC has no field for, since the server would otherwise be given other work.
pub fn fill(request: &mut GenerateRequest, chat: &Chat) -> Result<()> {
    request.messages = chat.messages.iter().map(message).collect::<Result<_>>()?;
    for (name, value) in &chat.fields {
        match (name.as_str(), value["type"].as_str(), value) {
            ("tools", _, Value::Array(tools)) => request.tools = tools.iter().map(tool).collect(),
            ("tool_choice", _, Value::String(mode)) => request.tool_choice = mode.clone(),
            ("tool_choice", Some("function"), _) => {
                request.tool_choice = text(&value["function"]["name"]);
            }
            ("parallel_tool_calls", _, Value::Bool(allowed)) => {
                request.parallel_tool_calls = Some(*allowed);
            }
            ("stop", ..) => request.stop = each(value).iter().map(text).collect(),
            ("response_format", Some("text"), _) => {}
            ("response_format", Some("json_object" | "json_schema"), _) => {
                request.json_schema = match &value["json_schema"]["schema"] {
                    Value::Null => r#"{"type": "object"}"#.into(),
                    schema => schema.to_string(),
                };
            }
            _ => bail!("gRPC can't carry this request's {name}"),
        }
    }
    Ok(())
}

fn message(message: &Map<String, Value>) -> Result<Message> {
    let field = |name: &str| message.get(name).unwrap_or(&Value::Null);
    if !field("function_call").is_null() {
        bail!("gRPC can't carry a message's function_call");
    }
    let mut texts = Vec::new();
    for part in each(field("content")) {
        let places = [part, &part["text"], &part["refusal"]];
        let Some(text) = places.into_iter().find_map(Value::as_str) else {
            bail!("gRPC can't carry a part of type {}", part["type"]);
        };
        texts.push(text);
    }
    let call = |(index, call): (u32, &Value)| ToolCall {
        index,
        id: text(&call["id"]),
        name: text(&call["function"]["name"]),
        arguments: text(&call["function"]["arguments"]),
    };
    Ok(Message {
        role: text(field("role")),
        // As brim joins the parts that come over HTTP.
        content: texts.join("\n"),
        tool_calls: (0..).zip(each(field("tool_calls"))).map(call).collect(),
        tool_call_id: text(field("tool_call_id")),
    })
}

fn tool(tool: &Value) -> Tool {
    let function = &tool["function"];
    Tool {
        name: text(&function["name"]),
        description: text(&function["description"]),
        parameters: text(&function["parameters"]),
        strict: function["strict"] == true,
    }
}

/// A list's items, or a lone value.
fn each(value: &Value) -> &[Value] {
    match value {
        Value::Null => &[],
        Value::Array(items) => items,
        one => std::slice::from_ref(one),
    }
}

/// A string as it is, and any other value as JSON.
fn text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}
