//! The prompt of an embedding or of a score: a text or a pair, between the model's special tokens.

use brim_backend::TokenId;
use tokenizers::utils::truncation::truncate_encodings;
use tokenizers::{Encoding, PostProcessor, TruncationDirection, TruncationParams};

use crate::tokenizer::Tokenizer;

/// Tokenizing takes over 100 times a text's size in memory.
const MAX_TEXT_BYTES: usize = 1 << 20;

type Problem = Box<dyn std::error::Error + Send + Sync>;

/// A text's own tokens.
#[derive(Clone)]
pub struct Encoded(Encoding);

pub struct Framed {
    pub tokens: Vec<TokenId>,
    /// Where the tokens of type 1 start, if it has any.
    pub second_text: Option<usize>,
}

/// How texts become prompts.
pub struct Framing<'a> {
    inner: &'a tokenizers::Tokenizer,
    adds_special_tokens: bool,
    /// The most tokens in a prompt, and which end is cut off. Of a pair, the longer text is cut first.
    cut: Option<(usize, TruncationDirection)>,
}

impl Tokenizer {
    /// `cut` is the most tokens in a prompt, and whether a longer text keeps its start. `None` if the model
    /// takes only token ids.
    pub fn framing(
        &self,
        adds_special_tokens: bool,
        cut: Option<(usize, bool)>,
    ) -> Option<Framing<'_>> {
        let side = |keeps_start| match keeps_start {
            true => TruncationDirection::Right,
            false => TruncationDirection::Left,
        };
        Some(Framing {
            inner: self.inner.as_ref()?,
            adds_special_tokens,
            cut: cut.map(|(most, keeps_start)| (most, side(keeps_start))),
        })
    }
}

impl Framing<'_> {
    /// It keeps at most `most` tokens.
    pub fn encode(&self, text: &str, most: usize) -> Result<Encoded, Problem> {
        if text.len() > MAX_TEXT_BYTES {
            return Err(format!("has {} bytes; the limit is {MAX_TEXT_BYTES}", text.len()).into());
        }
        let mut encoding = self.inner.encode_fast(text, false)?;
        let side = self
            .cut
            .map_or(TruncationDirection::Right, |(_, side)| side);
        encoding.truncate(most, 0, side);
        encoding.take_overflowing();
        Ok(Encoded(encoding))
    }

    pub fn frame(
        &self,
        Encoded(mut first): Encoded,
        second: Option<Encoded>,
    ) -> Result<Framed, Problem> {
        let mut second = second.map(|encoded| encoded.0);
        if let Some((most, direction)) = self.cut {
            let processor = self
                .inner
                .get_post_processor()
                .filter(|_| self.adds_special_tokens);
            let added = processor.map_or(0, |processor| processor.added_tokens(second.is_some()));
            if most <= added {
                return Err(
                    format!("can't be cut to {most} tokens, since the model adds {added}").into(),
                );
            }
            let how = TruncationParams {
                max_length: most - added,
                direction,
                ..Default::default()
            };
            (first, second) = truncate_encodings(first, second, &how)?;
            // Or each piece that was cut off one text would be paired with each of the other's.
            second
                .iter_mut()
                .chain([&mut first])
                .for_each(|text| drop(text.take_overflowing()));
        }
        let whole = self
            .inner
            .post_process(first, second, self.adds_special_tokens)?;
        Ok(Framed {
            tokens: whole.get_ids().into(),
            second_text: whole.get_type_ids().iter().position(|&kind| kind == 1),
        })
    }

    /// Whether they lie between the special tokens that a text would get. Another tokenizer's ids don't.
    pub fn is_framed(&self, tokens: &[TokenId]) -> Result<bool, Problem> {
        let sample = self.inner.encode_fast("a", self.adds_special_tokens)?;
        let marked = sample
            .get_ids()
            .iter()
            .zip(sample.get_special_tokens_mask());
        let is_added = |(_, mask): &(&TokenId, &u32)| **mask == 1;
        let before = marked.clone().take_while(is_added).count();
        let after = marked.rev().take_while(is_added).count();
        Ok(tokens.starts_with(&sample.get_ids()[..before])
            && tokens.ends_with(&sample.get_ids()[sample.len() - after..]))
    }
}

/// sentence-transformers lower-cases a text first, if its own settings say so.
pub(crate) fn lower_case_if_asked(
    folder: &std::path::Path,
    tokenizer: &mut tokenizers::Tokenizer,
) -> Result<(), Problem> {
    use tokenizers::normalizers::{Lowercase, Sequence};

    // The engine says what is wrong with a file that can't be read.
    let settings =
        std::fs::read_to_string(folder.join("sentence_bert_config.json")).unwrap_or_default();
    let settings: serde_json::Value = settings
        .trim_start_matches('\u{feff}')
        .parse()
        .unwrap_or_default();
    if settings["do_lower_case"] == true {
        let steps = [Lowercase.into()]
            .into_iter()
            .chain(tokenizer.get_normalizer().cloned());
        tokenizer.with_normalizer(Some(Sequence::new(steps.collect())))?;
    }
    Ok(())
}
