//! A prompt as a recipe, made into tokens or text only when it is sent.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::chat::Chat;

/// Where there is no tokenizer, this much text stands for a token.
pub const BYTES_A_TOKEN: usize = 4;
/// Ordinary word pieces in the vocabularies of current models, past control and byte tokens.
const TOKEN_IDS: Range<u32> = 300..1000;
/// Each is one token, with the space before it, in current vocabularies.
const WORDS: &str = "time year people way day man thing life child world school state family group country problem hand \
    part place case week company system program question work number night point home water room area money story fact \
    month book eye job word side kind head house friend power hour game line end law car city name team idea body";

#[derive(Clone, Debug)]
pub enum Prompt {
    /// Runs of random tokens, each a seed and a length. Equal seeds give equal tokens.
    Random(Vec<(u64, usize)>),
    Real(Content),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Content {
    Tokens(Vec<u32>),
    Text(String),
    Chat(Chat),
}

impl Prompt {
    /// Parts with equal names get equal tokens, for as long as the salt is the same.
    pub fn random(salt: u64, parts: impl IntoIterator<Item = ([u64; 3], usize)>) -> Self {
        let seeded = |(name, len)| {
            let mut hasher = DefaultHasher::new();
            (salt, name).hash(&mut hasher);
            (hasher.finish(), len)
        };
        Self::Random(parts.into_iter().map(seeded).collect())
    }

    /// A tag at its very start keeps a real prompt out of the cache that an earlier run filled.
    pub fn real(content: &Content, tag: u64) -> Self {
        let mut content = content.clone();
        let start = match &mut content {
            Content::Text(text) => Some(text),
            Content::Chat(chat) => chat.first_text(),
            Content::Tokens(_) => None,
        };
        if let Some(start) = start {
            start.insert_str(0, &format!("[{:06x}] ", tag & 0xff_ffff));
        }
        Self::Real(content)
    }

    pub fn tokens(&self) -> Option<usize> {
        match self {
            Self::Random(parts) => Some(parts.iter().map(|&(_, len)| len).sum()),
            Self::Real(_) => None,
        }
    }

    /// A chat takes no token ids, so there each token becomes a word.
    pub fn into_content(self, as_chat: bool) -> Content {
        let user = |text| Content::Chat(Chat::of([("user", text)]));
        match self {
            Self::Real(Content::Text(text)) if as_chat => user(text),
            Self::Real(content) => content,
            Self::Random(parts) => {
                let tokens = parts.into_iter().flat_map(|(seed, len)| {
                    let mut random = StdRng::seed_from_u64(seed);
                    (0..len).map(move |_| random.random_range(TOKEN_IDS))
                });
                if !as_chat {
                    return Content::Tokens(tokens.collect());
                }
                let words: Vec<_> = WORDS.split(' ').collect();
                user(
                    tokens
                        .map(|token| words[token as usize % words.len()])
                        .collect::<Vec<_>>()
                        .join(" "),
                )
            }
        }
    }
}
