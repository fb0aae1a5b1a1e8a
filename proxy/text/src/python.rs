//! Prints template values as Python does. Models were trained on prompts in that spelling.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, Value};

#[derive(Default)]
struct Style {
    json: bool,
    ascii_only: bool,
    sort_keys: bool,
    indent: Option<usize>,
    /// Between items, and after a key.
    separators: Option<Vec<String>>,
}

/// Python's `str`.
pub fn to_str(value: &Value) -> String {
    match value.kind() {
        ValueKind::Undefined | ValueKind::String => value.to_string(),
        _ => Style::default().spell(value, 0),
    }
}

/// Python's `json.dumps`, with the defaults that transformers gives `tojson`.
pub fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let style = Style {
        json: true,
        ascii_only: options
            .get::<Option<bool>>("ensure_ascii")?
            .unwrap_or(false),
        sort_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        indent: options.get("indent")?,
        separators: options.get("separators")?,
    };
    options.assert_all_used()?;
    Ok(style.spell(value, 0))
}

impl Style {
    fn spell(&self, value: &Value, depth: usize) -> String {
        let (comma, colon) = match (self.separators.as_deref(), self.indent) {
            (Some([comma, colon]), _) => (comma.as_str(), colon.as_str()),
            (_, Some(_)) => (",", ": "),
            (_, None) => (", ", ": "),
        };
        let children = || value.try_iter().into_iter().flatten();
        match (value.kind(), self.json) {
            (ValueKind::None | ValueKind::Undefined, true) => "null".into(),
            (ValueKind::None | ValueKind::Undefined, false) => "None".into(),
            (ValueKind::Bool, true) => value.is_true().to_string(),
            (ValueKind::Bool, false) => if value.is_true() { "True" } else { "False" }.into(),
            (ValueKind::Number, _) if !value.is_integer() => {
                f64::try_from(value.clone()).map_or_else(|_| value.to_string(), float)
            }
            (ValueKind::String, true) => self.json_string(&value.to_string()),
            (ValueKind::String, false) => quoted(&value.to_string()),
            (ValueKind::Seq | ValueKind::Iterable, _) => {
                let items = children().map(|item| self.spell(&item, depth + 1));
                format!("[{}]", self.join(items.collect(), comma, depth))
            }
            (ValueKind::Map, _) => {
                let mut keys: Vec<_> = children().collect();
                if self.sort_keys {
                    keys.sort();
                }
                let entry = |key: &Value| {
                    let item = self.spell(&value.get_item(key).unwrap_or_default(), depth + 1);
                    let key = if self.json {
                        &key.to_string().into()
                    } else {
                        key
                    };
                    self.spell(key, depth) + colon + &item
                };
                format!(
                    "{{{}}}",
                    self.join(keys.iter().map(entry).collect(), comma, depth)
                )
            }
            _ => value.to_string(),
        }
    }

    fn join(&self, items: Vec<String>, comma: &str, depth: usize) -> String {
        match self.indent {
            Some(indent) if !items.is_empty() => {
                let line = |depth: usize| format!("\n{}", " ".repeat(indent * depth));
                let inner = line(depth + 1);
                format!(
                    "{inner}{}{}",
                    items.join(&format!("{comma}{inner}")),
                    line(depth)
                )
            }
            _ => items.join(comma),
        }
    }

    fn json_string(&self, text: &str) -> String {
        let escaped = serde_json::Value::from(text).to_string();
        if !self.ascii_only {
            return escaped;
        }
        let spell = |unit: u16| match u8::try_from(unit) {
            Ok(byte) if byte < 0x7f => char::from(byte).to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        escaped.encode_utf16().map(spell).collect()
    }
}

/// Rust switches to an exponent at the same sizes as Python, but gives it no sign or padding.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text
        .split_once('e')
        .map(|(digits, power)| (digits, power.parse::<i32>()))
    {
        Some((digits, Ok(power))) => format!("{digits}e{power:+03}"),
        _ => text,
    }
}

fn quoted(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') {
        '"'
    } else {
        '\''
    };
    let escape = |c: char| match c {
        '\n' | '\r' | '\t' | '\\' => c.escape_default().to_string(),
        _ if c == quote => format!("\\{c}"),
        _ if c.is_control() => format!("\\x{:02x}", u32::from(c)),
        _ => c.to_string(),
    };
    format!(
        "{quote}{}{quote}",
        text.chars().map(escape).collect::<String>()
    )
}
