//! The page at `/`. Failures come first, then three answers, then history and detail.
//!
//! The server draws all of it. The page's script only fetches it again, and patches in what changed.

mod advice;
mod answer;
mod charts;
mod cost;
mod detail;
mod failures;
mod lookup;
mod page;
mod query;
mod tables;
mod targets;
mod view;

pub use page::{Request, dashboard, sign_in};
pub use query::Query;

pub const JOBS_SHOWN: u32 = 10;
