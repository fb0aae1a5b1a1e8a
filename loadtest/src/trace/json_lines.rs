//! One JSON object to a line: Mooncake's lengths and prefix blocks, or real prompts.

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::{Asked, Entry, MAX_TOKENS};
use crate::prompt::{Content, Message};

/// The entries, and whether they have timestamps.
pub fn parse(text: &str) -> Result<(Vec<Entry>, bool)> {
    let (mut entries, mut timed) = (Vec::new(), None);
    for (number, line) in (1..)
        .zip(text.lines())
        .filter(|(_, line)| !line.trim().is_empty())
    {
        let (entry, has_time) = entry(line).with_context(|| format!("line {number}"))?;
        ensure!(
            *timed.get_or_insert(has_time) == has_time,
            "line {number}: some lines have a timestamp and some have none"
        );
        entries.push(entry);
    }
    Ok((entries, timed == Some(true)))
}

struct Fields(Map<String, Value>);

impl Fields {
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

fn entry(line: &str) -> Result<(Entry, bool)> {
    let object: Map<String, Value> = serde_json::from_str(line).map_err(|error| {
        anyhow::anyhow!(
            "it is not one whole JSON object (at column {}): {:.40}",
            error.column(),
            line.trim()
        )
    })?;
    let mut fields = Fields(
        object
            .into_iter()
            .map(|(key, value)| (key.trim().to_lowercase(), value))
            .collect(),
    );
    let mut output_tokens = None;
    for name in ["output_length", "max_completion_tokens", "max_tokens"] {
        output_tokens = output_tokens.or(fields.tokens(name)?);
    }
    let asked = if let Some(messages) = fields.take::<Vec<Message>>("messages")? {
        Asked::Real(Content::Chat(messages))
    } else if let Some(prompt) = fields.take("prompt")? {
        Asked::Real(Content::Text(prompt))
    } else if let Some(tokens) = fields.tokens("input_length")? {
        ensure!(
            output_tokens.is_some(),
            "it has input_length but no output_length"
        );
        Asked::Tokens(tokens, fields.take("hash_ids")?.unwrap_or_default())
    } else {
        bail!("it has none of prompt, messages and input_length");
    };
    let ms = fields.number("timestamp")?;
    Ok((
        Entry {
            at: ms.unwrap_or(0.0) / 1e3,
            output_tokens,
            asked,
        },
        ms.is_some(),
    ))
}
