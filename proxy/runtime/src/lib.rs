//! brim's own backend, which runs the batcher against an engine.
//!
//! A request is checked and tokenized (`prepare`), and then given a task of its own (`relay`). That
//! task submits it to the step loop (`step_loop`), turns its tokens into events, and books it. The
//! step loops of a device's models take turns on one thread (`device`), which waits for neither text nor
//! clients.

mod bans;
mod choice;
mod device;
mod handle;
mod outcome;
mod pooling;
mod prepare;
mod refusal;
mod relay;
mod runtime;
mod sampling;
mod stats;
mod step_loop;
mod turn;

pub use device::Device;
pub use handle::{Model, Settings};
pub use runtime::Runtime;
pub use sampling::GenerationConfig;
pub use turn::Turn;
