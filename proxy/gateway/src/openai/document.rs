//! The OpenAPI document, put together from each API's part.

use std::sync::LazyLock;

use serde_json::Value;

const PARTS: [&str; 3] = [
    include_str!("openapi.json"),
    super::pooling::OPENAPI,
    super::batch::OPENAPI,
];

pub static OPENAPI: LazyLock<String> = LazyLock::new(|| {
    let mut whole = Value::Null;
    for part in PARTS {
        merge(&mut whole, part.parse().unwrap_or_default());
    }
    whole.to_string()
});

fn merge(whole: &mut Value, part: Value) {
    match (whole, part) {
        (Value::Object(whole), Value::Object(part)) => {
            for (name, value) in part {
                merge(whole.entry(name).or_insert(Value::Null), value);
            }
        }
        (whole, part) => *whole = part,
    }
}
