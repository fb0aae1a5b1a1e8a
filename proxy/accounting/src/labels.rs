//! What a caller may attach to a request, to find it by in reports.

use std::collections::BTreeMap;

use brim_backend::Error;

const MAX_USER_CHARACTERS: usize = 256;
/// OpenAI's limits on `metadata`.
pub const MAX_TAGS: usize = 16;
const MAX_KEY_CHARACTERS: usize = 64;
const MAX_VALUE_CHARACTERS: usize = 512;

pub fn user(user: &str) -> Result<&str, Error> {
    within("user", "it", user, MAX_USER_CHARACTERS).map(|()| user)
}

/// Checks them, and gives them as the ledger stores them.
pub fn tags(tags: &BTreeMap<String, String>) -> Result<String, Error> {
    if tags.len() > MAX_TAGS {
        let problem = format!("has {} tags; the limit is {MAX_TAGS}", tags.len());
        return Err(Error::invalid("metadata", problem));
    }
    for (key, value) in tags {
        within("metadata", "a key", key, MAX_KEY_CHARACTERS)?;
        within("metadata", "a value", value, MAX_VALUE_CHARACTERS)?;
    }
    Ok(if tags.is_empty() {
        String::new()
    } else {
        serde_json::json!(tags).to_string()
    })
}

fn within(field: &str, what: &str, text: &str, most: usize) -> Result<(), Error> {
    match text.chars().nth(most) {
        Some(_) => Err(Error::invalid(
            field,
            format!("{what} is over the limit of {most} characters"),
        )),
        None => Ok(()),
    }
}
