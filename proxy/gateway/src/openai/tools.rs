//! `response_format`, `tools` and `tool_choice`.

use std::collections::HashSet;

use brim_backend::{Constraint, Error, OutputFormat, Schema, Tool};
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
    schema: Option<Schema>,
}

/// The template gets it as it was sent.
#[derive(Deserialize)]
pub struct RawTool(pub Map<String, Value>);

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = r#"must be none, auto, required, {"type": "function", "function": {"name": ...}} or {"type": "allowed_tools", "allowed_tools": {"mode": ..., "tools": [...]}}; brim has only function tools"#
)]
pub enum ToolChoice {
    Mode(Mode),
    Named(Named),
    Allowed { allowed_tools: Allowed },
}

#[derive(Deserialize)]
pub struct Allowed {
    mode: Mode,
    tools: Vec<Named>,
}

#[derive(Deserialize)]
pub struct Named {
    function: Name,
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
        constraint: match format {
            None | Some(ResponseFormat::Text) => None,
            Some(
                ResponseFormat::JsonObject { schema }
                | ResponseFormat::JsonSchema {
                    json_schema: Wrapped { schema },
                },
            ) => Some(Constraint::Json(schema.unwrap_or_else(any_object))),
        },
        tools: raw
            .iter()
            .enumerate()
            .map(read_tool)
            .collect::<Result<_, _>>()?,
        at_most_one_call: parallel == Some(false),
        ..OutputFormat::default()
    };
    let mode = match choice {
        None => Mode::Auto,
        Some(ToolChoice::Mode(mode)) => mode,
        Some(ToolChoice::Named(named)) => {
            keep_only(&[named], &mut output)?;
            output.at_most_one_call = true;
            Mode::Required
        }
        Some(ToolChoice::Allowed { allowed_tools }) => {
            keep_only(&allowed_tools.tools, &mut output)?;
            allowed_tools.mode
        }
    };
    match mode {
        Mode::Auto => {}
        Mode::None => (output.tools, output.shows_other_tools) = (Vec::new(), false),
        Mode::Required => output.must_call = true,
    }
    if output.must_call && output.tools.is_empty() {
        let problem = "is required, but there are no tools";
        return Err(Error::invalid("tool_choice", problem));
    }
    Ok(output)
}

fn keep_only(allowed: &[Named], output: &mut OutputFormat) -> Result<(), Error> {
    let known: HashSet<_> = output.tools.iter().map(|tool| &tool.name).collect();
    let names = allowed.iter().map(|named| &named.function.name);
    if let Some(name) = names.clone().find(|name| !known.contains(name)) {
        let problem = format!("asks for {name:.128}, which is not in tools");
        return Err(Error::invalid("tool_choice", problem));
    }
    let (names, count): (HashSet<_>, _) = (names.collect(), known.len());
    output.tools.retain(|tool| names.contains(&tool.name));
    output.shows_other_tools = (1..count).contains(&output.tools.len());
    Ok(())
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
        // As OpenAI does. Any other value, such as "dict", is taken to mean an object.
        let is_other_type = |kind: &Value| {
            let others = ["array", "string", "number", "integer", "boolean"];
            others.iter().any(|other| kind == other)
        };
        let parameters = match &function["parameters"] {
            Value::Object(schema) if schema.get("type").is_some_and(is_other_type) => {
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

pub fn any_object() -> Schema {
    of_object(Schema::new())
}

fn of_object(mut schema: Schema) -> Schema {
    schema.shift_remove("nullable");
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
        "if",
        "dependencies",
        "dependentSchemas",
        "propertyNames",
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
