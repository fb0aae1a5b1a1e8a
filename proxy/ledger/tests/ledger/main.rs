#![allow(clippy::unwrap_used)]

mod formats;
mod recording;
mod reports;
mod rig;
