//! A short key that sorts requests with a common prefix side by side, while the prefix cache still has it.
//!
//! It holds hashes of ever longer beginnings of the prompt, so a whole file is sorted with no text in memory.

use std::hash::{DefaultHasher, Hasher};

use serde::Deserialize;
use serde_json::value::RawValue;

/// The last reaches about 70 kB into the prompt.
pub type Key = [u32; 24];

const FIRST_BYTES: usize = 32;

/// In the order in which a prompt has them.
#[derive(Default, Deserialize)]
struct Prompt<'a> {
    #[serde(borrow)]
    model: Option<&'a RawValue>,
    #[serde(borrow)]
    tools: Option<&'a RawValue>,
    #[serde(borrow)]
    messages: Option<&'a RawValue>,
    #[serde(borrow)]
    prompt: Option<&'a RawValue>,
}

pub fn key(body: &str) -> Key {
    let read: Prompt = serde_json::from_str(body).unwrap_or_default();
    let parts = [read.model, read.tools, read.messages, read.prompt];
    let mut bytes = (parts.into_iter().flatten()).flat_map(|part| part.get().bytes());
    let (mut hasher, mut done, mut piece) = (DefaultHasher::new(), 0, Vec::new());
    std::array::from_fn(|_| {
        let reach = FIRST_BYTES.max(done * 7 / 5);
        piece.clear();
        piece.extend(bytes.by_ref().take(reach - done));
        hasher.write(&piece);
        done = reach;
        hasher.finish() as u32
    })
}
