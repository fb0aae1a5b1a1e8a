//! Continuous batching as a pure state machine: no clock, no I/O, no text.
//!
//! A sequence has tokens known and tokens computed, and a step spends one budget on closing those
//! gaps. Chunked prefill, decoding, prefix reuse and resuming after preemption all follow from that.

mod accuracy;
mod adaptive;
mod admission;
mod batcher;
mod blocks;
mod calibrate;
mod charge;
mod deadline;
mod draft;
mod filling;
mod forecast;
mod governor;
mod prompts;
mod queue;
mod request;
mod roster;
mod sequence;
mod settings;
mod shares;
mod speculation;
mod steering;
mod suspicion;

pub use accuracy::Accuracy;
pub use batcher::{Batcher, Impossible, Load};
pub use calibrate::calibrate;
pub use draft::{Budget, Limit};
pub use request::{Class, Ending, Event, Extras, Refusal, Request, RequestId, Tenant};
pub use settings::{Occupancy, Overload, Policy, Settings};
pub use speculation::MAX_DRAFTS;
pub use steering::{Mask, Steering};
