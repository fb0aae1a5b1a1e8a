//! The backend that forwards to another server, which is called an upstream.
//!
//! A request waits in brim's queue until the upstream's batch has room for it (`brim_schedule`). A task of
//! its own then sends it on, passes the chunks back and books it (`relay`). No step of the upstream can be
//! seen, so its steps are worked out from when the chunks come.

mod relay;
mod reply;
mod server;
mod shared;
mod tally;
mod upstream;
mod watcher;
mod wire;

pub use server::{Hardware, ReadCounters, Server};
pub use shared::Settings;
pub use upstream::{Connected, Upstream};
pub use wire::{Address, Facts, FindShape, Listed, Wanted};
