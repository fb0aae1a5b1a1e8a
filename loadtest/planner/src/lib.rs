//! Answers questions about traffic without serving it.

mod audit;
mod device;
mod plan;
mod simulator;

pub use audit::{Audit, Counted, Watch};
pub use device::{Device, Spec};
pub use plan::{Candidate, Plan, Traffic};
pub use simulator::{Simulated, Simulator};
