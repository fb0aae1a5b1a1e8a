//! What goes to an upstream and what comes back, in OpenAI's API and in each server's own routes.

mod address;
mod chunk;
mod client;
mod discovery;
mod events;
mod ollama;
mod outgoing;
mod pooling;
mod shape;
mod sse;
mod tokenize;
mod typed;
mod whole;

pub use address::Address;
pub use chunk::{Chunk, Counts};
pub use client::{Client, MAX_BYTES, broken};
pub use discovery::{Facts, Kind, Listed, Wanted};
pub use events::EventReader;
pub use outgoing::Outgoing;
pub use shape::FindShape;
pub use sse::SseReader;
pub use whole::{Whole, as_chunk};
