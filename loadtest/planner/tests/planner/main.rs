//! Whole workloads through the real batcher, on a virtual clock.

#![allow(clippy::unwrap_used)]

mod audits;
mod devices;
mod diagnoses;
mod plans;
mod rig;
mod scheduling;
