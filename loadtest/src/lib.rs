//! Loads a server and reports what it carried. It knows the server only by its URL.
//!
//! A [`Workload`] becomes a stream of planned requests, a [`Session`] sends them to each [`Target`]
//! and records what came back, and a [`Report`] shows the runs side by side.

mod chat;
mod client;
mod prompt;
mod report;
mod run;
mod session;
mod summary;
mod trace;
mod workload;

pub use chat::Chat;
pub use client::{Api, Connection, ErrorKind, Failure, Usage, http_client};
pub use prompt::{BYTES_A_TOKEN, Content};
pub use report::{GOOD_ATTAINMENT, Report, Threshold};
pub use run::{Progress, Record, Run};
pub use session::{Session, Target, name_and_url};
pub use summary::{Spread, Summary, Valuation, sorted_ms};
pub use trace::{Trace, Window};
pub use workload::{Arrivals, Extent, Group, Length, Planned, Source, Totals, Workload};
