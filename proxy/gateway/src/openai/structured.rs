//! vLLM's `structured_outputs`, and the `guided_*` fields that came before it.

use brim_backend::{Constraint, Error, MAX_SCHEMA_BYTES, OutputFormat, Schema};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::tools::any_object;

/// The keys of `structured_outputs` that constrain the answer. The first four have a `guided_*` field.
const KINDS: [&str; 6] = [
    "json",
    "regex",
    "choice",
    "grammar",
    "json_object",
    "structural_tag",
];

/// `fields` are `structured_outputs`, `guided_json`, `guided_regex`, `guided_choice` and `guided_grammar`.
pub fn read(
    fields: [(&'static str, Option<Value>); 5],
    format: &mut OutputFormat,
) -> Result<(), Error> {
    let [(field, options), guided @ ..] = fields;
    let mut options: Schema = match options {
        None | Some(Value::Null) => Schema::new(),
        Some(options) => typed(options).map_err(|problem| Error::invalid(field, problem))?,
    };
    let inner = KINDS.map(|kind| (kind, (field, options.shift_remove(kind))));
    for (kind, (field, value)) in inner.into_iter().chain(KINDS.into_iter().zip(guided)) {
        let is_set = |value: &Value| !value.is_null() && (kind != "json_object" || value != false);
        let Some(value) = value.filter(is_set) else {
            continue;
        };
        if format.constraint.is_some() {
            let other = format.constraint_field.unwrap_or("response_format");
            let problem =
                format!("{other} already constrains the answer; give only one constraint");
            return Err(Error::invalid(field, problem));
        }
        let constraint = constraint(kind, value)
            .map_err(|problem| Error::invalid(field, format!("{kind}: {problem:.200}")))?;
        (format.constraint, format.constraint_field) = (Some(constraint), Some(field));
    }
    if let Some(Constraint::Json(schema)) = &mut format.constraint
        && options.get("disable_additional_properties") == Some(&Value::Bool(true))
    {
        close_objects(schema);
    }
    Ok(())
}

fn constraint(kind: &str, value: Value) -> Result<Constraint, String> {
    Ok(match (kind, value) {
        ("json", Value::String(text)) if text.len() > MAX_SCHEMA_BYTES => {
            return Err(format!("is over the limit of {MAX_SCHEMA_BYTES} bytes"));
        }
        ("json", Value::String(text)) => {
            Constraint::Json(serde_json::from_str(&text).map_err(|error| error.to_string())?)
        }
        ("json", schema) => Constraint::Json(typed(schema)?),
        ("regex", text) => Constraint::Regex(typed(text)?),
        ("choice", choices) => Constraint::Choice(typed(choices)?),
        ("grammar", text) => Constraint::Grammar(typed(text)?),
        ("json_object", flag) => Constraint::Json(typed::<bool>(flag).map(|_| any_object())?),
        _ => return Err("is not supported; use tools, or a grammar".into()),
    })
}

fn typed<T: DeserializeOwned>(value: Value) -> Result<T, String> {
    serde_json::from_value(value).map_err(|error| format!("{:.200}", error.to_string()))
}

/// Each object that lists its properties then allows no others, unless it says otherwise.
fn close_objects(schema: &mut Schema) {
    if schema.contains_key("properties") || schema.contains_key("patternProperties") {
        schema.entry("additionalProperties").or_insert(false.into());
    }
    for (keyword, value) in schema {
        let inner: Vec<_> = match (&**keyword, value) {
            ("const" | "enum", _) => continue,
            (
                "properties" | "patternProperties" | "$defs" | "definitions",
                Value::Object(named),
            ) => named.values_mut().collect(),
            (_, Value::Array(list)) => list.iter_mut().collect(),
            (_, one) => vec![one],
        };
        (inner.into_iter().filter_map(Value::as_object_mut)).for_each(close_objects);
    }
}
