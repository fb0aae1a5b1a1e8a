//! Holds an answer to its form, with a mask of the tokens that may come next.

use std::sync::{Arc, OnceLock};

use brim_batcher::Mask;
use brim_step::{Handshake, TokenId};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use super::{Form, Text, Thinking};
use crate::error::Error;
use crate::limits::SCHEMA_BYTES;

pub struct Grammars {
    text: Arc<Text>,
    vocabulary: usize,
    end_tokens: Vec<TokenId>,
    /// Built at its first use, which most servers never see.
    factory: OnceLock<Result<ParserFactory, String>>,
}

#[derive(Clone)]
pub struct Guide {
    matcher: Matcher,
    words: usize,
    field: &'static str,
}

impl Grammars {
    pub fn new(text: Arc<Text>, engine: &Handshake) -> Self {
        Self {
            text,
            vocabulary: engine.shape.vocabulary,
            end_tokens: engine.end_tokens.clone(),
            factory: OnceLock::new(),
        }
    }

    /// With the mask for the first token.
    pub fn guide(&self, form: &Form, thinking: Thinking) -> Result<(Guide, Mask), Error> {
        let field = if form.schema.is_some() && !form.must_call {
            "response_format"
        } else {
            "tools"
        };
        if form.bytes() > SCHEMA_BYTES {
            return Err(Error::invalid(
                field,
                format!("the schemas are over the limit of {SCHEMA_BYTES} bytes"),
            ));
        }
        let factory = self
            .factory
            .get_or_init(|| self.build())
            .as_ref()
            .map_err(|problem| Error::invalid(field, problem))?;
        let format = self.text.call_format();
        let marker = (format.marker())
            .and_then(|marker| self.text.tokenizer.as_ref()?.token_to_id(marker))
            .filter(|&token| self.text.shown_bytes(token).is_empty());
        let parser = factory.create_parser(TopLevelGrammar::from_lark(
            form.grammar(thinking, format, marker),
        ));
        let mut guide = Guide {
            matcher: Matcher::new(parser),
            words: self.vocabulary.div_ceil(32),
            field,
        };
        let mask = guide.mask()?;
        Ok((guide, mask))
    }

    fn build(&self) -> Result<ParserFactory, String> {
        let is_known = |&token: &TokenId| (token as usize) < self.vocabulary;
        let end_tokens: Vec<_> = self.end_tokens.iter().copied().filter(is_known).collect();
        let &end = (end_tokens.first().filter(|_| self.text.tokenizer.is_some()))
            .ok_or("needs a model with a tokenizer and an end token")?;
        let spelling = |token| match self.text.shown_bytes(token) {
            shown if !shown.is_empty() && !end_tokens.contains(&token) => shown.to_vec(),
            _ => [
                &[TokTrie::SPECIAL_TOKEN_MARKER],
                format!("<{token}>").as_bytes(),
            ]
            .concat(),
        };
        let spellings: Vec<_> = (0..self.vocabulary as TokenId).map(spelling).collect();
        let trie = TokTrie::from(&TokRxInfo::new(self.vocabulary as u32, end), &spellings)
            .with_eos_tokens(&end_tokens);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(|error| error.to_string())?;
        // Either would write out the caller's schema and the answer so far.
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(factory)
    }
}

impl Guide {
    pub fn after(&mut self, token: TokenId) -> Result<Mask, Error> {
        self.matcher
            .consume_token(token)
            .map_err(|error| self.refusal(&error))?;
        self.mask()
    }

    fn mask(&mut self) -> Result<Mask, Error> {
        let allowed = self
            .matcher
            .compute_mask_or_eos()
            .map_err(|error| self.refusal(&error))?;
        Ok(allowed.as_slice()[..self.words].into())
    }

    fn refusal(&self, error: &anyhow::Error) -> Error {
        // Later lines quote the grammar, which the caller never saw.
        let error = error.to_string();
        let cause = error.lines().next().unwrap_or_default();
        let cause = cause
            .split_once("): ")
            .filter(|(place, _)| place.starts_with("at "))
            .map_or(cause, |(_, cause)| cause);
        let in_pattern = (error.lines().find_map(|line| line.strip_prefix("error:")))
            .filter(|_| cause.ends_with("regex parse error:"))
            .map(|reason| format!(" in a pattern,{reason:.200}"))
            .unwrap_or_default();
        Error::invalid(
            self.field,
            format!("the schema can't be enforced: {cause:.300}{in_pattern}"),
        )
    }
}
