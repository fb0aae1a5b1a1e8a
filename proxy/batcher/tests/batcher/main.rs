//! The batcher against a fake engine, on a virtual clock.

#![allow(clippy::unwrap_used)]

mod adaptive;
mod behaviour;
mod engine;
mod experts;
mod lookahead;
mod pooling;
mod properties;
mod recovery;
mod reports;
mod rig;
mod speculation;
mod states;
mod windows;
