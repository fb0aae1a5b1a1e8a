//! Turns `allowed_token_ids`, `bad_words` and `stop_token_ids` into the tokens that a request rules out.

use brim_backend::{Error, Request, TokenId, within};
use brim_batcher::Bans;
use brim_step::Handshake;
use brim_text::Tokenizer;

const MAX_STOP_TOKENS: usize = 1024;
const MAX_BAD_WORDS: usize = 1024;
const MAX_BAD_WORD_BYTES: usize = 256;

/// `None` if the request rules out nothing. Its bad words are left for [`spellings`].
pub fn of_ids(request: &Request, engine: &Handshake) -> Result<Option<Bans>, Error> {
    let (stops, allowed) = (&request.stop_token_ids, &request.sampling.allowed_token_ids);
    let vocabulary = engine.shape.vocabulary;
    for (field, ids) in [("stop_token_ids", stops), ("allowed_token_ids", allowed)] {
        let highest = ids.iter().max().map(|&id| id as usize);
        within(
            field,
            highest,
            ..vocabulary,
            &format!("token ids below {vocabulary}"),
        )?;
    }
    if stops.len() > MAX_STOP_TOKENS {
        let problem = format!("is over the limit of {MAX_STOP_TOKENS} tokens");
        return Err(Error::invalid("stop_token_ids", problem));
    }
    let has_minimum = request.min_tokens.is_some_and(|least| least > 0);
    if allowed.is_empty()
        && request.sampling.bad_words.is_empty()
        && (stops.is_empty() || !has_minimum)
    {
        return Ok(None);
    }
    let ends = [&engine.end_tokens[..], stops].concat();
    if has_minimum && !allowed.is_empty() && allowed.iter().all(|id| ends.contains(id)) {
        let problem = "has only tokens that end the answer, which min_tokens forbids";
        return Err(Error::invalid("allowed_token_ids", problem));
    }
    let mut mask = vec![0_u32; engine.shape.mask_words()];
    let all = 0..if allowed.is_empty() { vocabulary } else { 0 };
    for id in all.chain(allowed.iter().map(|&id| id as usize)) {
        mask[id / 32] |= 1 << (id % 32);
    }
    Ok(Some(Bans {
        allowed: mask.into(),
        bad_words: Vec::new(),
        ends,
    }))
}

/// Each word's tokens, at the start of a text and after a space.
pub fn spellings(
    words: &[String],
    tokenizer: &Tokenizer,
    vocabulary: usize,
) -> Result<Vec<Vec<TokenId>>, Error> {
    let fits = |word: &String| !word.trim().is_empty() && word.len() <= MAX_BAD_WORD_BYTES;
    if words.len() > MAX_BAD_WORDS || !words.iter().all(fits) {
        let problem = format!(
            "the limit is {MAX_BAD_WORDS} words of {MAX_BAD_WORD_BYTES} bytes, and none may be blank"
        );
        return Err(Error::invalid("bad_words", problem));
    }
    let texts = words
        .iter()
        .flat_map(|word| ["", " "].map(|space| [space, word.trim_start()].concat()));
    let encode = |text: String| tokenizer.encode(&text, false, usize::MAX >> 16, "bad_words");
    let mut all = texts.map(encode).collect::<Result<Vec<_>, _>>()?;
    // A tokenizer may know tokens that the model lacks.
    all.retain(|tokens| tokens.iter().all(|&token| (token as usize) < vocabulary));
    Ok(all)
}
