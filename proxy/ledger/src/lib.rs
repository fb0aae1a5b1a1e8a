//! Receipts and device time in SQLite, and reports over them. No prompt or answer is stored.
//!
//! A request is written once as a row, and at the same time added to totals at several levels.
//! Reports and histories read the totals, so they are quick, and deleting old rows changes none of them.

mod backfill;
mod backlog;
mod committer;
mod entry;
mod erasure;
mod file;
mod history;
mod invoice;
mod level;
mod options;
mod outcomes;
mod period;
mod reader;
mod recorder;
mod replay;
mod report;
mod run;
mod schema;
mod stored_run;
mod sums;
mod totals;
mod writer;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use backlog::Backlog;
pub use entry::{Cause, Entry, Labels};
pub use erasure::Erasure;
pub use history::{Activity, Filter, History, Span};
pub use invoice::invoice_usd;
pub use options::Options;
pub use outcomes::{Ending, Outcomes};
pub use period::Period;
pub use reader::Ledgers;
pub use recorder::{Recorder, Run};
pub use replay::Arrival;
pub use report::{
    Billing, Dimension, FocusBasis, Question, Report, costs_table, verdict, waterfall_tables,
};
pub use run::{About, RunKey, RunRecord};
pub use sums::Sums;
pub use writer::Writer;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn now_ms() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}
