//! What a line holds around its request's body.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::split::trimmed;
use crate::options::MAX_NAME_CHARACTERS;

/// Any value is taken at first, so that a bad line still gives its `custom_id`.
#[derive(Deserialize)]
struct Fields<'a> {
    #[serde(borrow)]
    custom_id: Option<&'a RawValue>,
    #[serde(borrow)]
    method: Option<&'a RawValue>,
    #[serde(borrow)]
    url: Option<&'a RawValue>,
    #[serde(borrow)]
    body: Option<&'a RawValue>,
}

pub struct Envelope<'a> {
    pub custom_id: Option<String>,
    pub url: Option<String>,
    /// Or what is wrong with the line.
    pub body: Result<&'a str, String>,
}

fn string(value: Option<&RawValue>) -> Option<String> {
    serde_json::from_str(value?.get()).ok()
}

impl<'a> Envelope<'a> {
    pub fn read(line: &'a [u8]) -> Self {
        let bad = |custom_id, problem| Self {
            custom_id,
            url: None,
            body: Err(problem),
        };
        let line = trimmed(line);
        let Ok(text) = str::from_utf8(line) else {
            let custom_id = Envelope::read(String::from_utf8_lossy(line).as_bytes()).custom_id;
            return bad(custom_id, "it is not UTF-8; save the file as UTF-8".into());
        };
        if !text.starts_with('{') {
            let problem = "it is not a JSON object; write each request as one object on one line";
            return bad(None, problem.into());
        }
        let fields: Fields = match serde_json::from_str(text) {
            Ok(fields) => fields,
            Err(error) => {
                let cause = error.to_string().replace("at line 1 column", "at column");
                return bad(None, format!("it is not valid JSON: {cause}"));
            }
        };
        let fits = |id: &String| (1..=MAX_NAME_CHARACTERS).contains(&id.chars().count());
        let (custom_id, url) = (string(fields.custom_id).filter(fits), string(fields.url));
        let is_post = string(fields.method).is_some_and(|name| name.eq_ignore_ascii_case("POST"));
        let body = if custom_id.is_none() {
            Err(format!(
                "custom_id must be a string of 1 to {MAX_NAME_CHARACTERS} characters"
            ))
        } else if fields.method.is_some() && !is_post {
            Err("method must be POST".into())
        } else if fields.url.is_some() && url.is_none() {
            Err("url must be a string".into())
        } else {
            let body = fields.body.map(RawValue::get);
            (body.filter(|body| body.starts_with('{')))
                .ok_or_else(|| "body must be a JSON object".into())
        };
        Self {
            custom_id,
            url,
            body,
        }
    }

    pub fn body_for(&self, endpoint: &str) -> Result<&'a str, String> {
        let body = self.body.clone()?;
        match self.url.as_deref().filter(|url| *url != endpoint) {
            Some(url) => Err(format!(
                "url is {url:.80}, but this batch's endpoint is {endpoint}"
            )),
            None => Ok(body),
        }
    }
}
