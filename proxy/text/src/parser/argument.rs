//! One value that a model writes as plain text, on its way to JSON.

use std::mem::take;

use serde_json::Value;

use crate::types::Types;

/// A string is streamed, since it may be a whole file. Any other value waits for its end.
#[derive(Clone)]
pub struct Argument {
    types: Types,
    text: String,
    is_streaming: bool,
}

impl Argument {
    pub fn new(types: Types) -> Self {
        Self {
            types,
            text: String::new(),
            is_streaming: false,
        }
    }

    pub fn push(&mut self, text: &str, json: &mut String) {
        self.text += text;
        if self.is_streaming || self.types.is_text() && self.text.len() > "null".len() {
            self.stream(json);
        }
    }

    pub fn finish(&mut self, json: &mut String) {
        let is_null = self.types.has_null() && ["null", "None"].contains(&&*self.text);
        if self.types.is_text() && !is_null {
            self.stream(json);
            json.push('"');
        } else {
            *json += &self.types.json_of(&self.text);
        }
    }

    fn stream(&mut self, json: &mut String) {
        let string = quoted(&take(&mut self.text));
        *json += &string[usize::from(self.is_streaming)..string.len() - 1];
        self.is_streaming = true;
    }
}

pub fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}
