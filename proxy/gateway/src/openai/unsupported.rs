//! Fields that other servers honour and that would change the answer. brim refuses them, unless
//! their value is one that changes nothing. Any other unknown field is ignored.

use std::collections::HashMap;

use brim_backend::Error;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

/// Whether a value changes nothing. `null` never does.
type Neutral = fn(&Value) -> bool;

const ONE: Neutral = |value| value.as_f64() == Some(1.0);
const FALSE: Neutral = |value| value == false;
const ZERO: Neutral = |value| value.as_f64() == Some(0.0);
const NO_TOOL: Neutral = |value| value == "none" || value == "auto";
const NEVER: Neutral = |_| false;
const EMPTY: Neutral = |value| {
    value == ""
        || value.as_array().is_some_and(Vec::is_empty)
        || value.as_object().is_some_and(Map::is_empty)
};

const FIELDS: &[(&str, Neutral)] = &[
    ("best_of", ONE),
    ("suffix", EMPTY),
    ("repeat_penalty", ONE),
    ("typical_p", ONE),
    ("functions", EMPTY),
    ("function_call", NO_TOOL),
    ("modalities", |value| *value == serde_json::json!(["text"])),
    ("audio", NEVER),
    ("web_search_options", NEVER),
    ("moderation", NEVER),
    ("use_beam_search", FALSE),
    ("priority", ZERO),
    ("logits_processors", EMPTY),
    ("prompt_embeds", EMPTY),
    ("lora_path", EMPTY),
    ("chat_template", NEVER),
    ("documents", EMPTY),
    ("json_schema", NEVER),
    ("grammar", EMPTY),
];

/// No neutral value is longer, so a longer one needn't be parsed.
const NEUTRAL_BYTES: usize = 256;

pub fn check(fields: &HashMap<String, &RawValue>) -> Result<(), Error> {
    for (name, neutral) in FIELDS {
        let text = fields.get(*name).map_or("null", |value| value.get());
        let value = (text.len() <= NEUTRAL_BYTES)
            .then(|| text.parse::<Value>().ok())
            .flatten();
        if !value.is_some_and(|value| value.is_null() || neutral(&value)) {
            return Err(refuse(name));
        }
    }
    Ok(())
}

fn refuse(field: &str) -> Error {
    let reason = match field {
        // vLLM serves the lowest number first, and SGLang the highest.
        "priority" => {
            "brim has classes and no numbers; set service_tier to priority, default or flex"
        }
        "functions" | "function_call" => "OpenAI has replaced it; send tools and tool_choice",
        _ => "brim does not support this value, and ignoring it would change the answer",
    };
    Error::invalid(field, reason)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use serde::de::{self, Deserialize};

    use super::*;
    use crate::openai::request::Body;

    /// Learns which fields a struct reads.
    struct Spy<'a>(&'a mut BTreeSet<&'static str>);

    impl<'de> de::Deserializer<'de> for Spy<'_> {
        type Error = de::value::Error;

        fn deserialize_any<V: de::Visitor<'de>>(self, _: V) -> Result<V::Value, Self::Error> {
            Err(de::Error::custom("there is no data"))
        }

        fn deserialize_struct<V: de::Visitor<'de>>(
            self,
            _: &str,
            fields: &'static [&'static str],
            visitor: V,
        ) -> Result<V::Value, Self::Error> {
            self.0.extend(fields);
            self.deserialize_any(visitor)
        }

        serde::forward_to_deserialize_any! {
            bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit unit_struct newtype_struct seq tuple
            tuple_struct map enum identifier ignored_any
        }
    }

    /// The names in a section's table's first column, or in its last paragraph.
    fn documented(heading: &str) -> BTreeSet<&'static str> {
        let manual = include_str!("../../../../docs/api.md");
        let section = manual
            .split(heading)
            .nth(1)
            .unwrap()
            .split("\n#")
            .next()
            .unwrap()
            .trim();
        let cells: Vec<_> = section
            .lines()
            .filter_map(|line| line.strip_prefix('|')?.split('|').next())
            .collect();
        let places = if cells.is_empty() {
            vec![section.rsplit("\n\n").next().unwrap()]
        } else {
            cells
        };
        places
            .into_iter()
            .flat_map(|place| place.split('`').skip(1).step_by(2))
            .collect()
    }

    #[test]
    fn the_manual_and_the_openapi_document_list_the_fields_as_the_code_treats_them() {
        let (mut read, refused) = (
            BTreeSet::new(),
            FIELDS.iter().map(|(name, _)| *name).collect(),
        );
        assert!(Body::deserialize(Spy(&mut read)).is_err());
        assert_eq!(documented("### Supported fields"), read);
        assert_eq!(documented("### Refused fields"), refused);
        let ignored = documented("### Ignored fields");
        assert!(
            ignored.contains("store")
                && ignored.is_disjoint(&read)
                && ignored.is_disjoint(&refused)
                && read.is_disjoint(&refused)
        );

        let document: Value = include_str!("openapi.json").parse().unwrap();
        let properties = |name: &str| {
            document["components"]["schemas"][name]["properties"]
                .as_object()
                .unwrap()
                .keys()
                .map(String::as_str)
        };
        assert_eq!(
            ["Options", "ChatRequest", "TextRequest", "TokenizeRequest"]
                .into_iter()
                .flat_map(properties)
                .collect::<BTreeSet<_>>(),
            read
        );
    }
}
