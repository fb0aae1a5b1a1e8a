//! Calls and arguments that are JSON. Arguments are passed on as the model wrote them.

use std::mem::take;
use std::sync::LazyLock;

use brim_backend::Delta;
use regex::Regex;
use serde_json::Value;

use super::Calls;
use super::held::Held;

/// A call as far as the opening brace of its arguments, from where it can be streamed.
static HEAD: LazyLock<Option<Regex>> = LazyLock::new(|| {
    Regex::new(r#"^\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{"#).ok()
});

/// Reads an object that may be a call, until it can tell.
#[derive(Clone, Default)]
pub struct Head {
    scanner: Scanner,
    /// How much of the held text the scanner has seen.
    scanned: usize,
}

pub enum Read {
    /// The held text starts with its arguments.
    Begun,
    Whole,
    /// With the text that was cut.
    NoCall(String),
}

impl Head {
    pub fn read(&mut self, held: &mut Held, calls: &mut Calls, delta: &mut Delta) -> Option<Read> {
        if !held.starts_with("{")? {
            return Some(Read::NoCall(String::new()));
        }
        if let Some(head) = HEAD.as_ref()?.captures(held.head().0)
            && calls.begin(&head[1], delta)
        {
            held.cut(head[0].len() - 1);
            return Some(Read::Begun);
        }
        let scanned = std::mem::replace(&mut self.scanned, held.text().len());
        let text = held.cut(scanned + self.scanner.end_in(&held.text()[scanned..])?);
        // Its keys are in another order, it has no arguments, or it is no call.
        let call = text.parse::<Value>().unwrap_or_default();
        if !(call["name"].as_str()).is_some_and(|name| calls.begin(name, delta)) {
            return Some(Read::NoCall(text.into()));
        }
        let arguments = match call.get("arguments").or(call.get("parameters")) {
            None | Some(Value::Null) => "{}".into(),
            Some(Value::String(json)) => json.clone(),
            Some(arguments) => arguments.to_string(),
        };
        calls.add(arguments, delta);
        Some(Read::Whole)
    }
}

/// Finds where a JSON object ends.
#[derive(Clone, Copy, Default)]
pub struct Scanner {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Scanner {
    pub fn inside_object() -> Self {
        Self {
            depth: 1,
            ..Self::default()
        }
    }

    /// Moves the object's text to `json`. `None` until it has ended.
    pub fn read(&mut self, held: &mut Held, json: &mut String) -> Option<()> {
        let end = self.end_in(held.text());
        *json += held.cut(end.unwrap_or(held.text().len()));
        end.map(drop)
    }

    /// A tag ends an object that the model forgot to close.
    fn end_in(&mut self, text: &str) -> Option<usize> {
        for (index, byte) in text.bytes().enumerate() {
            match byte {
                _ if take(&mut self.escaped) => {}
                b'"' => self.in_string = !self.in_string,
                _ if self.in_string => self.escaped = byte == b'\\',
                b'{' => self.depth += 1,
                b'}' if self.depth > 1 => self.depth -= 1,
                b'}' => return Some(index + 1),
                b'<' => return Some(index),
                _ => {}
            }
        }
        None
    }
}
