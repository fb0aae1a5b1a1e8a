//! What goes into the batcher and what comes out.

use std::sync::Arc;
use std::time::Duration;

use brim_meter::{RequestUsage, Targets};
use brim_step::{Handshake, Sampled, Sampling, TokenId};

use crate::logits::LogitsParams;

/// Later requests have higher ids.
pub type RequestId = u64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    Priority,
    #[default]
    Default,
    /// Runs only on spare capacity.
    Flex,
}

impl Class {
    pub const ALL: [Self; 3] = [Self::Priority, Self::Default, Self::Flex];

    pub fn name(self) -> &'static str {
        ["priority", "default", "flex"][self as usize]
    }

    /// From a `service_tier`. It takes OpenAI's other names too.
    pub fn named(tier: &str) -> Option<Self> {
        match &*tier.trim().to_ascii_lowercase() {
            "" | "auto" | "scale" => Some(Self::Default),
            "fast" | "ultrafast" => Some(Self::Priority),
            tier => Self::ALL.into_iter().find(|class| class.name() == tier),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Tenant {
    pub name: Arc<str>,
    /// Its share of the device is this over the sum for all tenants that have work.
    pub weight: f64,
}

impl Default for Tenant {
    fn default() -> Self {
        Self {
            name: "default".into(),
            weight: 1.0,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Request {
    pub id: RequestId,
    pub prompt: Vec<TokenId>,
    /// Lowered to what the context and the KV pool leave room for.
    pub max_tokens: usize,
    /// No end token is chosen before this many tokens.
    pub min_tokens: usize,
    /// Goes on past an end token.
    pub ignore_end: bool,
    pub sampling: Sampling,
    pub arrived: Duration,
    pub targets: Targets,
    pub class: Class,
    pub tenant: Tenant,
    pub extras: Extras,
}

/// Options that most requests leave unset.
#[derive(Clone, Debug, Default)]
pub struct Extras {
    pub logits: LogitsParams,
    /// Gives an [`Event::Scored`] for each prompt token but the first.
    pub scores_prompt: bool,
    /// More choices of this prompt will follow, so it is cached even with the prefix cache off.
    pub shares_prompt: bool,
    /// A later choice of a request that has begun. Admission control has already let that in, so this
    /// is never refused, displaced or expired, and takes no place in the queue.
    pub is_admitted: bool,
    /// They end the answer as end tokens do, even with `ignore_end`.
    pub stop_tokens: Vec<TokenId>,
    /// Requests with different salts share no cached blocks.
    pub cache_salt: u64,
    /// If the prompt is a pair of texts, the position at which the second starts.
    pub second_text: Option<usize>,
}

impl Request {
    /// Refuses a prompt that this engine could never serve.
    pub fn check(&self, engine: &Handshake) -> Result<(), Refusal> {
        let (tokens, context) = (self.prompt.len(), engine.shape.context);
        let pool = engine.capacity.longest_sequence(&engine.shape);
        let vocabulary = engine.shape.vocabulary;
        if tokens == 0 {
            Err(Refusal::Empty)
        } else if tokens + usize::from(engine.shape.pooling.is_none()) > context {
            Err(Refusal::PastContext { tokens, context })
        } else if tokens > pool {
            Err(Refusal::PastPool { tokens, pool })
        } else if let Some(&token) = self.prompt.iter().find(|&&t| t as usize >= vocabulary) {
            Err(Refusal::UnknownToken { token, vocabulary })
        } else {
            Ok(())
        }
    }
}

/// LiteLLM and agents look for these words, and then trim the prompt.
const TRIM_HINT: &str = "this model's maximum context length is";

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the prompt is empty")]
    Empty,
    #[error(
        "the prompt has {tokens} tokens; this model's context is {context}, which must also hold the answer ({TRIM_HINT} {context} tokens)"
    )]
    PastContext { tokens: usize, context: usize },
    #[error(
        "the prompt has {tokens} tokens; the KV pool holds {pool}, so {TRIM_HINT} {pool} tokens. Shorten it, or raise engine.kv_cache_mib"
    )]
    PastPool { tokens: usize, pool: usize },
    #[error("the prompt has token id {token}; this model's ids are below {vocabulary}")]
    UnknownToken { token: TokenId, vocabulary: usize },
    #[error("the queue is full (batching.max_queue is {max_queue}); try again shortly")]
    QueueFull { max_queue: usize },
    #[error("the server is too busy to meet this request's latency targets; try again shortly")]
    Overloaded { overdue: Duration },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    EndToken,
    /// It reached `max_tokens`, the context or the size of the KV pool.
    Length,
    /// Its model pools, and has given its vector.
    Pooled,
    Cancelled,
    /// It had no token after `max_queue_time`.
    Expired,
    /// It gave up its place in a full queue to another tenant or class.
    Displaced,
    /// The model gave logits that were not finite.
    Failed,
    /// The engine died twice with this request alone in the step.
    Crashed,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    Pooled {
        vector: Box<[f32]>,
        at: Duration,
    },
    Scored(Sampled),
    Token {
        sampled: Sampled,
        at: Duration,
        /// It ends the answer, and has no place in the text.
        is_end: bool,
    },
    /// The last event of a request.
    Ended {
        ending: Ending,
        usage: RequestUsage,
    },
}
