//! The seam between the APIs and whatever serves a model.
//!
//! A [`Request`] for a named model goes in. A stream of [`Event`]s comes out, and ends with a
//! [`Receipt`] or an [`Error`]. Every API is written against [`Backend`], so none knows whether the
//! model runs in this process or on another server.

mod error;
mod event;
mod format;
mod receipt;
mod request;

use std::time::Duration;

use futures::future::BoxFuture;

pub use error::{Error, ErrorKind, within};
pub use event::{
    ChoiceEvent, Delta, Echo, Event, FinishReason, Generation, Logprob, SampledToken, Token,
    ToolCallDelta,
};
pub use format::{Constraint, MAX_SCHEMA_BYTES, OutputFormat, Schema, Tool};
pub use receipt::Usage;
pub use request::{
    Chat, ChatEnding, Input, MAX_CHOICES, MAX_INPUTS, MAX_MESSAGES, MAX_STOP_STRINGS, MAX_TOOLS,
    MAX_TOP_LOGPROBS, Message, Request, SamplingParams, Task, TokenId, Truncation, Verbatim,
    check_top_logprobs,
};

/// How long a stream's last event waits for a client that has stopped reading.
pub const LAST_EVENT_TIMEOUT: Duration = Duration::from_secs(60);

pub trait Backend: Send + Sync {
    /// Accounting's handle on one request. The backend books the request through it, and gets the
    /// receipt back.
    type Tracker;

    /// The most tokens that a prompt and its answer can have together, once that is known.
    fn max_model_len(&self) -> Option<usize>;

    /// Resolves once the request is checked and handed on. A refusal for lack of capacity may still
    /// come as the stream's first item.
    fn generate(
        &self,
        request: Request,
        tracker: Self::Tracker,
    ) -> BoxFuture<'_, Result<Generation, Error>>;

    /// This and `detokenize` count against `tenant`'s share of the workers.
    fn tokenize(
        &self,
        tenant: &str,
        input: Input,
        add_special_tokens: bool,
    ) -> BoxFuture<'_, Result<Vec<TokenId>, Error>>;

    fn detokenize(
        &self,
        tenant: &str,
        tokens: Vec<TokenId>,
    ) -> BoxFuture<'_, Result<String, Error>>;

    /// Fails if only a restart of the server would help.
    fn check_live(&self) -> Result<(), Error>;

    /// Fails while new requests are better sent to another server.
    fn check_ready(&self) -> Result<(), Error>;

    /// Asks it to end its open requests and stop.
    fn stop(&self);

    /// Resolves once it has stopped, whether it was asked to or has failed for good.
    fn stopped(&self) -> BoxFuture<'_, ()>;
}
