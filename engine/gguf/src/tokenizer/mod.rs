//! The tokenizer in `tokenizer.*`, checked and described as plain BPE. `brim-text` builds it.

mod merges;
mod pre_tokenizer;

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result, bail, ensure};

use crate::header::Header;
use crate::value::Value;
pub use merges::Merge;
pub use pre_tokenizer::PreTokenizer;

/// How SentencePiece spells a space.
pub const SPACE_MARK: char = '▁';

const MODEL: &str = "tokenizer.ggml.model";
/// It spells text as SentencePiece does, but lists its merges.
const GEMMA4: &str = "gemma4";
/// A chat template's name for a token, and the metadata's.
const ROLES: [(&str, &str); 4] = [
    ("bos_token", "tokenizer.ggml.bos_token_id"),
    ("eos_token", "tokenizer.ggml.eos_token_id"),
    ("unk_token", "tokenizer.ggml.unknown_token_id"),
    ("pad_token", "tokenizer.ggml.padding_token_id"),
];

pub struct TokenizerInfo<'a> {
    pub model: Model,
    /// In order, without those that only pad the vocabulary. No two have the same text.
    pub tokens: Vec<Token<'a>>,
    pub merges: Vec<Merge<'a>>,
    /// Whether text is put in Unicode's composed form first.
    pub nfc: bool,
    /// Phi-3's tags take the white space after them. A file has no key for that.
    tags_take_space: bool,
    /// The token to put before a prompt.
    pub add_bos: Option<u32>,
    /// The token to put after a prompt.
    pub add_eos: Option<u32>,
    /// `bos_token` and the like.
    pub roles: BTreeMap<&'static str, Token<'a>>,
    pub chat_template: Option<&'a str>,
    pub tool_use_template: Option<&'a str>,
}

#[derive(Clone, Copy, Debug)]
pub enum Model {
    ByteLevel(PreTokenizer),
    SentencePiece(SpacePrefix),
}

/// Where SentencePiece adds a space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SpacePrefix {
    Never,
    /// Before a text that doesn't start with a space or an added token.
    First,
    /// Before a text, and after each added token in it.
    Always,
}

#[derive(Clone, Copy, Debug)]
pub struct Token<'a> {
    pub id: u32,
    pub text: &'a str,
    pub kind: TokenKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenKind {
    Normal,
    /// `<0x0A>` and the like.
    Byte,
    /// Matched whole in a prompt, and shown in an answer.
    UserDefined,
    /// Matched whole in a prompt, and hidden in an answer.
    Special,
}

impl<'a> TokenizerInfo<'a> {
    /// Whether the file was written with a tokenizer, usable or not.
    pub fn is_in(header: &Header) -> bool {
        let model = header.metadata.get(MODEL);
        model.is_some_and(|model| !matches!(model.as_str(), Some("none" | "no_vocab")))
    }

    pub fn of(header: &'a Header) -> Result<Self> {
        let flag = |key| header.get(key, Value::as_bool);
        let model = Model::of(header)?;
        let texts = required(header, "tokenizer.ggml.tokens", Value::as_str)?;
        let mut tokens = tokens(header, &texts)?;
        let roles = roles(header, model, &mut tokens)?;
        let merges = match (model, header.get(MODEL, Value::as_str)?) {
            (Model::ByteLevel(_), _) | (_, Some(GEMMA4)) => {
                let lines = required(header, "tokenizer.ggml.merges", Value::as_str)?;
                merges::listed(&lines, &tokens)?
            }
            (Model::SentencePiece(_), _) => {
                let scores = per_token(header, "tokenizer.ggml.scores", &texts, Value::as_f32)?;
                merges::by_score(&scores, &tokens)?
            }
        };
        let (adds_bos, nfc) = match model {
            Model::ByteLevel(PreTokenizer { adds_bos, nfc, .. }) => (adds_bos, nfc),
            Model::SentencePiece(_) => (true, false),
        };
        let is_phi3 = header.get("general.architecture", Value::as_str)? == Some("phi3")
            && matches!(model, Model::SentencePiece(_));
        let added = |role: &str, adds: bool| {
            let missing = || format!("it adds a {role} to prompts, but names none");
            let id = || roles.get(role).map(|token| token.id).with_context(missing);
            adds.then(id).transpose()
        };
        let adds_bos = flag("tokenizer.ggml.add_bos_token")?.unwrap_or(adds_bos);
        let adds_eos = flag("tokenizer.ggml.add_eos_token")?.unwrap_or(false);
        Ok(Self {
            model,
            tokens,
            merges,
            nfc: flag("tokenizer.ggml.normalizer.nfc")?.unwrap_or(nfc),
            tags_take_space: is_phi3,
            add_bos: added("bos_token", adds_bos)?,
            add_eos: added("eos_token", adds_eos)?,
            roles,
            chat_template: header.get("tokenizer.chat_template", Value::as_str)?,
            tool_use_template: header.get("tokenizer.chat_template.tool_use", Value::as_str)?,
        })
    }

    /// Whether an added token takes the white space that follows it in a prompt.
    pub fn takes_space(&self, token: &Token) -> bool {
        self.tags_take_space && !["<unk>", "<s>", "<|endoftext|>"].contains(&token.text)
    }
}

impl Model {
    fn of(header: &Header) -> Result<Self> {
        match header.get(MODEL, Value::as_str)? {
            Some("gpt2") => {
                let name = header.get("tokenizer.ggml.pre", Value::as_str)?;
                let name = name.filter(|&name| name != "default").context(
                    "it does not name its pre-tokenizer in tokenizer.ggml.pre; convert the model again",
                )?;
                PreTokenizer::named(name).map(Self::ByteLevel)
            }
            Some("llama") => {
                let adds = header.get("tokenizer.ggml.add_space_prefix", Value::as_bool)?;
                let scheme =
                    header.get("tokenizer.ggml.metaspace.prepend_scheme", Value::as_str)?;
                Ok(Self::SentencePiece(match (adds, scheme) {
                    (Some(false), _) | (_, Some("never")) => SpacePrefix::Never,
                    (_, Some("first")) => SpacePrefix::First,
                    (_, Some("always") | None) => SpacePrefix::Always,
                    (_, Some(other)) => bail!("it has the unknown prepend_scheme {other:.100}"),
                }))
            }
            Some(GEMMA4) => Ok(Self::SentencePiece(SpacePrefix::Never)),
            Some(other) => bail!(
                "its tokenizer is {other:.100}; brim supports gpt2 (byte-level BPE), llama (SentencePiece) and gemma4"
            ),
            None => bail!("it has no {MODEL}"),
        }
    }
}

fn required<'a, T>(
    header: &'a Header,
    key: &str,
    item: fn(&'a Value) -> Option<T>,
) -> Result<Vec<T>> {
    let list = header.get(key, |value| value.as_list()?.iter().map(item).collect())?;
    list.with_context(|| format!("it has no {key}"))
}

fn per_token<'a, T>(
    header: &'a Header,
    key: &str,
    texts: &[&str],
    item: fn(&'a Value) -> Option<T>,
) -> Result<Vec<T>> {
    let list = required(header, key, item)?;
    let (items, tokens) = (list.len(), texts.len());
    ensure!(
        items == tokens,
        "its {key} has {items} items, for {tokens} tokens"
    );
    Ok(list)
}

fn tokens<'a>(header: &Header, texts: &[&'a str]) -> Result<Vec<Token<'a>>> {
    let kinds = per_token(header, "tokenizer.ggml.token_type", texts, Value::as_usize)?;
    let mut tokens = Vec::with_capacity(texts.len());
    let mut seen = HashSet::with_capacity(texts.len());
    for (id, (&text, kind)) in (0..).zip(texts.iter().zip(kinds)) {
        // Older converters gave their padding other types than "unused".
        let is_padding = || text.starts_with("[PAD") && text == format!("[PAD{id}]");
        let kind = match kind {
            _ if text.is_empty() || is_padding() => continue,
            0 | 1 => TokenKind::Normal,
            2 | 3 => TokenKind::Special,
            4 => TokenKind::UserDefined,
            5 => continue,
            6 => TokenKind::Byte,
            _ => bail!("its token {id} has the unknown type {kind}"),
        };
        ensure!(seen.insert(text), "it has the token \"{text:.100}\" twice");
        tokens.push(Token { id, text, kind });
    }
    ensure!(!tokens.is_empty(), "its vocabulary is empty");
    Ok(tokens)
}

/// Also makes each special, if it is a tag that the file took for text.
fn roles<'a>(
    header: &Header,
    model: Model,
    tokens: &mut [Token<'a>],
) -> Result<BTreeMap<&'static str, Token<'a>>> {
    let defaults = match model {
        Model::ByteLevel(_) => [None; 4],
        Model::SentencePiece(_) => [Some(1), Some(2), Some(0), None],
    };
    let mut roles = BTreeMap::new();
    for ((role, key), default) in ROLES.into_iter().zip(defaults) {
        // Files say "none" with -1, or with an id past the vocabulary.
        let id = (header.metadata.get(key)).map_or(default, Value::as_usize);
        if let Some(token) = (tokens.iter_mut()).find(|token| Some(token.id as usize) == id) {
            let is_tag = token.text.starts_with('<') && token.text.ends_with('>');
            if is_tag && token.kind != TokenKind::Byte {
                token.kind = TokenKind::Special;
            }
            roles.insert(role, *token);
        }
    }
    Ok(roles)
}
