//! The JSON types that a tool's argument may have.
//!
//! Some models write the number 5 and the string "5" alike. The parser and the grammar both ask
//! here which is meant, so they always agree.

use brim_backend::Tool;
use serde::de::IgnoredAny;
use serde_json::Value;

use crate::expansion::list;
use crate::references::References;

/// The most schemas and values that are looked at for one argument. Those past it allow any type.
const MAX_VISITS: usize = 2000;
const MAX_DEPTH: usize = 32;

/// One bit for each type.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Types(u8);

/// A tool's schema, in the form that a `$ref` can point into.
pub struct Signature {
    root: Value,
    strict: bool,
}

impl Types {
    const NULL: Self = Self(1);
    pub const STRING: Self = Self(2);
    pub const ANY: Self = Self(63);

    fn named(name: &str) -> Self {
        match name {
            "null" => Self::NULL,
            "string" => Self::STRING,
            "boolean" => Self(4),
            "integer" | "number" => Self(8),
            "array" => Self(16),
            "object" => Self(32),
            _ => Self::ANY,
        }
    }

    fn of_json(json: &str) -> Self {
        Self::named(match json.as_bytes().first() {
            Some(b'n') => "null",
            Some(b'"') => "string",
            Some(b't' | b'f') => "boolean",
            Some(b'[') => "array",
            Some(b'{') => "object",
            _ => "number",
        })
    }

    pub fn has_string(self) -> bool {
        self.0 & Self::STRING.0 != 0
    }

    pub fn has_null(self) -> bool {
        self.0 & Self::NULL.0 != 0
    }

    pub fn or_null(self) -> Self {
        Self(self.0 | Self::NULL.0)
    }

    /// A string, or else null.
    pub fn is_text(self) -> bool {
        self.or_null() == Self::STRING.or_null() && self.has_string()
    }

    /// The text as it is if it is JSON of a fitting type, and otherwise as a string.
    pub fn json_of(self, text: &str) -> String {
        let json = match text.trim() {
            // Templates print these as Python does, so models write them so.
            "True" => "true",
            "False" => "false",
            "None" => "null",
            json => json,
        };
        let fits = self.0 & Self::of_json(json).0 != 0 || !self.has_string();
        match fits && serde_json::from_str::<IgnoredAny>(json).is_ok() {
            true => json.into(),
            false => Value::from(text).to_string(),
        }
    }
}

/// The name of a value's type in a schema.
pub fn type_name(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

impl Signature {
    pub fn of(tool: &Tool) -> Self {
        Self {
            root: Value::Object(tool.parameters.clone()),
            strict: tool.strict,
        }
    }

    pub fn types(&self, argument: &str) -> Types {
        let mut search = Search {
            signature: self,
            visits: 0,
        };
        match search.bits(&self.root, Some(argument), 0) {
            0 => Types::ANY,
            bits => Types(bits),
        }
    }
}

struct Search<'a> {
    signature: &'a Signature,
    visits: usize,
}

impl Search<'_> {
    /// Of the schema's own value, or else of its `property`.
    fn bits(&mut self, schema: &Value, property: Option<&str>, depth: usize) -> u8 {
        if depth > MAX_DEPTH || !schema.is_object() {
            return if schema == false { 0 } else { Types::ANY.0 };
        }
        let Signature { root, strict } = self.signature;
        let mut bits = match property {
            Some(name) => {
                let listed = schema["properties"].get(name);
                let schema = listed.unwrap_or(&schema["additionalProperties"]);
                self.bits(schema, None, depth + 1)
            }
            None => {
                let named = |name: &Value| Types::named(name.as_str().unwrap_or_default()).0;
                let of = |value: &Value| Types::named(type_name(value)).0;
                self.union(one_or_more(&schema["type"]), |_, name| named(name))
                    & self.union(list(&schema["enum"]), |_, value| of(value))
                    & schema.get("const").map_or(Types::ANY.0, of)
            }
        };
        // To find an anchor would take a search of the whole schema.
        let pointer = schema["$ref"].as_str().filter(|to| to.starts_with("#/"));
        let target = pointer.and_then(|to| References::new(root).find(to, root));
        let inner = |search: &mut Self, one: &Value| search.bits(one, property, depth + 1);
        let all = list(&schema["allOf"]).iter().take(MAX_VISITS);
        for one in all.chain(target.map(|(target, _)| target)) {
            if self.visits < MAX_VISITS {
                bits &= self.union(std::slice::from_ref(one), inner);
            }
        }
        bits &= self.union(list(&schema["anyOf"]), inner);
        bits &= self.union(list(&schema["oneOf"]), inner);
        match schema["nullable"] == true && !strict {
            true => bits | Types::NULL.0,
            false => bits,
        }
    }

    fn union(&mut self, parts: &[Value], bits: impl Fn(&mut Self, &Value) -> u8) -> u8 {
        self.visits += parts.len();
        match parts.is_empty() || self.visits > MAX_VISITS {
            true => Types::ANY.0,
            false => parts.iter().fold(0, |all, part| all | bits(self, part)),
        }
    }
}

fn one_or_more(value: &Value) -> &[Value] {
    (value.as_array()).map_or(std::slice::from_ref(value), Vec::as_slice)
}
