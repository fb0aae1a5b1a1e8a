//! Writes a tool's schema as rules for arguments that are not JSON: Qwen3.5's and Gemma 4's.
//!
//! What these syntaxes share with JSON, such as numbers, is left to llguidance.

use std::collections::{HashMap, HashSet};
use std::fmt::Write;

use anyhow::{Result, ensure};
use serde_json::{Map, Value, json};

use super::alternatives::{Alternative, alternatives};
use super::members::{MAX_MEMBERS, Members};
use super::{SCHEMA_WORK, json_rule, literal, strings};
use crate::budget::Budget;
use crate::expansion::list;
use crate::markup::Syntax;
use crate::markup::gemma::QUOTE;
use crate::markup::xml::{FUNCTION, PARAMETER, VALUE_END};
use crate::schema::Level;
use crate::types::Signature;

static ANY_VALUE: Value = Value::Bool(true);
/// A key that the schema does not list.
const OTHER_KEY: &str = r#"/[^\s:,{}\[\]<>"']+( [^\s:,{}\[\]<>"']+)*/"#;
const SCALARS: [&str; 4] = ["null", "boolean", "integer", "number"];
const SCALAR_KEYWORDS: [&str; 7] = [
    "const",
    "enum",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
];
/// They can't be enforced on an object or an array.
const UNENFORCED: [&str; 5] = [
    "const",
    "enum",
    "patternProperties",
    "minProperties",
    "maxProperties",
];

/// One tool, in the syntax of one model.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub number: usize,
    pub signature: &'a Signature,
    pub syntax: Syntax,
}

/// Gives the start rule's body, and after it the rules that it needs. `root` is a rewritten schema.
pub fn rules(call: Call, root: &Value, level: Level, budget: &mut Budget) -> Result<String> {
    let mut writer = Writer {
        call,
        root,
        level,
        budget,
        text: String::new(),
        names: HashMap::new(),
        values: HashMap::new(),
        unwritten: Vec::new(),
        objects: 0,
    };
    let mut each = Vec::new();
    for one in writer.alternatives(root)? {
        if one.types.contains(&"object") {
            each.push(writer.object(&one)?);
        }
    }
    let start = any_of(each)?;
    while let Some((name, schema)) = writer.unwritten.pop() {
        let value = writer.gemma_value(schema)?;
        writeln!(writer.text, "{name}: {value}")?;
    }
    Ok(format!("{start}\n{}", writer.text))
}

struct Writer<'a, 'b> {
    call: Call<'b>,
    root: &'a Value,
    level: Level,
    budget: &'b mut Budget,
    text: String,
    /// Of rules and lexemes, by their bodies.
    names: HashMap<String, String>,
    /// A schema's rule is named before it is written, since it may refer to itself.
    values: HashMap<*const Value, String>,
    unwritten: Vec<(String, &'a Value)>,
    objects: usize,
}

impl<'a> Writer<'a, '_> {
    fn object(&mut self, schema: &Alternative<'a>) -> Result<String> {
        self.check_keywords(schema)?;
        let others = match schema.get("patternProperties") {
            Some(_) => &ANY_VALUE,
            None => schema.get("additionalProperties").unwrap_or(&ANY_VALUE),
        };
        let properties = schema.get("properties").and_then(Value::as_object);
        // Required ones come first.
        let mut seen = HashSet::new();
        let mut keys = schema.required.clone();
        keys.retain(|&key| seen.insert(key));
        let required = keys.len();
        let listed = properties.into_iter().flat_map(Map::keys);
        keys.extend(listed.map(String::as_str).filter(|key| !seen.contains(key)));
        ensure!(
            keys.len() <= MAX_MEMBERS,
            "an object has {} properties; the limit is {MAX_MEMBERS} in this model's syntax for calls",
            keys.len()
        );
        let mut listed = Vec::new();
        for (place, &key) in keys.iter().enumerate() {
            let value = properties.and_then(|all| all.get(key)).unwrap_or(others);
            if place < required || value != false {
                listed.push(self.member(key, &self.key(key)?, value)?);
            }
        }
        let mut other = None;
        if others != false {
            let taken = keys.iter().map(|key| format!(" & ~{}", literal(key)));
            let key = format!("({OTHER_KEY}{})", taken.collect::<String>());
            other = Some(self.member("", &key, others)?);
        }
        let (open, separator, close) = match self.call.syntax {
            Syntax::Xml => ("", "", FUNCTION[1]),
            _ => (r#""{""#, r#"",""#, "}"),
        };
        let members = Members {
            listed,
            required,
            other,
            separator,
            close: &literal(close),
        };
        self.objects += 1;
        let name = format!("{}_{}", self.call.number, self.objects);
        Ok(format!("{open} {}", members.write(&name, &mut self.text)?))
    }

    fn key(&self, key: &str) -> Result<String> {
        let is_plain = |c: char| c.is_alphanumeric() || "_-.$@".contains(c);
        let (can_be_read, spelled) = match self.call.syntax {
            Syntax::Xml => (!key.contains('>') && key.trim() == key, key.into()),
            _ if !key.is_empty() && key.chars().all(is_plain) => (true, key.into()),
            _ => (!key.contains(QUOTE), format!("{QUOTE}{key}{QUOTE}")),
        };
        ensure!(
            can_be_read,
            "this model's syntax for calls can't spell the key {key:.100}"
        );
        Ok(literal(&spelled))
    }

    /// `spelling` is the key as a lexeme's expression.
    fn member(&mut self, key: &str, spelling: &str, schema: &'a Value) -> Result<String> {
        if self.call.syntax != Syntax::Xml {
            let key = self.lexeme(format!(r#"{spelling} ":""#))?;
            return Ok(format!("{key} {}", self.value(schema)));
        }
        let head = self.lexeme(format!(r#""{}" {spelling} ">\n""#, PARAMETER[0]))?;
        Ok(format!(r#"{head} {} "\n""#, self.xml_value(key, schema)?))
    }

    /// With the tag that ends it.
    fn xml_value(&mut self, key: &str, schema: &'a Value) -> Result<String> {
        let (types, end) = (self.call.signature.types(key), literal(VALUE_END));
        if types.is_text() {
            let mut each = Vec::new();
            for one in self.alternatives(schema)? {
                if one.types.contains(&"string") {
                    each.push(self.texts(&one, PARAMETER[1])?);
                }
                each.extend(one.types.contains(&"null").then(|| "/null|None/".into()));
            }
            return self.lexeme(format!("{} {end}", any_of(each)?));
        }
        // Where a text could be a string or another type, only quotes can hold it to its schema.
        if types.has_string() && self.level != Level::Strict {
            return self.lexeme(format!("{} {end}", strings::any_without(PARAMETER[1])));
        }
        let mut whole = json!({"allOf": [schema]});
        if whole.to_string().contains("$ref") {
            whole["$defs"] = self.root["$defs"].clone();
        }
        Ok(format!("{} {end}", self.json(whole)?))
    }

    fn value(&mut self, schema: &'a Value) -> String {
        let next = format!("value{}_{}", self.call.number, self.values.len());
        let name = self.values.entry(schema).or_insert_with(|| {
            self.unwritten.push((next.clone(), schema));
            next
        });
        name.clone()
    }

    fn gemma_value(&mut self, schema: &'a Value) -> Result<String> {
        let mut each = Vec::new();
        for one in self.alternatives(schema)? {
            let scalars: Vec<_> =
                (one.types.iter().filter(|name| SCALARS.contains(name))).collect();
            if !scalars.is_empty() {
                let mut scalar = json!({"type": scalars});
                for keyword in SCALAR_KEYWORDS {
                    if let Some(value) = one.get(keyword) {
                        scalar[keyword] = value.clone();
                    }
                }
                each.push(self.json(scalar)?);
            }
            if one.types.contains(&"string") {
                let (quote, texts) = (literal(QUOTE), self.texts(&one, QUOTE)?);
                each.push(self.lexeme(format!("{quote} {texts} {quote}"))?);
            }
            if one.types.contains(&"array") {
                each.push(self.gemma_array(&one)?);
            }
            if one.types.contains(&"object") {
                each.push(self.object(&one)?);
            }
        }
        any_of(each)
    }

    fn gemma_array(&mut self, schema: &Alternative<'a>) -> Result<String> {
        self.check_keywords(schema)?;
        let first = schema.get("prefixItems").map_or(&[][..], list);
        let others = schema.get("items").unwrap_or(&ANY_VALUE);
        let least = schema.count("minItems").unwrap_or(0);
        let room = (others == false).then_some(first.len() as u64);
        let most = schema.count("maxItems").into_iter().chain(room).min();
        ensure!(
            most.is_none_or(|most| least <= most),
            "minItems is more than the array can hold"
        );
        // These items have a rule each, written from the last. The first of all has no comma.
        let own = (first.len().max(1) as u64).min(most.unwrap_or(u64::MAX));
        let mut rest = String::new();
        if most != Some(own) {
            let (item, least) = (self.value(others), least.saturating_sub(own));
            let most = most.map(|most| (most - own).to_string());
            rest = format!(r#"("," {item}){{{least},{}}}"#, most.unwrap_or_default());
        }
        for place in (0..own).rev() {
            let item = self.value(first.get(place as usize).unwrap_or(others));
            let comma = if place > 0 { r#"",""# } else { "" };
            let optional = if place < least { "" } else { "?" };
            rest = self.named("rule", format!("{comma} {item} {rest}"))? + optional;
        }
        Ok(format!(r#""[" {rest} "]""#))
    }

    fn check_keywords(&self, schema: &Alternative) -> Result<()> {
        for keyword in UNENFORCED {
            ensure!(
                self.level != Level::Strict || schema.get(keyword).is_none(),
                "this model's syntax for calls can't hold an object or an array to {keyword}"
            );
        }
        Ok(())
    }

    fn alternatives(&mut self, schema: &'a Value) -> Result<Vec<Alternative<'a>>> {
        alternatives(schema, self.root, self.level, self.budget)
    }

    fn texts(&mut self, schema: &Alternative, end: &str) -> Result<String> {
        let texts = strings::texts(schema, end, self.level)?;
        self.budget.spend(texts.len() / 32)?;
        Ok(texts)
    }

    fn json(&mut self, schema: Value) -> Result<String> {
        let rule = json_rule(schema, self.level);
        if !self.names.contains_key(&rule) {
            self.budget.spend(SCHEMA_WORK)?;
        }
        self.named("rule", rule)
    }

    fn lexeme(&mut self, body: String) -> Result<String> {
        self.named("LEXEME", body)
    }

    fn named(&mut self, kind: &str, body: String) -> Result<String> {
        self.budget.spend(1 + body.len() / 32)?;
        if let Some(name) = self.names.get(&body) {
            return Ok(name.clone());
        }
        let name = format!("{kind}{}_{}", self.call.number, self.names.len());
        writeln!(self.text, "{name}: {body}")?;
        self.names.insert(body, name.clone());
        Ok(name)
    }
}

fn any_of(each: Vec<String>) -> Result<String> {
    ensure!(!each.is_empty(), "it has a schema that no value can fit");
    Ok(format!("({})", each.join(" | ")))
}
