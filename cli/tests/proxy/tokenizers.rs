//! Small tokenizers of the two kinds that models use. In both, token `n` below 256 is byte `n`.

use brim_step::TokenId;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

pub const START: TokenId = 256;
pub const END: TokenId = 257;
pub const GO: TokenId = 258;
/// An end token that the tokenizer doesn't mark as special.
pub const OTHER_END: TokenId = 259;
const WORDS: [&str; 6] = ["END", " Hello", " world", " the", "re. ST", "OP now"];
pub const VOCABULARY: usize = 272;

pub const TEMPLATE: &str = "{{ bos_token }}{% for m in messages %}\
    {% if m.content == 'forbidden' %}{{ raise_exception('Roles must alternate') }}{% endif %}\
    {{ m.role }}: {{ m.content }};{% endfor %}<go>";

pub fn word(text: &str) -> TokenId {
    OTHER_END + WORDS.iter().position(|&word| word == text).unwrap() as TokenId
}

pub fn bytes(text: &str) -> Vec<TokenId> {
    text.bytes().map(Into::into).collect()
}

pub fn byte_level() -> Value {
    let mut moved = '\u{100}'..;
    let spell = |byte: u8| match byte {
        33..=126 | 161..=172 | 174.. => char::from(byte).to_string(),
        _ => moved.next().unwrap().to_string(),
    };
    let part = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
    let mut tokenizer = tokenizer((0..=255).map(spell), "Ġ");
    (tokenizer["pre_tokenizer"], tokenizer["decoder"]) = (part.clone(), part);
    tokenizer
}

/// Adds a start token, and marks spaces as Llama 2's does.
pub fn sentence_piece() -> Value {
    let mut tokenizer = tokenizer((0..=255).map(|byte| format!("<0x{byte:02X}>")), "▁");
    tokenizer["model"]["byte_fallback"] = true.into();
    tokenizer["decoder"] = json!({"type": "Sequence", "decoders": [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]});
    let single = json!([{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
    tokenizer["post_processor"] = json!({
        "type": "TemplateProcessing", "single": single, "pair": single,
        "special_tokens": {"<s>": {"id": "<s>", "ids": [START], "tokens": ["<s>"]}},
    });
    tokenizer["truncation"] =
        json!({"max_length": 4, "strategy": "LongestFirst", "stride": 0, "direction": "Right"});
    tokenizer
}

fn tokenizer(bytes: impl Iterator<Item = String>, space: &str) -> Value {
    let special = ["<s>", "</s>", "<go>"];
    let tokens = bytes
        .chain(special.map(Into::into))
        .chain(WORDS.map(|word| word.replace(' ', space)));
    let vocabulary: Map<_, _> = tokens.zip((0..).map(Value::from)).collect();
    let added = special.map(|token| {
        json!({
            "id": vocabulary[token], "content": token, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    });
    json!({"version": "1.0", "added_tokens": added, "model": {"type": "BPE", "vocab": vocabulary, "merges": []}})
}

pub fn folder(tokenizer: &Value, config: &Value) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    std::fs::write(
        folder.path().join("tokenizer_config.json"),
        config.to_string(),
    )
    .unwrap();
    folder
}

pub fn config() -> Value {
    json!({"bos_token": {"content": "<s>"}, "chat_template": TEMPLATE})
}
