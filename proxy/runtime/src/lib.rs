//! brim's own backend, which runs the batcher against an engine.
//!
//! A request is checked and tokenized (`prepare`), and then given a task of its own (`relay`). That
//! task submits it to the step loop (`step_loop`), turns its tokens into events, and books it. The
//! step loop has its own thread, and waits for neither text nor clients.

mod bans;
mod choice;
mod handle;
mod prepare;
mod refusal;
mod relay;
mod runtime;
mod sampling;
mod stats;
mod step_loop;

pub use handle::Settings;
pub use runtime::{Model, Runtime, StepThread};
pub use sampling::GenerationConfig;
pub use stats::{deployment, tenant};
