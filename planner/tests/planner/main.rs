//! Whole workloads through the real batcher, on a virtual clock.

#![allow(clippy::unwrap_used)]

mod rig;
mod scheduling;
