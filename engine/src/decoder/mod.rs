//! The decoder, written once for every device and model family.

mod forward;
mod weights;

use anyhow::Result;

use crate::checkpoint::Checkpoint;
use crate::device::{Device, Setup};
use forward::Buffers;
pub use weights::Attention;
use weights::Weights;

pub struct Decoder<D: Device> {
    weights: Weights<D>,
    buffers: Buffers<D>,
}

impl<D: Device> Decoder<D> {
    pub fn load(device: &mut D, checkpoint: &Checkpoint, setup: &Setup) -> Result<Self> {
        Ok(Self {
            weights: Weights::load(device, checkpoint, setup.precision)?,
            buffers: Buffers::new(device, &setup.model, setup.capacity)?,
        })
    }
}
