//! The tokens that end an answer.
//!
//! Fine-tunes often name theirs in one file and leave the base model's in the others, so a token
//! that any file names counts.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use brim_step::TokenId;
use serde::Deserialize;
use serde_json::Value;

use super::read_json_if_present;

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "eos_token_id must be a token id or a list of them"
)]
enum Ids {
    One(TokenId),
    Many(Vec<TokenId>),
}

#[derive(Default, Deserialize)]
struct ModelConfig {
    eos_token_id: Option<Ids>,
    text_config: Option<Box<ModelConfig>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TokenizerConfig {
    /// Its text, or an object whose `content` is.
    eos_token: Value,
}

/// All that most models need of `tokenizer.json`, and far quicker to read than its vocabulary.
#[derive(Default, Deserialize)]
#[serde(default)]
struct AddedTokens {
    added_tokens: Vec<AddedToken>,
}

#[derive(Deserialize)]
struct AddedToken {
    id: TokenId,
    content: String,
}

/// Those that the folder's files name, in order.
pub fn read(folder: &Path, vocabulary: usize) -> Result<Vec<TokenId>> {
    let mut tokens = BTreeSet::<TokenId>::new();
    for file in ["config.json", "generation_config.json"] {
        let config = read_json_if_present::<ModelConfig>(&folder.join(file))?;
        for ids in [
            config.eos_token_id,
            config.text_config.and_then(|text| text.eos_token_id),
        ] {
            match ids {
                Some(Ids::One(token)) => tokens.extend([token]),
                Some(Ids::Many(many)) => tokens.extend(many),
                None => {}
            }
        }
    }
    let mut texts = BTreeSet::new();
    for file in ["tokenizer_config.json", "special_tokens_map.json"] {
        let token = read_json_if_present::<TokenizerConfig>(&folder.join(file))?.eos_token;
        texts.extend((token.as_str().or(token["content"].as_str())).map(str::to_owned));
    }
    for text in texts {
        match id_of(&text, &folder.join("tokenizer.json"))? {
            Some(token) => tokens.extend([token]),
            None => tracing::warn!("the end token {text:?} is not in tokenizer.json"),
        }
    }
    let (inside, outside): (Vec<TokenId>, Vec<TokenId>) =
        (tokens.iter()).partition(|&&token| (token as usize) < vocabulary);
    if !outside.is_empty() {
        tracing::warn!("the end tokens {outside:?} are outside the vocabulary of {vocabulary}");
    }
    Ok(inside)
}

fn id_of(text: &str, tokenizer: &Path) -> Result<Option<TokenId>> {
    let added = read_json_if_present::<AddedTokens>(tokenizer)?.added_tokens;
    if let Some(token) = added.iter().find(|token| token.content == text) {
        return Ok(Some(token.id));
    }
    let id = match &read_json_if_present::<Value>(tokenizer)?["model"]["vocab"] {
        // A unigram model lists each piece with its score.
        Value::Array(pieces) => {
            (0..)
                .zip(pieces)
                .find(|(_, piece)| piece[0] == text)
                .unzip()
                .0
        }
        ids => ids[text].as_u64(),
    };
    Ok(id.and_then(|id| id.try_into().ok()))
}
