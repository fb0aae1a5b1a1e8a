//! Text to tokens and back, by the model's own tokenizer and chat template.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use brim_backend::{Chat, Error, ErrorKind, Token, TokenId};
use brim_gguf::tokenizer::TokenizerInfo;
use brim_gguf::{Header, is_gguf};

use crate::detokenizer::Detokenizer;
use crate::gguf;
use crate::markup::{Markup, Reasoning};
use crate::pooling::lower_case_if_asked;
use crate::template::Template;
use crate::vocabulary::Vocabulary;

/// Text up to this size is always tokenized, so that an error can give its exact token count.
const ALWAYS_TOKENIZED_BYTES: usize = 64 << 10;
/// The most tokens that cutting a text in two could add to its first part.
const CUT_TOKENS: usize = 64;
/// Tokenizing takes over 100 times a text's size in memory, however few tokens it makes. A longer
/// context allows `BYTES_PER_TOKEN` for each of its tokens.
const MAX_TEXT_BYTES: usize = 4 << 20;
const BYTES_PER_TOKEN: usize = 16;

pub struct Tokenizer {
    /// `None` for a model that takes only token ids.
    pub(crate) inner: Option<tokenizers::Tokenizer>,
    vocabulary: Vocabulary,
    template: Option<Template>,
}

impl Tokenizer {
    /// Encodes with no special tokens and no limit.
    pub fn tokens_of(&self, text: &str) -> Result<Vec<TokenId>> {
        Ok(self.encode(text, false, usize::MAX >> 16, "text")?)
    }

    /// For a model with no tokenizer: prompts are token ids, and a token's text is its id.
    pub fn ids_only(vocabulary: usize) -> Self {
        Self {
            inner: None,
            vocabulary: Vocabulary::numbered(vocabulary),
            template: None,
        }
    }

    /// Whether the folder or GGUF file was saved with a tokenizer, whole or not.
    pub fn is_in(model: &Path) -> bool {
        if is_gguf(model) {
            // `load` says why a file can't be read.
            return Header::read(model).map_or(true, |header| TokenizerInfo::is_in(&header));
        }
        ["tokenizer.json", "tokenizer_config.json"]
            .iter()
            .any(|file| model.join(file).exists())
    }

    /// `model` is a folder or a GGUF file.
    pub fn load(model: &Path) -> Result<Self> {
        if is_gguf(model) {
            return Self::from_gguf(&Header::read(model)?)
                .with_context(|| format!("can't use the tokenizer in {}", model.display()));
        }
        let path = model.join("tokenizer.json");
        let name = path.display();
        let mut tokenizer = tokenizers::Tokenizer::from_file(&path)
            .map_err(|error| anyhow!(error))
            .with_context(|| {
                format!("{name} is missing, cut off or not valid; download or copy it again")
            })?;
        // A prompt that is too long must be refused, not silently cut.
        tokenizer
            .with_padding(None)
            .with_truncation(None)
            .map_err(|error| anyhow!(error))?;
        lower_case_if_asked(model, &mut tokenizer).map_err(|error| anyhow!(error))?;
        Self::new(tokenizer, Template::load(model)?).with_context(|| format!("can't use {name}"))
    }

    fn from_gguf(header: &Header) -> Result<Self> {
        let info = TokenizerInfo::of(header)?;
        let tokenizer = gguf::tokenizer(&info).map_err(|error| anyhow!(error))?;
        let special_tokens = (info.roles.iter())
            .map(|(&role, token)| (role.into(), token.text.into()))
            .collect();
        let template = (info.chat_template)
            .map(|source| Template::probed(source, info.tool_use_template, &special_tokens))
            .transpose();
        Self::new(
            tokenizer,
            template.context("its chat template is not valid")?,
        )
    }

    pub(crate) fn new(
        tokenizer: tokenizers::Tokenizer,
        template: Option<Template>,
    ) -> Result<Self> {
        let markup = template.as_ref().map(|template| template.markup);
        Ok(Self {
            vocabulary: Vocabulary::new(&tokenizer, markup.unwrap_or_default())?,
            template,
            inner: Some(tokenizer),
        })
    }

    pub fn markup(&self) -> Markup {
        self.template
            .as_ref()
            .map(|template| template.markup)
            .unwrap_or_default()
    }

    pub fn render(&self, chat: &Chat) -> Result<(String, Reasoning), Error> {
        let rendered = match &self.template {
            _ if chat.messages.is_empty() => Err("must not be empty".into()),
            Some(template) => template.prompt(chat),
            None => Err("this model has no chat template; send a prompt to /v1/completions".into()),
        };
        rendered.map_err(|problem| Error::invalid("messages", problem))
    }

    /// Text of far more than `most` tokens is refused once enough of it has been read to show that.
    pub fn encode(
        &self,
        text: &str,
        add_special_tokens: bool,
        most: usize,
        field: &str,
    ) -> Result<Vec<TokenId>, Error> {
        let no_tokenizer =
            || Error::invalid(field, "this model has no tokenizer.json; send token ids");
        let tokenizer = self.inner.as_ref().ok_or_else(no_tokenizer)?;
        let encode = |text| {
            tokenizer
                .encode_fast(text, add_special_tokens)
                .map_err(|error| Error::invalid(field, error))
        };
        let (mut fewest, mut bytes) = (
            text.len() / self.vocabulary.longest(),
            ALWAYS_TOKENIZED_BYTES.max(most),
        );
        while bytes < text.len() {
            if fewest <= most {
                fewest = encode(&text[..text.floor_char_boundary(bytes)])?
                    .len()
                    .saturating_sub(CUT_TOKENS);
            }
            if fewest > most {
                let problem = format!(
                    "this model's maximum context length is {most} tokens; the text has {} bytes, and at least {fewest} tokens, so it can't fit a context of {most}",
                    text.len()
                );
                return Err(Error::in_field(ErrorKind::PromptTooLong, field, problem));
            }
            let most_bytes = MAX_TEXT_BYTES.max(most * BYTES_PER_TOKEN);
            if text.len() > most_bytes {
                let problem = format!(
                    "this model's maximum context length is {most} tokens; the text has {} bytes, and the limit is {most_bytes}",
                    text.len()
                );
                return Err(Error::in_field(ErrorKind::PromptTooLong, field, problem));
            }
            bytes *= 3;
        }
        let encoding = encode(text)?;
        // A prompt that spells out the start token gets no second one.
        let ids = encoding.get_ids();
        let doubled =
            ids.len() > 1 && ids[0] == ids[1] && encoding.get_special_tokens_mask()[0] == 1;
        Ok(ids[usize::from(doubled)..].to_vec())
    }

    /// Special tokens are spelled out.
    pub fn decode(&self, tokens: &[TokenId]) -> String {
        let mut detokenizer = self.detokenizer(&[], Vec::new());
        let text: String = tokens
            .iter()
            .map(|&token| detokenizer.push(&self.token(token).bytes, false).0)
            .collect();
        text + &detokenizer.flush()
    }

    /// A detokenizer for the text that follows the tokens `before`.
    pub fn detokenizer(&self, before: &[TokenId], stop: Vec<String>) -> Detokenizer {
        let at_start = before
            .iter()
            .all(|&token| self.shown_bytes(token).is_empty());
        Detokenizer::new(at_start && self.vocabulary.drops_first_space, stop)
    }

    pub fn token(&self, id: TokenId) -> Token {
        let piece = self.vocabulary.get(id).cloned().unwrap_or_default();
        Token {
            id: Some(id),
            bytes: piece.bytes,
            is_special: piece.special,
        }
    }

    /// Special tokens are spelled out.
    pub fn bytes(&self, token: TokenId) -> &[u8] {
        self.vocabulary.get(token).map_or(&[], |piece| &piece.bytes)
    }

    /// What a token adds to an answer: nothing, if it is special.
    pub fn shown_bytes(&self, token: TokenId) -> &[u8] {
        let shown = self.vocabulary.get(token).filter(|piece| !piece.special);
        shown.map_or(&[], |piece| &piece.bytes)
    }
}
