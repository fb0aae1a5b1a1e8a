//! Joins a stream's chunks into the response that the upstream would have given whole.

use serde_json::{Map, Value, json};

type Object = Map<String, Value>;

#[derive(Default)]
pub struct Whole {
    envelope: Object,
    choices: Vec<Object>,
}

impl Whole {
    /// Its choices' indices must have been checked.
    pub fn add(&mut self, mut chunk: Object) {
        let choices = chunk.shift_remove("choices");
        chunk
            .into_iter()
            .for_each(|(name, value)| replace(&mut self.envelope, name, value));
        for part in objects(choices) {
            let index = part.get("index").and_then(Value::as_u64).unwrap_or(0) as usize;
            self.choices
                .resize_with(self.choices.len().max(index + 1), Object::new);
            let choice = &mut self.choices[index];
            for (name, value) in part {
                match &*name {
                    "delta" => append(choice.entry("message").or_insert(json!({})), value),
                    "text" | "logprobs" | "token_ids" => {
                        append(choice.entry(name).or_insert(Value::Null), value)
                    }
                    _ => replace(choice, name, value),
                }
            }
        }
    }

    pub fn finish(mut self, is_chat: bool) -> Object {
        self.choices.retain(|choice| !choice.is_empty());
        for choice in self.choices.iter_mut().filter(|_| is_chat) {
            let Some(message) = choice.entry("message").or_insert(json!({})).as_object_mut() else {
                continue;
            };
            let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut);
            let calls = calls.into_iter().flatten().filter_map(Value::as_object_mut);
            let call_count = calls.map(|call| call.shift_remove("index")).count();
            message.entry("role").or_insert("assistant".into());
            // OpenAI's schema requires it, and no chunk need have it.
            message.entry("refusal").or_insert(Value::Null);
            let content = message.entry("content").or_insert(Value::Null);
            if content.is_null() && call_count == 0 {
                *content = "".into();
            }
        }
        let object = if is_chat {
            "chat.completion"
        } else {
            "text_completion"
        };
        self.envelope.insert("object".into(), object.into());
        self.envelope.insert("choices".into(), self.choices.into());
        self.envelope
    }
}

/// A whole response as the one chunk that holds it all.
pub fn as_chunk(json: &[u8]) -> Option<Vec<u8>> {
    let mut response: Object = serde_json::from_slice(json).ok()?;
    let choices = response.get_mut("choices").and_then(Value::as_array_mut);
    for choice in choices
        .into_iter()
        .flatten()
        .filter_map(Value::as_object_mut)
    {
        if let Some(mut message) = choice.shift_remove("message") {
            let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut);
            for (index, call) in calls
                .into_iter()
                .flatten()
                .filter_map(Value::as_object_mut)
                .enumerate()
            {
                call.insert("index".into(), index.into());
            }
            choice.insert("delta".into(), message);
        }
    }
    if response
        .get("object")
        .is_some_and(|object| object == "chat.completion")
    {
        response.insert("object".into(), "chat.completion.chunk".into());
    }
    serde_json::to_vec(&response).ok()
}

fn objects(list: Option<Value>) -> impl Iterator<Item = Object> {
    let items = match list {
        Some(Value::Array(items)) => items,
        _ => Vec::new(),
    };
    items.into_iter().filter_map(|item| match item {
        Value::Object(object) => Some(object),
        _ => None,
    })
}

/// A later `null` takes nothing away.
fn replace(object: &mut Object, name: String, value: Value) {
    let old = object.entry(name).or_insert(Value::Null);
    if !value.is_null() {
        *old = value;
    }
}

/// Strings and lists grow. An item of a list that has an `index` is a piece of the item with that index.
fn append(sum: &mut Value, piece: Value) {
    match (sum, piece) {
        (_, Value::Null) => {}
        (Value::String(sum), Value::String(piece)) => *sum += &piece,
        (Value::Array(sum), Value::Array(pieces)) => {
            for piece in pieces {
                let begun = piece.get("index").and_then(|index| {
                    sum.iter()
                        .rposition(|item| item.get("index") == Some(index))
                });
                match begun {
                    Some(at) => append(&mut sum[at], piece),
                    None => sum.push(piece),
                }
            }
        }
        (Value::Object(sum), Value::Object(piece)) => {
            for (name, value) in piece {
                // Some servers give these again in every piece.
                let is_repeated = matches!(&*name, "role" | "id" | "type" | "name");
                let old = sum.entry(name).or_insert(Value::Null);
                if !is_repeated || old.is_null() || old == "" {
                    append(old, value);
                }
            }
        }
        (sum, piece) => *sum = piece,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn joined(chunks: impl IntoIterator<Item = Value>) -> Value {
        let mut whole = Whole::default();
        objects(Some(chunks.into_iter().collect())).for_each(|chunk| whole.add(chunk));
        whole.finish(true).into()
    }

    #[test]
    fn pieces_of_text_calls_and_logprobs_join_and_a_whole_response_survives() {
        let call = |index, id: Value, name: Value, arguments| json!({"tool_calls": [{"index": index, "id": id, "type": "function", "function": {"name": name, "arguments": arguments}}]});
        let deltas = [
            json!({"role": "assistant", "content": null}),
            json!({"role": "assistant", "reasoning": "Hm"}),
            json!({"reasoning": "m."}),
            call(0, json!("a"), json!("f"), "{"),
            call(1, json!("b"), json!("g"), "{}"),
            call(0, json!(null), json!(null), "}"),
        ];
        let chunks = deltas.into_iter().enumerate().map(|(at, delta)| {
            let (logprobs, reason) = (json!({"content": [{"token": at}]}), (at == 5).then_some("tool_calls"));
            json!({"id": "x", "extra": (at == 1).then_some(7), "choices": [{"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": reason}]})
        });
        let done = |id, name| json!({"id": id, "type": "function", "function": {"name": name, "arguments": "{}"}});
        let message = json!({"role": "assistant", "content": null, "refusal": null, "reasoning": "Hmm.", "tool_calls": [done("a", "f"), done("b", "g")]});
        let logprobs = json!({"content": Vec::from_iter((0..6).map(|at| json!({"token": at})))});
        let choice = json!({"index": 0, "message": message, "logprobs": logprobs, "finish_reason": "tool_calls"});
        let expected =
            json!({"id": "x", "object": "chat.completion", "extra": 7, "choices": [choice]});
        assert_eq!(joined(chunks), expected);

        let chunk = as_chunk(expected.to_string().as_bytes()).unwrap();
        assert_eq!(joined([serde_json::from_slice(&chunk).unwrap()]), expected);
    }
}
