//! Answers questions about traffic without serving it.

mod device;
mod simulator;

pub use device::Device;
pub use simulator::{Simulated, Simulator};
