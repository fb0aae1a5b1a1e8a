//! Receipts and device time in SQLite, and reports over them. No prompt or answer is stored.
//!
//! A request is written once as a row, and at the same time added to totals for its quarter hour
//! and day. Reports read the totals, so they are quick, and deleting old rows changes none of them.

mod backlog;
mod committer;
mod entry;
mod erasure;
mod file;
mod invoice;
mod options;
mod period;
mod reader;
mod recorder;
mod report;
mod run;
mod schema;
mod totals;
mod writer;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use backlog::Backlog;
pub use entry::{Entry, Labels, Sums};
pub use erasure::Erasure;
pub use invoice::invoice_usd;
pub use options::Options;
pub use period::Period;
pub use reader::{Arrival, Ledgers};
pub use recorder::{Recorder, Run};
pub use report::{Dimension, Question, Report, costs_table, verdict, waterfall_tables};
pub use run::{About, RunKey, RunRecord};
pub use writer::Writer;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn now_ms() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}
