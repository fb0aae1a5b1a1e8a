//! What comes back from a request, as it is generated.

use std::sync::Arc;

use futures::stream::BoxStream;

use crate::error::Error;
use crate::receipt::Usage;
use crate::request::TokenId;

/// A request in progress.
pub struct Generation {
    /// It stands for the server's set-up, so a client can tell why a seeded answer changed.
    pub fingerprint: String,
    pub choices: usize,
    pub prompt_tokens: usize,
    /// Ends with the event that holds the usage, or with one error. Dropping it cancels the
    /// request, which is still booked.
    pub events: BoxStream<'static, ChoiceEvent>,
}

/// An event with the index of its choice.
pub type ChoiceEvent = Result<(usize, Event), Error>;

pub enum Event {
    /// The prompt, before the first token, if the request asked for it or for its log-probabilities.
    Echo(Arc<Echo>),
    /// A token, and the text that became final with it, which may be none.
    Token(SampledToken, Delta),
    /// The last event of a choice.
    Finish {
        /// Text that was held back until now.
        delta: Delta,
        reason: FinishReason,
        /// The stop string that ended it, if the backend can tell.
        stop_string: Option<String>,
        /// For the whole request. Only the last choice to finish has it.
        usage: Option<Box<Usage>>,
    },
    /// The only event of a [`Task`](crate::Task) that generates nothing. A score is a vector of one number.
    Pooled {
        /// One for each input.
        vectors: Vec<Box<[f32]>>,
        usage: Box<Usage>,
    },
    /// In place of the others, from a backend that passed [`Verbatim`](crate::Verbatim) on: a chunk of
    /// the stream, or else the whole response.
    Verbatim {
        json: String,
        /// Only the last has it. Its JSON then holds the upstream's own `usage`, which this adds to.
        usage: Option<Box<Usage>>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishReason {
    Stop,
    Length,
    ToolCalls,
}

impl FinishReason {
    pub fn name(self) -> &'static str {
        ["stop", "length", "tool_calls"][self as usize]
    }
}

/// A piece of an answer.
#[derive(Debug, Default, PartialEq)]
pub struct Delta {
    pub content: String,
    pub reasoning: String,
    pub calls: Vec<ToolCallDelta>,
}

/// A tool call, or a piece of one.
#[derive(Debug, PartialEq)]
pub struct ToolCallDelta {
    pub index: usize,
    /// Only a call's first piece has it.
    pub name: Option<String>,
    pub arguments: String,
}

impl Delta {
    pub fn append(&mut self, more: Self) {
        self.content += &more.content;
        self.reasoning += &more.reasoning;
        more.calls.into_iter().for_each(|call| self.add_call(call));
    }

    /// Joins it to the last call if it is another piece of that one.
    pub fn add_call(&mut self, call: ToolCallDelta) {
        match self.calls.last_mut() {
            Some(last) if last.index == call.index => last.arguments += &call.arguments,
            _ => self.calls.push(call),
        }
    }
}

/// It carries its own bytes, so that an API needs no tokenizer.
#[derive(Clone, Default)]
pub struct Token {
    /// `None` from a backend that sees only text.
    pub id: Option<TokenId>,
    /// May be part of a character.
    pub bytes: Arc<[u8]>,
    /// A special token adds nothing to the answer's text.
    pub is_special: bool,
}

#[derive(Default)]
pub struct Logprob {
    pub token: Token,
    pub logprob: f32,
}

/// Its log-probabilities mean something only if the request asked for them.
#[derive(Default)]
pub struct SampledToken {
    pub chosen: Logprob,
    pub top: Box<[Logprob]>,
}

pub struct Echo {
    /// Empty unless the request asked for an echo.
    pub text: String,
    pub tokens: Vec<Token>,
    /// For each token but the first, if the request asked for log-probabilities.
    pub logprobs: Vec<SampledToken>,
}
