//! The tokens that end an answer. A file names one or two, and a chat model often has more.

use std::collections::BTreeSet;

use anyhow::Result;
use brim_gguf::{Header, Value};
use brim_step::TokenId;

const CONTROL: usize = 3;
const USER_DEFINED: usize = 4;
/// Each with its type, since another vocabulary may have the same text as a plain token.
const END_TEXTS: [(&str, usize); 14] = [
    ("</s>", CONTROL),
    ("<end_of_turn>", CONTROL),
    ("<eos>", CONTROL),
    ("<turn|>", CONTROL),
    ("<|call|>", CONTROL),
    ("<|end|>", CONTROL),
    ("<|end_of_text|>", CONTROL),
    ("<|endoftext|>", CONTROL),
    ("<|eom_id|>", CONTROL),
    ("<|eot_id|>", CONTROL),
    ("<|im_end|>", CONTROL),
    ("<|return|>", CONTROL),
    ("<|tool_response>", CONTROL),
    ("<|tool_response>", USER_DEFINED),
];

/// In order.
pub fn read(header: &Header, vocabulary: usize) -> Result<Vec<TokenId>> {
    let mut tokens = BTreeSet::new();
    for role in ["eos", "eot", "eom"] {
        tokens.extend(header.get(&format!("tokenizer.ggml.{role}_token_id"), Value::as_usize)?);
    }
    let list = |key| anyhow::Ok(header.get(key, Value::as_list)?.unwrap_or_default());
    let (texts, kinds) = (
        list("tokenizer.ggml.tokens")?,
        list("tokenizer.ggml.token_type")?,
    );
    for (token, (text, kind)) in texts.iter().zip(kinds).enumerate() {
        if text
            .as_str()
            .zip(kind.as_usize())
            .is_some_and(|both| END_TEXTS.contains(&both))
        {
            tokens.insert(token);
        }
    }
    // In gpt-oss's format, `<|end|>` ends only one of an answer's messages.
    if texts.iter().any(|text| text.as_str() == Some("<|return|>")) {
        tokens.retain(|&token| texts.get(token).and_then(Value::as_str) != Some("<|end|>"));
    }
    let inside = tokens.range(..vocabulary);
    Ok(inside.map(|&token| token as TokenId).collect())
}
