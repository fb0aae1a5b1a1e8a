//! Books each request once, enforces quotas, and keeps the metrics and the dashboard's history.
//!
//! Amounts come in two ways. Each request has a [`RequestTracker`], which books it when it ends.
//! The step thread has a [`StepReporter`], which sends device time down a channel and takes no lock.

mod account;
mod accounting;
mod dashboard;
mod labels;
mod metrics;
mod outcome;
mod quota;
mod reporter;
mod reservation;
mod settings;
mod stats;
mod traces;
mod tracker;

pub use account::{Account, Quota, ServiceTier};
pub use accounting::Accounting;
pub use dashboard::dashboard;
pub use metrics::{LOG_LINES_DROPPED, METRICS_CONTENT_TYPE};
pub use outcome::Outcome;
pub use reporter::{Estimates, SchedulerStats, StepReporter, StepStats};
pub use reservation::PromptSize;
pub use settings::{Deployment, Settings};
pub use traces::TRACE_HEADERS;
pub use tracker::{ChoiceUsage, Origin, RequestTracker};
