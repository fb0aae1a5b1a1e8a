//! Log-probabilities in OpenAI's two shapes.

use brim_step::{Scored, TokenId};
use serde_json::{Map, Value, json};

use crate::answer::{Echo, Token};
use crate::text::Text;

pub fn of_chat(text: &Text, tokens: &[Token]) -> Value {
    let entry = |scored: &Scored| json!({"token": spelling(text, scored.token), "logprob": scored.logprob, "bytes": text.bytes(scored.token)});
    let with_alternatives = |sampled: &Token| {
        let mut chosen = entry(&sampled.chosen);
        chosen["top_logprobs"] = sampled.top.iter().map(entry).collect();
        chosen
    };
    json!({"content": tokens.iter().map(with_alternatives).collect::<Value>(), "refusal": null})
}

/// `offset` is where the next token starts in the choice's text, in characters.
pub fn of_text(text: &Text, echo: Option<&Echo>, tokens: &[Token], offset: &mut usize) -> Value {
    let (mut spellings, mut logprobs, mut tops, mut offsets) = (vec![], vec![], vec![], vec![]);
    let mut add = |token: TokenId, sampled: Option<&Token>, offset: usize| {
        spellings.push(spelling(text, token));
        logprobs.push(sampled.map(|sampled| sampled.chosen.logprob));
        tops.push(sampled.map(|sampled| {
            let top = sampled.top.iter().chain([&sampled.chosen]);
            top.map(|scored| (spelling(text, scored.token), scored.logprob.into()))
                .collect::<Map<_, _>>()
        }));
        offsets.push(offset);
    };
    let characters = |bytes: &[u8]| {
        bytes
            .iter()
            .filter(|byte| !(0x80..0xc0).contains(*byte))
            .count()
    };
    if let Some(echo) = echo {
        *offset = echo.text.chars().count();
        // From the end, since the text may lack a start token or a first space.
        let mut rest: usize = echo
            .tokens
            .iter()
            .map(|&token| characters(text.bytes(token)))
            .sum();
        // Nothing predicts the first token.
        let scores = [None].into_iter().chain(echo.scores.iter().map(Some));
        for (&token, score) in echo.tokens.iter().zip(scores) {
            add(token, score, offset.saturating_sub(rest));
            rest -= characters(text.bytes(token));
        }
    }
    for sampled in tokens {
        add(sampled.chosen.token, Some(sampled), *offset);
        *offset += characters(text.shown_bytes(sampled.chosen.token));
    }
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
