//! Writes an [`OutputFormat`] as a grammar, in llguidance's dialect of Lark.

mod alternatives;
mod arguments;
mod frame;
mod members;
mod strings;

use std::collections::HashMap;
use std::fmt::Write;

use anyhow::{Result, ensure};
use brim_backend::{Constraint, OutputFormat, Schema, Tool};
use serde_json::{Value, json};

use crate::budget::Budget;
use crate::ebnf;
use crate::markup::Syntax;
use crate::pattern::{self, Span};
use crate::references::References;
use crate::schema::{self, Level};
use crate::types::Signature;
pub use frame::Framing;
use members::{MAX_MEMBERS, Members};

/// The work of starting on a schema, however small it is.
const SCHEMA_WORK: usize = 20;

/// Whether to use a part of a tool that is not strict, given as a grammar. If not, a looser one is tried.
pub type Filter<'a> = &'a dyn Fn(&str) -> bool;

/// Fails only for the constraint or for a strict tool.
pub fn grammar(output: &OutputFormat, framing: Framing, filter: Filter) -> Result<String> {
    let mut writer = Writer {
        text: frame::rules(output, framing),
        budget: Budget::default(),
        rules: HashMap::new(),
        filter,
    };
    if let Some(constraint) = &output.constraint {
        let answer = writer.constraint(constraint)?;
        writeln!(writer.text, "answer: {answer}")?;
    }
    // Strict tools have the first claim on the budget.
    let mut tools: Vec<_> = output.tools.iter().enumerate().collect();
    tools.sort_by_key(|(_, tool)| !tool.strict);
    for (number, tool) in tools {
        let arguments = match framing.markup.calls.syntax {
            syntax @ (Syntax::Xml | Syntax::Gemma) => writer.in_syntax(syntax, number, tool),
            _ if tool.strict => writer.strict(&tool.parameters),
            _ => writer.arguments(number, tool),
        };
        let arguments = arguments.map_err(|error| anyhow::anyhow!("in {}, {error}", tool.name))?;
        writeln!(writer.text, "arguments{number}: {arguments}")?;
    }
    Ok(writer.text)
}

struct Writer<'a> {
    text: String,
    budget: Budget,
    /// The name of the rule for each schema so far, or `None` if the filter refused it.
    rules: HashMap<String, Option<String>>,
    filter: Filter<'a>,
}

impl Writer<'_> {
    fn constraint(&mut self, constraint: &Constraint) -> Result<String> {
        match constraint {
            Constraint::Json(schema) => self.strict(schema),
            Constraint::Regex(text) => Ok(pattern::as_lark(&pattern::check(
                text,
                Span::Whole,
                &mut self.budget,
            )?)),
            Constraint::Choice(choices) => {
                ensure!(!choices.is_empty(), "it has no choices");
                self.budget.spend(choices.len())?;
                let each: Vec<_> = choices.iter().map(|choice| literal(choice)).collect();
                writeln!(self.text, "CHOICE: {}", each.join(" | "))?;
                Ok("CHOICE".into())
            }
            Constraint::Grammar(text) => ebnf::as_lark(text, &mut self.budget),
        }
    }

    fn strict(&mut self, schema: &Schema) -> Result<String> {
        let root = Value::Object(schema.clone());
        let references = References::new(&root);
        let schema = schema::rewrite(&root, &references, Level::Strict, &mut self.budget)?;
        Ok(json_rule(schema, Level::Strict))
    }

    /// For arguments that are not JSON. A tool that is not strict is loosened as a whole.
    fn in_syntax(&mut self, syntax: Syntax, number: usize, tool: &Tool) -> Result<String> {
        let root = Value::Object(tool.parameters.clone());
        let references = References::new(&root);
        let call = arguments::Call {
            number,
            signature: &Signature::of(tool),
            syntax,
        };
        let rules = |level, budget: &mut Budget| {
            let schema = schema::rewrite(&root, &references, level, budget)?;
            arguments::rules(call, &schema, level, budget)
        };
        if tool.strict {
            return rules(Level::Strict, &mut self.budget);
        }
        for level in [Level::Lenient, Level::Shape] {
            if let Ok(rules) = self.budget.with_half(|half| rules(level, half))
                && (self.filter)(&format!("start: {rules}"))
            {
                return Ok(rules);
            }
        }
        arguments::rules(call, &true.into(), Level::Shape, &mut Budget::default())
    }

    /// For a tool that is not strict. Where it lists all of its arguments, they can come in any order.
    fn arguments(&mut self, tool_number: usize, tool: &Tool) -> Result<String> {
        let root = Value::Object(tool.parameters.clone());
        let references = References::new(&root);
        let Some(arguments) = listed_arguments(&root) else {
            return self.loose(&root, &references, json!({"type": "object"}));
        };
        let mut listed = Vec::new();
        for (name, schema, _) in &arguments {
            let (name, value) = (quoted(name), self.loose(schema, &references, json!({}))?);
            listed.push(format!("{name} /: ?/ {value}"));
        }
        let members = Members {
            listed,
            required: arguments.iter().filter(|one| one.2).count(),
            other: None,
            separator: "/, ?/",
            close: r#""}""#,
        };
        let members = members.write(&tool_number.to_string(), &mut self.text)?;
        Ok(format!(r#""{{" {members}"#))
    }

    /// Names a rule that enforces as much of the schema as can be, or else `fallback`.
    fn loose<'a>(
        &mut self,
        schema: &'a Value,
        references: &References<'a>,
        fallback: Value,
    ) -> Result<String> {
        for level in [Level::Lenient, Level::Shape] {
            let rewrite = |half: &mut _| schema::rewrite(schema, references, level, half);
            let Ok(rewritten) = self.budget.with_half(rewrite) else {
                continue;
            };
            let rule = json_rule(rewritten, level);
            if !self.rules.contains_key(&rule) {
                let is_usable = self.budget.spend(SCHEMA_WORK).is_ok()
                    && (self.filter)(&format!("start: {rule}"));
                let name = is_usable.then(|| self.add(&rule)).transpose()?;
                self.rules.insert(rule.clone(), name);
            }
            if let Some(name) = &self.rules[&rule] {
                return Ok(name.clone());
            }
        }
        let rule = json_rule(fallback, Level::Shape);
        if let Some(Some(name)) = self.rules.get(&rule) {
            return Ok(name.clone());
        }
        let name = self.add(&rule)?;
        self.rules.insert(rule, Some(name.clone()));
        Ok(name)
    }

    fn add(&mut self, rule: &str) -> Result<String> {
        let name = format!("value{}", self.rules.len());
        writeln!(self.text, "{name}: {rule}")?;
        Ok(name)
    }
}

/// Each one's name and schema, and whether it is required. `None` unless the list is the whole schema.
fn listed_arguments(root: &Value) -> Option<Vec<(&String, &Value, bool)>> {
    const MORE: [&str; 9] = [
        "$ref",
        "allOf",
        "anyOf",
        "oneOf",
        "const",
        "enum",
        "patternProperties",
        "minProperties",
        "maxProperties",
    ];
    let properties = root["properties"].as_object()?;
    let required = root["required"].as_array().map_or(&[][..], Vec::as_slice);
    let is_listed = |name: &Value| {
        name.as_str()
            .is_some_and(|name| properties.contains_key(name))
    };
    let is_whole = (1..=MAX_MEMBERS).contains(&properties.len())
        && properties.keys().all(|name| name.len() <= 128)
        && root["additionalProperties"] == false
        && required.iter().all(is_listed)
        && MORE.iter().all(|keyword| root.get(keyword).is_none());
    if !is_whole {
        return None;
    }
    let is_required = |name: &String| required.iter().any(|one| one == name);
    let mut arguments: Vec<_> = (properties.iter())
        .map(|(name, schema)| (name, schema, is_required(name)))
        .filter(|&(_, schema, is_required)| is_required || !schema::is_never(schema))
        .collect();
    arguments.sort_by_key(|argument| !argument.2);
    (!arguments.is_empty()).then_some(arguments)
}

/// Allows no free white space, since a model can write that for ever.
fn json_rule(mut schema: Value, level: Level) -> String {
    let is_loose = level != Level::Strict;
    schema["x-guidance"] = json!({
        "whitespace_flexible": false,
        "item_separator": ", ?",
        "key_separator": ": ?",
        "lenient": is_loose,
        "coerce_one_of": is_loose,
        "json_allow_general_unicode_escapes": is_loose,
    });
    format!("%json {schema}")
}

fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}

/// The text as a JSON string.
fn quoted(text: &str) -> String {
    literal(&Value::from(text).to_string())
}
