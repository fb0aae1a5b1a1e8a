//! Multiplies out a rewritten schema's `$ref`, `allOf` and `anyOf`, for one value.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::budget::Budget;
use crate::expansion::list;
use crate::schema::{Level, TYPES};
use crate::types::type_name;

/// The second of each pair is for what the first leaves out, so both must come from one schema.
const PAIRS: [[&str; 2]; 2] = [
    ["properties", "additionalProperties"],
    ["prefixItems", "items"],
];

/// One way to fit a schema. The schemas of its properties and items are left as they are.
#[derive(Clone)]
pub struct Alternative<'a> {
    pub types: Vec<&'static str>,
    pub required: Vec<&'a str>,
    pub keywords: BTreeMap<&'a str, &'a Value>,
}

/// `root` is the rewritten schema that `schema` is a part of.
pub fn alternatives<'a>(
    schema: &'a Value,
    root: &'a Value,
    level: Level,
    budget: &mut Budget,
) -> Result<Vec<Alternative<'a>>> {
    let any = Alternative {
        types: TYPES.into(),
        required: Vec::new(),
        keywords: BTreeMap::new(),
    };
    let (mut open, mut whole) = (vec![(any, vec![schema])], Vec::new());
    while let Some((mut one, mut unread)) = open.pop() {
        let Some(schema) = unread.pop() else {
            whole.push(one);
            continue;
        };
        budget.spend(1 + (list(&schema["enum"]).len() + list(&schema["required"]).len()) / 8)?;
        one.add(schema, level)?;
        if one.types.is_empty() {
            continue;
        }
        unread.extend(list(&schema["allOf"]).iter().rev());
        unread.extend((schema["$ref"].as_str()).and_then(|to| root.pointer(to.get(1..)?)));
        ensure!(
            level != Level::Strict || schema.get("oneOf").is_none(),
            "a oneOf's alternatives may overlap; use anyOf"
        );
        let Some(union) = schema.get("anyOf").or(schema.get("oneOf")) else {
            open.push((one, unread));
            continue;
        };
        for choice in list(union).iter().rev() {
            budget.spend((unread.len() + one.required.len()) / 8)?;
            open.push((one.clone(), [&unread[..], &[choice]].concat()));
        }
    }
    Ok(whole)
}

impl<'a> Alternative<'a> {
    pub fn get(&self, keyword: &str) -> Option<&'a Value> {
        self.keywords.get(keyword).copied()
    }

    pub fn count(&self, keyword: &str) -> Option<u64> {
        self.get(keyword)?.as_u64()
    }

    /// The values that it is limited to.
    pub fn values(&self) -> Option<&'a [Value]> {
        match (self.get("const"), self.get("enum").map(list)) {
            (Some(one), Some(all)) if !all.contains(one) => Some(&[]),
            (Some(one), _) => Some(std::slice::from_ref(one)),
            (None, all) => all,
        }
    }

    fn add(&mut self, schema: &'a Value, level: Level) -> Result<()> {
        if schema == false {
            self.types.clear();
        }
        let earlier = self.keywords.clone();
        for (keyword, value) in schema.as_object().into_iter().flatten() {
            match &**keyword {
                "$ref" | "$defs" | "allOf" | "anyOf" | "oneOf" => {}
                "type" => self.narrow(list(value).iter().filter_map(Value::as_str)),
                "required" => (self.required).extend(list(value).iter().filter_map(Value::as_str)),
                keyword => {
                    let pair = PAIRS.into_iter().find(|pair| pair.contains(&keyword));
                    let differs = |other| earlier.get(other).copied() != schema.get(other);
                    let together = pair.unwrap_or([keyword; 2]);
                    if together.iter().any(|other| earlier.contains_key(other)) {
                        ensure!(
                            level != Level::Strict || !together.into_iter().any(differs),
                            "this model's syntax for calls can't combine two schemas' {keyword}"
                        );
                        continue;
                    }
                    self.keywords.insert(keyword, value);
                    if let ("const" | "enum", Some(values)) = (keyword, self.values()) {
                        self.narrow(values.iter().map(type_name));
                    }
                }
            }
        }
        Ok(())
    }

    fn narrow<'n>(&mut self, names: impl Iterator<Item = &'n str> + Clone) {
        let covers = |name, own| name == own || (name, own) == ("number", "integer");
        (self.types).retain(|&own| names.clone().any(|name| covers(name, own)));
    }
}
