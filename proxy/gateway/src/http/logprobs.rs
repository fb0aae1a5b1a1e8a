//! Log-probabilities in OpenAI's two shapes.

use brim_step::{Sampled, Scored, TokenId};
use serde_json::{Map, Value, json};

use crate::answer::Echo;
use crate::text::Text;

pub fn of_chat(text: &Text, tokens: &[Sampled]) -> Value {
    let entry = |scored: &Scored| json!({"token": spelling(text, scored.token), "logprob": scored.logprob, "bytes": text.bytes(scored.token)});
    let with_alternatives = |sampled: &Sampled| {
        let mut chosen = entry(&sampled.chosen);
        chosen["top_logprobs"] = sampled.top[..sampled.top_len].iter().map(entry).collect();
        chosen
    };
    json!({"content": tokens.iter().map(with_alternatives).collect::<Value>(), "refusal": null})
}

/// `offset` is where the next token starts in the choice's text, in characters.
pub fn of_text(text: &Text, echo: Option<&Echo>, tokens: &[Sampled], offset: &mut usize) -> Value {
    let (mut spellings, mut logprobs, mut tops, mut offsets) = (vec![], vec![], vec![], vec![]);
    let mut add = |token: TokenId, sampled: Option<&Sampled>, offset: &mut usize| {
        spellings.push(spelling(text, token));
        logprobs.push(sampled.map(|sampled| sampled.chosen.logprob));
        tops.push(sampled.map(|sampled| {
            let top = sampled.top[..sampled.top_len]
                .iter()
                .chain([&sampled.chosen]);
            top.map(|scored| (spelling(text, scored.token), scored.logprob.into()))
                .collect::<Map<_, _>>()
        }));
        offsets.push(*offset);
        let starts_character = |byte: &&u8| !(0x80..0xc0).contains(*byte);
        *offset += text
            .shown_bytes(token)
            .iter()
            .filter(starts_character)
            .count();
    };
    if let Some(echo) = echo {
        // Nothing predicts the first token.
        let scores = [None].into_iter().chain(echo.scores.iter().map(Some));
        for (&token, score) in echo.tokens.iter().zip(scores) {
            add(token, score, offset);
        }
        *offset = echo.text.chars().count();
    }
    tokens
        .iter()
        .for_each(|sampled| add(sampled.chosen.token, Some(sampled), offset));
    json!({"tokens": spellings, "token_logprobs": logprobs, "top_logprobs": tops, "text_offset": offsets})
}

/// Part of a character is spelled as OpenAI spells it, so that such tokens stay distinct.
fn spelling(text: &Text, token: TokenId) -> String {
    let bytes = text.bytes(token);
    match str::from_utf8(bytes) {
        Ok("") => format!("token_id:{token}"),
        Ok(text) => text.into(),
        Err(_) => bytes
            .iter()
            .fold("bytes:".into(), |text, byte| format!("{text}\\x{byte:02x}")),
    }
}
