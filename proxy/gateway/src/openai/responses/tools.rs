//! `tools` and `tool_choice`. The model sees every tool as a chat's function.

use std::collections::HashMap;

use brim_backend::{Error, MAX_TOOLS};
use serde_json::{Value, json};

use super::fields::Fields;
use super::item::ToolName;

/// The client's name for each function that the model sees.
pub type ToolNames = HashMap<String, ToolName>;

#[derive(Default)]
pub struct Tools {
    pub functions: Vec<Value>,
    /// Where each function is in the body.
    pub paths: Vec<String>,
    pub names: ToolNames,
    /// Those that the model is offered, as they were sent.
    pub offered: Vec<Value>,
}

struct Namespace {
    name: String,
    description: Option<String>,
}

impl Tools {
    /// Adds to `ignored` the fields that it accepts but can't honour.
    pub fn read(body: &mut Fields, ignored: &mut Vec<String>) -> Result<Self, Error> {
        let mut tools = Self::default();
        for mut tool in body.objects("tools", MAX_TOOLS)? {
            let sent = tool.rest.clone();
            match &*tool.require::<String>("type")? {
                // Codex offers it by default, and a model is free never to search.
                kind if kind.starts_with("web_search") => {
                    ignored.push(tool.path);
                    continue;
                }
                "namespace" => {
                    let namespace = Namespace {
                        name: tool.require("name")?,
                        description: tool.take("description")?,
                    };
                    for mut inner in tool.objects("tools", MAX_TOOLS)? {
                        let kind: String = inner.require("type")?;
                        tools.add(&kind, inner, Some(&namespace), ignored)?;
                    }
                }
                kind => tools.add(kind, tool, None, ignored)?,
            }
            tools.offered.push(sent.into());
        }
        Ok(tools)
    }

    fn add(
        &mut self,
        kind: &str,
        mut tool: Fields,
        namespace: Option<&Namespace>,
        ignored: &mut Vec<String>,
    ) -> Result<(), Error> {
        if self.functions.len() == MAX_TOOLS {
            let problem = format!("is over the limit of {MAX_TOOLS}, with those in namespaces");
            return Err(Error::invalid("tools", problem));
        }
        let name = read_name(kind, &mut tool, namespace.map(|outer| outer.name.clone()))?;
        // Once, since a long one would otherwise fill the prompt.
        let is_first = |outer: &&Namespace| {
            let mut known = self.names.values();
            !known.any(|known| known.namespace.as_ref() == Some(&outer.name))
        };
        let of_namespace = namespace.filter(is_first);
        let mut about = Vec::from_iter(of_namespace.and_then(|outer| outer.description.clone()));
        about.extend(tool.take("description")?);
        let parameters = if name.is_custom {
            let mut format = tool.object("format")?;
            if let Some(grammar) = format.take::<String>("definition")? {
                let syntax: String = format.require("syntax")?;
                about.push(format!(
                    "`input` must match this {syntax} grammar:\n{grammar}"
                ));
                ignored.push(format.path);
            }
            let input = json!({"input": {"type": "string"}});
            Some(json!({"type": "object", "properties": input, "required": ["input"]}))
        } else {
            tool.value("parameters")
        };
        let mut function = json!({"name": name.flat(), "description": about.join("\n\n")});
        if let Some(parameters) = parameters {
            function["parameters"] = parameters;
        }
        if tool.take("strict")? == Some(true) {
            function["strict"] = true.into();
        }
        (self.functions).push(json!({"type": "function", "function": function}));
        self.paths.push(tool.path);
        self.names.insert(name.flat(), name);
        Ok(())
    }
}

fn read_name(kind: &str, tool: &mut Fields, namespace: Option<String>) -> Result<ToolName, Error> {
    if !matches!(kind, "function" | "custom") {
        let problem = format!(
            "a tool of type {kind:.40} is not supported; brim has function and custom tools"
        );
        return Err(Error::invalid(&tool.path_of("type"), problem));
    }
    let name = ToolName {
        name: tool.require("name")?,
        namespace,
        is_custom: kind == "custom",
    };
    // Checked here as well as by the chat's reader, since a namespace's name is copied to each tool.
    match name.flat().len() {
        ..=128 => Ok(name),
        _ => Err(Error::invalid(
            &tool.path_of("name"),
            "is over the limit of 128 bytes, with its namespace",
        )),
    }
}

/// `tool_choice`, in a chat's shape.
pub fn choice(sent: Value) -> Result<Value, Error> {
    let mut choice = match sent {
        Value::String(ref mode) if matches!(&**mode, "none" | "auto" | "required") => {
            return Ok(sent);
        }
        Value::Object(_) => Fields::new("tool_choice".into(), sent)?,
        _ => {
            let problem = "must be none, auto, required, or an object that names tools";
            return Err(Error::invalid("tool_choice", problem));
        }
    };
    if (choice.rest.get("type")).is_none_or(|kind| kind != "allowed_tools") {
        return named(choice);
    }
    let mode: String = choice.require("mode")?;
    if !matches!(&*mode, "none" | "auto" | "required") {
        let problem = format!("must be auto or required, not {mode:.40}");
        return Err(Error::invalid("tool_choice.mode", problem));
    }
    let tools = choice.objects("tools", MAX_TOOLS)?.into_iter().map(named);
    let tools: Value = tools.collect::<Result<_, _>>()?;
    Ok(json!({"allowed_tools": {"mode": mode, "tools": tools}}))
}

fn named(mut tool: Fields) -> Result<Value, Error> {
    let (kind, namespace) = (tool.require::<String>("type")?, tool.take("namespace")?);
    let name = read_name(&kind, &mut tool, namespace)?;
    Ok(json!({"function": {"name": name.flat()}}))
}
