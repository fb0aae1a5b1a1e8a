//! What the frames hold.

use anyhow::{Context, Result};
use brim_grpc::engine::Frame;
use brim_step::{Counters, Step, StepResult};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The last number goes up with any change to the seam's types.
pub const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), "/3");
pub const VERSION_KEY: &str = "brim-seam";
pub const TOKEN_KEY: &str = "brim-token-bin";
/// Above the largest step that a config allows.
pub const MAX_FRAME_BYTES: usize = 256 << 20;

/// With no step, it only asks for the counters.
pub type Ask = Option<Step>;

#[derive(Serialize, Deserialize)]
pub struct Answer {
    pub result: Result<StepResult, String>,
    pub counters: Counters,
}

pub fn write(value: &impl Serialize) -> Result<Frame> {
    Ok(Frame {
        body: postcard::to_stdvec(value)?,
    })
}

pub fn read<T: DeserializeOwned>(frame: &Frame) -> Result<T> {
    postcard::from_bytes(&frame.body).context("a frame is not valid")
}
