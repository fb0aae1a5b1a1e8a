//! What OpenAI's API has and brim's lacks. It is refused, or the response says that it was ignored.

use brim_backend::Error;
use serde_json::Value;

/// Each field, the JSON of a value that changes nothing, and what to do about any other.
const REFUSED: [(&str, &str, &str); 11] = [
    ("background", "false", "stream the response, or wait for it"),
    ("context_management", "[]", "shorten the input yourself"),
    ("conversation", "null", "use previous_response_id"),
    ("messages", "null", "send them as input"),
    ("n", "1", "a response has one answer"),
    ("prompt", "null", "send the prompt's text as instructions"),
    (
        "prompt_cache_options.prewarm",
        "false",
        "set max_output_tokens to 1",
    ),
    ("prompt_logprobs", "null", "use /v1/completions"),
    ("reasoning.experimental", "{}", "leave it out"),
    ("reasoning.mode", r#""standard""#, "use reasoning.effort"),
    ("truncation", r#""disabled""#, "shorten the input yourself"),
];

/// Preferences that agents send by default, so that refusing them would shut those agents out. Each
/// has a value that asks for what brim does anyway.
const IGNORED: [(&str, &str); 4] = [
    ("reasoning.context", r#""auto""#),
    ("reasoning.generate_summary", "null"),
    ("reasoning.summary", r#""none""#),
    ("text.verbosity", r#""medium""#),
];

/// Gives the fields that are ignored.
pub fn check(body: &Value) -> Result<Vec<String>, Error> {
    let is_set = |field: &str, neutral: &str| {
        let value = field.split('.').fold(body, |value, name| &value[name]);
        !value.is_null() && neutral.parse::<Value>().ok().as_ref() != Some(value)
    };
    for (field, neutral, advice) in REFUSED {
        if is_set(field, neutral) {
            let problem = format!("brim does not support this value; {advice}");
            return Err(Error::invalid(field, problem));
        }
    }
    let ignored = (IGNORED.into_iter()).filter(|(field, neutral)| is_set(field, neutral));
    Ok(ignored.map(|(field, _)| field.into()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_lists_each_field_that_is_refused_or_ignored() {
        let manual = include_str!("../../../../../docs/responses.md");
        let section = |heading| {
            manual
                .split(heading)
                .nth(1)
                .unwrap()
                .split("\n#")
                .next()
                .unwrap()
        };
        for (field, ..) in REFUSED {
            assert!(
                section("### Refused").contains(&format!("`{field}`")),
                "{field}"
            );
        }
        for (field, _) in IGNORED {
            assert!(
                section("### Ignored").contains(&format!("`{field}`")),
                "{field}"
            );
        }
    }
}
