//! The engine on small checkpoints that transformers saved, through its public seam.

#![allow(clippy::unwrap_used)]

mod allocation;
mod candle;
mod checkpoints;
#[cfg(feature = "cuda")]
mod cuda;
mod families;
mod gguf;
mod gguf_families;
mod gguf_writer;
mod model_files;
mod pooling;
mod quantised;
mod rig;
mod served;
mod steps;
