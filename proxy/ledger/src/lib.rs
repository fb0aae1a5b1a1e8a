//! Receipts and device time in SQLite, and reports over them. No prompt or answer is stored.
//!
//! A request is written once as a row, and at the same time added to totals for its quarter hour
//! and day. Reports read the totals, so they are quick, and deleting old rows changes none of them.

mod backlog;
mod entry;
mod period;
mod reader;
mod recorder;
mod report;
mod schema;
mod writer;

pub use backlog::Backlog;
pub use entry::{Entry, Labels, Sums};
pub use period::Period;
pub use reader::{Arrival, Ledgers};
pub use recorder::{Options, Recorder};
pub use report::{Dimension, Question, Report, costs_table, verdict, waterfall_tables};
pub use writer::Writer;
