//! The `brim` binary on real models, which the first run downloads.

#![allow(clippy::unwrap_used)]

mod commands;
mod invariance;
mod numerics;
mod openai;
mod rig;
mod tuning;
