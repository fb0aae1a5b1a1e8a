//! Writes small GGUF headers.

use std::collections::BTreeMap;

use brim_gguf::Header;
use brim_text::Tokenizer;

/// A value's type and its bytes.
#[derive(Clone)]
pub struct Raw(pub u32, pub Vec<u8>);

pub fn number(value: u32) -> Raw {
    Raw(4, value.to_le_bytes().into())
}

pub fn float(value: f32) -> Raw {
    Raw(6, value.to_le_bytes().into())
}

pub fn flag(value: bool) -> Raw {
    Raw(7, vec![value.into()])
}

pub fn text(value: impl AsRef<[u8]>) -> Raw {
    let bytes = value.as_ref();
    Raw(8, [&(bytes.len() as u64).to_le_bytes(), bytes].concat())
}

/// A list's type and count, with no items.
pub fn claim(kind: u32, count: u64) -> Raw {
    Raw(9, [&kind.to_le_bytes()[..], &count.to_le_bytes()].concat())
}

pub fn list(items: impl IntoIterator<Item = Raw>) -> Raw {
    let items: Vec<_> = items.into_iter().collect();
    let mut list = claim(items.first().map_or(8, |item| item.0), items.len() as u64);
    list.1.extend(items.into_iter().flat_map(|item| item.1));
    list
}

#[derive(Clone, Default)]
pub struct File {
    metadata: BTreeMap<String, Raw>,
    tensors: Vec<Vec<u8>>,
}

impl File {
    pub fn with(mut self, key: &str, value: Raw) -> Self {
        self.metadata.insert(key.into(), value);
        self
    }

    /// Sets a key under `tokenizer.ggml`.
    pub fn ggml(self, key: &str, value: Raw) -> Self {
        self.with(&format!("tokenizer.ggml.{key}"), value)
    }

    pub fn tensor(mut self, name: &str, dims: &[u64], kind: u32, offset: u64) -> Self {
        let mut bytes = text(name).1;
        bytes.extend((dims.len() as u32).to_le_bytes());
        bytes.extend(dims.iter().flat_map(|dim| dim.to_le_bytes()));
        bytes.extend(kind.to_le_bytes());
        bytes.extend(offset.to_le_bytes());
        self.tensors.push(bytes);
        self
    }

    pub fn bytes(&self) -> Vec<u8> {
        let mut bytes = b"GGUF\x03\0\0\0".to_vec();
        bytes.extend((self.tensors.len() as u64).to_le_bytes());
        bytes.extend((self.metadata.len() as u64).to_le_bytes());
        for (key, Raw(kind, value)) in &self.metadata {
            bytes.extend(text(key).1);
            bytes.extend(kind.to_le_bytes());
            bytes.extend(value);
        }
        bytes.extend(self.tensors.concat());
        bytes
    }

    pub fn tokenizer(&self) -> anyhow::Result<Tokenizer> {
        Tokenizer::load(saved(&self.bytes()).path())
    }
}

pub fn parse(mut bytes: &[u8]) -> anyhow::Result<Header> {
    let file_bytes = bytes.len() as u64;
    Header::from_reader(&mut bytes, file_bytes)
}

pub fn saved(bytes: &[u8]) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::with_suffix(".GGUF").unwrap();
    std::fs::write(file.path(), bytes).unwrap();
    file
}

#[track_caller]
pub fn assert_refused<T>(result: anyhow::Result<T>, cause: &str) {
    let error = format!("{:#}", result.err().expect(cause));
    assert!(error.contains(cause), "{error}");
}

/// With each token's type.
pub fn vocabulary(model: &str, tokens: &[(&str, u32)]) -> File {
    File::default()
        .ggml("model", text(model))
        .ggml("tokens", list(tokens.iter().map(|token| text(token.0))))
        .ggml(
            "token_type",
            list(tokens.iter().map(|token| number(token.1))),
        )
}

/// No merge makes "ba".
pub fn byte_level(pre_tokenizer: &str) -> File {
    let normal = "a b Ġ 1 B Ã © ab Ġab 11 1111 Ġ1 aB ba e Ì ģ eÌ".split(' ');
    let mut tokens = vec![("<s>", 3), ("</s>", 4), ("[PAD2]", 4), ("<a b>", 4)];
    tokens.extend(normal.map(|token| (token, 1)));
    tokens.extend([("unused", 5), ("<think>", 3)]);
    let merges = ["a b", "Ġ ab", "1 1", "11 11", "Ġ 1", "a B", "e Ì"];
    vocabulary("gpt2", &tokens)
        .ggml("pre", text(pre_tokenizer))
        .ggml("merges", list(merges.map(text)))
        .ggml("bos_token_id", number(0))
        .ggml("eos_token_id", number(1))
}

/// "bc" has a higher score than "ab", though it comes later.
pub fn sentence_piece() -> File {
    let mut tokens = vec![("<unk>", 2), ("<s>", 3), ("</s>", 3)];
    tokens.extend([("<0xC3>", 6), ("<0xA9>", 6)]);
    tokens.extend("▁▁ ▁▁▁ ab bc ▁b ▁ a b c".split(' ').map(|token| (token, 1)));
    let mut scores = [0.0; 14];
    scores[5..10].copy_from_slice(&[-1e9, -1e9, -2.0, -1.0, -3.0]);
    vocabulary("llama", &tokens).ggml("scores", list(scores.map(float)))
}
