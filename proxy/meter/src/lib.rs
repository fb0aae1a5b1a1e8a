//! Counts FLOPs, time, energy and money. It has no clock and does no I/O: time is an argument.

mod bill;
mod energy;
mod latency;
mod learning;
mod profile;
mod recent;
mod step_time;
mod work;

pub use bill::{Biller, EnergySource, PriceSource, Prices, Receipt, Tab};
pub use energy::{EnergyMeter, Power};
pub use latency::{Pace, Targets};
pub use learning::StepTimeModel;
pub use profile::Profile;
pub use recent::{Basis, Recent, Spent, State, TokenKind, Totals};
pub use step_time::{BatchLimits, StepTime};
pub use work::{Tokens, Work};
