//! A line of the output file or of the error file, in OpenAI's shape.

use anyhow::Result;
use brim_backend::Error;
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};
use uuid::Uuid;

/// JSON allows these inside a string, but Python's `splitlines` would end the line there.
const LINE_ENDS: [(char, &str); 3] = [
    ('\u{85}', r"\u0085"),
    ('\u{2028}', r"\u2028"),
    ('\u{2029}', r"\u2029"),
];

#[derive(Serialize)]
struct Output<'a> {
    id: String,
    custom_id: Option<&'a str>,
    response: Option<Response<'a>>,
    error: Option<Value>,
}

#[derive(Serialize)]
struct Response<'a> {
    status_code: u16,
    request_id: Option<String>,
    body: &'a RawValue,
}

/// The input line that a result is for.
pub struct Subject {
    pub number: u64,
    pub custom_id: Option<String>,
}

impl Subject {
    pub fn answered(&self, request_id: Uuid, body: &RawValue) -> Result<String> {
        let response = Response {
            status_code: 200,
            request_id: Some(request_id.simple().to_string()),
            body,
        };
        self.write(Some(response), None)
    }

    /// With the status and the body that its route gave.
    pub fn refused(&self, error: &Error, status_code: u16, body: &Value) -> Result<String> {
        let response = Response {
            status_code,
            request_id: None,
            body: &to_raw_value(body)?,
        };
        let code = body["error"]["code"].as_str().unwrap_or(match status_code {
            400..500 => "invalid_request",
            _ => "server_error",
        });
        let error = self.error(code, &error.message, error.field.as_deref());
        self.write(Some(response), Some(error))
    }

    /// For a line that no route answered.
    pub fn unsent(&self, code: &str, cause: &str) -> Result<String> {
        self.write(None, Some(self.error(code, cause, None)))
    }

    fn error(&self, code: &str, cause: &str, param: Option<&str>) -> Value {
        let message = format!("line {}: {cause}", self.number);
        json!({"code": code, "message": message, "param": param, "line": self.number})
    }

    fn write(&self, response: Option<Response>, error: Option<Value>) -> Result<String> {
        let line = serde_json::to_string(&Output {
            id: format!("batch_req_{}", Uuid::now_v7().simple()),
            custom_id: self.custom_id.as_deref(),
            response,
            error,
        })?;
        Ok(LINE_ENDS
            .iter()
            .fold(line, |line, (end, escaped)| line.replace(*end, escaped)))
    }
}
