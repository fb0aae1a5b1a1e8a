//! Reads a JSON body within its limits, and names the field at fault.

use std::convert::Infallible;
use std::marker::PhantomData;
use std::sync::Arc;

use axum::extract::{FromRequest, Request};
use brim_backend::{Error, ErrorKind};
use brim_workers::INLINE_BYTES;
use serde::de::{self, DeserializeOwned, IntoDeserializer};
use serde::{Deserialize, Deserializer};

use super::unsupported;
use crate::access::Caller;
use crate::body::{self, MemoryPermit};
use crate::gateway::Gateway;

pub const MAX_BODY_BYTES: usize = 16 << 20;
const JSON_DEPTH: usize = 100;
const JSON_VALUES: usize = 1_000_000;

/// What a route makes of a JSON body that is within the limits.
pub trait FromJson: Sized + Send + 'static {
    fn from_json(json: Vec<u8>) -> Result<Self, Error>;
}

/// It also refuses OpenAI's fields that brim doesn't support.
pub struct Strict<T>(pub T);

impl<T: DeserializeOwned + Send + 'static> FromJson for Strict<T> {
    fn from_json(json: Vec<u8>) -> Result<Self, Error> {
        parse_strictly(&json).map(Self)
    }
}

pub fn parse_strictly<T: DeserializeOwned>(json: &[u8]) -> Result<T, Error> {
    let parsed = parse(json)?;
    unsupported::check(&parse(json)?).map(|()| parsed)
}

/// A JSON body, whatever its content type.
pub struct Parsed<T>(pub Result<T, Error>, pub MemoryPermit);

impl<T: FromJson> FromRequest<Arc<Gateway>> for Parsed<T> {
    type Rejection = Infallible;

    async fn from_request(request: Request, gateway: &Arc<Gateway>) -> Result<Self, Infallible> {
        let (parts, body) = request.into_parts();
        let (memory, patience) = (&gateway.body_memory, gateway.settings().limits.body_timeout);
        let received = body::read(
            memory,
            patience,
            parts.extensions.get(),
            body,
            MAX_BODY_BYTES,
        );
        Ok(match received.await {
            Ok((bytes, permit)) if bytes.len() <= INLINE_BYTES => Self(read(bytes), permit),
            Ok((bytes, permit)) => {
                let tenant = parts.extensions.get().map_or("", Caller::tenant);
                let workers = gateway.workers.for_tenant(tenant);
                let parsed = workers.run(bytes.len(), move || read(bytes));
                Self(parsed.await, permit)
            }
            Err(error) => Self(Err(error), MemoryPermit::default()),
        })
    }
}

pub fn read<T: FromJson>(mut json: Vec<u8>) -> Result<T, Error> {
    let mark = "\u{feff}".as_bytes();
    json.drain(
        ..if json.starts_with(mark) {
            mark.len()
        } else {
            0
        },
    );
    check_shape(&json)?;
    mend_lone_surrogates(&mut json);
    T::from_json(json)
}

/// A client that cuts text by UTF-16 units leaves half a character. That becomes U+FFFD.
fn mend_lone_surrogates(json: &mut [u8]) {
    let unit = |json: &[u8], at: usize| {
        let digits = json.get(at..at + 6)?.strip_prefix(br"\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut at = 0;
    while let Some(found) = json.get(at..).and_then(|rest| memchr::memchr(b'\\', rest)) {
        at += found;
        at += match unit(json, at) {
            Some(0xd800..0xdc00) if matches!(unit(json, at + 6), Some(0xdc00..0xe000)) => 12,
            Some(0xd800..0xe000) => {
                json[at..at + 6].copy_from_slice(br"\ufffd");
                6
            }
            _ => 2,
        };
    }
}

/// Bounds the nesting and the number of values before any is built, even in fields that are ignored.
fn check_shape(json: &[u8]) -> Result<(), Error> {
    let over = |what: String| {
        Err(Error::new(
            ErrorKind::Invalid,
            format!("the body is over the limit of {what}"),
        ))
    };
    let (mut depth, mut values, mut rest) = (0_usize, 0, json);
    while let [byte, after @ ..] = rest {
        rest = after;
        match byte {
            b'"' => rest = after_string(rest),
            b'[' | b'{' => (depth, values) = (depth + 1, values + 1),
            b']' | b'}' => depth = depth.saturating_sub(1),
            b',' => values += 1,
            _ => continue,
        }
        if depth > JSON_DEPTH {
            return over(format!("{JSON_DEPTH} levels of nesting"));
        }
        if values > JSON_VALUES {
            return over(format!("{JSON_VALUES} JSON values"));
        }
    }
    Ok(())
}

fn after_string(mut rest: &[u8]) -> &[u8] {
    while let Some(index) = memchr::memchr2(b'"', b'\\', rest) {
        if rest[index] == b'"' {
            return &rest[index + 1..];
        }
        rest = rest.get(index + 2..).unwrap_or_default();
    }
    &[]
}

pub fn parse<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, Error> {
    let not_valid = |error| {
        Error::new(
            ErrorKind::Invalid,
            format!("the body is not a valid request: {error}"),
        )
    };
    let mut json = serde_json::Deserializer::from_slice(bytes);
    let parsed = serde_path_to_error::deserialize(&mut json).map_err(|error| {
        match error.path().to_string().trim_end_matches(['?', '.']) {
            "" => not_valid(error.into_inner()),
            field => Error::invalid(field, format!("{:.400}", error.inner().to_string())),
        }
    })?;
    json.end().map_err(not_valid)?;
    Ok(parsed)
}

/// A list that is refused as soon as it passes `MOST`. A lone string is a list of one.
pub struct List<T, const MOST: usize>(pub Vec<T>);

impl<'de, T: Deserialize<'de>, const MOST: usize> Deserialize<'de> for List<T, MOST> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer
            .deserialize_any(Items::<T, MOST>(PhantomData))
            .map(Self)
    }
}

struct Items<T, const MOST: usize>(PhantomData<T>);

impl<'de, T: Deserialize<'de>, const MOST: usize> de::Visitor<'de> for Items<T, MOST> {
    type Value = Vec<T>;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("a list")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<T>, E> {
        T::deserialize(text.into_deserializer()).map(|item| vec![item])
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut items: A) -> Result<Vec<T>, A::Error> {
        let mut list = Vec::new();
        while let Some(item) = items.next_element()? {
            if list.len() == MOST {
                return Err(de::Error::custom(format!(
                    "is over the limit of {MOST} items"
                )));
            }
            list.push(item);
        }
        Ok(list)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_a_character_becomes_the_replacement_character() {
        let json = br#"["a\ud83d", "\uDE00\ud83d\ude00", "\\ud83d\ud83d\ud83d\n"]"#;
        let expected = [
            "a\u{fffd}",
            "\u{fffd}\u{1f600}",
            "\\ud83d\u{fffd}\u{fffd}\n",
        ];
        let mut json = json.to_vec();
        mend_lone_surrogates(&mut json);
        assert_eq!(parse::<Vec<String>>(&json).unwrap(), expected);
    }

    #[test]
    fn only_brackets_outside_strings_count_as_nesting() {
        let nested = |depth| {
            format!(
                r#"{{"a\\": "\"{}", "b": {}{}}}"#,
                "[".repeat(500),
                "[".repeat(depth),
                "]".repeat(depth)
            )
        };
        assert!(read::<Strict<serde_json::Value>>(nested(JSON_DEPTH - 1).into()).is_ok());
        assert!(check_shape(nested(JSON_DEPTH).as_bytes()).is_err());
    }
}
