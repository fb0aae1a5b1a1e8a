//! Structured output: masks that allow only the tokens which keep an answer within its grammar.

use std::sync::{Arc, OnceLock};

use brim_backend::{Error, MAX_SCHEMA_BYTES, OutputFormat, TokenId};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use crate::lark;
use crate::markup::Reasoning;
use crate::size::schema_bytes;
use crate::tokenizer::Tokenizer;

/// One bit for each token, set if it may come next.
type Mask = Arc<[u32]>;

pub struct GrammarCompiler {
    tokenizer: Arc<Tokenizer>,
    vocabulary: usize,
    end_tokens: Vec<TokenId>,
    /// Built at its first use, since most servers never need it.
    factory: OnceLock<Result<ParserFactory, String>>,
}

/// One answer's place in its grammar.
#[derive(Clone)]
pub struct GrammarMatcher {
    matcher: Matcher,
    /// The length of a mask.
    words: usize,
    /// The request's field that an error names.
    field: &'static str,
}

impl GrammarCompiler {
    pub fn new(tokenizer: Arc<Tokenizer>, vocabulary: usize, end_tokens: Vec<TokenId>) -> Self {
        Self {
            tokenizer,
            vocabulary,
            end_tokens,
            factory: OnceLock::new(),
        }
    }

    /// Gives a matcher at the start of the answer, and the mask for the first token.
    pub fn compile(
        &self,
        output: &OutputFormat,
        reasoning: Reasoning,
    ) -> Result<(GrammarMatcher, Mask), Error> {
        let field = if output.schema.is_some() && !output.must_call {
            "response_format"
        } else {
            "tools"
        };
        if schema_bytes(output) > MAX_SCHEMA_BYTES {
            let problem = format!("the schemas are over the limit of {MAX_SCHEMA_BYTES} bytes");
            return Err(Error::invalid(field, problem));
        }
        let factory = self
            .factory
            .get_or_init(|| self.build())
            .as_ref()
            .map_err(|problem| Error::invalid(field, problem))?;
        let format = self.tokenizer.call_format();
        let marker = (format.marker())
            .and_then(|marker| self.tokenizer.inner.as_ref()?.token_to_id(marker))
            .filter(|&token| self.tokenizer.shown_bytes(token).is_empty());
        let parser = factory.create_parser(TopLevelGrammar::from_lark(lark::grammar(
            output, reasoning, format, marker,
        )));
        let mut matcher = GrammarMatcher {
            matcher: Matcher::new(parser),
            words: self.vocabulary.div_ceil(32),
            field,
        };
        let mask = matcher.mask()?;
        Ok((matcher, mask))
    }

    fn build(&self) -> Result<ParserFactory, String> {
        let is_known = |&token: &TokenId| (token as usize) < self.vocabulary;
        let end_tokens: Vec<_> = self.end_tokens.iter().copied().filter(is_known).collect();
        let &end = (end_tokens
            .first()
            .filter(|_| self.tokenizer.inner.is_some()))
        .ok_or("needs a model with a tokenizer and an end token")?;
        let spelling = |token| match self.tokenizer.shown_bytes(token) {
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
        // Logs and verbose errors would both quote the client's schema and the answer so far.
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(factory)
    }
}

impl GrammarMatcher {
    /// Takes the token that was sampled, and gives the mask for the next.
    pub fn advance(&mut self, token: TokenId) -> Result<Mask, Error> {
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
