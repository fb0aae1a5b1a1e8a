//! `input`, as clients really send it.

use brim_backend::{Error, MAX_MESSAGES};
use serde_json::Value;

use super::fields::Fields;
use super::item::{Item, Kind, Role, Status, ToolName};

pub enum InputItem {
    Given(Item),
    /// The id of a stored item.
    Reference(String),
}

pub fn read(body: &mut Fields) -> Result<Vec<InputItem>, Error> {
    match body.rest.get("input") {
        Some(Value::String(_)) => {
            let text = body.require("input")?;
            Ok(vec![given(None, Kind::Message(Role::User), text)])
        }
        None | Some(Value::Null | Value::Array(_)) => {
            let items = body.objects("input", MAX_MESSAGES)?;
            items.into_iter().map(item).collect()
        }
        Some(_) => Err(Error::invalid(
            "input",
            "must be a string or a list of items",
        )),
    }
}

fn given(id: Option<String>, kind: Kind, text: String) -> InputItem {
    let id = id.filter(|id| !id.is_empty());
    InputItem::Given(Item {
        id: id.unwrap_or_else(|| kind.new_id()),
        status: Status::Completed,
        kind,
        text,
    })
}

fn item(mut fields: Fields) -> Result<InputItem, Error> {
    let is_only_id = fields.rest.contains_key("id") && !fields.rest.contains_key("role");
    let implied = if is_only_id {
        "item_reference"
    } else {
        "message"
    };
    let name: String = fields.take("type")?.unwrap_or_else(|| implied.into());
    let is_custom = name.starts_with("custom_");
    let (kind, text) = match &*name {
        "item_reference" => return fields.require("id").map(InputItem::Reference),
        "message" => {
            let kind = Kind::Message(fields.require("role")?);
            (kind, required_text(&mut fields, "content")?)
        }
        "reasoning" => {
            let whole = text(&mut fields, "content")?.filter(|text| !text.is_empty());
            let summary = text(&mut fields, "summary")?;
            (Kind::Reasoning, whole.or(summary).unwrap_or_default())
        }
        "function_call" | "custom_tool_call" => {
            let tool = ToolName {
                name: fields.require("name")?,
                namespace: fields.take("namespace")?,
                is_custom,
            };
            let call_id = fields.require("call_id")?;
            let text = fields.require(if is_custom { "input" } else { "arguments" })?;
            (Kind::Call { call_id, tool }, text)
        }
        "function_call_output" | "custom_tool_call_output" => {
            let call_id = fields.require("call_id")?;
            let kind = Kind::CallOutput { call_id, is_custom };
            (kind, required_text(&mut fields, "output")?)
        }
        _ => {
            let problem = format!(
                "an item of type {name:.40} is not supported; brim reads messages, reasoning, \
                 and calls to function and custom tools with their outputs"
            );
            return Err(Error::invalid(&fields.path_of("type"), problem));
        }
    };
    Ok(given(fields.take("id")?, kind, text))
}

fn required_text(fields: &mut Fields, name: &str) -> Result<String, Error> {
    text(fields, name)?.ok_or_else(|| Error::invalid(&fields.path_of(name), "is required"))
}

/// A string, or a list of parts, which are joined as a chat's are.
fn text(fields: &mut Fields, name: &str) -> Result<Option<String>, Error> {
    match fields.rest.get(name) {
        None | Some(Value::Null | Value::String(_)) => fields.take(name),
        Some(Value::Array(_)) => {
            let parts = fields.objects(name, MAX_MESSAGES)?.into_iter().map(part);
            Ok(Some(parts.collect::<Result<Vec<_>, _>>()?.join("\n")))
        }
        Some(_) => Err(Error::invalid(
            &fields.path_of(name),
            "must be a string or a list of parts",
        )),
    }
}

fn part(mut fields: Fields) -> Result<String, Error> {
    match &*fields.require::<String>("type")? {
        "input_text" | "output_text" | "text" | "reasoning_text" | "summary_text" => {
            fields.require("text")
        }
        "refusal" => fields.require("refusal"),
        other => Err(Error::invalid(
            &fields.path,
            format!("a part of type {other:.40} is not supported; this API reads text only"),
        )),
    }
}
