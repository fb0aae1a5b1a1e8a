//! Measures what a rewritten schema grows to inside llguidance.
//!
//! Where a value must fit several schemas at once, llguidance copies out their `$ref`s and
//! multiplies out their alternatives. This takes the same steps but builds nothing, so it can stop.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use serde_json::{Map, Value};

use crate::budget::Budget;
use crate::pattern;
use crate::schema::MAX_DEPTH;
use crate::size::json_bytes;

/// In one object. OpenAI allows as many in a whole schema.
const MAX_PROPERTIES: usize = 5000;
/// The optional properties and alternatives open at one place. A mask takes time by their square.
const MAX_BREADTH: usize = 1000;
const APPLICATORS: [&str; 4] = ["$ref", "allOf", "anyOf", "oneOf"];

pub fn check(schema: &Value, definitions: &[Value], budget: &mut Budget) -> Result<()> {
    check_ends(definitions, budget)?;
    let mut walk = Walk {
        definitions,
        breadths: vec![1; definitions.len()],
        budget,
    };
    // A definition comes before those that it refers to.
    for (number, definition) in definitions.iter().enumerate().rev() {
        walk.breadths[number] = walk.value(vec![definition], 0)?;
    }
    walk.value(vec![schema], 0).map(drop)
}

struct Walk<'a> {
    definitions: &'a [Value],
    breadths: Vec<usize>,
    budget: &'a mut Budget,
}

/// Schemas that one value must all fit.
#[derive(Clone, Default)]
struct Intersection<'a> {
    unread: Vec<&'a Value>,
    /// Lists of alternatives that are yet to be multiplied out, and whether each is a `oneOf`.
    unions: Vec<(&'a [Value], bool)>,
    /// Those with keywords of their own.
    parts: Vec<&'a Value>,
    /// A `$ref` that is alone stays a reference.
    is_several: bool,
}

impl<'a> Walk<'a> {
    /// Gives its breadth.
    fn value(&mut self, mut unread: Vec<&'a Value>, depth: usize) -> Result<usize> {
        unread.retain(|schema| has_keywords(schema));
        let all = Intersection {
            unread,
            ..Intersection::default()
        };
        let breadth = self.intersection(all, depth)?;
        ensure!(
            breadth <= MAX_BREADTH,
            "it has {breadth} optional properties or alternatives at one place; the limit is {MAX_BREADTH}"
        );
        Ok(breadth)
    }

    fn intersection(&mut self, mut all: Intersection<'a>, depth: usize) -> Result<usize> {
        ensure!(
            depth <= MAX_DEPTH,
            "a $ref with keywords beside it leads back to itself, or over the limit of {MAX_DEPTH} levels deep"
        );
        while let Some(schema) = all.unread.pop() {
            self.budget.spend(1)?;
            let is_own = |(keyword, _): (&String, _)| !APPLICATORS.contains(&&**keyword);
            all.parts
                .extend(entries(schema).any(is_own).then_some(schema));
            all.unread.extend(
                list(&schema["allOf"])
                    .iter()
                    .filter(|one| has_keywords(one)),
            );
            for (keyword, is_one_of) in [("anyOf", false), ("oneOf", true)] {
                all.unions
                    .extend(schema.get(keyword).map(|union| (list(union), is_one_of)));
            }
            let target = target(schema);
            let open = all.parts.len() + all.unread.len() + all.unions.len();
            all.is_several |= open + usize::from(target.is_some()) > 1;
            match target {
                Some(number) if all.is_several => all.unread.push(&self.definitions[number]),
                Some(number) => return Ok(self.breadths[number]),
                None => {}
            }
        }
        let Some((alternatives, is_one_of)) = all.unions.pop() else {
            return self.merged(&all.parts, depth);
        };
        let (before, mut breadth) = (self.budget.left(), 0);
        for alternative in alternatives {
            self.budget.spend(all.parts.len() + all.unions.len())?;
            let mut chosen = all.clone();
            chosen.unread.push(alternative);
            breadth += self.intersection(chosen, depth + 1)?;
        }
        // Each pair is compared, to show that no value fits both.
        let compared = if is_one_of {
            before - self.budget.left()
        } else {
            0
        };
        self.budget.spend(compared * compared / 10_000)?;
        Ok(breadth)
    }

    fn merged(&mut self, parts: &[&'a Value], depth: usize) -> Result<usize> {
        let before = self.budget.left();
        self.budget
            .spend(parts.iter().map(|part| scalar_work(part)).sum())?;
        let mut breadth = self
            .object(parts, depth + 1)?
            .max(self.array(parts, depth + 1)?);
        // Each value of an enum gets a copy of all the rest.
        let mut work = (before - self.budget.left()).max(1);
        let enums = parts.iter().filter_map(|part| part.get("enum")).map(list);
        let constants = parts.iter().filter_map(|part| part.get("const"));
        for values in enums.chain(constants.map(std::slice::from_ref)) {
            work = work.saturating_mul(values.iter().map(literal_work).sum());
            self.budget.spend(work)?;
            breadth += values
                .iter()
                .filter(|one| one.is_object() || one.is_array())
                .count();
        }
        Ok(breadth)
    }

    fn object(&mut self, parts: &[&'a Value], depth: usize) -> Result<usize> {
        let under =
            |keyword: &'static str| parts.iter().flat_map(move |&part| entries(&part[keyword]));
        let required = parts.iter().flat_map(|part| list(&part["required"]));
        let required: Vec<_> = required.filter_map(Value::as_str).collect();
        let listed = under("properties").map(|(name, _)| name.as_str());
        let mut names: Vec<_> = listed.chain(required.iter().copied()).collect();
        let name_bytes: usize = names.iter().map(|name| name.len()).sum();
        self.budget
            .spend(names.len() * parts.len() / 2 + name_bytes / 32)?;
        names.sort_unstable();
        names.dedup();
        let count = names.len();
        ensure!(
            count <= MAX_PROPERTIES,
            "an object has {count} properties; the limit is {MAX_PROPERTIES}"
        );
        self.budget.spend(count * count / 1000)?;

        // Each pattern is tried on each name, and against each other pattern.
        let patterns: Vec<_> = under("patternProperties").collect();
        for (text, _) in &patterns {
            let tries = patterns.len() * parts.len();
            self.budget
                .spend(pattern::work(text) * tries + name_bytes / 4)?;
        }
        let others = |part: &'a Value| part.get("additionalProperties");
        for name in names {
            let of_part = |&part: &&'a Value| part["properties"].get(name).or(others(part));
            let patterned = patterns.iter().map(|(_, schema)| *schema);
            self.value(
                parts.iter().filter_map(of_part).chain(patterned).collect(),
                depth,
            )?;
        }
        let unlisted: Vec<_> = parts.iter().copied().filter_map(others).collect();
        for (_, schema) in &patterns {
            self.value([&unlisted[..], &[*schema]].concat(), depth)?;
        }
        if !unlisted.is_empty() {
            self.value(unlisted, depth)?;
        }

        let optional = count - required.iter().collect::<HashSet<_>>().len();
        // To count its properties, the object is written out once for each optional one.
        if has_any(parts, ["minProperties", "maxProperties"]) {
            self.budget.spend(optional * count)?;
            return Ok((optional * optional / 2).max(1));
        }
        Ok(optional.max(usize::from(count > 0)))
    }

    fn array(&mut self, parts: &[&'a Value], depth: usize) -> Result<usize> {
        if !has_any(parts, ["items", "prefixItems"]) {
            return Ok(0);
        }
        let lengths = parts.iter().map(|part| list(&part["prefixItems"]).len());
        for place in 0..=lengths.max().unwrap_or(0) {
            self.budget.spend(parts.len())?;
            let item = |&part: &&'a Value| part["prefixItems"].get(place).or(part.get("items"));
            self.value(parts.iter().filter_map(item).collect(), depth)?;
        }
        Ok(1)
    }
}

/// The work of the keywords that hold no schema.
fn scalar_work(schema: &Value) -> usize {
    let of_keyword = |(keyword, value): (&String, &Value)| match (&**keyword, value.as_f64()) {
        ("pattern", _) => pattern::work(value.as_str().unwrap_or_default()),
        ("format", _) => 20,
        ("multipleOf", _) => 100,
        // A bound becomes a pattern or some rules for each of its digits.
        (_, Some(bound)) => bound.to_string().len(),
        _ => 0,
    };
    entries(schema).map(of_keyword).sum()
}

fn literal_work(value: &Value) -> usize {
    match value {
        Value::Object(fields) => {
            let of_field = |(name, value): (&String, _)| 2 + name.len() / 32 + literal_work(value);
            2 + fields.iter().map(of_field).sum::<usize>() + fields.len().pow(2) / 1000
        }
        Value::Array(items) => 2 + items.iter().map(literal_work).sum::<usize>(),
        _ => 1 + json_bytes(value) / 32,
    }
}

/// A definition that requires itself has no value. llguidance would follow it into a dead end.
fn check_ends(definitions: &[Value], budget: &mut Budget) -> Result<()> {
    let mut ends = vec![false; definitions.len()];
    while ends.contains(&false) {
        let mut has_grown = false;
        for (number, definition) in definitions.iter().enumerate().rev() {
            if !ends[number] {
                budget.spend(1 + json_bytes(definition) / 1000)?;
                ends[number] = can_end(definition, &ends);
                has_grown |= ends[number];
            }
        }
        ensure!(has_grown, "a $ref requires itself, so no answer could end");
    }
    Ok(())
}

fn can_end(schema: &Value, ends: &[bool]) -> bool {
    let holds = |inner: &Value| can_end(inner, ends);
    let has_way = |keyword: &str| {
        let can_be_chosen = |one: &Value| one != false && holds(one);
        let alternatives = list(&schema[keyword]);
        alternatives.iter().all(|one| one == false) || alternatives.iter().any(can_be_chosen)
    };
    let as_type = |name: &Value| match name.as_str() {
        Some("object") => {
            let required = list(&schema["required"]).iter().filter_map(Value::as_str);
            let required: HashSet<_> = required.collect();
            let others = &schema["additionalProperties"];
            let needs_others = required
                .iter()
                .any(|name| schema["properties"].get(name).is_none());
            required
                .iter()
                .all(|name| holds(&schema["properties"][name]))
                && (!needs_others || holds(others))
        }
        Some("array") => {
            let least = schema["minItems"].as_u64().unwrap_or(0) as usize;
            let first = list(&schema["prefixItems"]).iter();
            first.chain([&schema["items"]]).take(least).all(holds)
        }
        _ => true,
    };
    let types = list(&schema["type"]);
    !schema.is_object()
        || target(schema).is_none_or(|number| ends[number])
            && list(&schema["allOf"]).iter().all(holds)
            && has_way("anyOf")
            && has_way("oneOf")
            && (types.is_empty() || types.iter().any(as_type))
}

fn target(schema: &Value) -> Option<usize> {
    schema["$ref"].as_str()?.rsplit('/').next()?.parse().ok()
}

fn has_any(parts: &[&Value], keywords: [&str; 2]) -> bool {
    (parts.iter()).any(|part| keywords.iter().any(|keyword| part.get(keyword).is_some()))
}

fn has_keywords(schema: &Value) -> bool {
    entries(schema).next().is_some()
}

fn entries(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flat_map(Map::iter)
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
