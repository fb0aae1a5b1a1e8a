//! Structured output: masks that allow only the tokens which keep an answer within its grammar.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use brim_backend::{Constraint, Error, MAX_SCHEMA_BYTES, OutputFormat, TokenId};
use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use llguidance::toktrie::{ApproximateTokEnv, InferenceCapabilities, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Logger, Matcher, ParserFactory, TokenParser};

use crate::lark::{self, Filter, Framing};
use crate::markup::Reasoning;
use crate::size::enforced_bytes;
use crate::tokenizer::Tokenizer;

/// The lexer keeps each state that it works out, so its fuel also bounds its memory. An answer
/// starts with this much, and gets more with each token.
const ANSWER_FUEL: u64 = 10_000_000;
const TOKEN_FUEL: u64 = 10_000;
/// The most rules that a caller's own grammar may have open at one place.
const GRAMMAR_ROW_ITEMS: usize = 2000;
/// How long to look for the parts of a request's tools that can't be compiled.
const SEARCH_TIME: Duration = Duration::from_secs(1);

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
    fuel: u64,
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
        let field = match output.constraint.is_some() && !output.must_call {
            true => output.constraint_field.unwrap_or("response_format"),
            false => "tools",
        };
        if enforced_bytes(output) > MAX_SCHEMA_BYTES {
            let problem = format!("the schemas are over the limit of {MAX_SCHEMA_BYTES} bytes");
            return Err(Error::invalid(field, problem));
        }
        let factory = self
            .factory
            .get_or_init(|| self.build())
            .as_ref()
            .map_err(|problem| Error::invalid(field, problem))?;
        let markup = self.tokenizer.markup();
        let marker = (markup.calls.hidden_marker)
            .and_then(|marker| self.tokenizer.inner.as_ref()?.token_to_id(marker))
            .filter(|&token| self.tokenizer.shown_bytes(token).is_empty());
        let framing = Framing {
            reasoning,
            markup,
            marker,
        };
        let mut limits = factory.limits().clone();
        // A mask takes time by the square of this, and an ambiguous grammar soon reaches it.
        if matches!(output.constraint, Some(Constraint::Grammar(_))) {
            limits.max_items_in_row = GRAMMAR_ROW_ITEMS;
        }
        let parser = |grammar| parser(factory, grammar, limits.clone());
        let attempt = |filter: Filter| -> Result<(GrammarMatcher, Mask)> {
            let parser = parser(lark::grammar(output, framing, filter)?)?;
            let mut matcher = GrammarMatcher {
                matcher: Matcher::new(Ok(parser)),
                words: self.vocabulary.div_ceil(32),
                field,
                fuel: ANSWER_FUEL,
            };
            let mask = matcher.mask()?;
            Ok((matcher, mask))
        };
        let mut compiled = attempt(&|_| true);
        // A tool that is not strict is never refused. Loosen its parts that fail, and then all of them.
        if compiled.is_err() && output.tools.iter().any(|tool| !tool.strict) {
            let deadline = Instant::now() + SEARCH_TIME;
            let works = |part: &str| Instant::now() < deadline && parser(part.into()).is_ok();
            compiled = attempt(&works).or_else(|_| attempt(&|_| false));
        }
        compiled.map_err(|error| refusal(field, &error))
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
        let limits = factory.limits_mut();
        // Verbose errors would quote the client's schema and the answer so far.
        limits.verbose_errors = false;
        // Room for the widest schema that is let through.
        (limits.max_items_in_row, limits.step_max_items) = (10_000, 300_000);
        limits.step_lexer_fuel = TOKEN_FUEL * 100;
        Ok(factory)
    }
}

fn parser(factory: &ParserFactory, grammar: String, limits: ParserLimits) -> Result<TokenParser> {
    let grammar = GrammarInit::Serialized(TopLevelGrammar::from_lark(grammar));
    let (silent, abilities) = (Logger::new(0, 0), InferenceCapabilities::default());
    let mut parser = factory.create_parser_from_init_ext(grammar, silent, abilities, limits)?;
    // The parser would walk up to a lexeme that matches nothing, and only then find no token to allow.
    let all_match = parser.parser.with_recognizer(|recognizer| {
        let lexer = recognizer.lexer_mut();
        let all = lexer.lexer_spec().all_lexemes();
        let start = lexer.start_state(&all);
        let (possible, skipped) = (
            lexer.possible_lexemes(start),
            &lexer.lexer_spec().skip_by_class,
        );
        (all.iter()).all(|lexeme| possible.contains(lexeme) || skipped.contains(&lexeme))
    });
    ensure!(
        all_match,
        "it has a key, a number or a pattern that no text can match"
    );
    Ok(parser)
}

impl GrammarMatcher {
    /// Takes the token that was sampled, and gives the mask for the next.
    pub fn advance(&mut self, token: TokenId) -> Result<Mask, Error> {
        (self.matcher.consume_token(token))
            .and_then(|()| self.mask())
            .map_err(|error| refusal(self.field, &error))
    }

    fn mask(&mut self) -> Result<Mask> {
        let allowed = self.matcher.compute_mask_or_eos()?;
        let spent = self.matcher.last_step_stats()?.lexer_cost;
        self.fuel = ((self.fuel + TOKEN_FUEL).checked_sub(spent))
            .context("its patterns take too much memory to follow any further")?;
        Ok(allowed.as_slice()[..self.words].into())
    }
}

fn refusal(field: &str, error: &anyhow::Error) -> Error {
    // Later lines quote the grammar, which the caller never saw.
    let error = error.to_string();
    let cause = error.lines().next().unwrap_or_default();
    let cause = match cause.split_once("): ") {
        _ if cause.contains("coerce_one_of") => "a oneOf's alternatives may overlap; use anyOf",
        Some((place, cause)) if place.starts_with("at ") => cause,
        _ if cause.starts_with("panic") => "it is too large or complex",
        _ => cause,
    };
    let cause = cause.trim_start_matches("failed to compile JSON schema: ");
    Error::invalid(field, format!("can't be enforced: {cause:.300}"))
}
