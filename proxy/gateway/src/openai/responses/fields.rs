//! Takes typed values out of a JSON object, and names the field at fault as the client wrote it.

use brim_backend::Error;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// An object, with its place in the body. A field that is `null` counts as absent.
pub struct Fields {
    pub path: String,
    pub rest: Map<String, Value>,
}

impl Fields {
    pub fn new(path: String, value: Value) -> Result<Self, Error> {
        match value {
            Value::Object(rest) => Ok(Self { path, rest }),
            _ => Err(Error::invalid(&path, "must be an object")),
        }
    }

    pub fn path_of(&self, name: &str) -> String {
        joined(&self.path, name)
    }

    pub fn value(&mut self, name: &str) -> Option<Value> {
        self.rest.remove(name).filter(|value| !value.is_null())
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, Error> {
        let value = self.value(name);
        (value.map(|value| typed(&self.path_of(name), value))).transpose()
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T, Error> {
        (self.take(name)?).ok_or_else(|| Error::invalid(&self.path_of(name), "is required"))
    }

    /// One that is absent is empty.
    pub fn object(&mut self, name: &str) -> Result<Self, Error> {
        let value = self.value(name).unwrap_or(Map::new().into());
        Self::new(self.path_of(name), value)
    }

    /// A list of up to `most` objects. One that is absent is empty.
    pub fn objects(&mut self, name: &str, most: usize) -> Result<Vec<Self>, Error> {
        let path = self.path_of(name);
        match self.value(name) {
            None => Ok(Vec::new()),
            Some(Value::Array(list)) if list.len() > most => Err(Error::invalid(
                &path,
                format!("is over the limit of {most} items"),
            )),
            Some(Value::Array(list)) => (list.into_iter().enumerate())
                .map(|(index, value)| Self::new(format!("{path}[{index}]"), value))
                .collect(),
            Some(_) => Err(Error::invalid(&path, "must be a list")),
        }
    }
}

pub fn typed<T: DeserializeOwned>(path: &str, value: Value) -> Result<T, Error> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let inner = error.path().to_string();
        let field = joined(path, inner.trim_end_matches(['?', '.']));
        Error::invalid(&field, format!("{:.400}", error.inner().to_string()))
    })
}

/// The same error, about another field.
pub fn renamed(mut error: Error, name: impl FnOnce(&str) -> Option<String>) -> Error {
    if let Some(old) = error.field.as_deref()
        && let Some(new) = name(old)
    {
        if let Some(problem) = error.message.strip_prefix(old) {
            error.message = format!("{new}{problem}");
        }
        error.field = Some(new);
    }
    error
}

fn joined(path: &str, name: &str) -> String {
    let needs_dot = !path.is_empty() && !name.is_empty() && !name.starts_with('[');
    format!("{path}{}{name}", if needs_dot { "." } else { "" })
}
