//! Log-probabilities in OpenAI's two shapes, and in vLLM's for a prompt.

use brim_backend::{Echo, Logprob, SampledToken, Token};
use serde_json::{Map, Value, json};

pub fn of_chat(tokens: &[SampledToken]) -> Value {
    let entry = |Logprob { token, logprob }: &Logprob| json!({"token": spelling(token), "logprob": logprob, "bytes": *token.bytes});
    let with_alternatives = |sampled: &SampledToken| {
        let mut chosen = entry(&sampled.chosen);
        chosen["top_logprobs"] = sampled.top.iter().map(entry).collect();
        chosen
    };
    json!({"content": tokens.iter().map(with_alternatives).collect::<Value>(), "refusal": null})
}

/// A token's rank is known only if it is one of the alternatives that were computed.
pub fn of_prompt(echo: &Echo, alternatives: usize) -> Value {
    let entries = |sampled: &SampledToken| {
        let entry = |Logprob { token, logprob }: &Logprob| {
            let place = sampled.top.iter().position(|top| top.token.id == token.id);
            let entry = json!({"logprob": logprob, "rank": place.map(|place| place + 1), "decoded_token": spelling(token)});
            (token.id.unwrap_or_default().to_string(), entry)
        };
        let all = [&sampled.chosen]
            .into_iter()
            .chain(sampled.top.iter().take(alternatives));
        all.map(entry).collect::<Value>()
    };
    [Value::Null]
        .into_iter()
        .chain(echo.logprobs.iter().map(entries))
        .collect()
}

/// `offset` is where the next token starts in the choice's text, in characters.
pub fn of_text(
    echo: Option<&Echo>,
    tokens: &[SampledToken],
    alternatives: usize,
    offset: &mut usize,
) -> Value {
    let (mut spellings, mut logprobs, mut tops, mut offsets) = (vec![], vec![], vec![], vec![]);
    let mut add = |token: &Token, sampled: Option<&SampledToken>, offset: usize| {
        spellings.push(spelling(token));
        logprobs.push(sampled.map(|sampled| sampled.chosen.logprob));
        tops.push(sampled.map(|sampled| {
            let top = sampled
                .top
                .iter()
                .take(alternatives)
                .chain([&sampled.chosen]);
            top.map(|scored| (spelling(&scored.token), scored.logprob.into()))
                .collect::<Map<_, _>>()
        }));
        offsets.push(offset);
    };
    let characters = |token: &Token| {
        let starts_one = |byte: &&u8| !(0x80..0xc0).contains(*byte);
        token.bytes.iter().filter(starts_one).count()
    };
    if let Some(echo) = echo {
        *offset = echo.text.chars().count();
        // From the end, since the text may lack a start token or a first space.
        let mut rest: usize = echo.tokens.iter().map(characters).sum();
        // Nothing predicts the first token.
        let scores = [None].into_iter().chain(echo.logprobs.iter().map(Some));
        for (token, score) in echo.tokens.iter().zip(scores) {
            add(token, score, offset.saturating_sub(rest));
            rest -= characters(token);
        }
    }
    for sampled in tokens {
        let token = &sampled.chosen.token;
        add(token, Some(sampled), *offset);
        if !token.is_special {
            *offset += characters(token);
        }
    }
    json!({"tokens": spellings, "token_logprobs": logprobs, "top_logprobs": tops, "text_offset": offsets})
}

/// Part of a character is spelled as OpenAI spells it, so that such tokens stay distinct.
fn spelling(Token { id, bytes, .. }: &Token) -> String {
    match str::from_utf8(bytes) {
        Ok("") => id.map(|id| format!("token_id:{id}")).unwrap_or_default(),
        Ok(text) => text.into(),
        Err(_) => bytes
            .iter()
            .fold("bytes:".into(), |text, byte| format!("{text}\\x{byte:02x}")),
    }
}
