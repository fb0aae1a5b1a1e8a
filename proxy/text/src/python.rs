//! Prints template values as Python does. Models were trained on prompts in that spelling.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, Value};

/// The most text that a template may make of one value, or of a whole chat.
const MAX_BYTES: usize = 32 << 20;

pub fn check_length(bytes: usize) -> Result<(), Error> {
    if bytes > MAX_BYTES {
        let problem = format!(
            "they make over the limit of {} MiB of text",
            MAX_BYTES >> 20
        );
        return Err(Error::new(ErrorKind::InvalidOperation, problem));
    }
    Ok(())
}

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
pub fn to_str(value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::Undefined | ValueKind::String => Ok(value.to_string()),
        _ => Style::default().spell(value),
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
    style.spell(value)
}

/// `tojson` with no options.
pub fn dumps(value: &Value) -> Result<String, Error> {
    let style = Style {
        json: true,
        ..Style::default()
    };
    style.spell(value)
}

impl Style {
    fn spell(&self, value: &Value) -> Result<String, Error> {
        let mut text = String::new();
        self.write(&mut text, value, 0).map(|()| text)
    }

    fn write(&self, text: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
        let scalar = match (value.kind(), self.json) {
            (ValueKind::Seq | ValueKind::Iterable | ValueKind::Map, _) => {
                return self.write_items(text, value, depth);
            }
            (ValueKind::None | ValueKind::Undefined, true) => "null".into(),
            (ValueKind::None | ValueKind::Undefined, false) => "None".into(),
            (ValueKind::Bool, true) => value.is_true().to_string(),
            (ValueKind::Bool, false) => if value.is_true() { "True" } else { "False" }.into(),
            (ValueKind::Number, _) if !value.is_integer() => {
                f64::try_from(value.clone()).map_or_else(|_| value.to_string(), float)
            }
            (ValueKind::String, true) => self.json_string(&value.to_string()),
            (ValueKind::String, false) => quoted(&value.to_string()),
            _ => value.to_string(),
        };
        *text += &scalar;
        Ok(())
    }

    fn write_items(&self, text: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
        let (comma, colon) = match (self.separators.as_deref(), self.indent) {
            (Some([comma, colon]), _) => (comma.as_str(), colon.as_str()),
            (_, Some(_)) => (",", ": "),
            (_, None) => (", ", ": "),
        };
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<_> = value.try_iter().into_iter().flatten().collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        text.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            *text += if index > 0 { comma } else { "" };
            self.start_line(text, depth + 1)?;
            if is_map {
                let key = if self.json {
                    &item.to_string().into()
                } else {
                    item
                };
                self.write(text, key, depth)?;
                *text += colon;
                self.write(text, &value.get_item(item).unwrap_or_default(), depth + 1)?;
            } else {
                self.write(text, item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.start_line(text, depth)?;
        }
        text.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    /// Indenting makes a deep value hundreds of times longer, so the length is checked here.
    fn start_line(&self, text: &mut String, depth: usize) -> Result<(), Error> {
        let spaces = self.indent.unwrap_or(0).saturating_mul(depth);
        check_length(text.len().saturating_add(spaces))?;
        if self.indent.is_some() {
            text.push('\n');
            text.extend(std::iter::repeat_n(' ', spaces));
        }
        Ok(())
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
