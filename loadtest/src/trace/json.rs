//! JSON objects, one after another or in one array: Mooncake's lengths and prefix blocks, real
//! requests, or ShareGPT's conversations.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::{Asked, Entry, MAX_TOKENS, Parsed, sharegpt};
use crate::chat::Chat;
use crate::prompt::Content;

/// Fields that only name a request, or that the load test sets for itself.
const UNREMARKABLE: [&str; 7] = [
    "id",
    "custom_id",
    "method",
    "url",
    "model",
    "stream",
    "stream_options",
];

/// A table's title may begin with a bracket too.
pub fn is_json(text: &str) -> bool {
    let first_item = text.trim_start().strip_prefix('[').map(str::trim_start);
    let has_object = |line: &str| line.trim_start_matches([' ', '\t', '[']).starts_with('{');
    first_item.is_some_and(|item| item.starts_with(['{', '"', '[', ']']))
        || text.lines().take(20).any(has_object)
}

pub fn parse(text: &str) -> Result<Parsed> {
    let (mut entries, mut timed, mut unsent) = (Vec::new(), None, BTreeSet::new());
    let (items, mut first_skipped) = (items(text)?, None);
    for &item in &items {
        let place = || format!("line {}", line_of(item.get(), text));
        let mut fields = Fields::of(item).with_context(place)?;
        let Some((entry, has_time)) = entry(&mut fields).with_context(place)? else {
            first_skipped.get_or_insert_with(place);
            continue;
        };
        ensure!(
            *timed.get_or_insert(has_time) == has_time,
            "{}: some requests have a timestamp and some have none",
            place()
        );
        entries.push(entry);
        unsent.extend(fields.0.into_iter().map(|(name, _)| name));
    }
    unsent.retain(|name| !UNREMARKABLE.contains(&name.as_str()));
    let mut warnings = Vec::new();
    if let Some(place) = first_skipped {
        let (skipped, all) = (items.len() - entries.len(), items.len());
        let problem = "no turn with text from human or user";
        ensure!(skipped < all, "its conversations have {problem}");
        warnings.push(format!(
            "{skipped} of {all} conversations are left out, as they have {problem}; the first is on {place}"
        ));
    }
    if !unsent.is_empty() {
        let names = Vec::from_iter(unsent.iter().take(20));
        warnings.push(format!("these fields of the trace are not sent: {names:?}"));
    }
    Ok(Parsed {
        entries,
        timed: timed == Some(true),
        warnings,
    })
}

/// `part` is a slice of `text`.
fn line_of(part: &str, text: &str) -> usize {
    1 + text[..part.as_ptr().addr() - text.as_ptr().addr()]
        .matches('\n')
        .count()
}

/// They stay text until each is wanted, as a large file's values would take many times its size.
fn items(text: &str) -> Result<Vec<&RawValue>> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<&RawValue>();
    let mut items = Vec::new();
    loop {
        let rest = text[values.byte_offset()..].trim_start();
        match values.next() {
            None => return Ok(items),
            Some(Ok(value)) if rest.starts_with('[') => {
                items.extend(serde_json::from_str::<Vec<&RawValue>>(value.get())?);
            }
            Some(Ok(value)) if rest.starts_with(['{', '"']) => items.push(value),
            Some(other) => bail!(
                "line {}: it does not begin a whole JSON object or array{}: {:.40}",
                line_of(rest, text),
                other
                    .err()
                    .map_or(String::new(), |error| format!(" ({error})")),
                rest.lines().next().unwrap_or_default()
            ),
        }
    }
}

struct Fields(Map<String, Value>);

impl Fields {
    /// A string is a prompt. A line of an OpenAI batch file has its request under `body`.
    fn of(item: &RawValue) -> Result<Self> {
        let mut object = match serde_json::from_str(item.get())? {
            Value::Object(object) => object,
            prompt @ Value::String(_) => Map::from_iter([("prompt".into(), prompt)]),
            other => bail!(
                "{:.40} is neither a JSON object nor a prompt",
                other.to_string()
            ),
        };
        if let Some(Value::Object(body)) = object.remove("body") {
            object.extend(body);
        }
        let given = object.into_iter().filter(|(_, value)| !value.is_null());
        let plain = |name: &str| name.trim().to_lowercase().replace([' ', '-'], "_");
        Ok(Self(
            given.map(|(name, value)| (plain(&name), value)).collect(),
        ))
    }

    fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let value = self.0.remove(name).unwrap_or_default();
        serde_json::from_value(value).with_context(|| format!("{name} is not valid"))
    }

    fn number(&mut self, name: &str) -> Result<Option<f64>> {
        let Some(value) = self.take::<Value>(name)? else {
            return Ok(None);
        };
        let number = value
            .as_f64()
            .or_else(|| value.as_str()?.trim().parse().ok());
        number
            .filter(|number| number.is_finite())
            .map(Some)
            .with_context(|| format!("{name} is {value:.40}, not a number"))
    }

    fn tokens(&mut self, name: &str) -> Result<Option<usize>> {
        let number = self.number(name)?;
        if let Some(number) = number {
            let whole = number.fract() == 0.0 && (0.0..=MAX_TOKENS as f64).contains(&number);
            ensure!(
                whole,
                "{name} is {number}, not a whole number from 0 to {MAX_TOKENS}"
            );
        }
        Ok(number.map(|number| (number as usize).max(1)))
    }
}

/// A data frame may save it as text or with a point. A float of over 15 digits has lost some.
fn hash_id(id: &Value) -> Result<u64> {
    let is_exact = |id: &f64| id.fract() == 0.0 && (0.0..1e15).contains(id);
    (id.as_u64())
        .or_else(|| id.as_str()?.trim().parse().ok())
        .or_else(|| Some(id.as_f64().filter(is_exact)? as u64))
        .with_context(|| format!("hash_ids holds {:.40}, not a whole number", id.to_string()))
}

/// With whether it has a timestamp. `None` for a conversation in which nothing is asked.
fn entry(fields: &mut Fields) -> Result<Option<(Entry, bool)>> {
    let mut output_tokens = None;
    for name in ["output_length", "max_completion_tokens", "max_tokens"] {
        output_tokens = output_tokens.or(fields.tokens(name)?);
    }
    let asked = if let Some(messages) = fields.take::<Vec<Map<String, Value>>>("messages")? {
        if let Some(index) = messages
            .iter()
            .position(|message| !message.contains_key("role"))
        {
            bail!("message {} has no role", index + 1);
        }
        let fields = (Chat::FIELDS.into_iter())
            .filter_map(|name| fields.0.remove_entry(name))
            .collect();
        Asked::Real(Content::Chat(Chat { messages, fields }))
    } else if let Some(turns) = fields.take::<Vec<_>>("conversations")? {
        let Some((chat, answer_tokens)) = sharegpt::first_question(&turns) else {
            return Ok(None);
        };
        output_tokens = output_tokens.or(answer_tokens);
        Asked::Real(Content::Chat(chat))
    } else if let Some(prompt) = fields.take("prompt")? {
        Asked::Real(Content::Text(prompt))
    } else if let Some(tokens) = fields.tokens("input_length")? {
        ensure!(
            output_tokens.is_some(),
            "it has input_length but no output_length"
        );
        let ids: Vec<Value> = fields.take("hash_ids")?.unwrap_or_default();
        Asked::Tokens(tokens, ids.iter().map(hash_id).collect::<Result<_>>()?)
    } else {
        bail!("it has none of prompt, messages, conversations and input_length");
    };
    let ms = fields.number("timestamp")?;
    let entry = Entry {
        at: ms.unwrap_or(0.0) / 1e3,
        output_tokens,
        asked,
    };
    Ok(Some((entry, ms.is_some())))
}
