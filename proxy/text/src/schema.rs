//! Rewrites a caller's JSON schema as one that llguidance can safely compile.
//!
//! The result has only keywords that are enforced, with values of the right kind. Each `$ref` in it
//! is `#/$defs/` and a number.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use crate::budget::Budget;
use crate::expansion::{self, list};
use crate::pattern::{self, Span};
use crate::references::References;
use crate::size::json_bytes;

/// Levels of schemas, with each `$ref` followed.
pub const MAX_DEPTH: usize = 1000;
/// llguidance works in 64-bit integers, and recurses without end at their limits.
const MAX_NUMBER: f64 = 9e18;
/// A bound past `MAX_NUMBER` is narrowed to this.
const WIDEST_BOUND: f64 = 1e17;
const MAX_COUNT: f64 = 1e9;
/// For the digits of `multipleOf`. The matcher may have to visit each remainder.
const MAX_DIVISOR: u64 = 10_000;

pub const TYPES: [&str; 7] = [
    "null", "boolean", "integer", "number", "string", "array", "object",
];
const FORMATS: [&str; 10] = [
    "date",
    "time",
    "date-time",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uri",
    "uuid",
];
/// Any string has these formats.
const FREE_FORMATS: [&str; 3] = ["binary", "password", "path"];
const UNENFORCED: [&str; 14] = [
    "not",
    "if",
    "contains",
    "minContains",
    "maxContains",
    "uniqueItems",
    "unevaluatedItems",
    "propertyNames",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedProperties",
    "$dynamicRef",
    "$recursiveRef",
];

/// How much of a schema is enforced.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Level {
    /// All of it, or it is refused.
    Strict,
    /// Each keyword that can be.
    Lenient,
    /// Its types, properties and items, with nothing that could contradict them.
    Shape,
}

/// `schema` is the root of `references`, or a part of it.
pub fn rewrite<'a>(
    schema: &'a Value,
    references: &References<'a>,
    level: Level,
    budget: &mut Budget,
) -> Result<Value> {
    let mut rewriter = Rewriter {
        references,
        level,
        budget,
        numbers: HashMap::new(),
        definitions: Vec::new(),
    };
    let schema = rewriter.schema(schema, references.root, 0)?;
    let definitions = rewriter.definitions;
    expansion::check(&schema, &definitions, budget)?;
    let numbered = definitions.into_iter().enumerate();
    let definitions: Map<_, _> = numbered.map(|(at, one)| (at.to_string(), one)).collect();
    Ok(json!({"allOf": [schema], "$defs": definitions}))
}

/// Zod writes `false` as `{"not": {}}`.
pub fn is_never(schema: &Value) -> bool {
    schema == false || schema["not"].as_object().is_some_and(Map::is_empty)
}

struct Rewriter<'a, 'b> {
    references: &'b References<'a>,
    level: Level,
    budget: &'b mut Budget,
    /// Where each schema that was referred to is in `definitions`.
    numbers: HashMap<*const Value, usize>,
    definitions: Vec<Value>,
}

impl<'a> Rewriter<'a, '_> {
    fn schema(&mut self, schema: &'a Value, scope: &'a Value, depth: usize) -> Result<Value> {
        ensure!(
            depth <= MAX_DEPTH,
            "it is over the limit of {MAX_DEPTH} levels deep, with each $ref followed"
        );
        let keywords = match schema {
            _ if is_never(schema) => return Ok(false.into()),
            Value::Object(keywords) => keywords,
            Value::Bool(_) => return Ok(schema.clone()),
            _ if self.level == Level::Strict => bail!("a schema must be an object or a boolean"),
            _ => return Ok(true.into()),
        };
        self.budget.spend(1 + keywords.len() / 8)?;
        let has_scope = schema["$id"]
            .as_str()
            .is_some_and(|id| !id.starts_with('#'));
        let scope = if has_scope { schema } else { scope };
        let mut kept = Map::new();
        for (keyword, value) in keywords {
            if self.level == Level::Shape && !gives_shape(keyword, keywords) {
                continue;
            }
            match self.keyword(keyword, value, scope, depth + 1) {
                Ok(value) => kept.extend(value.map(|value| (keyword.clone(), value))),
                Err(error) if self.level == Level::Strict => return Err(error),
                Err(_) => {}
            }
        }
        tidy(&mut kept, keywords);
        if self.level == Level::Strict && !kept.contains_key("anyOf") {
            self.open_tagged_union(&schema["oneOf"], scope, &mut kept)?;
        }
        // OpenAPI's way to allow null.
        Ok(
            match schema["nullable"] == true && self.level != Level::Strict {
                true => json!({"anyOf": [kept, {"type": "null"}]}),
                false => kept.into(),
            },
        )
    }

    /// Objects that each have their own value of one property can't overlap, so their `oneOf` is an
    /// `anyOf`. llguidance doesn't look behind a `$ref` to see that, and Pydantic puts each there.
    fn open_tagged_union(
        &mut self,
        union: &'a Value,
        scope: &'a Value,
        kept: &mut Map<String, Value>,
    ) -> Result<()> {
        let resolve = |one: &'a Value| {
            let found = one["$ref"]
                .as_str()
                .and_then(|to| self.references.find(to, scope));
            found.map_or(one, |(target, _)| target)
        };
        let objects: Vec<_> = list(union).iter().map(resolve).collect();
        let first = objects
            .first()
            .and_then(|one| one["properties"].as_object());
        for tag in first.into_iter().flat_map(Map::keys) {
            let mut seen = HashSet::new();
            let is_distinct = objects.iter().all(|object| {
                let property = &object["properties"][tag];
                let values =
                    (property.get("const")).map_or(list(&property["enum"]), std::slice::from_ref);
                let is_new =
                    |value: &'a Value| (value.is_string() || value.is_i64()) && seen.insert(value);
                object["type"] == "object" && !values.is_empty() && values.iter().all(is_new)
            });
            self.budget.spend(1 + seen.len() / 4)?;
            if is_distinct && let Some(Value::Array(mut alternatives)) = kept.shift_remove("oneOf")
            {
                for (alternative, object) in alternatives.iter_mut().zip(&objects) {
                    let required = list(&object["required"]);
                    self.budget.spend(required.len() / 32)?;
                    // A tag that has a default must be written all the same.
                    if !required.iter().any(|name| name == tag) {
                        *alternative = json!({"allOf": [alternative.take()], "required": [tag]});
                    }
                }
                kept.insert("anyOf".into(), alternatives.into());
                break;
            }
        }
        Ok(())
    }

    /// `None` for a keyword that constrains nothing.
    fn keyword(
        &mut self,
        keyword: &str,
        value: &'a Value,
        scope: &'a Value,
        depth: usize,
    ) -> Result<Option<Value>> {
        Ok(Some(match (keyword, value) {
            ("$ref", Value::String(reference)) => self.reference(reference, scope, depth)?,
            ("properties" | "patternProperties", Value::Object(properties)) => {
                let mut kept = Map::new();
                for (name, schema) in properties {
                    self.budget.spend(1 + name.len() / 32)?;
                    let name = match keyword {
                        "properties" => name.clone(),
                        _ => pattern::check(name, Span::Anywhere, self.budget)?,
                    };
                    kept.insert(name, self.schema(schema, scope, depth)?);
                }
                kept.into()
            }
            ("allOf" | "anyOf" | "oneOf" | "prefixItems" | "items", Value::Array(schemas)) => {
                self.budget.spend(schemas.len() / 4)?;
                let each = |schema| self.schema(schema, scope, depth);
                schemas.iter().map(each).collect::<Result<_>>()?
            }
            ("items" | "additionalItems" | "additionalProperties", _) => {
                self.schema(value, scope, depth)?
            }
            ("pattern", Value::String(text)) => {
                pattern::check(text, Span::Anywhere, self.budget)?.into()
            }
            ("const", _) | ("enum" | "required", Value::Array(_)) => {
                self.budget.spend(json_bytes(value) / 32)?;
                check_literal(keyword, value)?;
                value.clone()
            }
            _ => return plain_keyword(keyword, value, self.level),
        }))
    }

    fn reference(&mut self, reference: &str, scope: &'a Value, depth: usize) -> Result<Value> {
        self.budget.spend(reference.len() / 32)?;
        let (schema, scope) = (self.references.find(reference, scope))
            .with_context(|| format!("$ref {reference:.200} is not in the schema"))?;
        let next = self.definitions.len();
        let number = *self.numbers.entry(schema).or_insert(next);
        if number == next {
            self.definitions.push(true.into());
            self.definitions[number] = self.schema(schema, scope, depth)?;
        }
        Ok(format!("#/$defs/{number}").into())
    }
}

/// A keyword that holds no schema and no pattern.
fn plain_keyword(keyword: &str, value: &Value, level: Level) -> Result<Option<Value>> {
    let number = value.as_f64();
    let kept = match keyword {
        "type" => {
            let names = (value.as_array()).map_or(std::slice::from_ref(value), Vec::as_slice);
            let is_known = |name: &Value| TYPES.iter().any(|known| name == known);
            let once = TYPES
                .into_iter()
                .filter(|known| names.iter().any(|name| name == known));
            (!names.is_empty() && names.iter().all(is_known)).then(|| once.collect())
        }
        "format" => (value.as_str().filter(|name| name.len() <= 64)).map(Value::from),
        "minLength" | "minItems" | "minProperties" | "maxLength" | "maxItems" | "maxProperties" => {
            let count = number.filter(|count| *count >= 0.0 && count.fract() == 0.0);
            let count = count.filter(|count| *count <= MAX_COUNT || keyword.starts_with("max"));
            count.map(|count| (count.min(MAX_COUNT) as u64).into())
        }
        "exclusiveMinimum" | "exclusiveMaximum" if value.is_boolean() => Some(value.clone()),
        "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" => match number {
            Some(bound) if bound.abs() < MAX_NUMBER => Some(value.clone()),
            Some(bound)
                if (bound < 0.0) == keyword.ends_with("inimum") && level == Level::Strict =>
            {
                Some(WIDEST_BOUND.copysign(bound).into())
            }
            _ => None,
        },
        "multipleOf" => {
            let text = number.unwrap_or_default().to_string().replace('.', "");
            let is_small = |digits: u64| (1..=MAX_DIVISOR).contains(&digits) && text.len() <= 8;
            ensure!(
                text.parse().is_ok_and(is_small),
                "multipleOf must be a number whose digits make 1 to {MAX_DIVISOR}, to at most 7 decimal places"
            );
            Some(value.clone())
        }
        "uniqueItems" if value == false => return Ok(None),
        "propertyNames" if *value == json!({"type": "string"}) => return Ok(None),
        _ if UNENFORCED.contains(&keyword) => bail!("brim can't enforce the keyword {keyword}"),
        // These have a value of the wrong kind.
        "$ref" | "properties" | "patternProperties" | "allOf" | "anyOf" | "oneOf"
        | "prefixItems" | "pattern" | "enum" | "required" => None,
        _ => return Ok(None),
    };
    match kept {
        None => bail!("{keyword} can't be {:.100}", value.to_string()),
        kept => Ok(kept),
    }
}

fn check_literal(keyword: &str, value: &Value) -> Result<()> {
    let mut unread = vec![value];
    while let Some(part) = unread.pop() {
        let is_wrong = match keyword {
            "required" => !part.is_string() && !std::ptr::eq(part, value),
            _ => part
                .as_f64()
                .is_some_and(|number| number.abs() >= MAX_NUMBER),
        };
        ensure!(!is_wrong, "{keyword} can't hold {:.100}", part.to_string());
        unread.extend(part.as_array().into_iter().flatten());
        unread.extend(part.as_object().into_iter().flat_map(Map::values));
    }
    Ok(())
}

fn gives_shape(keyword: &str, keywords: &Map<String, Value>) -> bool {
    const OWN: [&str; 4] = ["type", "properties", "required", "items"];
    let has = |keyword: &&str| keywords.contains_key(*keyword);
    match OWN.iter().any(has) {
        true => OWN.contains(&keyword),
        false => ["$ref", "anyOf", "oneOf"].into_iter().find(has) == Some(keyword),
    }
}

fn tidy(kept: &mut Map<String, Value>, original: &Map<String, Value>) {
    // With its list dropped, "all the others" would mean all of them.
    for (list, others) in [
        ("properties", "additionalProperties"),
        ("patternProperties", "additionalProperties"),
        ("prefixItems", "items"),
    ] {
        if original.contains_key(list) && !kept.contains_key(list) {
            kept.shift_remove(others);
        }
    }
    // Zod gives each format of its own as a pattern too.
    if let Some(format) = kept.get("format").and_then(Value::as_str)
        && (FREE_FORMATS.contains(&format)
            || kept.contains_key("pattern") && !FORMATS.contains(&format))
    {
        kept.shift_remove("format");
    }
    // Before draft 2020-12, a tuple was a list under `items`.
    let others = kept.shift_remove("additionalItems");
    if kept.get("items").is_some_and(Value::is_array) {
        let tuple = kept.insert("items".into(), others.unwrap_or(true.into()));
        kept.extend(tuple.map(|tuple| ("prefixItems".to_owned(), tuple)));
    }
}
