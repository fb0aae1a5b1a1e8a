//! What passes between the step loop's thread and the rest of the runtime.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread::Thread;
use std::time::Duration;

use brim_batcher::{Ending, MAX_DRAFTS, Mask, Refusal, Request, RequestId, Tenant};
use brim_meter::{PricedUsage, StepTimeModel};
use brim_step::{Engine, Sampled, Scored};
use brim_text::Tokenizer;
use tokio::sync::{mpsc::Sender, watch};

use crate::sampling::GenerationConfig;

/// A step can give a request a token for each draft token, one more, and its ending.
pub const OUTPUTS_PER_STEP: usize = MAX_DRAFTS + 2;
/// The size of a request's output channel. A request pauses when it is 64 tokens ahead of its client.
pub const READ_AHEAD: usize = 63 + OUTPUTS_PER_STEP;

/// A model that is ready to serve.
pub struct Model {
    pub engine: Box<dyn Engine>,
    pub step_time: StepTimeModel,
    pub tokenizer: Arc<Tokenizer>,
    pub defaults: GenerationConfig,
    /// The hub's commit that it came from, unless it is a folder of the user's own.
    pub commit: Option<String>,
}

/// All of these can change while the runtime runs.
pub struct Settings {
    pub batching: brim_batcher::Settings,
    pub tenants: Vec<Tenant>,
    /// A request whose client takes nothing for this long is dropped.
    pub reader_timeout: Duration,
    /// The runtime stops being live when a step has taken twice this.
    pub step_timeout: Duration,
}

pub enum Command {
    /// If one is refused, those after it are dropped.
    Submit(Vec<(Request, Sender<Output>)>),
    Cancel(RequestId),
    /// The tokens that a request's grammar allows next.
    SetMask(RequestId, Mask),
    Configure(Arc<Settings>),
    Stop,
}

/// What the step loop tells a request. `Refused` or `Ended` comes last.
pub enum Output {
    Refused(Refusal),
    /// Comes before the first token.
    PromptLogprobs(Vec<Sample>),
    Token {
        sample: Sample,
        at: Duration,
        is_end: bool,
    },
    /// In place of tokens, from a model that pools.
    Pooled {
        vector: Box<[f32]>,
        at: Duration,
    },
    Ended {
        ending: Ending,
        priced: Box<PricedUsage>,
    },
}

/// A [`Sampled`] without its unused room, since every open request has a queue of them.
pub struct Sample {
    pub chosen: Scored,
    pub top: Box<[Scored]>,
}

impl From<Sampled> for Sample {
    fn from(sampled: Sampled) -> Self {
        Self {
            chosen: sampled.chosen,
            top: sampled.top[..sampled.top_len].into(),
        }
    }
}

/// The step loop writes it, and health checks read it.
#[derive(Default)]
pub struct Health {
    pub engine_is_down: AtomicBool,
    /// When the loop last began an iteration, on the server's clock.
    pub heartbeat_ms: AtomicU64,
}

/// The step loop, as other threads see it.
pub struct StepLoopHandle {
    pub commands: mpsc::Sender<Command>,
    /// The device's, which parks while it has no work.
    pub thread: Thread,
    pub settings: watch::Sender<Arc<Settings>>,
    pub next_id: AtomicU64,
}

impl StepLoopHandle {
    /// If the loop has ended, the command is dropped, and any output channel in it closes.
    pub fn send(&self, command: Command) {
        let _ = self.commands.send(command);
        self.thread.unpark();
    }

    pub fn new_id(&self) -> RequestId {
        self.next_id.fetch_add(1, Relaxed)
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.settings.borrow().clone()
    }
}
