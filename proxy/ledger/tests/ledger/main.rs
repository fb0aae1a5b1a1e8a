#![allow(clippy::unwrap_used)]

mod erasing;
mod formats;
mod recording;
#[cfg(unix)]
mod replacing;
mod reports;
mod rig;
