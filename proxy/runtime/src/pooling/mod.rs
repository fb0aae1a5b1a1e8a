//! Embeddings and scores. Each input is a sequence of its own, so steps mix the inputs of all requests.

mod prepare;
mod relay;

pub use prepare::{check_task, prepare};
pub use relay::Relay;
