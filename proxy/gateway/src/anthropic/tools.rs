//! `tools` and `tool_choice`, in the form that chat templates take, which is OpenAI's.

use std::collections::HashSet;

use brim_backend::{Error, OutputFormat, Schema};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::openai;

#[derive(Deserialize)]
#[serde(expecting = "an object with a name and an input_schema")]
pub struct RawTool {
    #[serde(rename = "type")]
    kind: Option<String>,
    name: Option<String>,
    description: Option<String>,
    input_schema: Option<Schema>,
    strict: Option<bool>,
    defer_loading: Option<bool>,
}

#[derive(Deserialize)]
#[serde(expecting = r#"an object, such as {"type": "auto"}"#)]
pub struct ToolChoice {
    #[serde(rename = "type")]
    mode: Mode,
    name: Option<String>,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Mode {
    Auto,
    Any,
    Tool,
    None,
}

/// Gives the tools that the model is shown. A deferred one is among them once it is in `loaded`.
pub fn read(
    offered: Vec<RawTool>,
    choice: Option<ToolChoice>,
    loaded: &HashSet<String>,
) -> Result<(Option<Vec<Value>>, OutputFormat), Error> {
    let named = choice.as_ref().and_then(|choice| choice.name.as_ref());
    let is_loaded = |name: &String| loaded.contains(name) || named == Some(name);
    let mut shown = Vec::new();
    for (index, tool) in offered.into_iter().enumerate() {
        let is_shown =
            tool.defer_loading != Some(true) || tool.name.as_ref().is_some_and(is_loaded);
        let function = tool.into_function(index)?;
        shown.extend(is_shown.then_some(function));
    }
    let parallel = (choice.as_ref()).map(|choice| choice.disable_parallel_tool_use != Some(true));
    let choice = choice.map(ToolChoice::translate).transpose()?;
    let format = openai::read_tools(None, &shown, choice, parallel)?;
    // A model that was shown tools would call them, whatever tool_choice says.
    let shown = (!format.tools.is_empty()).then(|| shown.into_iter().map(|tool| tool.0.into()));
    Ok((shown.map(Iterator::collect), format))
}

impl RawTool {
    fn into_function(self, index: usize) -> Result<openai::RawTool, Error> {
        let refuse = |problem: &str| Error::invalid(&format!("tools[{index}]"), problem);
        if let Some(kind) = self.kind.filter(|kind| kind != "custom") {
            return Err(refuse(&format!(
                "a tool of type {kind:.60} is not supported; brim has only tools that the client defines"
            )));
        }
        let schema = (self.input_schema).ok_or_else(|| refuse("needs an input_schema"))?;
        let fields = [
            ("name", self.name.map(Value::from)),
            ("description", self.description.map(Value::from)),
            ("parameters", Some(schema.into())),
            ("strict", self.strict.map(Value::from)),
        ];
        let function: Map<_, _> = (fields.into_iter())
            .filter_map(|(key, value)| Some((key.to_owned(), value?)))
            .collect();
        Ok(openai::RawTool(Map::from_iter([
            ("type".into(), "function".into()),
            ("function".into(), function.into()),
        ])))
    }
}

impl ToolChoice {
    fn translate(self) -> Result<openai::ToolChoice, Error> {
        let choice = match (self.mode, self.name) {
            (Mode::Auto, _) => json!("auto"),
            (Mode::Any, _) => json!("required"),
            (Mode::None, _) => json!("none"),
            (Mode::Tool, Some(name)) => json!({"function": {"name": name}}),
            (Mode::Tool, None) => return Err(Error::invalid("tool_choice.name", "is required")),
        };
        serde_json::from_value(choice).map_err(|error| Error::invalid("tool_choice", error))
    }
}
