//! The hub client against local stand-ins for Hugging Face.

#![allow(clippy::unwrap_used)]

mod cache;
mod gguf;
mod mirror;
mod mock;
mod network;
mod revisions;
