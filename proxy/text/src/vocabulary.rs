//! The bytes of each token.
//!
//! With this table a token becomes text in constant time, and a token that holds part of a
//! character keeps its raw bytes, which the tokenizer's own decoder would replace.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Result, bail};
use brim_backend::TokenId;
use serde_json::Value;
use tokenizers::Tokenizer;

use crate::markup::Markup;

#[derive(Clone, Default)]
pub struct Piece {
    pub bytes: Arc<[u8]>,
    pub special: bool,
}

pub struct Vocabulary {
    pieces: Vec<Piece>,
    longest: usize,
    /// SentencePiece marks the first word with a space that is not part of the text.
    pub drops_first_space: bool,
}

/// How a vocabulary spells bytes.
#[derive(Default)]
struct Spelling {
    /// Byte-level BPE has one character for each byte.
    alphabet: Option<HashMap<char, u8>>,
    replacements: Vec<(String, String)>,
    /// `<0x0A>` stands for that byte.
    byte_fallback: bool,
    /// WordPiece marks the pieces that continue a word, and not those that start one.
    continuation: Option<String>,
    drops_first_space: bool,
}

impl Vocabulary {
    /// The markup counts as text, even where the tokenizer has it as special tokens.
    pub fn new(tokenizer: &Tokenizer, markup: Markup) -> Result<Self> {
        let mut spelling = Spelling::default();
        spelling.learn(&serde_json::to_value(tokenizer.get_decoder())?)?;
        let vocabulary = tokenizer.get_vocab(true);
        let size = vocabulary.values().max().map_or(0, |&id| id as usize + 1);
        let mut pieces = vec![Piece::default(); size];
        for (token, id) in vocabulary {
            pieces[id as usize] = Piece {
                bytes: spelling.bytes(&token).into(),
                special: tokenizer.get_added_vocabulary().is_special_token(&token)
                    && !markup.is_tag(&token),
            };
        }
        Ok(Self {
            longest: pieces
                .iter()
                .map(|piece| piece.bytes.len())
                .fold(1, usize::max),
            drops_first_space: spelling.drops_first_space,
            pieces,
        })
    }

    pub fn numbered(vocabulary: usize) -> Self {
        let piece = |id| Piece {
            bytes: format!(" {id}").into_bytes().into(),
            special: false,
        };
        Self {
            pieces: (0..vocabulary).map(piece).collect(),
            longest: 1,
            drops_first_space: false,
        }
    }

    /// A model's vocabulary may be padded past its tokenizer's.
    pub fn get(&self, token: TokenId) -> Option<&Piece> {
        self.pieces.get(token as usize)
    }

    pub fn longest(&self) -> usize {
        self.longest
    }
}

impl Spelling {
    fn learn(&mut self, decoder: &Value) -> Result<()> {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        match decoder["type"].as_str().unwrap_or("missing") {
            "Sequence" => {
                for decoder in decoder["decoders"].as_array().into_iter().flatten() {
                    self.learn(decoder)?;
                }
            }
            "ByteLevel" => self.alphabet = Some(byte_level_alphabet()),
            "ByteFallback" => self.byte_fallback = true,
            "Fuse" => {}
            "WordPiece" => {
                (self.continuation, self.drops_first_space) =
                    (Some(text(&decoder["prefix"])), true);
            }
            "Replace" if decoder["pattern"]["String"].is_string() => {
                self.replacements.push((
                    text(&decoder["pattern"]["String"]),
                    text(&decoder["content"]),
                ));
            }
            "Metaspace" => {
                self.replacements
                    .push((text(&decoder["replacement"]), " ".into()));
                self.drops_first_space = decoder["prepend_scheme"] != "never";
            }
            "Strip"
                if decoder["content"] == " " && decoder["start"] == 1 && decoder["stop"] == 0 =>
            {
                self.drops_first_space = true;
            }
            other => bail!(
                "its decoder is {other}; brim supports byte-level BPE, SentencePiece and WordPiece decoders"
            ),
        }
        Ok(())
    }

    fn bytes(&self, token: &str) -> Vec<u8> {
        if let Some(alphabet) = &self.alphabet {
            // An added token may be spelled in plain text.
            let bytes: Option<_> = token.chars().map(|c| alphabet.get(&c).copied()).collect();
            return bytes.unwrap_or_else(|| token.into());
        }
        if let Some(prefix) = &self.continuation {
            return (token.strip_prefix(prefix))
                .map_or_else(|| format!(" {token}").into(), Into::into);
        }
        let hex = token
            .strip_prefix("<0x")
            .and_then(|rest| rest.strip_suffix('>'));
        match hex.map(|hex| (hex.len(), u8::from_str_radix(hex, 16))) {
            Some((2, Ok(byte))) if self.byte_fallback => vec![byte],
            _ => (self.replacements.iter())
                .fold(token.to_owned(), |text, (from, to)| text.replace(from, to))
                .into(),
        }
    }
}

/// Printable Latin-1 stands for itself; the other bytes take the characters from U+0100, in order.
fn byte_level_alphabet() -> HashMap<char, u8> {
    let (printable, other): (Vec<u8>, Vec<u8>) =
        (0..=u8::MAX).partition(|byte| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..));
    let printable = printable.into_iter().map(|byte| (char::from(byte), byte));
    printable.chain(('\u{100}'..).zip(other)).collect()
}
