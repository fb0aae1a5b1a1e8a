//! `response_format`, `tools` and `tool_choice`.

use std::collections::HashSet;

use brim_backend::{Error, OutputFormat, Schema, Tool};
use serde::Deserialize;
use serde_json::{Map, Value};

#[derive(Deserialize)]
#[serde(
    tag = "type",
    rename_all = "snake_case",
    expecting = r#"an object, such as {"type": "json_object"}"#
)]
pub enum ResponseFormat {
    Text,
    /// llama.cpp's clients put a schema here.
    JsonObject {
        schema: Option<Schema>,
    },
    JsonSchema {
        json_schema: Wrapped,
    },
}

#[derive(Deserialize)]
pub struct Wrapped {
    schema: Schema,
}

/// The template gets it as it was sent.
#[derive(Deserialize)]
pub struct RawTool(pub Map<String, Value>);

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = r#"must be none, auto, required, or {"type": "function", "function": {"name": ...}}"#
)]
pub enum ToolChoice {
    Mode(Mode),
    Named { function: Name },
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    None,
    Auto,
    Required,
}

#[derive(Deserialize)]
pub struct Name {
    name: String,
}

pub fn read(
    format: Option<ResponseFormat>,
    raw: &[RawTool],
    choice: Option<ToolChoice>,
    parallel: Option<bool>,
) -> Result<OutputFormat, Error> {
    let mut names = HashSet::new();
    let read_tool = |(index, raw): (usize, &RawTool)| {
        let tool = raw
            .read()
            .map_err(|problem| Error::invalid(&format!("tools[{index}]"), problem))?;
        match names.insert(tool.name.clone()) {
            true => Ok(tool),
            false => Err(Error::invalid("tools", format!("has {} twice", tool.name))),
        }
    };
    let mut output = OutputFormat {
        schema: match format {
            None | Some(ResponseFormat::Text) => None,
            Some(ResponseFormat::JsonObject { schema }) => {
                Some(schema.unwrap_or(of_object(Schema::new())))
            }
            Some(ResponseFormat::JsonSchema { json_schema }) => Some(json_schema.schema),
        },
        tools: raw
            .iter()
            .enumerate()
            .map(read_tool)
            .collect::<Result<_, _>>()?,
        must_call: false,
        at_most_one_call: parallel == Some(false),
    };
    match choice {
        None | Some(ToolChoice::Mode(Mode::Auto)) => {}
        Some(ToolChoice::Mode(Mode::None)) => output.tools.clear(),
        Some(ToolChoice::Mode(Mode::Required)) => output.must_call = true,
        Some(ToolChoice::Named { function }) => {
            output.tools.retain(|tool| tool.name == function.name);
            if output.tools.is_empty() {
                let problem = format!("asks for {:.128}, which is not in tools", function.name);
                return Err(Error::invalid("tool_choice", problem));
            }
            (output.must_call, output.at_most_one_call) = (true, true);
        }
    }
    if output.must_call && output.tools.is_empty() {
        let problem = "is required, but there are no tools";
        return Err(Error::invalid("tool_choice", problem));
    }
    Ok(output)
}

impl RawTool {
    fn read(&self) -> Result<Tool, &'static str> {
        let function = self
            .0
            .get("function")
            .filter(|_| self.0.get("type").is_none_or(|kind| kind == "function"));
        let function = function
            .ok_or(r#"must be {"type": "function", "function": {...}}; brim has no other tools"#)?;
        let is_plain = |name: &&str| {
            (1..=128).contains(&name.len())
                && name
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || b"_-.:/".contains(&byte))
        };
        let name = function["name"]
            .as_str()
            .filter(is_plain)
            .ok_or("needs a name of 1 to 128 letters, digits and _-.:/")?;
        let parameters = match &function["parameters"] {
            Value::Object(schema) if schema.get("type").is_some_and(|kind| kind != "object") => {
                return Err(r#"its parameters must have "type": "object""#);
            }
            Value::Object(schema) => schema.clone(),
            Value::Null => Schema::from_iter([("additionalProperties".into(), false.into())]),
            _ => return Err("its parameters must be a JSON schema"),
        };
        Ok(Tool {
            name: name.into(),
            parameters: of_object(closed(parameters)),
            strict: function["strict"] == true,
        })
    }
}

fn of_object(mut schema: Schema) -> Schema {
    schema.insert("type".into(), "object".into());
    schema
}

/// A function takes the arguments that it lists. Left open, a weak model invents more without end.
fn closed(mut schema: Schema) -> Schema {
    let may_add_more = [
        "allOf",
        "anyOf",
        "oneOf",
        "$ref",
        "patternProperties",
        "minProperties",
    ]
    .iter()
    .any(|keyword| schema.contains_key(*keyword));
    let required = schema.get("required").and_then(Value::as_array);
    let lists_all = schema.get("properties").is_some_and(|listed| {
        let is_listed = |name: &Value| name.as_str().and_then(|name| listed.get(name)).is_some();
        required.into_iter().flatten().all(is_listed)
    });
    if lists_all && !may_add_more {
        schema.entry("additionalProperties").or_insert(false.into());
    }
    schema
}
