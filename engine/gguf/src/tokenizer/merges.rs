//! The pairs of tokens that BPE joins, in the order in which it tries them.

use std::cmp::Reverse;
use std::collections::HashSet;

use anyhow::{Context, Result, ensure};

use super::{SPACE_MARK, Token, TokenKind};

/// Finding a token's pairs takes time by the square of its length.
const MAX_PIECE_BYTES: usize = 512;

pub type Merge<'a> = (&'a str, &'a str);

/// A file lists each as two tokens with a space between.
pub fn listed<'a>(lines: &[&'a str], tokens: &[Token]) -> Result<Vec<Merge<'a>>> {
    let longest = tokens.iter().map(|token| token.text.len()).max();
    let split = |&line: &&'a str| {
        // The `tokenizers` crate refuses a merge that makes no token, but panics if it is this long.
        (line.split_once(' '))
            .filter(|(left, right)| Some(left.len() + right.len()) <= longest)
            .with_context(|| format!("its merge \"{line:.100}\" does not make a token"))
    };
    lines.iter().map(split).collect()
}

/// SentencePiece joins any two neighbours that make a token, the one with the highest score first.
pub fn by_score<'a>(scores: &[f32], tokens: &[Token<'a>]) -> Result<Vec<Merge<'a>>> {
    let normal = || (tokens.iter()).filter(|token| token.kind == TokenKind::Normal);
    let known: HashSet<&str> = normal().map(|token| token.text).collect();
    let mut merges = Vec::new();
    for &Token { id, text, .. } in normal() {
        ensure!(
            text.len() <= MAX_PIECE_BYTES,
            "its token {id} has {} bytes, and the limit is {MAX_PIECE_BYTES}",
            text.len()
        );
        let is_spaces = text.chars().all(|c| c == SPACE_MARK);
        for (middle, _) in text.char_indices().skip(1) {
            let (left, right) = text.split_at(middle);
            if known.contains(left) && known.contains(right) {
                // Among equal scores, earlier tokens come first. Runs of spaces come last, and grow
                // from the left, as they do in SentencePiece.
                let tie = (is_spaces, if is_spaces { 0 } else { id }, Reverse(middle));
                merges.push((scores[id as usize], tie, (left, right)));
            }
        }
    }
    merges.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
    Ok(merges.into_iter().map(|(_, _, merge)| merge).collect())
}
