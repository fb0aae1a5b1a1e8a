#![allow(clippy::unwrap_used)]

mod erasing;
mod formats;
mod models;
mod recording;
#[cfg(unix)]
mod replacing;
mod reports;
mod rig;
mod runs;
