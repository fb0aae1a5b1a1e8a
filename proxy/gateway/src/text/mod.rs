//! Text to tokens and back, by the model's own tokenizer and chat template.

mod pieces;
mod python;
mod stream;
mod template;

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use brim_step::TokenId;
use serde::Serialize;
use tokenizers::Tokenizer;

use crate::error::{Error, Kind};
use pieces::Pieces;
pub use stream::TextStream;
use template::Template;

/// Text up to this size is always tokenized, so that an error can give its exact token count.
const ALWAYS_TOKENIZED_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, Serialize)]
pub struct Message {
    pub role: String,
    pub content: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
}

impl Message {
    pub fn new(
        index: usize,
        role: &str,
        content: String,
        name: Option<String>,
    ) -> Result<Self, Error> {
        let role = match role {
            "developer" => "system",
            "system" | "user" | "assistant" | "tool" => role,
            _ => {
                let problem =
                    format!("must be system, developer, user, assistant or tool, not {role:.40}");
                return Err(Error::invalid(&format!("messages[{index}].role"), problem));
            }
        };
        Ok(Self {
            role: role.into(),
            content,
            name,
        })
    }
}

pub struct Text {
    tokenizer: Option<Tokenizer>,
    pieces: Pieces,
    template: Option<Template>,
}

impl Text {
    /// For a model with no tokenizer: prompts are token ids, and a token's text is its id.
    /// With no special tokens and no limit.
    pub fn tokens_of(&self, text: &str) -> Result<Vec<TokenId>> {
        Ok(self.encode(text, false, usize::MAX >> 16, "text")?)
    }

    pub fn ids_only(vocabulary: usize) -> Self {
        Self {
            tokenizer: None,
            pieces: Pieces::numbered(vocabulary),
            template: None,
        }
    }

    /// Whether the folder was saved with a tokenizer, whole or not.
    pub fn is_in(folder: &Path) -> bool {
        ["tokenizer.json", "tokenizer_config.json"]
            .iter()
            .any(|file| folder.join(file).exists())
    }

    pub fn load(folder: &Path) -> Result<Self> {
        let path = folder.join("tokenizer.json");
        let name = path.display();
        let mut tokenizer = Tokenizer::from_file(&path)
            .map_err(|error| anyhow!(error))
            .with_context(|| {
                format!("{name} is missing, cut off or not valid; download or copy it again")
            })?;
        // A prompt that is too long must be refused, not silently cut.
        tokenizer
            .with_padding(None)
            .with_truncation(None)
            .map_err(|error| anyhow!(error))?;
        Ok(Self {
            pieces: Pieces::new(&tokenizer).with_context(|| format!("can't use {name}"))?,
            template: Template::load(folder)?,
            tokenizer: Some(tokenizer),
        })
    }

    pub(crate) fn render(&self, messages: &[Message]) -> Result<String, Error> {
        let rendered = match &self.template {
            _ if messages.is_empty() => Err("must not be empty".into()),
            Some(template) => template.render(messages),
            None => Err("this model has no chat template; send a prompt to /v1/completions".into()),
        };
        rendered.map_err(|problem| Error::invalid("messages", problem))
    }

    /// Text that could not fit `context` even in the longest tokens is refused unread.
    pub(crate) fn encode(
        &self,
        text: &str,
        add_special_tokens: bool,
        context: usize,
        field: &str,
    ) -> Result<Vec<TokenId>, Error> {
        let no_tokenizer =
            || Error::invalid(field, "this model has no tokenizer.json; send token ids");
        let tokenizer = self.tokenizer.as_ref().ok_or_else(no_tokenizer)?;
        let fewest = text.len() / self.pieces.longest();
        if fewest > context && text.len() > ALWAYS_TOKENIZED_BYTES {
            let problem = format!(
                "the text has {} bytes, so at least {fewest} tokens; this model's context is {context}",
                text.len()
            );
            return Err(Error::in_field(Kind::PromptTooLong, field, problem));
        }
        let encoding = tokenizer
            .encode_fast(text, add_special_tokens)
            .map_err(|error| Error::invalid(field, error))?;
        // A prompt that spells out the start token gets no second one.
        let ids = encoding.get_ids();
        let doubled =
            ids.len() > 1 && ids[0] == ids[1] && encoding.get_special_tokens_mask()[0] == 1;
        Ok(ids[usize::from(doubled)..].to_vec())
    }

    /// With special tokens spelled out.
    pub(crate) fn decode(&self, tokens: &[TokenId]) -> String {
        let mut stream = self.stream_after(&[], Vec::new());
        let text: String = tokens
            .iter()
            .map(|&token| stream.push(self.bytes(token), false).0)
            .collect();
        text + &stream.flush()
    }

    /// A stream for the text that follows the tokens `before`.
    pub(crate) fn stream_after(&self, before: &[TokenId], stop: Vec<String>) -> TextStream {
        let at_start = before
            .iter()
            .all(|&token| self.shown_bytes(token).is_empty());
        TextStream::new(at_start && self.pieces.drops_first_space, stop)
    }

    pub(crate) fn bytes(&self, token: TokenId) -> &[u8] {
        self.pieces.get(token).map_or(&[], |piece| &piece.bytes)
    }

    /// What a token adds to an answer: nothing, if it is special.
    pub(crate) fn shown_bytes(&self, token: TokenId) -> &[u8] {
        let shown = self.pieces.get(token).filter(|piece| !piece.special);
        shown.map_or(&[], |piece| &piece.bytes)
    }
}
