//! The gateway over real sockets, in front of scripted backends with no tokenizer and no batcher.

#![allow(clippy::unwrap_used)]

mod grpc;
mod lifecycle;
mod openai;
mod responses;
mod rig;
mod scripted;
mod threads;
