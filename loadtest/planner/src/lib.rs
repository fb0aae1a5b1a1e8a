//! Answers questions about traffic without serving it.

mod audit;
mod device;
mod grid;
mod plan;
mod simulator;
mod spec;

pub use audit::{Audit, Counted, Watch};
pub use device::Device;
pub use grid::grid;
pub use plan::{Candidate, Plan, Traffic};
pub use simulator::{Simulated, Simulator};
pub use spec::{Loading, Spec};
