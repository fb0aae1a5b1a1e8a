#![allow(clippy::unwrap_used)]

mod erasing;
mod formats;
mod history;
mod models;
mod price_list;
mod recording;
#[cfg(unix)]
mod replacing;
mod reports;
mod rig;
mod runs;
