//! The step seam between two processes: [`serve`] offers an engine, and [`Remote`] stands in for it.
//!
//! An epoch is one gRPC call. A result can only come back on the call that asked for it, so none
//! from an earlier epoch is ever seen.

mod expected;
mod remote;
mod server;
mod session;
mod token;
mod wire;

pub use expected::Expected;
pub use remote::Remote;
pub use server::serve;
pub use session::Source;
pub use token::{TOKEN_VARIABLE, token};
