//! The step seam between two processes: [`serve`] offers an engine, and [`Remote`] stands in for it.
//!
//! An epoch is one gRPC call. A result can only come back on the call that asked for it, so none
//! from an earlier epoch is ever seen.

mod remote;
mod server;
mod session;
mod wire;

pub use remote::Remote;
pub use server::serve;
pub use session::Source;

/// Holds the secret that an engine asks of its proxy.
pub const TOKEN_VARIABLE: &str = "BRIM_ENGINE_TOKEN";
